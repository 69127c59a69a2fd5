"""Constant weights of few bits stay that narrow, and are multiplied as floats unless the model allows less."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import shunter
from tests.models.making import checked, model_of, normal
from tests.pipelines.plans import groups_of

K, N = 200, 150
X = normal(5, K) / 10


def integers(low, high, dtype, *shape):
    return np.random.default_rng(len(shape)).integers(low, high, shape).astype(dtype)


def check_it_is_narrow(pipeline, bits, group):
    """Its terms, with their padding; a scale and a zero point for each group; and a bias."""
    held = sum(x._layout.nbytes for x in pipeline._latest().refs)
    assert K * N * bits / 8 <= held <= 160 * (256 * bits / 8 + 8 * 256 / group + 4)


def nbits_model(bits=4, block=32, zeros=None, more="", kind="float", g_idx=None):
    groups, dtype = -(-K // block), "float32" if kind == "float" else kind
    constants = {
        "w": integers(0, 256, "uint8", N, groups, block * bits // 8),
        "scales": (normal(N * groups, seed=1) / 2**bits).astype(dtype),
        "bias": normal(N, seed=2).astype(dtype),
    }
    if zeros == "packed":
        constants["zeros"] = integers(0, 256, "uint8", N, -(-groups * bits // 8))
    elif zeros:
        constants["zeros"] = (normal(N, groups, seed=3) + 2 ** (bits - 1)).astype(dtype)
    constants |= {} if g_idx is None else {"g_idx": g_idx.astype("int32")}
    optional = ", ".join(name if name in constants else '""' for name in ("zeros", "g_idx"))
    text = f"""({kind}[n, {K}] x) => ({kind}[n, {N}] y) {{
        y = com.microsoft.MatMulNBits<K = {K}, N = {N}, bits = {bits}, block_size = {block}{more}>
            (x, w, scales, {optional}, bias)
    }}"""
    model = model_of(text, **constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("block", [16, 32, 128])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, None), (8, "packed"), (2, None), (2, "packed")]
)
def test_matmul_nbits(rt, bits, block, zeros):
    pipeline = checked(rt, nbits_model(bits, block, zeros), {"x": X}, {"x": X[:1]})
    assert any(group.startswith("quantized_matmul") for group in groups_of(pipeline, X))
    check_it_is_narrow(pipeline, max(bits, 4), block)


def test_matmul_nbits_in_float16(rt):
    checked(rt, nbits_model(zeros="packed", kind="float16"), {"x": X.astype("float16")}, tolerance=2e-3)


def test_matmul_nbits_may_round_only_at_its_accuracy_level(rt):
    exact = checked(rt, nbits_model(more=", accuracy_level = 1"), {"x": X})
    rounding = rt.load_pipeline(nbits_model(more=", accuracy_level = 4").SerializeToString())
    assert '"rounds":true' in rounding.to_json().replace(" ", "")
    np.testing.assert_allclose(rounding(X)["y"].numpy(), exact(X)["y"].numpy(), atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"g_idx": np.arange(K) % 7}, "g_idx reorders"), ({"more": ", weight_prepacked = 1"}, "not prepacked")],
)
def test_forms_of_matmul_nbits_that_are_refused(rt, options, message):
    with pytest.raises(shunter.ShunterError, match=message):
        rt.load_pipeline(nbits_model(**options).SerializeToString())


RANGES = {"int8": (-128, 128), "uint8": (0, 256), ml_dtypes.int4: (-8, 8), ml_dtypes.uint4: (0, 16)}
PRODUCTS = {  # Each with whether its weights are [N, K].
    "y = MatMul(x, floats)": False,
    "y = Gemm<transB = 1, alpha = 0.5>(x, floats)": True,
    "turned = Transpose(floats) y = MatMul(x, turned)": True,
}


@pytest.mark.parametrize("dtype", RANGES)
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("scaled", "is_narrow"),
    [("all", True), ("columns", True), ("32", True), ("16", True), ("256", True), ("24", False), ("terms", False)],
)
def test_a_dequantized_constant(rt, dtype, product, has_zeros, scaled, is_narrow):
    turned, block = PRODUCTS[product], int(scaled) if scaled.isdigit() else 0
    order = slice(None, None, -1 if turned else 1)
    shape = (-(-K // block), N)[order] if block else {"all": (), "columns": (N,), "terms": (K,)}[scaled]
    constants = {"w": integers(*RANGES[dtype], dtype, *(K, N)[order]), "scale": normal(*shape, seed=1) / 200}
    constants |= {"zero": integers(*RANGES[dtype], dtype, *shape)} if has_zeros else {}
    axis = int(turned != (scaled == "columns"))
    text = f"""(float[n, {K}] x) => (float[n, {N}] y) {{
        floats = DequantizeLinear<axis = {axis}, block_size = {block}>({", ".join(constants)}) {product}
    }}"""
    pipeline = checked(rt, model_of(text, opset=21, **constants), {"x": X})
    if is_narrow:
        check_it_is_narrow(pipeline, 8 if dtype in ("int8", "uint8") else 4, block or K)


def test_four_bits_go_only_to_dequantize(rt):
    text = "(float[2] x) => (float[2] y) { q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero) }"
    model = model_of(text, opset=21, scale=np.float32(1), zero=np.array(0, ml_dtypes.int4))
    with pytest.raises(shunter.ShunterError, match="'zero' has 4 bits"):
        rt.load_pipeline(model.SerializeToString())


def test_bfloat16_weights_take_two_bytes(rt):
    w = normal(K, N).astype(ml_dtypes.bfloat16)
    text = f"(float[n, {K}] x) => (float[n, {N}] y) {{ floats = Cast<to = 1>(w) y = MatMul(x, floats) }}"
    pipeline = checked(rt, model_of(text, w=w), {"x": X})
    check_it_is_narrow(pipeline, 16, K)


def test_weights_at_their_zero_point_give_zero_whatever_the_accuracy_level(rt):
    model = nbits_model(zeros="packed", more=", accuracy_level = 4")
    for x in (x for x in model.graph.initializer if x.name in ("w", "zeros", "bias")):
        x.raw_data = bytes(len(x.raw_data))
    np.testing.assert_array_equal(rt.load_pipeline(model.SerializeToString())(X)["y"].numpy(), 0)


def test_an_infinite_input_beside_zero_points(rt):
    text = (
        f"(float[n, {K}] x) => (float[n, {N}] y) {{ floats = DequantizeLinear(w, scale, zero) y = MatMul(x, floats) }}"
    )
    model = model_of(text, w=integers(0, 256, "uint8", K, N), scale=np.float32(0.01), zero=np.uint8(30))
    checked(rt, model, {"x": np.where(np.arange(K) == 7, np.float32(np.inf), X)})


@pytest.mark.parametrize(("shape", "block"), [((6, N), 32), ((8, N), 32), ((N, 7), 32), ((K - 1,), 0)])
def test_scales_of_the_wrong_shape_are_refused(rt, shape, block):
    text = f"""(float[n, {K}] x) => (float[n, {N}] y) {{
        floats = DequantizeLinear<axis = 0, block_size = {block}>(w, scale) y = MatMul(x, floats)
    }}"""
    model = model_of(text, opset=21, w=np.ones((K, N), "int8"), scale=normal(*shape))
    with pytest.raises(shunter.ShapeError, match=r"DequantizeLinear\): its scale is .*, and must be"):
        rt.load_pipeline(model.SerializeToString())
