"""Plans for reductions and softmax."""

import math
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from shunter._backends.gpu.chain import Chain, fitted, stored
from shunter._backends.gpu.device import BUFFERS
from shunter._backends.gpu.elementwise import computed_bits, dense_copy, fill, map_onto
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import Operand, divide_up, kept_axes_first, may_leave_range
from shunter._dtypes import FLOAT32, FLOAT64, INT64, DType
from shunter._ops.along_axis import AxesCall
from shunter._ops.folds import Fold
from shunter._ops.fused import GroupCall

# Of one thread's running sum. Short, since log_softmax needs its sum to within 1e-6.
_LONGEST_CHAIN = 12
_LANES_OF_A_STRIDED_LINE = 8
_LONGEST_SOFTMAX_CHAIN = 64


class _Rescaled(IntEnum):
    """The opcodes of fold.kernel for totals that may leave the range. Their last level gives the mean or the norm."""

    QUOTIENT, NORM_OF_VALUES, NORM_OF_PARTS = 4, 5, 6

    @property
    def next_level(self) -> "_Rescaled":
        return _Rescaled.NORM_OF_PARTS if self is _Rescaled.NORM_OF_VALUES else self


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
) -> None:
    if isinstance(x, Chain):
        dtype = x.computed_in(dtype if dtype.kind == "f" else INT64)
        # b0 is not read, but gives the shape.
        inputs = [out.seen_as(x.shape, (0,) * len(x.shape)), None, x.status(plan, x.shape)]
        fusion, leader = x.fusion(dtype), BUFFERS + x.leader
    else:
        inputs, fusion, leader = [x, None, None], None, 0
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
        )
    )


def fold_last_axis(
    plan: Plan, fold: Fold | _Rescaled, x: Operand | Chain, dtype: DType, out: Operand | None = None, divisor: float = 1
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
        level_divisor = power_of_two_from(chunk) if fold is _Rescaled.QUOTIENT and count > 1 else divisor
        divisor /= level_divisor
        for first, chunks in _chain_in_chunks(x, chunk) if isinstance(x, Chain) else in_chunks(x, chunk):
            part = folded.part(-1, first, chunks.shape[-2])
            results = part.seen_as((*part.shape, 1), (*part.strides, 0))
            _add_lines(plan, "fold", fold, dtype, chunks, results, lanes, level_divisor, is_last=folded is out)
        if count == 1:
            return folded
        x, fold = folded, fold.next_level


def _chain_in_chunks(chain: Chain, chunk: int) -> Iterator[tuple[int, Chain]]:
    for parts in zip(*(in_chunks(x, chunk) for x in chain.operands), strict=True):
        yield parts[0][0], Chain(tuple(x for _, x in parts), chain.program)


def plan_reduction(plan: Plan, call: AxesCall) -> None:
    x, out = plan.operands
    if x.size:
        _reduce(plan, call, x, out)
    else:
        fill(plan, out.dtype.type(np.nan if call.op.name == "mean" else 0), out)


def plan_map_fold(plan: Plan, call: GroupCall) -> None:
    *inputs, out = plan.operands
    chain = fitted(plan, Chain.of(call, inputs))
    # A kernel for floats sums a chunk of bytes exactly, but not wider integers.
    exact = call.computed_in.kind == "f" or chain.dtype.itemsize == 1 or chain.computed_in(INT64) == INT64
    assert isinstance(call.core, AxesCall)
    _reduce(plan, call.core, chain if exact else stored(plan, chain), out)


def _reduce(plan: Plan, call: AxesCall, x: Operand | Chain, out: Operand) -> None:
    name, dtype = call.op.name, call.computed_in
    if dtype == FLOAT64 and "fp64" not in plan.info.features:
        dtype = FLOAT32  # for the norm of float16 or float32
    fold: Fold | _Rescaled = call.fold
    if may_leave_range(call, dtype):
        fold = _Rescaled.QUOTIENT if name == "mean" else _Rescaled.NORM_OF_VALUES
    gives_totals = name in ("mean", "norm") and isinstance(fold, Fold)
    count = math.prod(x.shape) // out.size
    operands = [x.operands[x.leader], *x.operands] if isinstance(x, Chain) else [x]
    (first, *others), out, kept = kept_axes_first(operands, out, call.axes)
    x = Chain(tuple(others), x.program) if isinstance(x, Chain) else first
    undivided = float(count)
    for rank in range(len(x.shape), kept, -1):
        is_final = rank == kept + 1 and not gives_totals
        divisor = 1.0
        if fold is _Rescaled.QUOTIENT:
            divisor = undivided if is_final else power_of_two_from(x.shape[-1])
            undivided /= divisor
        folded = fold_last_axis(plan, fold, x, dtype, out.densely(out.shape[:rank]) if is_final else None, divisor)
        x, fold = folded.permuted(range(rank - 1)), fold.next_level
    assert isinstance(x, Operand)
    if gives_totals and name == "mean":
        counts = plan.temporary(dtype, ())
        fill(plan, dtype.type(count), counts)
        map_onto(plan, "divide", dtype, [x, counts], out.densely(x.shape))
    elif gives_totals:
        map_onto(plan, "sqrt", dtype, [x], out.densely(x.shape))


def plan_softmax(plan: Plan, call: AxesCall) -> None:
    x, out = (operand.with_axis_last(call.axes[0]) for operand in plan.operands)
    if not x.size:
        return
    dtype, logarithm = call.computed_in, call.op.name == "log_softmax"
    lanes = _lanes(plan, x)
    if x.shape[-1] <= lanes[0] * _LONGEST_SOFTMAX_CHAIN and plan.can_bind(x, 1) and plan.can_bind(out, 1):
        _add_lines(plan, "softmax", logarithm, dtype, x, out, lanes)
        return
    # A line too long for one group is shared among many, pass by pass.
    largest, terms = fold_last_axis(plan, Fold.MAX, x, dtype), plan.temporary(dtype, x.shape)
    map_onto(plan, "subtract", dtype, [x, largest], terms)
    exps = plan.temporary(dtype, x.shape) if logarithm else terms
    map_onto(plan, "exp", dtype, [terms], exps)
    total = fold_last_axis(plan, Fold.SUM, exps, dtype)
    if logarithm:
        map_onto(plan, "log", dtype, [total], total)
    map_onto(plan, "subtract" if logarithm else "divide", dtype, [terms, total], out)
