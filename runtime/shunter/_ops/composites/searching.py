"""Searches, sets and counts."""

from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT64, INT64, Shape, is_integer, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._ops.base import Option
from shunter._ops.bisect import places_in_sorted
from shunter._ops.composite import Ops, Placeholder, composite, cutting
from shunter._ops.movement import parse_fill
from shunter._options import parse_choice
from shunter._sizes import assume, equal, fixed, maximum

_EQUAL_NAN = Option.flag("equal_nan", False)


@composite(
    Option("side", "word", parse_choice("left", "right"), "left"),
    integer_operands=("sorter",),
    vector_operands=("a", "sorter"),
)
def searchsorted(ops: Ops, a: Placeholder, values: Placeholder, side: str, sorter: Placeholder | None = None) -> Any:
    """Where each value would go in the sorted vector a, left or right of its equals. sorter is a's argsort."""
    if a.ndim != 1:
        raise ShapeError(f"a is {shape_text(a.shape)}, and must be a vector")
    if sorter is not None:
        if sorter.ndim != 1 or not assume(equal(sorter.size, a.size)):
            raise ShapeError(f"a is {shape_text(a.shape)}, and sorter must be too, not {shape_text(sorter.shape)}")
        a = ops.take(a, sorter)
    common = np.result_type(a.dtype, values.dtype)
    if is_integer(a.dtype) and is_integer(values.dtype) and not is_integer(common):  # No dtype holds both.
        return ops.reshape(places_in_sorted(ops, a, values.flattened(), side == "right"), values.shape)
    return ops.bisect(a.astype(common), values.astype(common), side == "right")


@composite(Option.flag("invert", False))
def isin(ops: Ops, a: Placeholder, b: Placeholder, invert: bool) -> Any:
    """Whether each element of a is among those of b; with invert, whether it is not."""
    if not fixed(b.size > 0):
        return ops.full(a.shape, invert)
    ordered = ops.sort(b.flattened())
    nearest = ops.take(ordered, ops.searchsorted(ordered[:-1], a))
    return (ops.not_equal if invert else ops.equal)(nearest, a)


@cutting(numbers_in=BOOL)
def nonzero(ops: Ops, x: Placeholder) -> Any:
    """The indices of the elements that are not 0, with a row for each axis of x."""
    if not x.ndim:
        raise ShapeError("x is a scalar, which has no axis; reshape it to a vector")
    mask = x.astype(BOOL)
    places, rows = ops.first_nonzero(mask, ops.item(ops.sum(mask))), []
    for size in x.shape[:0:-1]:
        rows.append(places % size)
        places = ops.floor_divide(places, size)
    return ops.stack([places, *rows[::-1]]) if rows else places[None]


def _runs(ops: Ops, ordered: Placeholder, equal_nan: bool) -> tuple[Any, Any]:
    """Whether a run of equal values starts at each place of a sorted vector, and those places."""
    before = ops.roll(ordered, 1)
    differs = ops.not_equal(ordered, before)
    is_start = (differs & ~ops.isnan(before) if equal_nan else differs) | ops.equal(ops.arange(ordered.size), 0)
    return is_start, ops.first_nonzero(is_start, ops.item(ops.sum(is_start)))


def _unique(ops: Ops, x: Placeholder, equal_nan: bool) -> tuple[Any, ...]:
    order = ops.argsort(x.flattened())
    ordered = ops.take(x.flattened(), order)
    is_start, starts = _runs(ops, ordered, equal_nan)
    inverse = ops.scatter(order, order, ops.cumulative_sum(is_start) - 1)
    counts = ops.diff(starts, append=x.size)
    return ops.take(ordered, starts), ops.take(order, starts), ops.reshape(inverse, x.shape), counts


@cutting(_EQUAL_NAN)
def unique_values(ops: Ops, x: Placeholder, equal_nan: bool) -> Any:
    """The distinct values of x, sorted. NaNs differ from each other unless equal_nan is set."""
    ordered = ops.sort(x.flattened())
    return ops.take(ordered, _runs(ops, ordered, equal_nan)[1])


