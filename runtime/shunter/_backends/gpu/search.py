"""The plan for a matmul and topk together, in which the scores exist only a block at a time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shunter._backends.gpu.chain import Chain
from shunter._backends.gpu.matmul import Multiplier
from shunter._backends.gpu.plan import Plan
from shunter._backends.gpu.selection import best_entries, write_best
from shunter._backends.gpu.sorting import merge_entries, sorting_bytes
from shunter._backends.gpu.threshold import Selection
from shunter._backends.planning import MatmulOperands, Operand, divide_up, with_fewest_batch_axes
from shunter._dtypes import INT64, Shape
from shunter._ops.fused import SearchCall, last_two_swapped
from shunter._ops.matmul import MatmulCall, matmul_in
from shunter._sizes.recording import least, most

_BLOCK_BYTES = 256 << 20  # of scores, and of what it takes to find their best
_ROWS_THAT_SHARE_COLUMNS = 512  # enough that reading b again for each block of rows costs little

Ranges = tuple[tuple[int, int], ...]  # a start and a size along each of the first axes


def plan_search(plan: Plan, call: SearchCall, multiply: Multiplier) -> None:
    topk, shape, (_, _, *extras, values, indices) = call.topk, call.shape, plan.operands
    if call.transposed:
        values, indices = (x.permuted(last_two_swapped(range(len(shape)))) for x in (values, indices))
    masks = [extras.pop().broadcast_to(shape) for _ in topk.inputs[1:]]
    (a, b), found = _factors_by_line(matmul_in(call), shape), min(topk.k, shape[-1])
    # Its first operand stands in for each block's scores.
    chain = Chain.of(call, [replace(a, shape=(), strides=()), *extras])
    most_lines, edges = _blocks(plan, call, found)

    for lines in _ranges(shape[:-1], most_lines):
        outer = tuple(size for _, size in lines)
        with plan.passing_temporaries():
            best, spare = (plan.temporary(INT64, (*outer, 2 * found)) for _ in range(2))
            for left, right in itertools.pairwise(edges):
                block = partial(_within, (*lines, (left, right - left)))
                with plan.passing_temporaries():
                    scores = plan.temporary(call.computed_in, (*outer, right - left))
                    problem = _product(_within(lines, a), _within(lines, b).part(-1, left, right - left), scores)
                    multiply(plan, problem, Chain((scores, *map(block, chain.operands[1:])), chain.program))
                    mask = block(masks[0]) if masks else None
                    entries = best_entries(plan, topk, scores, mask, left, None if left else best)
                    if left:
                        merge_entries(plan, topk, best, entries, spare)
                        best, spare = spare, best
            write_best(plan, topk, best, _within(lines, values), _within(lines, indices))


def _blocks(plan: Plan, call: SearchCall, found: int) -> tuple[int, list[int]]:
    """How many lines a block has at most, and the edges between blocks. Each has at least `found` columns."""
    (*outer, length), dtype = call.shape, call.topk.computed_in

    def blocks_with(more_bytes: int) -> tuple[int, int]:
        room = min(_BLOCK_BYTES, plan.info.max_binding_bytes, plan.info.memory_bytes // 16)
        scores = room // (call.computed_in.itemsize + more_bytes)
        lines = least(
            math.prod(outer), most(1, scores // length, least(_ROWS_THAT_SHARE_COLUMNS, scores // (8 * found)))
        )
        return lines, divide_up(length, most(2 * found, scores // lines))

    # There is at most one leader, a rank and a place, for every four scores.
    lines, count = blocks_with(dtype.itemsize // 2)
    if not all(Selection.of(plan, dtype, lines, width, found) for width in (length // count, divide_up(length, count))):
        lines, count = blocks_with(sorting_bytes(plan, min(length, 2 * plan.group_size), found))
    count = int(count)  # It is the same for all sizes that the plan serves.
    return lines, [length * number // count for number in range(count + 1)]


def _ranges(shape: Shape, places: int) -> Iterator[Ranges]:
    """Boxes that cover the shape, of at most so many places each."""
    along_axes = []
    for size in reversed(shape):
        step = divide_up(size, divide_up(size, places))
        along_axes.append([(n * step, least(step, size - n * step)) for n in range(divide_up(size, step))])
        places = most(1, places // size)
    return itertools.product(*reversed(along_axes))


def _within(ranges: Ranges, x: Operand) -> Operand:
    for axis, (start, size) in enumerate(ranges):
        x = x.part(axis, start, size)
    return x


def _factors_by_line(core: MatmulCall, shape: Shape) -> tuple[Operand, Operand]:
    """For each line of the scores, its row of a as a matrix, and its matrix of b."""
    problem = MatmulOperands.of(core)
    a, b, (*lines, k) = problem.a, problem.b, problem.a.shape
    b = b.seen_as((*lines, *b.shape[-2:]), (*b.strides[:-2], 0, *b.strides[-2:]))
    return _parted(a, (*shape[:-1], 1, k)), _parted(b, (*shape[:-1], k, shape[-1]))


def _parted(x: Operand, shape: Shape) -> Operand:
    parted = x.reshaped(shape)
    assert parted, "axes that were merged can be parted"
    return parted


def _product(rows: Operand, matrices: Operand, scores: Operand) -> MatmulOperands:
    """Rows that meet one matrix are a matrix again."""
    a, b = with_fewest_batch_axes([rows, matrices], 2)
    if len(b.shape) > 2 and not b.strides[-3]:
        *batch, m, _, _ = range(len(a.shape))
        a, b = a.permuted((*batch, m, m + 2)), b.permuted((*batch, m + 1, m + 2))
    return MatmulOperands(a, b, scores.densely((*a.shape[:-1], b.shape[-1])))
