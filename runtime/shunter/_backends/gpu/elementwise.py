"""Plans for the map kernel: elementwise ops, copies, and generated values."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shunter._backends.gpu.chain import Chain, items_for_each_thread, map_chain
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import Operand, concat_parts, divide_up
from shunter._codegen import OPCODES, opcode_constants
from shunter._dtypes import BOOL, INT64, UINT64, DType, Shape, bits_of
from shunter._ops.along_axis import compared_in
from shunter._ops.base import Call
from shunter._ops.elementwise import ElementwiseCall
from shunter._ops.movement import ConcatCall, FullCall

# These are long to compile and seldom used, so small calls of other ops have a build without them.
_SELDOM = {"floor_divide", "remainder", "atan2", "sin", "cos", "expm1", "log1p", "log2", "hypot"}
_BUILDS = {is_seldom: opcode_constants(x, x) for is_seldom, x in ((True, _SELDOM), (False, OPCODES.keys() - _SELDOM))}


def map_onto(
    plan: Plan,
    kernel: str,
    dtype: DType,
    inputs: Sequence[Operand],
    out: Operand,
    given: Callable[[Shape], int] = lambda starts: 0,
) -> None:
    """Applies `kernel` to the inputs, as values of `dtype`."""
    if not out.size:
        return
    computed_in = compared_in(dtype)
    items = items_for_each_thread(plan, "map", inputs, out)
    operands: list[Operand | None] = [*(x.broadcast_to(out.shape) for x in inputs), None, None, None][:3]
    if kernel == "pow" and computed_in.kind == "i":
        operands[2] = plan.status(out.shape)
    plan.add(
        Task(
            "map",
            computed_in,
            [*operands, out],
            groups=lambda shape: divide_up(math.prod(shape), items * plan.group_size),
            arguments=lambda starts: (len(inputs), *two_words(given(starts))),
            opcode=OPCODES[kernel],
            constants={"ITEMS": items, **_BUILDS[kernel in _SELDOM]},
            leader=3,
        )
    )


def copy(plan: Plan, x: Operand, out: Operand) -> None:
    map_onto(plan, "copy", x.dtype, [x], out)


def computed_bits(value: np.generic) -> int:
    """The bits of a value in the type that kernels compute its dtype in."""
    return bits_of(value.astype(compared_in(value.dtype)))


def fill(plan: Plan, value: np.generic, out: Operand) -> None:
    map_onto(plan, "constant", value.dtype, [], out, lambda starts: computed_bits(value))


def dense_copy(plan: Plan, x: Operand, dtype: DType) -> Operand:
    temporary = plan.temporary(dtype, x.shape)
    copy(plan, x, temporary)
    return temporary


def reshape_or_copy(plan: Plan, x: Operand, shape: Shape) -> Operand:
    return x.reshaped(shape) or dense_copy(plan, x, x.dtype).densely(shape)


def plan_elementwise(plan: Plan, call: ElementwiseCall) -> None:
    *inputs, out = plan.operands
    loop = call.loop
    if set(loop) == {INT64, UINT64}:  # no one type holds both
        map_chain(plan, Chain(tuple(x.broadcast_to(out.shape) for x in inputs), call.instructions), out)
        return
    # A condition is tested in its own dtype, or 0.5 would be lost on the way to an integer.
    inputs = [dense_copy(plan, x, BOOL) if to == BOOL != x.dtype else x for x, to in zip(inputs, loop, strict=True)]
    map_onto(plan, call.kernel or "copy", loop[-1], inputs, out)


def plan_concat(plan: Plan, call: ConcatCall) -> None:
    for x, part in concat_parts(plan.operands, call.axis):
        copy(plan, x, part)


def plan_full(plan: Plan, call: FullCall) -> None:
    fill(plan, call.value, plan.operands[0])


def plan_arange(plan: Plan, call: Call) -> None:
    map_onto(plan, "count", INT64, [], plan.operands[0], lambda starts: starts[-1])
