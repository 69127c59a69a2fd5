"""NumPy's file of one array."""

import io
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from shunter._dtypes import Array, DType, Shape, own_dtype
from shunter._errors import FormatError
from shunter._formats.arrays import Bytes, check_size, checked_shape, element_bytes
from shunter._formats.headers import ArrayHeader

NPY_MAGIC = b"\x93NUMPY"
PICKLE_REFUSAL = "pickles are never loaded, because they can run code; save numbers as npy or safetensors"

_MAX_HEADER_BYTES = 10_000


def parse_npy_header(start: Bytes) -> ArrayHeader | None:
    """The header at the start of an npy file, or None if more bytes are needed to tell."""
    if not NPY_MAGIC.startswith(start[:6]):
        raise FormatError("the bytes are not npy: they do not begin with \\x93NUMPY")
    if len(start) < 12:
        return None
    version = start[6]
    if version not in (1, 2, 3):
        raise FormatError(f"npy version {version} is not known")
    text_offset = 10 if version == 1 else 12
    data_offset = text_offset + int.from_bytes(start[8:text_offset], "little")
    if data_offset > _MAX_HEADER_BYTES:
        raise FormatError(f"the npy header claims {data_offset:,} bytes, far more than a tensor's has")
    return _parse_fields(bytes(start[:data_offset])) if len(start) >= data_offset else None


@lru_cache(maxsize=128)  # It takes longer than a small op, and a client sends the same shapes again and again.
def _parse_fields(header: bytes) -> ArrayHeader:
    parse = np.lib.format.read_array_header_1_0 if header[6] == 1 else np.lib.format.read_array_header_2_0
    try:
        shape, fortran_order, dtype = parse(io.BytesIO(header[8:]))
    except Exception as error:  # NumPy lets through whatever Python's own parser raises.
        raise FormatError(f"the npy header is damaged: {error!s:.200}") from None
    if dtype.hasobject:
        raise FormatError(f"the npy file holds Python objects; {PICKLE_REFUSAL}")
    own_dtype(dtype)
    return ArrayHeader(checked_shape("the npy array", shape), dtype, len(header), fortran_order)


def checked_npy_header(file: memoryview) -> ArrayHeader:
    """The header of a whole file, which has just the elements that it announces."""
    header = parse_npy_header(file)
    if header is None:
        raise FormatError("the npy file ends inside its header")
    if header.data_end != len(file):
        found = len(file) - header.data_offset
        raise FormatError(f"the npy header announces {header.data_bytes:,} bytes of data, but {found:,} follow it")
    return header


def read_npy(file: memoryview, *, max_bytes: int) -> Array:
    header = checked_npy_header(file)
    check_size("the npy array", header.data_bytes, max_bytes)
    return header.read(file)


def write_npy(array: Array) -> Iterator[Bytes]:
    yield _print_header(array.dtype, array.shape)
    yield from element_bytes(array)


@lru_cache(maxsize=128)
def _print_header(dtype: DType, shape: Shape) -> bytes:
    header = io.BytesIO()
    # Always row-major, because npy readers in other languages often ignore the order.
    fields = {"descr": dtype.newbyteorder("<").str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()
