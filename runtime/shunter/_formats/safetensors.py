"""The safetensors file: a JSON header, then the elements of named arrays."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shunter._dtypes import Array, DType, Shape
from shunter._errors import DTypeError, FormatError
from shunter._formats.arrays import Bytes, check_size, checked_shape, element_bytes, from_bfloat16, view_elements
from shunter._formats.json_text import JsonValue

_METADATA = "__metadata__"
_MAX_METADATA_BYTES = 1 << 24
_DTYPES: dict[str, DType] = {"BOOL": np.dtype("?")} | {
    f"{code[0].upper()}{int(code[1]) * 8}": np.dtype(f"<{code}")
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_NAMES = {dtype.name: name for name, dtype in _DTYPES.items()}
_STORED = _DTYPES | {"BF16": _DTYPES["U16"]}


@dataclass(frozen=True, slots=True, order=True)
class _Entry:
    begin: int
    end: int
    shape: Shape
    dtype_name: str

    def to_array(self, body: memoryview) -> Array:
        flat = view_elements(body[self.begin : self.end], _STORED[self.dtype_name])
        return (from_bfloat16(flat) if self.dtype_name == "BF16" else flat).reshape(self.shape)

    @property
    def loaded_bytes(self) -> int:
        return (self.end - self.begin) * (2 if self.dtype_name == "BF16" else 1)


def is_safetensors(start: bytes) -> bool:
    # There is no magic number, but the header's length has zeros in its upper bytes.
    return start[5:9] == b"\0\0\0{"


def read_safetensors(data: memoryview, *, max_bytes: int) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, and the metadata."""
    body_offset = 8 + int.from_bytes(data[:8], "little")
    if body_offset > len(data):
        raise FormatError(f"the safetensors header claims {body_offset:,} bytes, but the file has {len(data):,}")
    try:
        fields = JsonValue.parse(data[8:body_offset]).fields()
        metadata = fields.pop(_METADATA).to_python(_MAX_METADATA_BYTES) if _METADATA in fields else None
        entries = {name: _parse_entry(name, field.to_python()) for name, field in fields.items()}
    except FormatError as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None
    metadata = metadata or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FormatError("the safetensors metadata must map names to strings")

    body = data[body_offset:]
    ordered = sorted(entries.values())
    ends = [0, *(entry.end for entry in ordered)]
    if ends[-1] != len(body):
        raise FormatError(f"the safetensors header announces {ends[-1]:,} bytes of data, but {len(body):,} follow it")
    if [entry.begin for entry in ordered] != ends[:-1]:
        raise FormatError("the tensors in the safetensors file overlap or leave gaps")
    check_size("the safetensors file", sum(entry.loaded_bytes for entry in ordered), max_bytes)
    return {name: entry.to_array(body) for name, entry in entries.items()}, metadata


def _parse_entry(name: str, fields: object) -> _Entry:
    what = f"{name!r:.80}"
    match fields:
        case {"dtype": str(dtype_name), "shape": sizes, "data_offsets": [int(begin), int(end)]}:
            if dtype_name not in _STORED:
                raise DTypeError(f"{what} has the dtype {dtype_name!r:.20}; those that load are {', '.join(_STORED)}")
            shape = checked_shape(what, sizes)
            if not 0 <= begin <= end < 2**64 or end - begin != math.prod(shape) * _STORED[dtype_name].itemsize:
                raise FormatError(f"the data_offsets of {what} do not fit its shape and dtype")
            return _Entry(begin, end, shape, dtype_name)
    raise FormatError(f"{what} needs a dtype, a shape and two data_offsets")


def write_safetensors(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None) -> Iterator[Bytes]:
    if _METADATA in arrays:
        raise FormatError(f"safetensors keeps the name {_METADATA!r} for itself")
    # With the widest elements first, every array is aligned. The header keeps the caller's order.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = dict.fromkeys(arrays)
    offset = 0
    for name, array in ordered:
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": _NAMES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    if metadata:
        header[_METADATA] = dict(metadata)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return chain([len(text).to_bytes(8, "little") + text], *(element_bytes(array) for _, array in ordered))