@cutting(_EQUAL_NAN, results=("values", "counts"))
def unique_counts(ops: Ops, x: Placeholder, equal_nan: bool) -> Any:
    """The distinct values of x, and how often each occurs."""
    ordered = ops.sort(x.flattened())
    starts = _runs(ops, ordered, equal_nan)[1]
    return ops.take(ordered, starts), ops.diff(starts, append=x.size)


@cutting(_EQUAL_NAN, results=("values", "inverse_indices"))
def unique_inverse(ops: Ops, x: Placeholder, equal_nan: bool) -> Any:
    """The distinct values of x, and the place among them of each element."""
    return _unique(ops, x, equal_nan)[::2]


@cutting(_EQUAL_NAN, results=("values", "indices", "inverse_indices", "counts"))
def unique_all(ops: Ops, x: Placeholder, equal_nan: bool) -> Any:
    """The distinct values of x, where each first occurs, the place among them of each element, and their counts."""
    return _unique(ops, x, equal_nan)


@composite(Option.size("least"), Option("name", "word", parse_choice("x", "repeats")))
def not_negative(ops: Ops, x: Placeholder, least: int, name: str) -> Any:
    """x, once its least value is known to be 0 or more."""
    if not assume(least >= 0):
        raise ArgumentError(f"{name} must not be negative, but has the value {least}")
    return x


def checked_counts(ops: Ops, x: Placeholder, name: str) -> Any:
    """A vector of counts or bins as int64; and the least of them, or 0, as a tensor for `not_negative`."""
    if x.ndim != 1:
        raise ShapeError(f"{name} is {shape_text(x.shape)}, and must be a vector")
    if x.dtype != BOOL and not is_integer(x.dtype) and x.size != 0:
        raise DTypeError(f"{name} is {x.dtype}, and must be integers; convert with astype")
    return x.astype(INT64), ops.extreme(x.astype(INT64), 0, largest=False)


@composite(Option.integer("initial"), Option.flag("largest", True))
def extreme(ops: Ops, x: Placeholder, initial: int, largest: bool) -> Any:
    """The largest or the least of `initial` and the values of x, which may have none."""
    if not fixed(x.size > 0):
        return ops.full((), initial, x.dtype)
    return ops.maximum(ops.max(x), initial) if largest else ops.minimum(ops.min(x), initial)


@composite(Option.integers("axes"), Option("fill", "number", parse_fill))
def at_least_one(ops: Ops, x: Placeholder, axes: Shape, fill: float) -> Any:
    """For a fold along these axes: x, with one place of the fill on each of them that is empty."""
    widths = [(0, int(axis in axes and not fixed(size > 0))) for axis, size in enumerate(x.shape)]
    return ops.pad(x, widths, constant_values=fill) if (0, 1) in widths else x


@composite(Option.size("length"))
def bin_totals(ops: Ops, bins: Placeholder, length: int, weights: Placeholder | None = None) -> Any:
    """bincount, once its length is known."""
    if weights is None:
        return ops.scatter(ops.zeros((length,), INT64), bins, 1, combine="add")
    if weights.ndim != 1 or not assume(equal(weights.size, bins.size)):
        raise ShapeError(f"x is {shape_text(bins.shape)}, and weights must be too, not {shape_text(weights.shape)}")
    return ops.scatter(ops.zeros((length,), FLOAT64), bins, weights, combine="add")


@cutting(Option.size("minlength", 0), integer_operands=("x",), vector_operands=("x", "weights"), numbers_in=FLOAT64)
def bincount(ops: Ops, x: Placeholder, minlength: int, weights: Placeholder | None = None) -> Any:
    """How often each number from 0 occurs in the vector x; or with weights, the sum of theirs, in float64."""
    if not assume(minlength >= 0):
        raise ArgumentError(f"minlength must be at least 0, not {minlength}")
    bins, least = checked_counts(ops, x, "x")
    largest = ops.extreme(bins, -1)
    least, length = ops.item(least), maximum(0, ops.item(largest) + 1, minlength)
    return ops.bin_totals(ops.not_negative(bins, least, "x"), length, weights)


bincount.optional_operands_last = False  # as NumPy's
