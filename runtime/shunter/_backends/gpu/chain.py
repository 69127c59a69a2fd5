"""A group's elementwise program over a plan's operands, and its encoding for shaders/common/program.h."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shunter._backends.gpu.device import MORE_BUFFERS
from shunter._backends.gpu.plan import COUNTED, MOST_CONSTANTS, Fusion, Plan, Task
from shunter._backends.planning import Operand, divide_up
from shunter._codegen import COUNTS, MOST_INSTRUCTIONS, OPCODES, as_word, opcode_constants
from shunter._dtypes import DTYPES, FLOAT32, INT64, DType, Shape, bits_of, value_of
from shunter._ops.base import CONSTANT, CONVERT, COUNT, Instruction, Program, without_half
from shunter._ops.fused import GroupCall


@dataclass(frozen=True, slots=True)
class Chain:
    """Its operands, at least one, have one shape and are the first registers. Counts are among them."""

    operands: tuple[Operand, ...]
    program: Program

    @classmethod
    def of(cls, call: GroupCall, operands: Sequence[Operand]) -> "Chain":
        shape, program = call.shape, call.program
        places = [[place * INT64.itemsize for place in each.given] for each in program if each.kernel == COUNT]
        counts = [Operand(COUNTED, first, INT64, shape, tuple(steps)) for first, *steps in places]
        if not operands and not counts:
            counts = [_only_a_shape(shape)]
        renumbered, next_count = [], len(operands)
        for each in program:
            if each.kernel == COUNT:
                renumbered.append(Instruction(CONVERT, (next_count,), INT64))
                next_count += 1
            else:
                inputs = tuple(register + len(counts) * (register >= len(operands)) for register in each.inputs)
                renumbered.append(each._replace(inputs=inputs))
        return cls((*(x.broadcast_to(shape) for x in operands), *counts), tuple(renumbered))

    def viewed(self, view: Callable[[Operand], Operand]) -> "Chain":
        return Chain(tuple(map(view, self.operands)), self.program)

    @property
    def shape(self) -> Shape:
        return self.operands[0].shape

    @property
    def dtypes(self) -> list[DType]:
        """Of each register."""
        return [*(x.dtype for x in self.operands), *(each.dtype for each in self.program)]

    @property
    def dtype(self) -> DType:
        return self.dtypes[-1]

    @property
    def leader(self) -> int:
        """The operand that takes the most reading."""
        sizes = [
            math.prod(size for size, stride in zip(x.shape, x.strides, strict=True) if stride) * x.dtype.itemsize
            for x in self.operands
        ]
        return max(range(len(sizes)), key=lambda n: (self.operands[n].slot != COUNTED, sizes[n]))

    @property
    def fits(self) -> bool:
        """Whether one kernel holds it."""
        few_constants = sum(each.kernel == CONSTANT for each in self.program) <= MOST_CONSTANTS
        return few_constants and len(self.operands) <= MORE_BUFFERS and len(self.program) <= MOST_INSTRUCTIONS

    def computed_in(self, least: DType) -> DType:
        """The type of a kernel that can run it: the widest float among its dtypes and `least`, or else `least`."""
        floats = [without_half(dtype) for dtype in (least, *self.dtypes) if dtype.kind == "f"]
        return max(floats, key=lambda dtype: dtype.itemsize, default=least)

    def status(self, plan: Plan, shape: Shape) -> Operand | None:
        """Where it reports, if it can meet bad data."""
        has_signed_power = any(each.kernel == "pow" and each.dtype.kind == "i" for each in self.program)
        return plan.status(shape) if has_signed_power else None

    def fusion(self, computed_in: DType) -> Fusion:
        dtypes, count = self.dtypes, len(self.operands)
        numbers: list[int] = []

        def place_of(register: int) -> int:
            return register if register < count else register - count + MORE_BUFFERS

        kinds = (COUNTS if x.slot == COUNTED else DTYPES.index(x.dtype) for x in self.operands)
        constants = {
            "OPERANDS": count,
            "OPERAND_DTYPES": as_word(sum(kind << 4 * n for n, kind in enumerate(kinds))),
            "LENGTH": len(self.program),
            "RESULT": place_of(len(dtypes) - 1),
        }
        for_floats, for_integers = set[str](), set[str]()
        for n, each in enumerate(self.program):
            if each.kernel == CONSTANT:
                fields, input_dtype = [MORE_BUFFERS + len(numbers)], each.dtype
                value = np.asarray(value_of(each.given[0], each.dtype))
                numbers.append(bits_of(value.astype(computed_in if each.dtype.kind == "f" else INT64).flat[0]))
            else:
                fields, input_dtype = list(map(place_of, each.inputs)), dtypes[each.inputs[-1]]
            kernel = "copy" if each.kernel == CONVERT else each.kernel
            (for_floats if input_dtype.kind == "f" else for_integers).add(kernel)
            code = OPCODES[kernel] | sum(field << 6 * position for position, field in enumerate(fields, 1))
            constants[f"CODE_{n}"] = as_word(code | DTYPES.index(each.dtype) << 24 | DTYPES.index(input_dtype) << 28)
        return Fusion(self.operands, self.program, constants | opcode_constants(for_floats, for_integers), numbers)


def _only_a_shape(shape: Shape) -> Operand:
    return Operand(COUNTED, 0, INT64, shape, (0,) * len(shape))


def fitted(plan: Plan, chain: Chain) -> Chain:
    """The chain's end, as much as one kernel holds. What comes before is run into temporaries."""
    if chain.fits:
        return chain
    known = dict(enumerate(chain.operands))
    for register, each in enumerate(chain.program, len(chain.operands)):
        for source in sorted(each.inputs, key=lambda source: -len(_leading_to(source, chain, known).dtypes)):
            if source not in known and not _leading_to(register, chain, known).fits:
                known[source] = stored(plan, _leading_to(source, chain, known))
    return _leading_to(len(chain.dtypes) - 1, chain, known)


