"""Sizes, branches and loops that depend on values."""

import json

import numpy as np
import pytest

import shunter
from shunter import ArgumentError, ShapeError, cond, while_loop
from shunter._execution import plans

X = {"x": {"shape": [-1]}}


def positives(x):
    kept = x[x > 0]
    return kept, kept.sum() / (kept.shape[0] + 1), shunter.arange(kept.shape[0])


def best_few(x):
    return shunter.topk(x, (x > 0).sum())[0], x[: x.argmax()], x[-(x > 0).sum().item() :]


def places(x):
    return shunter.nonzero(x[:, None] > x)


def branches(x):
    return cond(x.sum() > 0, lambda: (x * 2, x[:1]), lambda: (x, shunter.concat([x, x])))


def halvings(x):
    return while_loop(lambda state: abs(state[0]).max() > 0.1, lambda state: (state[0] / 2, state[1] + 1), (x, 0))


def growing(x):
    def turn(state):
        last = state["seen"][-1:]
        return {"seen": shunter.concat([state["seen"], cond(last > 0, lambda: last - 1, lambda: last * 2)])}

    seen = while_loop(lambda state: abs(state["seen"]).sum() < 30, turn, {"seen": x + 0.5})["seen"]
    return seen, seen.reshape(1, seen.shape[0])


def writes_across_cuts(x):
    h = x * 1
    front, flat = h[:2], h.reshape(-1, 1)
    h[h < 0] *= -3

    def turn(i):
        front[...] += 1
        return i + 1

    while_loop(lambda i: i < h.argmax(), turn, 0)
    cond(x[0] > 0, lambda: flat.__setitem__(-1, 9), lambda: None)
    return h, front


def in_numpy(function, x):
    if function is positives:
        return x[x > 0], np.float32(x[x > 0].sum() / ((x > 0).sum() + 1)), np.arange((x > 0).sum())
    if function is best_few:
        return -np.sort(-x[x > 0]), x[: x.argmax()], x[-(x > 0).sum() :]
    if function is places:
        return np.nonzero(x[:, None] > x)
    if function is branches:
        return (x * 2, x[:1]) if x.sum() > 0 else (x, np.tile(x, 2))
    if function is halvings:
        turns = int(np.ceil(np.log2(np.abs(x).max() / 0.1)))
        return x / 2**turns, np.int64(turns)
    if function is growing:
        x = x + 0.5
        while np.abs(x).sum() < 30:
            x = np.append(x, x[-1] - 1 if x[-1] > 0 else x[-1] * 2)
        return x, x[None]
    h = np.where(x < 0, x * -3, x)
    turns = 0
    while turns < h.argmax():
        h[:2] += 1
        turns += 1
    h[-1] = 9 if x[0] > 0 else h[-1]
    return h, h[:2]


@pytest.mark.parametrize("function", [positives, best_few, places, branches, halvings, growing, writes_across_cuts])
def test_every_way_to_run_it_gives_what_numpy_does(rt, function, tmp_path):
    declared = rt.compile(function, X)
    declared.save(tmp_path / "saved.safetensors")
    loaded = rt.load_pipeline(tmp_path / "saved.safetensors")
    outer = rt.compile(lambda y: loaded(y * 1), {"y": {"shape": ["n"]}})
    ways = [function, rt.compile(function), declared, loaded, outer, rt.load_pipeline(outer.to_json())]
    for x in ([3, -1, 2], [-1, -2, -5], [4], [1, -2, 0, 7, 7, -3]):
        x = np.array(x, "float32")
        for way in ways:
            results = way(rt.tensor(x))
            for got, wanted in zip(
                results.values() if isinstance(results, dict) else results, in_numpy(function, x), strict=True
            ):
                np.testing.assert_array_equal(got.numpy(), wanted, strict=True)


def test_the_steps_after_a_cut_are_planned_once(rt, monkeypatch):
    compiled, schedules = rt.compile(positives, X), []
    compiled(rt.randn(500, seed=0))
    monkeypatch.setattr(plans, "schedule", lambda *args, real=plans.schedule: schedules.append(args) or real(*args))
    for length in range(100, 300):
        x = np.random.default_rng(length).standard_normal(length).astype("float32")
        np.testing.assert_array_equal(compiled(x)[0].numpy(), x[x > 0])
    assert not schedules


