"""Whole graphs on simulated cards."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from tests.pipelines.plans import plan_of, whole
from tests.simulated import Machine, Speed, transfers

CPU, GPU = "cpu/simulated", "cuda:0/simulated"
MODEST = Speed(30e-6, 400e9, 100e9)  # twice the host


def machine_with(computes=False, cards=1, **card):
    machine = Machine(computes)
    for _ in range(cards):
        machine.add(lazy=True, **card)
    return machine


def seconds_of(machine, rt, pipeline, *inputs, selector="auto"):
    """Of a run that ends with its results on the host, once the weights have settled."""
    with rt.use(selector):
        for _ in range(4):
            start, results = machine.seconds, pipeline(*inputs)
            for result in results if isinstance(results, tuple) else (results,):
                result.numpy()
    return machine.seconds - start


def backends_of(pipeline, *inputs):
    return [(each["group"], each["backend"]) for each in plan_of(pipeline, *inputs)["actions"] if "group" in each]


def test_small_graphs_stay_on_the_cpu():
    rt = machine_with().runtime()
    weights = rt.ones((16, 16))
    pipeline = rt.compile(lambda x: shunter.softmax(x @ weights))
    assert {pipeline(whole(4, 16)).backend for _ in range(100)} == {CPU}
    assert transfers(rt) == {}


def test_a_chain_moves_although_no_step_would_repay_the_upload_alone():
    def chain(x):
        for _ in range(12):
            x = shunter.softmax(x)
        return x

    rt = machine_with().runtime()
    x = np.ones((2048, 2048), np.float32)
    assert shunter.softmax(rt.tensor(x)).backend == CPU
    result = rt.compile(chain)(x)
    assert (result.backend, transfers(rt)) == (GPU, {("cpu", "cuda:0"): 1})


def test_weights_move_once_they_have_repaid_it():
    rt = machine_with().runtime()
    weights = rt.ones((384, 20_000))
    pipeline = rt.compile(lambda q: shunter.topk(q @ weights, 3)[1])
    backends = [pipeline(whole(1, 384)).backend for _ in range(20)]
    assert (backends[0], backends[-1], sorted(backends)) == (CPU, GPU, backends)
    rt.synchronize()
    (uploads,) = [row for row in rt.profile()["transfers"] if row["source"] == "cpu"]
    assert uploads["bytes"] == 4 * 384 * (20_000 + backends.count(GPU))


def test_independent_branches_run_at_once():
    machine = machine_with(speed=MODEST)
    rt = machine.runtime()
    weights = [rt.ones((400, 400)) for _ in range(6)]  # each too small to be worth splitting
    pipeline = rt.compile(lambda x: tuple((x @ each).sum() for each in weights))
    x = np.ones((500, 400), np.float32)
    alone = [seconds_of(machine, rt, pipeline, x, selector=selector) for selector in ("cpu", "cuda:0")]
    assert seconds_of(machine, rt, pipeline, x) < 0.85 * min(alone)
    assert {backend for group, backend in backends_of(pipeline, x) if group == "matmul"} == {CPU, GPU}


@pytest.mark.parametrize(("cards", "most"), [(1, 0.75), (2, 0.5)])
def test_a_split_matmul_beats_each_device_alone(cards, most):
    machine = machine_with(speed=MODEST, cards=cards)
    rt = machine.runtime()
    weights, x = rt.ones((4096, 2048)), np.ones((2048, 4096), np.float32)
    pipeline = rt.compile(lambda x: x @ weights)
    alone = [seconds_of(machine, rt, pipeline, x, selector=selector) for selector in ("cpu", "cuda:0")]
    assert seconds_of(machine, rt, pipeline, x) < most * min(alone)
    parts = {
        each["backend"]: np.prod(each["shape"]) for each in plan_of(pipeline, x)["actions"] if "matmul" in str(each)
    }
    assert parts[GPU] / parts[CPU] == pytest.approx(2, rel=0.15)


def test_a_split_gives_the_right_answer_and_is_not_made_when_deterministic():
    a, b, bias = whole(1000, 700), whole(700, 900, seed=1), whole(900, seed=2)
    for deterministic, devices in ((False, 2), (True, 1)):
        rt = machine_with(computes=True, speed=MODEST).runtime(deterministic=deterministic)
        weights = rt.tensor(b)
        pipeline = rt.compile(lambda x, weights=weights: shunter.relu(x @ weights + bias))
        for _ in range(3):
            assert_array_equal(pipeline(a).numpy(), np.maximum(a @ b + bias, 0))
        assert len({backend for _, backend in backends_of(pipeline, a)}) == devices


def test_no_split_for_a_card_that_is_far_faster():
    rt = machine_with().runtime()
    weights = rt.ones((2048, 2048))
    assert backends_of(rt.compile(lambda x: x @ weights), rt.ones((2048, 2048))) == [("matmul", GPU)]


def test_a_write_reaches_weights_on_a_card():
    rt = machine_with(computes=True).runtime(backend="cuda:0")
    expected, x = whole(8, 8), whole(2, 8, seed=1)
    weights = rt.tensor(expected)
    pipeline = rt.compile(lambda x: x @ weights + 1)
    for row in range(3):
        assert_array_equal(pipeline(x).numpy(), x @ expected + 1)
        weights[row] = expected[row] = 9


@pytest.mark.parametrize("trouble", ["lost", "full"])
def test_auto_goes_on_without_a_card(trouble):
    machine = Machine()
    card = machine.add(memory=5 << 20 if trouble == "full" else 1 << 32)
    rt = machine.runtime()
    a, b = whole(700, 700), whole(700, 700, seed=1)
    weights = rt.tensor(b)
    pipeline = rt.compile(lambda x: (shunter.relu(x @ weights) + x @ weights.T).max(axis=0))
    for run in range(4):
        card.driver.lost = trouble == "lost" and run > 1
        assert_array_equal((result := pipeline(a)).numpy(), (np.maximum(a @ b, 0) + a @ b.T).max(0))
        assert trouble == "full" or result.backend == (CPU if run > 1 else GPU)


def test_a_plan_on_one_card_predicts_its_transfers_too():
    rt = machine_with().runtime(backend="cuda:0")
    plan = plan_of(rt.compile(lambda x: -x), np.ones(1 << 20, np.float32))
    assert plan["predicted_seconds"] > sum(action["predicted_seconds"] for action in plan["actions"]) > 300e-6
