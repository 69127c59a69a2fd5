"""A small JSON object or npz file that is read only far enough to tell whether one like it has been read before."""

import struct
import zipfile
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self, TypeAlias

from shunter import _text
from shunter._dtypes import DTYPES, MAX_RANK, Array
from shunter._errors import ShunterError
from shunter._formats.headers import ArrayHeader
from shunter._formats.npy import checked_npy_header
from shunter._formats.text_tensor import INTEGER
from shunter._formats.zip_records import LOCAL_MAGIC, crc32, stored_members

_MAX_BYTES = 1 << 15
_MAX_MEMBERS = 16
_MAX_OTHER_BYTES = 64  # of a member that is not a list
_LIST, _OBJECT = b"[{"


@dataclass(slots=True)
class JsonOutline:
    """`key` is all of the object but the numbers in its lists, which go by their names as those are spelled."""

    key: Hashable
    tensors: dict[str, tuple[memoryview, int]]  # each list's text, and the kinds of its numbers

    @classmethod
    def of(cls, utf8: memoryview) -> Self | None:
        """None for anything unusual. `JsonValue` then reads it, and names its faults."""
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
        values, kinds = self.tensors[name]
        try:
            _text.json_fill(values, array, DTYPES.index(array.dtype), kinds == INTEGER)
        except _text.Fault:
            return False
        return True


@dataclass(slots=True)
class NpzOutline:
    """`key` is all that is read of the file, but its arrays' elements and their CRCs."""

    key: Hashable
    tensors: dict[str, tuple[memoryview, ArrayHeader, int]]  # each npy file, its header and its CRC

    @classmethod
    def of(cls, data: memoryview) -> Self | None:
        """None for anything unusual. `read_npz` then reads it, and names its faults."""
        tensors, key = {}, list[Hashable]()
        try:
            for name, file, crc, records in stored_members(data):
                header = checked_npy_header(file)
                tensors[name.removesuffix(".npy")] = file, header, crc
                key += records, bytes(file[: header.data_offset])
                if len(key) > 2 * _MAX_MEMBERS:
                    return None
        except (zipfile.BadZipFile, struct.error, ShunterError):
            return None
        return cls(tuple(key), tensors)

    def fill(self, name: str, array: Array) -> bool:
        """Copies an array into one of its dtype and shape. False if it is damaged."""
        file, header, crc = self.tensors[name]
        array[...] = header.read(file)
        return crc32(file) == crc


Outline: TypeAlias = JsonOutline | NpzOutline


def outline_of(data: memoryview) -> Outline | None:
    if not 0 < len(data) <= _MAX_BYTES:
        return None
    if data[0] == _OBJECT:
        return JsonOutline.of(data)
    return NpzOutline.of(data) if data[:4] == LOCAL_MAGIC else None
