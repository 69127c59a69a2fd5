"""NumPy's file of one array."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shunter._dtypes import Array, DType, Shape, own_dtype
from shunter._errors import FormatError
from shunter._formats.arrays import Bytes, check_size, checked_shape, element_bytes, view_elements

NPY_MAGIC = b"\x93NUMPY"
PICKLE_REFUSAL = "pickles are never loaded, because they can run code; save numbers as npy or safetensors"

_MAX_HEADER_BYTES = 10_000


@dataclass(frozen=True, slots=True)
class NpyHeader:
    """What an npy file says of itself. Its elements are the `data_bytes` bytes from `data_offset` on."""

    shape: Shape
    stored_dtype: DType
    fortran_order: bool
    data_offset: int

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.stored_dtype.itemsize

    def to_array(self, elements: Bytes, *, max_bytes: int) -> Array:
        """The array over the bytes that follow the header, without a copy where possible."""
        if len(elements) != self.data_bytes:
            raise FormatError(
                f"the npy header announces {self.data_bytes:,} bytes of data, but {len(elements):,} follow it"
            )
        check_size("the npy array", self.data_bytes, max_bytes)
        flat = view_elements(elements, self.stored_dtype)
        return flat.reshape(self.shape, order="F" if self.fortran_order else "C")


def parse_npy_header(start: Bytes) -> NpyHeader | None:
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
    if len(start) < data_offset:
        return None
    parse = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
    try:
        shape, fortran_order, dtype = parse(io.BytesIO(start[8:data_offset]))
    except Exception as error:  # NumPy lets through whatever Python's own parser raises.
        raise FormatError(f"the npy header is damaged: {error!s:.200}") from None
    if dtype.hasobject:
        raise FormatError(f"the npy file holds Python objects; {PICKLE_REFUSAL}")
    own_dtype(dtype)
    return NpyHeader(checked_shape("the npy array", shape), dtype, fortran_order, data_offset)


def read_npy(data: memoryview, *, max_bytes: int) -> Array:
    header = parse_npy_header(data)
    if header is None:
        raise FormatError("the npy file ends inside its header")
    return header.to_array(data[header.data_offset :], max_bytes=max_bytes)


def write_npy(array: Array) -> Iterator[Bytes]:
    header = io.BytesIO()
    # Always row-major, because npy readers in other languages often ignore the order.
    fields = {"descr": array.dtype.newbyteorder("<").str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    yield header.getvalue()
    yield from element_bytes(array)
