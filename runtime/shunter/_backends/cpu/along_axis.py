"""Plans for reductions, softmax and topk."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shunter._backends.cpu.elementwise import Expression, copy, dense_copy, reshape_or_copy
from shunter._backends.cpu.steps import PlanWriter, StepKind
from shunter._backends.planning import FOLDS, Fold, Operand, divide_up, kept_axes_first, may_leave_range, worst_value
from shunter._dtypes import DType, bits_of
from shunter._ops.base import Call

# No running sum has more terms than this, at any level of a reduction's tree.
_LONGEST_CHAIN = 64
_CHAINS_IN_A_ROW = 4
_FOLD_BLOCK_ELEMENTS = 4096
_SOFTMAX_PART_BYTES = 16 << 10


def plan_reduction(plan: PlanWriter, call: Call) -> None:
    x, out = plan.operands
    _reduce(plan, call, [x], out, None)


def plan_map_fold(plan: PlanWriter, call: Call) -> None:
    *inputs, out = plan.operands
    shape = call.details["shape"]
    source = Expression.of(plan, call.details["program"], inputs, shape)
    buffers = [x.broadcast_to(shape) for x in source.buffers]
    # The values are computed in the order of the largest operand's memory.
    largest = max((x for x in inputs if x.size == math.prod(shape)), key=lambda x: x.dtype.itemsize, default=None)
    order = sorted(
        range(len(shape)), key=lambda axis: -abs(largest.broadcast_to(shape).strides[axis]) if largest else 0
    )
    x = Operand(0, 0, call.computed_in, (), ()).densely(tuple(shape[axis] for axis in order))
    _reduce(plan, call.core, [x.permuted([order.index(axis) for axis in range(len(shape))]), *buffers], out, source)


def _reduce(plan: PlanWriter, call: Call, xs: list[Operand], out: Operand, source: Expression | None) -> None:
    """With a source, the first of `xs` only gives an order to its values, and the others are its buffers."""
    x = xs[0]
    name, axes, dtype = call.op.name, call.details["axes"], call.computed_in
    count = math.prod(x.shape[axis] for axis in axes)
    if not x.size:
        copy(plan, out.dtype.type(np.nan if name == "mean" else 0), out)
        return
    xs, out, kept = kept_axes_first(xs, out, axes)
    needs_care = may_leave_range(call, dtype)
    writes_out = needs_care or (dtype == out.dtype and name not in ("mean", "norm"))
    target, fold = out if writes_out else None, FOLDS[name]
    x = _fold_once(plan, fold, xs, source, kept, dtype, target)
    while x.shape != out.shape:
        x = _fold_once(plan, fold.next_level, [x], None, kept, dtype, target)
    if needs_care:
        _finish(plan, name, xs, source, kept, out)
    elif not writes_out:
        expression = Expression(plan, [x, dtype.type(count)] if name == "mean" else [x])
        if name == "mean":
            expression.apply("divide", [0, 1], dtype)
        elif name == "norm":
            expression.apply("sqrt", [0], dtype)
        expression.store(out)


def _finish(plan: PlanWriter, name: str, xs: list[Operand], source: Expression | None, kept: int, out: Operand) -> None:
    """Turns the totals in `out` into means or norms, and reads a line again if its total has left the range."""
    x, *buffers = xs
    *outer, rows, columns = x.shape
    piece = min(columns, _FOLD_BLOCK_ELEMENTS)
    opcode = plan.target.isa.elementwise.index("sqrt" if name == "norm" else "divide")
    geometry = (outer, rows, columns, math.prod(x.shape[kept:-1]), piece)
    program = [source.within_step(buffers, x.shape, out.dtype, piece)] if source else []
    plan.add(StepKind.FINISH, plan.threads_for(out.size), name == "norm", opcode, geometry, x, out, program)


def _fold_once(
    plan: PlanWriter,
    fold: Fold,
    xs: list[Operand],
    source: Expression | None,
    kept: int,
    dtype: DType,
    out: Operand | None,
) -> Operand:
    """Shortens one folded axis. The result is `out` if that is given and nothing is left to fold."""
    x, lanes = xs[0], plan.target.isa.lanes(dtype)
    nearest_first = sorted(range(len(x.shape)), key=lambda axis: (x.shape[axis] == 1, abs(x.strides[axis]), -axis))
    axis = next(axis for axis in nearest_first if axis >= kept)
    other = next(other for other in nearest_first if other != axis)
    down = nearest_first[0] < kept and x.shape[other] >= max(4, lanes)
    last_two = [axis, other] if down else [other, axis]
    order = [*(outer for outer in reversed(nearest_first) if outer not in last_two), *last_two]
    *outer, rows, columns = x.permuted(order).shape
    if down:
        chunk = block_rows = min(rows, _LONGEST_CHAIN)
        in_place = not source and x.dtype == dtype and x.strides[other] == dtype.itemsize
        block_columns = min(columns, _FOLD_BLOCK_ELEMENTS // (4 if in_place else 16))
    else:
        chunk = block_columns = min(columns, _LONGEST_CHAIN * _CHAINS_IN_A_ROW * lanes, _FOLD_BLOCK_ELEMENTS)
        block_rows = min(rows, _FOLD_BLOCK_ELEMENTS // block_columns, 256)

    shape = (*x.shape[:axis], divide_up(x.shape[axis], chunk), *x.shape[axis + 1 :])
    if out is None or shape != out.shape:
        # Laid out as x is, so that the next level also reads along memory.
        out = plan.temporary(dtype, tuple(shape[axis] for axis in order))
        out = out.permuted([order.index(axis) for axis in range(len(order))])
    geometry = (outer, rows, columns, block_rows, block_columns)
    x, *buffers = (operand.permuted(order) for operand in xs)
    program = [source.within_step(buffers, x.shape, dtype, block_columns)] if source else []
    plan.add(StepKind.FOLD, plan.threads_for(x.size), fold, down, geometry, x, out.permuted(order), program)
    return out


def plan_softmax(plan: PlanWriter, call: Call) -> None:
    x, out = (operand.with_axis_last(call.details["axes"][0]) for operand in plan.operands)
    if not x.size:
        return
    dtype, length = call.computed_in, x.shape[-1]
    rows = x.size // length

    def as_rows(operand: Operand) -> Operand | None:
        matrix = operand.reshaped((rows, length))
        return matrix if matrix and matrix.dtype == dtype and matrix.strides[1] == dtype.itemsize else None

    source, target = as_rows(x), as_rows(out)
    if not source or not target:
        staged = (target or plan.temporary(dtype, x.shape)).densely(x.shape)
        if not source:
            copy(plan, x, staged)
        source = source or staged.densely((rows, length))
    row_bytes = length * dtype.itemsize
    in_parts = 2 * row_bytes > plan.target.l2_bytes or rows < 4 * (plan.threads - 1)
    part_length = _SOFTMAX_PART_BYTES // dtype.itemsize if in_parts else length
    logarithm = call.op.name == "log_softmax"
    plan.add(StepKind.SOFTMAX, plan.threads, logarithm, rows, length, part_length, source, target or staged)
    if not target:
        copy(plan, staged, out)


def plan_arg_reduction(plan: PlanWriter, call: Call) -> None:
    x, out = plan.operands
    axes = call.details["axes"]
    x = x.with_axis_last(axes[0]) if len(axes) == 1 else reshape_or_copy(plan, x, (x.size,))
    order = (call.op.name == "argmax", True)
    _select(plan, call, order, x, out.densely((*x.shape[:-1], 1)), values=[], masks=[])


def plan_topk(plan: PlanWriter, call: Call) -> None:
    x, *masks, values, indices = plan.operands
    (axis,), largest = call.details["axes"], call.details["largest"]
    masks = [mask.broadcast_to(x.shape).with_axis_last(axis) for mask in masks]
    x, values, indices = (operand.with_axis_last(axis) for operand in (x, values, indices))
    # As in a sort, NaN comes after every number.
    _select(plan, call, (largest, largest), x, indices, [values], masks)


def _select(
    plan: PlanWriter,
    call: Call,
    order: tuple[bool, bool],
    x: Operand,
    indices: Operand,
    values: list[Operand],
    masks: list[Operand],
) -> None:
    """`order` is whether the largest come first, and whether NaN does."""
    if not indices.size:
        return
    *outer, length = x.shape
    item = x.dtype.itemsize
    if abs(x.strides[-1]) >= 64 and item in x.strides:
        x = dense_copy(plan, x, x.dtype)  # a transposition reads whole cache lines, where a gather would not
    fields = ranking(call, order, length, indices.shape[-1])
    plan.add(StepKind.SELECT, plan.threads, fields, outer, x, indices, values, masks)


def ranking(call: Call, order: Sequence[bool], length: int, k: int) -> tuple[Any, ...]:
    return *order, call.computed_in, length, k, bits_of(worst_value(call.inputs[0].dtype, largest=order[0]))
