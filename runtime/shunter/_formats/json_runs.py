"""JSON lists of many megabytes, which all cores check and parse in runs of whole rows."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import or_

from shunter import _text
from shunter._dtypes import MAX_RANK, Array, Shape
from shunter._formats.text_tensor import BOOLEAN
from shunter._formats.threads import map_in_threads

_RUN_BYTES = 1 << 19
_LONGEST_ROW_BYTES = 1 << 20
_SLACK_BYTES = 256  # for what stands between a list and the quotes around it
_OPENING = re.compile(rb"(?:\[\s{0,64}){1,%d}" % MAX_RANK)
_CLOSING = re.compile(rb"\]\s*(?:}|,?\s*\Z)")


@dataclass(frozen=True, slots=True)
class LongList:
    """Sound nested lists of numbers, from `begin` to `end` of a document. Each run has the index of its first."""

    begin: int
    end: int
    shape: Shape
    kinds: int
    _runs: list[tuple[int, memoryview]]

    def fill(self, array: Array, dtype: int, exact: bool) -> None:
        """As `_text.json_fill`."""

        def fill_run(run: tuple[int, memoryview]) -> tuple[str, list[int], str] | None:
            first, text = run
            try:
                _text.json_fill(text, array[first:], dtype, exact)
            except _text.Fault as fault:
                problem, (index,), number = fault.args
                return problem, [first + index], number
            return None

        if faults := list(filter(None, map_in_threads(fill_run, self._runs))):
            raise _text.Fault(*faults[0])


def find_long_lists(text: memoryview) -> tuple[LongList, ...]:
    """Whatever this leaves out, as it does any list with a fault, is read by one thread."""
    if len(text) <= 2 * _RUN_BYTES:
        return ()
    found = []
    for begin, end in _long_spans_without_quotes(text):
        opening = _OPENING.search(text, begin, min(end, begin + _SLACK_BYTES))
        closing = _CLOSING.search(text, max(begin, end - _SLACK_BYTES), end)
        if opening and closing and opening.start() < closing.start():
            found.append(_measured(text, opening.start(), closing.start() + 1, opening[0].count(b"[")))
    return tuple(filter(None, found))


def _long_spans_without_quotes(text: memoryview) -> Iterator[tuple[int, int]]:
    begin = 0
    for start in range(0, len(text), _RUN_BYTES):
        piece = bytes(text[start : start + _RUN_BYTES])
        if (first := piece.find(b'"')) >= 0:
            if start + first - begin > _RUN_BYTES:
                yield begin, start + first
            begin = start + piece.rfind(b'"') + 1
    if len(text) - begin > _RUN_BYTES:
        yield begin, len(text)


def _measured(text: memoryview, begin: int, end: int, rank: int) -> LongList | None:
    """A list is sound if each run of its rows is, and they agree."""
    inside, row_end = text[begin + 1 : end - 1], re.compile(rb"\]\s{0,64}" * (rank - 1) + b",")
    runs, start = [], 0
    while found := row_end.search(inside, start + _RUN_BYTES, start + _RUN_BYTES + _LONGEST_ROW_BYTES):
        runs.append(inside[start : found.end() - 1])
        start = found.end()
    runs.append(inside[start:])
    if len(runs[-1]) > _RUN_BYTES + _LONGEST_ROW_BYTES:
        return None
    shapes, each_kinds = zip(*map_in_threads(_measure_run, runs), strict=True)
    kinds = reduce(or_, each_kinds)
    if not all(each_kinds) or len({shape[1:] for shape in shapes}) > 1 or (kinds & BOOLEAN and kinds != BOOLEAN):
        return None
    firsts = accumulate(map(math.prod, shapes), initial=0)
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    return LongList(begin, end, shape, kinds, list(zip(firsts, runs, strict=False)))


def _measure_run(run: memoryview) -> tuple[Shape, int]:
    """No kinds for a run that is faulty, or has no numbers."""
    try:
        sizes, kinds = _text.json_measure(memoryview(b"".join((b"[", run, b"]"))), MAX_RANK)
    except _text.Fault:
        return (), 0
    return tuple(sizes), kinds
