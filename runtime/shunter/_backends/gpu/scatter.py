"""The plan for scatter. Indices are sorted, so that each place of the output has one writer and needs no atomics."""

from shunter._backends.gpu.elementwise import copy, dense_copy
from shunter._backends.gpu.lines import with_bindable_lines
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.gpu.selection import best_entries, write_best
from shunter._backends.gpu.take import resolve
from shunter._backends.planning import Operand, divide_up
from shunter._codegen import FOLDS
from shunter._dtypes import INT64
from shunter._layout import dense
from shunter._ops.along_axis import TOPK, TopKCall, compared_in
from shunter._ops.folds import Fold
from shunter._ops.gathering import ScatterCall

_LONGEST_PIECE = 2**20  # so that a launch is short even if one thread has to combine all of it
_BOUND_BYTES_FOR_EACH_INDEX = 64  # while they are sorted, with padding


def plan_scatter(plan: Plan, call: ScatterCall) -> None:
    *source, indices, values, out = plan.operands
    if source:
        copy(plan, source[0], out)
    if not all(call.shape):
        return
    indices, out = indices.with_axis_last(call.axis), out.with_axis_last(call.axis)
    # All indices are checked before the first value is written.
    resolved = plan.temporary(INT64, indices.shape)
    resolve(plan, indices, out.shape[-1], resolved)
    if not out.size:
        return
    count, piece = indices.shape[-1], _piece_length(plan, call.fold)
    values = values if values.dtype == out.dtype else dense_copy(plan, values, out.dtype)
    values = with_bindable_lines(plan, values.broadcast_to(call.shape).with_axis_last(call.axis), piece)
    for start in range(0, count, piece):
        length = min(piece, count - start)
        with plan.passing_temporaries():
            pairs = _sorted_pairs(plan, resolved.part(-1, start, length))
            scatter_sorted(plan, call.fold, values.part(-1, start, length), pairs, out)


def _piece_length(plan: Plan, fold: Fold | None) -> int:
    """How many of a line's indices are sorted and applied at a time: a power of two."""
    info = plan.info
    most = min(
        _LONGEST_PIECE,
        info.max_binding_bytes // _BOUND_BYTES_FOR_EACH_INDEX,
        info.max_workgroup_count * plan.group_size,
        info.longest_loop if fold else _LONGEST_PIECE,
    )
    return 1 << most.bit_length() - 1


def _sorted_pairs(plan: Plan, indices: Operand) -> Operand:
    """Each index with its place in its line, along one more axis. Equal indices stay in order."""
    topk = TOPK.describe((dense(INT64, indices.shape),), (indices.shape[-1], -1, False))
    assert isinstance(topk, TopKCall)
    pairs = plan.temporary(INT64, (*indices.shape, 2))
    in_order, places = (pairs.part(-1, half, 1).permuted(range(len(indices.shape))) for half in (0, 1))
    write_best(plan, topk, best_entries(plan, topk, indices, None), in_order, places)
    return pairs


def scatter_sorted(plan: Plan, fold: Fold | None, values: Operand, pairs: Operand, out: Operand) -> None:
    """Along the last axis of the values and of the output, which have one dtype. The pairs broadcast."""
    shape = (*out.shape, values.shape[-1])
    firsts = pairs.permuted(range(len(values.shape))).broadcast_to(values.shape)
    inputs = [x.seen_as(shape, (*x.strides[:-1], 0, x.strides[-1])) for x in (values, firsts)]
    # So that neighbouring threads write neighbouring memory.
    across_lines = any(
        size > 1 and abs(x) < abs(out.strides[-1]) for size, x in zip(out.shape, out.strides, strict=True)
    )
    plan.add(
        Task(
            "scatter",
            compared_in(out.dtype),
            [*inputs, plan.status(shape), out.seen_as(shape, (*out.strides, 0))],
            groups=lambda shape: divide_up(shape[0] * shape[1] * shape[3], plan.group_size),
            arguments=lambda starts: (*two_words(starts[2]), int(across_lines)),
            opcode=2 * FOLDS.index(fold) + 1 if fold else 0,
            own_axes=2,
            uncut_axes=1,
            leader=3,
            row_lengths=(1, 2, 1, 1),
        )
    )
