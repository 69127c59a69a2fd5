"""Ops that are one function over other ops."""

import math
from functools import partial
from typing import Any

from shunter._dtypes import FLOAT64, Shape, shape_text
from shunter._errors import ShapeError
from shunter._ops.base import Option, float_dtype, parse_integers, parse_size, without_half
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._ops.movement import exact_fill, parse_fill
from shunter._options import parse_real
from shunter._sizes import assume

_AXES, _KEEPDIMS = Option.integers("axis", None), Option.flag("keepdims", False)


@composite()
def clip(ops: Ops, x: Placeholder, min: Placeholder | None = None, max: Placeholder | None = None) -> Any:
    """x, but no less than min and no more than max; a NaN stays."""
    result = ops.astype(x, x.dtype) if min is None else ops.maximum(x, min)
    return result if max is None else ops.minimum(result, max)


@composite(_AXES, _KEEPDIMS)
def logsumexp(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool) -> Any:
    """log(sum(exp(x))), without its overflow."""
    dtype = float_dtype(x.dtype)
    x = x.astype(without_half(dtype))
    largest = ops.max(x, axis, keepdims=True)
    shift = ops.where(ops.abs(largest) < math.inf, largest, 0)
    total = ops.sum(ops.exp(x - shift), axis, keepdims)
    return (ops.log(total) + ops.reshape(shift, total.shape)).astype(dtype)


@composite(_AXES, _KEEPDIMS, Option("correction", "number", partial(parse_real, lowest=0), 0.0))
def var(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool, correction: float) -> Any:
    """The variance: the sum of squared deviations over their count less correction. Integers give float64."""
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
    x = x.astype(without_half(dtype))
    deviations = x - ops.mean(x, axis, keepdims=True)
    # A mean, unlike a sum, does not overflow on the way.
    variance = ops.mean(deviations * deviations, axis, keepdims)
    if correction:
        count = ops.full((), math.prod(x.shape if axis is None else (x.shape[each] for each in axis)), x.dtype)
        variance *= count / ops.relu(count - correction)
    return variance.astype(dtype)


def _parse_widths(value: Any) -> Shape:
    """NumPy's pairs become one list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        value = [width for pair in value for width in pair]
    return parse_integers(value, parse_size)


@composite(
    Option("pad_width", "integers", _parse_widths, takes_sizes=True),
    Option("constant_values", "number", parse_fill, 0),
)
def pad(ops: Ops, x: Placeholder, pad_width: Shape, constant_values: float) -> Any:
    """x within a border of one value. pad_width is one width, a pair (before, after), or a pair for each axis."""
    rank = len(x.shape)
    widths = (pad_width * 2 * rank)[: 2 * rank] if len(pad_width) in (1, 2) else pad_width
    if len(widths) != 2 * rank or not all(assume(width >= 0) for width in widths):
        raise ShapeError(
            f"x is {shape_text(x.shape)}, so pad_width is 1, 2 or {2 * rank} widths from 0, not {pad_width}"
        )
    value, result = exact_fill("pad", constant_values, x.dtype), x
    for axis in (axis for axis in reversed(range(rank)) if widths[2 * axis : 2 * axis + 2] != (0, 0)):
        shapes = ((*result.shape[:axis], width, *result.shape[axis + 1 :]) for width in widths[2 * axis : 2 * axis + 2])
        before, after = (ops.full(shape, value, x.dtype) for shape in shapes)
        result = ops.concat([before, result, after], axis)
    return ops.astype(x, x.dtype) if result is x else result
