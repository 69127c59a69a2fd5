"""Views that add, drop, turn or reorder axes."""

from collections.abc import Iterable, Iterator
from typing import Any

from shunter._dtypes import Shape, shape_text
from shunter._errors import ArgumentError, OutOfRangeError, ShapeError
from shunter._layout import Layout, strided
from shunter._ops.base import REQUIRED, Cut, Option
from shunter._ops.views import Transpose, View, ViewCall, slice_axis
from shunter._sizes import assume, equal, maximum, minimum


def _with_axes(x: Layout, order: Iterable[int]) -> Layout:
    axes = list(order)
    return strided(x.dtype, tuple(x.shape[axis] for axis in axes), tuple(x.strides[axis] for axis in axes))


class _OfAxes(View):
    def axes_of(self, x: Layout, axes: Shape) -> list[int]:
        found = [self.axis_of(x, axis) for axis in axes]
        if len(set(found)) < len(found):
            raise ShapeError(f"{self.name}: {axes} names one axis twice")
        return found


class ExpandDims(View):
    options = (Option.integers("axis", 0),)

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        given = (0,) if options[0] == 0 else options[0]
        rank = x.rank + len(given)
        if len(new := {axis % rank for axis in given if -rank <= axis < rank}) < len(given):
            raise OutOfRangeError(
                f"expand_dims: x is {shape_text(x.shape)}, so the result has {rank} axes, and {given} must name "
                "different ones of those"
            )
        shape, strides = list(x.shape), list(x.strides)
        for axis in sorted(new):
            strides.insert(axis, strides[axis] * shape[axis] if axis < len(shape) else x.dtype.itemsize)
            shape.insert(axis, 1)
        return strided(x.dtype, tuple(shape), tuple(strides)), 0


class Squeeze(_OfAxes):
    options = (Option.integers("axis", None),)

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        if options[0] is not None:
            dropped = self.axes_of(x, options[0])
        else:
            try:
                dropped = [axis for axis, size in enumerate(x.shape) if equal(size, 1)]
            except ArgumentError as error:
                raise ArgumentError(f"squeeze: {error}, so name the axis") from None
        if not all(assume(equal(x.shape[axis], 1)) for axis in dropped):
            raise ShapeError(
                f"squeeze: x is {shape_text(x.shape)}, and only an axis of size 1 can go, not {options[0]}"
            )
        return _with_axes(x, (axis for axis in range(x.rank) if axis not in dropped)), 0

    def cuts(self, call: ViewCall) -> Iterator[Cut]:
        """Unless its axes are named, it would drop that of a part which is one long."""
        return iter(()) if call.options[0] is None else super().cuts(call)


class Flip(_OfAxes):
    options = (Option.integers("axis", None),)

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        strides, offset = list(x.strides), 0
        for axis in range(x.rank) if options[0] is None else self.axes_of(x, options[0]):
            _, strides[axis], start = slice_axis(x.shape[axis], strides[axis], slice(None, None, -1))
            offset += start
        return strided(x.dtype, x.shape, tuple(strides)), offset * (x.size > 0)


class PermuteDims(Transpose):
    options = (Option.integers("axes", REQUIRED),)


class MoveAxis(_OfAxes):
    options = (Option.integers("source"), Option.integers("destination"))

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        sources, destinations = (self.axes_of(x, axes) for axes in options)
        if len(sources) != len(destinations):
            raise ShapeError(f"moveaxis: source {options[0]} and destination {options[1]} must name as many axes")
        order = [axis for axis in range(x.rank) if axis not in sources]
        for destination, source in sorted(zip(destinations, sources, strict=True)):
            order.insert(destination, source)
        return _with_axes(x, order), 0


class SwapAxes(View):
    options = (Option.integer("axis1"), Option.integer("axis2"))

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        first, second = (self.axis_of(x, axis) for axis in options)
        return _with_axes(x, ({first: second, second: first}.get(axis, axis) for axis in range(x.rank))), 0


class MatrixTranspose(SwapAxes):
    options = ()  # type: ignore[assignment]

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        return super().view(x, (-2, -1))


class Diagonal(_OfAxes):
    options = (Option.size("offset", 0), Option.integer("axis1", -2), Option.integer("axis2", -1))

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        offset, (rows, columns) = options[0], self.axes_of(x, options[1:])
        row, column = maximum(0, -offset), maximum(0, offset)
        length = maximum(0, minimum(x.shape[rows] - row, x.shape[columns] - column))
        others = _with_axes(x, (axis for axis in range(x.rank) if axis not in (rows, columns)))
        seen = strided(x.dtype, (*others.shape, length), (*others.strides, x.strides[rows] + x.strides[columns]))
        return seen, (row * x.strides[rows] + column * x.strides[columns]) * (seen.size > 0)


AXIS_VIEWS = (
    ExpandDims("expand_dims", "x with new axes of size 1 at these places."),
    Squeeze("squeeze", "x without these axes of size 1, or without all such."),
    Flip("flip", "x in reverse along these axes, or along all."),
    PermuteDims("permute_dims", "x with its axes in this order."),
    MoveAxis("moveaxis", "x with some axes moved to other places."),
    SwapAxes("swapaxes", "x with two axes exchanged."),
    MatrixTranspose("matrix_transpose", "x with its last two axes exchanged."),
    Diagonal("diagonal", "A diagonal of two axes, by default the last two, as a new last axis."),
)
