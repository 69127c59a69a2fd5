"""The best entries of lines by a running threshold, as in shaders/common/select.kernel and leaders.kernel."""

import math
from dataclasses import dataclass

from shunter._backends.gpu.lines import QUAD, lines_side_by_side, wanted_threads
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.gpu.ranks import order_of
from shunter._backends.planning import Operand, divide_up
from shunter._dtypes import INT32, INT64, DType
from shunter._ops.along_axis import TopKCall
from shunter._sizes.recording import least, most

_MASKED = 4
_SMALL_GROUP, _LARGE_GROUP = 64, 1024
_LONGEST_DIRECT_SHARE = 32  # of a line, for each thread; a longer line has blocks
_USUAL_BLOCK, _MOST_BLOCKS_TO_FILL = 16, 8192
_LOOP_ITERATIONS_OF_A_MERGE, _LOOP_ITERATIONS_FOR_EACH_ELEMENT = 128, 4  # at most, if nothing is unrolled


@dataclass(frozen=True, slots=True)
class Selection:
    group: int  # the threads that take a line
    blocks: int  # of a line; 0 if they read all of it

    @classmethod
    def of(cls, plan: Plan, dtype: DType, lines: int, length: int, k: int) -> "Selection | None":
        """None if the lines are better sorted, or if the device's limits leave no choice. `dtype` is computed in."""
        # The sort takes many short lines in one group and one launch.
        is_short = length <= min(2 * plan.group_size, max(_SMALL_GROUP, 4 * k))
        if is_short or not (group := _group(plan, dtype, lines, k)):
            return None
        blocks = _blocks(plan, lines, length, k) if length > group * _LONGEST_DIRECT_SHARE else 0
        selection = cls(group, blocks)
        return selection if selection._fits(plan, dtype, length, k) else None

    def _fits(self, plan: Plan, dtype: DType, length: int, k: int) -> bool:
        info, block = plan.info, divide_up(length, most(1, self.blocks)) + QUAD
        counts = (self.blocks, k * block) if self.blocks else (length,)
        # At worst, one thread's share has all of the best, and it takes a round for each.
        shares = [divide_up(count, self.group) + QUAD for count in counts]
        iterations = sum(
            (least(k, share) + 1) * (_LOOP_ITERATIONS_OF_A_MERGE + share * _LOOP_ITERATIONS_FOR_EACH_ELEMENT)
            for share in shares
        )
        return (
            most(iterations, block * _LOOP_ITERATIONS_FOR_EACH_ELEMENT) <= info.longest_loop
            and self.blocks <= info.max_workgroup_count * plan.group_size
            and 2 * most(self.blocks * dtype.itemsize, k * INT64.itemsize) <= info.max_binding_bytes // 2
        )


def _group(plan: Plan, dtype: DType, lines: int, k: int) -> int | None:
    """It has a thread for each entry. A smaller one merges faster, and a larger one has shorter shares."""
    sizes = [plan.group_size, _LARGE_GROUP]
    if lines * _SMALL_GROUP >= wanted_threads(plan) // 2:
        sizes.insert(0, _SMALL_GROUP)
    shared_bytes = 3 * (dtype.itemsize + INT32.itemsize)  # for each thread
    largest = min(plan.info.max_workgroup, plan.info.local_memory_bytes // shared_bytes)
    return next((size for size in sizes if k <= size <= largest), None)


def _blocks(plan: Plan, lines: int, length: int, k: int) -> int:
    """About as many as k blocks have places, since one group reads both; or more, if that fills the device."""
    balanced = 1 << (length * k).bit_length() // 2
    filling = least(wanted_threads(plan) // lines, length // _USUAL_BLOCK, _MOST_BLOCKS_TO_FILL)
    # Twice an odd number, so that data with a period of a power of two is spread over many blocks.
    return least(most(balanced, filling), length // QUAD - 2) // 4 * 4 + 2


def selected_entries(
    plan: Plan,
    topk: TopKCall,
    selection: Selection,
    x: Operand,
    mask: Operand | None,
    k: int,
    first_index: int = 0,
    out: Operand | None = None,
) -> Operand:
    """k sorted entries for each line, as pairs of int64s along the last axis."""
    outer, blocks, opcode = x.shape[:-1], selection.blocks, order_of(topk) | _MASKED * (mask is not None)
    out, leaders = out or plan.temporary(INT64, (*outer, 2 * k)), None
    if blocks:
        leaders = plan.temporary(INT64 if topk.computed_in.itemsize == 8 else INT32, (*outer, 2 * blocks))
        plan.add(
            Task(
                "leaders",
                topk.computed_in,
                [x, mask, None, leaders],
                groups=lambda shape: divide_up(math.prod(shape[:3]) * blocks, plan.group_size),
                arguments=lambda starts: (blocks, int(lines_side_by_side(x) == 1)),
                opcode=opcode,
                own_axes=1,
                uncut_axes=1,
                call=topk,
            )
        )
    plan.add(
        Task(
            "select",
            topk.computed_in,
            [x, mask, leaders, out],
            groups=lambda shape: math.prod(shape[:3]),
            arguments=lambda starts: (blocks, k, *two_words(first_index)),
            opcode=opcode,
            own_axes=1,
            uncut_axes=1,
            constants={"GROUP": selection.group},
            call=topk,
        )
    )
    return out
