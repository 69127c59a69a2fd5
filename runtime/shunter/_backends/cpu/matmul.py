"""Plans for matmul: which path, what blocks, and how threads share the result.

tiles   packs blocks of b as it goes: the general path
packed  reads weights that were packed once
direct  reads a small b in place
stream  takes a few rows through a row-major b, once
dots    takes a few rows along the columns of a transposed b
The last two also serve a few columns, as the transposed product.
"""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

from shunter._backends.cpu.elementwise import Expression, copy, reshape_or_copy, stored_value
from shunter._backends.cpu.panels import Held, PanelForm, column_room
from shunter._backends.cpu.steps import PlanWriter, StepKind
from shunter._backends.cpu.target import Target
from shunter._backends.interface import Variant
from shunter._backends.planning import MatmulOperands, Operand, divide_up, round_up
from shunter._dtypes import INT8, INT32
from shunter._layout import dense
from shunter._ops.base import Call
from shunter._ops.fused import last_two_swapped
from shunter._ops.matmul import Product

_FEW = 16
_DEPTH = 256  # a tile's rows of a stay in L1, and a longer running sum could miss the accuracy bound
_BYTE_DEPTH = 1024
_STREAM_DEPTH = 8
_DOT_TERMS_FOR_EACH_LANE = 256
_SMALLEST_PACKED_BYTES = 16 << 10
_PACKING_COST_IN_ROWS = 12  # packing b takes about as long as multiplying it by this many rows
_SLOW_FETCHING_COST_IN_ROWS = 6  # of packed panels, without a quick L3
_SHARED_PANEL_SLOWDOWN = 1.15  # there, when several cores read the same ones
_READING_COST_IN_COLUMNS, _CONVERTING_COST_IN_COLUMNS = 6, 12  # of a
_ROWS_THAT_STAY_CACHED = 72  # of the result, from one block of k to the next
_MOST_ROWS_THAT_WAIT_FOR_B = 192  # with more, fetching the next block of b costs more than waiting for it


class _Path(IntEnum):
    TILES, STREAM, DOTS = range(3)


class _Panels(IntEnum):
    PACKED_HERE, PACKED_AHEAD, IN_PLACE = range(3)


_PANELS = {"tiles": _Panels.PACKED_HERE, "packed": _Panels.PACKED_AHEAD, "direct": _Panels.IN_PLACE}


def matmul_variants(target: Target, call: Call, reused: bool) -> Iterator[Variant]:
    """Without a thread count."""
    problem = MatmulOperands.of(call)
    _, m, n, k = problem.sizes
    b, dtype = problem.b, call.computed_in
    for suffix, (few, many, against) in {
        "": (m, n, b),
        "-transposed": (n, m, problem.transposed().b),
    }.items():
        if few <= min(_FEW, many) and k > 0:
            if against.strides[-2] == against.dtype.itemsize or many == 1:
                yield Variant("dots" + suffix)
            elif against.strides[-1] == against.dtype.itemsize:
                yield Variant("stream" + suffix)

    b_bytes = k * n * dtype.itemsize if call.inputs[1].size else 0  # an empty batch has no matrix to pack
    if b.dtype == dtype and b.strides[-1] == dtype.itemsize and b_bytes <= target.l2_bytes // 4:
        yield Variant("direct")
    held = _held_in_panels(target, call).dtype
    depth, width = _BYTE_DEPTH if held == INT8 else _DEPTH, target.isa.panel_width(dtype)
    columns, fewer = (columns_in_l2(target, times * depth * held.itemsize, width) for times in (1, 2))
    yield Variant("tiles", (("depth", depth), ("columns", columns)))
    if n > columns // 2 and m > _FEW:
        yield Variant("tiles", (("depth", depth), ("columns", fewer)))
    # One or two rows already read a transposed b at full speed, and packing it would double its memory.
    reads_well = m <= 2 and b.strides[-2] == b.dtype.itemsize and held != INT8
    if reused and b_bytes >= _SMALLEST_PACKED_BYTES and n >= 4 and not any(b.strides[:-2]) and not reads_well:
        yield Variant("packed", (("depth", depth), ("columns", columns)), packs=True)


def _held_in_panels(target: Target, call: Call) -> Held:
    if call.computed_in != INT32 or any(x.dtype != INT8 for x in call.inputs):
        return Held(call.computed_in)
    return Held(INT8, target.isa.byte_terms, target.isa.quad_bias if target.isa.byte_terms == 4 else 0)


def columns_in_l2(target: Target, column_bytes: int, width: int) -> int:
    """Whole panels that fill about half of it."""
    return max(1, round(min(target.l2_bytes, 1 << 20) / 2 / (column_bytes * width))) * width


def byte_tile_cost(target: Target, held: Held) -> float:
    """Against a float32 tile's. Only x86 takes a pair in one multiplication."""
    return 0.25 if held.terms == 4 else {"sse2": 1.1, "avx2": 0.7, "avx512": 0.8}.get(target.isa.name, 2)


