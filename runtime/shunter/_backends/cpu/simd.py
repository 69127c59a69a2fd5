"""Our own kernels, for one instruction set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from shunter import _native
from shunter._backends.cpu import along_axis, attention, elementwise, matmul, movement, norm, search
from shunter._backends.cpu.panels import PanelForm
from shunter._backends.cpu.steps import PlanWriter
from shunter._backends.cpu.target import CALL_SECONDS, Target
from shunter._backends.interface import (
    Backend,
    Completion,
    Device,
    Finished,
    Kernel,
    Packing,
    Region,
    Variant,
)
from shunter._backends.planning import raise_fault
from shunter._errors import LimitError
from shunter._ops.along_axis import ArgReduction, Reduction, Softmax, TopK
from shunter._ops.base import Call, Op
from shunter._ops.elementwise import Elementwise
from shunter._ops.fused import MATMUL_TOPK, Map, MapFold
from shunter._ops.layers import ATTENTION, Norm
from shunter._ops.matmul import MATMUL
from shunter._ops.movement import Arange, Concat, Full, Take
from shunter._profiling.clock import system_clock

_PLANNERS: dict[type[Op], Callable[[PlanWriter, Call], None]] = {
    Elementwise: elementwise.plan_elementwise,
    Map: elementwise.plan_map,
    MapFold: along_axis.plan_map_fold,
    Reduction: along_axis.plan_reduction,
    ArgReduction: along_axis.plan_arg_reduction,
    Softmax: along_axis.plan_softmax,
    TopK: along_axis.plan_topk,
    Norm: norm.plan_norm,
    Take: movement.plan_take,
    Concat: movement.plan_concat,
    Full: movement.plan_full,
    Arange: movement.plan_arange,
}
_WORTH_COMPARING = 1.5  # times the best estimate
_KEEPS_GIL_SECONDS = 10e-6
_MOST_TEMPORARY_BYTES = 2**60


class SimdBackend(Backend):
    overhead_seconds = CALL_SECONDS

    def __init__(self, device: Device, target: Target, machine: str) -> None:
        self.name = f"{device.id}/{target.isa.name}"
        self.device = device
        self.driver = f"{machine} kernels {_native.KERNEL_VERSION}"
        self.rule_rank = 1 + target.isa.bits
        self.target = target

    def variants(self, call: Call, reused: bool) -> Sequence[Variant]:
        seconds = {}
        for method in self._methods(call, reused):
            work = self._work(call, method)
            fastest = sorted((self.target.seconds(*work, threads), threads) for threads in self.target.thread_counts())
            for estimate, threads in fastest[:3]:
                if estimate <= _WORTH_COMPARING * fastest[0][0]:
                    seconds[replace(method, settings=(*method.settings, ("threads", threads)))] = estimate
        best = min(seconds.values())
        return [variant for variant, estimate in seconds.items() if estimate <= _WORTH_COMPARING * best]

    def _methods(self, call: Call, reused: bool) -> Iterable[Variant]:
        """Without a thread count."""
        if call.op is MATMUL_TOPK:
            return search.search_variants(self.target, call, reused)
        if call.core.op is MATMUL:
            return matmul.matmul_variants(self.target, call.core, reused)
        return attention.attention_variants(self.target, call) if call.op is ATTENTION else [Variant("blocks")]

    def estimate(self, call: Call, variant: Variant) -> float:
        return self.target.seconds(*self._work(call, variant), variant["threads"])

    def _work(self, call: Call, variant: Variant) -> tuple[float, float]:
        if variant.method == search.SCREENED:
            return search.screened_work(self.target, call)
        if (core := call.core).op is MATMUL:
            after = (call.flops - core.flops) / self.target.isa.lanes(call.computed_in)
            return matmul.matmul_work(self.target, core, variant) + after, call.bytes
        if call.op is ATTENTION:
            return attention.attention_work(self.target, call, variant)
        passes = 4 if isinstance(call.op, Softmax) else 1
        loads_and_stores = call.bytes / call.computed_in.itemsize
        return (passes * call.flops + loads_and_stores) / self.target.isa.lanes(call.computed_in), call.bytes

    def plan(self, call: Call, variant: Variant) -> PlanWriter:
        beside = (search.sketch_layout(self.target, call),) if variant.method == search.SCREENED else ()
        plan = PlanWriter(self.target, variant["threads"], call.inputs + beside + call.outputs)
        if call.op is MATMUL_TOPK:
            search.plan_search(plan, call, variant)
        elif call.core.op is MATMUL:
            matmul.plan_matmul(plan, call, variant)
        elif call.op is ATTENTION:
            attention.plan_attention(plan, call, variant)
        else:
            next(_PLANNERS[kind] for kind in type(call.op).__mro__ if kind in _PLANNERS)(plan, call)
        if plan.temporary_bytes > _MOST_TEMPORARY_BYTES:
            raise LimitError(f"{call.label}: needs {plan.temporary_bytes} bytes of scratch")
        return plan

    def plan_packing(self, call: Call, variant: Variant) -> tuple[PlanWriter, PanelForm]:
        if variant.method == search.SCREENED:
            return search.plan_sketching(self.target, call)
        return matmul.plan_packing(self.target, call.core, variant)

    def compile(self, call: Call, variant: Variant) -> Kernel:
        plan = self.plan(call, variant)
        kernel = self.load(call, plan, plan.threads > 1 or self.estimate(call, variant) > _KEEPS_GIL_SECONDS)
        if variant.packs:
            packer, form = self.plan_packing(call, variant)
            kernel.packing = Packing(form, form.size, self.load(call, packer, releases_gil=True), form.is_sketch)
        return kernel

    def load(self, call: Call, plan: PlanWriter, releases_gil: bool) -> Kernel:
        program = _native.Program(self.target.isa.name, plan.words(), system_clock().native, releases_gil)
        return _NativeKernel(call, program)


class _NativeKernel(Kernel):
    program: _native.Program

    def __init__(self, call: Call, program: _native.Program) -> None:
        self._call = call
        self.program = program
        self.scratch_bytes = program.scratch_bytes

    def launch(self, regions: Sequence[Region], scratch: Any, is_trial: bool = False) -> Completion:
        fault, value, ticks = self.program.run(regions, scratch, is_trial)
        raise_fault(self._call, fault, value)
        return Finished(ticks)
