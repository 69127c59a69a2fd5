"""The best entries of lines by sorting: chunks are sorted, and their best entries merged pair by pair."""

import math
from collections.abc import Iterator

from shunter._backends.gpu.elementwise import fill
from shunter._backends.gpu.lines import in_chunks, power_of_two_from, with_bindable_lines
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.gpu.ranks import order_of
from shunter._backends.planning import Operand, divide_up
from shunter._dtypes import INT64, Shape
from shunter._ops.along_axis import TopKCall

_HIGHEST = INT64.type(2**63 - 1)  # as a rank and a tag, it makes an entry that is last and hidden


def sorting_bytes(plan: Plan, length: int, k: int) -> int:
    """About how much room `sorted_entries` takes for each place of lines that are at least this long."""
    return divide_up(4 * 2 * INT64.itemsize * k, min(length, max(k, 2 * plan.group_size)))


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


def sorted_entries(
    plan: Plan,
    call: TopKCall,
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
    runs, mask_chunks = next(levels), in_chunks(mask or x, span)
    for (first, chunks), (_, shown) in zip(in_chunks(x, span), mask_chunks, strict=True):
        part = runs.part(-2, first, chunks.shape[-2])
        _sort(plan, call, chunks, shown if mask else None, part, span, first_index + first * span)
    for merged in levels:
        count, pairs, runs = divide_up(count, 2), runs, merged
        *steps, step, item = pairs.strides
        shape, strides = (*outer, count, pairs.shape[-1]), (*steps, 2 * step, item)
        even, odd = (pairs.part(-2, side, 1).seen_as(shape, strides) for side in (0, 1))
        merge_entries(plan, call, even, odd, runs.part(-2, 0, count))
    return runs.densely((*outer, runs.shape[-1]))


def _sort(plan: Plan, call: TopKCall, x: Operand, mask: Operand | None, runs: Operand, span: int, first: int) -> None:
    settings = (span, runs.shape[-1] // 2, int(mask is not None))
    plan.add(
        Task(
            "sort",
            call.computed_in,
            [x, mask, None, runs],
            groups=lambda shape: divide_up(math.prod(shape[:3]) * span, 2 * plan.group_size),
            arguments=lambda starts: (*settings, *two_words(first + starts[2] * span)),
            opcode=order_of(call),
            own_axes=2,
            uncut_axes=1,
            call=call,
        )
    )


def merge_entries(plan: Plan, call: TopKCall, first: Operand, second: Operand, out: Operand) -> None:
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
