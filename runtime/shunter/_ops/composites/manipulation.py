"""Ops that join, repeat, shift or mask a tensor's parts."""

from typing import Any

from shunter._dtypes import INT64, Shape, shape_text
from shunter._errors import ArgumentError, ShapeError
from shunter._ops.base import Option
from shunter._ops.composite import Ops, Placeholder, composite, cutting
from shunter._ops.composites.searching import checked_counts
from shunter._ops.gathering import TAKE
from shunter._ops.movement import CONCAT, PAD, widths_for
from shunter._options import parse_choice, parse_integer
from shunter._sizes import assume, equal, maximum, minimum, same

_DIAGONAL = Option.size("k", 0)


def _parse_axis(value: Any) -> int | None:
    return (
        None
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null"))
        else parse_integer(value)
    )


AXIS_OR_NONE = Option("axis", "integer", _parse_axis, 0)


@composite(AXIS_OR_NONE, TAKE.options[1], extends=TAKE, integer_operands=("indices",))
def take(ops: Ops, x: Placeholder, indices: Placeholder, axis: int | None, fill: float | None) -> Any:
    """The entries of x at these indices along an axis; negative ones count from the end, and NO_INDEX gives fill."""
    return ops.take(x.flattened() if axis is None else x, indices, axis or 0, fill)


@composite(AXIS_OR_NONE, extends=CONCAT)
def concat(ops: Ops, tensors: list[Placeholder], axis: int | None) -> Any:
    """The tensors joined along an axis; or if that is none, as one vector."""
    return ops.concat([x.flattened() for x in tensors] if axis is None else tensors, axis or 0)


@composite(Option.integer("axis", 0))
def stack(ops: Ops, tensors: list[Placeholder], axis: int) -> Any:
    """The tensors joined along a new axis."""
    first = tensors[0].shape
    for position, x in enumerate(tensors):
        if x.ndim != len(first) or not all(map(assume, map(equal, x.shape, first))):
            raise ShapeError(
                f"tensor 0 is {shape_text(first)} and tensor {position} is {shape_text(x.shape)}; they must be alike"
            )
    return ops.concat([ops.expand_dims(x, axis) for x in tensors], axis)


@composite(Option.sizes("shift"), Option.integers("axis", None))
def roll(ops: Ops, x: Placeholder, shift: Shape, axis: Shape | None) -> Any:
    """x shifted along some axes, with what leaves one end coming in at the other. Without an axis, as one vector."""
    if axis is None:
        return ops.reshape(ops.roll(x.flattened(), sum(shift), 0), x.shape)
    if len(shift) != len(axis) and 1 not in (len(shift), len(axis)):
        raise ArgumentError(
            f"shift has {len(shift)} numbers and axis has {len(axis)}; give one for each, or one for all"
        )
    totals: dict[int, int] = {}
    if len(shift) != len(axis):
        axis, shift = axis * len(shift), shift * len(axis)
    for each, steps in zip(axis, shift, strict=True):
        totals[x.axis(each)] = totals.get(x.axis(each), 0) + steps
    for each, steps in totals.items():
        shape, kept = x.shape, -steps % maximum(x.shape[each], 1)
        # Only the sum of the two parts' lengths is known to be the axis's, so the shape is given again.
        x = ops.reshape(ops.concat([ops.slice(x, each, kept), ops.slice(x, each, None, kept)], each), shape)
    return x


def _repeated(ops: Ops, x: Placeholder, axis: int, count: int, each_element: bool) -> Any:
    if not assume(count >= 0):
        raise ArgumentError(f"cannot repeat something {count} times")
    spread = ops.expand_dims(x, new := axis + each_element)
    spread = ops.broadcast_to(spread, (*spread.shape[:new], count, *spread.shape[new + 1 :]))
    return ops.reshape(spread, (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))


@composite(Option.sizes("repetitions"))
def tile(ops: Ops, x: Placeholder, repetitions: Shape) -> Any:
    """x laid side by side, so many times along each of the last axes."""
    x = x[(None,) * (len(repetitions) - x.ndim)]
    for axis, count in zip(range(x.ndim - 1, -1, -1), repetitions[::-1], strict=False):
        x = _repeated(ops, x, axis, count, each_element=False)
    return x