def matmul_work(target: Target, call: Call, variant: Variant) -> float:
    """Vector operations."""
    p: Product = call.details["product"]
    method, _, transposed = variant.method.partition("-")
    m, n, k = (p.n, p.m, p.k) if transposed else (p.m, p.n, p.k)
    lanes = target.isa.lanes(call.computed_in)
    if method == "dots":
        ops = (m * 1.25 + 0.5) * n * (divide_up(k, lanes) + 8)
    elif method == "stream":
        ops = (m * 1.5 + 0.5) * divide_up(n, lanes) * k + 400
    elif method == "direct":
        ops = (
            (m * (1.0 if k * n * call.computed_in.itemsize <= target.l1_bytes else 1.12) + 1) * divide_up(n, lanes) * k
        )
    else:
        ops = (m + (0.5 if variant.packs else _PACKING_COST_IN_ROWS)) * divide_up(n, lanes) * k
        if (held := _held_in_panels(target, call)).dtype == INT8:
            return math.prod(p.batch) * ops * byte_tile_cost(target, held)
    unfused = 1 if target.isa.name in ("scalar", "sse2") else 0
    integer = 2 * (call.computed_in.kind == "i")
    return math.prod(p.batch) * ops * (1 + unfused + integer)


def plan_matmul(plan: PlanWriter, call: Call, variant: Variant) -> None:
    """Also with an epilogue, if the call is a group's."""
    core, out = call.core, plan.operands[-1]
    if not out.size or not core.details["product"].k:
        copy(plan, out.dtype.type(0), out)
        return
    c = out if out.dtype == core.computed_in else plan.temporary(core.computed_in, out.shape)
    problem = MatmulOperands.of(core, c)
    if variant.method.endswith("-transposed"):
        problem = problem.transposed()
    fields = multiplier(plan, call, variant, problem, task_blocks(plan, core, problem, variant), plan.operands[2:-1])
    plan.add(StepKind.MATMUL, plan.threads, fields, problem.c)
    if c is not out:
        copy(plan, c, out)


def task_blocks(plan: PlanWriter, call: Call, problem: MatmulOperands, variant: Variant) -> tuple[int, int, int]:
    """Rows, columns and depth."""
    if (path := _path(variant)) != _Path.TILES:
        return _few_row_blocks(plan, problem, path)
    return _tile_blocks(plan, problem, variant, _block_depth(plan.target, call, variant))


def multiplier(
    plan: PlanWriter,
    call: Call,
    variant: Variant,
    problem: MatmulOperands,
    blocks: tuple[int, int, int],
    extras: Sequence[Operand],
) -> tuple[Any, ...]:
    """The fields of steps/multiplier.h. `extras` are the operands of the call's epilogue."""
    shape, dtype, epilogue = problem.c.shape, problem.c.dtype, []
    if program := call.details.get("program"):
        expression = Expression.of(plan, program, [stored_value(dtype), *extras], call.details["shape"])
        swapped = variant.method.endswith("-transposed")
        as_given = last_two_swapped(shape) if swapped else shape
        buffers = [reshape_or_copy(plan, x.broadcast_to(call.details["shape"]), as_given) for x in expression.buffers]
        if swapped:
            buffers = [x.permuted(last_two_swapped(range(len(shape)))) for x in buffers]
        epilogue.append(expression.within_step(buffers, shape, dtype, contiguous_rows=not swapped))
    panels: list[Any] = []
    if variant.method in _PANELS:
        held = Held(dtype) if variant.method == "direct" else _held_in_panels(plan.target, call.core)
        room = column_room(shape[-1], plan.target.isa.panel_width(dtype))
        panels = [_PANELS[variant.method], held.dtype, held.terms, room, _fetches_ahead(plan.target, problem, variant)]
    return _path(variant), list(shape[:-2]), problem.sizes[1:], blocks, dtype, problem.a, problem.b, epilogue, *panels


def _fetches_ahead(target: Target, problem: MatmulOperands, variant: Variant) -> bool:
    """Whether each block of packed weights is fetched while the one before it is multiplied."""
    _, m, _, _ = problem.sizes
    return variant.packs and target.isa.tile_rows < m <= _MOST_ROWS_THAT_WAIT_FOR_B


def _path(variant: Variant) -> _Path:
    return {"dots": _Path.DOTS, "stream": _Path.STREAM}.get(variant.method.partition("-")[0], _Path.TILES)