def _leading_to(last: int, chain: Chain, known: Mapping[int, Operand]) -> Chain:
    """What it takes to compute a register from those that are in memory."""
    instructions, needed = dict(enumerate(chain.program, len(chain.operands))), {last}
    for register in range(last, -1, -1):
        if register in needed and register not in known:
            needed.update(instructions[register].inputs)
    read, computed = sorted(needed & known.keys()), sorted(needed - known.keys())
    operands = tuple(known[register] for register in read) or (_only_a_shape(chain.shape),)
    places = {old: new for first, olds in ((0, read), (len(operands), computed)) for new, old in enumerate(olds, first)}
    program = (instructions[n]._replace(inputs=tuple(places[x] for x in instructions[n].inputs)) for n in computed)
    return Chain(operands, tuple(program))


def stored(plan: Plan, chain: Chain) -> Operand:
    temporary = plan.temporary(chain.dtype, chain.shape)
    map_chain(plan, chain, temporary)
    return temporary


def items_for_each_thread(plan: Plan, kernel: str, inputs: Iterable[Operand], out: Operand) -> int:
    """ITEMS of shaders/common/items.h: enough for loads of 16 bytes, or one in the builds for small calls."""
    if not plan.specializes(kernel, out.size):
        return 1
    return 8 if all(x.dtype.itemsize <= 2 for x in (*inputs, out)) else 4


def map_chain(plan: Plan, chain: Chain, out: Operand) -> None:
    if not out.size:
        return
    chain = fitted(plan, chain)
    computed_in, items = chain.computed_in(FLOAT32), items_for_each_thread(plan, "chain", chain.operands, out)
    plan.add(
        Task(
            "chain",
            computed_in,
            [None, None, chain.status(plan, out.shape), out],
            groups=lambda shape: divide_up(math.prod(shape), items * plan.group_size),
            constants={"ITEMS": items},
            leader=3,
            fusion=chain.fusion(computed_in),
        )
    )


def plan_map(plan: Plan, call: GroupCall) -> None:
    *inputs, out = plan.operands
    map_chain(plan, Chain.of(call, inputs), out)
