"""A call that is too large for its device, run half by half. The result is gathered on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from shunter._execution.versions import from_one_version
from shunter._layout import dense
from shunter._memory import Memory, as_array, storage_on
from shunter._native import Handle, Launcher
from shunter._ops.base import Call, Cut


def best_cut(call: Call) -> Cut | None:
    """The one that halves the most bytes, of those that halve anything."""

    def halved_bytes(cut: Cut) -> tuple[int, int]:
        inputs = (x.nbytes for x, axis in zip(call.inputs, cut.input_axes, strict=True) if axis is not None)
        return sum(inputs), call.outputs[0].shape[cut.output_axis]

    cuts = [cut for cut in call.op.cuts(call) if call.outputs[0].shape[cut.output_axis] > 1]
    return max(cuts, key=halved_bytes, default=None)


def run_in_halves(
    launcher: Launcher,
    memory: Memory,
    call: Call,
    cut: Cut,
    operands: tuple[Handle, ...],
    run: Callable[[tuple[Handle, ...], int], Any],
) -> tuple[Handle, ...]:
    """`run` is given a half's operands and size, and splits it again if it has to."""
    return from_one_version(memory, operands, partial(_run_in_halves, launcher, memory, call, cut, run))


def _run_in_halves(
    launcher: Launcher,
    memory: Memory,
    call: Call,
    cut: Cut,
    run: Callable[[tuple[Handle, ...], int], Any],
    operands: Sequence[Handle],
) -> tuple[Handle, ...]:
    host = memory.host

    def part_of(x: Handle, axis: int | None, part: slice) -> Handle:
        if axis is None and x._layout.nbytes >= x._storage.size:
            return x
        # A copy, because a view would take all of its storage to the device.
        values = memory.read(x)[(slice(None),) * axis + (part,) if axis is not None else ...]
        layout = dense(values.dtype, values.shape)
        buffer = host.allocate(layout.nbytes)
        np.copyto(as_array(buffer, layout), values)
        return launcher.wrap(storage_on(host, buffer, layout.nbytes), layout, 0)

    buffers = [host.allocate(layout.nbytes) for layout in call.outputs]
    size, ticks, backend = call.outputs[0].shape[cut.output_axis], 0, None
    for part in (slice(0, size // 2), slice(size // 2, size)):
        halves = run(
            tuple(part_of(x, axis, part) for x, axis in zip(operands, cut.input_axes, strict=True)),
            part.stop - part.start,
        )
        halves = halves if isinstance(halves, tuple) else (halves,)
        for half, buffer, layout in zip(halves, buffers, call.outputs, strict=True):
            as_array(buffer, layout)[(slice(None),) * cut.output_axis + (part,)] = memory.read(half)
        ticks, backend = ticks + halves[0]._ticks, halves[0]._backend
    results = tuple(
        launcher.wrap(storage_on(host, b, x.nbytes), x, 0) for b, x in zip(buffers, call.outputs, strict=True)
    )
    for result in results:
        result._backend, result._ticks = backend, ticks
    return results
