"""Plans for reductions, scans and softmax."""

import math
from collections.abc import Iterator

import numpy as np

from shunter._backends.gpu.chain import Chain, fitted, stored
from shunter._backends.gpu.device import BUFFERS
from shunter._backends.gpu.elementwise import computed_bits, copy, dense_copy, fill, map_onto
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import Operand, divide_up, kept_axes_first, may_leave_range
from shunter._codegen import FOLDS, Rescaled
from shunter._dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from shunter._ops.along_axis import FoldCall, SoftmaxCall
from shunter._ops.folds import Fold
from shunter._ops.fused import GroupCall

# Of one thread's running sum. Short, since log_softmax needs its sum to within 1e-6.
_LONGEST_CHAIN = 12
_LANES_OF_A_STRIDED_LINE = 8
_LONGEST_SOFTMAX_CHAIN = 64


def power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


def in_chunks(x: Operand, chunk: int) -> Iterator[tuple[int, Operand]]:
    """x's last axis as chunks by places: the whole chunks and then the rest, each with its first chunk's number."""
    whole, rest = divmod(x.shape[-1], chunk)
    for first, count, length in ((0, whole, chunk), (whole, 1, rest)):
        if count and length:
            part = x.part(-1, first * chunk, count * length)
            yield (
                first,
                part.seen_as((*x.shape[:-1], count, length), (*x.strides[:-1], chunk * x.strides[-1], x.strides[-1])),
            )


def _has_bindable_lines(plan: Plan, x: Operand, length: int) -> bool:
    return plan.can_bind(x.part(-1, 0, min(length, x.shape[-1])), 1)


def with_bindable_lines(plan: Plan, x: Operand, length: int) -> Operand:
    """x, or a dense copy if `length` places of its last axis lie too far apart for one window."""
    return x if _has_bindable_lines(plan, x, length) else dense_copy(plan, x, x.dtype)


def _lanes(plan: Plan, x: Operand) -> tuple[int, bool]:
    """How many threads share a line, and whether they are neighbours."""
    *outer, length = x.shape
    beside = sum(size for size, stride in zip(outer, x.strides, strict=False) if abs(stride) < abs(x.strides[-1]))
    neighbours = beside < 16
    most = plan.group_size if neighbours else min(plan.group_size, _LANES_OF_A_STRIDED_LINE)
    return min(most, power_of_two_from(divide_up(length, 4))), neighbours


def _add_lines(
    plan: Plan,
    kernel: str,
    opcode: int,
    dtype: DType,
    x: Operand | Chain,
    out: Operand,
    lanes: tuple[int, bool],
    divisor: float = 1,
    is_last: bool = False,
    *,
    carries: Operand | None = None,
    call: SoftmaxCall | None = None,
) -> None:
    if isinstance(x, Chain):
        dtype = x.computed_in(INT64 if dtype == INT32 else dtype)
        # b0 is not read, but gives the shape.
        inputs = [out.seen_as(x.shape, (0,) * len(x.shape)), None, x.status(plan, x.shape)]
        fusion, leader = x.fusion(dtype), BUFFERS + x.leader
    else:
        inputs, fusion, leader = [x, carries, None], None, 0
    arguments = (lanes[0], int(lanes[1]), *two_words(computed_bits(dtype.type(divisor))), int(is_last))
    plan.add(
        Task(
            kernel,
            dtype,
            [*inputs, out],
            groups=lambda shape: divide_up(math.prod(shape[:3]) * lanes[0], plan.group_size),
            arguments=lambda starts: arguments,
            opcode=opcode,
            own_axes=1,
            uncut_axes=1,
            leader=leader,
            fusion=fusion,
            call=call,
        )
    )


def fold_last_axis(
    plan: Plan, fold: Fold | Rescaled, x: Operand | Chain, dtype: DType, out: Operand | None = None, divisor: float = 1
) -> Operand:
    """The result keeps the axis, with size 1. A chain runs in the first pass. `divisor` is QUOTIENT's."""
    while True:
        longest = plan.group_size * _LONGEST_CHAIN
        if isinstance(x, Chain) and not all(_has_bindable_lines(plan, each, longest) for each in x.operands):
            x = stored(plan, x)
        if isinstance(x, Operand):
            x = with_bindable_lines(plan, x, longest)
        lanes = _lanes(plan, x.operands[x.leader] if isinstance(x, Chain) else x)
        chunk = lanes[0] * _LONGEST_CHAIN
        *outer, length = x.shape
        count = divide_up(length, chunk)
        if out and count == 1:
            folded = out
        elif lanes[1]:
            folded = plan.temporary(dtype, (*outer, count))
        else:  # laid out as x is, so that the next level also reads along memory
            folded = plan.temporary(dtype, (count, *outer)).with_axis_last(0)
        # Only the last level's divisor may round; the others are powers of two.
        level_divisor = power_of_two_from(chunk) if fold is Rescaled.QUOTIENT and count > 1 else divisor
        divisor /= level_divisor
        for first, chunks in _chain_in_chunks(x, chunk) if isinstance(x, Chain) else in_chunks(x, chunk):
            part = folded.part(-1, first, chunks.shape[-2])
            results = part.seen_as((*part.shape, 1), (*part.strides, 0))
            _add_lines(
                plan, "fold", FOLDS.index(fold), dtype, chunks, results, lanes, level_divisor, is_last=folded is out
            )
        if count == 1:
            return folded
        x, fold = folded, fold.next_level


