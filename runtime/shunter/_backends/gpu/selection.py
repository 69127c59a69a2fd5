"""Plans for topk, argmax and argmin: chunks are sorted, their best entries merged pair by pair, and then picked."""

import math
from collections.abc import Iterator

from shunter._backends.gpu.along_axis import in_chunks, power_of_two_from, with_bindable_lines
from shunter._backends.gpu.elementwise import computed_bits, fill, reshape_or_copy
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import Operand, divide_up
from shunter._dtypes import INT64, Shape
from shunter._ops.along_axis import ArgCall, TopKCall
from shunter._ops.base import Call
from shunter._ops.folds import worst_value
from shunter._ops.gathering import NO_INDEX

_LARGEST_FIRST, _NAN_FIRST = 1, 2
_HIGHEST = INT64.type(2**63 - 1)  # as a rank and a tag, it makes an entry that is last and hidden


def plan_arg_reduction(plan: Plan, call: ArgCall) -> None:
    x, out = plan.operands
    axes = call.axes
    x = x.with_axis_last(axes[0]) if len(axes) == 1 else reshape_or_copy(plan, x, (x.size,))
    if out.size:
        order = _NAN_FIRST | _LARGEST_FIRST * call.largest
        _pick(plan, call, order, _best(plan, call, order, x, None, 1), out.densely((*x.shape[:-1], 1)), None)


def plan_topk(plan: Plan, call: TopKCall) -> None:
    x, *masks, values, indices = plan.operands
    (axis,) = call.axes
    mask = masks[0].broadcast_to(x.shape).with_axis_last(axis) if masks else None
    x, values, indices = (operand.with_axis_last(axis) for operand in (x, values, indices))
    write_best(plan, call, best_entries(plan, call, x, mask) if x.size and values.size else None, values, indices)


def best_entries(
    plan: Plan, topk: TopKCall, x: Operand, mask: Operand | None, first_index: int = 0, out: Operand | None = None
) -> Operand:
    """The k best of each line, or all of a shorter one."""
    return _best(plan, topk, _order(topk), x, mask, min(topk.k, x.shape[-1]), first_index, out)


def entry_bytes(plan: Plan, length: int, k: int) -> float:
    """About how much room `best_entries` takes for each place of lines that are at least this long."""
    return 4 * 2 * INT64.itemsize * k / min(length, max(k, 2 * plan.group_size))


def write_best(plan: Plan, topk: TopKCall, entries: Operand | None, values: Operand, indices: Operand) -> None:
    k, found = topk.k, entries.shape[-1] // 2 if entries else 0
    worst = worst_value(values.dtype, topk.largest)
    fill(plan, worst, values.part(-1, found, k - found))
    fill(plan, INT64.type(NO_INDEX), indices.part(-1, found, k - found))
    if entries:
        _pick(plan, topk, _order(topk), entries, indices.part(-1, 0, found), None)
        _pick(plan, topk, _order(topk), entries, values.part(-1, 0, found), computed_bits(worst))


def _order(topk: TopKCall) -> int:
    return _LARGEST_FIRST | _NAN_FIRST if topk.largest else 0  # as in a sort, NaN comes after every number


def _levels(plan: Plan, outer: Shape, count: int, kept: int, k: int, out: Operand | None) -> Iterator[Operand]:
    """Room for the runs of entries that sorting gives, and then for those of each merge, down to one run.

    An odd count gets one more, of padding, to be merged with.
    """
    sizes = [(count, kept)]
    while count > 1:
        count, kept = divide_up(count, 2), min(k, 2 * kept)
        sizes.append((count, kept))
    shapes = [(*outer, count + (count > 1 and count % 2), 2 * kept) for count, kept in sizes]
    own = shapes[:-1] if out else shapes
    # A merge reads only the level before it, so two temporaries take turns.
    rooms = [plan.temporary(INT64, (max(map(math.prod, own[turn::2]), default=0),)) for turn in (0, 1)]
    for level, ((count, _), shape) in enumerate(zip(sizes, shapes, strict=True)):
        runs = (out if out and count == 1 else rooms[level % 2]).densely(shape)
        fill(plan, _HIGHEST, runs.part(-2, count, shape[-2] - count))
        yield runs


def _best(
    plan: Plan,
    call: Call,
    order: int,
    x: Operand,
    mask: Operand | None,
    k: int,
    first_index: int = 0,
    out: Operand | None = None,
) -> Operand:
    """k sorted entries for each line, as pairs of int64s along the last axis."""
    *outer, length = x.shape
    span = min(2 * plan.group_size, power_of_two_from(length))
    x, mask = with_bindable_lines(plan, x, span), mask and with_bindable_lines(plan, mask, span)
    count = divide_up(length, span)
    levels = _levels(plan, tuple(outer), count, min(k, span), k, out)
    runs, mask_chunks = next(levels), dict(in_chunks(mask, span)) if mask else {}
    for first, chunks in in_chunks(x, span):
        part = runs.part(-2, first, chunks.shape[-2])
        _sort(plan, call, order, chunks, mask_chunks.get(first), part, span, first_index + first * span)
    for merged in levels:
        count, pairs, runs = divide_up(count, 2), runs, merged
        *steps, step, item = pairs.strides
        shape, strides = (*outer, count, pairs.shape[-1]), (*steps, 2 * step, item)
        even, odd = (pairs.part(-2, side, 1).seen_as(shape, strides) for side in (0, 1))
        merge_entries(plan, call, even, odd, runs.part(-2, 0, count))
    return runs.densely((*outer, runs.shape[-1]))


def _sort(
    plan: Plan, call: Call, order: int, x: Operand, mask: Operand | None, runs: Operand, span: int, first: int
) -> None:
    settings = (span, runs.shape[-1] // 2, int(mask is not None))
    plan.add(
        Task(
            "sort",
            call.computed_in,
            [x, mask, None, runs],
            groups=lambda shape: divide_up(math.prod(shape[:3]) * span, 2 * plan.group_size),
            arguments=lambda starts: (*settings, *two_words(first + starts[2] * span)),
            opcode=order,
            own_axes=2,
            uncut_axes=1,
            call=call,
        )
    )


def merge_entries(plan: Plan, call: Call, first: Operand, second: Operand, out: Operand) -> None:
    length = first.shape[-1] // 2
    plan.add(
        Task(
            "merge",
            INT64,
            [first, second, None, out],
            groups=lambda shape: divide_up(math.prod(shape), plan.group_size),
            arguments=lambda starts: (length, out.shape[-1] // 2),
            own_axes=1,
            uncut_axes=1,
            call=call,
        )
    )


def _pick(plan: Plan, call: Call, order: int, entries: Operand, out: Operand, filler: int | None) -> None:
    """Writes values, if there is a filler for those that are hidden; or else indices."""
    strides = (*entries.strides[:-1], 2 * INT64.itemsize)
    ranks, tags = (entries.part(-1, half, 1).seen_as(out.shape, strides) for half in (0, 1))
    plan.add(
        Task(
            "pick",
            call.computed_in,
            [ranks, tags, None, out],
            groups=lambda shape: divide_up(math.prod(shape), plan.group_size),
            arguments=lambda starts: (0,) if filler is None else (1, *two_words(filler)),
            opcode=order,
            call=call,
        )
    )
