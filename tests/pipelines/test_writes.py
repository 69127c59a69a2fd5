"""Writes in a compiled function: in place, in program order, and as they are eagerly."""

import json
import threading
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shunter
from shunter import ArgumentError


def random_program(random):
    """On square matrices. It names them by their places in a list, to which views and results are added."""
    rows, kinds = [0, -1, slice(1, 3), slice(None, None, -1)], ["view", "new", "new", "row", "add", "add", "pick"]
    moves = [
        (random.choice(kinds), random.getrandbits(8), random.getrandbits(8), random.choice(rows), random.randrange(4))
        for _ in range(random.randint(2, 12))
    ]

    def program(a, b, at, captured, zeros):
        known = [a, b, captured, zeros((4, 4), "float32")]
        for kind, first, second, row, which in moves:
            x, y = known[-1 - first % len(known)], known[-1 - second % len(known)]
            if kind == "view":
                known.append([x.T, x[::-1], x[:, ::-1], x.reshape(2, 8).reshape(4, 4)][which])
            elif kind == "new":
                known.append([x + y, x * 2, (x @ y) % 7, x - x.sum(0)][which] * 1)
            elif kind == "row":
                x[row] = [y[row], 3, y[0], y.T[row] + 1][which]
            elif kind == "add":
                part = [x, x[1:], x[at], x[:, at]][which]
                part += [y, y[:-1], y[0], y[at]][which]
            else:
                x[[at, [0, 2], x > 2, (at, slice(None, 2))][which]] = 5 if which else y[1]
        return [x * 1 for x in known[-3:]]

    return program


def in_c_order(function):
    """NumPy's results follow their operands' order in memory, which decides whether a reshape of them copies."""

    class COrder(np.ndarray):
        def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
            out = keywords.pop("out", None)
            result = np.array(getattr(ufunc, method)(*map(np.asarray, inputs), **keywords), order="C").view(COrder)
            if out:
                out[0][...] = result
            return out[0] if out else result

        def __setitem__(self, index, value):  # NumPy overlooks some overlaps of two vectors
            super().__setitem__(index, np.array(value))

    return lambda *arrays: function(*(x.view(COrder) for x in arrays), lambda *args: np.zeros(*args).view(COrder))


@settings(max_examples=settings().max_examples * 6)
@given(random=st.randoms(use_true_random=True), named=st.booleans(), aliased=st.booleans())
def test_random_programs_do_what_numpy_does(random, named, aliased):
    rt, program = shunter.default_runtime(), random_program(random)
    arrays = [np.arange(n, 16 + n, dtype="float32").reshape(4, 4) % 5 for n in range(3)]
    tensors = list(map(rt.tensor, arrays))
    if aliased:
        arrays[1], tensors[1] = arrays[2].T, tensors[2].T
    inputs = {"a": {"shape": ["n", "n"]}, "b": {"shape": ["n", "n"]}, "at": {"dtype": "int64", "shape": []}}
    compiled = rt.compile(lambda a, b, at: program(a, b, at, tensors[2], rt.zeros), inputs if named else None)
    for at in (2, -1):
        for array, tensor in zip(arrays, tensors, strict=True):  # so that sums stay exact
            array %= 5
            tensor %= 5
        expected = in_c_order(lambda a, b, c, zeros, at=at: program(a, b, at, c, zeros))(*arrays)
        results = compiled(*tensors[:2], rt.tensor(at))
        for got, wanted in zip([*results, *tensors], [*expected, *arrays], strict=True):
            np.testing.assert_array_equal(got.numpy(), wanted)


def decoder(rt, layers=3):
    caches, weights = [rt.zeros((64, 8)) for _ in range(layers)], rt.randn((8, 8), seed=0)

    def step(x, n):
        for cache in caches:
            cache[n] = x[0] @ weights
            x = shunter.attention(x, cache[: n + 1], cache[: n + 1]) + x @ cache[:8].T
        return x

    return step, caches


def test_a_cache_is_written_in_place_by_one_native_call(rt):
    (eager, wanted), (step, caches) = decoder(rt), decoder(rt)
    compiled = rt.compile(step, {"x": {"shape": [1, 8]}}, sizes={"n": 0})
    addresses = [cache.numpy().ctypes.data for cache in caches]
    for n in range(40):
        x = rt.randn((1, 8), seed=n) / 8
        np.testing.assert_allclose(compiled(x, n=n).numpy(), eager(x, n).numpy(), rtol=1e-4, atol=1e-5)
    assert addresses == [cache.numpy().ctypes.data for cache in caches]
    np.testing.assert_allclose(caches[-1].numpy(), wanted[-1].numpy(), rtol=1e-4, atol=1e-5)
    linked = compiled._latest()
    plans = {id(linked.plans.find([x, *linked.refs], (n,))) for n in range(2, 60)}
    assert len(plans) == 1
    assert type(linked.plans.find([x, *linked.refs], (5,))).__name__ == "NativePlan"
    with pytest.raises(IndexError, match="index 64 is out of range"):
        compiled(x, n=64)


def test_a_snapshot_keeps_its_values_and_packed_weights_follow(rt):
    weights, x = rt.ones((64, 64)), rt.ones((8, 64))

    def double():
        weights[...] *= 2

    compiled, before = rt.compile(double), weights.numpy()
    for power in range(1, 5):
        assert compiled() is None
        assert [(x @ weights)[0, 0].item() for _ in range(3)] == [64 * 2**power] * 3
    assert (before == 1).all()


