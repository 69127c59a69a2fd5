"""A right answer, and how close a result has to come to it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import shunter

# For float32. float16 is computed in float32 and rounded once; float64's bounds are 1e8 times tighter.
MATMUL_BOUND, SUM_BOUND, RTOL, ATOL = 2e-5, 1e-5, 1e-5, 1e-6
LAYER_ATOL = 1e-5  # of attention and the norms, on inputs of unit scale
FLOAT64_FACTOR = 1e-8
NO_INDEX = -(2**31)


class RefusedError(Exception):
    """The right answer is this error."""

    def __init__(self, error):
        self.error = error


class Expected:
    def __init__(self, values, dtype=None, bound=0.0, signed_zeros=False):
        self.values = np.asarray(values)
        self.dtype = np.dtype(self.values.dtype if dtype is None else dtype).newbyteorder("=")
        self._rounded = self.values.astype(self.dtype)
        self._bound = np.where(np.isfinite(self.values), bound, 0) * (FLOAT64_FACTOR if self.dtype == "f8" else 1)
        self._signed_zeros = signed_zeros
        self._accepted = None

    def fault_in(self, got):
        if (got.dtype, got.shape) != (self.dtype, self.values.shape):
            return f"got {got.dtype}{list(got.shape)}, not {self.dtype}{list(self.values.shape)}"
        if got.tobytes() == self._accepted:
            return None
        with np.errstate(all="ignore"):
            right = self._is_right(got)
        if right.all():
            self._accepted = got.tobytes()
            return None
        place = tuple(np.argwhere(~right)[0].tolist())
        return (
            f"{np.count_nonzero(~right)} of {got.size} are wrong; at {place} got {got[place]!r}, "
            f"not {self.values[place]!r} within {self._bound[place]:.3g}"
        )

    def _is_right(self, got):
        if self.dtype == bool:
            return got.view(np.uint8) == self._rounded
        right = got == self._rounded
        if self.dtype.kind != "f":
            return right
        low, high = self.values - self._bound, self.values + self._bound
        if self.dtype == np.float16:
            low, high = low.astype(np.float16), high.astype(np.float16)
        right |= ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(self.values))
        if self._signed_zeros:
            right &= (self.values != 0) | (np.signbit(got) == np.signbit(self.values))
        return right


def exactly(values):
    return Expected(values, signed_zeros=True)


def closely(values, dtype, signed_zeros=False):
    return Expected(values, dtype, RTOL * np.abs(values) + ATOL, signed_zeros)


def wide(x):
    return np.asarray(x).astype(np.float64)


@dataclass(frozen=True)
class Elementwise:
    """`function` gives the values. `like` gives the dtypes and the errors, and the values that are not floats."""

    arity: int
    function: Callable
    like: Callable | None = None
    signed_zeros: bool = True
    in_own_dtype: bool = False  # whether NumPy's answer is the right one to the bit
    atol: float = ATOL

    def __call__(self, *args):
        try:
            plain = np.asarray((self.like or self.function)(*args))
        except (TypeError, ValueError, OverflowError):
            raise RefusedError(shunter.DTypeError) from None
        if plain.dtype.kind != "f":
            return Expected(plain)
        if self.in_own_dtype:
            return exactly(plain)
        values = self.function(*(wide(np.asarray(x, plain.dtype)) for x in args))
        return Expected(values, plain.dtype, RTOL * np.abs(values) + self.atol, self.signed_zeros)
