"""Every op runs in float32 on every device, and in each other dtype that the device has. This is never sampled."""

import os

import pytest

import shunter
from shunter._ops import OPS
from tests.backends.op_table import check_op
from tests.conformance.operands import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_runs_on_a_gpu(device, dtype):
    with shunter.Runtime(tuning="frozen", cache_dir=os.devnull) as runtime:
        for op in OPS:
            check_op(runtime, f"{device['id']}/tiled", op, dtype, "fp64" in device["features"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_runs_on_the_cpu(dtype):
    with shunter.Runtime(tuning="frozen") as runtime:
        for backend in runtime.backends():
            for op in OPS if backend.startswith("cpu/") and backend != "cpu/blas" else ():
                check_op(runtime, backend, op, dtype)
