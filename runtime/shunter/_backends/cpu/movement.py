"""Plans for take, concat, full and arange."""

import math

from shunter._backends.cpu.elementwise import copy, counter, dense_copy, reshape_or_copy
from shunter._backends.cpu.steps import PlanWriter, StepKind
from shunter._backends.planning import concat_parts
from shunter._dtypes import INT64, bits_of
from shunter._ops.base import Call


def plan_take(plan: PlanWriter, call: Call) -> None:
    x, indices, out = plan.operands
    if not indices.size:
        return
    axis = call.details["axis"]
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if not out.size:
        shape = 1, shape[1], 0  # with nothing to copy, the indices are still checked
    x = reshape_or_copy(plan, x, shape) if x.size else x.seen_as(shape, (0, 0, 0))
    if indices.dtype != INT64 or not call.inputs[1].is_dense:
        indices = dense_copy(plan, indices, INT64)
    fill = [] if call.details["fill"] is None else [bits_of(call.details["fill"])]
    plan.add(StepKind.TAKE, plan.threads, x.shape, indices.size, x, indices, out, fill)


def plan_concat(plan: PlanWriter, call: Call) -> None:
    for x, part in concat_parts(plan.operands, call.details["axis"]):
        copy(plan, x, part)


def plan_full(plan: PlanWriter, call: Call) -> None:
    copy(plan, call.details["value"], plan.operands[0])


def plan_arange(plan: PlanWriter, call: Call) -> None:
    (out,) = plan.operands
    copy(plan, counter(out.shape, 0, (1,)), out)
