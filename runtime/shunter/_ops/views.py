"""Ops that show the same storage another way, and run no kernel."""

import math
from typing import Any

from shunter._dtypes import shape_text
from shunter._errors import ArgumentError, ShapeError
from shunter._layout import Layout, reshaped_strides, strided
from shunter._ops.base import Op, Option


class View(Op):
    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int] | None:
        """The new layout, and how many bytes further on it starts. None if x has to be made dense first."""
        raise NotImplementedError


class Reshape(View):
    options = (Option.integers("shape"),)

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int] | None:
        shape = options[0]
        known = math.prod(size for size in shape if size != -1)
        if shape.count(-1) == 1 and known > 0:
            shape = tuple(x.size // known if size == -1 else size for size in shape)
        if math.prod(shape) != x.size or any(size < 0 for size in shape):
            raise ShapeError(
                f"reshape: x is {shape_text(x.shape)}, and its {x.size} elements do not fit {options[0]!r:.200}"
            )
        strides = reshaped_strides(x.shape, x.strides, shape, x.dtype.itemsize)
        return None if strides is None else (strided(x.dtype, shape, strides), 0)


class Transpose(View):
    options = (Option.integers("axes", None),)

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        if options[0] is None:
            return strided(x.dtype, x.shape[::-1], x.strides[::-1]), 0
        axes = [self.axis_of(x, axis) for axis in options[0]]
        if sorted(axes) != list(range(x.rank)):
            raise ShapeError(f"transpose: x is {shape_text(x.shape)}, so axes must name each of its {x.rank} axes once")
        return strided(x.dtype, tuple(x.shape[axis] for axis in axes), tuple(x.strides[axis] for axis in axes)), 0


class Slice(View):
    options = (Option.integer("axis", 0), *(Option.integer(name, None) for name in ("start", "stop", "step")))

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        axis = self.axis_of(x, options[0])
        shape, strides = list(x.shape), list(x.strides)
        shape[axis], strides[axis], offset = slice_axis(shape[axis], strides[axis], slice(*options[1:]))
        return strided(x.dtype, tuple(shape), tuple(strides)), offset if x.size else 0


def slice_axis(size: int, stride: int, part: slice) -> tuple[int, int, int]:
    """The size, stride and offset of a part of an axis."""
    try:
        picked = range(size)[part]
    except (TypeError, ValueError):
        raise ArgumentError(f"slice: takes whole numbers and a step that is not 0, not {part}") from None
    return (
        len(picked),
        stride * picked.step if len(picked) > 1 else stride,
        stride * picked.start if picked else 0,
    )


VIEWS = (
    Reshape("reshape", "x in another shape, of which one size may be -1."),
    Transpose("transpose", "x with its axes in another order; reversed by default."),
    Slice("slice", "x[start:stop:step] along an axis."),
)
