"""Ops that show the same storage another way, and run no kernel."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from shunter._dtypes import FLOAT32, shape_text
from shunter._errors import ArgumentError, OutOfRangeError, ShapeError, ShunterError
from shunter._layout import Layout, broadcast_strides, dense, reshaped_strides, strided
from shunter._ops.base import Call, Cut, Op, Option, broadcasts_to, call_type, parse_size, with_size
from shunter._ops.gathering import NO_INDEX, unfilled_index
from shunter._sizes import Size, assume, choose, equal, exact_quotient, is_certain, maximum, minimum

_BEYOND_ANY_SIZE = 2**62
_BEYOND_ANY_BATCH = 2**20


@call_type
class ViewCall(Call):
    """No backend is given this call."""

    options: tuple[Any, ...]


class View(Op):
    repeats = False  # whether it may show one element in several places

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int] | None:
        """The new layout, and how many bytes further on it starts. None if x has to be made dense first."""
        raise NotImplementedError

    def result_layouts(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> tuple[Layout, ...]:
        seen = self.view(dense(inputs[0].dtype, inputs[0].shape), options)
        assert seen, "a dense tensor has every view"
        return (dense(seen[0].dtype, seen[0].shape),)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> ViewCall:
        outputs = self.result_layouts(inputs, options)
        return ViewCall(self, inputs, outputs, outputs[0].dtype, 0, options)

    def cuts(self, call: ViewCall) -> Iterator[Cut]:
        """The axes that it shows whole and in order, and still would if they were much longer."""
        (x,), (result,) = call.inputs, call.outputs
        for axis, size in enumerate(x.shape):
            longer = size + _BEYOND_ANY_BATCH
            # Only this axis has a stride, which shows where it goes.
            strides = with_size((0,) * x.rank, axis, x.dtype.itemsize)
            try:
                seen = self.view(strided(x.dtype, with_size(x.shape, axis, longer), strides), call.options)
            except ShunterError:
                continue
            if seen and seen[1] == 0:
                for place, stride in enumerate(seen[0].strides):
                    is_whole = seen[0].shape == with_size(result.shape, place, longer) and result.shape[place] == size
                    if is_whole and stride == strides[axis]:
                        yield Cut(place, (axis,))


class _ToShape(View):
    options = (Option.sizes("shape"),)

    def options_for_part(self, options: tuple[Any, ...], cut: Cut, size: int) -> tuple[Any, ...]:
        return (with_size(options[0], cut.output_axis, size),)


class AsFloatBits(View):
    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int] | None:
        return strided(FLOAT32, x.shape, x.strides), 0


AS_FLOAT_BITS = AsFloatBits("as_float_bits", "int32 as float32, with the same bits. Only composites use it.")


class Reshape(_ToShape):
    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int] | None:
        shape = options[0]
        known = math.prod(size for size in shape if size != -1)
        if shape.count(-1) == 1 and assume(known > 0):
            exact = exact_quotient(x.size, known)
            shape = tuple(size if size != -1 else x.size // known if exact is None else exact for size in shape)
        if not (assume(equal(math.prod(shape), x.size)) and all(assume(size >= 0) for size in shape)):
            raise ShapeError(
                f"reshape: x is {shape_text(x.shape)}, and its {x.size} elements do not fit {options[0]!r:.200}"
            )
        strides = reshaped_strides(x.shape, x.strides, shape, x.dtype.itemsize)
        return None if strides is None else (strided(x.dtype, shape, strides), 0)

    def cuts(self, call: ViewCall) -> Iterator[Cut]:
        """The axes that keep their size, with as many elements before them as there were."""
        old, new = call.inputs[0].shape, call.outputs[0].shape
        for axis, place in itertools.product(range(len(old)), range(len(new))):
            if old[axis] == new[place] and math.prod(old[:axis]) == math.prod(new[:place]):
                yield Cut(place, (axis,))


class Transpose(View):
    options = (Option.integers("axes", None),)

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        if options[0] is None:
            return strided(x.dtype, x.shape[::-1], x.strides[::-1]), 0
        axes = [self.axis_of(x, axis) for axis in options[0]]
        if sorted(axes) != list(range(x.rank)):
            raise ShapeError(
                f"{self.name}: x is {shape_text(x.shape)}, so axes must name each of its {x.rank} axes once"
            )
        return strided(x.dtype, tuple(x.shape[axis] for axis in axes), tuple(x.strides[axis] for axis in axes)), 0


class Slice(View):
    options = (Option.integer("axis", 0), *(Option.size(name, None) for name in ("start", "stop", "step")))

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        axis = self.axis_of(x, options[0])
        shape, strides = list(x.shape), list(x.strides)
        shape[axis], strides[axis], offset = slice_axis(shape[axis], strides[axis], slice(*options[1:]))
        return strided(x.dtype, tuple(shape), tuple(strides)), offset * (x.size > 0)


class Narrow(View):
    """Unlike a slice it has to fit, and so its length is simply the one that is given."""

    options = (Option.integer("axis"), Option.size("start"), Option.size("length"))

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        axis, start, length = self.axis_of(x, options[0]), *options[1:]
        if not (assume(start >= 0) and assume(length >= 0) and assume(start + length <= x.shape[axis])):
            raise ShapeError(f"narrow: x is {shape_text(x.shape)}, and axis {axis} has no {length} places from {start}")
        seen = strided(x.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :]), x.strides)
        return seen, start * x.strides[axis] * (seen.size > 0)


class BroadcastTo(_ToShape):
    repeats = True

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        (shape,) = options
        if not (all(assume(size >= 0) for size in shape) and broadcasts_to(x.shape, shape)):
            raise ShapeError(f"broadcast_to: x is {shape_text(x.shape)}, and does not broadcast to {shape!r:.200}")
        return strided(x.dtype, shape, broadcast_strides(x.shape, x.strides, shape)), 0

    def cuts(self, call: ViewCall) -> Iterator[Cut]:
        old, new = call.inputs[0].shape, call.outputs[0].shape
        added = len(new) - len(old)
        return (Cut(added + axis, (axis,)) for axis, size in enumerate(old) if size == new[added + axis])


class SlidingWindow(View):
    options = (Option.size("window"), Option.integer("axis", -1))
    repeats = True

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        window, axis = options[0], self.axis_of(x, options[1])
        if not (assume(window >= 0) and assume(window <= x.shape[axis])):
            raise ShapeError(
                f"sliding_window: x is {shape_text(x.shape)}, so window must be from 0 to {x.shape[axis]}, not {window}"
            )
        shape = (*x.shape[:axis], x.shape[axis] - window + 1, *x.shape[axis + 1 :], window)
        return strided(x.dtype, shape, (*x.strides, x.strides[axis])), 0


class Span(NamedTuple):
    """A slice that can be a key, and be written as JSON."""

    start: int | None = None
    stop: int | None = None
    step: int | None = None


REST = "..."


def _parse_index(index: Any) -> tuple[Any, ...]:
    def part(x: Any) -> Any:
        if x is None or x is Ellipsis or (isinstance(x, str) and x == REST):
            return x and REST
        bounds = (x.start, x.stop, x.step) if isinstance(x, slice) else x
        if isinstance(bounds, list | tuple) and len(bounds) <= len(Span._fields):
            return Span(*(None if bound is None else _bound(bound) for bound in bounds))
        return parse_size(x)

    try:
        return tuple(map(part, index if isinstance(index, list | tuple) else (index,)))
    except (TypeError, ValueError):
        raise ValueError("must have whole numbers, slices of them, None and ...") from None


class Index(View):
    """`x[index]`, for an index of integers, slices, None and `...`."""

    options = (Option("index", "integers", _parse_index, takes_sizes=True),)

    def spelled_out(self, x: Layout, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        """With a part for each axis."""
        named = sum(part is not None and part != REST for part in parts)
        if named > x.rank or parts.count(REST) > 1:
            raise OutOfRangeError(f"the tensor is {shape_text(x.shape)}, and is given too many indices")
        gap = parts.index(REST) if REST in parts else len(parts)
        return (*parts[:gap], *[Span()] * (x.rank - named), *parts[gap + 1 :])

    def view(self, x: Layout, options: tuple[Any, ...]) -> tuple[Layout, int]:
        axes = enumerate(zip(x.shape, x.strides, strict=True))
        shape, strides, offset = [], [], 0
        for part in self.spelled_out(x, options[0]):
            axis, (size, stride) = (0, (1, x.dtype.itemsize)) if part is None else next(axes)
            if part is None or isinstance(part, Span):
                size, stride, start = slice_axis(size, stride, slice(*(part or Span())))
                shape.append(size)
                strides.append(stride)
                offset += start
            else:
                offset += place_on_axis(part, axis, size) * stride
        return strided(x.dtype, tuple(shape), tuple(strides)), offset * (x.size > 0)


def place_on_axis(index: int, axis: int, size: int) -> int:
    if not assume(1 - equal(index, NO_INDEX)):
        raise unfilled_index()
    if not (assume(index < size) and assume(index >= -size)):
        raise OutOfRangeError(f"index {index} is out of range for axis {axis} of size {size}")
    return choose(index < 0, index + size, index)


def slice_axis(size: int, stride: int, part: slice) -> tuple[int, int, int]:
    """The size, stride and offset of a part of an axis, by Python's rules."""
    if part.start is part.stop is part.step is None:
        return size, stride, 0
    try:
        start, stop, step = (None if x is None else _bound(x) for x in (part.start, part.stop, part.step))
        step = 1 if step is None else step
        backward = is_certain(step <= 0)
        if not assume(step < 0 if backward else step > 0):
            raise ValueError
    except (TypeError, ValueError):
        raise ArgumentError(f"slice: takes whole numbers and a step that is not 0, not {part}") from None
    if backward:
        first = size - 1 if start is None else choose(start < 0, start + size, minimum(start, size - 1))
        end = -1 if stop is None else choose(stop < 0, maximum(-1, stop + size), stop)
        count = maximum(0, (first - end - step - 1) // -step)
    else:
        first = 0 if start is None else choose(start < 0, maximum(0, start + size), start)
        end = size if stop is None else choose(stop < 0, stop + size, minimum(stop, size))
        count = maximum(0, (end - first + step - 1) // step)
    # Neither may point far outside the storage, even where nothing is read.
    return count, stride * choose(count > 1, step, 1), stride * first * (count > 0)


def _bound(x: Any) -> int:
    return x if isinstance(x, Size) else max(-_BEYOND_ANY_SIZE, min(operator.index(x), _BEYOND_ANY_SIZE))


INDEX = Index("index", "x[index].")
NARROW = Narrow("narrow", "So many places of an axis, from a start.")
VIEWS = (
    Reshape("reshape", "x in another shape, of which one size may be -1."),
    Transpose("transpose", "x with its axes in another order; reversed by default."),
    Slice("slice", "x[start:stop:step] along an axis."),
    BroadcastTo("broadcast_to", "x repeated to fill a shape, as a view that cannot be written."),
    SlidingWindow("sliding_window", "Each run of this length along an axis, on a new last axis; it cannot be written."),
)
