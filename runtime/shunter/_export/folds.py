"""Reductions, scans, softmax and the norms. Floats are summed in float64, and float64 keeps what rounding takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from shunter._backends.planning import Operand, Slots, divide_up, kept_axes_first, may_leave_range, norm_vectors
from shunter._dtypes import FLOAT64, DType
from shunter._export.elementwise import Expression, applied
from shunter._export.writer import TYPES, Index, Writer, at, constant, converted, read
from shunter._ops.along_axis import FoldCall, SoftmaxCall
from shunter._ops.base import Call, without_half
from shunter._ops.folds import Fold
from shunter._ops.layers import NormCall

_LANES = 16
_COLUMNS = 64
# A float64 line is taken again, times a power of two, if its total has overflowed or its squares may have vanished.
_HUGE_UNIT, _TINY_UNIT, _TINY_SQUARE = 2.0**-600, 2.0**600, 2.0**-800


@dataclass(frozen=True, slots=True)
class Running:
    """A fold's running results side by side, in the array NAME_lanes."""

    name: str
    fold: Fold
    dtype: DType
    compensated: bool = False

    @classmethod
    def of(cls, name: str, fold: Fold, values: DType) -> "Running":
        """As wide as it takes to be accurate."""
        if fold in (Fold.MAX, Fold.MIN) or values.kind != "f":
            return cls(name, fold, values)
        return cls(name, fold, FLOAT64, compensated=values == FLOAT64 and fold is not Fold.PRODUCT)

    def begin(self, w: Writer, lanes: int) -> None:
        for array in ("lanes", "errors")[: 1 + self.compensated]:
            w.write(f"""
                {self.name}_{array} = array({TYPES[self.dtype]}, {lanes})
                for lane in range({lanes}):
                    {self.name}_{array}[lane] = {constant(self.fold.neutral(self.dtype))}""")

    def add(self, w: Writer, lane: str, value: str) -> None:
        running = f"{self.name}_lanes[{lane}]"
        w.write(f"term = {value}")
        if self.compensated:
            w.write(f"{self.name}_errors[{lane}] += sum_error({running}, term)")
        w.write(f"{running} = {applied(self.fold.combine, [(running, self.dtype), ('term', self.dtype)], self.dtype)}")

    def result(self, lane: str) -> str:
        running, error = f"{self.name}_lanes[{lane}]", f"{self.name}_errors[{lane}]"
        return f"({running} + ({error} if is_finite({error}) else 0))" if self.compensated else running

    def along(self, w: Writer, length: int, value: Callable[[], str], rows: int = 1) -> None:
        """Sets NAME to the fold of `value`, which may use i, up to `length`, and `part`, up to `rows`."""
        # Out of order, a product could leave the range. Compilers vectorize folds of integers by themselves, and
        # GCC 12 gets them wrong at -O3 if they are in lanes.
        in_lanes = self.dtype.kind == "f" and self.fold is not Fold.PRODUCT and length >= 2 * _LANES
        lanes = _LANES if in_lanes else 1
        whole = length - length % lanes
        self.begin(w, lanes)
        with w.block(f"for part in range({rows})"):
            with w.block(f"for start in range(0, {whole}, {lanes})"), w.block(f"for lane in range({lanes})"):
                w.write("i = start + lane")
                self.add(w, "lane", value())
            if whole < length:
                with w.block(f"for i in range({whole}, {length})"):
                    self.add(w, f"i - {whole}", value())
        if lanes > 1:
            with w.block(f"for lane in range(1, {lanes})"):
                self.add(w, "0", self.result("lane"))
        w.write(f"{self.name} = {self.result('0')}")


def _running_for(call: FoldCall) -> Running:
    values = without_half(x.dtype) if (x := call.inputs[0]).dtype.kind == "f" else call.computed_in
    return Running.of("total", call.fold.next_level, values)


