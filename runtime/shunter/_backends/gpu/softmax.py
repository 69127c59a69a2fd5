"""The plan for softmax and log_softmax: one launch, or two for lines of several parts."""

from shunter._backends.gpu.lines import Split, longest_chain, room_for_parts
from shunter._backends.gpu.plan import Plan, Task
from shunter._backends.planning import Operand
from shunter._ops.along_axis import SoftmaxCall

WRITES_PAIRS, READS_PAIRS = 2, 4
_CACHED_CHAIN = 64  # the parts that are being worked on stay in the cache between their readings
_MOST_PAIRS_FOR_A_LANE = 16  # each part reads those of all parts


def _lines(plan: Plan, call: SoftmaxCall) -> list[Operand]:
    return [operand.with_axis_last(call.axes[0]) for operand in plan.operands]


def _split(plan: Plan, x: Operand, out: Operand) -> Split:
    split = Split.of(plan, [x, out], _CACHED_CHAIN)
    most = split.lanes.count * _MOST_PAIRS_FOR_A_LANE
    return split if split.parts <= most else Split.into(most, split.lanes, split.length, split.segment)


def fits_the_kernel(plan: Plan, call: SoftmaxCall) -> bool:
    """Whether one launch can take a whole line."""
    x, out = _lines(plan, call)
    if not x.size:
        return True
    split = _split(plan, x, out)
    return split.segment == split.length and split.chunk <= split.lanes.count * longest_chain(plan)


def plan_softmax(plan: Plan, call: SoftmaxCall) -> None:
    x, out = _lines(plan, call)
    if x.size:
        softmax_in_parts(plan, call, x, _split(plan, x, out), out)


def softmax_in_parts(plan: Plan, call: SoftmaxCall, x: Operand, split: Split, out: Operand) -> None:
    def launch(opcode: int, pairs: Operand | None, target: Operand) -> None:
        plan.add(
            Task(
                "softmax",
                call.computed_in,
                [x, pairs, None, target],
                groups=split.lanes.groups(plan, split.parts),
                arguments=lambda starts: split.arguments,
                opcode=opcode,
                own_axes=1,
                uncut_axes=1,
                call=call,
            )
        )

    if split.parts == 1:
        launch(call.logarithm, None, out)
        return
    pairs = room_for_parts(plan, split.lanes, call.computed_in, (*x.shape[:-1], 2 * split.parts))
    launch(WRITES_PAIRS, None, pairs)
    launch(READS_PAIRS | call.logarithm, pairs, out)
