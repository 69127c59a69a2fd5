import json
import time

import numpy as np
import pytest

import shunter
from shunter._detect.cpu import Caches, Cpu
from shunter._profiling import profiler
from shunter._profiling.clock import Clock, choose_source, system_clock


@pytest.fixture
def rt():
    with shunter.Runtime(tuning="off") as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("features", "kernel_clock", "source"),
    [
        (("invariant_tsc",), "kvm-clock", "rdtsc"),
        ((), "tsc", "rdtsc"),
        ((), "kvm-clock", "monotonic"),
        (("invariant_tsc",), "hpet", "monotonic"),
        (("neon",), "arch_sys_counter", "cntvct"),
    ],
)
def test_an_unreliable_counter_is_not_used(features, kernel_clock, source):
    assert choose_source(Cpu("", "", features, Caches()), kernel_clock) == source


@pytest.mark.parametrize("clock", [system_clock(), Clock("monotonic")], ids=["system", "monotonic"])
def test_ticks_convert_to_the_time_that_passed(clock):
    before_start, start, after_start = time.monotonic(), clock.now(), time.monotonic()
    time.sleep(0.05)
    before_end, end, after_end = time.monotonic(), clock.now(), time.monotonic()
    assert 0.995 * (before_end - after_start) <= clock.seconds(end - start) <= 1.005 * (after_end - before_start)


def test_a_row_holds_the_totals_of_its_calls(rt):
    a, b = rt.randn((64, 32)), rt.randn((32, 16))
    start = time.monotonic()
    results = [a @ b for _ in range(5)]
    elapsed = time.monotonic() - start
    profile = json.loads(json.dumps(rt.profile()))
    (row,) = profile["ops"]
    assert (row["op"], row["backend"], row["dtype"]) == ("matmul", results[0].backend, "float32")
    assert (row["shapes"], row["calls"], row["bytes"]) == ([[64, 32], [32, 16]], 5, 5 * 4 * (2048 + 512 + 1024))
    ticks = sorted(result._ticks for result in results)
    assert row["cycles"] == sum(ticks)
    assert 0 < row["seconds"] == row["cycles"] / profile["clock"]["hz"] < elapsed
    assert row["gflops"] == pytest.approx(5 * 2 * 64 * 32 * 16 / row["seconds"] / 1e9)
    assert [row["p50_seconds"], row["p99_seconds"]] == [ticks[i] / profile["clock"]["hz"] for i in (2, 4)]
    assert "widest SIMD" in row["reason"]


def test_each_backend_has_its_own_row(rt, capsys):
    a = rt.ones((8, 8))
    for backend in ("cpu/scalar", "cpu/blas", "cpu/blas"):
        with rt.use(backend):
            a @ a
    assert {row["backend"]: row["calls"] for row in rt.profile()["ops"]} == {"cpu/scalar": 1, "cpu/blas": 2}
    rt.print_profile()
    assert "cpu/blas" in capsys.readouterr().out


def test_switching_off_and_resetting(rt):
    a = rt.ones(3)
    for rt.profiling, calls in [(False, []), (True, [2]), (False, [2])]:
        a + a, a + a
        assert [row["calls"] for row in rt.profile()["ops"]] == calls
    rt.profiling = True
    rt.reset_profile()
    assert rt.profile()["ops"] == []
    a + a
    assert [row["calls"] for row in rt.profile()["ops"]] == [1]


def test_endless_shapes_take_bounded_room_and_lose_no_call(monkeypatch):
    monkeypatch.setattr(profiler, "MOST_ROWS", 10)
    rt = shunter.Runtime()
    for size in range(1, 51):
        shunter.relu(rt.tensor(np.ones(size, np.float32)))
    rows = rt.profile()["ops"]
    assert len(rows) == 11
    assert (sum(row["calls"] for row in rows), sum(row["bytes"] for row in rows)) == (50, 8 * sum(range(51)))


def test_trials_are_not_users_work(tmp_path):
    with shunter.Runtime(cache_dir=tmp_path) as rt:
        shunter.softmax(rt.ones((30, 30)))
        rt._engine.tuner.finish()
        profile = rt.profile()
    assert [row["calls"] for row in profile["ops"]] == [1]
    assert profile["tuning"]["trials"] > 0
    assert profile["tuning"]["seconds"] > 0