def _chain_in_chunks(chain: Chain, chunk: int) -> Iterator[tuple[int, Chain]]:
    for parts in zip(*(in_chunks(x, chunk) for x in chain.operands), strict=True):
        yield parts[0][0], Chain(tuple(x for _, x in parts), chain.program)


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
    # A kernel for floats sums a chunk of bytes exactly, but not wider integers, and no product.
    stays_small = chain.dtype.itemsize == 1 and call.core.fold is not Fold.PRODUCT
    exact = call.computed_in.kind == "f" or stays_small or chain.computed_in(INT64) == INT64
    _reduce(plan, call.core, chain if exact else stored(plan, chain), out)


def _reduce(plan: Plan, call: FoldCall, x: Operand | Chain, out: Operand) -> None:
    dtype = call.computed_in
    if dtype == FLOAT64 and "fp64" not in plan.info.features:
        dtype = FLOAT32  # for the norm of float16 or float32
    fold: Fold | Rescaled = call.fold
    if may_leave_range(call, dtype):
        fold = Rescaled.QUOTIENT if call.averages else Rescaled.NORM_OF_VALUES
    gives_totals = isinstance(fold, Fold) and (call.averages or fold.squares)
    count = math.prod(x.shape) // out.size
    operands = [x.operands[x.leader], *x.operands] if isinstance(x, Chain) else [x]
    (first, *others), out, kept = kept_axes_first(operands, out, call.axes)
    x = Chain(tuple(others), x.program) if isinstance(x, Chain) else first
    undivided = float(count)
    for rank in range(len(x.shape), kept, -1):
        is_final = rank == kept + 1 and not gives_totals
        divisor = 1.0
        if fold is Rescaled.QUOTIENT:
            divisor = undivided if is_final else power_of_two_from(x.shape[-1])
            undivided /= divisor
        folded = fold_last_axis(plan, fold, x, dtype, out.densely(out.shape[:rank]) if is_final else None, divisor)
        x, fold = folded.permuted(range(rank - 1)), fold.next_level
    assert isinstance(x, Operand)
    if gives_totals and call.averages:
        counts = plan.temporary(dtype, ())
        fill(plan, dtype.type(count), counts)
        map_onto(plan, "divide", dtype, [x, counts], out.densely(x.shape))
    elif gives_totals:
        map_onto(plan, "sqrt", dtype, [x], out.densely(x.shape))


def plan_scan(plan: Plan, call: FoldCall) -> None:
    x, out = (operand.with_axis_last(call.axes[0]) for operand in plan.operands)
    if x.size:
        _scan_last_axis(plan, call.fold, x, call.computed_in, out)


def _scan_last_axis(plan: Plan, fold: Fold, x: Operand, dtype: DType, out: Operand) -> None:
    """A long line is scanned in chunks, each of which starts from the scan of the earlier chunks' totals."""
    longest = plan.group_size * _LONGEST_CHAIN
    x = with_bindable_lines(plan, x, longest)
    target = out if _has_bindable_lines(plan, out, longest) else plan.temporary(out.dtype, out.shape)
    lanes, (*outer, length) = _lanes(plan, x), x.shape
    chunk = lanes[0] * _LONGEST_CHAIN
    carries = None
    if earlier := (length - 1) // chunk:
        ((_, whole),) = in_chunks(x.part(-1, 0, earlier * chunk), chunk)
        totals = fold_last_axis(plan, fold, whole, dtype).permuted(range(len(x.shape)))
        carries = plan.temporary(dtype, (*outer, earlier + 1))
        fill(plan, fold.neutral(dtype), carries.part(-1, 0, 1))
        _scan_last_axis(plan, fold, totals, dtype, carries.part(-1, 1, earlier))
    for (first, chunks), (_, results) in zip(in_chunks(x, chunk), in_chunks(target, chunk), strict=True):
        before = carries and carries.part(-1, first, chunks.shape[-2]).seen_as(chunks.shape, (*carries.strides, 0))
        scan_lines(plan, fold, chunks, before, dtype, results, lanes)
    if target is not out:
        copy(plan, target, out)


def scan_lines(
    plan: Plan, fold: Fold, x: Operand, carries: Operand | None, dtype: DType, out: Operand, lanes: tuple[int, bool]
) -> None:
    _add_lines(plan, "scan", 2 * FOLDS.index(fold) + bool(carries), dtype, x, out, lanes, carries=carries)


def has_short_lines(plan: Plan, call: SoftmaxCall) -> bool:
    """Whether one group can take a whole line, as the softmax kernel needs."""
    x, out = (operand.with_axis_last(call.axes[0]) for operand in plan.operands)
    return not x.size or (
        x.shape[-1] <= _lanes(plan, x)[0] * _LONGEST_SOFTMAX_CHAIN and plan.can_bind(x, 1) and plan.can_bind(out, 1)
    )


def plan_softmax(plan: Plan, call: SoftmaxCall) -> None:
    x, out = (operand.with_axis_last(call.axes[0]) for operand in plan.operands)
    if x.size:
        _add_lines(plan, "softmax", call.logarithm, call.computed_in, x, out, _lanes(plan, x), call=call)
