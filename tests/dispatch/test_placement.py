import numpy as np
import pytest

import shunter
from tests.simulated import GPU_SPEED, LINK, Machine, Speed, transfers

CPU, GPU = "cpu/simulated", "cuda:0/simulated"
UP, DOWN = ("cpu", "cuda:0"), ("cuda:0", "cpu")


@pytest.fixture
def machine():
    machine = Machine(computes=False)
    machine.add()
    return machine


def product(rt, size, dtype=None):
    return rt.ones((size, size), dtype) @ rt.ones((size, size), dtype)


def test_small_work_stays_and_large_work_moves(machine):
    rt = machine.runtime()
    small = rt.ones((32, 32))
    assert {(small @ small).backend for _ in range(200)} == {CPU}
    assert (rt.ones(1 << 22) + rt.ones(1 << 22)).backend == CPU  # large, but quicker done than sent
    assert transfers(rt) == {}
    large = product(rt, 1024)
    assert (large.backend, large.location) == (GPU, {"cuda:0"})


def test_explain_shows_kernel_and_transfer_time(machine):
    rt = machine.runtime()
    a, b = rt.ones((1024, 1024)), rt.ones((1024, 1024))
    one_way = LINK.seconds_for(4 << 20)
    for moves in (3, 2):
        decision = rt.explain("matmul", a, b)
        gpu, cpu = decision.candidates
        assert (decision.backend, gpu.backend, cpu.backend, cpu.transfer_seconds) == (GPU, GPU, CPU, 0)
        assert gpu.transfer_seconds == pytest.approx(moves * one_way)
        assert gpu.kernel_seconds == pytest.approx(10e-6 + 2**31 / GPU_SPEED.flops + (12 << 20) / GPU_SPEED.bandwidth)
        b.to_gpu()
    assert "cuda:0 takes" in decision.reason


def test_weights_in_a_loop_move_once_when_the_loss_has_reached_the_price(machine):
    rt = machine.runtime()
    weights, backends = rt.ones((384, 20_000)), []
    for _ in range(30):
        scores = np.ones((1, 384), np.float32) @ weights
        scores.numpy()
        backends.append(scores.backend)
    # About 1 ms is lost each time, and the upload takes 2.6 ms.
    assert backends == [CPU] * 2 + [GPU] * 28
    (uploads,) = [row for row in rt.profile()["transfers"] if row["source"] == "cpu"]
    assert uploads["bytes"] == 4 * 384 * (20_000 + 28)


def test_weights_that_keep_changing_never_move(machine):
    rt = machine.runtime()
    weights, query = rt.ones((384, 20_000)), rt.ones((1, 384))
    for step in range(10):
        weights[0, 0] = step
        assert (query @ weights).backend == CPU


def test_a_chain_does_not_bounce(machine):
    rt = machine.runtime()
    x = product(rt, 1024)
    for _ in range(5):
        x = shunter.softmax(shunter.relu(x) * 2)
        assert x.backend == GPU
    assert DOWN not in transfers(rt)
    x.numpy()
    assert transfers(rt)[DOWN] == 1


@pytest.mark.parametrize(("is_read", "backends"), [(False, [GPU] * 10), (True, [GPU] + [CPU] * 9)])
def test_a_small_op_stays_with_its_operand_unless_its_result_proves_to_be_read(is_read, backends):
    """The host is a little quicker than the launch, and either way the same bytes come down if they are needed."""
    machine = Machine(computes=False)
    machine.add(speed=Speed(30e-6, GPU_SPEED.flops, GPU_SPEED.bandwidth))
    rt = machine.runtime()
    x, weights, chosen = rt.ones((32, 768)), rt.ones((768, 3072)).to_gpu(), []
    for _ in backends:
        hidden = shunter.relu(x @ weights)
        chosen.append(hidden.backend)
        if is_read:
            hidden.numpy()
    assert chosen == backends


def test_a_small_operand_on_a_card_does_not_draw_a_large_result_there(machine):
    rt = machine.runtime()
    with rt.use("gpu"):
        column = rt.ones((1024, 1)) * 2
    assert (column + rt.ones((1, 1024))).backend == CPU


def test_a_busy_card_loses_to_an_idle_one():
    machine = Machine(computes=False)
    busy, _ = machine.add(lazy=True), machine.add(lazy=True)
    rt = machine.runtime()
    assert product(rt, 1024).backend == GPU
    busy.card.busy_until += 1000
    assert product(rt, 1024).backend == "cuda:1/simulated"
    rt.synchronize()
    assert product(rt, 1024).backend == GPU


def test_one_card_through_two_apis_is_one_candidate_and_software_is_none():
    machine = Machine(computes=False)
    machine.add("vulkan", card=machine.add("cuda").card)
    machine.add("opencl", kind="software")
    rt = machine.runtime()
    a = rt.ones((1024, 1024))
    assert [candidate.backend for candidate in rt.explain("matmul", a, a).candidates] == [GPU, CPU]
    for selector, backend in [("gpu", GPU), ("vulkan", "vulkan:0/simulated"), ("opencl:0", "opencl:0/simulated")]:
        with rt.use(selector):
            assert (a @ a).backend == backend


def test_gpu_never_means_a_software_device():
    machine = Machine(computes=False)
    machine.add("vulkan", kind="software")
    rt = machine.runtime()
    assert product(rt, 1024).backend == CPU
    with pytest.raises(shunter.BackendUnavailableError, match="vulkan:0: it is software"):
        rt.ones(1).to_gpu()


@pytest.mark.parametrize(
    ("options", "backends"),
    [
        ({"tuning": "off"}, [CPU, GPU]),
        ({"deterministic": True, "gpu_threshold": 100}, [GPU, GPU]),
        ({"tuning": "off", "prefer_gpu": False}, [CPU, CPU]),
        ({"prefer_gpu": False}, [CPU, CPU]),
    ],
)
def test_the_rule_and_prefer_gpu(machine, options, backends):
    rt = machine.runtime(**options)
    assert [product(rt, size).backend for size in (1023, 1024)] == backends


def test_a_dtype_that_the_device_lacks_goes_elsewhere():
    machine = Machine(computes=False)
    machine.add(features=())
    rt = machine.runtime()
    assert product(rt, 1024, "float64").backend == CPU
    with rt.use("gpu"), pytest.raises(shunter.BackendUnavailableError, match="has no float64"):
        product(rt, 4, "float64")


def test_a_card_that_was_guessed_too_slow_wins_once_it_is_measured():
    machine = Machine()
    machine.add(guess=40, memory=64 << 20)
    rt = machine.runtime(tuning="online")
    assert product(rt, 700).backend == CPU
    rt._engine.tuner.finish()
    assert (product(rt, 700).backend, transfers(rt)) == (GPU, {UP: 2})
