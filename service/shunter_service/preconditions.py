"""If-Match and If-None-Match, as in section 13 of RFC 9110.

A resource is given by its present entity tags, one for each representation that has one, or by None if it does not
exist. A writer checks it while holding the resource's lock.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shunter_service.errors import VersionError

_HEADERS = (b"if-match", b"if-none-match")
_MEMBER = re.compile(r'(?:"[^"]*"|[^,])+')  # of a list; a tag may have commas between its quotes
_ANY = "*"
_WEAK = "W/"


def entity_tag(value: object) -> str:
    return f'"{value}"'


@dataclass(frozen=True, slots=True)
class Preconditions:
    """The members of each header, or None where it is absent."""

    if_match: frozenset[str] | None = None
    if_none_match: frozenset[str] | None = None

    def check(self, what: str, tags: Sequence[str] | None) -> None:
        """For any method but GET and HEAD."""
        self.check_if_match(what, tags)
        if tags is not None and self.is_known(tags):
            raise VersionError(f"{what} exists and {_state(tags)}, which If-None-Match rules out")

    def check_if_match(self, what: str, tags: Sequence[str] | None) -> None:
        """The comparison is strong, so a weak tag matches nothing."""
        if self.if_match is None:
            return
        if tags is None:
            raise VersionError(f"If-Match was given, but {what} does not exist")
        if self.if_match.isdisjoint([_ANY, *tags]):
            raise VersionError(f"{what} {_state(tags)}, which If-Match does not name; read it again")

    def is_known(self, tags: Sequence[str]) -> bool:
        """Whether If-None-Match names one of them. The comparison is weak."""
        matching = [_ANY, *tags, *(_WEAK + tag for tag in tags)]
        return self.if_none_match is not None and not self.if_none_match.isdisjoint(matching)


def read_preconditions(headers: Iterable[tuple[bytes, bytes]]) -> Preconditions | None:
    """From a request's header lines. Several lines of one name make one list."""
    lists: dict[bytes, frozenset[str]] = {}
    for name, value in headers:
        if name in _HEADERS:
            lists[name] = lists.get(name, frozenset()) | _members(value.decode("latin-1"))
    return Preconditions(*map(lists.get, _HEADERS)) if lists else None


def _state(tags: Sequence[str]) -> str:
    return "is at version " + tags[0].strip('"') if tags else "has no tag but *"


def _members(line: str) -> set[str]:
    members = {member.strip() for member in _MEMBER.findall(line)}
    # A version is taken without its quotes too, as a JSON answer gives it.
    return {member if member == _ANY or '"' in member else entity_tag(member) for member in members}
