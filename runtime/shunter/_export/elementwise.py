"""Elementwise programs, from the ops' own formulas; and copies."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from shunter._backends.planning import Operand, concat_parts
from shunter._dtypes import BOOL, INT8, INT64, DType, Shape, value_of
from shunter._export.writer import NEGATIVE_POWER, Index, Writer, at, constant, converted, place, read
from shunter._layout import coalesce
from shunter._ops.base import CONSTANT, CONVERT, COUNT, Call, Instruction, Program
from shunter._ops.elementwise import ELEMENTWISE, ElementwiseCall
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

    def write(self, w: Writer, dtype: DType, *indices: Index, given: str = "") -> str:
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
    if instruction.kernel == "pow" and instruction.dtype.kind == "i":
        w.faults.add(NEGATIVE_POWER)
        w.write(f"fault |= i32({NEGATIVE_POWER}) if {inputs[1][0]} < 0 else 0")
    return applied(instruction.kernel, inputs, instruction.dtype)


def applied(kernel: str, inputs: Sequence[tuple[str, DType]], dtype: DType) -> str:
    """An op's formula, of inputs that need no brackets. `dtype` is the result's."""
    names = dict(zip("abc", (converted(x, kind, INT8 if kind == BOOL else kind) for x, kind in inputs), strict=False))
    text = re.sub(r"\b[abc]\b", lambda name: names[name[0]], _FORMULAS[kernel])
    return converted(text, INT8, BOOL) if dtype == inputs[-1][1] == BOOL else text


@contextmanager
def each_element(w: Writer, operands: Sequence[Operand], work: int) -> Iterator[tuple[list[Operand], list[Index]]]:
    """Loops over operands of one shape. It gives them over the fewest axes, and the indices of an element.

    With no `work` to share between threads, the elements are taken in order.
    """
    shape, strides = coalesce(operands[0].shape, [x.strides for x in operands])
    merged = [x.seen_as(shape or (1,), steps or (0,)) for x, steps in zip(operands, strides, strict=True)]
    if len(shape) <= 1:
        with w.tasks("i", math.prod(shape), work):
            yield merged, ["i"]
    else:
        with w.tasks("row", math.prod(shape[:-1]), work), w.block(f"for i in range({shape[-1]})"):
            yield merged, [("row", len(shape) - 1), "i"]


def _store(w: Writer, expression: Expression, out: Operand) -> None:
    work = out.size * (1 + len(expression.program))
    with each_element(w, [out, *expression.operands], work) as ((out, *operands), indices):
        w.write(f"{at(out, *indices)} = {replace(expression, operands=operands).write(w, out.dtype, *indices)}")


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
    _store(w, Expression.of(call.instructions, inputs, out.shape), out)


def write_concat(w: Writer, call: ConcatCall, operands: Sequence[Operand]) -> None:
    for x, part in concat_parts(operands, call.axis):
        copy(w, x, part)
