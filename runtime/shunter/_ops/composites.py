"""Ops that are one function over other ops."""

import math
from functools import partial
from typing import Any

from shunter._dtypes import BOOL, FLOAT64, INT64, UINT64, Shape, is_integer, shape_text
from shunter._errors import DTypeError, ShapeError
from shunter._ops.base import Option, float_dtype, without_half
from shunter._ops.composite import Composite, Ops, Placeholder, composite
from shunter._options import parse_real
from shunter._sizes import assume, fixed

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
    if not fixed(math.prod(x.shape) > 0):  # An empty axis has no max.
        return ops.log(ops.sum(x, axis, keepdims)).astype(dtype)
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


@composite()
def bitwise_invert(ops: Ops, x: Placeholder) -> Any:
    """~x."""
    return ops.bitwise_xor(x, True if x.dtype == BOOL else int(~x.dtype.type(0)) if is_integer(x.dtype) else -1)


def _mixed(ops: Ops, z: Placeholder) -> Any:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = ops.bitwise_xor(z, ops.bitwise_right_shift(z, shift)) * factor
    return ops.bitwise_xor(z, ops.bitwise_right_shift(z, 31))


@composite(Option.sizes("shape"))
def random_bits(ops: Ops, seed: Placeholder, shape: Shape) -> Any:
    """Uniform uint64 values, the same for one seed on every backend: SplitMix64, from the first value of the seed's."""
    if seed.shape or not is_integer(seed.dtype):
        raise DTypeError(f"seed is {shape_text(seed.shape)} of {seed.dtype}; it must be one integer")
    if not all(assume(size >= 0) for size in shape):
        raise ShapeError(f"shape {shape} has a negative size")
    step = 0x9E3779B97F4A7C15
    # Seeds that differ by a few steps would otherwise give one sequence, shifted.
    state = _mixed(ops, seed.astype(UINT64) + step)
    return _mixed(ops, ops.reshape(ops.arange(math.prod(shape), UINT64), shape) * step + (state + step))


def flat_index(ops: Ops, indices: Placeholder, outer: Placeholder, size: int) -> Any:
    """outer * size + indices, once those are checked against an axis of this size and counted from its start."""
    zeros = ops.take(ops.full((size,), 0, INT64), indices)
    indices = indices.astype(INT64)
    return outer.astype(INT64) * size + ops.where(indices < 0, indices + size, indices) + zeros


FLAT_INDEX = Composite(flat_index, (Option.size("size"),))  # only the indexer makes it
