"""The bounded queue, the timeout, memory among requests, readiness and draining."""

import asyncio
import io
import json
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest

from shunter import Runtime
from shunter.serving.memory import HostMemory
from shunter_service.admission.control import Admission
from tests.service.conftest import running_service
from tests.service.connections import Pending, all_at_once, wait_until

MIB = 1 << 20
SIZE = 2000
NPY = {"accept": "application/x-npy"}
# It takes a good part of a second.
LONG_CALL = "/tensor/matmul?a=ones&b=ones&backend=cpu/scalar&store="


def metric(service, name):
    return float(re.search(rf"(?m)^shunter_{name} (\S+)", service.get("/metrics").text)[1])


def add_ones(service):
    assert service.post("/tensor/full", json={"shape": [SIZE, SIZE], "value": 1.0, "store": "ones"}).is_success


def start_long_call(service, name):
    pending = Pending(service, LONG_CALL + name)
    wait_until(lambda: metric(service, "claimed_bytes") > 0)
    return pending


def check_busy(refused, answer, *words):
    refused(answer, 503, "busy", *words)
    assert int(answer.headers["retry-after"]) > 0


@pytest.fixture(scope="module")
def bounded(tmp_path_factory):
    flags = ("--max-queue", "2", "--memory-limit", "128MiB", "--tuning", "off", "--threads", "2")
    with running_service(tmp_path_factory.mktemp("bounded") / "log", *flags) as service:
        add_ones(service)
        yield service


def test_a_full_queue_refuses_long_calls_and_small_ones_go_past_it(bounded, refused, npy):
    a = np.random.default_rng(0).standard_normal((200, 200), np.float32)
    first = start_long_call(bounded, "product")
    waiting = [Pending(bounded, LONG_CALL + "dropped") for _ in range(2)]
    wait_until(lambda: metric(bounded, "queue_depth") == 2)
    check_busy(refused, bounded.post(LONG_CALL + "dropped"), "--max-queue")

    assert bounded.post("/tensor/abs", json=[-1]).json()["result"] == [1]
    on_two_threads = bounded.post("/tensor/matmul", content=npy(a=a, b=a), headers=NPY)
    np.testing.assert_allclose(np.load(io.BytesIO(on_two_threads.content)), a.astype(float) @ a, atol=1e-3)
    assert metric(bounded, "queue_depth") == 2, "the long call ended first"

    for pending in waiting:
        pending.close()
    assert first.answer().is_success
    wait_until(lambda: metric(bounded, "queue_depth") == metric(bounded, "claimed_bytes") == 0)
    assert bounded.get("/tensors/dropped").status_code == 404
    bounded.delete("/tensors/product")


def test_queued_work_sees_the_tensors_as_they_are_when_it_runs(bounded):
    bounded.post("/tensor/full", json={"shape": [SIZE, SIZE], "value": 1.0, "store": "other"})
    first = start_long_call(bounded, "product")
    second = Pending(bounded, "/tensor/matmul?a=ones&b=other&backend=cpu/scalar", headers=NPY)
    wait_until(lambda: metric(bounded, "queue_depth") == 1)
    bounded.put("/tensors/other", json=[2] * SIZE)
    assert np.load(io.BytesIO(second.answer().content)).tolist() == [2 * SIZE] * SIZE
    assert first.answer().is_success
    for name in ("product", "other"):
        bounded.delete(f"/tensors/{name}")


def test_memory_that_others_hold_is_a_wait_or_503_and_never_413(bounded, refused, npy):
    body, result = npy(np.ones(10 * MIB, np.float32)), {"shape": [10 * MIB], "value": 1.0}
    with closing(Pending(bounded, "/tensor/sum", body[:100], length=90 * MIB)):
        wait_until(lambda: metric(bounded, "claimed_bytes") >= 90 * MIB)
        check_busy(refused, bounded.post("/tensor/full", json=result, headers=NPY), "memory")
        check_busy(refused, bounded.post("/tensor/sum", content=iter([body])), "memory")
        check_busy(refused, bounded.post("/tensor/sum", content=npy(x=np.zeros(10 * MIB, np.float32))), "memory")
        refused(bounded.post("/tensor/full", json=result | {"shape": [30 * MIB]}, headers=NPY), 413, "limit")
        waiting = Pending(bounded, "/tensor/sum", body[:100], length=len(body))
        wait_until(lambda: metric(bounded, "queue_depth") == 1)
    waiting.connection.send(body[100:])
    assert waiting.answer().json()["result"] == 10 * MIB
    assert bounded.post("/tensor/full", json=result, headers=NPY).content == body
    wait_until(lambda: metric(bounded, "claimed_bytes") == 0)