def test_only_the_branch_that_is_taken_runs(rt):
    pick = rt.compile(lambda x, i: cond(i < 3, lambda: x[i], lambda: x[0] * 0))
    assert [pick(rt.arange(3), rt.tensor(i)).item() for i in (2, 7)] == [2, 0]
    with pytest.raises(IndexError, match=r"cond.*if_true.*index -9 is out of range"):
        pick(rt.arange(3), rt.tensor(-9))


def test_results_are_new_tensors(rt):
    def function(x):
        return cond(x[0] > 0, lambda: x, lambda: x), while_loop(lambda y: y[0] < 0, lambda y: y, x)

    for way in (function, rt.compile(function)):
        for result in way(x := rt.ones(2)):
            result += 1
        assert x.tolist() == [1, 1]


def test_an_array_argument_may_be_a_size(rt):
    shaped = rt.compile(lambda x, shape, k: shunter.topk(x.reshape(shape), k)[0])
    assert shaped(rt.arange(6), np.array([2, 3]), np.int64(1)).tolist() == [[2], [5]]
    assert shaped(rt.arange(6), np.array([1, 6]), np.int64(2)).tolist() == [[5, 4]]
    with pytest.raises(ShapeError, match="k must be from 0 to 3, not -1"):
        shaped(rt.arange(6), np.array([2, 3]), np.int64(-1))


def test_explain_and_export_name_the_cut(rt, tmp_path):
    compiled = rt.compile(positives, X)
    assert "cut at step 2 (item" in compiled.explain(rt.ones(3))
    with pytest.raises(ArgumentError, match=r"export: step 2 \(item.*depend on values"):
        compiled.export(tmp_path / "positives.c", "c", shapes={"x": [3]})


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, ArgumentError, "cond"),
        (lambda x: x[: int(x.argmax())], ArgumentError, r"item\(\) is a size"),
        (lambda x: cond(True, x, x), ArgumentError, "if_true must be a function"),
        (lambda x: cond(x > 0, lambda: x, lambda: x), ShapeError, "must have a single element"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x.sum()), ShapeError, "agree in their dtypes and numbers of axes"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: (x, x)), ArgumentError, r"if_false returns \(tensor, tensor\)"),
        (
            lambda x: (kept := [], cond(x[0] > 0, lambda: kept.append(-x), lambda: None), kept[0] + 1),
            ArgumentError,
            "outside",
        ),
    ],
)
def test_what_cannot_be_traced_names_the_way_out(rt, function, error, message):
    with pytest.raises(error, match=message):
        rt.compile(function)(rt.ones(3))


class Box:
    pass


class Slotted:
    __slots__ = ("scale",)


def changes_to_python_state(x):
    """Each with a way to see it."""
    y, turns, big, flags, log, box, slotted, array = x, 0, x * 5, {"on": 1}, [], Box(), Slotted(), np.ones(1, "float32")

    def rebind():
        nonlocal y
        y = big

    def count():
        nonlocal turns
        turns += 1

    def set_item():
        flags["on"] = 2

    def set_attribute():
        box.scale = 2

    def set_slot():
        slotted.scale = 2

    def set_global():
        global SCALE
        SCALE = object()

    def write_array():
        array[0] = 2

    return [
        rebind,
        count,
        set_item,
        set_attribute,
        set_slot,
        set_global,
        write_array,
        lambda: log.append(1),
        lambda: count(),
    ]


@pytest.mark.parametrize("which", range(9))
@pytest.mark.parametrize("inputs", [None, X])
def test_a_block_that_changes_python_state_is_refused(rt, which, inputs):
    def in_a_branch(x):
        cond(x.sum() > 100, changes_to_python_state(x)[which], lambda: None)
        return x

    def in_a_body(x):
        change = changes_to_python_state(x)[which]
        return while_loop(lambda i: i < 3, lambda i: change() or i + 1, 0)

    for function in (in_a_branch, in_a_body):
        with pytest.raises(ArgumentError, match=r"changes .* outside it, but is traced once"):
            rt.compile(function, inputs)(rt.ones(3))


