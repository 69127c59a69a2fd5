"""Chains and compiled functions."""

from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import shunter
from tests.pipelines.plans import groups_of, whole

VARYING = {"x": {"dtype": "float32", "shape": ["batch", "length"]}}


def test_a_chain_gives_its_last_tensor(rt):
    a, b = whole(5, 7), whole(7, 3, seed=1)
    chain = rt.pipeline().matmul(rt.tensor(a), b).relu().softmax()
    assert_allclose(chain.execute().numpy(), softmax(np.maximum(a @ b, 0), axis=-1), rtol=1e-5, atol=1e-6)
    values, indices = chain.topk(k=1)()
    assert_array_equal(indices.numpy()[:, 0], np.maximum(a @ b, 0).argmax(-1))
    assert values.shape == (5, 1)


def test_a_chain_refuses_a_wrong_step_at_once_and_stays_whole(rt):
    chain = rt.pipeline().add(whole(2, 3), 1)
    with pytest.raises(shunter.ShapeError, match=r"step 1 \(matmul\).*2x3"):
        chain.matmul(whole(2, 3))
    with pytest.raises(AttributeError, match="softmax"):
        chain.sofmax()
    assert_array_equal(chain.negative().execute().numpy(), -(whole(2, 3) + 1))
    with pytest.raises(shunter.ShunterError, match="no step"):
        rt.pipeline().execute()


def test_a_function_is_traced_once_for_each_shape_and_plain_argument(rt):
    traces = []

    def function(x, factor=2):
        traces.append((x.shape, factor))
        return x * factor

    scale = rt.compile(function)
    for shape, keywords in [((2, 3), {}), ((2, 3), {}), ((4,), {}), ((2, 3), {"factor": 5}), ((4,), {})]:
        assert_array_equal(scale(whole(*shape), **keywords).numpy(), whole(*shape) * keywords.get("factor", 2))
    assert traces == [((2, 3), 2), ((4,), 2), ((2, 3), 5)]


def test_declared_inputs_are_traced_once_with_named_sizes(rt):
    shapes = []

    def function(x):
        shapes.append(x.shape)
        return (x + shunter.arange(x.shape[1], dtype="float32")).reshape((x.shape[1], -1))

    pipeline = rt.compile(function, inputs=VARYING)
    for batch, length in ((1, 1), (3, 7), (0, 2), (2, 300)):
        x = whole(batch, length)
        assert_array_equal(pipeline(x).numpy(), (x + np.arange(length, dtype="f4")).reshape(length, -1), strict=True)
    assert list(map(str, shapes)) == ["(batch, length)"]
    with pytest.raises(shunter.ShapeError, match="'x'"):
        pipeline(whole(3))
    with pytest.raises(shunter.DTypeError, match="float64"):
        pipeline(whole(3, 3, dtype="float64"))
    with pytest.raises(shunter.ShunterError, match="length changes from call to call"):
        rt.compile(lambda x: x[:, : int(x.shape[1] / 2)], inputs=VARYING)


def test_one_name_is_one_size(rt):
    inputs = {"a": {"shape": ["n"]}, "b": {"shape": ["n"]}}
    with pytest.raises(shunter.ShapeError, match=r"\bn\b"):
        rt.compile(lambda a, b: a + b, inputs=inputs)(whole(1), whole(4))


def test_it_returns_what_the_function_does(rt):
    pair = namedtuple("pair", "twice same")
    x = whole(4)
    result = rt.compile(lambda given: {"pair": pair(given["x"] * 2, given["x"]), "list": [None, 3]})({"x": x})
    assert result["list"] == [None, 3]
    assert_array_equal(result["pair"].twice.numpy(), x * 2)
    assert_array_equal(result["pair"].same.numpy(), x)


def test_a_later_write_to_a_captured_tensor_is_seen(rt):
    expected, x = whole(40, 33), whole(9, 40, seed=1)
    weights, array = rt.tensor(expected), np.zeros(33, np.float32)
    pipeline = rt.compile(lambda x: x @ weights + array)
    for row in range(5):  # also once the weights have been packed
        for _ in range(3):
            assert_array_equal(pipeline(x).numpy(), x @ expected + array)
        weights[row] = expected[row] = array[row] = row + 7


def test_results_belong_to_their_call(rt):
    weights, x = rt.tensor(whole(6)), rt.tensor(whole(6, seed=1))
    pipeline = rt.compile(lambda x: (y := x + 1, y, y[:2], x, weights, shunter.full((6,), 2)))
    first = pipeline(x)
    before = [np.array(result) for result in first]
    for written, result in enumerate(pipeline(x * 3)):
        result[0] = 50 + written
    for result, wanted in zip(first, before, strict=True):
        assert_array_equal(result.numpy(), wanted)
        result[0] = 99
    assert_array_equal(x.numpy(), whole(6, seed=1))
    assert_array_equal(weights.numpy(), whole(6))
    assert_array_equal(pipeline(x)[5].numpy(), np.full(6, 2))


@pytest.mark.parametrize("read", [lambda x: x.numpy(), lambda x: x.item(), bool, float, np.asarray])
def test_reading_while_tracing_is_refused(rt, read):
    with pytest.raises(shunter.ShunterError, match="trac"):
        rt.compile(lambda x: read(x + 1))(whole(1))
    assert_array_equal((rt.tensor([1.0]) + 1).numpy(), [2])  # and ops compute again


def test_a_wrong_step_is_named(rt):
    with pytest.raises(shunter.ShapeError, match=r"step 1 \(matmul"):
        rt.compile(lambda x: shunter.relu(x) @ whole(5, 2), inputs={"x": {"shape": [-1, 4]}})
    with pytest.raises(shunter.ShunterError, match=r"step 1: take.*7.* out of range"):
        rt.compile(lambda i: shunter.take(whole(3), i + 1))(np.array([6]))


