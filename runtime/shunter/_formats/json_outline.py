"""A small JSON object that is read only far enough to tell whether one like it has been read before."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

from shunter import _text
from shunter._dtypes import DTYPES, MAX_RANK, Array
from shunter._formats.text_tensor import INTEGER

_MAX_BYTES = 1 << 15
_MAX_MEMBERS = 16
_MAX_OTHER_BYTES = 64  # of a member that is not a list
_LIST, _OBJECT = b"[{"


@dataclass(slots=True)
class Outline:
    """`key` is all of the object but the numbers in its `lists`, which go by their names as those are spelled."""

    key: Hashable
    lists: dict[str, tuple[memoryview, int]]  # the text, and the kinds of its numbers

    @classmethod
    def of(cls, utf8: memoryview) -> Self | None:
        """None for anything unusual. `JsonValue` then reads it, and names its faults."""
        if not 0 < len(utf8) <= _MAX_BYTES or utf8[0] != _OBJECT:
            return None
        text, lists, key = str(utf8, "latin-1"), {}, list[Hashable]()
        try:
            members = _text.json_members(utf8, _MAX_MEMBERS)
            for name_begin, name_end, begin, end in members:
                if utf8[begin] == _LIST:
                    name, values = text[name_begin + 1 : name_end - 1], utf8[begin:end]
                    sizes, kinds = _text.json_measure(values, MAX_RANK)
                    lists[name] = values, kinds
                    key.append((name, kinds, *sizes))
                elif end - name_begin <= _MAX_OTHER_BYTES:
                    key.append(text[name_begin:end])
                else:
                    return None
        except _text.Fault:
            return None
        return cls(tuple(key), lists) if len(members) < _MAX_MEMBERS else None

    def fill(self, name: str, array: Array) -> bool:
        """Parses a list into an array of its size. False if a number does not fit, or an integer would be rounded."""
        values, kinds = self.lists[name]
        try:
            _text.json_fill(values, array, DTYPES.index(array.dtype), kinds == INTEGER)
        except _text.Fault:
            return False
        return True
