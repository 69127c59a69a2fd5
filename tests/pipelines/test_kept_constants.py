"""What a function makes on its first call and keeps is the tensor that an eager call would have left."""

import functools
import gc
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shunter
from tests.pipelines.test_python_state import Plain, X, same


class Lazy:
    def __init__(self, make, source):
        self.make, self.source, self.kept = make, source, None

    def __call__(self, x):
        if self.kept is None:
            self.kept = self.make(self.source)
        return shunter.relu(x) * 3 + 1, self.kept, x.sum() * self.kept


def halved(w):
    result = (w + 1).reshape(3, 1)
    result *= 0.5
    return result


def picked_before_the_index_moves(w):
    at = shunter.full((), 0, dtype="int64")
    row = w.reshape(3, 1)[at]
    at += 1
    return row


@pytest.mark.parametrize(
    "make",
    [
        lambda w: shunter.arange(3) * 10,
        lambda w: shunter.arange(3)[:, None] >= shunter.arange(3)[None, :],
        lambda w: w * 2,
        lambda w: w.sum(),
        lambda w: w[1],
        lambda w: w[:2],
        lambda w: w[[1, 0]],
        lambda w: w.reshape(1, 3).T,
        lambda w: (w * 2)[::-1],
        lambda w: shunter.topk(w, k=2)[0],
        halved,
        picked_before_the_index_moves,
    ],
)
def test_it_follows_writes_to_its_source_only_if_it_is_a_view(rt, make):
    eager, model = Lazy(make, rt.tensor(X)), Lazy(make, rt.tensor(X))
    compiled, x = rt.compile(model), rt.tensor(X)
    for value in (100, 200, 300):
        expected = eager(x)
        for results in (compiled(x), model(x)):
            for result, reference in zip(results, expected, strict=True):
                same(result, reference)
        eager.source[:] = model.source[:] = value


def test_a_kept_view_shares_its_memory_and_a_kept_copy_does_not(rt):
    kept = []

    def function(x):
        whole = rt.ones((3,)) * 2
        kept.extend([whole, whole[:2], whole[[0, 1, 2]], whole.sum()])
        return x * whole

    rt.compile(function)(X)
    total = alias = kept[3]
    kept[0][:] = 5
    total += 1
    assert [each.tolist() for each in (*kept[1:3], alias)] == [[5, 5], [2, 2, 2], 6]


def test_it_outlasts_a_failed_trace_and_can_be_saved(rt, tmp_path):
    table = functools.cache(lambda n: shunter.arange(n) * 2)
    with pytest.raises(shunter.ShapeError):
        rt.compile(lambda x: x * table(2))(X)
    shunter.save(tmp_path / "table.npy", table(2))
    assert np.load(tmp_path / "table.npy").tolist() == [0, 2]


def test_what_depends_on_a_named_size_stays_without_values(rt):
    kept = []
    rt.compile(lambda x: kept.append(shunter.arange(x.shape[0])) or x + 1, inputs={"x": {"shape": [-1]}})
    with pytest.raises(shunter.ArgumentError, match="stood for a value"):
        kept[0].numpy()


def test_it_holds_neither_the_trace_nor_its_source(rt):
    model = Lazy(lambda w: w * 2, rt.tensor(X))
    rt.compile(model)(X)
    source, model.source = weakref.ref(model.source), None
    gc.collect()
    assert source() is None
    same(model.kept, X * 2)


def test_a_weight_that_is_made_lazily_and_then_loaded_is_used_and_saved(rt, tmp_path):
    model, path = Lazy(lambda w: shunter.full((3,), 1.0), None), tmp_path / "model.safetensors"
    compiled = rt.compile(model)
    compiled(X), compiled.save(path)
    model.kept[:] = 5
    with pytest.raises(shunter.ArgumentError, match="call the function again"):
        compiled.save(path)
    compiled(X), compiled.save(path)
    same(rt.load_pipeline(path)(X)["output2"], np.full(3, 35, np.float32))

    model.kept = None
    declared = rt.compile(model, inputs={"x": {"shape": [-1]}})
    model.kept[:] = 2
    same(declared(X)[2], np.full(3, 14, np.float32))


@pytest.mark.parametrize("make", [lambda rt: rt.tensor(X), lambda rt: X.copy()])
def test_a_weight_that_is_computed_at_each_call_is_traced_only_when_its_source_changes(rt, make):
    model, v, traces = Plain(None), make(rt), []

    def function(x):
        traces.append(1)
        model.t = shunter.multiply(v, 2)
        return x * model.t

    compiled = rt.compile(function)
    for _ in range(5):
        same(compiled(X), X * X * 2)
    assert len(traces) == 2
    v[:] = 1
    same(compiled(X), X * 2)
    assert model.t.tolist() == [2, 2, 2]
    function(rt.tensor(X))
    same(rt.load_pipeline(compiled.to_json())(X)["output"], X * 2)


def test_a_constant_that_is_made_from_the_last_one_changes_at_each_call(rt):
    model = Plain(rt.ones((3,)))

    def function(x):
        model.t = model.t * 2
        return x * model.t

    compiled = rt.compile(function)
    assert [compiled(X).tolist()[0] for _ in range(4)] == [2, 4, 8, 16]


def test_threads_may_make_the_first_calls_together(rt):
    model = Lazy(lambda w: w * 2, rt.tensor(X))

    def slowly(x):
        result = model(x)[1]
        time.sleep(0.02)
        return result

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(rt.compile(slowly), [X] * 4):
            same(result, X * 2)


def test_a_constant_may_be_made_on_the_first_call_and_kept(rt):
    model = types.SimpleNamespace(w=None, total=None)

    def scaled(x):
        if model.w is None:
            model.w = rt.ones((3,)) * 2
        return x * model.w + model.w[0]

    def summed(x):
        if model.total is None:
            model.total = rt.zeros((3,))
        model.total += x
        return model.total

    compiled = rt.compile(scaled)
    for x in (X, X, X, np.stack([X, X])):
        same(compiled(x), x * 2 + 2)
    same((running := rt.compile(summed))(X), X)
    same(running(X), 2 * X)
    same(model.total, 2 * X)
