"""Answers to a GET or HEAD that may have preconditions."""

from collections.abc import Callable, Sequence

from shunter_service.http.answers import Answer
from shunter_service.http.exchange import Exchange
from shunter_service.preconditions import read_preconditions


def conditional_answer(exchange: Exchange, what: str, tags: Sequence[str], answer: Callable[[], Answer]) -> Answer:
    """412, 304 or else `answer()`. The first of the resource's `tags`, if it has any, is that of this answer."""
    preconditions = read_preconditions(exchange.scope["headers"])
    if preconditions:
        preconditions.check_if_match(what, tags)
    chosen = not_modified() if preconditions and preconditions.is_known(tags[:1]) else answer()
    if tags:
        chosen.add_header("etag", tags[0])
        chosen.add_header("vary", "Accept")
    return chosen


def not_modified() -> Answer:
    answer = Answer([], "", 304)
    answer.raw_headers.clear()  # A cache would put this empty body's type and length on the one that it has.
    return answer
