"""What a function computes from its inputs and keeps for its next call, such as a running mean."""

import heapq
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from operator import setitem

import numpy as np
import pytest

import shunter
from tests.pipelines.test_python_state import Plain, X, same


def running_mean(state, x):
    state.t = 0.5 * state.t + 0.5 * x
    return x - state.t


def last_input(state, x):
    step, state.t = shunter.subtract(x, state.t), x
    return step


def first_scale(state, x):
    if state.t is None:
        state.t = shunter.multiply(x, 2).max()
    return x / state.t


def in_a_list(state, x):
    state.t[0] = state.t[0] + x
    return state.t[0] * 2


@pytest.mark.parametrize(
    ("step", "start"),
    [
        (running_mean, lambda rt: rt.ones(3)),
        (last_input, lambda rt: rt.ones(3)),
        (first_scale, lambda rt: None),
        (in_a_list, lambda rt: [rt.ones(3)]),
    ],
)
def test_the_results_and_the_state_are_the_eager_ones(rt, step, start):
    eager, state = Plain(start(rt)), Plain(start(rt))
    compiled = rt.compile(lambda x: step(state, x))
    for x in (X, X * 3, X - 8):
        same(compiled(rt.tensor(x)), step(eager, rt.tensor(x)))
        same(state.t, eager.t)


def test_a_call_that_fails_leaves_what_it_would_eagerly(rt):
    state = Plain(rt.ones(3))
    with pytest.raises(shunter.ShapeError):
        rt.compile(lambda x: running_mean(state, x) + np.ones(2))(X)
    same(state.t, 0.5 + 0.5 * X)


def test_a_scale_from_the_first_call_is_saved_as_a_weight(rt):
    state = Plain(None)
    compiled = rt.compile(lambda x: first_scale(state, x))
    compiled(X)
    with pytest.raises(shunter.ArgumentError, match="call the function again"):
        compiled.to_json()
    compiled(X)
    same(rt.load_pipeline(compiled.to_json())(X * 4)["output"], X / 2)


def growing_list(state, x):
    state.t.append(x)
    return shunter.concat(state.t)


def longer_list(state, x):
    state.t = [*state.t, x]
    return shunter.concat(state.t)


def in_a_dict(state, x):
    state.t["sum"] = x + state.t.get("sum", 0)
    return state.t["sum"]


def decay(state, x):
    state.t = state.t * 0.5
    return x * state.t


def new_attribute(state, x):
    state.sum = x + state.sum if hasattr(state, "sum") else x
    return state.sum


STEPS = [
    (running_mean, lambda rt: rt.ones(3)),
    (running_mean, lambda rt: np.ones(3, np.float32)),
    (running_mean, lambda rt: 0.0),
    (first_scale, lambda rt: None),
    (in_a_list, lambda rt: [rt.ones(3)]),
    (growing_list, lambda rt: []),
    (longer_list, lambda rt: [rt.ones(3)]),
    (in_a_dict, lambda rt: {}),
    (decay, lambda rt: rt.ones(3)),
    (new_attribute, lambda rt: None),
]


@pytest.mark.parametrize(("step", "start"), STEPS)
def test_with_inputs_it_is_refused_and_the_state_stays(rt, step, start):
    eager, state = Plain(start(rt)), Plain(start(rt))
    with pytest.raises(shunter.ArgumentError, match=r"replaces state\..* for its next call"):
        rt.compile(lambda x: step(state, x), inputs={"x": {"shape": [3]}})
    same(step(state, rt.tensor(X)), step(eager, rt.tensor(X)))


@pytest.mark.parametrize(("step", "start"), STEPS)
def test_explain_is_no_step(rt, step, start):
    eager, state = Plain(start(rt)), Plain(start(rt))
    compiled = rt.compile(lambda x: step(state, x))
    for x in (rt.tensor(X), rt.tensor(X * 3)):
        compiled.explain(x)
        same(compiled(x), step(eager, x))


Count = namedtuple("Count", "n")


def count(state):
    state.t += 1
    return state.t


def count_in_a_dict(state):
    state.t["n"] = state.t["n"] + 1
    return state.t["n"]


def count_in_a_new_tuple(state):
    state.t = Count(state.t.n + 1)
    return state.t.n


def count_by_length(state):
    items = state.t
    items.append(0)
    return len(items)


def count_in_a_heap(state):
    heapq.heappush(state.t, 0)
    return len(state.t)


@pytest.mark.parametrize(
    ("step", "start"),
    [
        (count, int),
        (count_in_a_dict, lambda: {"n": 0}),
        (count_in_a_new_tuple, lambda: Count(0)),
        (count_by_length, list),
        (count_in_a_heap, list),
    ],
)
def test_explain_leaves_a_count_alone(rt, step, start):
    state = Plain(start())
    compiled = rt.compile(lambda x: x * step(state))
    compiled.explain(X)
    same(compiled(X), X)


@pytest.mark.parametrize(
    ("change", "factor"),
    [
        (lambda state: setattr(state, "t", 5), 5),
        (lambda state: setitem(state.weights, "w", 3), 3),
        (lambda state: state.layers.append(2), 3),
    ],
)
def test_explain_keeps_what_another_thread_writes_meanwhile(rt, change, factor):
    state = Plain(1)
    state.weights, state.layers = {"w": 1}, [1]
    with ThreadPoolExecutor(1) as pool:
        changes = iter([(change, state), (id, state)])  # The function's own code does not name the change.

        @rt.compile
        def function(x):
            pool.submit(*next(changes)).result()
            parts = []
            for scale in state.layers:
                parts.append(x * scale * state.t * state.weights["w"])
            return sum(parts)

        function.explain(X)
        assert state.t * state.weights["w"] * sum(state.layers) == factor
        same(function(X), X * factor)


def test_explain_puts_a_closures_variable_back(rt):
    total = rt.zeros(3)

    @rt.compile
    def step(x):
        nonlocal total
        total = total + x
        return total

    step.explain(X)
    same(step(X), X)


def test_with_inputs_it_may_store_a_result_or_convert_a_weight(rt):
    state = Plain(rt.tensor([1, 2, 3]))
    state.h = None

    def function(x):
        state.t = state.t.astype("float32")
        state.h = x * state.t
        return state.h + 1

    same(rt.compile(function, inputs={"x": {"shape": [3]}})(X), X * np.float32([1, 2, 3]) + 1)


def test_a_stored_result_that_has_no_values_says_so(rt):
    state = Plain(rt.zeros(0))

    def step(x, is_first):
        state.t = x * 2 if is_first else shunter.concat([state.t, x])
        return state.t.sum()

    compiled = rt.compile(step)
    compiled(X, True)
    with pytest.raises(shunter.ArgumentError, match="have that function return it"):
        compiled(X, False)
    with pytest.raises(shunter.ArgumentError, match="stood for a value"):
        step(X, False)


def test_what_is_only_left_behind_is_never_stale(rt):
    state = Plain(None)

    def function(x):
        state.t = x * 2
        return state.t + 1

    compiled = rt.compile(function)
    for x in (X, X + 1, X + 2, X + 3):
        same(compiled(x), x * 2 + 1)
    with pytest.raises(shunter.ArgumentError, match="stood for a value"):
        state.t.numpy()
