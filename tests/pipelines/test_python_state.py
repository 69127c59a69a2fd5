"""A compiled function follows the Python state that it reads."""

import copy
import functools
import gc
import types
import warnings
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import shunter
from shunter._pipeline.state_search import search_state

X = np.array([1, 2, 4], np.float32)
GAIN = 1.0
settings = types.ModuleType("settings")


def same(compiled, eager):
    np.testing.assert_array_equal(np.asarray(compiled), np.asarray(eager), strict=True)


@pytest.mark.parametrize(
    ("before", "after"), [(1.0, 2.0), (0.0, -0.0), (np.float32(1), np.float64(1)), (float("nan"), 1)]
)
def test_a_closures_number_counts_by_value(rt, before, after):
    t = before
    f = rt.compile(lambda x: x / t)
    f(X)
    t = after
    same(f(X), rt.tensor(X) / after)


def test_an_equal_number_is_no_change(rt):
    traces, t = 0, 1000.5

    @rt.compile
    def f(x):
        nonlocal traces
        traces += 1
        return x * t

    for text in ("1000.5", "1000.5", "2", "2.0"):
        t = float(text)
        same(f(X), X * t)
    assert traces == 2


def scaled(x):
    return x * GAIN


def in_a_comprehension(x):
    return shunter.concat([x * GAIN for _ in range(2)])


def by_a_helper(x):
    return scaled(x) + 1


def by_a_module(x):
    return x * settings.gain


def by_an_alias(x):
    own = settings
    return x * own.gain


def by_a_choice(x):
    return x * (settings if x.ndim else np).gain


def by_passing_it(x):
    return times_gain(x, settings)


def times_gain(x, given):
    return x * given.gain


def by_a_default(x, own=settings):
    return x * own.gain


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


