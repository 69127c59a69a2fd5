"""Ops along an axis: reductions, softmax and topk."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT64, INT32, INT64, DType, Shape, shape_text
from shunter._errors import DTypeError, ShapeError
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
    float_dtype,
    without_half,
)
from shunter._sizes import assume


@dataclass(frozen=True, eq=False)
class AxesCall(Call):
    axes: Shape  # sorted, and not negative


@dataclass(frozen=True, eq=False)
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
    return without_half(dtype) if dtype.kind == "f" else np.promote_types(dtype, INT32)


class Reduction(AlongAxis):
    """`dtypes` gives the accumulator's and the result's dtype from x's."""

    options: tuple[Option, ...] = (Option.integers("axis", None), Option.flag("keepdims", False))

    def __init__(
        self,
        name: str,
        summary: str,
        dtypes: Callable[[DType], tuple[DType, DType]],
        needs_values: bool = False,
    ) -> None:
        super().__init__(name, summary)
        self.dtypes = dtypes
        self.needs_values = needs_values

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> AxesCall:
        (x,), (axis, keepdims) = inputs, options
        named = range(x.rank) if axis is None else (axis,) if isinstance(axis, int) else axis
        axes = tuple(sorted(self.axis_of(x, axis) for axis in named))
        if len(set(axes)) < len(axes):
            raise ShapeError(f"{self.name}: axis {axis} names one axis twice")
        if self.needs_values and not all(assume(x.shape[axis] > 0) for axis in axes):
            raise ShapeError(f"{self.name}: x is {shape_text(x.shape)}, and an empty axis has no {self.name}")
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes)
        computed_in, result = self.dtypes(x.dtype)
        return AxesCall(self, inputs, (dense(result, shape),), computed_in, x.size, axes)

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((dense(call.inputs[0].dtype, extents),), (1, False), by_rows=1)


class ArgReduction(Reduction):
    options = (Option.integer("axis", None), Option.flag("keepdims", False))

    def __init__(self, name: str, summary: str) -> None:
        super().__init__(name, summary, lambda dtype: (compared_in(dtype), INT64), needs_values=True)


class Softmax(AlongAxis):
    options = (Option.integer("axis", -1),)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> AxesCall:
        (x,) = inputs
        output = dense(float_dtype(x.dtype), x.shape)
        axes = (self.axis_of(x, options[0]),)
        # Five for each element, as usually counted: max, subtract, exp, sum and divide.
        return AxesCall(self, inputs, (output,), without_half(output.dtype), 5 * x.size, axes)

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((dense(call.inputs[0].dtype, extents),), (1,), by_rows=1)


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


def _summed(dtype: DType, otherwise: DType) -> tuple[DType, DType]:
    return (without_half(dtype), dtype) if dtype.kind == "f" else (otherwise, otherwise)


def _extreme(dtype: DType) -> tuple[DType, DType]:
    return compared_in(dtype), dtype


TOPK = TopK("topk", "The k best values and their indices, sorted, with ties to the lower index.")
ALONG_AXIS = (
    Reduction("sum", "The sum; integers and bools give int64.", lambda dtype: _summed(dtype, INT64)),
    Reduction("mean", "The mean; integers and bools give float64.", lambda dtype: _summed(dtype, FLOAT64)),
    # In float64, where the squares of float32 values neither overflow nor vanish.
    Reduction("norm", "The Euclidean norm.", lambda dtype: (FLOAT64, _summed(dtype, FLOAT64)[1])),
    Reduction("max", "The largest value; a NaN stays.", _extreme, needs_values=True),
    Reduction("min", "The smallest value; a NaN stays.", _extreme, needs_values=True),
    ArgReduction("argmax", "The index of the first largest value, or of the first NaN."),
    ArgReduction("argmin", "The index of the first smallest value, or of the first NaN."),
    Softmax("softmax", "exp(x) / sum(exp(x)) along an axis."),
    Softmax("log_softmax", "The logarithm of softmax, without its underflow."),
    TOPK,
)
