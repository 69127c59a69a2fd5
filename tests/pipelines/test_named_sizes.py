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
        assert f(np.ones((2, 4), "f4"), np.ones((3, 4), "f4")).tolist() == [1] * 4


@pytest.mark.parametrize(
    "function",
    [
        cached_mean,
        lambda a, b: count_of(b[: a.shape[0]].shape[0]),
        lambda a, b: count_of((a + b).shape[0]),
        lambda a, b: count_of(shunter.relu(b * a).shape[0]),
        lambda a, b: shunter.arange((a * a[1:2]).shape[0]),
        lambda a, b: a.sum() * a[:1].shape[0],
        lambda a, b: a / a.shape[0] + b.size,
        lambda a, b: a[: b.shape[0] + 1] - (b.shape[0] - 2) // 3,
        lambda a, b: a[b.shape[0] - 2 :: 2] * (np.int64(7) % (a.shape[0] + 1)),
        lambda a, b: a[: -b.shape[0] : -1],
        lambda a, b: a[a.shape[0] // 2] + b[-1],
        lambda a, b: a[1:] - a[:-1],
        lambda a, b: a.astype("int8") * (60 * b.shape[0]),
        lambda a, b: a.astype("int8") < 100 * b.shape[0],
        lambda a, b: a.reshape(2 * a.shape[0], -1),
        lambda a, b: shunter.concat([a, b]).reshape(4, a.shape[0] + b.shape[0]),
        lambda a, b: shunter.full((a.shape[0] * b.shape[0] % 4, 2), b.shape[0] - 1),
        lambda a, b: shunter.arange(a.shape[0] - b.shape[0]) + a.size,
        lambda a, b: shunter.topk(a, b.shape[0] + 2)[0],
        lambda a, b: shunter.take(a, [0, shunter.NO_INDEX], axis=1, fill=b.shape[0]),
        lambda a, b: shunter.where(a > 0, a.shape[0], [0.5, 1, 2, 3]),
        lambda a, b: (a + b)[:, None],
        lambda a, b: a.reshape(b[1:].shape[0], 4),
        lambda a, b: (a * 1).__iadd__(b),
    ],
)
def test_sizes_are_exact_and_a_call_is_refused_only_if_it_is_eagerly(rt, function):
    forms, answers = every_form(rt, function, TWO_NAMES), 0
    for rows in itertools.product((2, 0, 1, 3), repeat=2):
        a, b = (rt.tensor(whole(n, 4, seed=n)) for n in rows)
        try:
            expected = function(a, b).numpy()
        except shunter.ShunterError:
            for f in forms:
                with pytest.raises(shunter.ShunterError):
                    f(a, b)
        else:
            answers += 1
            for f in forms:
                np.testing.assert_array_equal(f(a, b).numpy(), expected, strict=True)
    assert answers >= 3


def test_sizes_that_broadcast_may_differ(rt):
    f = rt.compile(lambda a, b: (a + b) / (a + b).shape[1] + a[: b.shape[0]].sum(), TWO_NAMES)
    assert f(np.ones((1, 4), "f4"), np.ones((3, 4), "f4")).tolist() == [[4.5] * 4] * 3


def test_the_refusal_names_the_way_out(rt):
    with pytest.raises(shunter.ShapeError, match=r"capacity = 1 and length = 3.*without inputs"):
        rt.compile(lambda a, b: (a * 1).__iadd__(b), TWO_NAMES)(whole(1, 4), whole(3, 4))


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
        lambda a, b: (a + b).shape == a.shape,
        lambda a, b: a.shape[0] < b.shape[0],
        lambda a, b: a.shape[0] / 2,
        lambda a, b: a.shape[0] * 0.5,
        lambda a, b: a.shape[0] ** 0.5,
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
        assert a[1:].shape == a[:-1].shape
        assert a[:3].shape[0] <= 3 < a.shape[0] + 4
        assert a.size == 4 * a.shape[0]
        assert a.reshape(-1, 2).shape[0] // 2 == a.shape[0]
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


def one_step(step, names=("n",), **more):
    inputs = {f"x{at or ''}": {"shape": [name]} for at, name in enumerate(names)}
    return {"version": 2, "inputs": inputs, "steps": [step | {"out": "y"}], "outputs": ["y"], **more}


@pytest.mark.parametrize("requires", [["m > 1"], ["n < 0"], ["n +"], [3], 3])
def test_a_wrong_requirement_in_json_is_refused(rt, requires):
    with pytest.raises(shunter.ShunterError, match="requires"):
        rt.load_pipeline(one_step({"op": "relu", "x": "x"}, requires=requires))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("n + 1", 6),
        ("n-1", 3),
        ("n - 1", 4),
        ("2*n-1-1", 5),
        ("max(n, min.x) % 4", 3),
        (" -(n // -2) ", 3),
        ("min.x", 7),
    ],
)
def test_json_takes_arithmetic_on_any_names(rt, text, value):
    names, inputs = ("n", "n-1", "min.x"), [np.zeros(n, "f4") for n in (5, 3, 7)]
    for step in ({"op": "arange", "stop": text}, {"op": "add", "a": 0, "b": text}, {"op": "abs", "x": {"size": text}}):
        first = rt.load_pipeline(one_step(step, names))
        for pipeline in (first, rt.load_pipeline(first.to_json())):
            assert pipeline(*inputs)["y"].tolist() == (list(range(value)) if step["op"] == "arange" else value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m + 1", "'m' is not a size.*'n'|choices are n"),
        ("n / 2", "is not a size; use"),
        ("n ** 9", "is not a size; use"),
        ("n + 0.5", "is not a size; use"),
        ("n // 0", "divides by 0"),
        ("__import__('os')", "is not a size"),
        ("n + " * 400 + "n", "1,000 characters"),
        ("(" * 400 + "n" + ")" * 400, "is not a size; use"),
    ],
)
def test_text_that_is_no_size_is_refused(rt, text, cause):
    with pytest.raises(shunter.ShunterError, match=cause):
        rt.load_pipeline(one_step({"op": "arange", "stop": text}))


def test_sizes_may_nest_as_deeply_as_steps_do(rt):
    def function(x):
        for _ in range(700):
            x = shunter.concat([x, x[:1]])[::2]
        return x

    f = rt.compile(function, {"x": {"shape": ["n"]}})
    for n in (9, 1, 0):
        assert f(whole(n)).tolist() == function(rt.tensor(whole(n))).tolist()
