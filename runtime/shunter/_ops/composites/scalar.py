"""Functions of each element that the scalar primitives can spell."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, INT8, INT64, UINT64, DType, is_integer
from shunter._errors import DTypeError
from shunter._ops.base import OperandType, Option, float_dtype, without_half
from shunter._ops.composite import Composite, Ops, Placeholder, composite
from shunter._ops.elementwise import ROUND
from shunter._options import parse_integer

_LN_2 = math.log(2)
_HUGE = 2.0**28  # beside its square, 1 is lost


class OfFloats(Composite):
    """Its dtype is that of exp. The function is given float32 or float64."""

    def common_dtype(self, types: Sequence[OperandType]) -> DType:
        return float_dtype(super().common_dtype(types))

    def compute(self, ops: Ops, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
        dtype = np.result_type(*(float_dtype(x.dtype) for x in tensors.values()))
        floats = {name: x.astype(self.computed_in(dtype)) for name, x in tensors.items()}
        return super().compute(ops, floats, options).astype(dtype)

    def computed_in(self, dtype: DType) -> DType:
        return without_half(dtype)


class _InAFloat(OfFloats):
    """The function is given float16 too."""

    def computed_in(self, dtype: DType) -> DType:
        return dtype


@composite()
def clip(ops: Ops, x: Placeholder, min: Placeholder | None = None, max: Placeholder | None = None) -> Any:
    """x, but no less than min and no more than max; a NaN stays."""
    result = x if min is None else ops.maximum(x, min)
    return result if max is None else ops.minimum(result, max)


@composite()
def positive(ops: Ops, x: Placeholder) -> Any:
    """+x, which is a copy."""
    return x


@composite()
def real(ops: Ops, x: Placeholder) -> Any:
    """A copy of x, since no dtype is complex."""
    return x


@composite()
def conj(ops: Ops, x: Placeholder) -> Any:
    """A copy of x, since no dtype is complex."""
    return x


@composite()
def imag(ops: Ops, x: Placeholder) -> Any:
    """Zeros, since no dtype is complex."""
    return ops.zeros_like(x)


@composite()
def square(ops: Ops, x: Placeholder) -> Any:
    """x * x."""
    x = x.astype(INT8) if x.dtype == BOOL else x
    return x * x


@composite()
def reciprocal(ops: Ops, x: Placeholder) -> Any:
    """1 / x; integers give float64."""
    return 1 / x


@OfFloats
def rsqrt(ops: Ops, x: Placeholder) -> Any:
    """1 / sqrt(x)."""
    return 1 / ops.sqrt(x)


@composite()
def sign(ops: Ops, x: Placeholder) -> Any:
    """-1, 0 or 1; a NaN stays."""
    if x.dtype == BOOL:
        raise DTypeError("is not defined for bool; convert with astype")
    if is_integer(x.dtype):
        return ops.clip(x, None if x.dtype.kind == "u" else -1, 1)
    return ops.where(ops.abs(x) > 0, ops.copysign(1, x), ops.abs(x))


@composite()
def signbit(ops: Ops, x: Placeholder) -> Any:
    """Whether x has a minus sign, as -0.0 does."""
    return (ops.copysign(1, x) if x.dtype.kind == "f" else x) < 0


@composite()
def ceil(ops: Ops, x: Placeholder) -> Any:
    """The smallest whole number that is not below x."""
    return ops.copysign(ops.floor(-x), x) if x.dtype.kind == "f" else x


@composite()
def trunc(ops: Ops, x: Placeholder) -> Any:
    """x without its fraction."""
    return ops.copysign(ops.floor(ops.abs(x)), x) if x.dtype.kind == "f" else x


def _nearest_multiple(ops: Ops, x: Placeholder, step: int) -> Any:
    """In integers, since float64 would lose the last digits of large ones. A result that does not fit wraps."""
    wide = x.astype(UINT64 if x.dtype.kind == "u" else INT64)
    if step > np.iinfo(wide.dtype).max:
        return ops.zeros_like(x)
    count, rest = ops.floor_divide(wide, step), wide % step
    goes_up = (rest > step // 2) | (ops.equal(rest, step // 2) & (count & 1).astype(BOOL))
    return ((count + goes_up) * step).astype(x.dtype)


@composite(Option("decimals", "integer", partial(parse_integer, lowest=-308, highest=308), 0), extends=ROUND)
def round(ops: Ops, x: Placeholder, decimals: int) -> Any:
    """The nearest whole number, or the nearest with this many decimals; a half goes to the even one."""
    if x.dtype.kind != "f":
        return x if decimals >= 0 else _nearest_multiple(ops, x, 10**-decimals)
    floats, scale = x.astype(without_half(x.dtype)), 10.0 ** abs(decimals)
    if decimals < 0:
        count = ops.round(floats / scale)
        return ops.where(ops.equal(count, 0), count, count * scale).astype(x.dtype)
    return ops.where(ops.isfinite(floats * scale), ops.round(floats * scale) / scale, floats).astype(x.dtype)


@_InAFloat
def nextafter(ops: Ops, a: Placeholder, b: Placeholder) -> Any:
    """The float next to a, in the direction of b."""
    dtype, limits = a.dtype, np.finfo(a.dtype)
    eps, largest, direction = float(limits.eps), float(limits.max), ops.where(a < b, ops.full((), 1, dtype), -1)
    # A little more than half of the spacing rounds to the neighbour. Small values are scaled, so that it is normal.
    scale = ops.where(ops.abs(a) < 1, ops.full((), 4 / eps, dtype), 1)
    normal = (a * scale + direction * (ops.abs(a * scale) * (eps / 2 * (1 + eps)))) / scale
    subnormal = ops.where(ops.equal(a, 0), direction, a)  # which gives the sign, of a zero too
    subnormal = ops.copysign(a + direction * float(limits.smallest_subnormal), subnormal)
    result = ops.where(ops.abs(a) < 2 * float(limits.tiny), subnormal, normal)
    result = ops.where(ops.isinf(a), ops.copysign(largest, a), result)
    return ops.where(ops.equal(a, b) | ops.isnan(b), b, result)


@composite()
def isnan(ops: Ops, x: Placeholder) -> Any:
    """Whether x is NaN."""
    return ops.not_equal(x, x)


@composite()
def isinf(ops: Ops, x: Placeholder) -> Any:
    """Whether x is infinite."""
    return ops.equal(ops.abs(x), math.inf) if x.dtype.kind == "f" else ops.full(x.shape, False)


@composite()
def isfinite(ops: Ops, x: Placeholder) -> Any:
    """Whether x is neither infinite nor NaN."""
    return ops.abs(x) < math.inf if x.dtype.kind == "f" else ops.full(x.shape, True)


@composite(numbers_in=BOOL)
def logical_and(ops: Ops, a: Placeholder, b: Placeholder) -> Any:
    """Whether neither a nor b is 0."""
    return a.astype(BOOL) & b.astype(BOOL)


@composite(numbers_in=BOOL)
def logical_or(ops: Ops, a: Placeholder, b: Placeholder) -> Any:
    """Whether a or b is not 0."""
    return a.astype(BOOL) | b.astype(BOOL)


@composite(numbers_in=BOOL)
def logical_xor(ops: Ops, a: Placeholder, b: Placeholder) -> Any:
    """Whether just one of a and b is 0."""
    return a.astype(BOOL) ^ b.astype(BOOL)


@composite(numbers_in=BOOL)
def logical_not(ops: Ops, x: Placeholder) -> Any:
    """Whether x is 0."""
    return x.astype(BOOL) ^ True


@composite()
def bitwise_invert(ops: Ops, x: Placeholder) -> Any:
    """~x."""
    return x ^ (True if x.dtype == BOOL else int(~x.dtype.type(0)) if is_integer(x.dtype) else -1)


@OfFloats
def log10(ops: Ops, x: Placeholder) -> Any:
    """The logarithm to the base 10."""
    result = ops.log(x) * (1 / math.log(10))
    # What is within its rounding error of a whole number is that number, so that powers of ten come out exact.
    whole = ops.round(result)
    return ops.where(ops.abs(result - whole) < ops.abs(whole) * (1.5 * float(np.finfo(x.dtype).eps)), whole, result)


@OfFloats
def logaddexp(ops: Ops, a: Placeholder, b: Placeholder) -> Any:
    """log(exp(a) + exp(b)), without its overflow."""
    gap = ops.where(ops.equal(a, b), 0, ops.abs(a - b))  # Two infinities have no difference.
    return ops.maximum(a, b) + ops.log1p(ops.exp(-gap))


@OfFloats
def tan(ops: Ops, x: Placeholder) -> Any:
    """The tangent, of radians."""
    return ops.sin(x) / ops.cos(x)


@OfFloats
def asin(ops: Ops, x: Placeholder) -> Any:
    """The inverse sine, from -pi/2 to pi/2."""
    return ops.atan2(x, ops.sqrt((1 - x) * (1 + x)))


@OfFloats
def acos(ops: Ops, x: Placeholder) -> Any:
    """The inverse cosine, from 0 to pi."""
    return ops.atan2(ops.sqrt((1 - x) * (1 + x)), x)


@OfFloats
def atan(ops: Ops, x: Placeholder) -> Any:
    """The inverse tangent, from -pi/2 to pi/2."""
    return ops.atan2(x, 1)


@OfFloats
def sinh(ops: Ops, x: Placeholder) -> Any:
    """The hyperbolic sine."""
    # It is 2 sinh(x/2) cosh(x/2). exp(x) itself would overflow before the result does.
    less_one = ops.expm1(ops.minimum(ops.abs(x), 100 if x.dtype == FLOAT32 else 800) * 0.5)
    inverse = 1 / (less_one + 1)
    result = (less_one + less_one * inverse) * ((less_one + 1 + inverse) * 0.5)
    return ops.where(ops.abs(x) < 1 / _HUGE, x, ops.copysign(result, x))


@OfFloats
def cosh(ops: Ops, x: Placeholder) -> Any:
    """The hyperbolic cosine."""
    root = ops.exp(ops.abs(x) * 0.5)  # exp(x) itself would overflow before the result does.
    half = root * 0.5 * root
    return half + 0.25 / half


@OfFloats
def asinh(ops: Ops, x: Placeholder) -> Any:
    """The inverse hyperbolic sine."""
    size = ops.abs(x)
    is_huge = size > _HUGE
    logarithm = ops.log1p(ops.where(is_huge, size - 1, size + size * size / (1 + ops.sqrt(1 + size * size))))
    return ops.copysign(ops.where(is_huge, logarithm + _LN_2, logarithm), x)


@OfFloats
def acosh(ops: Ops, x: Placeholder) -> Any:
    """The inverse hyperbolic cosine."""
    is_huge, above_one = x > _HUGE, x - 1
    logarithm = ops.log1p(ops.where(is_huge, above_one, above_one + ops.sqrt(above_one * (ops.abs(x) + 1))))
    return ops.where(is_huge, logarithm + _LN_2, logarithm)


@OfFloats
def atanh(ops: Ops, x: Placeholder) -> Any:
    """The inverse hyperbolic tangent."""
    size = ops.abs(x)
    return ops.copysign(ops.log1p(2 * size / (1 - size)) * 0.5, x)
