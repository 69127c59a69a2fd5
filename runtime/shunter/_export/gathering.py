"""take, take_along_axis and scatter. Each checks all its indices before it reads or writes by one."""

import math
from collections.abc import Sequence

from shunter._backends.planning import Operand
from shunter._dtypes import INT64, UINT64, Shape
from shunter._export.elementwise import applied, copy, each_element
from shunter._export.writer import (
    INDEX_OUT_OF_RANGE,
    UNFILLED_INDEX,
    Writer,
    at,
    constant,
    converted,
    loaded,
    place,
    read,
)
from shunter._ops.gathering import NO_INDEX, GatherCall, ScatterCall, TakeCall


def _check(w: Writer, indices: Operand, length: int, has_fill: bool = False) -> None:
    w.faults.add(INDEX_OUT_OF_RANGE)
    with each_element(w, [indices], work=0) as ((indices,), where):
        if indices.dtype.kind == "u":
            w.write(f"if {read(indices, UINT64, *where)} >= {length}:\n    return {INDEX_OUT_OF_RANGE}")
            return
        if not has_fill:
            w.faults.add(UNFILLED_INDEX)
        w.write(f"""
            given = {read(indices, INT64, *where)}
            if given == {NO_INDEX}:
                {"continue" if has_fill else f"return {UNFILLED_INDEX}"}
            if given < {-length} or given >= {length}:
                return {INDEX_OUT_OF_RANGE}""")


def _find(w: Writer, index: str, length: int) -> None:
    """Sets `found` to where a checked index points."""
    w.write(f"given = index({index})\nfound = given + {length} if given < 0 else given")


def _line_starts(x: Operand, axis: int, shape: Shape) -> tuple[Operand, int]:
    """For each place of `shape`, the start of its line of x; and the step along such a line, in elements."""
    return x.part(axis, 0, 1).broadcast_to(shape), x.strides[axis] // x.dtype.itemsize


def write_take(w: Writer, call: TakeCall, operands: Sequence[Operand]) -> None:
    (x, indices, out), axis, fill = operands, call.axis, call.fill
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if indices.size:
        _check(w, indices, length, has_fill=fill is not None)
    if not out.size:
        return
    index = read(indices, INT64, (f"row % {indices.size}", len(indices.shape)))
    element = read(x, x.dtype, (f"row // {indices.size}", axis), "found", ("i", len(x.shape) - axis - 1))
    with w.tasks("row", out.size // inner, out.size):
        if fill is not None:
            w.write(f"""
                if {index} == {NO_INDEX}:
                    for i in range({inner}):
                        p{out.slot}[row * {inner} + i] = {constant(fill)}
                    continue""")
        _find(w, index, length)
        w.write(f"for i in range({inner}):\n    p{out.slot}[row * {inner} + i] = {element}")


def write_gather(w: Writer, call: GatherCall, operands: Sequence[Operand]) -> None:
    (x, indices, out), length = operands, call.indexed_shape[call.axis]
    if not out.size:
        return
    _check(w, indices, length)
    starts, step = _line_starts(x, call.axis, out.shape)
    with each_element(w, [out, indices.broadcast_to(out.shape), starts], out.size) as ((out, indices, starts), where):
        _find(w, at(indices, *where), length)
        element = loaded(f"p{x.slot}[{place(starts, *where)} + found * {step}]", x.dtype, x.dtype)
        w.write(f"{at(out, *where)} = {element}")


def write_scatter(w: Writer, call: ScatterCall, operands: Sequence[Operand]) -> None:
    (*sources, indices, values, out), length = operands, call.indexed_shape[call.axis]
    for x in sources:
        copy(w, x, out)
    if not math.prod(call.shape):
        return
    _check(w, indices, length)
    (starts, step), dtype = _line_starts(out, call.axis, call.shape), call.computed_in
    every = [starts, indices.broadcast_to(call.shape), values.broadcast_to(call.shape)]
    with each_element(w, every, work=0) as ((starts, indices, values), where):
        _find(w, at(indices, *where), length)
        target, value = f"p{out.slot}[{place(starts, *where)} + found * {step}]", read(values, out.dtype, *where)
        if call.fold:
            both = [(converted(each, out.dtype, dtype), dtype) for each in (target, value)]
            value = converted(applied(call.fold.combine, both, dtype), dtype, out.dtype)
        w.write(f"{target} = {value}")
