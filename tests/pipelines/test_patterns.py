"""Layers that are spelled out run as one kernel, and give what the spelling gives."""

import math

import numpy as np
import pytest

import shunter as s
from tests.pipelines.plans import groups_of

RANDOM = np.random.default_rng(0)
X, W, B = (RANDOM.standard_normal(shape, np.float32) for shape in ((3, 5, 16), (16,), (16,)))
Q, K, V = RANDOM.standard_normal((3, 2, 3, 7, 8), np.float32)
SHOWN = RANDOM.random((2, 1, 7, 7)) < 0.7
SHOWN[0, 0, 2] = SHOWN[1, 0, 6] = False
LEAST, ROOT = float(np.finfo(np.float32).min), math.sqrt(2 / math.pi)


def groups_after_check(rt, function, *inputs):
    pipeline, tensors = rt.compile(function), list(map(rt.tensor, inputs))
    np.testing.assert_allclose(pipeline(*inputs).numpy(), function(*tensors).numpy(), rtol=1e-5, atol=2e-6, strict=True)
    return groups_of(pipeline, *inputs)


def centred(x):
    return x - x.mean(-1, keepdims=True)


ONE_KERNEL = {
    "gelu": [
        lambda x: x * (s.erf(x / 1.4142135381698608) + 1) * 0.5,
        lambda x: (0.5 * x) * (1 + s.erf(0.7071067811865476 * x)),
        lambda x: x * (0.5 + 0.5 * s.erf(x / math.sqrt(2))),
        lambda x: 0.5 * x * (1 + s.tanh(ROOT * (x + 0.044715 * x**3))),
        lambda x: 0.5 * x * (1 + s.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
    ],
    "silu": [lambda x: x * s.sigmoid(x), lambda x: s.sigmoid(x) * x],
    "layer_norm": [
        lambda x: centred(x) / s.sqrt((centred(x) ** 2).mean(-1, keepdims=True) + 1e-5) * W + B,
        lambda x: B + W * (centred(x) * s.rsqrt(s.var(x, -1, keepdims=True) + 1e-12)),
        lambda x: centred(x) * (s.square(centred(x)).sum(-1)[..., None] / 16 + 0.1) ** -0.5 + B,
    ],
    "rms_norm": [lambda x: W * (x * s.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6))],
    "softmax": [lambda x: (e := s.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True)],
}


@pytest.mark.parametrize(("op", "function"), [(op, each) for op, spellings in ONE_KERNEL.items() for each in spellings])
def test_a_spelling_is_recognized(rt, op, function):
    assert groups_after_check(rt, function, X) == [op]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (s.erf(x / 1.4143) + 1) * 0.5,
        lambda x: x * (s.erf(x / math.sqrt(2)) + 1) * 0.501,
        lambda x: x * s.sigmoid(x * 1.702),
        lambda x: x.mT[:, :5] * s.sigmoid(x[..., :5]),
        lambda x: centred(x) / s.sqrt((centred(x) ** 2).mean(1, keepdims=True) + 1e-5),
        lambda x: x * s.rsqrt((x * x).sum(-1, keepdims=True) / 15),
        lambda x: (y := x[0, :, :5]) / s.sqrt((y * y).mean(-1)),
        lambda x: (e := s.exp(x - x.max(1, keepdims=True))) / e.sum(2, keepdims=True),
    ],
)
def test_what_is_only_like_one_is_left_alone(rt, function):
    assert not {*ONE_KERNEL} & {name for group in groups_after_check(rt, function, X) for name in group.split("+")}


def without_nan(weights):
    return s.where(s.isnan(weights), 0, weights)


def in_one_batch(q, k, v, shown):
    scores = (q.reshape(6, 7, 8) @ k.reshape(6, 7, 8).mT).reshape(2, 3, 7, 7) + s.where(shown, 0.0, LEAST)
    return s.softmax(scores.reshape(6, 7, 7)) @ v.reshape(6, 7, 8)


ATTENTIONS = {
    "unmasked": lambda q, k, v, shown: s.softmax(q @ k.mT / math.sqrt(8)) @ v,
    "least added, which leaves an even mix": lambda q, k, v, shown: (
        s.softmax(q @ k.mT * 0.3 + s.where(shown, 0.0, LEAST)) @ v
    ),
    "-inf added, which gives NaN": lambda q, k, v, shown: (
        s.softmax(s.where(shown, 0.0, -math.inf) + (q * 0.3) @ k.mT) @ v
    ),
    "NaN replaced": lambda q, k, v, shown: (
        without_nan(s.softmax((q * 0.6) @ (k.mT * 0.6) + s.where(shown, 0.0, -math.inf))) @ v
    ),
    "filled with the least": lambda q, k, v, shown: s.softmax(s.where(~shown, LEAST, q @ k.mT / 3)) @ v,
    "filled with -1e9": lambda q, k, v, shown: s.softmax(s.where(shown, q @ k.mT * 40, -1e9)) @ v,
    "filled with -inf": lambda q, k, v, shown: (
        s.softmax(s.where(shown, s.matmul(q, k, transpose_b=True), -math.inf)) @ v
    ),
    "two masks": lambda q, k, v, shown: (
        s.softmax(s.where(shown, q @ k.mT, LEAST) + s.where(shown[..., :1, :], 0.0, LEAST)) @ v
    ),
    "scaled after the mask": lambda q, k, v, shown: s.softmax((q @ k.mT + s.where(shown, 0.0, -3.0)) / 4) @ v,
    "reshaped on the way": in_one_batch,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_keeps_its_wholly_masked_rows(rt, name):
    groups = groups_after_check(rt, ATTENTIONS[name], Q, K, V, SHOWN)
    assert "attention" in groups
    assert not any("matmul" in group or "softmax" in group for group in groups)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, shown: (weights := s.softmax(q @ k.mT)) @ v + weights[..., :1],
        lambda q, k, v, shown: s.softmax(q @ k.mT, -2) @ v,
        lambda q, k, v, shown: s.softmax(q @ k.mT).mT @ v,
        lambda q, k, v, shown: s.softmax((q @ k.mT).mT) @ v,
        lambda q, k, v, shown: s.softmax(s.where(shown, q @ k.mT, -5.0)) @ v,
    ],
)
def test_what_is_not_attention_is_left_alone(rt, function):
    assert "attention" not in groups_after_check(rt, function, Q, K, V, SHOWN)


def test_elementwise_ops_on_a_reshaped_product_fuse_with_it(rt):
    weights = RANDOM.standard_normal((16, 16), np.float32)
    groups = groups_after_check(rt, lambda x: s.relu((x.reshape(-1, 16) @ weights).reshape(3, 5, 16) + B + x), X)
    assert groups == ["matmul+add+add+relu"]
