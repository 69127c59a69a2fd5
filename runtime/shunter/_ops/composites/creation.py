"""Ops that make tensors from a few numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, Shape, is_integer
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._ops.base import Option, scalar_array
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._ops.movement import ARANGE, FULL, parse_fill
from shunter._sizes import Size, assume, is_certain, maximum, minimum

_SHAPE, _DTYPE = Option.sizes("shape"), Option.dtype()


def _parse_value(value: Any) -> float:
    return value if isinstance(value, Size) else parse_fill(value)


def _number(name: str, *default: Any) -> Option:
    return Option(name, "number", _parse_value, *default)._replace(takes_sizes=True)


@composite(_SHAPE, _number("value", None), _DTYPE, _number("fill_value", None), extends=FULL)
def full(ops: Ops, shape: Shape, value: float | None, dtype: DType | None, fill_value: float | None) -> Any:
    """A tensor of one value, which may also be given as fill_value."""
    return ops.full(shape, one_value(value, fill_value), dtype)


def one_value(value: Any, fill_value: Any) -> Any:
    if (value is None) == (fill_value is None):
        raise ArgumentError("full: value must be given" + ", and only once" * (value is not None))
    return fill_value if value is None else value


@composite(_SHAPE, _DTYPE)
def zeros(ops: Ops, shape: Shape, dtype: DType | None) -> Any:
    """A tensor of zeros; float32 by default."""
    return ops.full(shape, 0.0, dtype)


@composite(_SHAPE, _DTYPE)
def ones(ops: Ops, shape: Shape, dtype: DType | None) -> Any:
    """A tensor of ones; float32 by default."""
    return ops.full(shape, 1.0, dtype)


@composite(_number("fill_value"), _DTYPE)
def full_like(ops: Ops, x: Placeholder, fill_value: float, dtype: DType | None) -> Any:
    """A tensor of one value, with the shape and by default the dtype of x."""
    return ops.full(x.shape, fill_value, x.dtype if dtype is None else dtype)


@composite(_DTYPE)
def zeros_like(ops: Ops, x: Placeholder, dtype: DType | None) -> Any:
    """Zeros, with the shape and by default the dtype of x."""
    return ops.full_like(x, 0, dtype)


@composite(_DTYPE)
def ones_like(ops: Ops, x: Placeholder, dtype: DType | None) -> Any:
    """Ones, with the shape and by default the dtype of x."""
    return ops.full_like(x, 1, dtype)


@composite(Option.size("n_rows"), Option.size("n_cols", None), Option.size("k", 0), _DTYPE)
def eye(ops: Ops, n_rows: int, n_cols: int | None, k: int, dtype: DType | None) -> Any:
    """A matrix with ones on its k-th diagonal, and zeros elsewhere; square and float32 by default."""
    n_cols = n_rows if n_cols is None else n_cols
    if not (assume(n_rows >= 0) and assume(n_cols >= 0)):
        raise ShapeError(f"a matrix cannot be {n_rows} by {n_cols}")
    on_it = ops.equal(ops.arange(n_cols) - ops.arange(n_rows)[:, None], minimum(maximum(k, -n_rows), n_cols))
    return on_it.astype(FLOAT32 if dtype is None else dtype)


def range_options(start: Any, stop: Any, step: Any, dtype: Any) -> tuple[Any, ...]:
    """arange's options, from the arguments of a function."""
    if stop is None and type(start) is type(step) is int:  # arange(n) is so quick that the checks below would show.
        return None, start, step, dtype
    if isinstance(stop, str | type | np.dtype):
        raise ArgumentError(
            f"arange: takes start, stop and step; give a dtype by name, as in arange({start}, dtype=...)"
        )
    # In a trace, an integer tensor's item is a size.
    start, stop, step = (x.item() if getattr(x, "ndim", None) == 0 else x for x in (start, stop, step))
    return (None, start, step, dtype) if stop is None else (start, stop, step, dtype)


