"""Random numbers. They follow from the seed alone, so every backend and export gives the same, but for rounding."""

import math
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, Shape, is_integer, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._ops.base import Option, float_dtype, without_half
from shunter._ops.bisect import places_in_sorted
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._ops.gathering import NO_INDEX
from shunter._options import parse_real
from shunter._sizes import assume

_SEED = ("seed",)
_LIKELIEST_WEIGHT = 2.0**32


def _mixed(z: Placeholder) -> Placeholder:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> shift)) * factor
    return z ^ (z >> 31)


@composite(Option.sizes("shape"), integer_operands=_SEED)
def random_bits(ops: Ops, seed: Placeholder, shape: Shape) -> Any:
    """Uniform uint64 values, the same for one seed on every backend: SplitMix64, from the first value of the seed's."""
    if seed.shape or not is_integer(seed.dtype):
        raise DTypeError(f"seed is {shape_text(seed.shape)} of {seed.dtype}; it must be one integer")
    if not all(assume(size >= 0) for size in shape):
        raise ShapeError(f"shape {shape} has a negative size")
    step = 0x9E3779B97F4A7C15
    # Seeds that differ by a few steps would otherwise give one sequence, shifted.
    state = _mixed(seed.astype(UINT64) + step)
    return _mixed(ops.reshape(ops.arange(math.prod(shape), dtype=UINT64), shape) * step + (state + step))


@composite(
    Option.sizes("shape"),
    Option("low", "number", parse_real, 0.0),
    Option("high", "number", parse_real, 1.0),
    Option.dtype(),
    integer_operands=_SEED,
)
def random_uniform(ops: Ops, seed: Placeholder, shape: Shape, low: float, high: float, dtype: DType | None) -> Any:
    """Uniform floats from low up to but not including high; float32 by default."""
    dtype = FLOAT32 if dtype is None else dtype
    if dtype.kind != "f":
        raise DTypeError(f"makes floats, not {dtype}; for integers, take random_bits % n")
    limits = np.finfo(dtype)
    if max(abs(low), abs(high), high - low) > float(limits.max) or not dtype.type(low) < dtype.type(high):
        raise ArgumentError(f"low must be below high, and {dtype} must hold their distance; they are {low} and {high}")
    digits = limits.nmant + 1
    whole = (ops.random_bits(seed, shape) >> (64 - digits)).astype(INT64 if dtype == FLOAT64 else INT32)
    values = whole.astype(without_half(dtype)) * 2.0**-digits * (high - low) + low
    return ops.minimum(values.astype(dtype), float(np.nextafter(dtype.type(high), -np.inf, dtype=dtype)))


@composite(Option.size("count", None), integer_operands=_SEED)
def random_categorical(ops: Ops, seed: Placeholder, logits: Placeholder, count: int | None) -> Any:
    """An index into the last axis, drawn by softmax(logits); or count of them. NO_INDEX if a line has no softmax."""
    if not logits.ndim or not assume(logits.shape[-1] > 0):
        raise ShapeError(f"logits are {shape_text(logits.shape)}, and need a last axis with something to choose")
    logits = logits.astype(without_half(float_dtype(logits.dtype)))
    largest = ops.max(logits, -1, keepdims=True)
    # Integers sum exactly in any order, so that what has no weight is never drawn.
    weights = ops.exp(ops.where(ops.equal(logits, largest), 0, logits - largest)) * _LIKELIEST_WEIGHT
    bounds = ops.cumulative_sum(ops.where(largest > -math.inf, weights, 0).astype(INT64), -1)
    total, bits = bounds[..., -1:], ops.random_bits(seed, (*logits.shape[:-1], 1 if count is None else count))
    # A fraction of the total, so that a weight's rounding moves a draw no further than it moves the bounds.
    fraction, whole = bits >> 32, total.astype(UINT64)
    draws = (whole >> 32) * fraction + ((whole & 0xFFFFFFFF) * fraction >> 32)
    places = places_in_sorted(ops, bounds, draws.astype(INT64), after_equals=True)
    places = ops.where(total > 0, places, NO_INDEX)
    return places[..., 0] if count is None else places
