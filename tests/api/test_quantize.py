"""What `quantize` makes of a matrix, and where its result may go."""

import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import shunter
from tests.conformance.quantized import bound_of, matrix_in, weights

X = weights(3, 70, seed=1)


@pytest.fixture
def rt():
    with shunter.Runtime(backend="cpu", tuning="frozen") as runtime:
        yield runtime


def check_product(result, x, q):
    assert (abs(result.numpy() - x @ matrix_in(q).T) <= bound_of(x, q)).all()


def test_sixteen_bits_are_the_nearest_bfloat16():
    w = np.random.default_rng(0).integers(0, 2**32, (50, 999), np.uint32)
    w[:, ::2] = w[:, ::2] >> 16 << 16 | 0x8000  # ties
    w = np.where(abs(w.view("float32")) > 3.38e38, np.float32(-np.inf), w.view("float32"))
    with np.errstate(invalid="ignore"):
        wanted = w.astype(ml_dtypes.bfloat16).astype("float32")
    assert_array_equal(shunter.quantize(w, 16).dequantize().numpy(), wanted, strict=True)
    assert_array_equal(shunter.quantize(wanted, 16).dequantize().numpy(), wanted)


@pytest.mark.parametrize(("bits", "share"), [(8, 1 / 250), (4, 1 / 8)])
@pytest.mark.parametrize("group", [8, 32, 128])
def test_each_weight_is_within_a_share_of_its_groups_largest(bits, share, group):
    generator = np.random.default_rng(0)
    sizes = np.repeat(10 ** generator.uniform(-33, 33, (90, 3)), 128, 1)
    kinds = [weights(90, 384), generator.uniform(-1, 1, (90, 384)), generator.integers(-1, 2, (90, 384))]
    for w in (*kinds, *(each * sizes for each in kinds), kinds[0] * 3e-4, np.zeros((90, 384)), np.ones((90, 384))):
        w = w.astype("float32")
        errors = abs(shunter.quantize(w, bits, group).dequantize().numpy() - w.astype("float64"))
        assert (errors.reshape(-1, group) <= share * abs(w).reshape(-1, group).max(1, keepdims=True)).all()


def test_four_bits_fit_better_than_a_scale_from_the_largest():
    w = weights(200, 256)
    groups = w.reshape(-1, 32)
    scales = np.take_along_axis(groups, abs(groups).argmax(1, keepdims=True), 1) / -8
    plain = np.clip(np.rint(groups / scales), -8, 7) * scales - groups
    assert np.square(shunter.quantize(w, 4).dequantize().numpy() - w).sum() < 0.95 * np.square(plain).sum()


@pytest.mark.parametrize(("bits", "size"), [(16, 64), (8, 34), (4, 18)])
def test_its_members(bits, size):
    q = shunter.quantize(weights(48, 96), bits)
    assert (q.shape, q.T.shape, q.T.T.shape, q.nbytes) == ((48, 96), (96, 48), (48, 96), 48 * 3 * size)
    assert_array_equal(q.T.dequantize().numpy(), matrix_in(q).T)
    for twin in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert_array_equal(twin.dequantize().numpy(), matrix_in(q))


def test_any_kind_of_matrix_gives_the_same_and_is_not_kept(rt):
    w = np.random.default_rng(0).integers(-9, 9, (20, 70))
    wanted = matrix_in(shunter.quantize(w.astype("float32")))
    for given in (w, w.tolist(), np.asfortranarray(w, "float16"), torch.tensor(w), rt.tensor(w.T).T, w.astype(">f8")):
        assert_array_equal(matrix_in(shunter.quantize(given)), wanted)
    q = shunter.quantize(tensor := rt.tensor(w, "float32"))
    tensor[:] = 0
    assert_array_equal(q.dequantize().numpy(), wanted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, np.nan]],), r"w\[0, 1\] is nan, which 8 bits cannot hold"),
        ((np.pad([[np.inf]], ((9000, 0), (40, 0))), 4), r"w\[9000, 40\] is inf"),
        ((np.array([[3e38]]), 4), "scale the matrix down"),
        ((np.array([[1e39]]), 16), "scale the matrix down"),
        ((X, 3), "bits must be 16, 8 or 4, not 3"),
        ((X, 4.5), "bits must be a whole number"),
        ((X, 8, 0), "group must be 8, 16 or a multiple of 32"),
        ((X, 8, 24), "not 24"),
        ((X[0],), "must be a matrix"),
        ((X.astype(complex),), "real numbers"),
    ],
)
def test_what_cannot_be_quantized_is_refused(arguments, message):
    with pytest.raises(shunter.ShunterError, match=f"quantize: .*{message}"):
        shunter.quantize(*arguments)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, q: x @ q,
        lambda x, q: q @ x,
        lambda x, q: q[0],
        lambda x, q: shunter.matmul(q, x),
        lambda x, q: shunter.matmul(x, q.T, transpose_a=True),
        lambda x, q: shunter.matmul(x, q.T, dtype="float64"),
        lambda x, q: shunter.take(q, [0], axis=1),
        lambda x, q: shunter.take(q.T, [0]),
        lambda x, q: shunter.add(x, q),
        lambda x, q: np.asarray(q),
    ],
)
def test_other_uses_are_refused_with_the_way_out(rt, use):
    x, q = rt.tensor(weights(32, 32)), shunter.quantize(weights(32, 32))
    for function in (use, rt.compile(use)):
        with pytest.raises(shunter.ShunterError, match=r"q\.dequantize\(\)"):
            function(x, q)