@pytest.mark.parametrize(
    "function",
    [
        scaled,
        in_a_comprehension,
        by_a_helper,
        by_a_module,
        by_an_alias,
        by_a_default,
        by_a_choice,
        by_passing_it,
        passing_on(by_a_module),
        functools.partial(lambda x, given: x * given.gain, given=settings),
        functools.partial(lambda given, x: x * given.gain, settings),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_globals_and_their_attributes(rt, monkeypatch, function, nested):
    inner = rt.compile(function)
    f = rt.compile(lambda x: inner(x)) if nested else inner
    for gain in (1.0, 3.0, 3.0, -2):
        monkeypatch.setitem(globals(), "GAIN", gain)
        settings.gain = gain
        same(f(X), function(rt.tensor(X)))


@pytest.mark.parametrize("make", [lambda rt, values: rt.tensor(values), lambda rt, values: values])
def test_a_tensor_counts_by_identity_and_the_old_one_is_let_go(rt, make):
    w = make(rt, np.eye(3, dtype="f4"))
    f = rt.compile(lambda x: x @ w.T)
    f(X), f(X[None])
    old, w = weakref.ref(w), make(rt, 2 * np.eye(3, dtype="f4"))
    same(f(X), 2 * X)
    gc.collect()
    assert old() is None


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_flags_words_tuples_and_functions(rt):
    config = types.SimpleNamespace(on=False, dtype="float32", shape=(3,), act=shunter.relu, bias=None)

    def function(x):
        y = config.act(-x if config.on else x).astype(config.dtype).reshape(config.shape)
        return y if config.bias is None else y + config.bias.T

    f = rt.compile(function)
    changes = {"on": True, "act": shunter.abs, "dtype": "float64", "shape": (1, 3), "bias": rt.ones(3)}
    for name, value in changes.items():
        f(X)
        setattr(config, name, value)
        same(f(X), function(rt.tensor(X)))


@dataclass
class Unhashable:
    t: float


class Plain:
    def __init__(self, t):
        self.t = t


@pytest.mark.parametrize("kind", [Unhashable, Plain, types.SimpleNamespace])
def test_attributes_of_arguments(rt, kind):
    f, one, other = rt.compile(lambda x, config: x * config.t), kind(t=1.0), kind(t=7.0)
    for one.t in (1.0, 2.0):
        same(f(X, one), X * one.t)
        same(f(X, config=one), X * one.t)
        same(f(X, other), X * 7)


def test_tensors_in_a_named_tuple_are_inputs_and_not_state(rt):
    traces, parameters, config = [], namedtuple("parameters", "w config"), Plain(1.0)
    f = rt.compile(lambda given: traces.append(1) or given.w * given.config.t)
    for n in range(3):
        same(f(parameters(rt.tensor(X * n), config)), X * n)
    assert len(traces) == 1
    config.t = 5.0
    same(f(parameters(X, config)), X * 5)


def test_a_method_is_compiled_for_each_instance(rt):
    traces = []

    @dataclass
    class Dense:
        w: shunter.Tensor
        scale: float = 1.0

        @property
        def transposed(self):
            return self.w.T

        def finish(self, y):
            return y * self.scale

        @rt.compile
        def forward(self, x):
            traces.append(1)
            return self.finish(x @ self.transposed)

    layer = Dense(rt.tensor(np.eye(3, dtype="f4")))
    same(layer.forward(X), X)
    twin = copy.copy(layer)
    twin.scale = 3.0
    for _ in range(2):
        same(twin.forward(x=X), 3 * X)
        same(layer.forward(X), X)
    assert len(traces) == 2
    layer.scale = 2.0
    same(layer.forward(X), 2 * X)
    layer.w = layer.w * 5
    same(layer.forward(X), 10 * X)
    assert "matmul" in layer.forward.explain(X)
    same(rt.load_pipeline(twin.forward.to_json())(x=X)["output"], 3 * X)
    alive = weakref.ref(layer), weakref.ref(layer.w)
    del layer
    gc.collect()
    assert [each() is None for each in alive] == [True, True]
    same(Dense.forward(twin, X), 3 * X)


def test_an_object_that_is_called_and_a_function_that_a_class_holds(rt):
    class Model:
        __slots__ = ("t",)
        double = rt.compile(lambda x: x * 2)

        @rt.compile
        def forward(self, x):
            return x * self.t

        def __call__(self, x):
            return self.forward(x)

    model = Model()
    f = rt.compile(model)
    for model.t in (1.0, 3.0):
        same(f(X), X * model.t)
        same(model.forward(X), X * model.t)
    same(model.double(X), X * 2)


def test_a_base_class_is_followed_and_a_count_of_calls_is_not(rt):
    class Base:
        t, calls = 1.0, 0

        def forward(self, x):
            self.calls += 1
            return x * self.t

    class Model(Base):
        @rt.compile
        def forward(self, x):
            return super().forward(x) + 1

    model = Model()
    for model.t in (1.0, 3.0, 3.0):
        same(model.forward(X), X * model.t + 1)
    assert model.calls == 2


def test_objects_that_answer_for_any_attribute(rt):
    class Options(dict):
        __getattr__ = dict.__getitem__

    class Endless:
        def __getattr__(self, name):
            return Endless()

        def __call__(self, x):
            return x if x.ndim else self.more(x)

    options, endless = Options(t=1.0), Endless()
    f = rt.compile(lambda x: endless(x) * options.t)
    for options["t"] in (1.0, 2.0):
        same(f(X), X * options.t)


class Layer:
    def __init__(self):
        self._k = 1.0

    @property
    def k(self):
        return self._k

    def __call__(self, x):
        return x * self.k


def without_wraps(function):
    return lambda *args: function(*args)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer, layers: times_k(x, layer),
        without_wraps(lambda x, layer, layers: x * layer.k),
        lambda *args: args[0] * args[1].k,
        lambda x, layer, layers: x * layers[0].k,
        lambda x, layer, layers: functools.reduce(lambda x, each: each(x), layers, x),
        lambda x, layer, layers: x * getattr(layer, "k", 1),
    ],
)
@pytest.mark.parametrize("as_arguments", [False, True])
def test_objects_that_are_passed_around(rt, function, as_arguments):
    layer = Layer()
    layers = [layer, Layer()]
    f = rt.compile(function) if as_arguments else rt.compile(lambda x, *_: function(x, layer, layers))
    for layer._k in (1.0, 3.0):
        same(f(X, *[layer, layers] * as_arguments), X * layer.k)


def times_k(x, given):
    return x * given.k


def test_a_pytorch_module_is_followed_without_a_search_of_pytorch(rt):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.ones(3))

        def forward(self, x):
            return x * self.w * (1 if self.training else 5)

    model = Model()
    for f in (rt.compile(model.train()), rt.compile(lambda x: model(x))):
        model.train().w.data = torch.ones(3)
        same(f(X), X)
        model.eval()
        same(f(X), X * 5)
        model.w.data = torch.full((3,), 2.0)
        same(f(X), X * 10)
    for module in (model, torch.nn.Sequential(model)):
        assert len(search_state((module, (X,), {})).read) < 20


