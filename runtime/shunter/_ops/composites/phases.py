"""A transposed convolution as plain ones. Each place of the input yields `stride` places along an axis, its phases.

Phases that have the same taps are one convolution's filters, side by side. A tap that a phase lacks is left out,
since a weight of zero would spread a NaN or an infinity of the input.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from shunter._ops.composite import Ops, Placeholder
from shunter._ops.windows import Windows
from shunter._sizes import fixed


class _Run(NamedTuple):
    """Neighbouring phases along one axis."""

    phases: range
    taps: range


def convolve_phases(
    ops: Ops,
    images: Placeholder,
    weight: Placeholder,
    bias: Placeholder | None,
    windows: Windows,
    borders: Sequence[tuple[int, int]],
    groups: int,
) -> Any:
    """Gives [count, places..., groups, phases..., filters]. The images have their channels last."""
    rank, weight = len(borders), _by_phase(ops, weight, windows, groups)
    filters, reaches = weight.shape[1 + rank], weight.shape[2 + rank : -1]
    runs = list(map(_runs, windows.taps, windows.dilation, windows.stride, reaches))
    axes = zip(images.shape[1:-1], borders, reaches, strict=True)
    places = [length + sum(border) - reach + 1 for length, border, reach in axes]

    def convolved(chosen: Sequence[_Run]) -> Any:
        outputs = groups, *(len(run.phases) for run in chosen), filters
        shape = images.shape[0], *places, *outputs
        if not all(run.taps for run in chosen):
            return ops.full(shape, 0, weight.dtype) if bias is None else ops.broadcast_to(bias, shape)
        phases, taps = ([slice(x.start, x.stop, x.step) for x in ranges] for ranges in zip(*chosen, strict=True))
        part = weight[(slice(None), *phases, slice(None), *taps)]
        part = ops.moveaxis(ops.reshape(part, (math.prod(outputs), *part.shape[2 + rank :])), -1, 1)
        own_bias = None if bias is None else ops.reshape(ops.broadcast_to(bias, outputs), part.shape[:1])
        # Without the taps at either end, less padding is needed. Where that is less than none, the result is cropped.
        widths = [
            (before - run.taps[0], after - (reach - 1 - run.taps[-1]))
            for (before, after), run, reach in zip(borders, chosen, reaches, strict=True)
        ]
        padding, dilation = [max(0, x) for pair in widths for x in pair], [run.taps.step for run in chosen]
        result = ops.conv(
            ops.moveaxis(images, -1, 1), part, own_bias, padding=padding, dilation=dilation, groups=groups
        )
        for axis, pair in enumerate(widths):
            if min(pair) < 0:
                result = ops.narrow(result, 2 + axis, max(0, -pair[0]), places[axis])
        return ops.reshape(ops.moveaxis(result, 1, -1), shape)

    def joined(*chosen: _Run) -> Any:
        if len(chosen) == rank:
            return convolved(chosen)
        parts = [joined(*chosen, run) for run in runs[len(chosen)]]
        return ops.concat(parts, 2 + rank + len(chosen)) if len(parts) > 1 else parts[0]

    return joined()


def _runs(count: int, gap: int, step: int, reach: int) -> list[_Run]:
    """Of an axis with `count` taps. They are numbered as in _by_phase."""
    found = defaultdict[int, list[int]](list)
    for place in range((count - 1) * gap, -1, -gap):
        found[place % step].append(reach - 1 - place // step)
    taps = {phase: range(x[0], x[-1] + 1, gap // math.gcd(gap, step)) for phase, x in found.items()}
    edges = {edge for phase in taps for edge in (phase, phase + 1) if taps.get(edge - 1) != taps.get(edge)}
    return [_Run(range(start, stop), taps.get(start, range(0))) for start, stop in pairwise(sorted({*edges, step}))]


def _by_phase(ops: Ops, weight: Placeholder, windows: Windows, groups: int) -> Any:
    """A transposed convolution's weight as [groups, phases..., filters, taps of one phase..., channels / groups].

    It has zeros where a phase lacks a tap.
    """
    (channels, filters), rank = map(fixed, weight.shape[:2]), len(windows.taps)
    weight = ops.reshape(weight, (channels, filters, *(size for taps in windows.taps for size in (taps, 1))))
    if max(windows.dilation) > 1:
        weight = ops.pad(weight, [(0, 0)] * 2 + [pair for gap in windows.dilation for pair in ((0, 0), (0, gap - 1))])
    weight = ops.reshape(
        weight, (channels, filters, *(a * b for a, b in zip(windows.taps, windows.dilation, strict=True)))
    )
    weight = weight[(..., *(slice(span) for span in windows.spans))]
    reaches = [-(-span // step) for span, step in zip(windows.spans, windows.stride, strict=True)]
    lacking = [(0, -span % step) for span, step in zip(windows.spans, windows.stride, strict=True)]
    if any(after for _, after in lacking):
        weight = ops.pad(weight, [(0, 0), (0, 0), *lacking])
    split = (size for pair in zip(reaches, windows.stride, strict=True) for size in pair)
    weight = ops.reshape(weight, (groups, channels // groups, filters, *split))
    taps, phases = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    return ops.permute_dims(ops.flip(weight, tuple(taps)), (0, *phases, 2, *taps, 1))
