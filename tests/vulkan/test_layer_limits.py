"""Attention and the norms are cut to fit a device's limits, and attention's plans stay small at any length."""

import numpy as np
import pytest

import shunter
from shunter._backends.gpu import attention
from shunter._backends.gpu.plan import Plan
from shunter._dtypes import FLOAT32, FLOAT64
from shunter._layout import dense, strided
from shunter._ops.layers import ATTENTION
from tests.conformance.test_layers import mask_of, qkv, unit
from tests.vulkan.test_limits import LIMITS, subject_on

_LONG = dense(FLOAT32, (16_384, 64))


@pytest.fixture(scope="module", params=["binding range", "group count"])
def limited(request, device):
    yield from subject_on(device, LIMITS[request.param] | LIMITS["workgroup size"])


@pytest.fixture(scope="module")
def small_groups(device):
    yield from subject_on(device, LIMITS["workgroup size"])


def test_attention(limited):
    limited.check("attention", *qkv((2,), 150, 170, 32), mask_of((150, 170)), causal=True)
    limited.check("attention", *qkv((), 20, 600, 32), mask_of(600))


def test_norms(limited):
    limited.check("layer_norm", unit((70, 384)), unit(384, seed=1), unit(384, seed=2))
    limited.check("rms_norm", unit((2, 9001)), unit(9001, seed=1))


@pytest.mark.parametrize("queries", [2, 20])
def test_keys_past_the_loop_limit(small_groups, queries):
    q, k, v = qkv((), queries, 3000, 40, 32)
    v[::2] = np.nan  # which takes the kernel through its longest loops
    v[-1, 0] = np.inf
    small_groups.check("attention", q, k, v, np.arange(3000) % 2 == 1)


def test_causal_keys_past_the_loop_limit(small_groups):
    small_groups.check("attention", *qkv((), 700, 700, 64, 8), causal=True)


def test_a_width_past_the_loop_limit_is_refused(rt):
    with pytest.raises(shunter.BackendUnavailableError, match="too wide"):
        shunter.attention(*map(rt.tensor, qkv((), 2, 2, 10_000, 1)))


def plans_for(device, inputs):
    call = ATTENTION.describe(inputs, (False, None))
    for variant in attention.attention_variants(device.info, call):
        plan = Plan(device.info, call.inputs + call.outputs)
        attention.plan_attention(plan, call, variant)
        yield variant.method, plan


@pytest.mark.parametrize("masks", [(), (strided(FLOAT64, (16_384, 16_384), (0, 8)),)])
def test_a_long_attention_takes_tall_tiles_and_little_memory(device, masks):
    ((method, plan),) = plans_for(device, (_LONG, _LONG, _LONG, *masks))
    assert method == "64x64"
    assert plan.temporary_bytes <= 16 << 20
