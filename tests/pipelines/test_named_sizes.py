"""With named sizes, a compiled function gives what the eager one gives for those shapes, or refuses."""

import itertools

import numpy as np
import pytest

import shunter
from tests.pipelines.plans import whole

TWO_NAMES = {"a": {"shape": ["capacity", 4]}, "b": {"shape": ["length", 4]}}


def count_of(size):
    return shunter.full((size,), 1.0).sum()


def cached_mean(cache, ids):
    y = cache[: ids.shape[0]]
    return y.sum(0) / count_of(y.shape[0])


def every_form(rt, function, inputs):
    compiled = rt.compile(function, inputs)
    loaded = rt.load_pipeline(compiled.to_json())
    return [
        compiled,
        lambda *args: loaded(*args)["output"],
        lambda *args: rt.compile(lambda a, b: compiled(a, b))(*args),
        lambda *args: rt.compile(lambda a, b: loaded(a, b)["output"], inputs)(*args),
    ]


def test_the_start_of_a_cache_is_as_long_as_was_asked(rt):
    for f in every_form(rt, cached_mean, TWO_NAMES):
        assert f(np.ones((8, 4), "f4"), np.ones((3, 4), "f4")).tolist() == [1] * 4
        with pytest.raises(shunter.ShapeError):
            f(np.ones((2, 4), "f4"), np.ones((3, 4), "f4"))


@pytest.mark.parametrize(
    "function",
    [
        cached_mean,
        lambda a, b: count_of(b[: a.shape[0]].shape[0]),
        lambda a, b: count_of((a + b).shape[0]),
        lambda a, b: count_of(shunter.relu(b * a).shape[0]),
        lambda a, b: shunter.arange((a * a[1:2]).shape[0]),
        lambda a, b: a.sum() * a[:1].shape[0],
        lambda a, b: a.sum() * ((a + b).shape == a.shape),
        lambda a, b: (a + b)[:, None],
        lambda a, b: a.reshape(b[1:].shape[0], 4),
        lambda a, b: (a * 1).__iadd__(b),
    ],
)
def test_a_size_is_right_or_the_call_is_refused(rt, function):
    forms, answers = every_form(rt, function, TWO_NAMES), 0
    for rows in itertools.product((0, 1, 2, 3), repeat=2):
        a, b = (rt.tensor(whole(n, 4, seed=n)) for n in rows)
        for f in forms:
            try:
                result = f(a, b)
            except shunter.ShapeError:
                continue
            np.testing.assert_array_equal(result.numpy(), function(a, b).numpy(), strict=True)
            answers += 1
    assert answers >= 3 * len(forms)


def test_a_guess_that_the_function_does_not_use_refuses_nothing(rt):
    f = rt.compile(lambda a, b: (a + b) / (a + b).shape[1] + a[: b.shape[0]].sum(), TWO_NAMES)
    assert f(np.ones((1, 4), "f4"), np.ones((3, 4), "f4")).tolist() == [[4.5] * 4] * 3


def test_the_refusal_names_the_way_out(rt):
    with pytest.raises(shunter.ShapeError, match=r"is 2 in this call.*length = 3.*without inputs"):
        rt.compile(cached_mean, TWO_NAMES)(whole(2, 4), whole(3, 4))


@pytest.mark.parametrize(
    "question",
    [
        lambda a, b: a.shape == b.shape,
        lambda a, b: a.shape != b.shape,
        lambda a, b: a.shape[0] == 1,
        lambda a, b: np.int64(3) == a.shape[0],
        lambda a, b: a.shape == (3, 4),
        lambda a, b: a.shape[0] in (1, 2),
        lambda a, b: a.shape[0] in {1, 2},
        lambda a, b: len({a.shape, b.shape}) == 1,
        lambda a, b: a.shape[0],
        lambda a, b: 0 in a.shape,
        lambda a, b: len(a),
        lambda a, b: a.size,
        lambda a, b: a[1:].shape[0] == a.shape[0],
    ],
)
def test_a_question_whose_answer_depends_on_the_call_is_refused(rt, question):
    with pytest.raises(shunter.ArgumentError, match="changes from call to call"):
        rt.compile(lambda a, b: a + b if question(a, b) else a - b, {"a": {"shape": [-1, 4]}, "b": {"shape": [-1, 4]}})


def test_a_question_with_one_answer_is_answered(rt):
    def function(a, b):
        assert a.shape == (a * 2).shape
        assert a.shape[0] == b.shape[0]
        assert a.shape != b.shape
        assert a.shape != (3,)
        assert a.shape[0] != -1
        return a.sum(1) + b.sum(1)

    f = rt.compile(function, {"a": {"shape": ["n", 4]}, "b": {"shape": ["n", 5]}})
    assert f(np.ones((2, 4), "f4"), np.ones((2, 5), "f4")).tolist() == [9, 9]


def test_a_pipeline_within_another_refuses_the_shapes_that_it_would_alone(rt):
    inner = rt.compile(lambda a, b: a + b, {"a": {"shape": ["n", 4]}, "b": {"shape": ["n", 4]}})
    for inputs in (None, TWO_NAMES):
        outer = rt.compile(lambda a, b: inner(a, b), inputs)
        assert outer(whole(2, 4), whole(2, 4)).shape == (2, 4)
        with pytest.raises(shunter.ShapeError):
            outer(whole(1, 4), whole(2, 4))


@pytest.mark.parametrize(
    "assumes",
    [[{"tensor": "y", "axis": 1, "size": 1}], [{"tensor": "z", "axis": 0, "size": 1}], [{"tensor": "y"}], [3], 3],
)
def test_a_wrong_assumption_in_json_is_refused(rt, assumes):
    graph = {"version": 2, "inputs": {"x": {"shape": [-1]}}, "steps": [{"op": "relu", "x": "x", "out": "y"}]}
    with pytest.raises(shunter.ShunterError, match="assumes"):
        rt.load_pipeline(graph | {"assumes": assumes, "outputs": ["y"]})
