"""Metrics, request ids and the log."""

import asyncio
import json
import logging
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import shunter
from shunter.serving.memory import HostMemory
from shunter_service.admission.control import Admission
from shunter_service.admission.ticket import REQUEST_IDS
from shunter_service.monitoring import log, requests, work

MATMUL = {"a": [[1, 2]], "b": [[3], [4]]}
TRACE_ID = "c0ffee" * 5 + "01"
TRACEPARENT = f"00-{TRACE_ID}-{'5a' * 8}-01"


class Metrics:
    def __init__(self, service):
        answer = service.get("/metrics")
        assert answer.headers["content-type"].startswith("text/plain; version=0.0.4")
        self.families = list(text_string_to_metric_families(answer.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        return sum(s.value for s in self.samples if s.name == f"shunter_{name}" and labels.items() <= s.labels.items())

    def counters(self):
        growing = (family for family in self.families if family.type in ("counter", "histogram"))
        return {(s.name, *s.labels.items()): s.value for family in growing for s in family.samples}


def entries(service):
    lines = service.log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines if not line.startswith("Serving on ")]


def logged(service, **fields):
    for _ in range(3000):
        if found := [entry for entry in entries(service) if fields.items() <= entry.items()]:
            return found[-1]
        time.sleep(0.02)
    raise AssertionError(f"{fields} was not logged")


def test_requests_and_ops_are_counted_and_a_reset_does_not_wind_them_back(service):
    route, before = "POST /tensor/matmul", Metrics(service)
    answers = [service.post("/tensor/matmul?backend=cpu/scalar", json=MATMUL).json() for _ in range(2)]
    middle = Metrics(service)
    service.delete("/profile")
    answers.append(service.post("/tensor/matmul?backend=cpu/scalar", json=MATMUL).json())
    service.post("/tensor/matmul", json={"a": [[1, 2]], "b": [[3, 4]]})
    after = Metrics(service)

    def growth(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert [growth("requests_total", route=route, status=status) for status in ("200", "422")] == [3, 1]
    assert growth("op_calls_total", op="matmul", backend="cpu/scalar") == 3
    kernel_seconds = growth("op_seconds_total", op="matmul", backend="cpu/scalar")
    assert kernel_seconds == pytest.approx(sum(answer["seconds"] for answer in answers))
    assert growth("request_duration_seconds_bucket", route=route, le="300") == 4
    assert growth("request_duration_seconds_count", route=route) == 4
    phases = growth("request_phase_seconds_total", route=route)
    assert kernel_seconds < phases < growth("request_duration_seconds_sum", route=route)
    assert all(after.counters()[series] >= value for series, value in middle.counters().items())
    assert after("requests_in_flight") == 0


def test_gauges_follow_residents_memory_and_devices(service, npy):
    before = Metrics(service)
    service.put("/tensors/gauged", content=npy(np.ones((256, 1024), np.float32)))
    devices, after = service.get("/devices").json()["devices"], Metrics(service)
    service.delete("/tensors/gauged")
    assert after("resident_tensors") - before("resident_tensors") == 1
    assert after("resident_bytes", device="cpu") - before("resident_bytes", device="cpu") == 1 << 20
    assert after("store_bytes") - before("store_bytes") >= 1 << 20
    assert (after("ready"), after("not_loaded"), after("queue_limit")) == (1, 0, 256)
    assert 1 << 20 <= after("memory_used_bytes", device="cpu") < after("memory_limit_bytes", device="cpu")
    for device in devices:
        assert after("device_up", device=device["id"], kind=device["kind"]) == 1
    for api in ("cuda", "vulkan", "opencl"):
        assert after("api_available", api=api) == any(device["id"].startswith(api) for device in devices)
    assert any(sample.name == "process_resident_memory_bytes" for sample in after.samples)


def test_batches_are_counted_as_the_answers_tell_of_them(service, npy):
    service.put("/tensors/searched", content=npy(np.ones((20_000, 128), np.float32)))
    before, query, sizes = Metrics(service), npy(np.ones((1, 128), np.float32)), []

    def batch_size(_):
        route = "/tensor/matmul?b=searched&transpose_b=true&backend=cpu/scalar"
        answer = service.post(route, content=query, headers={"accept": "application/x-npy"})
        return int(answer.headers.get("shunter-batch", 1))

    with ThreadPoolExecutor(8) as pool:
        for _ in range(200):
            if sizes := [size for size in pool.map(batch_size, range(16)) if size > 1]:
                break
    after = Metrics(service)
    service.delete("/tensors/searched")
    assert after("batched_requests_total") - before("batched_requests_total") == len(sizes) > 0
    assert after("batches_total") - before("batches_total") == round(sum(1 / size for size in sizes))
    assert after("queue_depth") == 0


def test_a_request_is_in_flight_until_its_client_hangs_up(service):
    def once(holds):
        return next(found for found in (Metrics(service) for _ in range(1000)) if holds(found))

    before = Metrics(service)
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(b"POST /tensor/erf HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n[1")
        once(lambda metrics: metrics("requests_in_flight") == 1)
    after = once(lambda metrics: metrics("requests_in_flight") == 0)
    assert after("requests_total", route="POST /tensor/erf", status="499") == 1
    assert after("requests_shed_total", reason="dropped") - before("requests_shed_total", reason="dropped") == 1


def test_users_cannot_make_up_labels(service):
    for path in ("/made-up", "/tensor/made-up", "/pipelines/made-up/run", "/v2/models/made-up/infer"):
        assert service.post(path, json={}).status_code == 404
    service.get("/tensors/made-up")
    service.request("PROPFIND", "/health")
    assert not re.search("made-up|PROPFIND", service.get("/metrics").text)


def test_only_the_first_pipelines_have_series_of_their_own():
    counts = requests.RequestCounts()
    for number in range(1000):
        counts.first_of(f"POST /pipelines/p{number}/run")
        counts.first_of(f"POST /v2/models/p{number}/infer")
    counts.first_of("POST /tensor/add")
    shared = {"POST /pipelines/{name}/run", "POST /v2/models/{name}/infer", "POST /tensor/add"}
    assert shared | {"POST /pipelines/p0/run"} < counts.routes.keys()
    assert len(counts.routes) == requests.MOST_NAMED_ROUTES + len(shared)


def test_only_the_first_fused_groups_have_series_of_their_own(monkeypatch):
    monkeypatch.setattr(work, "MOST_OPS", 1)
    with shunter.Runtime(tuning="off") as runtime:
        totals, x = work.WorkTotals(runtime), runtime.ones((8,))
        for last in (shunter.exp, shunter.tanh, shunter.sqrt):
            runtime.compile(lambda x, last=last: last(shunter.abs(x)))(x)
            totals.reset_profile()
        shunter.relu(x)
        calls = {labels[0]: total for (_, quantity, labels), total in totals.read().items() if quantity == "calls"}
    assert calls == {"abs+exp": 1, "other": 2, "relu": 1}


def test_a_sane_request_id_is_kept_and_others_are_replaced(service):
    for path in ("/health", "/nothing", "/"):
        assert service.get(path, headers={"x-request-id": "a-1/B+c="}).headers["x-request-id"] == "a-1/B+c="
    insane = (b"", b"two words", b'"quote', b"back\\slash", b"\xff", b"x" * 129)
    made = {service.get("/health", headers={"x-request-id": value}).headers["x-request-id"] for value in insane}
    assert len(made) == len(insane)
    assert all(re.fullmatch(r"[0-9a-f]{12}-[0-9a-f]+", each) for each in made)


def test_a_request_is_one_line_of_json(service):
    unlogged = service.get("/health").headers["x-request-id"]
    good = service.post("/tensor/matmul", json=MATMUL).headers["x-request-id"]
    bad = service.get("/a%0A%22%FF%E2%80%A8" + "z" * 5000).headers["x-request-id"]
    entry = logged(service, request_id=good)
    expected = {"level": "info", "method": "POST", "path": "/tensor/matmul", "status": 200, "client": "127.0.0.1"}
    assert expected.items() <= entry.items()
    assert 0 < entry["compute_seconds"] < entry["seconds"]
    assert abs((datetime.now(UTC) - datetime.fromisoformat(entry["time"])).total_seconds()) < 600
    entry = logged(service, request_id=bad, status=404, code="not_found")
    assert entry["path"] == '/a\n"\ufffd\u2028'.ljust(256, "z")
    assert unlogged not in {entry.get("request_id") for entry in entries(service)}


def test_a_valid_traceparent_is_logged_and_others_are_not(service):
    later = "cc" + TRACEPARENT[2:]
    invalid = [
        *(TRACEPARENT + ending for ending in ("-more", "0", '"')),
        *("", TRACEPARENT[:-1], TRACEPARENT.upper(), "ff" + TRACEPARENT[2:], later + ".more"),
        *(TRACEPARENT.replace(part, "0" * len(part)) for part in (TRACE_ID, "5a" * 8)),
    ]
    cases = [([TRACEPARENT], TRACEPARENT), ([later + '-"more"'], later), ([TRACEPARENT, later], None)]
    cases += [([value], None) for value in invalid]
    answers = [service.get("/v2", headers=[("traceparent", value) for value in sent]) for sent, _ in cases]
    for answer, (sent, expected) in zip(answers, cases, strict=True):
        entry = logged(service, request_id=answer.headers["x-request-id"], status=200)
        assert (entry.get("traceparent"), entry.get("trace_id")) == (expected, expected and TRACE_ID), sent


def test_what_a_worker_logs_has_the_ids_of_its_request(tmp_path):
    async def request(admission, ids):
        REQUEST_IDS.set(ids)
        await admission.new_ticket().in_worker(logging.getLogger("shunter").warning, "from a thread")

    with shunter.Runtime() as runtime, (tmp_path / "log").open("w") as file:
        admission = Admission(HostMemory(runtime), 8, 60)
        with log.capturing(log.Log("warning", file.fileno())):
            for ids in ((b"r1", TRACEPARENT.encode()), (b"r2", b"")):
                asyncio.run(request(admission, ids))
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(line["request_id"], line.get("trace_id")) for line in lines] == [("r1", TRACE_ID), ("r2", None)]


@pytest.mark.parametrize(("method", "path"), [("GET", "/tensors"), ("POST", "/pipelines/p/run")])
def test_a_fault_is_a_500_of_the_usual_form_and_is_logged_once(tmp_path, refused, method, path):
    script = (
        "from shunter_service import cli, store\n"
        "store.Snapshot.check_loaded = store.Snapshot.find_pipeline = lambda *_: 1 / 0\n"
        "cli.main()"
    )
    command = [sys.executable, "-c", script, "serve", "--port", "0", "--data-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.match(r"Serving on (\S+)", line)))
            answer = httpx.request(
                method, url + path, headers={"traceparent": TRACEPARENT}, timeout=60, trust_env=False
            )
        finally:
            process.terminate()
        lines = [line for line in map(json.loads, process.stderr) if line["level"] == "error"]
    refused(answer, 500, "internal")
    assert sorted("ZeroDivisionError" in line.get("traceback", "") for line in lines) == [False, True]
    assert {(line["request_id"], line["trace_id"]) for line in lines} == {(answer.headers["x-request-id"], TRACE_ID)}


def test_the_log_says_why_a_gpu_is_missing(service):
    unavailable = service.get("/devices").json()["unavailable"]
    for _ in range(500):
        if said := [entry for entry in entries(service) if entry["message"].startswith("serving on the CPU")]:
            break
        time.sleep(0.02)
    assert said[0]["unavailable"][: len(unavailable)] == unavailable


def test_the_key_is_never_logged_even_at_debug(start_service):
    key = "open-sesame"
    service = start_service("--api-key", key, "--log-level", "debug")
    assert "x-request-id" in service.get("/metrics").headers
    service.headers["authorization"] = f"Bearer {key}"
    service.get(f"/{'x' * 250}{key}?key={key}", headers={"x-request-id": key})
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(f"{key}\r\n\r\n".encode())
        connection.recv(100)
    service.get("/health")
    assert Metrics(service)("requests_total", route="other", status="401") == 1
    service.process.terminate()
    service.process.wait(30)
    logged(service, level="debug", path="/health")
    logged(service, level="warning", logger="uvicorn.error")
    logged(service, request_id="[key]")
    assert "open-" not in service.log.read_text()


def test_records_errors_and_levels(tmp_path):
    with (tmp_path / "log").open("w") as file, log.capturing(log.Log("warning", file.fileno())) as written:
        written.hide(["sesame"])
        logger, token = logging.getLogger("shunter"), REQUEST_IDS.set((b"r1", TRACEPARENT.encode()))
        logger.info("below the level")
        logger.error("a\n%s", "sesame", exc_info=KeyError("sesame"), extra={"fields": {"n": [1, float("nan")]}})
        REQUEST_IDS.reset(token)
    (entry,) = map(json.loads, (tmp_path / "log").read_text().splitlines())
    del entry["time"]
    assert entry == {
        "level": "error",
        "message": "a\n[key]",
        "logger": "shunter",
        "n": [1, "nan"],
        "request_id": "r1",
        "traceparent": TRACEPARENT,
        "trace_id": TRACE_ID,
        "traceback": "KeyError: '[key]'\n",
    }


@pytest.mark.parametrize("blocking", [True, False])
def test_lines_past_the_bound_are_dropped_and_counted(monkeypatch, blocking):
    monkeypatch.setattr(log, "_MOST_WAITING", 20)
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    with open(reading) as pipe, log.capturing(log.Log("info", writing)):
        for _ in range(500):
            logging.getLogger("shunter").info("x" * 10_000)
        assert log.dropped_lines() > 400
        accounted = 0
        while accounted < 500:
            accounted += json.loads(pipe.readline()).get("lines", 1)
    os.close(writing)
    assert accounted == 500


def test_a_stderr_that_nobody_reads_stalls_neither_requests_nor_the_exit(tmp_path):
    command = [sys.executable, "-m", "shunter_service", "serve", "--port", "0", "--data-dir", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.match(r"Serving on (\S+)", line)))
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as client:
                for _ in range(300):  # More than a pipe of 64 KiB holds, where pages are that large.
                    assert client.post("/tensor/matmul", json=MATMUL).json()["result"] == [[11]]
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
