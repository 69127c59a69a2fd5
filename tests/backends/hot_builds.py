"""The builds that large calls launch on a card, as the planners give them."""

import os
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends.gpu.device import GpuInfo
from shunter._backends.gpu.tiled import TiledBackend
from shunter._native import Reuse
from tests.cuda import shim
from tests.cuda.shim.machine import Machine

CARD = GpuInfo(
    name="a card",
    vendor="",
    kind="discrete",
    driver="",
    uuid="",
    memory_bytes=16 << 30,
    compute_units=80,
    max_workgroup=1024,
    max_workgroup_count=2**31 - 1,
    local_memory_bytes=48 << 10,
    warp_size=32,
    max_buffer_bytes=4 << 30,
    max_binding_bytes=4 << 30,
    features=("fp16", "fp64", "int8", "tensor_cores"),
)
_SQUARE, _ROW = (1024, 1024), (1024,)


def _attention(queries, width):
    return shunter.attention, (8, queries, width), (8, 512, width), (8, 512, width)


def _quantized(bits):
    return lambda x: x @ _matrix(bits).T, (1, 1024)


@cache
def _matrix(bits):
    return shunter.quantize(np.ones(_SQUARE, np.float32), bits)


# A function and its operands' shapes, by a name that begins with the kernel.
CALLS = {
    "map": (lambda x, y: x + y, _SQUARE, _ROW),
    "chain": (lambda x, y, bias: shunter.gelu(x + bias) * y, _SQUARE, _SQUARE, _ROW),
    "fold": (lambda x: x.sum(1), _SQUARE),
    "fold fused": (lambda x, y: (x * y).sum(1), _SQUARE, _SQUARE),
    "softmax": (shunter.softmax, _SQUARE),
    "norm": (shunter.layer_norm, _SQUARE, _ROW, _ROW),
    "matmul": (lambda a, b: a @ b, _SQUARE, _SQUARE),
    "matmul fused": (lambda a, b, bias: shunter.relu(a @ b + bias), _SQUARE, _SQUARE, _ROW),
    "matvec along k": (lambda x, w: x @ w.T, (1, 1024), _SQUARE),
    "matvec along k, 8 rows, fused": (lambda x, w, bias: shunter.relu(x @ w.T + bias), (8, 1024), _SQUARE, _ROW),
    "matvec across k": (lambda x, w: x @ w, (1, 1024), _SQUARE),
    "matvec across k, 4 rows": (lambda x, w: x @ w, (4, 1024), _SQUARE),
    **{f"quantized_matvec {bits}": _quantized(bits) for bits in (4, 8, 16)},
    **{f"attention {width}": _attention(512, width) for width in (64, 128)},
    "attention 128, masked": (*_attention(512, 128), (512, 512)),
    "attention 128, one query": _attention(1, 128),
}


@cache
def call_of(name, dtype):
    """As a pipeline offers it to a card, which refuses it so that nothing runs."""
    (function, *shapes), offered = CALLS[name], []

    def refusal(backend, call):
        offered.append(call)
        return "it is only planned"

    with (
        shim.runtime_on(shim.open_shim(Machine()), backend="cuda:0/tiled", cache_dir=os.devnull) as rt,
        patch.object(TiledBackend, "refusal", refusal),
        pytest.raises(shunter.BackendUnavailableError),
    ):
        rt.compile(function)(*(np.zeros(shape, dtype) for shape in shapes))
    return offered[0]


def specs_of(backend_type, name, dtype):
    """Of the named kernel, in every variant that the tuner may choose."""
    backend, call = backend_type(SimpleNamespace(id="card:0", info=CARD)), call_of(name, dtype)
    if backend.refusal(call):
        return []
    kernels = {"matmul": ("matmul", "sgemm", "wmma")}.get(name.split()[0], name.split()[:1])
    plans = [backend.compile(call, variant).plan for variant in backend.variants(call, Reuse.FRESH)]
    return list(dict.fromkeys(step.spec for plan in plans for step in plan.steps if step.spec.source.kernel in kernels))
