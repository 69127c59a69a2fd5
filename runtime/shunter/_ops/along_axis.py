"""Ops along an axis: reductions, scans, softmax, topk and sorting."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from shunter._dtypes import BOOL, FLOAT64, INT32, INT64, UINT64, DType, Shape, computed_in, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import (
    Call,
    Cut,
    Op,
    Option,
    Specimen,
    Workload,
    broadcast_axis,
    broadcasts_to,
    call_type,
    float_dtype,
    without_half,
)
from shunter._ops.folds import Fold
from shunter._sizes import assume


@call_type
class AxesCall(Call):
    axes: Shape  # sorted, and not negative


@call_type
class FoldCall(AxesCall):
    """A reduction or a scan. One that squares ends in a square root."""

    fold: Fold
    averages: bool = False


@call_type
class ArgCall(AxesCall):
    largest: bool


@call_type
class SoftmaxCall(AxesCall):
    logarithm: bool


@call_type
class SortCall(AxesCall):
    descending: bool
    gives_indices: bool


@call_type
class TopKCall(AxesCall):
    k: int
    largest: bool


class AlongAxis(Op):
    def cuts(self, call: AxesCall) -> Iterator[Cut]:
        rank = call.inputs[0].rank
        for position, axis in enumerate(axis for axis in range(rank) if axis not in call.axes):
            input_axes = tuple(broadcast_axis(x.shape, axis - rank) for x in call.inputs)
            yield Cut(axis if call.outputs[0].rank == rank else position, input_axes)

    def workload(self, call: AxesCall) -> Workload:
        x, axes = call.inputs[0], call.axes
        nearest = min((abs(x.strides[axis]) for axis in axes if x.shape[axis] > 1), default=0)
        kept = [axis for axis in range(x.rank) if axis not in axes]
        inner = math.prod(x.shape[axis] for axis in kept if abs(x.strides[axis]) < nearest)
        outer = math.prod(x.shape[axis] for axis in kept if abs(x.strides[axis]) >= nearest)
        return Workload("dense" if x.is_dense else "strided", (outer, math.prod(x.shape[axis] for axis in axes), inner))


def compared_in(dtype: DType) -> DType:
    """int32, int64, uint64, float32 or float64."""
    return INT32 if dtype.itemsize == 1 else computed_in(dtype)


class _Reducing(AlongAxis):
    def reduced(self, x: Layout, options: tuple[Any, ...], needs_values: bool) -> tuple[Shape, Shape]:
        """The axes, and the result's shape."""
        axis, keepdims = options
        named = range(x.rank) if axis is None else (axis,) if isinstance(axis, int) else axis
        axes = tuple(sorted(self.axis_of(x, axis) for axis in named))
        if len(set(axes)) < len(axes):
            raise ShapeError(f"{self.name}: axis {axis} names one axis twice")
        if needs_values and not all(assume(x.shape[axis] > 0) for axis in axes):
            raise ShapeError(f"{self.name}: x is {shape_text(x.shape)}, and an empty axis has no {self.name}")
        return axes, tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes)

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((dense(call.inputs[0].dtype, extents),), (1, False), by_rows=1)


class Reduction(_Reducing):
    """`dtypes` gives the accumulator's and the result's dtype from x's."""

    options = (Option.integers("axis", None), Option.flag("keepdims", False))

    def __init__(
        self,
        name: str,
        summary: str,
        fold: Fold,
        dtypes: Callable[[DType], tuple[DType, DType]],
        averages: bool = False,
    ) -> None:
        super().__init__(name, summary)
        self.fold, self.dtypes, self.averages = fold, dtypes, averages

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> FoldCall:
        (x,) = inputs
        axes, shape = self.reduced(x, options, needs_values=self.fold in (Fold.MAX, Fold.MIN))
        total, result = self.dtypes(x.dtype)
        return FoldCall(self, inputs, (dense(result, shape),), total, x.size, axes, self.fold, self.averages)


class ArgReduction(_Reducing):
    options = (Option.integer("axis", None), Option.flag("keepdims", False))

    def __init__(self, name: str, summary: str, largest: bool) -> None:
        super().__init__(name, summary)
        self.largest = largest

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> ArgCall:
        (x,) = inputs
        axes, shape = self.reduced(x, options, needs_values=True)
        return ArgCall(self, inputs, (dense(INT64, shape),), compared_in(x.dtype), x.size, axes, self.largest)


class _OnLines(AlongAxis):
    """Its result has the shape of x, and its first option is the axis."""

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        others = (option.default for option in self.options[1:])
        return Specimen((dense(call.inputs[0].dtype, extents),), (1, *others), by_rows=1)


class Scan(_OnLines):
    options = (Option.integer("axis", None),)

    def __init__(self, name: str, summary: str, fold: Fold) -> None:
        super().__init__(name, summary)
        self.fold = fold

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> FoldCall:
        (x,), (axis,) = inputs, options
        if axis is None and x.rank != 1:
            raise ArgumentError(f"{self.name}: x is {shape_text(x.shape)}; only a vector can do without an axis")
        total, result = _accumulated(x.dtype)
        return FoldCall(
            self, inputs, (dense(result, x.shape),), total, x.size, (self.axis_of(x, axis or 0),), self.fold
        )


