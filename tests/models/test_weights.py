"""A model's weights are held once, and whatever needs the original still gets it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shunter
from tests.drivers import missing
from tests.export.programs import answers, build
from tests.models.making import checked, dense_layer, model_of, normal
from tests.pipelines.plans import variants_of

X = normal(9, 520)
CONV = "(float[n, 70, h, w] x) => (float[n, 90, a, b] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
BYTES = "(int8[n, 1101] x) => (int32[n, 300] y) { y = MatMulInteger(x, w) }"
TRANSPOSED = "(float[n, 520] x) => (float[n, 300] y) { y = Gemm<transB = 1>(x, w) }"
MODELS = {
    "matmul": (lambda: dense_layer(520, 300), X),
    "transposed": (lambda: model_of(TRANSPOSED, w=normal(300, 520)), X),
    "conv": (lambda: model_of(CONV, w=normal(90, 70, 3, 3)), normal(2, 70, 5, 6)),
    "int8": (lambda: model_of(BYTES, w=(normal(1101, 300) * 40).astype("int8")), (normal(9, 1101) * 9).astype("int8")),
}


def used_bytes(rt):
    rt.synchronize()
    return rt._engine.hardware.host.pool.used_bytes


@pytest.mark.parametrize("kind", MODELS)
def test_the_packed_form_replaces_the_original(rt, kind, tmp_path):
    make, x = MODELS[kind]
    model = make()
    pipeline = checked(rt, model, *({"x": x[:rows]} for rows in (len(x), 1, 2, len(x))), tolerance=2e-4)
    size = len(model.graph.initializer[0].raw_data)
    assert size < used_bytes(rt) < 1.2 * size
    assert "packed" in variants_of(pipeline, x)

    pipeline.save(tmp_path / "model.safetensors")
    assert used_bytes(rt) < 1.2 * size
    wanted, saved = pipeline(x)["y"].numpy(), rt.load_pipeline(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(saved(x)["y"].numpy(), wanted)
    assert used_bytes(rt) < 2.5 * size
    with rt.use("cpu/scalar"):
        np.testing.assert_allclose(pipeline(x)["y"].numpy(), wanted, atol=2e-4)
    np.testing.assert_array_equal(pipeline(x)["y"].numpy(), wanted)


def test_tied_weights_are_one_tensor_and_are_not_packed(rt):
    text = (
        "(int64[n] ids) => (float[n, 2000] y) { rows = Gather(w, ids) turned = Transpose(w) y = MatMul(rows, turned) }"
    )
    pipeline = checked(rt, model_of(text, w=normal(2000, 64)), *[{"ids": np.arange(40)}] * 3, tolerance=2e-4)
    assert used_bytes(rt) < 1.1 * 2000 * 64 * 4
    assert pipeline


def test_first_calls_on_several_threads(rt):
    pipeline, wanted = (
        rt.load_pipeline(dense_layer(520, 300).SerializeToString()),
        checked(rt, dense_layer(520, 300))(X),
    )
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(lambda rows: pipeline(X[:rows])["y"].numpy(), [9, 3, 1, 9, 5, 2] * 3):
            np.testing.assert_allclose(result, wanted["y"].numpy()[: len(result)], atol=2e-4)


@pytest.mark.parametrize("selector", ["cpu/blas", "vulkan", "opencl"])
def test_another_backend_gets_the_original_back(selector):
    with shunter.Runtime(tuning="frozen") as rt:
        if not any(name.startswith(selector) for name in rt.backends()):
            missing(selector, "a device")
        with rt.use("cpu"):
            pipeline = checked(rt, model_of(TRANSPOSED, w=normal(300, 520)), {"x": X}, tolerance=2e-4)
            wanted = pipeline(X)["y"].numpy()
        for each in (selector, "cpu"):
            with rt.use(each):
                result = pipeline(X)["y"]
            assert result.backend.startswith(each)
            np.testing.assert_allclose(result.numpy(), wanted, atol=2e-4)


@pytest.mark.parametrize(
    "options", [{"target": "c"}, pytest.param({"target": "elf", "mode": "runtime"}, marks=pytest.mark.slow)]
)
def test_a_model_of_images_is_exported(rt, tmp_path, options):
    text = """(float[n, 20, 9, 8] x) => (float[n, 24, 4, 4] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w, bias) b = Relu(a) c = Conv<group = 24, pads = [1, 1, 1, 1]>(b, own)
        d = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
        y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(d)
    }"""
    model, x = model_of(text, w=normal(24, 20, 3, 3) / 9, bias=normal(24), own=normal(24, 1, 3, 3)), normal(2, 20, 9, 8)
    pipeline = checked(rt, model, {"x": x})
    (result,) = answers(build(pipeline, tmp_path, shapes={"x": x.shape}, **options), [x], [("float32", (2, 24, 4, 4))])
    np.testing.assert_allclose(result, pipeline(x)["y"].numpy(), atol=2e-5)
