"""The plan for topk: the best entries of each line are selected or sorted, and then picked."""

import math

from shunter._backends.gpu.elementwise import computed_bits, fill
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.gpu.ranks import order_of
from shunter._backends.gpu.sorting import sorted_entries
from shunter._backends.gpu.threshold import Selection, selected_entries
from shunter._backends.planning import Operand, divide_up
from shunter._dtypes import INT64
from shunter._ops.along_axis import TopKCall
from shunter._ops.folds import worst_value
from shunter._ops.gathering import NO_INDEX


def plan_topk(plan: Plan, call: TopKCall) -> None:
    x, *masks, values, indices = plan.operands
    (axis,) = call.axes
    mask = masks[0].broadcast_to(x.shape).with_axis_last(axis) if masks else None
    x, values, indices = (operand.with_axis_last(axis) for operand in (x, values, indices))
    write_best(plan, call, best_entries(plan, call, x, mask) if x.size and values.size else None, values, indices)


def best_entries(
    plan: Plan, topk: TopKCall, x: Operand, mask: Operand | None, first_index: int = 0, out: Operand | None = None
) -> Operand:
    """The k best of each line, or all of a shorter one."""
    *outer, length = x.shape
    k = min(topk.k, length)
    selection = Selection.of(plan, topk.computed_in, math.prod(outer), length, k)
    if selection and plan.can_bind(x, 1) and plan.can_bind(mask or x, 1):
        return selected_entries(plan, topk, selection, x, mask, k, first_index, out)
    return sorted_entries(plan, topk, x, mask, k, first_index, out)


def write_best(plan: Plan, topk: TopKCall, entries: Operand | None, values: Operand, indices: Operand) -> None:
    k, found = topk.k, entries.shape[-1] // 2 if entries else 0
    worst = worst_value(values.dtype, topk.largest)
    fill(plan, worst, values.part(-1, found, k - found))
    fill(plan, INT64.type(NO_INDEX), indices.part(-1, found, k - found))
    if entries:
        _pick(plan, topk, entries, values.part(-1, 0, found), indices.part(-1, 0, found), computed_bits(worst))


def _pick(plan: Plan, topk: TopKCall, entries: Operand, values: Operand, indices: Operand, filler: int) -> None:
    """`filler` is the value of an entry that is hidden."""
    strides = (*entries.strides[:-1], 2 * INT64.itemsize)
    ranks, tags = (entries.part(-1, half, 1).seen_as(values.shape, strides) for half in (0, 1))
    plan.add(
        Task(
            "pick",
            topk.computed_in,
            [ranks, tags, indices, values],
            groups=lambda shape: divide_up(math.prod(shape), plan.group_size),
            arguments=lambda starts: two_words(filler),
            opcode=order_of(topk),
            call=topk,
        )
    )
