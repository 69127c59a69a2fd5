"""Plans for the block interpreter: elementwise ops, and the copies and conversions that other plans need."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any

import numpy as np

from shunter._backends.cpu.steps import PlanWriter, StepKind
from shunter._backends.planning import Operand
from shunter._dtypes import BOOL, INT64, DType, Shape, bits_of, value_of
from shunter._layout import coalesce
from shunter._ops.base import Call, without_half
from shunter._ops.fused import CONSTANT, CONVERT, COUNT, Program

_BLOCK_ELEMENTS = 2048
_FUSED_BLOCK_BYTES = 2048
_STREAMED_BLOCK_BYTES = 1024
_MOSTLY_CACHED = 1.25  # times the last cache. Long programs stream sooner, since only then do they fetch ahead
_LONG_PROGRAM = 4
_LONG_ROW = 128  # from here on, reading each row in place beats gathering several
_TILE_ROWS, _TILE_COLUMNS = 32, 64
_SLOW = ("exp", "log", "tanh", "erf", "sigmoid", "silu", "gelu", "gelu_tanh")
_ARITHMETIC = ("add", "subtract", "multiply", "divide")  # these have kernels that stream their own results
# Slots that stand for no buffer: a generator of its own offsets, and whatever the expression is stored to.
_COUNTER, _TARGET = -1, -2


class _Source(IntEnum):
    IN_PLACE, GATHERED, COUNTED, CONSTANT, TARGET_IN_PLACE, TARGET_GATHERED = range(6)


class _Sink(IntEnum):
    WRITTEN, SCATTERED, STREAMED = range(3)


Input = Operand | np.generic


def counter(shape: Shape, first: int, steps: Sequence[int]) -> Operand:
    return Operand(_COUNTER, first, INT64, shape, tuple(steps))


def stored_value(dtype: DType) -> Operand:
    return Operand(_TARGET, 0, dtype, (), ())


class Expression:
    """A straight-line program. Its inputs are registers 0 and up; each instruction adds one."""

    def __init__(self, plan: PlanWriter, inputs: Sequence[Input]) -> None:
        self._plan = plan
        self._inputs = inputs
        self._dtypes = [x.dtype for x in inputs]
        self._instructions: list[tuple[int, list[int]]] = []

    @classmethod
    def of(cls, plan: PlanWriter, program: Program, operands: Sequence[Operand], shape: Shape) -> "Expression":
        generated: list[Input] = [
            value_of(given[0], dtype) if kernel == CONSTANT else counter(shape, given[0], given[1:])
            for kernel, _, dtype, given in program
            if kernel in (CONSTANT, COUNT)
        ]
        expression = cls(plan, [*operands, *generated])
        registers, unused = list(range(len(operands))), iter(range(len(operands), len(expression._inputs)))
        for kernel, inputs, dtype, _ in program:
            name = dtype.name if kernel == CONVERT else kernel
            registers.append(expression.apply(name, [registers[i] for i in inputs], dtype) if inputs else next(unused))
        return expression

    @property
    def buffers(self) -> list[Operand]:
        return [x for x in self._inputs if isinstance(x, Operand)]

    def apply(self, kernel: str, registers: Sequence[int], result: DType) -> int:
        self._instructions.append((self._plan.target.isa.elementwise.index(kernel), list(registers)))
        self._dtypes.append(result)
        return len(self._dtypes) - 1

    def convert(self, register: int, dtype: DType) -> int:
        return register if self._dtypes[register] == dtype else self.apply(dtype.name, [register], dtype)

    def store(self, out: Operand) -> None:
        """Adds the step that writes the last register to `out`."""
        if not out.size:
            return
        self.convert(len(self._dtypes) - 1, out.dtype)
        moved_bytes = sum(x.size * x.dtype.itemsize for x in (*self.buffers, out) if x.slot >= 0)
        *buffers, out = _as_matrices([*(x.broadcast_to(out.shape) for x in self.buffers), out])
        *outer, rows, columns = out.shape
        block = _block_shape([*buffers, out], self._block_elements())
        in_place = _contiguous(out, block)
        sink = _Sink.WRITTEN if in_place and self._instructions else _Sink.SCATTERED
        is_long = len(self._instructions) >= _LONG_PROGRAM
        cached_bytes = self._plan.target.last_cache_bytes * (1 if is_long else _MOSTLY_CACHED)
        if in_place and block[0] == 1 and moved_bytes > cached_bytes:
            names = [self._plan.target.isa.elementwise[opcode] for opcode, _ in self._instructions]
            skips_scratch = len(names) == 1 and names[0] in _ARITHMETIC and out.dtype.kind == "f"
            most = block[1] if is_long or skips_scratch else _STREAMED_BLOCK_BYTES // out.dtype.itemsize
            sink, block = _Sink.STREAMED, (1, min(columns, most))
        program = self._fields(outer, block, buffers, lambda x: _contiguous(x, block), sink)
        self._plan.add(StepKind.ELEMENTWISE, self._plan.threads_for(out.size), rows, columns, program, out)

    def within_step(
        self,
        buffers: Sequence[Operand],
        shape: Shape,
        dtype: DType,
        dense_columns: int | None = None,
        contiguous_rows: bool = True,
    ) -> tuple[Any, ...]:
        """The fields of a program that another step runs on parts of `shape`, which `buffers` have been given.

        With `dense_columns`, the target's rows are at most that long and have no gaps between them.
        """
        self.convert(len(self._dtypes) - 1, dtype)
        *outer, rows, columns = shape
        most, width = self._block_elements(), dense_columns or columns
        block = (min(rows, most // width), width) if width < _LONG_ROW // 4 else (1, min(width, most))
        whole = contiguous_rows and (block[0] == 1 or dense_columns == columns)

        def in_place(x: Operand) -> bool:
            return whole and (x.slot == _TARGET or _contiguous(x, block))

        sink = _Sink.WRITTEN if whole and self._instructions else _Sink.SCATTERED
        return self._fields(outer, block, buffers, in_place, sink)

    def _block_elements(self) -> int:
        """A long program's registers have to share L1."""
        return _BLOCK_ELEMENTS if len(self._instructions) < _LONG_PROGRAM else _FUSED_BLOCK_BYTES // self._widest_item()

    def _widest_item(self) -> int:
        return max(dtype.itemsize for dtype in self._dtypes)

    def _fields(
        self,
        outer: list[int],
        block: tuple[int, int],
        buffers: Sequence[Operand],
        in_place: Callable[[Operand], bool],
        sink: _Sink,
    ) -> tuple[Any, ...]:
        remaining, slots, loads = iter(buffers), 0, []
        for given in self._inputs:
            if not isinstance(given, Operand):
                source, x = _Source.CONSTANT, Operand(0, bits_of(given), given.dtype, (), ())
            elif (x := next(remaining)).slot == _COUNTER:
                source = _Source.COUNTED
            elif x.slot == _TARGET:
                source = _Source.TARGET_IN_PLACE if in_place(x) else _Source.TARGET_GATHERED
            else:
                source = _Source.IN_PLACE if in_place(x) else _Source.GATHERED
            loads.append((source, slots, replace(x, slot=max(0, x.slot))))
            slots += source not in (_Source.IN_PLACE, _Source.TARGET_IN_PLACE)
        places = self._places(slots)
        slow = {self._plan.target.isa.elementwise.index(name) for name in _SLOW if sink == _Sink.STREAMED}
        instructions = [
            (opcode, self._dtypes[inputs[-1]], place, opcode in slow, inputs)
            for (opcode, inputs), place in zip(self._instructions, places, strict=True)
        ]
        scratch = max([slots, *(place + 1 for place in places)]), block[0] * block[1] * self._widest_item()
        return outer, block, scratch, loads, instructions, sink, self._dtypes[-1]

    def _places(self, first: int) -> list[int]:
        """A scratch slot for each instruction's result, which is used again after that result's last read."""
        loads = len(self._inputs)
        last_read = {register: at for at, (_, inputs) in enumerate(self._instructions) for register in inputs}
        places: list[int] = []
        free: list[int] = []
        for at, (_, inputs) in enumerate(self._instructions):
            ending = [register for register in dict.fromkeys(inputs) if register >= loads and last_read[register] == at]
            # A kernel may overwrite an input of its result's dtype, but a conversion would overtake its reads.
            free += [places[r - loads] for r in ending if self._dtypes[r] == self._dtypes[loads + at]]
            places.append(free.pop() if free else max(places, default=first - 1) + 1)
            free += [places[r - loads] for r in ending if self._dtypes[r] != self._dtypes[loads + at]]
        return places


