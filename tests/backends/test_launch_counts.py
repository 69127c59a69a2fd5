"""How many launches the large calls along an axis take, on the limits of real cards. Nothing is compiled or run."""

import math
from types import SimpleNamespace

import pytest

from shunter._backends.gpu.device import GpuDevice, GpuInfo
from shunter._backends.gpu.tiled import TiledBackend
from shunter._backends.interface import Card
from shunter._dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT8
from shunter._layout import dense
from shunter._ops import OPS
from shunter._ops.base import Instruction
from shunter._ops.fused import MAP_FOLD, MATMUL_TOPK
from tests.cuda import shim
from tests.cuda.shim.machine import Machine

GIB, MILLION = 2**30, 2**20


def card(name, memory, units, shared, binding, groups=2**31 - 1):
    features = ("fp16", "fp64", "int8")
    return GpuInfo(name, "", "discrete", "", "", memory, units, 1024, groups, shared, 32, memory, binding, features)


CARDS = {
    "H100": card("H100", 80 * GIB, 132, 48 << 10, 80 * GIB),
    "T4": card("T4", 15 * GIB, 40, 48 << 10, 15 * GIB),
    "RX 6600 through Vulkan": card("RX 6600", 8 * GIB, 0, 64 << 10, 4 * GIB - 1, groups=2**22),
}
LINES = [(32, 50257), (32, MILLION), (32, 1_000_003), (1, 50_000_017), (4096, 4096), (100_003, 77), (3000, 9001)]


def device_of(info):
    return GpuDevice("cuda:0", SimpleNamespace(info=info), Card(info.memory_bytes))


@pytest.fixture(params=CARDS)
def tiled(request):
    return TiledBackend(device_of(CARDS[request.param]))


def call_of(name, *layouts, **options):
    op = OPS[name].plain
    inputs, bound = op.bind((), dict(zip(op.operands + op.optional_operands, layouts, strict=False)) | options)
    return op.describe(inputs, op.settle(bound))


def search(queries, rows, k, extra=None):
    inputs, program = [dense(FLOAT32, (queries, 384)), dense(FLOAT32, (rows, 384))], ()
    if extra == "bias":
        inputs, program = [*inputs, dense(FLOAT32, (rows,))], (Instruction("add", (0, 1), FLOAT32),)
    if extra == "mask":
        inputs.append(dense(BOOL, (rows,)))
    return MATMUL_TOPK.describe(
        tuple(inputs), ("search", program, (False, True, FLOAT32), k, True, extra == "mask", False)
    )


def plans(backend, call):
    return [backend.compile(call, variant).plan for variant in backend.variants(call, False)]


def launches(backend, call):
    return max(len(plan.steps) for plan in plans(backend, call))


@pytest.mark.parametrize("op", ["sum", "prod", "mean", "norm", "max", "argmax", "argmin", "softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, FLOAT64, INT8], ids=str)
def test_a_reduction_or_a_softmax_takes_two(tiled, op, dtype):
    for shape in LINES:
        for axis in (0, 1) if "softmax" in op else (0, 1, None):
            assert launches(tiled, call_of(op, dense(dtype, shape), axis=axis)) <= 2, (shape, axis)


@pytest.mark.parametrize("op", ["sum", "mean", "norm", "max"])
def test_elementwise_ops_and_a_reduction_take_two(tiled, op):
    program = (Instruction("multiply", (0, 1), FLOAT32),)
    for shape in ((4096, 4096), (32, 1_000_003)):
        for other in (shape, shape[1:]):
            for axis in (0, 1, None):
                inputs = dense(FLOAT32, shape), dense(FLOAT32, other)
                call = MAP_FOLD.describe(inputs, ("group", shape, program, op, (axis, False)))
                assert launches(tiled, call) <= 2, (shape, other, axis)


@pytest.mark.parametrize("op", ["sum", "argmax", "softmax"])
def test_short_lines_take_one(tiled, op):
    for shape in ((1, 1000), (4096, 4096), (100_003, 77)):
        assert launches(tiled, call_of(op, dense(FLOAT32, shape), axis=1)) == 1


@pytest.mark.parametrize(("op", "options"), [("sum", {}), ("argmax", {}), ("softmax", {}), ("topk", {"k": 10})])
def test_few_launches_still_fill_the_card(op, options):
    info = CARDS["H100"]
    (plan,) = plans(TiledBackend(device_of(info)), call_of(op, dense(FLOAT32, (32, MILLION)), axis=1, **options))
    assert plan.steps[0].groups >= 3 * info.compute_units


@pytest.mark.parametrize("k", [1, 10, 100, 256, 1000])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, FLOAT64, INT8], ids=str)
def test_topk_takes_three(tiled, k, dtype):
    for shape in LINES:
        for masks in ([], [dense(BOOL, shape[1:])]):
            call = call_of("topk", dense(dtype, shape), *masks, k=min(k, shape[1]))
            assert launches(tiled, call) <= 3, shape


@pytest.fixture(scope="module")
def cuda_backends():
    machine = Machine()
    shim.open_shim(machine)
    return machine.modules


@pytest.mark.parametrize("family", ["tiled", "cublas"])
@pytest.mark.parametrize("extra", [None, "bias", "mask"])
def test_a_search_takes_six(tiled, cuda_backends, family, extra):
    backend = tiled
    if family == "cublas":
        backend = cuda_backends["blas"].CublasBackend(tiled.device, SimpleNamespace(version=0))
    for queries, rows in ((32, MILLION), (32, 1_000_003), (1, MILLION), (1, 1_000_003)):
        for k in (10, 256):
            assert launches(backend, search(queries, rows, k, extra)) <= 6, (queries, rows, k)


@pytest.mark.parametrize("k", [10, 1000, 5000])
def test_a_large_search_has_little_scratch(tiled, k):
    call = search(128, MILLION, k)
    assert math.prod(call.shape) * FLOAT32.itemsize == GIB // 2
    variant = tiled.variants(call, False)[0]
    assert tiled.compile(call, variant).scratch_bytes <= min(384 << 20, tiled.device.info.memory_bytes // 16)
