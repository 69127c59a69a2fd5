"""Ops that read or write the places that indices name."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, INT64, UINT64, DType, Shape, computed_in, is_integer, shape_text
from shunter._errors import DTypeError, OutOfRangeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import (
    Call,
    Cut,
    Op,
    OperandType,
    Option,
    Specimen,
    Workload,
    broadcast_axis,
    broadcast_shape,
    broadcasts_to,
    call_type,
    default_dtype,
)
from shunter._ops.folds import Fold
from shunter._ops.movement import exact_fill, parse_fill
from shunter._options import parse_choice
from shunter._sizes import assume, equal

# Specimens hold the integers from 0 to this, so any of them is an index into an axis one longer.
LARGEST_SPECIMEN_INTEGER = 3

# The index of a place that a masked topk could not fill. It is exact in int32, float32 and JSON, and names no row.
NO_INDEX = -(2**31)
_UNFILLED = f"index {NO_INDEX} is NO_INDEX, a place that topk could not fill"
_COMBINING = {"set": None, "add": Fold.SUM, "multiply": Fold.PRODUCT, "maximum": Fold.MAX, "minimum": Fold.MIN}


def unfilled_index() -> OutOfRangeError:
    return OutOfRangeError(f"{_UNFILLED}; use take with fill, or keep only the indices that are not negative")


def out_of_range(op: str, shape: Shape, axis: int, index: int) -> OutOfRangeError:
    if index == NO_INDEX:
        way_out = "give fill a value for such places" if op == "take" else "leave such places out"
        return OutOfRangeError(f"{op}: {_UNFILLED}; {way_out}")
    return OutOfRangeError(
        f"{op}: x is {shape_text(shape)}, and index {index} is out of range for axis {axis} of size {shape[axis]}"
    )


@call_type
class IndexedCall(Call):
    """Negative indices count from the end. A uint64 that is too large for int64 is out of range, not negative."""

    axis: int
    indexed_shape: Shape

    def out_of_range(self, index: int) -> OutOfRangeError:
        if self.core.inputs[1].dtype == UINT64:
            index %= 2**64  # kernels report it as an int64
        return out_of_range(self.core.op.name, self.indexed_shape, self.axis, index)


class _Indexed(Op):
    def require_integers(self, indices: Layout) -> None:
        if not is_integer(indices.dtype) and not assume(equal(indices.size, 0)):
            raise DTypeError(f"{self.name}: indices are {indices.dtype}; they must be integers")

    def shape_of_places(self, x: Layout, indices: Layout, axis: int) -> Shape:
        """That of the indices, broadcast with x's other axes."""
        self.require_integers(indices)
        others = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        if indices.rank != x.rank or (shape := broadcast_shape(others, indices.shape)) is None:
            raise ShapeError(
                f"{self.name}: x is {shape_text(x.shape)} and indices are {shape_text(indices.shape)}; they must have "
                f"as many axes, and but for axis {axis} their sizes must be equal or 1"
            )
        return shape


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _table(dtype: DType, extents: Shape) -> Layout:
    return dense(dtype, (extents[0], LARGEST_SPECIMEN_INTEGER + 1, extents[2]))


@call_type
class TakeCall(IndexedCall):
    fill: np.generic | None

    @property
    def bytes(self) -> int:
        return 2 * self.outputs[0].nbytes + self.inputs[1].nbytes


