"""Operators that read or write some of a tensor's places."""

import math
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, INT64, is_integer
from shunter._errors import ShapeError
from shunter._onnx.operators.shapes import given
from shunter._onnx.operators.table import Ints, X, chosen, operator
from shunter._onnx.steps import Steps
from shunter._sizes import Size, is_certain

_TO_THE_END = 2**31 - 1  # Exporters write this, or int64's largest.
_COMBINING = {"none": "set", "add": "add", "mean": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def along(x: Any, axis: int, rank: int) -> Any:
    """A vector that broadcasts along this axis."""
    return x[(slice(None), *[None] * (rank - 1 - axis))]


@operator("Slice")
def slice_of(
    ops: Steps, x: X, starts: X | Ints, ends: X | Ints, axes: X | Ints | None = None, steps: X | None = None
) -> Any:
    first, last = given(ops, starts), given(ops, ends)
    assert first
    assert last
    listed = given(ops, axes) or ops.arange(ops.length(first))
    steps = steps or ops.ones(first.shape, INT64)
    numbers, strides = ops.numbers(listed), ops.numbers(steps)
    if numbers is None or strides is None:
        return _slice_by_data(ops, x, listed, first, last, steps)
    for axis, start, stop, step in zip(numbers, ops.integers(first), ops.integers(last), strides, strict=True):
        is_to_the_end = is_certain(stop >= _TO_THE_END if step > 0 else stop <= -_TO_THE_END)
        if (start, step) != (0, 1) or not (is_to_the_end or stop == x.shape[x.axis(axis)]):
            x = ops.slice(x, axis, start, None if is_to_the_end else stop, step)
    return x


def _slice_by_data(ops: Steps, x: X, axes: X, *bounds: X) -> Any:
    shape = ops.vector(x.shape)
    defaults = ops.zeros((x.ndim,), INT64), shape, ops.ones((x.ndim,), INT64)
    start, stop, step = (ops.scatter(a, axes, b.astype(INT64)) for a, b in zip(defaults, bounds, strict=True))
    start, stop, back = *(ops.where(each < 0, each + shape, each) for each in (start, stop)), (step < 0).astype(INT64)
    start, stop = ops.clip(start, 0, shape - back), ops.clip(stop, -back, shape - back)
    for axis, count in enumerate(ops.sizes(ops.maximum(-ops.floor_divide(start - stop, step), 0))):
        x = ops.take(x, ops.arange(count) * step[axis] + start[axis], axis)
    return x


@operator("Gather")
def gather(ops: Steps, x: X, indices: X, *, axis: int = 0) -> Any:
    if not indices.ndim and (index := ops.known(indices)) is not None and ops.known(x) is None:
        return x[(*[slice(None)] * x.axis(axis), index.item())]
    return ops.take(x, indices, axis)


def _as_far_as(ops: Steps, x: X, indices: X, axis: int) -> Any:
    """On the other axes, the indices may be shorter than x."""
    for other, (size, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
        x = x if other == x.axis(axis) or size == wanted else ops.narrow(x, other, 0, wanted)
    return x


@operator("GatherElements")
def gather_elements(ops: Steps, x: X, indices: X, *, axis: int = 0) -> Any:
    return ops.take_along_axis(_as_far_as(ops, x, indices, axis), indices, axis)


def _flat_places(ops: Steps, x: X, indices: X, batch: int) -> tuple[Any, Any]:
    """x with the axes that are indexed as one, and the places along that."""
    if isinstance(count := indices.shape[-1], Size) or batch + count > x.ndim:
        raise ShapeError(f"each index has {count} parts, and x has {x.ndim - batch} axes for them")
    places = ops.reshape(ops.arange(math.prod(x.shape[:batch])), (*x.shape[:batch], *[1] * (indices.ndim - 1 - batch)))
    if (batch, count) == (0, 1):
        return x, indices[..., 0]
    for part in range(count):
        places = ops.flat_index(indices[..., part], places, x.shape[batch + part])
    rows = ops.reshape(x, (math.prod(x.shape[: batch + count]), *x.shape[batch + count :]))
    return rows, places if count else ops.broadcast_to(places, indices.shape[:-1])


@operator("GatherND")
def gather_nd(ops: Steps, x: X, indices: X, *, batch_dims: int = 0) -> Any:
    return ops.take(*_flat_places(ops, x, indices, batch_dims))


def _scattered(ops: Steps, x: X, indices: X, updates: X, axis: int, reduction: str) -> Any:
    combine = chosen("reduction", reduction, _COMBINING)
    if reduction != "mean":
        return ops.scatter(x, indices, updates, axis, combine)
    counts = ops.scatter(ops.ones(x.shape, INT64), indices, 1, axis, "add")
    if not is_integer(x.dtype):  # Divided first, the sum cannot overflow.
        shares = ops.take_along_axis(counts, indices, axis)
        wide = np.promote_types(x.dtype, np.float32)
        x32, updates32 = x.astype(wide) / counts.astype(wide), updates.astype(wide) / shares.astype(wide)
        return ops.scatter(x32, indices, updates32, axis, "add").astype(x.dtype)
    return ops.floor_divide(ops.scatter(x.astype(INT64), indices, updates.astype(INT64), axis, "add"), counts).astype(
        x.dtype
    )


@operator("ScatterND")
def scatter_nd(ops: Steps, x: X, indices: X, updates: X, *, reduction: str = "none") -> Any:
    rows, places = _flat_places(ops, x, indices, 0)
    updates = ops.reshape(updates, (places.size, *rows.shape[1:]))
    return ops.reshape(_scattered(ops, rows, along(places.flattened(), 0, rows.ndim), updates, 0, reduction), x.shape)


@operator("ScatterElements", "Scatter")
def scatter_elements(ops: Steps, x: X, indices: X, updates: X, *, axis: int = 0, reduction: str = "none") -> Any:
    if (part := _as_far_as(ops, x, indices, axis)) is x:
        return _scattered(ops, x, indices, updates, axis, reduction)
    places = ops.take_along_axis(_as_far_as(ops, ops.reshape(ops.arange(x.size), x.shape), part, axis), indices, axis)
    return ops.reshape(_scattered(ops, x.flattened(), places.flattened(), updates.flattened(), 0, reduction), x.shape)


@operator("TensorScatter")
def tensor_scatter(
    ops: Steps, cache: X, update: X, starts: X | None = None, *, mode: str = "linear", axis: int = -2
) -> Any:
    axis = cache.axis(axis)
    places = along(ops.arange(update.shape[axis]), axis, cache.ndim)
    places = places + along(starts or ops.zeros((1,), INT64), 0, cache.ndim)
    wraps = chosen("mode", mode, {"linear": False, "circular": True})
    return ops.scatter(cache, places % cache.shape[axis] if wraps else places, update, axis)


@operator("NonZero")
def nonzero(ops: Steps, x: X) -> Any:
    x = x if x.ndim else x[None]
    places = ops.first_nonzero(x, *ops.sizes(ops.count_nonzero(x)))
    steps = ops.vector([math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)])
    return ops.floor_divide(places, steps[:, None]) % ops.vector(x.shape)[:, None]


@operator("Compress")
def compress(ops: Steps, x: X, condition: X, *, axis: int | None = None) -> Any:
    return ops.take(x.flattened() if axis is None else x, nonzero(ops, condition)[0], axis or 0)


@operator("OneHot")
def one_hot(ops: Steps, indices: X, depth: X, values: X, *, axis: int = -1) -> Any:
    (count,), indices = ops.sizes(depth), ops.expand_dims(indices.astype(INT64), (axis,))
    places = along(ops.arange(count), indices.axis(axis), indices.ndim)
    return ops.where(ops.equal(ops.where(indices < 0, indices + count, indices), places), values[1], values[0])


@operator("Trilu")
def trilu(ops: Steps, x: X, k: X | None = None, *, upper: int = 1) -> Any:
    diagonals = ops.arange(x.shape[-1]) - ops.arange(x.shape[-2])[:, None]
    edge = ops.scalar(k) if k else 0
    return ops.where(diagonals >= edge if upper else diagonals <= edge, x, False)


@operator("ReverseSequence")
def reverse_sequence(ops: Steps, x: X, lengths: X, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    times, lengths = along(ops.arange(x.shape[time_axis]), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return ops.take_along_axis(x, ops.where(times < lengths, lengths - 1 - times, times), time_axis)


@operator("Unique")
def unique(ops: Steps, x: X, *, axis: int | None = None, sorted: int = 1) -> Any:
    x, axis = (x.flattened(), 0) if axis is None else (x, x.axis(axis))
    count = x.shape[axis]
    rows = ops.reshape(ops.moveaxis(x, axis, 0), (count, math.prod(x.shape[:axis] + x.shape[axis + 1 :])))

    def by_one_more_column(column: X, order: X) -> list[Any]:
        keys = ops.take(ops.take(rows, column, 1), order)
        return [column - 1, ops.take(order, ops.argsort(keys))]

    _, order = ops.while_loop(
        [ops.vector(rows.shape[1] - 1), ops.arange(count)], lambda at, _: at >= 0, by_one_more_column
    )
    in_order = ops.take(rows, order)
    begins = ops.any(ops.not_equal(in_order, ops.roll(in_order, 1, 0)), 1) | ops.equal(ops.arange(count), 0)
    firsts = ops.take(order, nonzero(ops, begins.astype(BOOL))[0])
    groups = ops.cumulative_sum(begins) - 1
    if not sorted:
        by_appearance = ops.argsort(firsts)
        firsts, groups = ops.take(firsts, by_appearance), ops.take(ops.argsort(by_appearance), groups)
    counts = ops.scatter(ops.zeros(firsts.shape, INT64), groups, 1, 0, "add")
    return ops.take(x, firsts, axis), firsts, ops.scatter(ops.zeros((count,), INT64), order, groups), counts
