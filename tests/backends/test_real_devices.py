"""What holds on every device that a driver shows here: a software one in CI, a card where there is one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import softmax

import shunter
from tests.backends.test_drivers import run
from tests.memory.test_rows import check_only_the_rows_are_uploaded
from tests.simulated import transfers


@pytest.fixture
def rt(device):
    with shunter.Runtime(backend=device["id"], tuning="frozen") as runtime:
        yield runtime


def test_it_is_described(device):
    assert (device["state"], device["backends"][0]) == ("ready", f"{device['id']}/tiled")
    assert all(device[fact] for fact in ("name", "vendor", "driver", "preferred_tiles"))
    assert min(device[fact] for fact in ("memory_bytes", "max_workgroup", "local_memory_bytes", "warp_size")) > 0
    assert ("llvmpipe" in device["name"] or "Portable Computing" in device["driver"]) <= (device["kind"] == "software")


def test_a_chain_uploads_each_operand_once_and_downloads_when_it_is_read(rt, device):
    a, b = rt.randn((20, 30), seed=0), rt.randn((30, 10), seed=1)
    results = [shunter.softmax(shunter.relu(a @ b)) for _ in range(2)]
    assert (transfers(rt), results[0].location) == ({("cpu", device["id"]): 2}, {device["id"]})
    expected = softmax(np.maximum(np.float64(a.numpy()) @ b.numpy(), 0), axis=-1)
    np.testing.assert_allclose(results[0].numpy(), expected, atol=1e-5)
    assert transfers(rt)[device["id"], "cpu"] == 1
    assert [(row["calls"], row["cycles"] > 0) for row in rt.profile()["ops"]] == [(2, True)] * 3


def test_a_write_on_the_host_is_seen_and_a_read_waits_for_a_long_queue(rt):
    x = rt.zeros(1000).to(rt._engine.options.backend)
    x[7] = 5
    for _ in range(200):
        x += 1
    assert x[6:8].tolist() == [200, 205]


def test_threads_share_it(rt):
    weights = rt.tensor(np.eye(20, dtype=np.float32))

    def work(seed):
        x = np.random.default_rng(seed).standard_normal((20, 20), np.float32)
        return np.array_equal((x @ weights + 0).numpy(), x)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(80)))


def test_trials_run_on_it_and_reject_nothing(device, tmp_path):
    with shunter.Runtime(backend=f"{device['id']}/tiled", cache_dir=tmp_path) as rt:
        a = rt.ones((40, 40))
        shunter.softmax(a @ a)
        rt._engine.tuner.finish()
        entries = rt._tuning_report()["entries"]
    assert {(entry["op"], entry["winner"]) for entry in entries} == {
        (op, f"{device['id']}/tiled") for op in ("matmul", "softmax")
    }
    assert not any(row["rejected"] for entry in entries for row in entry["candidates"])


def test_a_forked_child_works_on_the_cpu(device):
    script = f"""if True:
        import os, warnings, shunter
        warnings.simplefilter("ignore", DeprecationWarning)
        rt = shunter.Runtime()
        both = rt.ones(3)
        with rt.use("{device["id"]}"):
            only_there = both + 1
        if os.fork() == 0:
            print((both + 2).tolist())
            for use in (only_there.numpy, lambda: both.to("{device["id"]}")):
                try:
                    use()
                except shunter.BackendUnavailableError as error:
                    print("forked" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(only_there.tolist())
    """
    assert run(script).splitlines() == ["[3.0, 3.0, 3.0]", "True", "True", "[2.0, 2.0, 2.0]"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_are_changed_on_the_device(rt, device, dtype):
    check_only_the_rows_are_uploaded(rt, device["id"], dtype)
