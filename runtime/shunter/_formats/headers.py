"""What a binary file says of an array, and the array over the bytes that it points to."""

import math
from dataclasses import dataclass

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, UINT32, Array, DType, Shape, aligned
from shunter._formats.arrays import Bytes


@dataclass(frozen=True, slots=True)
class ArrayHeader:
    """The elements lie from `data_offset` to `data_end`. NumPy has no bfloat16, so that is stored as uint16."""

    shape: Shape
    stored_dtype: DType
    data_offset: int
    fortran_order: bool = False
    is_bfloat16: bool = False

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.stored_dtype.itemsize

    @property
    def data_end(self) -> int:
        return self.data_offset + self.data_bytes

    @property
    def loaded_bytes(self) -> int:
        return self.data_bytes * (2 if self.is_bfloat16 else 1)

    def to_vector(self, elements: Bytes) -> Array:
        """Without a copy if they are aligned and in this machine's byte order."""
        if self.stored_dtype == BOOL and (raw := np.frombuffer(elements, np.uint8)).max(initial=0) > 1:
            return raw.astype(BOOL)  # Kernels count on true being 1.
        vector = aligned(np.frombuffer(elements, self.stored_dtype))
        if self.is_bfloat16:  # Its bits are the upper half of a float32.
            vector = np.left_shift(vector, 16, dtype=UINT32).view(FLOAT32)
        return vector

    def read(self, file: memoryview) -> Array:
        return self._shaped(file[self.data_offset : self.data_end])

    def read_in_place(self, file: memoryview, free: int, alignment: int) -> tuple[Array, int]:
        """Aligns the elements without a copy, by moving them back over bytes that are of no more use.

        Those begin at `free`. The second result is where the elements now end.
        """
        body, size = np.frombuffer(file, np.uint8), self.data_bytes
        start = min(self.data_offset, free + -(body.ctypes.data + free) % alignment)
        if start < self.data_offset:
            # NumPy moves an overlapping vector without a copy, and without the GIL.
            body[start : start + size] = body[self.data_offset : self.data_offset + size]
        return self._shaped(file[start : start + size]), start + size

    def _shaped(self, elements: memoryview) -> Array:
        return self.to_vector(elements).reshape(self.shape, order="F" if self.fortran_order else "C")
