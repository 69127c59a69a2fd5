"""The plan for a call that has no kernel: the steps of its definition, with temporaries between them."""

from collections.abc import Callable

from shunter._backends.gpu.elementwise import copy
from shunter._backends.gpu.plan import Plan
from shunter._backends.planning import Operand
from shunter._ops.base import Call
from shunter._scheduling import Schedule, Value


def plan_steps(plan: Plan, steps: Schedule, plan_of: Callable[[Call], Plan]) -> None:
    *inputs, out = plan.operands
    if not out.size:
        return
    buffers, (result,) = dict(enumerate(inputs)), steps.outputs

    def operand_of(x: Value) -> Operand:
        buffer = buffers[x.buffer]
        return Operand(buffer.slot, buffer.offset + x.offset, x.layout.dtype, x.layout.shape, x.layout.strides)

    for node in steps.nodes:
        for x in node.results:
            buffers[x.buffer] = out if x == result else plan.temporary(x.layout.dtype, x.layout.shape)
        plan.include(plan_of(node.call), [operand_of(x) for x in node.places])
    if buffers[result.buffer] is not out:
        copy(plan, operand_of(result), out)
