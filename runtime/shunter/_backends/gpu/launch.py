"""A plan as a kernel: its steps become one submission to the device."""

import struct
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from shunter._backends.gpu.device import ALIGNMENT, BUFFERS, MORE_BUFFERS, Block, Dispatch, GpuDevice, Window
from shunter._backends.gpu.plan import Place, Plan, Step
from shunter._backends.interface import Completion, Finished, Kernel, Region
from shunter._backends.planning import raise_fault
from shunter._codegen import KernelSpec
from shunter._ops.base import Call

_STATUS = struct.Struct("=qq")


class PlannedKernel(Kernel):
    """Bad data that a kernel reports is an error of `call`'s. A check has no call, and may hold such data."""

    def __init__(self, device: GpuDevice, plan: Plan, cache_dir: Path | None, call: Call | None = None) -> None:
        self._device, self.plan, self.cache_dir, self._call = device, plan, cache_dir, call
        self.scratch_bytes = plan.scratch_bytes

    @cached_property
    def _steps(self) -> list[tuple[Any, Step]]:
        return [
            (self._device.kernel(step.spec, self.cache_dir) if isinstance(step.spec, KernelSpec) else step.spec, step)
            for step in self.plan.steps
        ]

    def launch(self, regions: Sequence[Region], scratch: Block, is_trial: bool = False) -> Completion:
        if not self._steps:
            return Finished(0)
        device, slots = self._device, [*regions, (scratch, 0)]
        if self.plan.reports:
            status = bytearray(_STATUS.size)
            slots.append((device.allocate(len(status)), 0))
            device.upload(status, slots[-1][0])
        completion = device.submit([_dispatch_of(kernel, step, slots) for kernel, step in self._steps])
        if self.plan.reports and self._call:
            # An error belongs to the call that caused it, so these kernels are waited for.
            device.download(slots[-1][0], status).wait()
            raise_fault(self._call, *_STATUS.unpack(status))
        return completion


def _dispatch_of(kernel: Any, step: Step, slots: Sequence[Region]) -> Dispatch:
    windows, starts = zip(*[_window(place, *slots[place.slot]) for place in step.places], strict=True)
    words = [*starts[:BUFFERS], *step.words]
    if step.more_words:
        unused = BUFFERS + MORE_BUFFERS - len(windows)
        windows += (windows[BUFFERS - 1],) * unused
        words += (*starts[BUFFERS:], *[0] * unused, *step.more_words)
    return Dispatch(kernel, step.groups, windows, words)


def _window(place: Place, block: Block, offset: int) -> tuple[Window, int]:
    """An aligned window, and where the first element is in it. It ends on 16 bytes, for vector loads."""
    start = (offset + place.low) // ALIGNMENT * ALIGNMENT
    size = (offset + place.high - start + 15) // 16 * 16
    return Window(block.buffer, start, size), (offset + place.first - start) // place.itemsize
