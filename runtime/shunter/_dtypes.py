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


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_wide_integer(dtype: DType) -> bool:
    """Whether it has integers that float32 would round, so that floats beside it make float64."""
    return is_integer(dtype) and dtype.itemsize >= FLOAT32.itemsize


def computed_in(dtype: DType) -> DType:
    return TRAITS[dtype].computed_in


def parse_dtype(value: object) -> DType:
    """One of DTYPES, from its name or anything else that NumPy takes as a dtype."""
    try:
        dtype = np.dtype(value)  # type: ignore[call-overload]
        if value is not None:
            return _BY_KIND_AND_SIZE[dtype.kind, dtype.itemsize]
    except (TypeError, ValueError, KeyError, SyntaxError, OverflowError, DeprecationWarning):
        pass
    raise DTypeError(f"{value!r:.80} is not a dtype that Shunter has; use one of {_NAMES}")


def own_dtype(dtype: DType) -> DType:
    """An array's dtype as one of DTYPES, which are in this machine's byte order."""
    try:
        return _BY_KIND_AND_SIZE[dtype.kind, dtype.itemsize]
    except KeyError:
        raise DTypeError(f"arrays of {dtype} are not supported; convert to one of {_NAMES}") from None


def widened_dtype(dtype: DType, named: DType | None = None) -> DType:
    """What a user's array of `dtype` becomes. It stays as it is if that is the dtype that the user `named`."""
    own = own_dtype(dtype)
    return own if named is not None and own == named else TRAITS[own].widened_to


def is_widened(dtype: DType) -> bool:
    return is_integer(dtype) and widened_dtype(dtype) != own_dtype(dtype)


def supported_dtype(array: Array, named: DType | None = None) -> DType:
    """As `widened_dtype`, but it refuses values that would not fit."""
    dtype = widened_dtype(array.dtype, named)
    if array.size and not np.can_cast(array.dtype, dtype) and (largest := array.max()) > np.iinfo(dtype).max:
        own = array.dtype.name
        raise DTypeError(
            f"the {own} value {largest} does not fit {dtype}; to keep {own}, name it as dtype or input_dtype"
        )
    return dtype


def to_supported(array: Array, named: DType | None = None) -> Array:
    """A user's array, widened, as kernels can read it."""
    return aligned(array, supported_dtype(array, named))


def aligned(array: Array, dtype: DType | None = None) -> Array:
    """`array` itself if kernels can read it, else a copy that they can. It keeps its dtype unless one is given."""
    dtype = own_dtype(array.dtype) if dtype is None else dtype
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
