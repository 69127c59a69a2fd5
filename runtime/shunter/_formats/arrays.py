"""What every format needs of an array: a checked shape, a checked size, and its elements in order."""

import math
import sys
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from shunter._dtypes import MAX_RANK, Array, Shape
from shunter._errors import FormatError, LimitError

Bytes: TypeAlias = bytes | bytearray | memoryview

# Work is done in pieces of this size, so that other threads get the GIL in between.
PIECE_BYTES = 1 << 20


def check_size(what: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise LimitError(f"{what} needs {size:,} bytes, and the limit is {max_bytes:,}")


def allocate(what: str, size: int, max_bytes: int) -> memoryview:
    """Memory that is aligned for any dtype and, unlike a bytearray, not cleared under the GIL."""
    check_size(what, size, max_bytes)
    try:
        return np.empty(size, np.uint8).data
    except MemoryError:
        raise LimitError(f"{what} needs {size:,} bytes, more than this machine can give") from None


def checked_shape(what: str, sizes: object) -> Shape:
    """The shape that a file claims, if an array can have it."""
    if not isinstance(sizes, list | tuple) or any(type(size) is not int or size < 0 for size in sizes):
        raise FormatError(f"the shape of {what} must be a list of sizes, not {sizes!r:.80}")
    if len(sizes) > MAX_RANK:
        raise FormatError(f"{what} has {len(sizes)} axes, and the most is {MAX_RANK}")
    # NumPy refuses huge sizes even when another size is zero.
    if math.prod(size or 1 for size in sizes) > sys.maxsize // 8:
        raise FormatError(f"the shape of {what} is too large for any array")
    return tuple(sizes)


def element_runs(array: Array, step: int = 0) -> Iterator[Array]:
    """The elements in row-major order, as contiguous vectors of `step` at most. Only strided arrays are copied."""
    step = step or PIECE_BYTES // max(array.itemsize, 4)
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
        yield from (flat[start : start + step] for start in range(0, flat.size, step))
    elif (rows := step // (array.size // len(array))) > 0:
        for start in range(0, len(array), rows):
            yield np.ascontiguousarray(array[start : start + rows]).reshape(-1)
    else:
        for part in array:
            yield from element_runs(part, step)


def element_bytes(array: Array) -> Iterator[Bytes]:
    """The elements in row-major order as little-endian bytes."""
    for run in element_runs(array):
        yield run.astype(run.dtype.newbyteorder("<"), copy=False).view(np.uint8).data