def test_other_threads_see_each_run_whole_and_lose_no_write(rt):
    t = rt.zeros(200_000)

    def count():
        t[:100_000] += 1
        t[100_000:] += 1

    compiled, spreads = rt.compile(count), []
    writers = [threading.Thread(target=lambda: [compiled() for _ in range(100)]) for _ in range(2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        spreads.append(np.ptp(t.numpy()))
    assert not any(spreads)
    assert (t.numpy() == 200).all()


def test_an_array_argument_is_written_and_explain_writes_nothing(rt):
    @rt.compile
    def bump(x):
        x += 1
        return x.sum()

    x = np.zeros(3, "float32")
    assert "assign" in bump.explain(x)
    assert (bump(x).item(), bump(x).item(), x.tolist()) == (3, 6, [2, 2, 2])
    total = rt.ones(2).sum()  # a scalar, which += leaves alone
    assert (bump(total).item(), total.item()) == (3, 2)


@pytest.mark.parametrize(
    "write",
    [
        "t[0] = x[0]",
        "t[0] += 1",
        "t += 1",
        "model.t += x",
        "model.t[0] = 1",
        "ts[0] += x",
        "for m in [model]: m.t[0] = 1",
    ],
)
def test_a_tensor_that_is_only_written_is_followed_when_it_is_replaced(rt, write):
    names = {"model": types.SimpleNamespace(), "ts": [None]}
    exec(f"def function(x):\n global t\n {write}", names)
    compiled = rt.compile(names["function"])
    for _ in range(2):
        names["t"] = names["model"].t = names["ts"][0] = t = rt.zeros(1)
        compiled(rt.ones(1))
        assert t.tolist() == [1]


def test_a_saved_pipeline_writes_its_own_weights(rt, tmp_path):
    total = rt.zeros(2)
    compiled = rt.compile(lambda x: total.__iadd__(x) * 1, {"x": {"shape": [2]}})
    with pytest.raises(ArgumentError, match="use save"):
        compiled.to_json()
    compiled.save(tmp_path / "total.safetensors")
    loaded = rt.load_pipeline(tmp_path / "total.safetensors")
    assert [loaded(x=[1, 2])["output"].tolist() for _ in range(2)] == [[1, 2], [2, 4]]
    assert total.tolist() == [0, 0]


def test_a_bad_index_writes_nothing(rt):
    t = rt.zeros(5)
    put = rt.compile(lambda rows: t.__setitem__(rows, 1))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        put(np.array([0, 5]))
    assert not t.numpy().any()


def test_a_cache_that_the_first_call_makes(rt):
    class Model:
        cache = None

        def step(self, x):
            self.cache = rt.zeros(3) if self.cache is None else self.cache
            self.cache[1:] += x
            return self.cache * 1

    model = Model()
    step = rt.compile(model.step)
    assert [step(rt.ones(2)).tolist() for _ in range(3)] == [[0, n, n] for n in (1, 2, 3)]
    with pytest.raises(ArgumentError, match="make the tensor before compile"):
        rt.compile(Model().step, {"x": {"shape": [2]}})


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (np.zeros(2, "uint8"), "would be lost"),
        ([1.0, 2.0], "a list argument"),
        (np.broadcast_to(np.float32(0), 2), "read-only"),
    ],
)
def test_a_write_that_the_caller_would_not_see_is_refused(rt, argument, message):
    with pytest.raises(ArgumentError, match=message):
        rt.compile(lambda x: x.__setitem__(0, 1))(argument)


def test_what_is_made_only_once_cannot_be_written(rt, tmp_path):
    def add_to(make):
        def function(x):
            h = make()
            h[0] += x[0]
            return h

        return rt.compile(function)

    np.save(path := tmp_path / "h.npy", np.ones(2, "float32"))
    for make in (lambda: rt.tensor([1.0, 2.0]), lambda: rt.randn(2, seed=1)[::-1], lambda: rt.load(path)):
        with pytest.raises(ArgumentError, match="write to a copy"):
            add_to(make)(rt.ones(1))
    compiled = add_to(lambda: +rt.tensor([1.0, 2.0]))
    assert [compiled(rt.ones(1)).tolist() for _ in range(2)] == [[2, 2]] * 2
    with pytest.raises(ArgumentError, match="captured array"):
        rt.compile(lambda x: shunter.exp(x, out=np.zeros(1, "float32")))(rt.ones(1))


def test_an_inner_pipeline_writes_for_the_outer(rt):
    inner = rt.compile(lambda x: x.__setitem__(slice(1), 7), {"x": {"shape": [-1]}})

    def outer(x):
        before, h = x * 1, x * 2
        inner(h)
        inner(x[::-1])
        return before, h

    x = rt.ones(3)
    assert [each.tolist() for each in (*rt.compile(outer)(x), x)] == [[1, 1, 1], [7, 2, 2], [1, 1, 7]]


def test_export_refuses_a_write_to_an_input(rt, tmp_path):
    pipeline = rt.compile(lambda x: x.__iadd__(1), {"x": {"shape": [2]}})
    with pytest.raises(ArgumentError, match="writes to the input 'x', which export does not allow"):
        pipeline.export(tmp_path / "add.c", "c")


def test_json_cannot_write_a_constant(rt):
    steps = [{"op": "index", "x": [1, 2], "index": [[1]], "out": "v"}, {"op": "assign", "x": "v", "value": 0}]
    with pytest.raises(ArgumentError, match=r"step 1 \(assign\): a constant"):
        rt.load_pipeline(json.dumps({"version": 2, "steps": steps, "outputs": "v"}))