def test_a_block_may_write_tensors_and_change_what_it_made(rt):
    def function(x):
        y, tensors = x * 2, {"z": x * 3}

        def branch():
            nonlocal y
            y += 1
            tensors["z"] += 1
            parts, box = [], Box()
            box.y = y
            parts.append(box.y)
            return shunter.concat(parts)

        return cond(x[0] > 0, branch, lambda: x), y, tensors["z"]

    compiled = rt.compile(function, X)
    assert [x.tolist() for x in compiled([1.0])] == [[3], [3], [4]]
    assert [x.tolist() for x in compiled([-1.0])] == [[-1], [-2], [-3]]


def test_a_condition_on_a_size(rt):
    def largest_positive(x):
        y = x[x > 0]
        return cond(shunter.greater(y.shape[0], 0), y.max, lambda: 0.0)

    compiled = rt.compile(largest_positive)
    assert [compiled(rt.tensor(x)).item() for x in ([-1.0, -2.0], [3.0, -2.0])] == [0, 3]


def test_a_tensor_sets_an_inner_pipelines_size(rt):
    top = rt.compile(lambda x, k: shunter.topk(x, k)[0], X, sizes={"k": 1})
    assert rt.compile(lambda x: top(x, k=(x > 2).sum()), X)([1.0, 4.0, 3.0]).tolist() == [4, 3]


def test_sizes_at_their_edges(rt):
    total = rt.compile(lambda x: shunter.logsumexp(x[x > 0]), X)
    assert [total([value]).item() for value in (-1.0, 1000.0, -1.0)] == [-np.inf, 1000, -np.inf]
    assert [shunter.logsumexp(rt.full((1, n), 1000.0), 1).item() for n in (0, 1, 0)] == [-np.inf, 1000, -np.inf]
    assert rt.compile(lambda x, k: x[::-k], X, sizes={"k": 2})([1.0, 2.0, 3.0]).tolist() == [3, 1]
    counting = rt.compile(lambda x, k: (x + shunter.arange(k), x + shunter.arange(x.shape[0])[-1:]), X, sizes={"k": 1})
    assert [x.tolist() for x in counting([0.0, 0.0, 0.0])] == [[0, 0, 0], [2, 2, 2]]
    assert counting([0.0, 0.0, 0.0], k=3)[0].tolist() == [0, 1, 2]
    assert shunter.nonzero([0, 1e-60])[0].tolist() == shunter.first_nonzero([0, 1e-60], 1).tolist() == [1]
    cubed = rt.compile(lambda x, k: x * (k * k * k), X, sizes={"k": 2})
    assert cubed([1.0]).tolist() == [8]
    with pytest.raises(shunter.DTypeError, match="beyond 2"):
        cubed([1.0], k=2**30)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cond(x.shape[0] > 1, x.max, x.min), r"shunter\.greater"),
        (lambda x: x * np.prod(x.shape), r"math\.prod"),
        (lambda x: x / len(x), r"x\.shape\[0\] for len"),
        (lambda x: x[[0, x.shape[0] - 1]], "concat"),
        (lambda x: x + [x[0], x[1]], "concat"),  # noqa: RUF005
        (lambda x: x * abs(x.shape[0]), "no value while tracing"),
    ],
)
def test_what_a_named_size_cannot_do_names_the_way_out(rt, function, message):
    with pytest.raises(ArgumentError, match=message):
        rt.compile(function, X)


def test_a_loop_in_json(rt):
    document = {
        "version": 2,
        "inputs": {"x": {"shape": [-1]}},
        "steps": [
            {
                "op": "while_loop",
                "state": ["x"],
                "out": ["y"],
                "condition": {
                    "steps": [{"op": "sum", "x": "y", "out": "s"}, {"op": "less", "a": "s", "b": 7, "out": "go"}],
                    "outputs": "go",
                },
                "body": {"steps": [{"op": "concat", "tensors": ["y", "y"], "out": "twice"}], "outputs": "twice"},
            },
            {"op": "divide", "a": "y", "b": "_y_0", "out": "shares"},
        ],
        "outputs": "shares",
    }
    with pytest.raises(shunter.FormatError, match='the body changes the size _y_0; list it in "changing"'):
        rt.load_pipeline(json.dumps(document))
    document["steps"][0]["changing"] = ["_y_0"]
    assert rt.load_pipeline(document)(x=[1.0])["shares"].tolist() == [0.125] * 8
