"""Our own kernels, on any GPU."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from shunter import _native
from shunter._backends.gpu import (
    arg_fold,
    attention,
    chain,
    elementwise,
    folds,
    matmul,
    norm,
    quantized,
    scan,
    scatter,
    search,
    selection,
    softmax,
    take,
)
from shunter._backends.gpu.checks.planned import Origin, builds_of
from shunter._backends.gpu.checks.verdicts import Build
from shunter._backends.gpu.device import GpuDevice, GpuInfo
from shunter._backends.gpu.expansion import plan_steps
from shunter._backends.gpu.launch import PlannedKernel
from shunter._backends.gpu.matmul import Multiplier, Tiling
from shunter._backends.gpu.plan import Plan
from shunter._backends.gpu.threshold import Selection
from shunter._backends.interface import Backend, Kernel, Variant
from shunter._codegen import SHADERS
from shunter._dtypes import FLOAT32, FLOAT64, DType
from shunter._native import Reuse
from shunter._ops.along_axis import ArgReduction, FoldCall, Reduction, Scan, Softmax, SoftmaxCall, TopK, TopKCall
from shunter._ops.base import Call, Op
from shunter._ops.elementwise import Elementwise
from shunter._ops.fused import GroupCall, Map, MapFold, QuantizedMap, SearchCall, cost_of
from shunter._ops.gathering import Gather, Scatter, ScatterCall, Take
from shunter._ops.layers import AttentionCall, Norm, NormCall
from shunter._ops.matmul import MATMUL, MatmulCall
from shunter._ops.movement import Arange, Concat, Full
from shunter._ops.quantized import QuantizedCall, QuantizedMatmul
from shunter._scheduling import Schedule
from shunter._scheduling.lowering import expansion
from shunter._sizes.recording import pinned

_PLANNERS: dict[type[Op], Callable[[Plan, Any], None]] = {
    Elementwise: elementwise.plan_elementwise,
    Reduction: folds.plan_reduction,
    ArgReduction: arg_fold.plan_arg_reduction,
    Scan: scan.plan_scan,
    Softmax: softmax.plan_softmax,
    TopK: selection.plan_topk,
    Norm: norm.plan_norm,
    QuantizedMatmul: quantized.plan_quantized,
    QuantizedMap: quantized.plan_quantized,
    Take: take.plan_take,
    Gather: take.plan_gather,
    Scatter: scatter.plan_scatter,
    Concat: elementwise.plan_concat,
    Full: elementwise.plan_full,
    Arange: elementwise.plan_arange,
    Map: chain.plan_map,
    MapFold: folds.plan_map_fold,
}
# First guesses, by kind: float32 flops and bytes a second for each compute unit, and how many of those are usual.
_RATES = {"discrete": (300e9, 12e9, 40), "integrated": (60e9, 3e9, 16), "software": (1e9, 1e9, 2)}
_SLOWER_IN = {FLOAT32: 1, FLOAT64: 16}
_LAUNCH_SECONDS = 5e-6
_FLOPS_TO_SORT_ONE, _SELECTING_ROUNDS = 500, 4


def device_seconds(info: GpuInfo, dtype: DType, flops: float, moved_bytes: float, launches: int = 1) -> float:
    flop_rate, byte_rate, usual_units = _RATES[info.kind]
    computing = flops * _SLOWER_IN.get(dtype, 4) / flop_rate
    return launches * _LAUNCH_SECONDS + max(computing, moved_bytes / byte_rate) / (info.compute_units or usual_units)


def _sorting_seconds(info: GpuInfo, count: int, moved_bytes: int) -> float:
    return device_seconds(info, FLOAT32, _FLOPS_TO_SORT_ONE * count, moved_bytes, launches=8)


def _topk_seconds(info: GpuInfo, call: TopKCall) -> float:
    (x, *_), (axis,) = call.inputs, call.axes
    length, k = x.shape[axis], min(call.k, x.shape[axis])
    if not x.size or not k:
        return _LAUNCH_SECONDS
    chosen = Selection.of(Plan(info, ()), call.computed_in, x.size // length, length, k)
    if not chosen:
        return _sorting_seconds(info, x.size, call.bytes)
    # Each place is ranked once, and each line's group sorts its offers a few times.
    flops = 16 * x.size + _SELECTING_ROUNDS * _FLOPS_TO_SORT_ONE * chosen.group * (x.size // length)
    return device_seconds(info, FLOAT32, flops, call.bytes, launches=2 + bool(chosen.blocks))


def _has_kernel(info: GpuInfo, call: Call) -> bool:
    if isinstance(call, SoftmaxCall):
        return softmax.fits_the_kernel(Plan(info, call.inputs + call.outputs), call)
    if isinstance(call, NormCall):
        return norm.has_short_rows(Plan(info, call.inputs + call.outputs), call)
    if isinstance(core := call.core, QuantizedCall):
        return quantized.has_few_rows(Plan(info, core.inputs + core.outputs), core)
    return call.core.op is MATMUL or isinstance(call, AttentionCall) or isinstance(call.op, tuple(_PLANNERS))


def _steps_of(info: GpuInfo, call: Call) -> Schedule | None:
    """Those of the call's definition, if no kernel takes it. An empty result needs none."""
    if _has_kernel(info, call):
        return None
    return _expansion(pinned(call)) if call.outputs[0].size else Schedule(0, {}, (), ())