def test_sizes_that_differ_are_named(rt):
    with pytest.raises(shunter.ShapeError, match="the last size of a must be 64"):
        rt.tensor(X) @ shunter.quantize(weights(5, 64)).T


def test_every_way_to_multiply(rt):
    q, x = shunter.quantize(rt.tensor(weights(20, 70)), 4), rt.tensor(X)
    results = [x @ q.T, X @ q.T, X.tolist() @ q.T, shunter.matmul(x, q.T, out=rt.zeros((3, 20)))]
    results += [rt.pipeline().matmul(x, q, transpose_b=True).execute(), rt.compile(lambda x, w: x @ w.T)(x, q)]
    results += [shunter.default_runtime().tensor(X) @ q.T, x.to_device("cpu") @ q.T]
    for result in results:
        check_product(result, X, q)
    assert rt.explain("matmul", x, q.T).backend == results[0].backend


def test_a_compiled_function_follows_the_name_that_holds_it(rt):
    held = {"q": shunter.quantize(weights(20, 70))}
    product = rt.compile(lambda x: x @ held["q"].T)
    check_product(product(X), X, held["q"])
    held["q"] = shunter.quantize(weights(20, 70, seed=9))
    check_product(product(X), X, held["q"])


def tied(rt, bits):
    q = shunter.quantize(weights(40, 70), bits)
    return q, rt.compile(lambda ids: shunter.take(q, ids) @ q.T, {"ids": {"dtype": "int64", "shape": [-1]}})


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_tied_weights_are_saved_once(rt, tmp_path, bits):
    q, pipeline = tied(rt, bits)
    pipeline.save(path := tmp_path / "tied.safetensors")
    assert path.stat().st_size < q.nbytes + 1500
    for loaded in (rt.load_pipeline(path), rt.load_pipeline(pipeline.to_json())):
        for ids in ([3], [0, 39, -2, 7, 7]):
            check_product(loaded(ids=ids)["output"], matrix_in(q)[ids], q)


def test_a_saved_pipeline_of_version_2_opens(rt):
    """It takes rows of w, and multiplies by it, at each number of bits."""
    w = np.resize(np.float32([-8, 0, 4, -2, 1]), (17, 35))
    outputs = rt.load_pipeline(Path(__file__).with_name("quantized-v2.safetensors"))(
        ids=[16, 1], x=np.ones((1, 35), "f")
    )
    for bits in (16, 8, 4):
        np.testing.assert_allclose(outputs[f"rows{bits}"].numpy(), w[[16, 1]], atol=8 / 250)
        np.testing.assert_allclose(outputs[f"sums{bits}"].numpy(), [w.sum(1)], atol=35 * 8 / 250)


@pytest.mark.parametrize(
    ("old", "new"), [('"rows": 40', '"rows": 49'), ('"width": 70', '"width": 97'), ('"bits": 4', '"bits": 8')]
)
def test_a_step_whose_format_is_not_that_of_its_tensors_is_refused(rt, old, new):
    text = tied(rt, 4)[1].to_json().replace(":", ": ").replace(":  ", ": ")
    for changed in (text.replace(old, new, 1), new.join(text.rsplit(old, 1))):
        with pytest.raises(shunter.ShapeError, match="is held as"):
            rt.load_pipeline(changed)


@pytest.mark.parametrize("bits", [16, 4])
def test_dequantize_takes_little_more_than_its_result(bits):
    with shunter.Runtime(backend="cpu", memory_limit="28MiB") as rt:
        q = shunter.quantize(rt.tensor(weights(2000, 1600)), bits)
        assert_array_equal(q.dequantize().numpy(), matrix_in(q))
