"""What the planner makes of a graph."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from shunter._execution import recent
from tests.pipelines.plans import groups_of, plan_of, whole


def loaded(rt, steps, outputs, shape=(4,)):
    document = {"version": 1, "inputs": {"x": {"shape": shape}}, "steps": steps, "outputs": outputs}
    return rt.load_pipeline(document)


def test_constants_are_folded(rt):
    steps = [
        {"op": "matmul", "a": [[1, 2], [3, 4]], "b": [[1, 0], [1, 1]], "out": "product"},
        {"op": "reshape", "x": "product", "shape": [4], "out": "flat"},
        {"op": "negative", "x": "flat", "out": "folded"},
        {"op": "add", "a": "x", "b": "folded", "out": "y"},
    ]
    pipeline = loaded(rt, steps, ["y"])
    assert groups_of(pipeline, whole(4)) == ["add"]
    assert_array_equal(pipeline(x=whole(4))["y"].numpy(), whole(4) - [3, 2, 7, 4])


def test_repeated_steps_run_once_and_dead_ones_never(rt):
    def function(x):
        shunter.take(x, [99])  # which would fail
        return (x @ x).sum(axis=0) + (x @ x).sum(axis=0)

    pipeline, x = rt.compile(function), whole(4, 4)
    assert groups_of(pipeline, x) == ["matmul", "sum", "add"]
    assert_array_equal(pipeline(x).numpy(), 2 * (x @ x).sum(0))


def test_each_short_product_of_a_residual_block_takes_its_own_bias(rt):
    def block(x, main, shortcut, bias):
        return shunter.relu((x @ shortcut + bias[0]) + (x @ main + bias[1]))

    x, main, shortcut, bias = operands = whole(9, 8), whole(8, 20), whole(8, 20, seed=1), whole(2, 20)
    pipeline = rt.compile(block)
    assert groups_of(pipeline, *operands) == ["matmul+add", "matmul+add+add+relu"]
    assert_array_equal(pipeline(*operands).numpy(), np.maximum(x @ shortcut + x @ main + bias.sum(0), 0))


def test_steps_that_differ_only_in_a_zeros_sign_stay_apart(rt):
    plus, minus = rt.compile(lambda x: (x / 0.0, x / -0.0))(np.ones(1, np.float32))
    assert (plus.item(), minus.item()) == (np.inf, -np.inf)


def test_generated_tensors_take_no_memory(rt):
    count = 1 << 22
    pipeline = rt.compile(
        lambda x: (shunter.arange(count, dtype="int64") * shunter.full((count,), 2, "int64") + x).sum()
    )
    assert pipeline(np.array(1)).item() == count**2
    assert plan_of(pipeline, np.array(1))["peak_bytes"]["cpu"] < 1 << 20


@pytest.mark.parametrize("masked", [False, True])
def test_a_search_never_holds_its_scores(masked):
    rows, queries = whole(60_000, 4), whole(200, 4, seed=1)  # the scores would take 48 MB
    mask = np.arange(len(rows)) % 3 == 0 if masked else None
    with shunter.Runtime(memory_limit="16MiB", tuning="frozen") as rt:
        resident = rt.tensor(rows)
        values, _ = rt.compile(lambda q: shunter.topk(q @ resident.T, 5, mask=mask))(queries)
        assert_array_equal(values.numpy(), -np.sort(-(queries @ rows[:: 3 if masked else 1].T))[:, :5])
        with pytest.raises(shunter.LimitError):
            queries @ resident.T


def test_buffers_are_reused_within_one_native_call(rt):
    def function(x):
        for _ in range(40):
            x = shunter.softmax(x)
        return x

    x = whole(256, 1024)
    plan = plan_of(rt.compile(function), x)
    assert (plan["native_calls"], len(plan["actions"])) == (1, 40)
    assert plan["peak_bytes"]["cpu"] < 3.5 * x.nbytes


def test_a_plan_past_the_memory_limit_is_refused():
    with shunter.Runtime(memory_limit="8MiB") as rt, pytest.raises(shunter.LimitError, match="memory"):
        rt.compile(lambda x: shunter.softmax(x[:, None] * x).sum())(whole(30_000))


def test_the_cache_of_plans_is_bounded(rt, monkeypatch):
    monkeypatch.setattr(recent, "MOST_ITEMS", 4)
    pipeline, x = rt.compile(lambda x: x + 1, inputs={"x": {"shape": [3]}}), whole(40)
    for step in (*range(1, 12), 1):
        assert_array_equal(pipeline(x[::step][:3]).numpy(), x[::step][:3] + 1)
    assert len(pipeline._latest().plans._plans) == len(pipeline._latest().plans._schedules) == 4


def long_graph(rt, count):
    """Fused runs, views, and values that are read again much later."""

    def step(at):
        last = f"v{at - 1}" if at else "x"
        if at % 5 == 4:
            return {"op": "slice", "x": last, "axis": 0, "step": -1}
        return (
            {"op": "add", "a": last, "b": 1}
            if at % 5
            else {"op": "maximum", "a": last, "b": f"v{at // 2}"[: 9 * at] or 0}
        )

    return loaded(rt, [step(at) | {"out": f"v{at}"} for at in range(count)], [f"v{count - 1}"])


def test_ten_thousand_steps_work_and_more_are_refused(rt):
    (result,) = long_graph(rt, 10_000)(x=np.arange(4, dtype="f4")).values()
    values = []
    for at in range(10_000):
        last = values[-1] if at else np.arange(4, dtype="f4")
        values.append(
            last[::-1] if at % 5 == 4 else last + 1 if at % 5 else np.maximum(last, values[at // 2] if at else 0)
        )
    assert_array_equal(result.numpy(), values[-1])
    with pytest.raises(shunter.LimitError, match="10,000 steps"):
        long_graph(rt, 10_001)

    def endless(x):
        while True:
            x = -x

    with pytest.raises(shunter.LimitError, match="10,000 steps"):
        rt.compile(endless)(whole(1))


def test_the_work_of_planning_is_linear_in_the_steps(rt):
    def calls_made(count):
        calls = []
        sys.setprofile(lambda *event: calls.append(None))
        try:
            long_graph(rt, count)(x=whole(4))
        finally:
            sys.setprofile(None)
        return len(calls)

    calls_made(10)
    assert calls_made(1000) < 10.5 * calls_made(100)


def test_explain_gives_groups_backends_times_transfers_and_memory(rt):
    weights, x = rt.tensor(whole(8, 8)), whole(2, 8)
    pipeline = rt.compile(lambda x: shunter.softmax(shunter.relu(x @ weights + 1)))
    assert "not yet run" in pipeline.explain(x)
    backend = pipeline(x).backend
    text = pipeline.explain(x)
    for part in ("4 steps in 2 kernels, 1 fused", "matmul+add+relu", backend, "predicted", "transfers: 0", "on cpu"):
        assert part in text
    assert "not yet run" not in text
    assert [(row["op"], row["calls"]) for row in sorted(rt.profile()["ops"], key=lambda row: row["op"])] == [
        ("matmul+add+relu", 1),
        ("softmax", 1),
    ]


def test_fusion_does_not_keep_many_results_in_memory():
    def function(x):
        return sum(shunter.sort(x + i)[-1] for i in range(40))

    with shunter.Runtime(memory_limit="4MiB") as rt:
        assert rt.compile(function)(rt.arange(50_000)).item() == sum(49_999 + i for i in range(40))


def test_a_matmul_reads_the_mask_that_its_factor_was_converted_from(rt):
    def function(labels, x):
        return (labels[:, None] == np.arange(24)).astype("float32")[5:, 2:].T @ x[5:] + 1

    labels, x = np.arange(600) * 7 % 24, whole(600, 40)
    for inputs in (None, {"labels": {"dtype": "int64", "shape": ["n"]}, "x": {"shape": ["n", 40]}}):
        pipeline = rt.compile(function, inputs)
        assert groups_of(pipeline, labels, x) == ["equal", "matmul+add"]
        np.testing.assert_array_equal(pipeline(labels, x).numpy(), function(labels, x), strict=True)