@composite(Option.size("count"), Option.integer("axis", None))
def repeat_each(ops: Ops, x: Placeholder, count: int, axis: int | None) -> Any:
    """repeat, by one count."""
    x = x.flattened() if axis is None else x
    return _repeated(ops, x, x.axis(axis or 0), count, each_element=True)


@cutting(Option.integer("axis", None), integer_operands=("repeats",), vector_operands=("repeats",))
def repeat(ops: Ops, x: Placeholder, repeats: Placeholder, axis: int | None) -> Any:
    """Each entry along an axis so many times, by one count or one for each. Without an axis, x is one vector."""
    if not repeats.ndim:
        return ops.repeat_each(x, ops.item(repeats), axis)
    x = x.flattened() if axis is None else x
    length = x.shape[x.axis(axis or 0)]
    counts, least = checked_counts(ops, repeats, "repeats")
    counts = ops.broadcast_to(counts, (length,))
    total = ops.sum(counts)
    least, total = ops.item(least), maximum(0, ops.item(total))
    ends = ops.cumulative_sum(ops.not_negative(counts, least, "repeats"))
    # The source of a place is the number of entries that have ended by then.
    ended = ops.scatter(ops.zeros((total + 1,), INT64), ends, 1, combine="add")
    return ops.take(x, ops.cumulative_sum(ended[:total]), axis or 0)


def _columns_and_diagonal(ops: Ops, x: Placeholder, k: int) -> tuple[Any, Any]:
    """The number of each column, and for each row that of its place on the k-th diagonal."""
    if x.ndim < 2:
        raise ShapeError(f"x is {shape_text(x.shape)}, and must be a matrix or a stack of them")
    rows, columns = x.shape[-2:]
    return ops.arange(columns), ops.arange(rows)[:, None] + minimum(maximum(k, -rows), columns)


@composite(_DIAGONAL)
def tril(ops: Ops, x: Placeholder, k: int) -> Any:
    """x with zeros above its k-th diagonal."""
    return ops.where(ops.less_equal(*_columns_and_diagonal(ops, x, k)), x, False)


@composite(_DIAGONAL)
def triu(ops: Ops, x: Placeholder, k: int) -> Any:
    """x with zeros below its k-th diagonal."""
    return ops.where(ops.greater_equal(*_columns_and_diagonal(ops, x, k)), x, False)


_MODE = Option("mode", "word", parse_choice("constant", "edge", "reflect", "symmetric", "wrap"), "constant")


@composite(PAD.options[0], _MODE, PAD.options[1], extends=PAD)
def pad(ops: Ops, x: Placeholder, pad_width: Shape, mode: str, constant_values: float) -> Any:
    """x within a border. pad_width is one width, a pair (before, after), or a pair for each axis."""
    if mode == "constant":
        return ops.pad(x, pad_width, constant_values=constant_values)
    if constant_values != 0:
        raise ArgumentError(f'constant_values is for mode="constant", not {mode!r}')
    widths = widths_for(x.shape, pad_width)
    for axis, (before, size, after) in enumerate(zip(widths[::2], x.shape, widths[1::2], strict=True)):
        if same(before + after, 0):
            continue
        if not assume(maximum(size > 0, equal(before + after, 0))):
            raise ShapeError(f"axis {axis} is empty, so it has nothing to fill a border with in the mode {mode}")
        places = ops.arange(before + size + after) - before
        if mode == "edge":
            places = ops.clip(places, 0, size - 1)
        elif mode == "wrap":
            places = places % size
        else:  # Mirrored, with or without the outermost element twice.
            mirror = 2 * size - (2 if mode == "reflect" else 1)
            places = places % maximum(1, mirror + (mode == "symmetric"))
            places = ops.minimum(places, ops.subtract(mirror, places))
        x = ops.take(x, places, axis)
    return x


@composite(Option.size("size"))
def flat_index(ops: Ops, indices: Placeholder, outer: Placeholder, size: int) -> Any:
    """outer * size + indices, once those are checked against an axis of this size and counted from its start."""
    zeros = ops.take(ops.full((size,), 0, INT64), indices)
    indices = indices.astype(INT64)
    return outer.astype(INT64) * size + ops.where(indices < 0, indices + size, indices) + zeros
