"""What Shunter holds of a card, and for how long."""

import logging
import threading
import time
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends.gpu import pool
from tests.backends.faulty import real_device, runtime_over, vulkan_replaced
from tests.cuda import shim
from tests.simulated import Machine

MIB, GIB = 1 << 20, 1 << 30


def report(rt):
    return rt.devices()["devices"][1]


def test_calls_of_many_sizes_hold_at_most_twice_what_one_needs():
    device = Machine().add(memory=80 * GIB)
    most = 0
    with patch.object(device.driver, "allocate", lambda size: None):
        for size in np.random.default_rng(0).integers(MIB, 2 * GIB, 300).tolist():
            blocks = [device.allocate(size) for _ in range(2)]
            most = max(most, device.card.used_bytes)
            del blocks
    assert 4 * GIB < most <= 2 * 4.25 * GIB
    assert device.pool.spare_bytes == device.card.used_bytes


def test_spare_memory_is_given_back_when_the_card_is_idle():
    machine = Machine()
    machine.add()
    with machine.runtime(backend="cuda") as rt, patch.object(pool, "SWEEP_SECONDS", 0.05):
        kept = rt.ones(MIB // 4) + 1
        (kept * 2).numpy()
        for _ in range(3000):
            if not report(rt)["memory_spare_bytes"]:
                break
            time.sleep(0.01)
        assert (report(rt)["memory_used_bytes"], kept.location) == (MIB, {"cuda:0"})


def test_a_busy_card_keeps_the_buffers_that_it_uses_and_no_others():
    with patch.object(pool.SWEEPER, "watch"):
        device = Machine().add()
        device.allocate(8 * MIB)
        with patch.object(device.driver, "allocate", wraps=device.driver.allocate) as allocate:
            for _ in range(40):
                device.allocate(MIB)
                device.sweep()
    assert (allocate.call_count, device.card.used_bytes) == (1, MIB)


def test_device_memory_limit_evicts_and_is_reported():
    machine = Machine()
    device = machine.add()
    with machine.runtime(backend="cuda", device_memory_limit="4MiB") as rt:
        tensors = [rt.full(MIB // 4, float(value)) + 1 for value in range(8)]
        assert device.card.used_bytes <= report(rt)["memory_limit_bytes"] == 4 * MIB
        assert [x.mean().item() for x in tensors] == list(range(1, 9))
        assert np.unique((rt.ones(3 * MIB) * 2).numpy()).tolist() == [2]  # in parts
        assert device.card.used_bytes <= 4 * MIB
    with pytest.raises(shunter.ArgumentError, match="device_memory_limit must be a positive size"):
        shunter.Runtime(device_memory_limit="lots")


@pytest.mark.parametrize("kind", ["integrated", "software"])
def test_memory_that_is_the_hosts_counts_against_memory_limit(kind):
    machine = Machine()
    device = machine.add(kind=kind)
    with machine.runtime(backend="cuda", memory_limit="16MiB") as rt:
        x, results = rt.ones(MIB // 4), []
        with pytest.raises(shunter.LimitError, match="memory_limit"):
            results.extend(x * 2 for _ in range(64))
        assert 8 * MIB < device.card.used_bytes < rt.devices()["devices"][0]["memory_used_bytes"] <= 16 * MIB
        assert len(results) > 8
        results.clear()
        assert rt.ones(3 * MIB).shape == (3 * MIB,)  # for which the spare buffers go


def test_cuda_is_not_taken_to_its_last_byte():
    machine = shim.machine.Machine(free_bytes=24 * MIB)
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:0") as rt:
        tensors = [rt.ones(MIB // 4).to("cuda") for _ in range(20)]
        assert (machine.free_bytes >= GIB // 64, tensors[0].location) == (True, {"cpu"})


def test_a_lost_card_is_logged_once(caplog):
    machine = Machine()
    device = machine.add()
    with machine.runtime(tuning="off", gpu_threshold=1) as rt, caplog.at_level(logging.WARNING, "shunter"):
        rt.ones(3) + 1
        device.driver.lost = True
        assert [(rt.ones(size) + 1).backend[:3] for size in (3, 4)] == ["cpu"] * 2
    assert [record.message for record in caplog.records] == ["cuda:0 is set aside: the device fell off the bus"]


def test_the_card_is_usable_while_a_kernel_compiles():
    rt, driver = runtime_over(real_device("cuda"))
    x, build = rt.ones(5) + 1, driver.build
    is_building, may_go_on = threading.Event(), threading.Event()

    def slow_build(spec, cache):
        is_building.set()
        assert may_go_on.wait(60)
        return build(spec, cache)

    with patch.object(driver, "build", slow_build):
        (thread := threading.Thread(target=x.sum)).start()
        assert is_building.wait(60)
        assert (rt.ones(900) + 1).numpy()[0] == 2
        assert thread.is_alive()
        may_go_on.set()
        thread.join()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_long_work_is_cut_into_short_launches_and_submissions(is_compiled):
    from shunter._backends.gpu import plan
    from shunter._backends.vulkan.api import lib

    rt, driver = runtime_over(real_device("vulkan"))
    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in ((130, 40), (40, 140)))
    multiply, submissions = rt.compile(shunter.matmul) if is_compiled else shunter.matmul, []
    x, y = rt.tensor(a).to("gpu"), rt.tensor(b).to("gpu")
    # On so slow a card, the product takes 1.5 s.
    with patch.dict(plan._SLOW_RATES, discrete=(1, 1)):
        multiply(x, y).numpy()
        with vulkan_replaced(
            driver, "vkQueueSubmit", lambda *given: submissions.append(1) or lib.vkQueueSubmit(*given)
        ):
            result = multiply(x, y)
    assert len(submissions) >= 4
    np.testing.assert_array_equal(result.numpy(), a @ b)


GROUPS = {
    "a fold": lambda table, q: (table * 2 + q[0]).sum(1),
    "a search": lambda table, q: shunter.topk(q @ table.T, 3),
    "a search of a vector": lambda table, q: shunter.topk(table @ q[0], 3, largest=False),
    "a search along the first axis": lambda table, q: shunter.topk(table @ q.T * 2, 3, axis=0),
    "a masked search": lambda table, q: shunter.topk(q @ table.T + 1, 3, mask=np.arange(600) % 3 == 0),
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_over_more_than_the_limit_is_run_in_parts(name):
    generator, machine = np.random.default_rng(0), Machine()
    table, q = (generator.integers(-99, 99, shape).astype("f4") for shape in ((600, 256), (2, 256)))
    machine.add()
    with shunter.Runtime(backend="cpu") as rt:
        expected = np.array(GROUPS[name](rt.tensor(table), rt.tensor(q)))
    with machine.runtime(backend="cuda", device_memory_limit=table.nbytes // 2) as rt:
        results = rt.compile(GROUPS[name])(table, q)
        np.testing.assert_array_equal(np.array(results), expected, strict=True)
        with pytest.raises(
            shunter.LimitError, match=f"on cuda:0, where device_memory_limit allows {table.nbytes // 2}$"
        ):
            rt.tensor(table).sum()