def _contiguous(x: Operand, block: tuple[int, int]) -> bool:
    whole_rows = block[1] == x.shape[-1] and x.strides[-2] == block[1] * x.dtype.itemsize
    return x.strides[-1] == x.dtype.itemsize and (block[0] == 1 or whole_rows)


def _as_matrices(operands: list[Operand]) -> list[Operand]:
    """The fewest axes, at least two, in the order of the last operand's memory."""
    out = operands[-1]
    order = sorted(range(len(out.shape)), key=lambda axis: -abs(out.strides[axis]))
    shape, strides = coalesce(out.permuted(order).shape, [x.permuted(order).strides for x in operands])
    padding = max(0, 2 - len(shape))
    operands = [
        x.seen_as((1,) * padding + shape, (x.dtype.itemsize,) * padding + steps)
        for x, steps in zip(operands, strides, strict=True)
    ]
    for x in operands:
        # An operand that runs across the columns gets its own contiguous axis as the rows.
        if _runs_across(x) and x.dtype.itemsize in x.strides:
            axis = x.strides.index(x.dtype.itemsize)
            order = [other for other in range(len(x.shape) - 1) if other != axis] + [axis, len(x.shape) - 1]
            return [operand.permuted(order) for operand in operands]
    return operands


def _runs_across(x: Operand) -> bool:
    return x.slot >= 0 and abs(x.strides[-1]) > x.dtype.itemsize


