"""The safetensors file: a JSON header, then the elements of named arrays."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np

from shunter._dtypes import Array, DType
from shunter._errors import DTypeError, FormatError
from shunter._formats.arrays import Bytes, check_size, checked_shape, element_bytes
from shunter._formats.headers import ArrayHeader
from shunter._formats.json_text import JsonValue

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
    headers, metadata = parse_safetensors_header(file)
    announced, found = sum(header.data_bytes for header in headers.values()), len(file) - _header_bytes(file)
    if announced != found:
        raise FormatError(f"the safetensors header announces {announced:,} bytes of data, but {found:,} follow it")
    check_size("the safetensors file", sum(header.loaded_bytes for header in headers.values()), max_bytes)
    return {name: header.read(file) for name, header in headers.items()}, metadata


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