def range_terms(start: Any, stop: Any, step: Any, dtype: DType | None) -> tuple[Any, Any, DType, int, DType]:
    """From arange's settled options: the first value, the step and their dtype; and the result's length and dtype."""
    if stop is None:
        start, stop = 0, start
    if stop is None:
        raise ArgumentError("arange: stop must be given")
    start, backward = 0 if start is None else start, is_certain(step <= 0)
    if not assume(step < 0 if backward else step > 0):
        raise ArgumentError(f"arange: step must be a number that is not 0, not {step}")
    if any(isinstance(x, float) for x in (start, stop, step)):
        if any(isinstance(x, Size) for x in (start, stop, step)):
            raise ArgumentError("arange: a size that changes from call to call needs integers; scale the result")
        if not math.isfinite(steps := (stop - start) / step):
            raise ArgumentError(f"arange: there is no finite number of steps of {step} from {start} to {stop}")
        first, terms_dtype, length, default = float(start), FLOAT64, max(0, math.ceil(steps)), FLOAT32
    else:
        span, stride = (start - stop, -step) if backward else (stop - start, step)
        first, terms_dtype, length, default = start, INT64, maximum(0, (span + stride - 1) // stride), INT64
    dtype = default if dtype is None else dtype
    if dtype == BOOL and not assume(length <= 2):
        raise DTypeError(f"arange: bool cannot count to {stop}; use an integer dtype")
    if terms_dtype == INT64 and not any(isinstance(x, Size) for x in (start, stop, step)):
        ends = (start, start + (length - 1) * step) if length else (0, 0)
        if is_integer(dtype):
            scalar_array("arange", ends[0], dtype)  # which refuses what does not fit, as NumPy does
        if not all(-(2**63) <= x < 2**63 for x in (*ends, step, start, ends[1] - ends[0])):
            if not is_integer(dtype):
                return float(start), float(step), FLOAT64, length, dtype
            scalar_array("arange", ends[1], dtype)
            return start % 2**64, step % 2**64, UINT64, length, dtype  # Sums wrap, and end where they should.
    return first, step, terms_dtype, length, dtype


@composite(Option.size("length"), Option.dtype())
def ramp(ops: Ops, first: Placeholder, step: Placeholder, length: int, dtype: DType) -> Any:
    """first, first + step and so on. They are operands, so that one plan serves all their values."""
    return (ops.arange(stop=length, dtype=first.dtype) * step + first).astype(dtype)


@composite(_number("start", None), _number("stop", None), _number("step", 1), _DTYPE, extends=ARANGE)
def arange(ops: Ops, start: float | None, stop: float | None, step: float, dtype: DType | None) -> Any:
    """start, start + step, ... up to but not including stop. One number is the stop. Integers give int64."""
    first, step, terms_dtype, length, dtype = range_terms(start, stop, step, dtype)
    if terms_dtype == INT64 and first == 0 and step == 1:
        return ops.arange(stop=length, dtype=dtype)
    return ops.ramp(ops.full((), first, terms_dtype), ops.full((), step, terms_dtype), length, dtype)


def linspace_dtype(ends: Sequence[Any], dtype: Any) -> Any:
    """The op holds numbers as float64 too, so only its caller can tell whether one of the ends was."""
    return FLOAT64 if dtype is None and any(str(getattr(x, "dtype", "")).endswith("float64") for x in ends) else dtype


@composite(Option.size("num", 50), Option.flag("endpoint", True), _DTYPE, numbers_in=FLOAT64)
def linspace(ops: Ops, start: Placeholder, stop: Placeholder, num: int, endpoint: bool, dtype: DType | None) -> Any:
    """num evenly spaced values from start to stop, along a new first axis; float32 by default."""
    if not assume(num >= 0):
        raise ArgumentError(f"num must be at least 0, not {num}")
    start, stop, steps = start.astype(FLOAT64), stop.astype(FLOAT64), maximum(1, num - endpoint)
    counts = ops.arange(num, dtype=FLOAT64)[(..., *[None] * max(start.ndim, stop.ndim))]
    # The ends are scaled where their span would overflow, or a step underflow.
    are_tiny = ops.maximum(ops.abs(start), ops.abs(stop)) < 2.0**-900
    scale = ops.where(ops.isinf(stop - start), 2, ops.where(are_tiny, ops.full((), 2.0**-200, FLOAT64), 1))
    values = counts * ((stop / scale - start / scale) / steps) + start / scale
    dtype = FLOAT32 if dtype is None else dtype
    if dtype == FLOAT64:  # Any other has the same for such values, scaled or not.
        values = values * scale
    # The ends are the given values themselves, whatever rounding has made of them.
    first, values, last = (
        ops.broadcast_to((ops.floor(x) if is_integer(dtype) else x).astype(dtype), values.shape)
        for x in (start, values, stop)
    )
    return ops.reshape(ops.concat([first[:1], values[1:steps], last[steps:]]), values.shape)
