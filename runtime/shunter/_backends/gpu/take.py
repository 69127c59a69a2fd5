"""Plans for the take kernel: take, take_along_axis, and the checking of a scatter's indices."""

import math

import numpy as np

from shunter._backends.gpu.elementwise import computed_bits, dense_copy, reshape_or_copy
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import Operand, divide_up
from shunter._dtypes import INT64
from shunter._ops.along_axis import compared_in
from shunter._ops.gathering import GatherCall, TakeCall

FILLS, GIVES_INDICES = 1, 2  # the kernel's opcodes


def plan_take(plan: Plan, call: TakeCall) -> None:
    x, indices, out = plan.operands
    if not indices.size:
        return
    axis, count = call.axis, indices.size
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    indices = reshape_or_copy(plan, indices, (1, count, 1))
    if not out.size:  # With nothing to copy, the indices are still checked.
        resolve(plan, indices, length, plan.temporary(INT64, indices.shape), call.fill is not None)
        return
    x = reshape_or_copy(plan, x, (outer, length, inner)) if x.size else x.densely((outer, length, inner))
    _gather(plan, x, indices, 1, out.densely((outer, count, inner)), call.fill)


def plan_gather(plan: Plan, call: GatherCall) -> None:
    x, indices, out = plan.operands
    if out.size:
        _gather(plan, x, indices, call.axis, out, None)


def resolve(plan: Plan, indices: Operand, length: int, out: Operand, allows_no_index: bool = False) -> None:
    """Writes the indices as int64s that count from a line's start, and reports any that is out of range."""
    _add(plan, None, indices, length, out, GIVES_INDICES | FILLS * allows_no_index, 0)


def _gather(plan: Plan, x: Operand, indices: Operand, axis: int, out: Operand, fill: np.generic | None) -> None:
    """But for that axis of x, the inputs broadcast to the output."""
    length, lines = x.shape[axis], None
    if length:
        starts = x.part(axis, 0, 1).broadcast_to(out.shape)
        lines = x.seen_as((*out.shape, length), (*starts.strides, x.strides[axis]))
    opcode, fill_bits = (0, 0) if fill is None else (FILLS, computed_bits(fill))
    _add(plan, lines, indices, length, out, opcode, fill_bits)


def _add(
    plan: Plan, lines: Operand | None, indices: Operand, length: int, out: Operand, opcode: int, fill_bits: int
) -> None:
    shape = lines.shape if lines else (*out.shape, 1)
    indices = (indices if indices.dtype.itemsize == 8 else dense_copy(plan, indices, INT64)).broadcast_to(out.shape)
    indices, out = (x.seen_as(shape, (*x.strides, 0)) for x in (indices, out))
    plan.add(
        Task(
            "take",
            compared_in(out.dtype),
            [lines, indices, plan.status(shape), out],
            groups=lambda shape: divide_up(math.prod(shape[:3]), plan.group_size),
            arguments=lambda starts: (*two_words(length), *two_words(starts[3]), *two_words(fill_bits)),
            opcode=opcode,
            own_axes=1,
            leader=3,
        )
    )