def _block_shape(operands: list[Operand], elements: int) -> tuple[int, int]:
    rows, columns = operands[-1].shape[-2:]
    if columns < _LONG_ROW:
        return min(rows, elements // columns), columns
    if rows > 1 and any(_runs_across(x) and x.strides[-2] == x.dtype.itemsize for x in operands):
        return min(rows, _TILE_ROWS), _TILE_COLUMNS
    return 1, min(columns, elements)


def copy(plan: PlanWriter, source: Input, out: Operand) -> None:
    Expression(plan, [source]).store(out)


def dense_copy(plan: PlanWriter, x: Operand, dtype: DType) -> Operand:
    temporary = plan.temporary(dtype, x.shape)
    copy(plan, x, temporary)
    return temporary


def reshape_or_copy(plan: PlanWriter, x: Operand, shape: tuple[int, ...]) -> Operand:
    return x.reshaped(shape) or dense_copy(plan, x, x.dtype).densely(shape)


def plan_elementwise(plan: PlanWriter, call: Call) -> None:
    *inputs, out = plan.operands
    expression = Expression(plan, inputs)
    if kernel := call.details["kernel"]:
        registers = [expression.convert(i, without_half(dtype)) for i, dtype in enumerate(call.details["loop"])]
        expression.apply(kernel, registers, BOOL if out.dtype == BOOL else call.computed_in)
    expression.store(out)


def plan_map(plan: PlanWriter, call: Call) -> None:
    *inputs, out = plan.operands
    Expression.of(plan, call.details["program"], inputs, out.shape).store(out)
