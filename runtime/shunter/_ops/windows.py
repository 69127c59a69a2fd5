"""Convolution and pooling on images whose channels come last. composites/convolution.py has them as users do."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import BOOL, Shape, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.along_axis import compared_in
from shunter._ops.base import Call, Cut, Op, Option, Specimen, Workload, call_type
from shunter._ops.folds import Fold
from shunter._ops.matmul import MATMUL
from shunter._options import parse_choice
from shunter._sizes import assume, equal

_PLACING = (Option.integers("stride"), Option.integers("dilation"), Option.sizes("before"), Option.sizes("after"))
_FOLDS = {"max": Fold.MAX, "sum": Fold.SUM}
_LARGEST_SETTING = 2**31
# Specimens are many images, each one line of windows that are no larger than this.
_WINDOWS_IN_A_SPECIMEN, _MOST_SPECIMEN_TAPS, _MOST_SPECIMEN_GROUPS = 32, 7, 32


class Windows(NamedTuple):
    """For each axis of an image. A tap is one place in a window, and `before` and `after` are the padding."""

    taps: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple((taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilation, strict=True))

    def counts(self, op: str, x: Layout) -> Shape:
        """How many there are along each axis."""
        image = x.shape[1:-1]
        if not 1 <= len(image) <= 3 or {*map(len, self)} != {len(image)}:
            raise ShapeError(f"{op}: images have 1 to 3 axes, each with a window's size, stride, dilation and padding")
        for name, values in zip(("a window's size", "stride", "dilation", "padding", "padding"), self, strict=True):
            least = int(name != "padding")
            if not all(assume(each >= least) and assume(each < _LARGEST_SETTING) for each in values):
                raise ArgumentError(f"{op}: {name} must be from {least} to 2**31, not {values}")
        padded = tuple(map(sum, zip(self.before, image, self.after, strict=True)))
        if not all(assume(length >= span) for length, span in zip(padded, self.spans, strict=True)):
            raise ShapeError(
                f"{op}: a window spans {shape_text(self.spans)}, and the padded image is only {shape_text(padded)}"
            )
        return tuple(
            (length - span) // step + 1 for length, span, step in zip(padded, self.spans, self.stride, strict=True)
        )


@call_type
class WindowsCall(Call):
    windows: Windows


@call_type
class ConvolveCall(WindowsCall):
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs[1].shape[-2:] == (1, self.groups)


@call_type
class PoolCall(WindowsCall):
    fold: Fold


class _OverWindows(Op):
    def cuts(self, call: Call) -> Iterator[Cut]:
        yield Cut(0, (0, None)[: len(call.inputs)])

    def _specimen_images(self, call: WindowsCall, count: int, channels: int) -> tuple[Layout, Windows]:
        taps = tuple(min(each, _MOST_SPECIMEN_TAPS) for each in call.windows.taps)
        ones, zeros = (1,) * len(taps), (0,) * len(taps)
        shape = -(-count // _WINDOWS_IN_A_SPECIMEN), *taps[:-1], taps[-1] + _WINDOWS_IN_A_SPECIMEN - 1, channels
        return dense(call.inputs[0].dtype, shape), Windows(taps, ones, ones, zeros, zeros)


class Convolve(_OverWindows):
    """x is [images, places..., channels], and the weights are [taps..., channels of a group, filters]."""

    operands = ("x", "weights")
    options = (*_PLACING, Option.integer("groups", 1), Option.dtype())
    weights = 1

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> ConvolveCall:
        (x, weights), (*placing, groups, dtype) = inputs, options
        windows = Windows(weights.shape[:-2], *placing)
        counts = windows.counts(self.name, x)
        channels, filters = weights.shape[-2:]
        if groups < 1 or not assume(equal(filters % groups, 0)):
            raise ShapeError(f"{self.name}: groups must divide the {filters} filters, and is {groups}")
        if not assume(equal(channels * groups, x.shape[-1])):
            raise ShapeError(f"{self.name}: x has {x.shape[-1]} channels, and the weights take {channels * groups}")
        if np.promote_types(x.dtype, weights.dtype) == BOOL:
            raise DTypeError(f"{self.name}: is not defined for bool; convert with astype")
        like = MATMUL.describe((dense(x.dtype, (1, 1)), dense(weights.dtype, (1, 1))), (False, False, dtype))
        output = dense(like.outputs[0].dtype, (x.shape[0], *counts, filters))
        flops = 2 * output.size * math.prod(weights.shape[:-1])
        return ConvolveCall(self, inputs, (output,), like.computed_in, flops, windows, groups)

    def workload(self, call: ConvolveCall) -> Workload:
        count, (channels, filters) = math.prod(call.outputs[0].shape[:-1]), call.inputs[1].shape[-2:]
        if call.is_depthwise:
            return Workload(f"{call.windows.taps} depthwise", (count, filters))
        return Workload(f"{call.windows.taps} in {call.groups}", (count, filters // call.groups, channels))

    def specimen(self, call: ConvolveCall, extents: Shape) -> Specimen:
        groups = extents[1] if call.is_depthwise else min(call.groups, _MOST_SPECIMEN_GROUPS)
        filters, channels = (1, 1) if call.is_depthwise else extents[1:]
        x, windows = self._specimen_images(call, extents[0], groups * channels)
        weights = dense(call.inputs[1].dtype, (*windows.taps, channels, groups * filters))
        return Specimen((x, weights), (*windows[1:], groups, call.outputs[0].dtype), by_rows=1)


class Pool(_OverWindows):
    """x is [images, places..., channels]. The padding is left out of each fold."""

    options = (Option.sizes("window"), *_PLACING, Option("fold", "word", parse_choice(*_FOLDS)))

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> PoolCall:
        (x,), (taps, *placing, fold) = inputs, options
        windows = Windows(taps, *placing)
        if fold == "sum" and x.dtype.kind != "f":
            raise DTypeError(f"{self.name}: sums floats, not {x.dtype}")
        output = dense(x.dtype, (x.shape[0], *windows.counts(self.name, x), x.shape[-1]))
        flops = output.size * math.prod(taps)
        return PoolCall(self, inputs, (output,), compared_in(x.dtype), flops, windows, _FOLDS[fold])

    def workload(self, call: PoolCall) -> Workload:
        *places, channels = call.outputs[0].shape
        return Workload(f"{call.windows.taps} {call.fold.combine}", (math.prod(places), channels))

    def specimen(self, call: PoolCall, extents: Shape) -> Specimen:
        x, windows = self._specimen_images(call, *extents)
        return Specimen((x,), (*windows, "max" if call.fold is Fold.MAX else "sum"), by_rows=1)


CONVOLVE = Convolve("convolve", "The sums of each window's values times the weights.")
POOL = Pool("pool", "The largest value of each window, or their sum.")