def plan_packing(target: Target, call: Call, variant: Variant) -> tuple[PlanWriter, PanelForm]:
    """The plan that packs b, and the form that it makes."""
    problem = MatmulOperands.of(call)
    _, _, n, k = problem.sizes
    b, width = problem.b, target.isa.panel_width(call.computed_in)
    held = _held_in_panels(target, call)
    form = PanelForm(b.dtype, (k, n), b.strides[-2:], held, width, _block_depth(target, call, variant))
    plan = PlanWriter(target, target.threads, (call.inputs[1], dense(held.dtype, (form.size // held.dtype.itemsize,))))
    source, packed = plan.operands[0].seen_as(form.shape, form.strides), plan.operands[1]
    fields = n, form.room, k, form.depth, held.dtype, held.terms
    plan.add(StepKind.PACK, plan.threads_for(packed.size // 16), fields, source, packed)
    return plan, form


def _block_depth(target: Target, call: Call, variant: Variant) -> int:
    k: int = call.details["product"].k
    if variant.method == "direct":
        return _even_step(k, _DEPTH, 1)
    return _even_step(k, variant["depth"], _held_in_panels(target, call).terms)


def _even_step(size: int, longest: int, multiple: int) -> int:
    """A step of at most about `longest` that leaves no short last block."""
    return round_up(divide_up(size, divide_up(size, longest)), multiple)


def _tile_blocks(plan: PlanWriter, problem: MatmulOperands, variant: Variant, depth: int) -> tuple[int, int, int]:
    """The division into tasks that should finish first. Each split of the rows packs b once more."""
    count, m, n, k = problem.sizes
    isa, threads, dtype = plan.target.isa, plan.threads, problem.c.dtype
    width = isa.panel_width(dtype)
    longest = n if variant.method == "direct" else variant["columns"] * (variant["depth"] // depth)
    if _fetches_ahead(plan.target, problem, variant):
        longest = max(width, longest // 2)
    elif variant.packs and m <= isa.tile_rows:
        longest *= 3  # b is read once, so it need not fit L2, and longer streams are faster
    fewest = divide_up(n, longest)
    converts = problem.a.dtype != dtype
    wider = max(1, isa.bits // 256) if m > _FEW else 1  # which speeds up the multiplying, but not the fetching
    a_cost = wider * (_CONVERTING_COST_IN_COLUMNS if converts else _READING_COST_IN_COLUMNS)
    fetching_cost = 2 if plan.target.has_quick_l3 or variant.method == "direct" else _SLOW_FETCHING_COST_IN_ROWS
    b_cost = wider * (_PACKING_COST_IN_ROWS if variant.method == "tiles" else fetching_cost)
    sharing = _SHARED_PANEL_SLOWDOWN if variant.packs and not plan.target.has_quick_l3 else 1

    def finish_time(block: tuple[int, int]) -> float:
        rows, columns = block
        down, across = divide_up(m, rows), divide_up(n, columns)
        task = (min(rows, m) + b_cost) * (min(columns, n) + a_cost)
        # The last blocks of a row or column may be short, and then threads do not go in step.
        share = count * (m + down * b_cost) * (n + across * a_cost) / threads
        even = min(divide_up(count * down * across, threads) * task, share + task * (1 - 1 / threads))
        wait = 0.2 * task  # for the last task, when threads differ in speed
        return (even + wait) * (sharing if across < threads else 1)

    splits = sorted({1, *(min(parts, 8 * threads) for power in range(13) for parts in (1 << power, 3 << power))})
    across = {fewest, round_up(fewest, threads), *(parts for parts in splits if parts > fewest)}
    blocks = [
        (round_up(divide_up(m, down), isa.tile_rows), round_up(divide_up(n, parts), width))
        for down in splits
        for parts in sorted(across)
    ]
    rows, columns = min(blocks if threads > 1 else blocks[:1], key=finish_time)
    crowds_l2 = rows * columns * dtype.itemsize > plan.target.l2_bytes // 4
    can_reread_b = variant.packs and plan.target.has_quick_l3 and m > _MOST_ROWS_THAT_WAIT_FOR_B
    if can_reread_b and (k > depth or converts) and crowds_l2:
        rows = min(rows, _even_step(m, _ROWS_THAT_STAY_CACHED, isa.tile_rows))
    return rows, columns, depth


def _few_row_blocks(plan: PlanWriter, problem: MatmulOperands, path: _Path) -> tuple[int, int, int]:
    count, m, n, k = problem.sizes
    isa, dtype = plan.target.isa, problem.c.dtype
    shares = divide_up(plan.threads, count)
    if path == _Path.DOTS:
        lanes = isa.lanes(dtype)
        depth = _even_step(k, _DOT_TERMS_FOR_EACH_LANE * lanes, lanes)
        # Where k takes several blocks, b is read a few columns at a time so that each column is one stream.
        longest = 1024 if depth >= k else 64
        return m, _even_step(n, min(longest, divide_up(n, shares)), 4), depth
    longest = max(64, plan.target.l1_bytes // 2 // (m * dtype.itemsize))
    parts = round_up(divide_up(n, longest), shares)
    return m, round_up(divide_up(n, parts), isa.panel_width(dtype)), _STREAM_DEPTH