def test_the_timeout(start_service, refused, npy):
    service = start_service("--timeout", "1", "--tuning", "off")
    wide = {"a": [[1.0]] * 8000, "b": [[1.0] * 8000]}
    steps = [{"op": "matmul", "a": "a", "b": "b", "out": "x0"}]
    steps += [{"op": "matmul", "a": f"x{n}", "b": f"x{n}", "out": f"x{n + 1}"} for n in range(39)]
    inputs = {"a": {"shape": [-1, 1]}, "b": {"shape": [1, -1]}}
    service.put("/pipelines/slow", json={"version": 1, "inputs": inputs, "steps": steps, "outputs": ["x39"]})
    service.delete("/profile")
    refused(service.post("/pipelines/slow/run?store=x", json={"inputs": wide}), 504, "timeout", "would take")
    q = npy(np.ones((1 << 20, 1), np.float32))
    files = {"q": q, "k": q, "v": q}
    refused(service.post("/tensor/attention", files=files, headers=NPY), 504, "timeout", "would take", "--timeout")
    assert service.get("/profile").json()["ops"] == []

    stalls_in_its_body = Pending(service, "/tensor/sum", b"[" + b"1," * 100, length=50 * MIB)
    with closing(Pending(service, "/tensor/full?shape=10000000&value=1", headers=NPY)):  # which never reads
        refused(stalls_in_its_body.answer(), 504, "timeout")
        wait_until(lambda: metric(service, "claimed_bytes") == 0)
        assert service.get("/devices").json()["devices"][0]["memory_used_bytes"] < MIB


@pytest.mark.parametrize("cause", ["timeout", "hang-up"])
def test_a_kernel_stops_when_nobody_waits_for_it(start_service, refused, cause):
    """The model takes this pow for far quicker than it is, so the request is admitted."""
    service = start_service("--timeout", "4" if cause == "timeout" else "600", "--tuning", "off", "--threads", "2")
    steps = [
        {"op": "arange", "stop": 2 * 10**9, "out": "n"},
        {"op": "pow", "a": "n", "b": "x", "out": "powers"},
        {"op": "sum", "x": "powers", "out": "y"},
    ]
    inputs, body = {"x": {"dtype": "int64", "shape": []}}, {"inputs": {"x": 2**62 - 1}}
    service.put("/pipelines/slow", json={"version": 2, "inputs": inputs, "steps": steps, "outputs": ["y"]})
    if cause == "timeout":
        refused(service.post("/pipelines/slow/run", json=body), 504, "timeout", "took more")
    else:
        with closing(Pending(service, "/pipelines/slow/run", json.dumps(body).encode())):
            wait_until(lambda: metric(service, "claimed_bytes") > 0)
    wait_until(lambda: metric(service, "claimed_bytes") == 0)
    assert service.get("/profile").json()["ops"] == []


def test_without_a_required_gpu_it_is_alive_but_not_ready(start_service, refused):
    service = start_service("--require-gpu")
    if any(device["kind"] in ("discrete", "integrated") for device in service.get("/devices").json()["devices"]):
        pytest.skip("there is a GPU")
    check_busy(refused, service.get("/ready"), "GPU")
    assert service.get("/health").is_success


def test_a_signal_drains(start_service, refused):
    service = start_service()
    unfinished = Pending(service, "/tensor/abs", b"[" + b" " * MIB, length=MIB + 4)
    wait_until(lambda: metric(service, "claimed_bytes") > 0)
    service.process.send_signal(signal.SIGTERM)
    wait_until(lambda: not service.get("/ready").is_success)
    check_busy(refused, service.get("/ready"), "shutting down")
    check_busy(refused, service.post("/tensor/abs", json=[1]), "shutting down")
    assert service.get("/health").is_success
    unfinished.connection.send(b"-1]")
    assert unfinished.answer().json()["result"] == [1]
    assert service.process.wait(30) == 0


def test_a_burst_gets_only_right_answers_and_503s(bounded, refused):
    sizes = range(1, 41)
    answers = all_at_once(bounded, [("/tensor/matmul?b=ones&backend=cpu/scalar", str([n] * SIZE)) for n in sizes])
    for n, answer in zip(sizes, answers, strict=True):
        if answer.is_success:
            assert answer.json()["result"] == [SIZE * n] * SIZE
        else:
            check_busy(refused, answer)
    assert {answer.status_code for answer in answers} == {200, 503}


def resident_bytes(service, field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{service.process.pid}/status").read_text())[1])


@pytest.mark.slow
def test_four_times_the_capacity(start_service, npy):
    """Four times as many clients as there are places, which ask again at once. `benchmarks` has the timings."""
    service, stop = start_service("--max-queue", "8", "--memory-limit", "128MiB"), threading.Event()
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (2, 700, 700)).astype(np.float32)
    files, expected = {"a": npy(a), "b": npy(b)}, npy((a.astype(float) @ b).astype(np.float32))

    def client(_):
        statuses = Counter()
        with httpx.Client(base_url=service.base_url, timeout=60, trust_env=False) as own:
            while not stop.is_set():
                answer = own.post("/tensor/matmul", files=files, headers=NPY)
                assert answer.content == expected or (answer.status_code == 503 and answer.headers["retry-after"])
                statuses[answer.status_code] += 1
        return statuses

    service.get("/devices")  # which waits for the drivers, whose memory is not the requests'
    idle = resident_bytes(service)
    with ThreadPoolExecutor(36) as clients:
        counts = clients.map(client, range(36))
        try:
            for _ in range(150):
                assert service.get("/health").is_success
                stop.wait(0.1)
        finally:
            stop.set()
    assert sum(counts, Counter()).keys() == {200, 503}
    assert resident_bytes(service, "VmHWM") - idle < 1.5 * 128 * MIB
    wait_until(lambda: metric(service, "claimed_bytes") == metric(service, "queue_depth") == 0)


def test_work_that_raises_stop_iteration_is_answered():
    async def request():
        ticket = Admission(HostMemory(Runtime()), 8, 60).new_ticket()
        await asyncio.wait_for(ticket.in_worker(next, iter(())), 20)

    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(request())
