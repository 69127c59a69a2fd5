"""Simulated cards that give wrong answers: none of those answers reaches a user."""

import logging
import os
import stat

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from tests.memory.test_rows import resident, written
from tests.pipelines.plans import whole
from tests.simulated import HOST_SPEED, Machine, Speed, transfers

CPU, GPU = "cpu/simulated", "cuda:0/simulated"
ALWAYS_BEST = Speed(0, 1e18, 1e18)
MODES = [{"tuning": "online"}, {"tuning": "frozen"}, {"tuning": "off"}, {"deterministic": True}]


def always(call):
    return True


def machine_with(**facts):
    machine = Machine()
    return machine, machine.add(**{"speed": ALWAYS_BEST} | facts)


def set_aside(rt, position=1):
    return {entry["kernel"]: entry["reason"] for entry in rt.devices()["devices"][position]["set_aside"]}


@pytest.mark.parametrize("fault", ["idle", "wrong"])
@pytest.mark.parametrize("options", MODES, ids=str)
def test_auto_is_right_from_the_first_call_and_in_later_processes(options, fault, caplog):
    for _ in range(2):
        caplog.clear()
        machine, _ = machine_with(**{fault: always})
        with machine.runtime(gpu_threshold=1, **options) as rt, caplog.at_level(logging.WARNING):
            a = rt.ones((300, 300))
            for _ in range(4):
                product = a @ a
                assert (product.backend, np.unique(product.numpy()).tolist()) == (CPU, [300])
                rt._engine.tuner.finish()
            ((kernel, reason),) = set_aside(rt).items()
            assert (kernel.split()[0], rt.devices()["devices"][1]["state"]) == ("matmul", "ready")
            assert ("wrote nothing" if fault == "idle" else "differ from the CPU's") in reason
            assert [reason in record.message for record in caplog.records] == [True]
            assert (transfers(rt), rt._engine.tuner.pending, rt.explain("matmul", a, a).backend) == ({}, 0, CPU)


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("selector", ["gpu", "cuda:0", GPU])
def test_a_pin_is_refused_with_the_reason(selector, options):
    machine, _ = machine_with(idle=always)
    with machine.runtime(backend=selector, **options) as rt:
        a, pipeline = rt.ones((8, 8)), rt.compile(lambda x: shunter.relu(x + 1))
        for call in [lambda: a @ a, lambda: pipeline(a)] * 2:
            with pytest.raises(shunter.BackendUnavailableError, match=r"set aside, because .* wrote nothing"):
                call()


def test_the_next_card_takes_over():
    machine, _ = machine_with(wrong=always)
    machine.add(speed=Speed(1e-6, 1e17, 1e17))
    rt = machine.runtime()
    product = rt.ones((600, 600)) @ rt.ones((600, 600))
    assert (product.backend, product.numpy()[0, 1], set_aside(rt, 2)) == ("cuda:1/simulated", 600, {})


EAGER = {
    "add": lambda s, x: x + x,
    "greater": lambda s, x: x > 0,
    "astype": lambda s, x: x.astype("int8"),
    "sum": lambda s, x: x.sum(0),
    "argmax": lambda s, x: x.argmax(1),
    "softmax": lambda s, x: s.softmax(x),
    "topk": lambda s, x: s.topk(x, 3)[1],
    "take": lambda s, x: s.take(x, [3, 1]),
    "concat": lambda s, x: s.concat([x, x]),
    "layer_norm": lambda s, x: s.layer_norm(x),
    "attention": lambda s, x: s.attention(x, x, x),
}
FUSED = {
    "multiply+add+relu": lambda s, x: s.relu(x * 3 + 1),
    "multiply+greater": lambda s, x: x * s.arange(30, dtype="float32") > 2,
    "multiply+sum": lambda s, x: (x * x).sum(1),
    "matmul+add+relu": lambda s, x: s.relu(x @ x.T + 1),
    "matmul+topk": lambda s, x: s.topk(x @ x.T, 3)[1],
}


@pytest.mark.parametrize("fault", ["idle", "wrong"])
@pytest.mark.parametrize("label", EAGER | FUSED)
def test_one_wrong_kernel_costs_that_kernel_alone(label, fault):
    machine, card = machine_with(**{fault: lambda call: call.label == label})
    rt = machine.runtime(tuning="off", gpu_threshold=1)
    x = rt.tensor(whole(20, 30))
    only_there = x * 2
    for name, function in (EAGER | FUSED).items():

        def run(x, function=function):
            return function(shunter, x)

        result = (rt.compile(run) if name in FUSED else run)(x)
        with rt.use("cpu"):
            assert_array_equal(result.numpy(), run(x).numpy(), name)
        assert result.backend == (CPU if name == label else GPU), name
    assert [kernel.split()[0] for kernel in set_aside(rt)] == [label]
    assert (only_there.location, card.failure) == ({"cuda:0"}, None)
    assert_array_equal(only_there.numpy(), 2 * whole(20, 30))