class Softmax(_OnLines):
    options = (Option.integer("axis", -1),)

    def __init__(self, name: str, summary: str, logarithm: bool) -> None:
        super().__init__(name, summary)
        self.logarithm = logarithm

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> SoftmaxCall:
        (x,) = inputs
        output = dense(float_dtype(x.dtype), x.shape)
        axes = (self.axis_of(x, options[0]),)
        # Five for each element, as usually counted: max, subtract, exp, sum and divide.
        return SoftmaxCall(self, inputs, (output,), without_half(output.dtype), 5 * x.size, axes, self.logarithm)


class Sort(_OnLines):
    """It is stable whether asked to be or not."""

    options = (Option.integer("axis", -1), Option.flag("descending", False), Option.flag("stable", True))

    def __init__(self, name: str, summary: str, gives_indices: bool) -> None:
        super().__init__(name, summary)
        self.gives_indices = gives_indices

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> SortCall:
        (x,), (axis, descending, _) = inputs, options
        output, axes = dense(INT64 if self.gives_indices else x.dtype, x.shape), (self.axis_of(x, axis),)
        return SortCall(
            self, inputs, (output,), compared_in(x.dtype), 100 * x.size, axes, descending, self.gives_indices
        )


class TopK(AlongAxis):
    optional_operands = ("mask",)
    options = (Option.size("k"), Option.integer("axis", -1), Option.flag("largest", True))
    results = ("values", "indices")

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> TopKCall:
        (x, *masks), (k, axis, largest) = inputs, options
        axis = self.axis_of(x, axis)
        for mask in masks:
            if mask.dtype != BOOL:
                raise DTypeError(f"topk: mask is {mask.dtype}; it must be bool, true where a place may be returned")
            if not broadcasts_to(mask.shape, x.shape):
                raise ShapeError(
                    f"topk: mask is {shape_text(mask.shape)} and does not broadcast to x, {shape_text(x.shape)}"
                )
        if not assume(k >= 0) or not (masks or assume(k <= x.shape[axis])):
            raise ShapeError(f"topk: x is {shape_text(x.shape)}, so k must be from 0 to {x.shape[axis]}, not {k}")
        shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
        outputs = dense(x.dtype, shape), dense(INT64, shape)
        return TopKCall(self, inputs, outputs, compared_in(x.dtype), x.size, (axis,), k, largest)

    def workload(self, call: Any) -> Workload:
        plain = super().workload(call)
        return Workload(plain.layout, (*plain.extents, call.k))

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        inputs = tuple(dense(x.dtype, extents[:3]) for x in call.inputs)
        return Specimen(inputs, (min(extents[3], extents[1]), 1, True), by_rows=len(inputs))


def _accumulated(dtype: DType) -> tuple[DType, DType]:
    if dtype.kind == "f":
        return computed_in(dtype), dtype
    return INT64, UINT64 if dtype.kind == "u" else INT64  # the two wrap alike


def _averaged(dtype: DType) -> tuple[DType, DType]:
    return _accumulated(dtype if dtype.kind == "f" else FLOAT64)


def _extreme(dtype: DType) -> tuple[DType, DType]:
    return compared_in(dtype), dtype


TOPK = TopK("topk", "The k best values and their indices, sorted, with ties to the lower index.")
SUM = Reduction("sum", "The sum; integers and bools give 64 bits.", Fold.SUM, _accumulated)
PROD = Reduction("prod", "The product; integers and bools give 64 bits.", Fold.PRODUCT, _accumulated)
CUMULATIVE_SUM = Scan("cumulative_sum", "The running sum along an axis; integers and bools give 64 bits.", Fold.SUM)
CUMULATIVE_PROD = Scan(
    "cumulative_prod", "The running product along an axis; integers and bools give 64 bits.", Fold.PRODUCT
)
FOLDS = (
    SUM,
    PROD,
    Reduction("mean", "The mean; integers and bools give float64.", Fold.SUM, _averaged, averages=True),
    # In float64, where the squares of float32 values neither overflow nor vanish.
    Reduction("norm", "The Euclidean norm.", Fold.SUM_OF_SQUARES, lambda dtype: (FLOAT64, _averaged(dtype)[1])),
    Reduction("max", "The largest value; a NaN stays.", Fold.MAX, _extreme),
    Reduction("min", "The smallest value; a NaN stays.", Fold.MIN, _extreme),
    ArgReduction("argmax", "The index of the first largest value, or of the first NaN.", largest=True),
    ArgReduction("argmin", "The index of the first smallest value, or of the first NaN.", largest=False),
    CUMULATIVE_SUM,
    CUMULATIVE_PROD,
)
SOFTMAXES = (
    Softmax("softmax", "exp(x) / sum(exp(x)) along an axis.", logarithm=False),
    Softmax("log_softmax", "The logarithm of softmax, without its underflow.", logarithm=True),
)
SORTS = (
    TOPK,
    Sort("sort", "x in order along an axis; NaN counts as largest.", gives_indices=False),
    Sort("argsort", "The indices that sort x along an axis, with ties to the lower index.", gives_indices=True),
)