@pytest.mark.parametrize(
    "index", [1, -1, np.s_[1:, ::-2], np.s_[..., None, 0], np.s_[:, [2, 0]], np.s_[None, -2, :, 1:3], np.s_[5:]]
)
def test_indexing_follows_numpy(rt, index):
    x = whole(3, 4, 5)
    assert_array_equal(rt.compile(lambda x: x[index])(x).numpy(), x[index], strict=True)


def test_adding_in_place_to_a_result_fuses(rt):
    def accumulate(x):
        total = x * 2
        total += x
        return total

    assert_array_equal(rt.compile(accumulate)(whole(5)).numpy(), 3 * whole(5))
    assert groups_of(rt.compile(accumulate), whole(5)) == ["multiply+add"]


def test_pipelines_inside_a_function_become_part_of_it(rt):
    compiled = rt.compile(lambda x: x + 1, inputs=VARYING)
    loaded = rt.load_pipeline(compiled.to_json())
    outer = rt.compile(lambda x: loaded(x=compiled(x) * 2)["output"])
    assert_array_equal(outer(whole(2, 3)).numpy(), (whole(2, 3) + 1) * 2 + 1)
    assert groups_of(outer, whole(2, 3)) == ["add+multiply+add"]


def test_threads_share_a_pipeline(rt):
    weights = rt.tensor(whole(64, 48))
    pipeline = rt.compile(lambda x: shunter.relu(x @ weights).sum(axis=1) - x.max(axis=1))

    def run(seed):
        x = whole(1 + seed % 5, 64, seed=seed)
        assert_array_equal(pipeline(x).numpy(), np.maximum(x @ whole(64, 48), 0).sum(1) - x.max(1))

    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(run, range(300)))) == 300


def test_a_pin_is_obeyed_or_refused(rt):
    def function(x):
        with rt.use("cpu/scalar"):
            pinned = x + 1
        return pinned, x * 2

    pipeline = rt.compile(function)
    assert pipeline(whole(4096))[0].backend == "cpu/scalar"
    with rt.use("cpu/scalar"):
        assert pipeline(whole(4096))[1].backend == "cpu/scalar"
    with rt.use("cpu/blas"), pytest.raises(shunter.BackendUnavailableError, match="cpu/blas"):
        pipeline(whole(4096))


@pytest.mark.parametrize("part", [slice(2), slice(-2, None), slice(20_000), slice(None, None, 20_000)])
def test_a_slice_of_a_varying_axis_is_right_at_every_length(rt, part):
    pipeline = rt.compile(lambda x: x[part][:, None], inputs={"x": {"shape": ["length", 2]}})
    for length in (1, 5, 20_001):
        assert_array_equal(pipeline(x := whole(length, 2)).numpy(), x[part][:, None], strict=True)


def test_a_varying_size_cannot_be_returned(rt):
    with pytest.raises(shunter.ArgumentError, match="batch changes from call to call"):
        rt.compile(lambda x: (x, x.shape), inputs=VARYING)


def test_a_captured_file_mapping_is_used_by_reference(rt, tmp_path):
    bias = np.memmap(tmp_path / "bias", np.float32, "w+", shape=2)
    pipeline = rt.compile(lambda x: x + bias, inputs={"x": {"shape": [2]}})
    bias[0] = 7
    assert pipeline([1, 1]).tolist() == [8, 1]


@pytest.mark.parametrize("loaded", [False, True])
def test_a_pipeline_within_another_takes_its_inputs_as_it_does_alone(rt, loaded):
    inner = rt.compile(lambda x: x * x, inputs={"x": {"dtype": "int32", "shape": [-1]}})
    outer = rt.compile(rt.load_pipeline(inner.to_json()).__call__ if loaded else inner.__call__)
    result = outer(np.array([100], np.int8))
    assert (result["output"] if loaded else result).tolist() == [10_000]
    with pytest.raises(shunter.DTypeError, match="input 'x': it is float32"):
        outer(whole(2))
    with pytest.raises(shunter.ShapeError, match="input 'x' has the shape"):
        outer(np.ones((2, 2), np.int32))


def test_a_pipeline_within_another_takes_lists(rt):
    inner = rt.compile(lambda x: x.sum())
    assert rt.compile(lambda x: x + inner([1.0, 2.0]))([1.0]).tolist() == [4]


def test_a_misspelt_selector_is_refused_when_the_graph_is_read(rt):
    steps = [{"op": "relu", "x": 1.0, "out": "y", "backend": "vulcan"}]
    with pytest.raises(shunter.ArgumentError, match=r"step 0 .*selector .*'vulcan'"):
        rt.load_pipeline({"version": 1, "steps": steps, "outputs": ["y"]})


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: x + shunter.slice(whole(512, 4), 0, 0, x.shape[1]),
        lambda x, y: x * x[:, 1:2],
        lambda x, y: x @ y,
        lambda x, y: x.reshape(-1, 4).reshape(x.shape),
        lambda x, y: x.reshape(-1, 4).reshape(x.shape[0], -1, 4),
        lambda x, y: shunter.attention(x, y, y),
    ],
)
def test_a_step_that_ties_two_sizes_leaves_the_others_apart(rt, step):
    def split_heads(x, y):
        h = step(x, y)
        return h.reshape(h.shape[0], h.shape[1], 2, 2)

    inputs = {"x": {"shape": ["batch", "length", 4]}, "y": {"shape": [-1, -1, 4]}}
    x, y = rt.tensor(whole(2, 3, 4)), rt.tensor(whole(2, 4, 4, seed=1))
    assert_allclose(rt.compile(split_heads, inputs)(x, y).numpy(), split_heads(x, y).numpy(), atol=1e-5, strict=True)
