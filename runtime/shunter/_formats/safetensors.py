"""The safetensors file: a JSON header, then the elements of named arrays."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import TypeAlias

import numpy as np

from shunter._dtypes import FLOAT32, Array, DType, Shape, own_dtype
from shunter._errors import DTypeError, FormatError
from shunter._formats.arrays import PIECE_BYTES, Bytes, check_size, checked_shape, element_bytes
from shunter._formats.headers import ArrayHeader
from shunter._formats.json_text import JsonValue

NewArray: TypeAlias = Callable[[Shape, DType], Array]  # as np.empty

_METADATA = "__metadata__"
_MAX_METADATA_BYTES = 1 << 24
_DTYPES: dict[str, DType] = {"BOOL": np.dtype("?")} | {
    f"{code[0].upper()}{int(code[1]) * 8}": np.dtype(f"<{code}")
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_NAMES = {dtype.name: name for name, dtype in _DTYPES.items()}
_STORED = _DTYPES | {"BF16": _DTYPES["U16"]}


def is_safetensors(start: bytes) -> bool:
    # There is no magic number, but the header's length has zeros in its upper bytes.
    return start[5:9] == b"\0\0\0{"


def read_safetensors(file: memoryview, *, max_bytes: int) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, and the metadata."""
    headers, metadata = _checked_header(file, len(file), max_bytes)
    return {name: header.read(file) for name, header in headers.items()}, metadata


def load_safetensors(
    descriptor: int, new_array: NewArray, *, max_bytes: int
) -> tuple[dict[str, Array], dict[str, str]]:
    """The same from a regular file, which is never in memory whole: each piece goes to where its array is to stay.

    Fresh memory is slow to touch, so threads share the pieces.
    """
    from shunter._formats.threads import map_in_threads  # It is slow to import, and ONNX needs only `is_safetensors`.

    size = os.fstat(descriptor).st_size
    check_size("the file", size, max_bytes)
    start = _read_at(descriptor, 0, min(size, _header_bytes(_read_at(descriptor, 0, 8))))
    headers, metadata = _checked_header(start, size, max_bytes)
    arrays, pieces = {}, []
    for name, header in headers.items():
        arrays[name] = new_array(header.shape, FLOAT32 if header.is_bfloat16 else own_dtype(header.stored_dtype))
        flat, step = arrays[name].reshape(-1), PIECE_BYTES // header.stored_dtype.itemsize
        pieces += [(header, first, flat[first : first + step]) for first in range(0, flat.size, step)]

    def fill(piece: tuple[ArrayHeader, int, Array]) -> None:
        header, first, target = piece
        item = header.stored_dtype.itemsize
        target[:] = header.to_vector(_read_at(descriptor, header.data_offset + first * item, target.size * item))

    list((map_in_threads if size > PIECE_BYTES else map)(fill, pieces))
    return arrays, metadata


def _read_at(descriptor: int, offset: int, size: int) -> memoryview:
    data = os.pread(descriptor, size, offset)
    while len(data) < size:
        if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
            raise FormatError("the file was cut short while it was being read")
        data += more
    return memoryview(data)


def _checked_header(
    start: memoryview, file_bytes: int, max_bytes: int
) -> tuple[dict[str, ArrayHeader], dict[str, str]]:
    headers, metadata = parse_safetensors_header(start)
    announced, found = sum(header.data_bytes for header in headers.values()), file_bytes - _header_bytes(start)
    if announced != found:
        raise FormatError(f"the safetensors header announces {announced:,} bytes of data, but {found:,} follow it")
    check_size("the safetensors file", sum(header.loaded_bytes for header in headers.values()), max_bytes)
    return headers, metadata


def parse_safetensors_header(start: memoryview) -> tuple[dict[str, ArrayHeader], dict[str, str]]:
    """Where each array lies, and the metadata. The elements need not have arrived."""
    size = _header_bytes(start)
    if size > len(start):
        raise FormatError(f"the safetensors header claims {size:,} bytes, but the file has {len(start):,}")
    try:
        fields = JsonValue.parse(start[8:size]).fields()
        metadata = fields.pop(_METADATA).to_python(_MAX_METADATA_BYTES) if _METADATA in fields else None
        headers = {name: _parse_entry(name, field.to_python(), size) for name, field in fields.items()}
    except FormatError as error:
        raise FormatError(f"the safetensors header is damaged: {error}") from None
    metadata = metadata or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FormatError("the safetensors metadata must map names to strings")
    free = size
    for begin, end in sorted((header.data_offset, header.data_end) for header in headers.values()):
        if begin != free:
            raise FormatError("the tensors in the safetensors file overlap or leave gaps")
        free = end
    return headers, metadata


def _header_bytes(start: memoryview) -> int:
    return 8 + int.from_bytes(start[:8], "little")


def _parse_entry(name: str, fields: object, header_bytes: int) -> ArrayHeader:
    what = f"{name!r:.80}"
    match fields:
        case {"dtype": str(dtype), "shape": sizes, "data_offsets": [int(begin), int(end)]}:
            if dtype not in _STORED:
                raise DTypeError(f"{what} has the dtype {dtype!r:.20}; those that load are {', '.join(_STORED)}")
            shape = checked_shape(what, sizes)
            header = ArrayHeader(shape, _STORED[dtype], header_bytes + begin, is_bfloat16=dtype == "BF16")
            if not 0 <= begin <= end < 2**64 or end - begin != header.data_bytes:
                raise FormatError(f"the data_offsets of {what} do not fit its shape and dtype")
            return header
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
