"""Reductions, scans and differences."""

import math
from functools import partial
from typing import Any

from shunter._dtypes import BOOL, FLOAT64, DType, Shape
from shunter._ops.along_axis import CUMULATIVE_PROD, CUMULATIVE_SUM, PROD, SUM
from shunter._ops.base import Option, float_dtype, without_half
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._options import parse_integer, parse_real
from shunter._sizes import fixed

AXES, KEEPDIMS = SUM.options
_CORRECTION = Option("correction", "number", partial(parse_real, lowest=0), 0.0)
_SCAN_OPTIONS = Option.integer("axis", None), Option.dtype(), Option.flag("include_initial", False)
_HIGHEST_DIFFERENCE = 256  # each is a step


def _in(x: Placeholder, dtype: DType | None) -> Placeholder:
    return x if dtype is None else x.astype(dtype)


@composite(AXES, KEEPDIMS, Option.dtype(), extends=SUM)
def sum(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool, dtype: DType | None) -> Any:
    """The sum; without a dtype, integers and bools give 64 bits."""
    return _in(ops.sum(_in(x, dtype), axis, keepdims), dtype)


@composite(AXES, KEEPDIMS, Option.dtype(), extends=PROD)
def prod(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool, dtype: DType | None) -> Any:
    """The product; without a dtype, integers and bools give 64 bits."""
    return _in(ops.prod(_in(x, dtype), axis, keepdims), dtype)


@composite(AXES, KEEPDIMS, numbers_in=BOOL)
def count_nonzero(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool) -> Any:
    """How many elements are not 0."""
    return ops.sum(x.astype(BOOL), axis, keepdims)


@composite(AXES, KEEPDIMS, numbers_in=BOOL)
def any(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool) -> Any:
    """Whether some element is not 0."""
    fold = ops.max if fixed(x.size > 0) else ops.sum  # An empty axis has no max.
    return fold(x.astype(BOOL), axis, keepdims).astype(BOOL)


@composite(AXES, KEEPDIMS, numbers_in=BOOL)
def all(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool) -> Any:
    """Whether no element is 0."""
    fold = ops.min if fixed(x.size > 0) else ops.prod
    return fold(x.astype(BOOL), axis, keepdims).astype(BOOL)


@composite(AXES, KEEPDIMS)
def logsumexp(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool) -> Any:
    """log(sum(exp(x))), without its overflow."""
    dtype = float_dtype(x.dtype)
    x = x.astype(without_half(dtype))
    if not fixed(x.size > 0):  # An empty axis has no max.
        return ops.log(ops.sum(x, axis, keepdims)).astype(dtype)
    largest = ops.max(x, axis, keepdims=True)
    shift = ops.where(ops.isfinite(largest), largest, 0)
    total = ops.sum(ops.exp(x - shift), axis, keepdims)
    return (ops.log(total) + ops.reshape(shift, total.shape)).astype(dtype)


def averaged_dtype(x: Placeholder) -> DType:
    return x.dtype if x.dtype.kind == "f" else FLOAT64


@composite(AXES, KEEPDIMS, _CORRECTION)
def var(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool, correction: float) -> Any:
    """The variance: the sum of squared deviations over their count less correction. Integers give float64."""
    dtype = averaged_dtype(x)
    x = x.astype(without_half(dtype))
    deviations = x - ops.mean(x, axis, keepdims=True)
    # A mean, unlike a sum, does not overflow on the way.
    variance = ops.mean(deviations * deviations, axis, keepdims)
    if correction:
        count = ops.full((), math.prod(x.shape if axis is None else (x.shape[each] for each in axis)), x.dtype)
        variance *= count / ops.relu(count - correction)
    return variance.astype(dtype)


@composite(AXES, KEEPDIMS, _CORRECTION)
def std(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool, correction: float) -> Any:
    """The standard deviation, which is the square root of var."""
    dtype = averaged_dtype(x)
    return ops.sqrt(ops.var(x.astype(without_half(dtype)), axis, keepdims, correction)).astype(dtype)


def _after_a_first(ops: Ops, x: Placeholder, axis: int | None, value: int) -> Any:
    widths = [(int(each == x.axis(axis or 0)), 0) for each in range(x.ndim)]
    return ops.pad(x, widths, constant_values=value)


@composite(*_SCAN_OPTIONS, extends=CUMULATIVE_SUM)
def cumulative_sum(ops: Ops, x: Placeholder, axis: int | None, dtype: DType | None, include_initial: bool) -> Any:
    """The running sum along an axis; without a dtype, integers and bools give 64 bits."""
    result = _in(ops.cumulative_sum(_in(x, dtype), axis), dtype)
    return _after_a_first(ops, result, axis, 0) if include_initial else result


@composite(*_SCAN_OPTIONS, extends=CUMULATIVE_PROD)
def cumulative_prod(ops: Ops, x: Placeholder, axis: int | None, dtype: DType | None, include_initial: bool) -> Any:
    """The running product along an axis; without a dtype, integers and bools give 64 bits."""
    result = _in(ops.cumulative_prod(_in(x, dtype), axis), dtype)
    return _after_a_first(ops, result, axis, 1) if include_initial else result


@composite(*_SCAN_OPTIONS[:2])
def cumsum(ops: Ops, x: Placeholder, axis: int | None, dtype: DType | None) -> Any:
    """cumulative_sum, but without an axis it runs through all of x."""
    return ops.cumulative_sum(x.flattened() if axis is None else x, axis, dtype)


@composite(*_SCAN_OPTIONS[:2])
def cumprod(ops: Ops, x: Placeholder, axis: int | None, dtype: DType | None) -> Any:
    """cumulative_prod, but without an axis it runs through all of x."""
    return ops.cumulative_prod(x.flattened() if axis is None else x, axis, dtype)


@composite(
    Option("n", "integer", partial(parse_integer, lowest=0, highest=_HIGHEST_DIFFERENCE), 1), Option.integer("axis", -1)
)
def diff(
    ops: Ops, x: Placeholder, n: int, axis: int, prepend: Placeholder | None = None, append: Placeholder | None = None
) -> Any:
    """Each element less the one before it along an axis, n times over, once prepend and append are joined to x."""
    axis = x.axis(axis)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [each if each.ndim else ops.broadcast_to(each, edge) for each in (prepend, x, append) if each is not None]
    x = ops.concat(parts, axis) if parts[1:] else x
    difference = ops.not_equal if x.dtype == BOOL else ops.subtract
    for _ in range(n):
        x = difference(ops.slice(x, axis, 1), ops.slice(x, axis, None, -1))
    return x
