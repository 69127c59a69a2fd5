"""Reads and writes JSON tensors of many megabytes on all cores, in runs of whole rows."""

import math
import re
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from operator import or_

import numpy as np

from shunter import FormatError, _text
from shunter._dtypes import DTYPES, FLOAT32, MAX_RANK, Array
from shunter._formats import JsonValue, TextTensor
from shunter_service.admission.workers import CODECS

_RUN_BYTES = 1 << 19
_RUN_ELEMENTS = 1 << 15
_LONGEST_ROW_BYTES = 1 << 20
_MOST_QUOTES = 256
_MOST_COUNTED_ROWS = 256
_BOOLEAN, _REAL = 1, 4  # among the native code's kinds of element
_OPENING = re.compile(rb"\s*:\s*((?:\[\s*)+)")
_CLOSING = re.compile(rb"\][\s,}]*\Z")
_SLACK_BYTES = 256  # for the space around a list
# The members of a tensor that is written as an object.
_NOT_NAMES = ("data", "shape", "dtype")


@dataclass(frozen=True, slots=True)
class Skeleton:
    """A document in which each large tensor has been replaced by a string that no client can guess."""

    document: JsonValue
    tensors: dict[bytes, TextTensor]

    def tensor_at(self, value: JsonValue) -> TextTensor | None:
        tensor = self.tensors.get(bytes(value._source[:64]))
        if tensor is None:
            return None
        shape, path = tensor.shape, value.path
        return replace(tensor, _name_place=lambda at: path + "".join(f"[{i}]" for i in np.unravel_index(at[0], shape)))


def read_skeleton(data: memoryview, names: Collection[str]) -> Skeleton | None:
    """Takes out the large lists that have these names. None if the ordinary reader is needed, as for any error."""
    quotes = _quotes(data) if len(data) > 2 * _RUN_BYTES and data[0] == ord("{") else []
    if not quotes or len(quotes) % 2:
        return None
    wanted = {name.encode() for name in names if name not in _NOT_NAMES}
    pieces, tensors, copied = [], {}, 0
    for opening, closing, following in zip(quotes[::2], quotes[1::2], [*quotes[2::2], len(data)], strict=True):
        if following - closing < _RUN_BYTES and closing - opening < _SLACK_BYTES:
            continue
        first = _OPENING.match(data, closing + 1, closing + _SLACK_BYTES)
        last = _CLOSING.search(data, following - _SLACK_BYTES, following)
        if not (first and last and closing - opening < _SLACK_BYTES and bytes(data[opening + 1 : closing]) in wanted):
            return None
        tensor = _measured(data[first.start(1) + 1 : last.start()], first[1].count(b"["))
        if tensor is None:
            return None
        stand_in = f'"{secrets.token_hex(16)}"'.encode()
        pieces += [bytes(data[copied : first.start(1)]), stand_in]
        tensors[stand_in], copied = tensor, last.start() + 1
    text = b"".join([*pieces, data[copied:]]) if tensors else b""
    try:
        # Without escapes, each quote begins or ends a string.
        return Skeleton(JsonValue.parse(text), tensors) if text.isascii() and b"\\" not in text else None
    except FormatError:
        return None


def _quotes(data: memoryview) -> list[int]:
    found: list[int] = []
    for start in range(0, len(data), _RUN_BYTES):
        piece, at = bytes(data[start : start + _RUN_BYTES]), -1
        while (at := piece.find(b'"', at + 1)) >= 0:
            if len(found) == _MOST_QUOTES:
                return []
            found.append(start + at)
    return found


def _measured(inside: memoryview, rank: int) -> TextTensor | None:
    """A list is sound if each run of its rows is, and they agree."""
    row_end, runs, start = re.compile(rb"\]\s{0,64}" * (rank - 1) + b","), [], 0
    while found := row_end.search(inside, start + _RUN_BYTES, start + _RUN_BYTES + _LONGEST_ROW_BYTES):
        runs.append(inside[start : found.end() - 1])
        start = found.end()
    runs.append(inside[start:])
    if len(runs[-1]) > _RUN_BYTES + _LONGEST_ROW_BYTES:
        return None
    shapes, kinds = zip(*CODECS.map(_measure_run, runs), strict=True)
    kind = reduce(or_, kinds)
    if not all(kinds) or len({shape[1:] for shape in shapes}) > 1 or (kind & _BOOLEAN and kind != _BOOLEAN):
        return None
    starts = list(accumulate(map(math.prod, shapes), initial=0))
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    return TextTensor(shape, None, FLOAT32, kind, partial(_fill, runs, starts), str)


def _measure_run(run: memoryview) -> tuple[tuple[int, ...], int]:
    text = b"".join((b"[", run, b"]"))
    try:
        rows = _text.json_members(memoryview(text), _MOST_COUNTED_ROWS)
        if len(rows) < _MOST_COUNTED_ROWS and (columns := _columns_of_reals(text, rows)):
            return (len(rows), columns), _REAL
        sizes, kinds = _text.json_measure(memoryview(text), MAX_RANK)
    except _text.Fault:
        return (), 0
    return tuple(sizes), kinds


def _columns_of_reals(text: bytes, rows: list[list[int]]) -> int:
    """Of valid JSON without strings, if it is a matrix of numbers; else 0. Counting commas spares a pass over them."""
    characters = np.frombuffer(text, np.uint8)
    # Objects, true, false and null all have a character beyond the e of an exponent.
    if b"." not in text or characters.max() > ord("e") or np.count_nonzero(characters == ord("[")) != len(rows) + 1:
        return 0
    is_comma = characters == ord(",")
    counts = {np.count_nonzero(is_comma[start:end]) if text[start] == ord("[") else 0 for *_, start, end in rows}
    return int(counts.pop()) + 1 if len(counts) == 1 and 0 not in counts else 0


def _fill(runs: list[memoryview], starts: list[int], array: Array, dtype: int, exact: bool) -> None:
    def fill_run(run: memoryview, start: int, stop: int) -> tuple[str, list[int], str] | None:
        try:
            _text.json_fill(run, array[start:stop], dtype, exact)
        except _text.Fault as fault:
            problem, place, number = fault.args
            return problem, [start + place[0]], number
        return None

    if faults := list(filter(None, CODECS.map(fill_run, runs, starts, starts[1:]))):
        raise _text.Fault(*faults[0])


def is_large(array: Array) -> bool:
    return array.size > _RUN_ELEMENTS and array.flags.c_contiguous


def print_large(array: Array) -> Iterator[bytes]:
    flat, dtype = array.reshape(-1), DTYPES.index(array.dtype)
    firsts = range(0, flat.size, _RUN_ELEMENTS)
    return CODECS.map(lambda at: _text.print_json(flat[at : at + _RUN_ELEMENTS], dtype, at, array.shape), firsts)
