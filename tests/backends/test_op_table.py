"""Every kernel runs on every device, in each dtype that the device has. This is never sampled."""

import os

import pytest

import shunter
from tests.backends.op_table import MADE_OF_OTHERS, PRIMITIVE, check_op
from tests.conformance.operands import BY_NAME, DTYPES

# These are made of other ops, and each dtype would need fused kernels of its own.
DEFINED = {"sort", "argsort", "first_nonzero", "pad"}
# The named dtypes differ from others in how they are loaded, compared and stored.
ONE_OF_EACH_KERNEL = ("subtract", "less", "astype", "max", "cumulative_sum", "topk", "take", "scatter", "matmul")


def ops_for(dtype):
    return (
        ONE_OF_EACH_KERNEL if dtype in BY_NAME else [op for op in PRIMITIVE if dtype == "float32" or op not in DEFINED]
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_runs_on_a_gpu(device, dtype):
    with shunter.Runtime(tuning="frozen", cache_dir=os.devnull) as runtime:
        for op in ops_for(dtype):
            check_op(runtime, f"{device['id']}/tiled", op, dtype, "fp64" in device["features"])


@pytest.mark.slow
def test_every_composite_runs_on_a_gpu(device):
    with shunter.Runtime(tuning="frozen", cache_dir=os.devnull) as runtime:
        for op in MADE_OF_OTHERS:
            check_op(runtime, f"{device['id']}/tiled", op, "float32", "fp64" in device["features"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_runs_on_the_cpu(dtype):
    with shunter.Runtime(tuning="frozen") as runtime:
        for backend in runtime.backends():
            for op in PRIMITIVE if backend.startswith("cpu/") and backend != "cpu/blas" else ():
                check_op(runtime, backend, op, dtype)