def test_a_product_that_devices_would_share_is_right():
    def run(**fault):
        machine, _ = machine_with(speed=HOST_SPEED, version=repr(list(fault)), **fault)
        rt = machine.runtime()
        pipeline, a = rt.compile(lambda a: a @ a), rt.ones((900, 900))
        return np.unique(pipeline(a).numpy()).tolist(), {row["backend"] for row in profile_of(rt)}

    assert (run(), run(idle=always)) == (([900], {CPU, GPU}), ([900], {CPU}))


def profile_of(rt):
    rt.synchronize()
    return rt.profile()["ops"]


def test_a_call_that_would_be_halved_is_refused_too():
    machine, _ = machine_with(memory=1 << 19, wrong=always)
    x = machine.runtime(backend="cuda").ones((600, 500))
    with pytest.raises(shunter.BackendUnavailableError, match="wrong answer"):
        x + x


def test_rows_are_not_written_by_a_wrong_kernel():
    machine, _ = machine_with(idle=lambda call: call.label == "astype")
    rt = machine.runtime(backend="cuda")
    tensor, expected = written(rt, resident(rt, whole(40, 4)).to_gpu(), whole(40, 4), 3, whole(2, 4, seed=1))
    assert_array_equal((-tensor).numpy(), -expected)
    assert [kernel.split()[0] for kernel in set_aside(rt)] == ["astype"]


def test_a_kernel_is_checked_once_for_a_driver_and_never_at_the_size_of_a_call():
    def sizes_launched(version):
        machine, card = machine_with(version=version)
        rt = machine.runtime(backend="cuda")
        for size in (200, 200, 300):
            rt.ones((size, size)) @ rt.ones((size, size))
        assert [(row["op"], row["calls"]) for row in sorted(profile_of(rt), key=lambda row: row["calls"])] == [
            ("matmul", 1),
            ("matmul", 2),
        ]
        assert transfers(rt) == {("cpu", "cuda:0"): 6}
        return [call.outputs[0].shape[0] for call in card.driver.launched]

    first, later, upgraded = map(sizes_launched, "112")
    assert (first[1:], later, upgraded) == ([200, 200, 300], [200, 200, 300], first)
    assert first[0] < 50


def test_a_new_driver_gets_a_new_chance():
    for version, fault, backend in [("1", always, CPU), ("1", None, CPU), ("2", None, GPU)]:
        rt = machine_with(version=version, wrong=fault)[0].runtime()
        assert (rt.ones((600, 600)) @ rt.ones((600, 600))).backend == backend


def test_a_right_card_does_not_vouch_for_its_twin():
    machine, _ = machine_with()
    machine.add(idle=always)
    rt = machine.runtime()
    with rt.use("cuda:0"):
        assert (rt.ones(3) + 1).tolist() == [2] * 3
    with rt.use("cuda:1"), pytest.raises(shunter.BackendUnavailableError, match="wrote nothing"):
        rt.ones(3) + 1


def test_a_card_that_only_a_trial_finds_wrong_is_left_for_the_cpu():
    for process in range(2):
        machine, _ = machine_with(wrong=lambda call: call.outputs[0].size > 10_000)
        with machine.runtime(tuning="online") as rt:
            a, pipeline = rt.ones((600, 600)), rt.compile(lambda a: a @ a + 1)
            if not process:
                a @ a
                rt._engine.tuner.finish()
            assert [(x.backend, x.numpy()[0, 1]) for x in (a @ a, pipeline(a))] == [(CPU, 600), (CPU, 601)]
            assert list(set_aside(rt).values()) == ["it gave a wrong answer when it was tuned"]
            with rt.use("cuda"), pytest.raises(shunter.BackendUnavailableError, match="wrong answers"):
                a @ a


@pytest.mark.parametrize("umask", [0, 0o277])
def test_verdicts_are_private(tmp_path, umask):
    tmp_path.chmod(0o755)
    (tmp_path / "kernels-v1-verdicts").mkdir(0o755)
    usual = os.umask(umask)
    try:
        machine_with()[0].runtime(backend="cuda").ones(3) + 1
    finally:
        os.umask(usual)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, *sorted(tmp_path.glob("kernels*/**/")))]
    files = [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("kernels*/*")]
    assert (modes, files) == ([0o700, 0o700], [0o600])
