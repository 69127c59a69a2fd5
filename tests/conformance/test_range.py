"""Results that fit their dtype, of values whose sums or squares do not."""

import os
from dataclasses import replace
from decimal import Decimal, localcontext

import numpy as np
import pytest

import shunter
from tests.conformance.operands import LAYOUTS, values
from tests.conformance.reference import REFERENCES

# Of float32 and float64: near the largest; where squares overflow; ordinary; where they lose digits, or vanish.
SCALES = {"float32": [1e37, 1e20, 1, 1e-21, 1e-30, 0], "float64": [1e307, 1e160, 1, 1e-160, 1e-300, 0]}


def rows_of_every_scale(length, dtype):
    scales = np.array(SCALES[dtype])[:, None]
    return ((values((len(scales), length), "float64").clip(-9, 9) + 6) * scales).astype(dtype)


def exactly(op, row, eps=0):
    with localcontext(prec=800):
        x = [Decimal(float(value)) for value in row]
        mean = sum(x) / len(x)
        if op in ("mean", "norm"):
            return float(mean if op == "mean" else sum(value * value for value in x).sqrt())
        x = [value - mean for value in x] if op == "layer_norm" else x
        deviation = (sum(value * value for value in x) / len(x) + Decimal(eps)).sqrt()
        return [float(value / deviation) for value in x]


@pytest.mark.parametrize("dtype", SCALES)
def test_the_references_agree_with_exact_arithmetic(dtype):
    x = rows_of_every_scale(5, dtype)[:-1]
    for op in ("mean", "norm"):
        np.testing.assert_allclose(REFERENCES[op](x, 1).values, [exactly(op, row) for row in x], rtol=1e-15)
    for op in ("layer_norm", "rms_norm"):
        for eps in (0, 1e-5):
            expected = [exactly(op, row, eps) for row in x]
            np.testing.assert_allclose(REFERENCES[op](x, eps=eps).values, expected, rtol=1e-13)


@pytest.mark.parametrize("scale", [1e200, 1e-200, 1e307, 2.0**-1074])
def test_the_norm_of_3_and_4_is_5_at_any_scale(backend, scale):
    x = np.array([3, 4]) * scale
    assert REFERENCES["norm"](x).values == pytest.approx(5 * scale, rel=1e-15, abs=0)
    backend.check("norm", x)


@pytest.mark.parametrize("op", ["mean", "norm"])
@pytest.mark.parametrize("dtype", SCALES)
def test_lines_of_every_scale_side_by_side(backend, op, dtype):
    for length in (1, 7, 100, 4100):
        x = rows_of_every_scale(length, dtype) / (1 if op == "mean" else 100)
        backend.check(op, x, axis=1)
        backend.check(op, np.tile(x.T, 3), axis=0)
    backend.check(op, LAYOUTS["padded"](x.reshape(6, 41, 100)), axis=(1, 2))
    backend.check(op, LAYOUTS["stepped"](x))


@pytest.mark.parametrize("dtype", ["float16", *SCALES])
def test_the_largest_and_least_values(backend, dtype):
    limits = np.finfo(dtype)
    for length in (2, 3, 37, 5001):
        largest = np.full(length, limits.max, dtype)
        backend.check("mean", largest)
        backend.check("mean", largest * np.resize(np.array([1, 1, -1], dtype), length))
        backend.check("mean", np.full(length, 16 * limits.tiny, dtype))
        backend.check("norm", largest / 128)
        backend.check("norm", np.full(length, limits.tiny, dtype))
        for op in ("layer_norm", "rms_norm"):
            backend.check(op, largest)


@pytest.mark.parametrize("op", ["mean", "norm"])
def test_infinity_and_nan_beside_huge_values(backend, op):
    rows = [[1e308, 1e308, last, other] for last in (np.inf, -np.inf, np.nan) for other in (1e-300, np.inf)]
    backend.check(op, np.array(rows), axis=1)


@pytest.mark.parametrize(("op", "dtype"), [("mean", "float32"), ("mean", "float64"), ("norm", "float64")])
def test_fused_with_the_ops_before(backend, op, dtype):
    top = 125 if dtype == "float32" else 1021
    scales = (2.0 ** np.array([top, 0, -top + 20, top]))[:, None].astype(dtype)

    def function(x, scales):
        return getattr(shunter, op)(x * scales, axis=1)

    for length in (32, 16384):
        x = np.full((4, length), 5, dtype)
        if op == "norm":
            x[:] = 0
            x[:, :9] = x[:, -16:] = 1
        backend.check_group(f"multiply+{op}", function, (x, scales), 5 * scales[:, 0])


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", SCALES)
def test_normalizing_rows_of_every_scale(backend, op, dtype):
    for length in (5, 70, 17_000):
        x = rows_of_every_scale(length, dtype)
        for eps in (1e-5, 0, 1e-60 if dtype == "float32" else 1e-320):
            backend.check(op, x if eps else x[:-1], eps=eps)


def test_a_float32_norm_on_a_gpu_without_float64(backend, monkeypatch):
    if backend.name.startswith("cpu") or not backend.has_every_op:
        pytest.skip("it is no GPU with every op")
    with shunter.Runtime(tuning="off", cache_dir=os.devnull) as rt:
        rt._engine.hardware.drivers = backend.runtime._engine.hardware.drivers
        device = rt._engine.dispatcher.select(backend.name)[0].device
        features = tuple(name for name in device.info.features if name != "fp64")
        monkeypatch.setattr(device, "info", replace(device.info, features=features))
        for length in (2, 4100):
            x = rows_of_every_scale(length, "float32") / 100
            for array in (x, (x[2:3] * 300).astype("float16")):
                expected = REFERENCES["norm"](array, 1)
                with rt.use(backend.name):
                    assert not expected.fault_in(shunter.norm(rt.tensor(array), 1).numpy())
                    assert not expected.fault_in(rt.compile(lambda x: shunter.norm(-x, 1))(array).numpy())


@pytest.mark.parametrize("dtype", SCALES)
def test_a_constant_row_gives_zeros_however_small_eps_is(backend, dtype):
    backend.check("layer_norm", np.full((2, 37), np.finfo(dtype).max / 64, dtype), eps=1e-300)