def _lies_across(x: Operand, kept: int) -> bool:
    """Whether neighbours in memory belong to different lines, so that those are best taken side by side."""
    return x.shape[kept - 1] >= _LANES and abs(x.strides[kept - 1]) < abs(x.strides[-1])


@contextmanager
def _blocks_of_lines(w: Writer, x: Operand, kept: int, width: int) -> Iterator[None]:
    """A task has `count` lines: from `start` on the last kept axis, at `row` of the others."""
    columns = x.shape[kept - 1]
    blocks = divide_up(columns, width)
    with w.tasks("task", math.prod(x.shape[: kept - 1]) * blocks, x.size):
        w.write(f"""
            row = task // {blocks}
            start = task % {blocks} * {width}
            count = {f"min({width}, {columns} - start)" if columns % width else width}""")
        yield


def write_reduction(w: Writer, call: Call, operands: Sequence[Operand]) -> None:
    """Also with elementwise ops before it, if the call is a group's."""
    (*inputs, out), core = operands, call.core
    assert isinstance(core, FoldCall)
    shape, squares, running = core.inputs[0].shape, core.fold.squares, _running_for(core)
    expression = Expression.of(call.program, inputs, shape)
    # A group may have no operand, and the first sets the order.
    leader = next((x for x in expression.operands if all(x.strides)), out.densely(shape))
    (leader, *merged), out, kept = kept_axes_first([leader, *expression.operands], out, core.axes)
    expression, folded = replace(expression, operands=merged), leader.shape[kept:]

    def value(*indices: Index, scaled: str = "") -> str:
        w.write(f"x = {expression.write(w, running.dtype, *indices)}{scaled}")
        return "x * x" if squares else "x"

    def finished(total: str) -> str:
        total = f"{total} / {math.prod(folded)}" if core.averages else total
        return converted(f"sqrt({total})" if squares else total, running.dtype, out.dtype)

    def store(place: str) -> None:
        """Of `total`."""
        w.write(f"line = {place}\np{out.slot}[line] = {finished('total')}")
        if not may_leave_range(core, FLOAT64):
            return
        with w.block("if not is_finite(total)" + (f" or total < {_TINY_SQUARE}" if squares else "")):
            w.write(f"unit = f64({_TINY_UNIT}) if is_finite(total) else {_HUGE_UNIT}")
            indices = ("line", kept), ("part", len(folded) - 1), "i"
            again = replace(running, name="scaled")
            again.along(w, folded[-1], lambda: value(*indices, scaled=" * unit"), math.prod(folded[:-1]))
            w.write(f"p{out.slot}[line] = {finished('scaled')} / unit")

    if not _lies_across(leader, kept):
        with w.tasks("row", out.size, leader.size):
            indices = ("row", kept), ("part", len(folded) - 1), "i"
            running.along(w, folded[-1], lambda: value(*indices), math.prod(folded[:-1]))
            store("row")
        return
    with _blocks_of_lines(w, leader, kept, _COLUMNS):
        running.begin(w, _COLUMNS)
        with w.block(f"for i in range({math.prod(folded)})"), w.block("for lane in range(count)"):
            running.add(w, "lane", value(("row", kept - 1), "start + lane", ("i", len(folded))))
        with w.block("for column in range(count)"):
            w.write(f"total = {running.result('column')}")
            store(f"row * {leader.shape[kept - 1]} + start + column")


def write_scan(w: Writer, call: FoldCall, operands: Sequence[Operand]) -> None:
    (x, out), _, kept = kept_axes_first(operands, operands[-1], call.axes)
    running, width = _running_for(call), _COLUMNS if _lies_across(x, kept) else 1
    indices = ("row", kept - 1), "start + lane", "i"
    with _blocks_of_lines(w, x, kept, width):
        running.begin(w, width)
        with w.block(f"for i in range({x.shape[-1]})"), w.block("for lane in range(count)"):
            running.add(w, "lane", read(x, running.dtype, *indices))
            w.write(f"{at(out, *indices)} = {converted(running.result('lane'), running.dtype, out.dtype)}")


