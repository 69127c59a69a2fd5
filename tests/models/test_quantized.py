"""Quantized models run on the int8 kernels, and their sums are exact."""

import numpy as np
import pytest

from tests.conformance import images
from tests.models.making import checked, model_of, normal
from tests.pipelines.plans import plan_of


def extreme(dtype, *shape, seed=0):
    """Mostly the ends of the range, whose products overflow 16 bits in pairs."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).choice([limits.min, limits.max, limits.max, 5], shape).astype(dtype)


def products_of(pipeline, *inputs):
    actions = plan_of(pipeline, *inputs)["actions"]
    return {x["dtype"] for x in actions if x["group"].startswith(("matmul", "convolve"))}


@pytest.mark.parametrize("right", ["int8", "uint8"])
@pytest.mark.parametrize("left", ["int8", "uint8"])
def test_matmul_integer_is_exact(rt, left, right):
    text = f"({left}[n, 300] a, {left} za) => (int32[n, 70] y) {{ y = MatMulInteger(a, b, za, zb) }}"
    a, b, zb = extreme(left, 9, 300), extreme(right, 300, 70, seed=1), extreme(right, 70, seed=2)
    pipeline = rt.load_pipeline(model_of(text, b=b, zb=zb).SerializeToString())
    wanted = (a.astype(int) - 100) @ (b.astype(int) - zb)
    np.testing.assert_array_equal(pipeline(a=a, za=np.array(100, left))["y"].numpy(), wanted)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_conv_integer_is_exact_and_pads_with_the_zero_point(rt, groups):
    text = f"""(uint8[1, 8, h, w] x, uint8 zx) => (int32[1, 8, a, b] y) {{
        y = ConvInteger<pads = [1, 1, 1, 1], group = {groups}>(x, w, zx, zw)
    }}"""
    x, w, zw = extreme("uint8", 1, 8, 6, 7), extreme("uint8", 8, 8 // groups, 3, 3, seed=1), extreme("uint8", 8, seed=2)
    pipeline = rt.load_pipeline(model_of(text, w=w, zw=zw).SerializeToString())
    wanted = images.conv(x.astype(int) - 9, w.astype(int) - zw[:, None, None, None], padding=1, groups=groups).values
    np.testing.assert_array_equal(pipeline(x=x, zx=np.array(9, "uint8"))["y"].numpy(), wanted)


@pytest.mark.parametrize("terms", [33_025, 33_026])
@pytest.mark.parametrize(("product", "ones"), [("MatMul", ""), ("Gemm", ""), ("Conv", ", 1")])
def test_a_long_sum_of_dequantized_values_does_not_wrap(rt, product, ones, terms):
    text = f"""(uint8[1, {terms}{ones}] x) => (float[1, 1{ones}] y) {{
        a = DequantizeLinear(x, scale) b = DequantizeLinear(w, scale) y = {product}(a, b)
    }}"""
    w = np.full((1, terms, 1) if ones else (terms, 1), 255, "uint8")
    pipeline = rt.load_pipeline(model_of(text, w=w, scale=np.float32(0.5)).SerializeToString())
    np.testing.assert_allclose(pipeline(w if ones else w.T)["y"].numpy(), terms * 127.5**2, 1e-5)


def test_dynamic_quantization(rt):
    text = """(float[n, 64] x) => (float[n, 48] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        floats = Cast<to = 1>(sums)
        y = Mul(floats, scale)
    }"""
    model = model_of(text, w=(normal(64, 48) * 15).clip(-63, 63).astype("int8"))  # ONNX Runtime's own sums may saturate
    pipeline = checked(rt, model, {"x": normal(7, 64)}, {"x": abs(normal(1, 64))}, {"x": np.zeros((2, 64), "f")})
    assert pipeline(normal(0, 64))["y"].shape == (0, 48)
    assert products_of(pipeline, normal(7, 64)) == {"int32"}


def test_quantize_dequantize_pairs_around_a_convolution_and_a_matmul(rt):
    text = """(float[n, 4, 6, 6] x) => (float[n, 8, 6, 6] image, float[n, 10] y) {
        q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis = 0>(filters, scales)
        image = Conv<pads = [1, 1, 1, 1]>(d, w, bias)
        rows = Flatten(x)
        q2 = QuantizeLinear(rows, scale, zero) d2 = DequantizeLinear(q2, scale, zero)
        w2 = DequantizeLinear<axis = 0>(matrix, more_scales)
        y = Gemm<transB = 1>(d2, w2)
    }"""
    weights = {"filters": extreme("int8", 8, 4, 3, 3), "matrix": extreme("int8", 10, 144), "bias": normal(8)}
    scales = {"scales": abs(normal(8)) / 100, "more_scales": abs(normal(10)) / 100, "scale": np.float32(0.02)}
    model = model_of(text, **weights, **scales, zero=np.uint8(120))
    pipeline = checked(rt, model, {"x": normal(3, 4, 6, 6)}, tolerance=1e-4)
    assert products_of(pipeline, normal(3, 4, 6, 6)) == {"int32"}
