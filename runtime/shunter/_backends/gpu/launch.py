"""A plan as a kernel. Native code gives its steps to the device; see native/gpu/steps.h."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from shunter._backends.gpu.device import GpuDevice
from shunter._backends.gpu.plan import Plan, Step
from shunter._backends.gpu.pool import Block
from shunter._backends.gpu.reports import STATUS, Report, settle
from shunter._backends.interface import Completion, Finished, Kernel, Region
from shunter._backends.planning import raise_fault
from shunter._codegen import KernelSpec
from shunter._native import DeviceKernel, FixedSteps
from shunter._ops.base import Call


class StepWriter:
    """Steps as native code takes them. `register` gives the place of each number."""

    def __init__(self, device: GpuDevice, register: Callable[[int], int]) -> None:
        self._device, self._register = device, register
        self._specs: dict[Any, int] = {}

    def write(self, steps: Iterable[Step]) -> list[Any]:
        register = self._register
        return [
            (
                self._specs.setdefault(step.spec, len(self._specs)),
                register(step.groups),
                register(step.microseconds),
                [(x.slot, register(x.low), register(x.first), register(x.high), x.itemsize) for x in step.places],
                list(map(register, step.words)),
                list(map(register, step.more_words)),
            )
            for step in steps
        ]

    def kernels(self, cache_dir: Path | None) -> list[DeviceKernel]:
        """Those that the steps name, built."""
        return [self._device.kernel(x, cache_dir) if isinstance(x, KernelSpec) else x() for x in self._specs]


class PlannedKernel(Kernel):
    """Bad data that a kernel reports is an error of `call`'s. A check has no call, and may hold such data."""

    def __init__(self, device: GpuDevice, plan: Plan, cache_dir: Path | None, call: Call | None = None) -> None:
        self._device, self.plan, self.cache_dir, self._call = device, plan, cache_dir, call
        self.scratch_bytes, self.takes_numbers = plan.scratch_bytes, plan.takes_numbers

    @cached_property
    def _steps(self) -> FixedSteps:
        numbers: dict[int, int] = {}
        writer = StepWriter(self._device, lambda number: numbers.setdefault(int(number), len(numbers)))
        steps = writer.write(self.plan.steps)
        return FixedSteps(list(numbers), writer.kernels(self.cache_dir), steps)

    def launch(self, regions: Sequence[Region], scratch: Block, is_trial: bool = False) -> Completion:
        for block in filter(None, (block for block, _ in regions)):
            settle(block)
        if not self.plan.steps:
            return Finished(0)
        device, slots = self._device, [*regions, (scratch, 0)]
        if self.plan.reports:
            slots.append((device.allocate(STATUS.size), 0))
            device.upload(bytes(STATUS.size), slots[-1][0])
        completion = device.submit(
            self._steps, [(block.bindable if block else None, offset) for block, offset in slots]
        )
        if self.plan.reports and (call := self._call):
            # A call that comes this way has waited for Python already, so its error is not put off.
            Report(device, slots[-1][0], 1, lambda _, fault, value: raise_fault(call, fault, value)).settle()
        return completion
