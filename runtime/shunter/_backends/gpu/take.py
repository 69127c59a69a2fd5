"""The plan for the take kernel."""

import math

from shunter._backends.gpu.elementwise import computed_bits, dense_copy, reshape_or_copy
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import divide_up
from shunter._dtypes import INT64
from shunter._ops.along_axis import compared_in
from shunter._ops.gathering import TakeCall


def plan_take(plan: Plan, call: TakeCall) -> None:
    x, indices, out = plan.operands
    if not indices.size:
        return
    axis, fill = call.axis, call.fill
    length, count = x.shape[axis], indices.size
    indices = reshape_or_copy(plan, indices if indices.dtype == INT64 else dense_copy(plan, indices, INT64), (count,))
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    # With nothing to copy, the indices are still checked.
    shape = (outer, count, inner, length) if out.size else (1, count, 1, 0)
    if x.size:
        x = reshape_or_copy(plan, x, (outer, length, inner))
        x = x.seen_as(shape, (x.strides[0], 0, x.strides[2], x.strides[1]))
    else:
        x = plan.temporary(x.dtype, (1,)).seen_as(shape, (0, 0, 0, 0))
    out = out.seen_as(shape, (*out.densely(shape[:3]).strides, 0)) if out.size else x
    fill_words = (0, 0) if fill is None else two_words(computed_bits(fill))
    plan.add(
        Task(
            "take",
            compared_in(x.dtype),
            [x, indices.seen_as(shape, (0, indices.strides[0], 0, 0)), plan.status(shape), out],
            groups=lambda shape: divide_up(math.prod(shape[:3]), plan.group_size),
            arguments=lambda starts: (*two_words(length), *two_words(starts[3]), *fill_words),
            opcode=int(fill is not None),
            own_axes=4,
        )
    )
