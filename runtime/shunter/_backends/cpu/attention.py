"""Plans for attention: which path, what blocks, and how threads share the queries and the keys.

panels  has a query in each lane, so that keys are read in place and no softmax crosses lanes: the general path
rows    takes dot products along the width, for fewer queries than would fill the lanes
"""

import math
from collections.abc import Iterator

import numpy as np

from shunter._backends.cpu.elementwise import copy
from shunter._backends.cpu.steps import PlanWriter, StepKind
from shunter._backends.cpu.target import InstructionSet, Target
from shunter._backends.interface import Variant
from shunter._backends.planning import attention_operands, divide_up, merged_attention_sizes, round_up
from shunter._dtypes import DType, bits_of
from shunter._ops.base import Call

_FEWEST_BLOCK_KEYS, _MOST_BLOCK_KEYS = 64, 192  # a longer running sum could miss the accuracy bound
_MOST_BLOCK_BYTES = 1 << 20  # of a task's queries and sums
_MOST_BLOCK_QUERIES = 256
_QUERIES_WORTH_PACKING = 48  # for the values
_READING_COST_IN_QUERIES = 6  # fetching and packing a block of keys and values
_FEWEST_KEYS_IN_A_PART = 256
_SOFTMAX_OPS = 12  # for each vector of scores


def attention_variants(target: Target, call: Call) -> Iterator[Variant]:
    """Without a thread count."""
    yield Variant("panels")
    if merged_attention_sizes(call).queries <= target.isa.lanes(call.computed_in):
        yield Variant("rows")


def attention_work(target: Target, call: Call, variant: Variant) -> tuple[float, float]:
    """Vector operations and bytes moved."""
    sizes, lanes = merged_attention_sizes(call), target.isa.lanes(call.computed_in)
    unfused = 2 if target.isa.name in ("scalar", "sse2") else 1
    if variant.method == "rows":
        scoring = 1.25 * divide_up(sizes.width, lanes) + 3
    else:
        idle = round_up(sizes.queries, lanes) / max(1, sizes.queries)
        scoring = idle * (sizes.width + _SOFTMAX_OPS) / lanes
    for_each_pair = unfused * (scoring + divide_up(sizes.value_width, lanes))
    for_each_query = 4 * (sizes.width + sizes.value_width) / lanes + 20
    ops = sizes.pairs(call.details["causal"]) * for_each_pair + sizes.queries * for_each_query + 400
    return math.prod(sizes.batch) * ops, call.bytes


def plan_attention(plan: PlanWriter, call: Call, variant: Variant) -> None:
    out, dtype, causal = plan.operands[-1], call.computed_in, call.details["causal"]
    if not out.size or not call.details["sizes"].keys:
        copy(plan, out.dtype.type(0), out)
        return
    q, k, v, *masks, out = attention_operands(call, plan.operands)
    *batch, queries, width = q.shape
    keys, value_width = v.shape[-2:]
    if causal:
        keys = min(keys, queries)

    count, panel = math.prod(batch), _panel_width(plan.target.isa, dtype, variant)
    row_bytes = (width + value_width) * dtype.itemsize
    longest = max(panel, min(_MOST_BLOCK_QUERIES, _MOST_BLOCK_BYTES // row_bytes))
    block_queries = _block_queries(count, queries, longest, panel, plan.threads, causal)
    block_keys = min(keys, _block_keys(plan.target, panel * dtype.itemsize, row_bytes))
    # Too few queries to keep the threads busy: they share the keys too.
    tasks = count * divide_up(queries, block_queries)
    parts = plan.threads // math.gcd(tasks, plan.threads) if tasks < 2 * plan.threads else 1
    part_keys = round_up(max(_FEWEST_KEYS_IN_A_PART, divide_up(keys, parts)), block_keys)

    packs_values = block_queries >= _QUERIES_WORTH_PACKING
    options = (variant.method == "rows", packs_values, causal, bits_of(np.float64(call.details["scale"])), dtype)
    sizes = (batch, queries, keys, width, value_width, block_queries, block_keys, part_keys)
    plan.add(StepKind.ATTENTION, plan.threads, options, sizes, q, k, v, out, masks)


def _panel_width(isa: InstructionSet, dtype: DType, variant: Variant) -> int:
    """As in kernels/attention.h."""
    return 4 * isa.lanes(dtype) if isa.tile_vectors == 3 and variant.method == "panels" else isa.panel_width(dtype)


def _block_keys(target: Target, panel_bytes: int, row_bytes: int) -> int:
    """A panel of scores and one of values stay in L1, and the keys and values in L2."""
    fitting = min(target.l1_bytes * 3 // 4 // (2 * panel_bytes), target.l2_bytes // row_bytes)
    return max(_FEWEST_BLOCK_KEYS, min(_MOST_BLOCK_KEYS, fitting // 16 * 16))


def _block_queries(count: int, queries: int, longest: int, panel: int, threads: int, causal: bool) -> int:
    """The division into tasks that should finish first. Each task reads the keys and values once more."""

    def finish_time(block: int) -> float:
        # The fraction stands for the wait for the last task, which is longer where tasks differ in length.
        rounds = divide_up(count * divide_up(queries, block), threads) + (0.5 if causal else 0.2) * (threads > 1)
        return rounds * (min(block, queries) + _READING_COST_IN_QUERIES)

    return min(range(panel, round_up(min(queries, longest), panel) + 1, panel), key=finish_time)
