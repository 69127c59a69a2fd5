"""What native code asks of Python as it runs a sequence on a GPU. See native/python/device_sequence.cpp."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from shunter._backends.in_flight import InFlight
from shunter._backends.interface import HOST, Completion, Device, DeviceError, SeparateDevice
from shunter._errors import BackendUnavailableError, LimitError
from shunter._memory import Memory, changes
from shunter._memory.copies import Demand, DeviceCopy, copy_on, moments
from shunter._native import Handle, Launcher, Storage
from shunter._profiling.profiler import Profiler

if TYPE_CHECKING:
    from shunter._backends.gpu.pool import Block
    from shunter._backends.gpu.reports import Report

_MOST_REPORTS = 64  # that one result carries


class Replays:
    moments = moments
    new_copy = DeviceCopy
    retryable = DeviceError, LimitError  # Launched one by one, its kernels meet these again, and are moved or split.

    def __init__(self, memory: Memory, profiler: Profiler, in_flight: InFlight) -> None:
        self.allocate = memory.allocate_on_gpu
        self._profiler, self._in_flight = profiler, in_flight

    def uploaded(self, storage: Storage, version: int, device: SeparateDevice, block: Block | None) -> None:
        """Its time is part of the first kernel's. Without a block, no copy stays."""
        self._profiler.add_transfer(HOST, device.id, storage.size, self._profiler.clock.now(), 0)
        if block:
            with changes:
                if storage.version == version and not storage.shared and not copy_on(storage, device):
                    DeviceCopy(storage, device, block)

    def queued(self, device: SeparateDevice, seconds: float, demand: Demand | None) -> None:
        card, now = device.card, time.monotonic()
        card.busy_until = (card.busy_until if card.busy_until > now else now) + seconds
        if demand:
            demand.results += 1

    def timed(
        self,
        engine: Launcher,
        device: Device,
        completion: Completion,
        record: Callable[[Launcher, int, int], None],
        results: Sequence[Handle],
    ) -> None:
        """Once the work has ended, `record` is given the engine, when it began and how long it took."""
        # Weak, so that queued work keeps neither the engine nor a dropped result's memory.
        then = partial(_record, weakref.ref(engine), record, [weakref.ref(result) for result in results])
        self._in_flight.add(device, completion, then)

    def report(
        self, device: SeparateDevice, status: Block, stages: int, raise_fault: Callable[..., None], sizes: Sequence[int]
    ) -> Report:
        from shunter._backends.gpu.reports import Report

        return Report(device, status, stages, partial(raise_fault, sizes))

    def inherited(self, blocks: Sequence[Block], waits: bool) -> tuple[Report, ...]:
        """The reports that a result gets from its operands."""
        reports = tuple(dict.fromkeys(each for block in blocks for each in block.reports if not each.is_clear))
        if not waits and len(reports) < _MOST_REPORTS:
            return reports
        for report in reports:
            report.settle()
        return ()

    def abandon(self, device: SeparateDevice, error: Exception) -> NoReturn:
        raise BackendUnavailableError(f"{device.id} failed in the middle of a write: {error}") from None


def _record(
    engine: weakref.ref[Launcher],
    record: Callable[[Any, int, int], None],
    results: list[weakref.ref[Handle]],
    start: int,
    ticks: int,
) -> None:
    if alive := engine():
        record(alive, start, ticks)
    for reference in results:
        if (result := reference()) is not None:
            result._ticks = ticks