def claims_softmax(call: SoftmaxCall) -> bool:
    """It is written for a line at a time. Across memory its definition, whose folds take many, is far faster."""
    x, out = Slots(call.inputs + call.outputs).operands
    (x,), _, kept = kept_axes_first([x], out, call.axes)
    return not _lies_across(x, kept)


def write_softmax(w: Writer, call: SoftmaxCall, operands: Sequence[Operand]) -> None:
    x, out = (each.with_axis_last(call.axes[0]) for each in operands)
    dtype, length, indices = call.computed_in, x.shape[-1], (("row", len(x.shape) - 1), "i")
    element, result, kind = read(x, dtype, *indices), at(out, *indices), TYPES[dtype]
    weight = f"exp_nonpositive({element} - peak)"
    with w.tasks("row", x.size // length, 20 * x.size):
        Running.of("peak", Fold.MAX, dtype).along(w, length, lambda: element)
        if not call.logarithm and out.dtype == dtype:
            w.write(f"for i in range({length}):\n    {result} = {weight}")
            weight = result
        Running.of("total", Fold.SUM, dtype).along(w, length, lambda: f"f64({weight})")
        if not call.logarithm:
            w.write(f"scale = {kind}(1 / total)")
            value = f"{weight} * scale"
        else:
            w.write(f"shift = log({kind}(total))")
            value = f"{element} - peak - shift"
        w.write(f"for i in range({length}):\n    {result} = {converted(value, dtype, out.dtype)}")


def write_norm(w: Writer, call: NormCall, operands: Sequence[Operand]) -> None:
    x, out, dtype = operands[0], operands[-1], call.computed_in
    length, indices = x.shape[-1], (("row", len(x.shape) - 1), "i")
    eps = constant(np.float64(call.eps))

    def moments(element: str) -> str:
        """Sets `squares`, and gives an element's deviation."""
        # In float64, a second mean takes away what rounding left of the first.
        for name in ("mean", "residue")[: call.centred * (1 + (dtype == FLOAT64))]:
            Running.of(name, Fold.SUM, dtype).along(w, length, element.__str__)
            w.write(f"{name} /= {length}")
            element = f"({element} - {name})"
        Running.of("squares", Fold.SUM, dtype).along(w, length, lambda: f"{element} * {element}")
        return element

    def store(deviation: str) -> None:
        value = f"{TYPES[dtype]}({deviation} * scale)"
        for name, vector in norm_vectors(call, operands).items():
            value += f" {'*' if name == 'weight' else '+'} {read(vector, dtype, 'i')}"
        w.write(f"for i in range({length}):\n    {at(out, *indices)} = {converted(value, dtype, out.dtype)}")

    element = read(x, FLOAT64, *indices)
    with w.tasks("row", x.size // length, 8 * x.size):
        deviation = moments(element)
        w.write(f"variance = squares / {length} + {eps}\nscale = 1 / sqrt(variance)")
        if x.dtype == FLOAT64:
            # A row that is constant has no variance either, but might overflow if it were scaled up.
            is_tiny = f"variance < {_TINY_SQUARE} and absolute({read(x, FLOAT64, indices[0])}) < 1"
            with w.block(f"if not is_finite(variance) or ({is_tiny})"):
                w.write(f"unit = f64({_TINY_UNIT}) if is_finite(variance) else {_HUGE_UNIT}")
                scaled = moments(f"({element} * unit)")
                # eps must not vanish, or a constant row would give NaN.
                w.write(f"scaled_eps = max({eps} * unit * unit, min({eps}, {np.finfo(FLOAT64).tiny}))")
                w.write(f"scale = 1 / sqrt(squares / {length} + scaled_eps)")
                store(scaled)
                w.write("continue")
        store(deviation)
