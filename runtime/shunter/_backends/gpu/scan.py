"""The plan for scans."""

from shunter._backends.gpu.elementwise import copy, fill
from shunter._backends.gpu.folds import fold_last_axis
from shunter._backends.gpu.lines import QUAD, Lanes, has_bindable_lines, in_chunks, room_for_parts, with_bindable_lines
from shunter._backends.gpu.plan import Plan, Task
from shunter._backends.planning import Operand
from shunter._codegen import FOLDS
from shunter._dtypes import DType
from shunter._ops.along_axis import FoldCall
from shunter._ops.folds import Fold

_LONGEST_CHAIN = 12  # of one thread's running sum


def plan_scan(plan: Plan, call: FoldCall) -> None:
    x, out = (operand.with_axis_last(call.axes[0]) for operand in plan.operands)
    if x.size:
        _scan_last_axis(plan, call.fold, x, call.computed_in, out)


def _scan_last_axis(plan: Plan, fold: Fold, x: Operand, dtype: DType, out: Operand) -> None:
    """A long line is scanned in chunks, each of which starts from the scan of the earlier chunks' totals."""
    longest = plan.group_size * _LONGEST_CHAIN
    x = with_bindable_lines(plan, x, longest)
    target = out if has_bindable_lines(plan, out, longest) else plan.temporary(out.dtype, out.shape)
    lanes, (*outer, length) = Lanes.of(plan, x, QUAD), x.shape
    chunk = lanes.count * _LONGEST_CHAIN
    carries = None
    if earlier := (length - 1) // chunk:
        ((_, whole),) = in_chunks(x.part(-1, 0, earlier * chunk), chunk)
        totals = room_for_parts(plan, lanes, dtype, (*outer, earlier))
        fold_last_axis(plan, fold, whole, dtype, totals.seen_as((*totals.shape, 1), (*totals.strides, 0)))
        carries = plan.temporary(dtype, (*outer, earlier + 1))
        fill(plan, fold.neutral(dtype), carries.part(-1, 0, 1))
        _scan_last_axis(plan, fold, totals, dtype, carries.part(-1, 1, earlier))
    for (first, chunks), (_, results) in zip(in_chunks(x, chunk), in_chunks(target, chunk), strict=True):
        before = carries and carries.part(-1, first, chunks.shape[-2]).seen_as(chunks.shape, (*carries.strides, 0))
        scan_lines(plan, fold, chunks, before, dtype, results, lanes)
    if target is not out:
        copy(plan, target, out)


def scan_lines(
    plan: Plan, fold: Fold, x: Operand, carries: Operand | None, dtype: DType, out: Operand, lanes: Lanes
) -> None:
    plan.add(
        Task(
            "scan",
            dtype,
            [x, carries, None, out],
            groups=lanes.groups(plan),
            arguments=lambda starts: lanes.arguments,
            opcode=2 * FOLDS.index(fold) + bool(carries),
            own_axes=1,
            uncut_axes=1,
        )
    )
