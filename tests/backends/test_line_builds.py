"""What real compilers make of the kernels that large calls along an axis launch: no spills, and loads of quads."""

import re
from functools import partial

import pytest

from shunter._backends.gpu.tiled import TiledBackend
from shunter._dtypes import BOOL, FLOAT16, FLOAT32
from shunter._layout import dense
from shunter._ops.base import Instruction
from shunter._ops.fused import MAP_FOLD
from tests.backends import radv
from tests.backends.test_launch_counts import CARDS, MILLION, call_of, device_of, plans
from tests.backends.test_spills import spills_in, stack_bytes
from tests.cuda.cubins import real_compiler


def fused_mean(x):
    program = (Instruction("multiply", (0, 1), x.dtype),)
    return MAP_FOLD.describe((x, x), ("group", x.shape, program, "mean", (1, False)))


CALLS = {
    **{op: partial(call_of, op, axis=1) for op in ("sum", "mean", "norm", "max", "argmax", "softmax", "log_softmax")},
    "fused mean": fused_mean,
    "topk": partial(call_of, "topk", k=10),
    "topk of 1000, masked": lambda x: call_of("topk", x, dense(BOOL, x.shape[1:]), k=1000),
    "topk of many lines": lambda x: call_of("topk", dense(x.dtype, (4096, 1024)), k=10),
    "layer_norm": lambda x: call_of("layer_norm", dense(x.dtype, (4096, 4096)), *[dense(x.dtype, (4096,))] * 2),
}


def specs_of(name, dtype):
    (plan,) = plans(TiledBackend(device_of(CARDS["H100"])), CALLS[name](dense(dtype, (32, MILLION))))
    return [step.spec for step in plan.steps]


@pytest.fixture(scope="module")
def specs():
    return list(dict.fromkeys(spec for name in CALLS for dtype in (FLOAT32, FLOAT16) for spec in specs_of(name, dtype)))


@pytest.fixture(scope="module")
def compiler():
    return real_compiler()


@pytest.mark.parametrize("target", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
def test_none_uses_the_stack_on_nvidia(compiler, specs, target):
    assert [spec for spec in specs if stack_bytes(compiler.compile_kernel(spec, target))] == []


def test_none_spills_on_amd(specs):
    spills = map(spills_in, radv.statistics_of(specs))
    assert [(each, spec) for spec, each in zip(specs, spills, strict=True) if each] == []


@pytest.mark.parametrize("name", CALLS)
def test_the_first_launch_loads_128_bits_at_a_time(compiler, name):
    ptx = compiler.compile_kernel(specs_of(name, FLOAT32)[0], "compute_80").decode()
    assert re.search(r"ld\.global\S*\.v4\.[bsuf]32", ptx)