def test_what_is_made_afresh_or_left_behind_is_no_change(rt):
    frame, state, traces = pytest.importorskip("pandas").DataFrame({"a": X}), Plain(None), []

    def function(x):
        traces.append(1)
        state.t = x * frame.a.to_numpy() + frame.T.to_numpy()[0]
        return state.t + 1

    f = rt.compile(function)
    for _ in range(4):
        same(f(X), X * X + X + 1)
    assert len(traces) == 3


def test_a_list_or_an_option_that_an_op_is_given_counts_by_value(rt):
    value, factors = np.array(2, np.float32), [1.0, 1.0, 1.0]
    f = rt.compile(lambda x: x * shunter.full((3,), value) * factors)
    for value[...], factors[0] in ((2, 1.0), (3, 1.0), (3, 5.0)):
        same(f(X), X * value * np.float32(factors))


def test_a_function_that_changes_its_own_state_does_so_at_every_call(rt):
    step, counts = 0, np.zeros(3, np.float32)

    def by_a_number(x):
        nonlocal step
        step += 1
        return x * step

    def by_an_array(x):
        counts[:] += 1
        return x * counts

    for function in (by_a_number, by_an_array):
        f = rt.compile(function)
        assert [f(X).tolist() for _ in range(3)] == [(X * n).tolist() for n in (1, 2, 3)]
    f = rt.compile(by_a_number)
    for _ in range(2):
        step = 0
        f(X)
        assert step == 1


def test_repeated_tracing_warns_once_and_names_the_cause(rt):
    config = Plain(0)
    f = rt.compile(lambda x: x * config.t)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(20):
            f(np.ones(length, np.float32))
        assert not caught
        for config.t in range(20):
            same(f(X), X * config.t)
    assert [(each.filename, "config.t keeps changing" in str(each.message)) for each in caught] == [(__file__, True)]


def test_with_inputs_the_state_is_bound_at_compile_also_inside_another_function(rt):
    t = 1.0
    f = rt.compile(lambda x: x / t, inputs={"x": {"shape": [-1]}})
    t = 2.0
    same(f(X), X)
    same(rt.compile(lambda x: f(x))(X), X)


@pytest.mark.parametrize("seed", [None, np.random.default_rng(0)])
def test_noise_that_would_be_frozen_is_refused(rt, seed):
    with pytest.raises(shunter.ArgumentError, match=r"same values at every call.*pass them in"):
        rt.compile(lambda x: x + rt.randn((3,), seed))(X)
    same(rt.compile(lambda x: x + rt.randn((3,), seed=4))(X), X + rt.randn((3,), seed=4))


class Scale:
    def __getitem__(self, at):
        return self.gain

    def __bool__(self):
        return self.gain > 2

    def __rmul__(self, x):
        return x * self.gain


def _times(x, gain, extra=1):
    return x * gain * extra


@pytest.mark.parametrize(
    "use",
    [
        lambda x, scale: x * scale[0],
        lambda x, scale: x * 2 if scale else x + 1,
        lambda x, scale: x * scale,
        lambda x, scale: _times(x, **vars(scale)),
        lambda x, scale: x * getattr(scale, "extra", 1.0),
        lambda x, scale: x * 2 if hasattr(scale, "extra") else x + 1,
    ],
)
def test_attributes_are_followed_where_the_code_does_not_name_them(rt, use):
    scale, compiled = Scale(), rt.compile(use)
    scale.gain = 1.0
    compiled(X, scale)
    scale.gain, scale.extra = 3.0, 7.0
    same(compiled(X, scale), use(rt.tensor(X), scale))


def test_what_the_function_does_not_use_is_no_change(rt):
    model, tensors, log = Plain(None), {"w": rt.tensor(X)}, []
    model.history, model.calls, model.config = [], 0, types.SimpleNamespace(gain=2.0)

    def function(x, w):
        log.append(id(model))
        model.calls += 1
        return _times(x * tensors["w"], **vars(model.config)) * w[0]

    compiled = rt.compile(function)
    for call in range(8):
        tensors[call] = compiled(X, [call % 2])
        model.history.append(call)
    assert len(log) == 2


def test_weights_that_were_replaced_are_not_saved(rt, tmp_path):
    model = Plain(rt.ones((3,)))
    compiled = rt.compile(lambda x: x * model.t)
    compiled(X)
    model.t = rt.tensor(X)
    with pytest.raises(shunter.ArgumentError, match=r"model\.t has changed"):
        compiled.save(tmp_path / "model.safetensors")
    compiled(X)
    del model.t  # which the graph still holds
    compiled.save(tmp_path / "model.safetensors")
    same(rt.load_pipeline(tmp_path / "model.safetensors")(X)["output"], X * X)
