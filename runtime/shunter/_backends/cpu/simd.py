"""Our own kernels, for one instruction set. They are planned in native/planning."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from shunter import _native
from shunter._backends.cpu.panels import PanelForm
from shunter._backends.cpu.problems import problem_words
from shunter._backends.cpu.target import Target
from shunter._backends.interface import Backend, Completion, Device, Finished, Kernel, Packing, Region, Variant
from shunter._backends.planning import raise_fault
from shunter._errors import LimitError
from shunter._native import Reuse
from shunter._ops.base import Call
from shunter._ops.fused import SearchCall
from shunter._profiling.clock import system_clock

_WORTH_COMPARING = 1.5  # times the best estimate
_TRANSPOSED = "-transposed"


class SimdBackend(Backend):
    overhead_seconds = _native.CALL_SECONDS
    runs_in_process = True

    def __init__(self, device: Device, target: Target, machine: str) -> None:
        self.name = f"{device.id}/{target.isa.name}"
        self.device = device
        self.driver = f"{machine} kernels {_native.KERNEL_VERSION}"
        self.rule_rank = 1 + target.isa.bits
        self.target = target
        self.planner = target.planner()
        self._one_thread = replace(target, threads=1).planner()

    def variants(self, call: Call, reuse: Reuse) -> Sequence[Variant]:
        found = self.planner.variants(_problem(call), reuse, _WORTH_COMPARING)
        return [_variant(x.method, x.transposed, x.depth, x.columns, x.threads, x.packs) for x in found]

    def estimate(self, call: Call, variant: Variant) -> float:
        return self.planner.estimate(_problem(call), native_variant(variant))

    def plan(self, call: Call, variant: Variant) -> Sequence[int]:
        try:
            return self.planner.plan(_problem(call), native_variant(variant))
        except _native.OverLimit as error:
            raise LimitError(str(error)) from None

    def packed_form(self, call: Call, variant: Variant) -> PanelForm:
        return PanelForm(*self.planner.packed_form(_problem(call), native_variant(variant)))

    def compile(self, call: Call, variant: Variant) -> Kernel:
        kernel = self.load(call, self.plan(call, variant), self.estimate(call, variant), variant["threads"])
        if variant.packs:
            kernel.packing = self.packing(self.packed_form(call, variant))
        return kernel

    def packing(self, form: PanelForm, is_awaited: bool = False) -> Packing:
        """Unless a call waits for it, it takes one thread, and leaves the pool to the calls that go on meanwhile."""
        packer = self.load(None, (self.planner if is_awaited else self._one_thread).plan_packing(form), math.inf, 1)
        return Packing(form, form.size, packer, bool(form.is_sketch))

    def load(self, call: Call | None, plan: Sequence[int], seconds: float, threads: int) -> Kernel:
        return _NativeKernel(call, _native.Program(self.target.isa.name, plan, system_clock().native, seconds, threads))


def screening_obstacle(call: SearchCall) -> str:
    """Why it cannot be screened, even if its table is reused; or nothing."""
    return _problem(call).screening_obstacle()


@lru_cache(maxsize=16)  # each backend asks about the same call several times
def _problem(call: Call) -> _native.Problem:
    return _native.Problem(problem_words(call))


@lru_cache(maxsize=1024)
def _variant(method: str, transposed: bool, depth: int, columns: int, threads: int, packs: bool) -> Variant:
    blocks = (("depth", depth), ("columns", columns)) if depth else ()
    name = method + _TRANSPOSED if transposed else method
    return Variant(name, (*blocks, ("threads", threads)), packs)


@lru_cache(maxsize=1024)
def native_variant(variant: Variant) -> _native.Variant:
    method = variant.method.removesuffix(_TRANSPOSED)
    return _native.Variant(method, method != variant.method, **dict(variant.settings))


class _NativeKernel(Kernel):
    program: _native.Program

    def __init__(self, call: Call | None, program: _native.Program) -> None:
        self._call = call
        self.program = program
        self.scratch_bytes = program.scratch_bytes

    def launch(self, regions: Sequence[Region], scratch: Any, is_trial: bool = False) -> Completion:
        fault, value, ticks = self.program.run(regions, scratch, is_trial)
        raise_fault(self._call, fault, value)
        return Finished(ticks)
