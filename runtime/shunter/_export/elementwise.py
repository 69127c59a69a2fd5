"""Elementwise programs, from the ops' own formulas; and the ops that move values."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shunter._backends.planning import Operand, concat_parts
from shunter._dtypes import BOOL, INT8, INT64, DType, Shape, value_of
from shunter._export.writer import (
    INDEX_OUT_OF_RANGE,
    NEGATIVE_POWER,
    UNFILLED_INDEX,
    Writer,
    at,
    constant,
    converted,
    place,
    read,
)
from shunter._layout import coalesce
from shunter._ops.base import CONSTANT, CONVERT, COUNT, Call, Instruction, Program, without_half
from shunter._ops.elementwise import ELEMENTWISE, ElementwiseCall
from shunter._ops.gathering import NO_INDEX, TakeCall
from shunter._ops.movement import ConcatCall

_GENERATED = -1  # the slot of a count, whose values are its own places


def _in_loop_language(formula: str) -> str:
    formula = re.sub(r"(.+) \? (.+) : (.+)", r"\2 if \1 else \3", formula)
    return formula.replace("!(", "not (").replace("K(", "(").replace("truth(", "u8(")


_FORMULAS = {name: _in_loop_language(formula) for op in ELEMENTWISE for name, formula in op.formulas.items()}


@dataclass(frozen=True, slots=True)
class Expression:
    """A program with operands of one shape, the counts last. If it has a `given` dtype, register 0 is not read."""

    program: Program
    operands: Sequence[Operand]
    given: DType | None = None

    @classmethod
    def of(
        cls, program: Program, operands: Sequence[Operand], shape: Shape, given: DType | None = None
    ) -> "Expression":
        counts = [[8 * n for n in each.given] for each in program if each.kernel == COUNT]
        generated = [Operand(_GENERATED, first, INT64, shape, tuple(steps)) for first, *steps in counts]
        return cls(program, [*(x.broadcast_to(shape) for x in operands), *generated], given)

    def write(self, w: Writer, dtype: DType, *indices: str | tuple[str, int], given: str = "") -> str:
        """Computes one element, and gives it in this dtype."""
        registers = [] if self.given is None else [(given, self.given)]

        def add(text: str, kind: DType) -> None:
            w.write(f"r{len(registers)} = {text}")
            registers.append((f"r{len(registers)}", kind))

        counts = iter([x for x in self.operands if x.slot == _GENERATED])
        for x in self.operands:
            if x.slot != _GENERATED:
                add(read(x, x.dtype, *indices), x.dtype)
        for each in self.program:
            if each.kernel == COUNT:
                add(f"i64({place(next(counts), *indices)})", INT64)
            else:
                add(_instruction(w, each, [registers[number] for number in each.inputs]), each.dtype)
        return converted(*registers[-1], dtype)


def _instruction(w: Writer, instruction: Instruction, inputs: Sequence[tuple[str, DType]]) -> str:
    if instruction.kernel == CONSTANT:
        return constant(value_of(instruction.given[0], instruction.dtype))
    if instruction.kernel == CONVERT:
        return converted(*inputs[0], instruction.dtype)
    names = dict(zip("abc", (converted(x, kind, INT8 if kind == BOOL else kind) for x, kind in inputs), strict=False))
    if instruction.kernel == "pow" and instruction.dtype.kind != "f":
        w.faults.add(NEGATIVE_POWER)
        w.write(f"fault |= i32({NEGATIVE_POWER}) if {names['b']} < 0 else 0")
    text = re.sub(r"\b[abc]\b", lambda name: names[name[0]], _FORMULAS[instruction.kernel])
    return converted(text, INT8, BOOL) if instruction.dtype == inputs[-1][1] == BOOL else text


def _store(w: Writer, expression: Expression, out: Operand) -> None:
    every = [out, *expression.operands]
    shape, strides = coalesce(out.shape, [x.strides for x in every])
    out, *operands = (x.seen_as(shape or (1,), steps or (0,)) for x, steps in zip(every, strides, strict=True))
    expression, work = replace(expression, operands=operands), out.size * (1 + len(expression.program))
    if len(shape) <= 1:
        with w.tasks("i", out.size, work):
            w.write(f"{at(out, 'i')} = {expression.write(w, out.dtype, 'i')}")
        return
    row = "row", len(shape) - 1
    with w.tasks("row", math.prod(shape[:-1]), work), w.block(f"for i in range({shape[-1]})"):
        w.write(f"{at(out, row, 'i')} = {expression.write(w, out.dtype, row, 'i')}")


def copy(w: Writer, x: Operand, out: Operand) -> None:
    if out.size:
        _store(w, Expression((), [x]), out)


def in_dtype(w: Writer, x: Operand, dtype: DType) -> Operand:
    if x.dtype == dtype:
        return x
    own = x.seen_as((size if stride else 1 for size, stride in zip(x.shape, x.strides, strict=True)), x.strides)
    copy(w, own, result := w.temporary(dtype, own.shape))
    return result.broadcast_to(x.shape)


def fill_with_zeros(w: Writer, out: Operand) -> None:
    _store(w, Expression((Instruction(CONSTANT, (), out.dtype, (0,)),), []), out)


def write_map(w: Writer, call: Call, operands: Sequence[Operand]) -> None:
    *inputs, out = operands
    _store(w, Expression.of(call.program, inputs, out.shape), out)


def write_elementwise(w: Writer, call: ElementwiseCall, operands: Sequence[Operand]) -> None:
    *inputs, out = operands
    program, count = [], len(inputs)
    if kernel := call.kernel:
        program = [Instruction(CONVERT, (n,), without_half(kind)) for n, kind in enumerate(call.loop)]
        result = BOOL if out.dtype == BOOL else call.computed_in
        program.append(Instruction(kernel, tuple(range(count, 2 * count)), result))
    _store(w, Expression.of(tuple(program), inputs, out.shape), out)


def write_concat(w: Writer, call: ConcatCall, operands: Sequence[Operand]) -> None:
    for x, part in concat_parts(operands, call.axis):
        copy(w, x, part)


def write_take(w: Writer, call: TakeCall, operands: Sequence[Operand]) -> None:
    (x, indices, out), axis, fill = operands, call.axis, call.fill
    if not indices.size:
        return
    length, after = x.shape[axis], len(x.shape) - axis - 1
    index = read(indices, INT64, ("n", len(indices.shape)))
    w.faults |= {INDEX_OUT_OF_RANGE, UNFILLED_INDEX} if fill is None else {INDEX_OUT_OF_RANGE}
    with w.block(f"for n in range({indices.size})"):
        w.write(f"""
            if {index} == {NO_INDEX}:
                {f"return {UNFILLED_INDEX}" if fill is None else "continue"}
            if {index} < {-length} or {index} >= {length}:
                return {INDEX_OUT_OF_RANGE}""")
    if not out.size:
        return
    inner = math.prod(x.shape[axis + 1 :])
    element = read(x, x.dtype, (f"row // {indices.size}", axis), "found", ("i", after))
    with w.tasks("row", out.size // inner, out.size):
        w.write(f"n = row % {indices.size}")
        if fill is not None:
            w.write(f"""
                if {index} == {NO_INDEX}:
                    for i in range({inner}):
                        p{out.slot}[row * {inner} + i] = {constant(fill)}
                    continue""")
        w.write(f"""
            given = index({index})
            found = given + {length} if given < 0 else given
            for i in range({inner}):
                p{out.slot}[row * {inner} + i] = {element}""")
