"""The table of dtypes, and how other arrays are brought to them."""

import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from shunter._errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)


class Traits(NamedTuple):
    computed_in: DType  # by elementwise kernels; the result is converted back, which rounds or wraps it
    widened_to: DType  # in an array, a file or a body, unless the dtype is asked for by name


# Native code and the GPU kernels number the dtypes in this order.
TRAITS = {
    BOOL: Traits(BOOL, BOOL),
    INT8: Traits(INT8, INT8),
    INT32: Traits(INT32, INT32),
    INT64: Traits(INT64, INT64),
    FLOAT16: Traits(FLOAT32, FLOAT16),
    FLOAT32: Traits(FLOAT32, FLOAT32),
    FLOAT64: Traits(FLOAT64, FLOAT64),
    UINT8: Traits(INT32, INT32),
    INT16: Traits(INT32, INT32),
    UINT16: Traits(INT32, INT32),
    UINT32: Traits(INT64, INT64),
    UINT64: Traits(UINT64, INT64),
}
DTYPES = tuple(TRAITS)
MAX_RANK = 32

_NAMES = ", ".join(dtype.name for dtype in DTYPES)
_BY_KIND_AND_SIZE = {(dtype.kind, dtype.itemsize): dtype for dtype in DTYPES}
_WIDENED = {key: TRAITS[dtype].widened_to for key, dtype in _BY_KIND_AND_SIZE.items()}


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def computed_in(dtype: DType) -> DType:
    return TRAITS[dtype].computed_in


def parse_dtype(value: object) -> DType:
    """One of DTYPES, from its name or anything else that NumPy takes as a dtype."""
    try:
        dtype = np.dtype(value)  # type: ignore[call-overload]
        if value is not None:
            return _BY_KIND_AND_SIZE[dtype.kind, dtype.itemsize]
    except (TypeError, ValueError, KeyError, SyntaxError, OverflowError):
        pass
    raise DTypeError(f"{value!r:.80} is not a dtype that Shunter has; use one of {_NAMES}")


def widened_dtype(dtype: DType) -> DType:
    """The dtype that holds an array of `dtype` without loss, in this machine's byte order."""
    try:
        return _WIDENED[dtype.kind, dtype.itemsize]
    except KeyError:
        raise DTypeError(f"arrays of {dtype} are not supported; convert to one of {_NAMES}") from None


def supported_dtype(array: Array) -> DType:
    """The dtype that holds these very values."""
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and array.max() > np.iinfo(INT64).max:
        raise DTypeError(f"the uint64 value {array.max()} does not fit int64; convert the array to float64")
    return widened_dtype(array.dtype)


def to_supported(array: Array) -> Array:
    """`array` itself if kernels can read it, else an aligned copy in a supported dtype."""
    dtype = supported_dtype(array)
    return array if array.dtype == dtype and array.flags.aligned else array.astype(dtype)


def bits_of(value: np.generic) -> int:
    """A scalar as the int64 that begins with its bytes."""
    return int.from_bytes(value.tobytes().ljust(8, b"\0"), sys.byteorder, signed=True)


def value_of(bits: int, dtype: DType) -> np.generic:
    value: np.generic = np.frombuffer(bits.to_bytes(8, sys.byteorder, signed=True), dtype)[0]
    return value


def shape_text(shape: Shape) -> str:
    """A shape as messages spell it: 2x3."""
    if len(shape) == 1:
        return f"a vector of {shape[0]}"
    return "x".join(map(str, shape)) or "a scalar"