class Take(_Indexed):
    operands = ("x", "indices")
    options = (Option.integer("axis", 0), Option("fill", "number", parse_fill, None))

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> TakeCall:
        x, indices = inputs
        axis = self.axis_of(x, options[0])
        self.require_integers(indices)
        output = dense(x.dtype, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
        fill = None if options[1] is None else exact_fill(self.name, options[1], x.dtype)
        return TakeCall(self, inputs, (output,), x.dtype, 0, axis, x.shape, fill)

    def cuts(self, call: TakeCall) -> Iterator[Cut]:
        (x, indices), axis = call.inputs, call.axis
        sources = [(other, None) for other in range(x.rank)]
        spliced = [*sources[:axis], *((None, other) for other in range(indices.rank)), *sources[axis + 1 :]]
        return (Cut(position, input_axes) for position, input_axes in enumerate(spliced))

    def workload(self, call: TakeCall) -> Workload:
        (x, indices), axis = call.inputs, call.axis
        return Workload("", (math.prod(x.shape[:axis]), indices.size, math.prod(x.shape[axis + 1 :])))

    def specimen(self, call: TakeCall, extents: Shape) -> Specimen:
        x, indices = call.inputs
        fill = None if call.fill is None else parse_fill(call.fill)
        return Specimen((_table(x.dtype, extents), dense(indices.dtype, extents[1:2])), (1, fill), by_rows=1)


@call_type
class GatherCall(IndexedCall):
    """out[i, j, k] = x[i, indices[i, j, k], k]. Both inputs broadcast."""

    @property
    def bytes(self) -> int:
        return 2 * self.outputs[0].nbytes + self.inputs[1].nbytes


class Gather(_Indexed):
    operands = ("x", "indices")
    options = (Option.integer("axis", -1),)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> GatherCall:
        x, indices = inputs
        axis = self.axis_of(x, options[0])
        output = dense(x.dtype, self.shape_of_places(x, indices, axis))
        return GatherCall(self, inputs, (output,), x.dtype, 0, axis, x.shape)

    def cuts(self, call: GatherCall) -> Iterator[Cut]:
        (x, indices), rank = call.inputs, call.outputs[0].rank
        for axis in range(rank):
            of_x = None if axis == call.axis else broadcast_axis(x.shape, axis - rank)
            yield Cut(axis, (of_x, broadcast_axis(indices.shape, axis - rank)))

    def workload(self, call: GatherCall) -> Workload:
        return Workload("", _around(call.outputs[0].shape, call.axis))

    def specimen(self, call: GatherCall, extents: Shape) -> Specimen:
        x, indices = call.inputs
        return Specimen((_table(x.dtype, extents), dense(indices.dtype, extents)), (1,), by_rows=2)


@call_type
class ScatterCall(IndexedCall):
    """out[i, indices[i, j, k], k] = values[i, j, k], or the two combined, in the order of j.

    The inputs are x, which is first copied to the output, and the indices and values, which broadcast to `shape`.
    A call in place lacks x, and its output has any strides; if an index is bad, it writes nothing. Each value is
    converted to the output's dtype, and so is each combination.
    """

    shape: Shape
    fold: Fold | None


class Scatter(_Indexed):
    operands = ("x", "indices", "values")
    options = (Option.integer("axis", -1), Option("combine", "word", parse_choice(*_COMBINING), "set"))

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        x, indices, values = types
        x = default_dtype(x)
        return x, default_dtype(indices), values if isinstance(values, np.dtype) else np.result_type(x, values())

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> ScatterCall:
        x, indices, values = inputs
        axis = self.axis_of(x, options[0])
        shape = self.shape_of_places(x, indices, axis)
        if not broadcasts_to(shape, (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :])):
            raise ShapeError(
                f"{self.name}: x is {shape_text(x.shape)}, and indices of {shape_text(indices.shape)} reach beyond it"
            )
        if not broadcasts_to(values.shape, shape):
            raise ShapeError(
                f"{self.name}: values are {shape_text(values.shape)}, and do not broadcast to the {shape_text(shape)} "
                "places"
            )
        if not np.can_cast(values.dtype, x.dtype, "same_kind"):
            raise DTypeError(f"{self.name}: values are {values.dtype} and cannot go into {x.dtype}; use astype")
        work, fold = 8 * math.prod(shape), _COMBINING[options[1]]
        return ScatterCall(
            self, inputs, (dense(x.dtype, x.shape),), computed_in(x.dtype), work, axis, x.shape, shape, fold
        )

    def workload(self, call: ScatterCall) -> Workload:
        return Workload(call.fold.combine if call.fold else "set", _around(call.shape, call.axis))

    def specimen(self, call: ScatterCall, extents: Shape) -> Specimen:
        x, *others = call.inputs
        inputs = _table(x.dtype, extents), *(dense(each.dtype, extents) for each in others)
        return Specimen(inputs, (1, call.fold.combine if call.fold else "set"), by_rows=3)


class FirstNonzero(Op):
    options = (Option.size("count"),)
    numbers_in = BOOL

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        (x,), (count,) = inputs, options
        if not assume(count >= 0):
            raise ShapeError(f"{self.name}: count must be at least 0, not {count}")
        return Call(self, inputs, (dense(INT64, (count,)),), x.dtype, x.size)

    def workload(self, call: Call) -> Workload:
        return Workload("", (call.inputs[0].size,))

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((dense(call.inputs[0].dtype, extents),), extents, by_rows=0)


SCATTER = Scatter(
    "scatter",
    "A copy of x with the values put at these indices along an axis, or combined with what is there, in order.",
)
TAKE = Take("take", "The entries of x at these indices along an axis.")
GATHERING = (
    TAKE,
    Gather("take_along_axis", "For each line of x along an axis, its entries at that line's own indices."),
    SCATTER,
    FirstNonzero(
        "first_nonzero", "The flat indices of the first count elements that are not 0; NO_INDEX for any lacking."
    ),
)
