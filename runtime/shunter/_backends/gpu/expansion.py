"""The plan for a call that has no kernel: the steps of its definition, with temporaries between them."""

from collections.abc import Callable

from shunter._backends.gpu.device import ALIGNMENT
from shunter._backends.gpu.elementwise import copy
from shunter._backends.gpu.plan import Plan
from shunter._backends.planning import Operand, round_up
from shunter._dtypes import UINT8
from shunter._native import Arena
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

    starts, size = _places_in_one_block(steps)
    block = plan.temporary(UINT8, (size,))
    for node in steps.nodes:
        for x in node.results:
            own = Operand(block.slot, block.offset + starts.get(x.buffer, 0), x.layout.dtype, (), ())
            buffers[x.buffer] = out if x == result else own
        plan.include(plan_of(node.call), [operand_of(x) for x in node.places])
    if buffers[result.buffer] is not out:
        copy(plan, operand_of(result), out)


def _places_in_one_block(steps: Schedule) -> tuple[dict[int, int], int]:
    """Where each temporary starts, and the block's size. One's room is used again after its last read."""
    arena, starts, sizes = Arena(), dict[int, int](), dict[int, int]()
    last_uses = {x.buffer: node for node in steps.nodes for x in node.places if x.buffer != steps.outputs[0].buffer}
    for node in steps.nodes:
        for x in node.results:
            if x not in steps.outputs:
                sizes[x.buffer] = round_up(x.layout.nbytes, ALIGNMENT)
                starts[x.buffer] = arena.take(sizes[x.buffer])
        for buffer in {x.buffer for x in node.places if last_uses.get(x.buffer) is node} & sizes.keys():
            arena.give_back(starts[buffer], sizes[buffer])
    return starts, arena.size
