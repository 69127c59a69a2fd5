"""The plan for argmax and argmin: one launch finds the best of each part of a line, and another the best of those."""

from shunter._backends.gpu.elementwise import reshape_or_copy
from shunter._backends.gpu.lines import Lanes, Split, longest_chain, room_for_parts, with_bindable_lines
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.gpu.ranks import order_of
from shunter._backends.planning import Operand
from shunter._dtypes import INT64
from shunter._ops.along_axis import ArgCall

WRITES_VALUES, READS_INDICES = 4, 8


def plan_arg_reduction(plan: Plan, call: ArgCall) -> None:
    x, out = plan.operands
    x = x.with_axis_last(call.axes[0]) if len(call.axes) == 1 else reshape_or_copy(plan, x, (x.size,))
    if out.size:
        x = with_bindable_lines(plan, x)
        arg_fold_in_parts(plan, call, x, Split.of(plan, [x], longest_chain(plan)), out.densely((*x.shape[:-1], 1)))


def arg_fold_in_parts(plan: Plan, call: ArgCall, x: Operand, split: Split, out: Operand) -> None:
    if split.parts == 1:
        _launch(plan, call, 0, [x, None, None, out], split, 1)
        return
    shape = (*x.shape[:-1], split.parts)
    values, indices = (room_for_parts(plan, split.lanes, dtype, shape) for dtype in (call.computed_in, INT64))
    for places, parts in split.segments():
        operands = [x.part(-1, *places), None, values.part(-1, *parts), indices.part(-1, *parts)]
        _launch(plan, call, WRITES_VALUES, operands, split, parts[1], places[0])
    whole = Split.into(1, Lanes.of(plan, values), split.parts, split.parts)
    _launch(plan, call, READS_INDICES, [values, indices, None, out], whole, 1)


def _launch(
    plan: Plan, call: ArgCall, role: int, operands: list[Operand | None], split: Split, parts: int, first: int = 0
) -> None:
    plan.add(
        Task(
            "arg_fold",
            call.computed_in,
            operands,
            groups=split.lanes.groups(plan, parts),
            arguments=lambda starts: (*split.arguments, *two_words(first)),
            opcode=role | order_of(call),
            own_axes=1,
            uncut_axes=1,
            call=call,
        )
    )
