"""The profile by kernel, the devices' limits, and the text."""

import re

import numpy as np
import pytest

import shunter
from shunter._execution import limits
from shunter_service.monitoring.profile_text import requests_text
from tests.simulated import Machine, Speed


@pytest.fixture(autouse=True)
def _few_samples(monkeypatch):
    monkeypatch.setattr(limits, "_SAMPLING_SECONDS", 0)


def test_shares_are_of_whichever_limit_bounds_the_kernel():
    machine = Machine(computes=False)
    machine.add(speed=Speed(0, 1e12, 100e9))
    rt = machine.runtime(backend="cuda:0")
    for side in (1024, 2048):
        rt.ones((side, side)) @ rt.ones((side, side))
    shunter.concat([rt.ones(1 << 20)] * 2)
    rt.synchronize()
    assert [kernel["share_of_limit"] for kernel in rt.profile()["kernels"]] == [None, None]
    rt.measure_limits()
    profile = rt.profile()
    # A simulated call takes the time of its flops and then that of its bytes, so a matmul falls short of both rates.
    (found,) = profile["limits"].values()
    assert found["gflops"]["float32"] == pytest.approx(1000 / (1 + 60 / 1536), rel=1e-3)
    assert found["bytes_per_second"] == pytest.approx(100e9 / 1.05, rel=1e-3)
    product, joined = profile["kernels"]
    assert (product["rows"], product["calls"], product["shapes"]) == (2, 2, [[2048, 2048]] * 2)
    flops, moved = 2 * (1024**3 + 2048**3), 12 * (1024**2 + 2048**2)
    share = flops / (found["gflops"]["float32"] * 1e9) / (flops / 1e12 + moved / 100e9)
    assert (product["bound"], product["share_of_limit"]) == ("fma", pytest.approx(share, rel=1e-3))
    assert (joined["bound"], joined["share_of_limit"]) == ("memory", pytest.approx(1.05, rel=1e-3))
    assert product["share_of_time"] + joined["share_of_time"] == pytest.approx(1)
    assert sum(row["calls"] for row in profile["ops"]) == 3
    assert "passes 100%" in rt.profile("text")


def test_limits_are_measured_again_only_after_a_pause():
    machine = Machine(computes=False)
    card = machine.add()
    rt = machine.runtime(backend="cuda:0")
    -rt.ones(3)
    rt.synchronize()
    rt.measure_limits()
    before = card.driver.free_at
    rt.measure_limits()
    assert (card.driver.free_at, list(rt.profile()["limits"])) == (before, ["cuda:0"])


def test_without_spare_memory_no_share_is_claimed():
    with shunter.Runtime(memory_limit="32MiB", backend="cpu") as rt:
        assert "No kernel has run" in rt.profile("text")
        -rt.ones(3)
        assert "Limits of cpu: not measured" in rt.profile("text")
        assert rt.profile()["kernels"][0]["share_of_limit"] is None


def test_the_text_fits_a_screen_whatever_the_load_and_has_every_row_on_request():
    with shunter.Runtime(backend="cpu", tuning="frozen") as rt:
        names = ["exp", "log", "tanh", "relu", "sqrt", "abs", "sum", "max", "softmax"]
        for size in range(1, 70):
            for dtype in ("float32", "float64"):
                for name in names:
                    getattr(shunter, name)(rt.tensor(np.ones((1, 1, 1, 1, size), dtype)))
        rt.compile(lambda x: shunter.exp(shunter.tanh(shunter.sqrt(abs(x) * 2 + 1) / 3) - 4) ** 2)(rt.ones((9,) * 6))
        used = rt.devices()["devices"][0]["memory_used_bytes"]
        short, whole, profile = rt.profile("text"), rt.profile("text", all_rows=True), rt.profile()
        assert rt.devices()["devices"][0]["memory_used_bytes"] == used
    phases = dict.fromkeys(("queue_seconds", "decode_seconds", "compute_seconds", "encode_seconds"), 1.23e-3)
    requests = [
        {"route": f"POST /pipelines/{'p' * 128}{n}/run", "calls": 10**9, "errors": 1} | phases for n in range(99)
    ]
    workers = [{"id": f"tcp://127.0.0.1:{n}"} | profile for n in range(9)]
    lines = f"{requests_text(requests, workers, False)}\n\n{short}".splitlines()
    assert (len(lines) <= 60, max(map(len, lines)) <= 140) == (True, True), "\n".join(lines)
    assert "Left out: 89 routes" in lines[12]
    left_out = len(profile["kernels"]) - 14  # The cache of earlier tests may spread an op over several backends.
    assert re.search(rf"Left out: {left_out} kernels with [\d.]+% of the time, and 1,0\d\d rows.*all_rows=True", short)
    assert re.search(r"Limits of cpu: FMA \d.* in float32 and .* in float64, memory \d", short)
    assert all(kernel["reason"] in short for kernel in profile["kernels"][:14])
    assert len(whole.splitlines()) > len(profile["ops"]) + 2 * len(profile["kernels"])
    assert sum(kernel["calls"] for kernel in profile["kernels"]) == 69 * 2 * len(names) + 1
    assert requests_text(requests, workers, True).count("/run") == 99
