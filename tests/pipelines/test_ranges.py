"""Sizes that Python has not seen are planned natively, with the same answers, errors and profile."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from shunter._execution import indexing
from shunter._execution.engine import Engine
from shunter._execution.plans import Plans
from tests.pipelines.plans import groups_of, whole


@pytest.fixture
def rt():
    with shunter.Runtime(backend="cpu", tuning="off") as runtime:
        yield runtime


def count_calls(monkeypatch, owner, name):
    function, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args: calls.append(None) or function(*args))
    return calls


def test_one_plan_serves_every_length(rt, monkeypatch):
    planned, weights = count_calls(monkeypatch, Plans, "_new_plan"), whole(8, 16)

    def function(x, positions):
        heads = ((x + positions[: x.shape[1]]) @ weights).reshape(*x.shape[:2], 2, 8).transpose(0, 2, 1, 3)
        return heads.transpose(0, 2, 1, 3).reshape(-1, 16).sum(0) * x.shape[1]

    inputs = {"x": {"shape": ["batch", "length", 8]}, "positions": {"shape": ["capacity", 8]}}
    compiled, positions = rt.compile(function, inputs), whole(70, 8, seed=1)
    for batch, length in itertools.product((1, 2, 5), range(1, 71)):
        x = whole(batch, length, 8)
        assert_array_equal(compiled(x, positions).numpy(), function(x, positions))
    assert len(planned) == 1
    assert sum(row["calls"] for row in rt.profile()["ops"] if row["op"] == "matmul") == 210
    assert compiled(whole(0, 3, 8), positions).tolist() == [0] * 16
    with pytest.raises(shunter.ShapeError, match=r"step 1 \(add.*1x71x8 and b is 70x8"):
        compiled(whole(1, 71, 8), positions)
    with pytest.raises(shunter.ShapeError, match="input 'x' has the shape"):
        compiled(whole(1, 3, 9), positions)


def test_sizes_that_are_equal_in_practice_still_fuse(rt):
    compiled = rt.compile(lambda a, b: shunter.relu(a) * shunter.abs(b), {"a": {"shape": [-1]}, "b": {"shape": [-1]}})
    assert groups_of(compiled, whole(5), whole(5)) == ["relu+abs+multiply"]
    for a, b in ((whole(n), whole(m, seed=1)) for n, m in ((5, 5), (1, 4), (4, 1), (0, 1), (3, 3))):
        assert_array_equal(compiled(a, b).numpy(), np.maximum(a, 0) * np.abs(b))


def test_a_call_sets_declared_sizes(rt, monkeypatch):
    planned, x = count_calls(monkeypatch, Plans, "_new_plan"), np.arange(40, dtype="f4").reshape(2, 20)
    compiled = rt.compile(lambda x, k: shunter.topk(x, k)[1], {"x": {"shape": [-1, 20]}}, sizes={"k": 3})
    for k in range(1, 21):
        assert compiled(x, k=k).tolist() == [list(range(19, 19 - k, -1))] * 2
    assert len(planned) == 1
    loaded = rt.load_pipeline(compiled.to_json())
    outer = rt.compile(lambda x: loaded(x, k=x.shape[0])["output"], {"x": {"shape": [-1, 20]}})
    assert (compiled(x).shape, loaded(x)["output"].shape, loaded(x=x, k=5)["output"].shape) == ((2, 3), (2, 3), (2, 5))
    assert outer(x).shape == (2, 2)
    assert "int64[2, 7]" in loaded.explain(x, k=7) or "float32[2, 7]" in loaded.explain(x, k=7)
    for k, cause in ((21, "from 0 to 20"), (-1, "k must be at least 0"), (1.5, "k must be a whole number")):
        with pytest.raises(shunter.ShunterError, match=cause):
            loaded(x, k=k)


EAGER = [
    (lambda x: x * 2.0 + x[0], None),
    (lambda x: x @ x.T, None),
    (lambda x: x[::-1].sum(0) > 3, None),
    (lambda x: x.argmax(), None),
    (lambda x: shunter.concat([x, x[:1]]), lambda x: np.concatenate([x, x[:1]])),
    (lambda x: shunter.topk(x, x.shape[1])[0], lambda x: -np.sort(-x)),
    (lambda x: x.reshape(-1, x.shape[0]), None),
]


@pytest.mark.parametrize(("function", "reference"), EAGER)
def test_an_eager_op_comes_through_python_once(rt, monkeypatch, function, reference):
    function(rt.tensor(whole(3, 4)))
    learned = count_calls(monkeypatch, Engine, "learn")
    for shape in itertools.product((1, 2, 7, 33), repeat=2):
        x = whole(*shape)
        assert_array_equal(function(rt.tensor(x)).numpy(), (reference or function)(x), strict=True)
    assert not learned


def outcome(function, *args):
    try:
        return np.asarray(function(*args)).tolist()
    except (IndexError, ValueError):
        return "refused"


BOUNDS = (None, 0, 1, 3, 9, -1, -2, -9, np.int64(2), 2**63 - 1, -(2**63), 10**30)
PARTS = [*BOUNDS, ..., *itertools.starmap(slice, itertools.product(BOUNDS, BOUNDS, (None, 0, 2, -1, -2, 2**62)))]


@pytest.mark.parametrize("shape", [(4, 3), (0, 3), (1, 1), (4,)])
def test_a_view_by_rule_is_numpys(rt, monkeypatch, shape):
    x = np.arange(np.prod(shape)).reshape(shape)
    t, indices = rt.tensor(x), [index for part in PARTS for index in (part, (slice(None), part), (0, part))]
    for index in indices:
        assert outcome(t.__getitem__, index) == outcome(lambda i: x[i] if i != 10**30 else x[9], index), index
    by_python = count_calls(monkeypatch, indexing, "parse_index")
    assert t[:0].tolist() == t[9:].tolist() == []
    assert not by_python


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64", "float16", "float32", "float64"])
def test_a_number_by_rule_is_as_the_first_time(dtype):
    def write(t, number):
        t[1] = number
        return t

    numbers = [True, 0, 1, -129, 127, 2**31, 2**53 + 1, 2**63, 0.1, -0.0, 65520.0, 1e300, float("nan"), 16777217]
    with shunter.Runtime() as warm, shunter.Runtime() as cold:
        for function, number in itertools.product((shunter.multiply, shunter.less, shunter.subtract, write), numbers):
            outcomes = []
            for rt in (warm, cold):
                try:
                    function(rt.ones(3, dtype), type(number)(1)) if rt is warm else rt._engine.forget()
                    outcomes.append(repr(function(rt.ones(3, dtype), number)))
                except shunter.ShunterError as error:
                    outcomes.append(str(error))
            assert outcomes[0] == outcomes[1]


def test_a_write_by_rule_spares_snapshots_and_drops_packed_forms(rt, monkeypatch):
    x, weights = rt.ones((8, 128)), rt.ones((128, 128))
    weights[0], weights[0, 0] = x[0], 1
    x @ weights, x @ weights
    by_python = count_calls(monkeypatch, indexing, "parse_index")
    weights[5, 7] = 3
    assert not by_python
    assert (x @ weights).numpy()[0, 7] == 130
    before = weights.numpy()
    weights[5, 7], weights[6] = 4, weights[5]
    assert (before[5, 7], weights.numpy()[6, 7]) == (3, 4)
