"""A compiled function follows what its lists, dicts, deques and sets hold."""

import copy
import functools
import types
from collections import defaultdict, deque

import pytest

import shunter
from tests.pipelines.test_python_state import X, same


class Gain:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, x):
        return x * self.gain


def _leaves(tree):
    if not isinstance(tree, list | tuple | dict):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(item)]


@pytest.mark.parametrize("nest", [lambda x: [{"attention": x}], lambda x: [(x, x)], lambda x: {"a": [[x]]}])
def test_layers_are_followed_at_any_depth(rt, nest):
    layers = nest(layer := Gain(1.0))

    def function(x):
        for each in _leaves(layers):
            x = each(x) + each.gain
        return x

    compiled = rt.compile(function)
    compiled(X)
    layer.gain = 5.0
    same(compiled(X), function(rt.tensor(X)))


@pytest.mark.parametrize("layers", [[], [Gain(2.0)]])
def test_one_more_layer_is_a_change_but_a_log_is_not(rt, layers):
    log = []

    def function(x):
        log.append(1)
        for layer in layers:
            x = layer(x)
        return x + 1

    compiled = rt.compile(function)
    compiled(X), compiled(X)
    layers.append(Gain(3.0))
    compiled(X)
    result = compiled(X)
    assert len(log) == 2
    same(result, function(rt.tensor(X)))


def test_layers_that_are_added_in_a_dict_or_by_the_function_are_followed(rt):
    hooks, layers = {"before": []}, []

    def function(x):
        if not layers:
            layers.append(Gain(2.0))
        for layer in hooks["before"] + layers:
            x = layer(x)
        return x

    compiled = rt.compile(function)
    compiled(X), compiled(X)
    layers[0].gain = 3.0
    same(compiled(X), X * 3)
    hooks["before"].append(Gain(5.0))
    same(compiled(X), X * 15)


def test_a_function_that_changes_a_list_and_uses_it_runs_at_each_call(rt):
    queue, log = [1, 2, 3], []
    popping, counting = rt.compile(lambda x: x * queue.pop()), rt.compile(lambda x: log.append(1) or x * len(log))
    assert [(popping(X).tolist()[0], counting(X).tolist()[0]) for _ in range(3)] == [(3, 1), (2, 2), (1, 3)]


class Counted:
    n = 0

    def __len__(self):
        return self.n


def _product(x, factors):
    return functools.reduce(lambda x, factor: x * factor, factors, x)


@pytest.mark.parametrize(
    ("state", "function", "change"),
    [
        ({"a": 2.0}, lambda x, s: x * s["a"], lambda s: s.update(a=3.0)),
        ({"a": 2.0}, lambda x, s: x * s.get("b", 1), lambda s: s.update(b=3.0)),
        ({"a": 2.0}, lambda x, s: x * 2 if "b" in s else x + 1, lambda s: s.update(b=3.0)),
        ({"a": X}, lambda x, s: x * s["a".lower()], lambda s: s.update(a=X + 1)),
        ({"a": (X, X)}, lambda x, s: _product(x, (w for w, _ in s.values())), lambda s: s.update(b=(X, X))),
        ({"a": Gain(2.0)}, lambda x, s: sum(g.__call__(x) for g in s.values()), lambda s: s.update(b=Gain(3.0))),
        ({"a": [2, 3]}, lambda x, s: _product(x, s["a"]), lambda s: s["a"].append(5)),
        ({"a": [2, 3]}, lambda x, s: _product(x, next(iter(s.values()))), lambda s: s["a"].insert(0, s["a"].pop() * 2)),
        ([1.0, 2.0], lambda x, s: x * s[-1], lambda s: s.append(3.0)),
        (deque([1, 2], maxlen=2), _product, lambda s: s.append(3)),
        ({"a"}, lambda x, s: x * 2 if "b" in s else x + 1, lambda s: s.add("b")),
        (defaultdict(float), lambda x, s: x * s["a"], lambda s: s.update(a=3.0)),
        ([1] * 3000, lambda x, s: x * sum(s), lambda s: s.append(3)),
        (Counted(), lambda x, s: x * getattr(s, "extra", 1), lambda s: setattr(s, "extra", 2)),
        (Counted(), lambda x, s: x * 2 if s else x + 1, lambda s: setattr(s, "n", 1)),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_what_containers_hold_is_followed(rt, state, function, change, is_named):
    state = copy.deepcopy(state)
    named = types.FunctionType(function.__code__, function.__globals__, argdefs=(state,))
    compiled = rt.compile(named if is_named else lambda x: function(x, state))
    compiled(X), compiled(X)
    change(state)
    same(compiled(X), function(rt.tensor(X), state))


@pytest.mark.parametrize("use", [shunter.concat, sum, lambda keys: keys[0] + keys[-1]])
def test_a_cache_that_grows_is_no_log(rt, use):
    cache = {"keys": []}
    compiled = rt.compile(lambda x: cache["keys"].append(x * 2) or use(cache["keys"]))
    for count in (1, 2, 3):
        same(compiled(X * count), use([rt.tensor(X * 2 * (n + 1)) for n in range(count)]))


def test_a_queue_in_a_dict_is_popped_at_each_call(rt):
    queues = {"rates": [1, 2, 3]}
    compiled = rt.compile(lambda x: x * queues["rates"].pop())
    assert [compiled(X).tolist()[0] for _ in range(3)] == [3, 2, 1]


def test_counts_and_logs_in_containers_are_no_change(rt):
    counts, logs, last, key = {"calls": 0}, defaultdict(list, sizes=[]), {}, "h"

    def function(x):
        counts["calls"] += 1
        logs["sizes"].append(x.shape)
        last[key] = object()
        return x + 1

    compiled = rt.compile(function)
    for _ in range(3):
        same(compiled(X), X + 1)
    assert len(logs["sizes"]) == 1


def without_wraps(function):
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


class Decorated:
    def __init__(self):
        self.k = 1

    @without_wraps
    def forward(self, x):
        return x * self.k


class ByComputedName:
    def __init__(self, layer):
        self.layer0 = layer

    def __call__(self, x, at=0):
        return getattr(self, f"layer{at}").forward(x)


def by_match(layer):
    def function(x):
        match layer:
            case Decorated(k=k):
                return x * k

    return function


def in_a_deque(layer):
    layers = deque([layer])
    return lambda x: layers[0].forward(x)


@pytest.mark.parametrize("reach", [lambda layer: layer.forward, ByComputedName, by_match, in_a_deque])
def test_a_layer_is_followed_however_it_is_reached(rt, reach):
    compiled = rt.compile(reach(layer := Decorated()))
    same(compiled(X), X)
    layer.k = 3
    same(compiled(X), X * 3)


def test_a_decorated_method_can_be_compiled(rt):
    class Model(Decorated):
        forward = rt.compile(Decorated.forward)

    same(Model().forward(X), X)


def test_a_layer_that_is_made_in_the_call_is_followed(rt):
    k = 1

    class Scale:
        def __call__(self, x):
            return x * k

    compiled = rt.compile(lambda x: Scale()(x))
    compiled(X)
    k = 3
    same(compiled(X), X * 3)
