"""Plans for reductions: one launch folds the parts of each line, and another their results."""

import math

import numpy as np

from shunter._backends.gpu.chain import Chain, fitted, stored
from shunter._backends.gpu.device import BUFFERS
from shunter._backends.gpu.elementwise import fill
from shunter._backends.gpu.lines import Split, has_bindable_lines, longest_chain, room_for_parts, with_bindable_lines
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import Operand, kept_axes_first
from shunter._codegen import FOLDS, Rescaled
from shunter._dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from shunter._layout import dense_strides
from shunter._ops.along_axis import FoldCall
from shunter._ops.folds import Fold
from shunter._ops.fused import GroupCall
from shunter._sizes.recording import least

_LOOP_ITERATIONS_OF_A_PROGRAM = 4096  # its powers and remainders have loops of their own
_MOST_BYTES_IN_AN_EXACT_SUM = 2**16  # in float32


def plan_reduction(plan: Plan, call: FoldCall) -> None:
    x, out = plan.operands
    if x.size:
        _reduce(plan, call, x, out)
    else:
        fill(plan, out.dtype.type(np.nan) if call.averages else call.fold.neutral(out.dtype), out)


def plan_map_fold(plan: Plan, call: GroupCall) -> None:
    *inputs, out = plan.operands
    chain = fitted(plan, Chain.of(call, inputs))
    assert isinstance(call.core, FoldCall)
    # A kernel for floats sums a part's bytes exactly, but not wider integers, and no product.
    stays_small = chain.dtype.itemsize == 1 and call.core.fold is not Fold.PRODUCT
    exact = call.computed_in.kind == "f" or stays_small or chain.computed_in(INT64) == INT64
    _reduce(plan, call.core, chain if exact else stored(plan, chain), out)


def _reduce(plan: Plan, call: FoldCall, x: Operand | Chain, out: Operand) -> None:
    dtype = call.computed_in
    if dtype == FLOAT64 and "fp64" not in plan.info.features:
        dtype = FLOAT32  # for the norm of float16 or float32
    fold = Rescaled.QUOTIENT if call.averages else Rescaled.NORM_OF_VALUES if call.fold.squares else call.fold
    (first, *others), out, kept = kept_axes_first(_leader_first(x), out, call.axes)
    _fold_axes(plan, fold, Chain(tuple(others), x.program) if isinstance(x, Chain) else first, kept, dtype, out)


def fold_last_axis(plan: Plan, fold: Fold | Rescaled, x: Operand | Chain, dtype: DType, out: Operand) -> None:
    """`out` keeps the axis, with size 1."""
    _fold_axes(plan, fold, x, len(x.shape) - 1, dtype, out)


def _fold_axes(plan: Plan, fold: Fold | Rescaled, x: Operand | Chain, kept: int, dtype: DType, out: Operand) -> None:
    """All axes after the first `kept`. A chain runs in the first launch, which leaves just one axis to fold."""
    outer, count, exponent = x.shape[:kept], math.prod(x.shape[kept:]), 0
    while True:
        x = _bindable(plan, x)
        split = Split.of(plan, _leader_first(x), _longest_chain(plan, x, dtype))
        shape = (*x.shape[:-1], split.parts)
        if (left := math.prod(shape[kept:])) == 1:
            fold_parts(plan, fold, x, dtype, split, out.permuted(range(len(shape))), count, -exponent)
            return
        results = room_for_parts(plan, split.lanes, dtype, (*outer, left))
        by_part = results.seen_as(shape, (*results.strides[:-1], *dense_strides(shape[kept:], results.strides[-1])))
        # A mean's parts are divided by a power of two, so that only the last division rounds.
        own_exponent = (least(split.chunk, split.segment) - 1).bit_length()
        fold_parts(plan, fold, x, dtype, split, by_part, 0, own_exponent)
        x, fold, exponent = results, fold.next_level, exponent + own_exponent


def _leader_first(x: Operand | Chain) -> list[Operand]:
    return [x.operands[x.leader], *x.operands] if isinstance(x, Chain) else [x]


def _bindable(plan: Plan, x: Operand | Chain) -> Operand | Chain:
    if isinstance(x, Operand):
        return with_bindable_lines(plan, x)
    return x if all(has_bindable_lines(plan, each) for each in x.operands) else stored(plan, x)


def _longest_chain(plan: Plan, x: Operand | Chain, dtype: DType) -> int:
    if isinstance(x, Operand):
        return longest_chain(plan)
    longest = longest_chain(plan, _LOOP_ITERATIONS_OF_A_PROGRAM)
    return longest if dtype.kind == "f" else min(longest, _MOST_BYTES_IN_AN_EXACT_SUM // plan.group_size)


def fold_parts(
    plan: Plan,
    fold: Fold | Rescaled,
    x: Operand | Chain,
    dtype: DType,
    split: Split,
    out: Operand,
    count: int,
    exponent: int,
) -> None:
    """`out` has a place for each part. `count` and `exponent` are the arguments of fold.kernel."""
    arguments = (*split.arguments, *two_words(count), exponent)
    for places, (first_part, parts) in split.segments():
        results = out.part(-1, first_part, parts)
        if isinstance(x, Chain):
            chain = Chain(tuple(each.part(-1, *places) for each in x.operands), x.program)
            computed_in, shape = x.computed_in(INT64 if dtype == INT32 else dtype), chain.shape
            # b0 is not read, but gives the shape.
            inputs = [results.seen_as(shape, (0,) * len(shape)), None, x.status(plan, shape)]
            fusion, leader = chain.fusion(computed_in), BUFFERS + x.leader
        else:
            computed_in, inputs, fusion, leader = dtype, [x.part(-1, *places), None, None], None, 0
        plan.add(
            Task(
                "fold",
                computed_in,
                [*inputs, results],
                groups=split.lanes.groups(plan, parts),
                arguments=lambda starts: arguments,
                opcode=FOLDS.index(fold),
                own_axes=1,
                uncut_axes=1,
                leader=leader,
                fusion=fusion,
            )
        )
