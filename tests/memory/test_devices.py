import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from tests.simulated import Machine, Speed, transfers

MIB = 1 << 20
UP, DOWN = ("cpu", "cuda:0"), ("cuda:0", "cpu")
ALWAYS_BEST = Speed(0, 1e18, 1e18)


def on_card(selector="cuda", **facts):
    machine = Machine()
    return machine.add(**{"lazy": True} | facts), machine.runtime(backend=selector)


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


def test_a_write_makes_the_other_copies_stale():
    _, rt = on_card()
    t = rt.ones((4, 4)).to("cuda")
    assert t.location == {"cpu", "cuda:0"}
    with rt.use("cpu"):
        t.T[1][2] = 5
    assert t.location == {"cpu"}
    t += 1
    assert (t.location, t[0].location) == ({"cuda:0"}, {"cuda:0"})
    assert (t.sum().item(), t[2, 1].item(), t.location) == (36, 6, {"cuda:0"})
    assert (t.numpy()[2, 1], t.location) == (6, {"cpu", "cuda:0"})


def test_a_read_waits_for_its_writer_and_the_profile_for_nobody():
    device, rt = on_card()
    x = rt.zeros(8)
    for _ in range(100):
        x = x + 1
    assert (rt.profile()["ops"], bool(device.driver.queue)) == ([], True)
    assert x.tolist() == [100] * 8
    assert rt.profile()["ops"][0]["calls"] == 100


def test_shared_memory_is_sent_afresh():
    _, rt = on_card()
    array = np.ones(4, np.float32)
    shared = rt.tensor(array, copy=False)
    first = -shared
    array[:] = 2
    assert ((-shared).tolist(), first.tolist(), shared.location) == ([-2] * 4, [-1] * 4, {"cpu"})


def test_device_memory_is_pooled():
    device, rt = on_card(lazy=False)
    x = rt.ones(MIB // 4)
    for _ in range(20):
        x = shunter.relu(x)
    assert device.card.used_bytes < 3.1 * MIB
    del x
    report = rt.devices()["devices"][1]
    assert report["memory_used_bytes"] == report["memory_spare_bytes"] == device.card.used_bytes > 2 * MIB
    rt.close()
    assert device.card.used_bytes == 0


def test_clean_copies_are_evicted_first_and_dirty_ones_written_back():
    _, rt = on_card(memory=int(3.5 * MIB))
    dirty = rt.ones(MIB // 4) * 3
    clean = [rt.ones(MIB // 4).to("cuda") for _ in range(3)]
    assert [t.location for t in (dirty, *clean[:2])] == [{"cuda:0"}, {"cpu"}, {"cpu", "cuda:0"}]
    assert DOWN not in transfers(rt)
    results = [clean[2] * factor for factor in (4, 5)]
    assert (dirty.location, transfers(rt)[DOWN]) == ({"cpu"}, 1)
    assert [t.mean().item() for t in (dirty, *results)] == [3, 4, 5]


def test_two_apis_share_one_cards_memory():
    machine = Machine()
    card = machine.add("cuda", memory=int(2.5 * MIB)).card
    machine.add("vulkan", card=card)
    rt = machine.runtime()
    tensors = [rt.ones(MIB // 4).to(device) for device in ("cuda", "vulkan", "vulkan")]
    assert [t.location - {"cpu"} for t in tensors] == [set(), {"vulkan:0"}, {"vulkan:0"}]
    assert card.used_bytes == 2 * MIB


@pytest.mark.parametrize(
    ("work", "reference"),
    [
        (lambda x: x * x[0] + x[:, :1], None),
        (lambda x: x @ x[:40].T, None),
        (lambda x: shunter.matmul(x[:, :3], x, transpose_a=True), lambda x: x[:, :3].T @ x),
        (lambda x: x.reshape(6, 100, 500) @ x[0], None),
        (lambda x: x.sum(0) + x.max(1, keepdims=True)[:500].T, None),
        (lambda x: shunter.topk(x, 3, mask=x[0] < 9)[1], lambda x: np.argsort(-x, kind="stable")[:, :3]),
        (lambda x: shunter.take(x, [5, -1], axis=1), lambda x: x[:, [5, -1]]),
    ],
)
def test_a_pinned_op_that_does_not_fit_is_split(work, reference):
    device, rt = on_card(memory=MIB // 2)
    array = whole_numbers(600, 500)
    result = work(rt.tensor(array))
    assert_array_equal(result.numpy(), (reference or work)(array))
    assert {row["backend"] for row in rt.profile()["ops"]} == {result.backend} == {"cuda:0/simulated"}
    assert device.card.used_bytes <= MIB // 2


def test_what_cannot_be_split_is_refused_or_under_auto_runs_on_the_cpu():
    _, rt = on_card(memory=MIB // 2, speed=ALWAYS_BEST)
    x, kept = rt.ones((600, 600)), rt.ones(100).to("cuda")
    with rt.use("auto"):
        product = x @ x
    assert (product.backend, product[0, 0].item(), "cuda:0" in kept.location) == ("cpu/simulated", 600, True)
    for too_much in (x.sum, x.to_gpu):
        with pytest.raises(shunter.LimitError, match="cuda:0"):
            too_much()


def test_a_lost_device_is_set_aside():
    device, rt = on_card("auto", speed=ALWAYS_BEST)
    x = rt.ones((600, 600))
    saved, only_there = (x @ x).to_cpu(), x @ x
    device.driver.lost = True
    again = saved @ x
    assert (again.backend, again[0, 0].item(), saved.location) == ("cpu/simulated", 360_000, {"cpu"})
    for use in (only_there.numpy, lambda: only_there + 1):
        with pytest.raises(shunter.BackendUnavailableError, match=r"only on cuda:0 \(the device fell off the bus\)"):
            use()
    with pytest.raises(shunter.BackendUnavailableError, match="set aside: the device fell off the bus"):
        x.to("cuda")
    report = rt.devices()["devices"][1]
    assert (report["state"], report["reason"], rt.backends()) == (
        "failed",
        "the device fell off the bus",
        ["cpu/simulated"],
    )
    rt.close()


def test_a_pinned_op_on_a_lost_device_does_not_run_elsewhere():
    device, rt = on_card()
    x = rt.ones(4)
    x + x
    device.driver.lost = True
    with pytest.raises(shunter.BackendUnavailableError, match="cuda:0 is set aside"):
        x + x