_expansion = lru_cache(maxsize=32)(expansion)  # a call is refused or not, estimated, and then planned


class TiledBackend(Backend):
    """An API that has kernels of its own adds them to `tilings`."""

    overhead_seconds = 8e-6  # of the host, for a call that native code repeats
    rule_rank = 1
    device: GpuDevice

    def __init__(self, device: GpuDevice, family: str = "tiled") -> None:
        self.name = f"{device.id}/{family}"
        self.device = device
        self.driver = f"{device.info.name} {device.info.driver} kernels {_native.KERNEL_VERSION} {_shader_version()}"
        self._efficiencies: dict[Variant, float] = {}

    def tilings(self, dtypes: tuple[DType, DType], computed_in: DType) -> Iterable[Tiling]:
        """For a matmul of operands with these dtypes."""
        return matmul.portable_tilings(computed_in)

    def describe(self) -> dict[str, Any]:
        fitting = (tiling for tiling in self.tilings((FLOAT32, FLOAT32), FLOAT32) if tiling.fits(self.device.info))
        sizes = [dict(tiling.constants) for tiling in sorted(fitting, key=lambda tiling: -tiling.efficiency)]
        tiles = dict.fromkeys((size["TILE_M"], size["TILE_N"]) for size in sizes)
        return {"preferred_tiles": [list(tile) for tile in tiles]} if tiles else {}

    def refusal(self, call: Call) -> str | None:
        if isinstance(call, AttentionCall) and not attention.attention_variants(self.device.info, call):
            return "q and k are too wide for the device's limits"
        dtypes = {layout.dtype for layout in call.inputs + call.outputs}
        if isinstance(call, GroupCall):
            dtypes |= {instruction.dtype for instruction in call.program}
        if not (isinstance(call.core, FoldCall) and call.core.fold.squares):  # a norm can do with float32
            dtypes.add(call.computed_in)
        if FLOAT64 in dtypes and "fp64" not in self.device.info.features:
            return "the device has no float64"
        steps = _steps_of(self.device.info, call)
        return next(filter(None, (self.refusal(node.call) for node in steps.nodes)), None) if steps else None

    def variants(self, call: Call, reuse: Reuse) -> Sequence[Variant]:
        call = call.core
        if isinstance(call, AttentionCall):
            return attention.attention_variants(self.device.info, call)
        if not isinstance(call, MatmulCall):
            return [Variant("groups")]
        info, (a, b) = self.device.info, call.inputs
        tilings = self.tilings((a.dtype, b.dtype), call.computed_in)
        offered = dict(matmul.matmul_variants(info, Plan(info, ()).group_size, call, tilings))
        self._efficiencies |= offered
        return list(offered)

    def estimate(self, call: Call, variant: Variant) -> float:
        info = self.device.info
        if isinstance(call, GroupCall):
            return self.estimate(call.core, variant) + self.seconds_beyond_core(call, variant)
        if steps := _steps_of(info, call):
            calls = [node.call for node in steps.nodes]
            seconds = sum(self.estimate(x, self._likeliest_variant(x)) - self.overhead_seconds for x in calls)
        elif isinstance(call, MatmulCall):
            flops, launches = matmul.matmul_work(info, call, variant)
            seconds = device_seconds(info, call.computed_in, flops / self._efficiencies[variant], call.bytes, launches)
        elif isinstance(call, AttentionCall):
            flops, launches = attention.attention_work(info, call, variant)
            seconds = device_seconds(info, call.computed_in, flops, call.bytes, launches)
        elif isinstance(call, TopKCall):
            seconds = _topk_seconds(info, call)
        elif isinstance(call, ScatterCall):
            seconds = _sorting_seconds(info, call.inputs[-2].size, call.bytes)
        else:
            seconds = device_seconds(info, call.computed_in, 8 * call.flops, call.bytes)
        return self.overhead_seconds + seconds

    def seconds_beyond_core(self, call: GroupCall, variant: Variant) -> float:
        info, size = self.device.info, math.prod(call.shape)
        if call.core.op is not MATMUL:
            return device_seconds(info, call.computed_in, 0, max(0, call.bytes - call.core.bytes), launches=0)
        program, moved = call.program, sum(x.nbytes for x in call.inputs[2:])
        launches = int(bool(program) and not matmul.has_epilogue(variant))
        moved += 2 * launches * call.core.outputs[0].nbytes
        seconds = device_seconds(info, call.computed_in, 8 * size * cost_of(program), moved, launches)
        if isinstance(call, SearchCall):
            seconds += _topk_seconds(info, call.topk)
        return seconds

    def _likeliest_variant(self, call: Call) -> Variant:
        """For a step of a definition, which is not measured by itself."""
        return min(self.variants(call, Reuse.FRESH), key=partial(self.estimate, call))

    def multiplier(self, matmul_call: Call, variant: Variant) -> Multiplier:
        return partial(matmul.multiply_in_tiles, variant, matmul_call.computed_in)

    def compile(self, call: Call, variant: Variant) -> Kernel:
        return self.compile_cached(call, variant, None)

    def compile_cached(self, call: Call, variant: Variant, cache_dir: Path | None) -> Kernel:
        return PlannedKernel(self.device, self.plan_of(call, variant), cache_dir, call)

    def plan_of(self, call: Call, variant: Variant) -> Plan:
        plan = Plan(self.device.info, call.inputs + call.outputs)
        if steps := _steps_of(plan.info, call):
            plan_steps(plan, steps, lambda step: self.plan_of(step, self._likeliest_variant(step)))
        elif isinstance(call, SearchCall):
            search.plan_search(plan, call, self.multiplier(call.core, variant))
        elif call.core.op is MATMUL:
            matmul.plan_matmul(plan, call, self.multiplier(call.core, variant))
        elif isinstance(call, AttentionCall):
            attention.plan_attention(plan, call, variant)
        else:
            next(_PLANNERS[kind] for kind in type(call.op).__mro__ if kind in _PLANNERS)(plan, call)
        return plan

    def builds(self, call: Call, variant: Variant, kernel: Kernel) -> Sequence[Build]:
        assert isinstance(kernel, PlannedKernel)
        multiplier = self.multiplier(call.core, variant) if call.core.op is MATMUL else None
        return builds_of(Origin(self.device, kernel.plan, multiplier, self.driver, kernel.cache_dir))


@cache
def _shader_version() -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for path in sorted(SHADERS.glob("*/*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
