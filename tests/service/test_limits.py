"""Limits on size, and staying responsive."""

import gc
import gzip
import io
import socket
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest

MIB = 1 << 20
NPY = {"accept": "application/x-npy"}


@contextmanager
def raw_request(service, line, length=0, body=b""):
    with socket.create_connection(("127.0.0.1", service.port), timeout=10) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode() + body)
        yield connection


@pytest.mark.parametrize("line", ["POST /tensor/abs", "PUT /tensors/big"])
def test_a_declared_length_is_refused_before_the_body_comes(small_service, line):
    with raw_request(small_service, line, length=10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_bodies_past_the_limit(small_service, npy, refused):
    text = b"0,0\n" * MIB
    zeros = np.zeros(MIB, np.float32)
    for request in (
        {"content": text},
        {"content": iter([text[:MIB], text[MIB:]])},
        {"content": gzip.compress(text)},
        {"content": gzip.compress(text), "headers": {"content-encoding": "gzip"}},
        {"content": npy(x=zeros)},
        {"files": [("tensors", gzip.compress(text[: MIB // 2]))] * 3},
        {"files": [("tensors", npy(x=zeros[: MIB // 8]))] * 3},
    ):
        refused(small_service.post("/tensor/concat", **request), 413, "limit")
    refused(small_service.put("/tensors/big", content=text), 413, "limit", "--max-body")


def test_a_header_that_claims_more_than_the_file_has(small_service, refused):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    refused(small_service.post("/tensor/abs", content=file.getvalue()), 400, "format", "announces")
    refused(small_service.put("/tensors/big", content=file.getvalue()), 400, "format", "announces")


def test_a_binary_put_is_bounded_by_memory_and_held_once(small_service, npy, refused):
    body = npy(np.ones(10 * MIB, np.float32))
    for _ in range(3):
        refused(small_service.put("/tensors/big", content=body[:-4]), 400, "format")
    assert small_service.put("/tensors/big", content=body).json()["bytes"] == 40 * MIB
    refused(small_service.put("/tensors/other", content=body), 413, "limit", "--memory-limit")
    refused(small_service.get("/tensors/big"), 413, "limit", "as text")
    assert small_service.get("/tensors/big", headers=NPY).content == body
    small_service.delete("/tensors/big")
    assert small_service.put("/tensors/other", content=body).status_code == 200
    small_service.delete("/tensors/other")


@pytest.mark.parametrize(
    ("op", "body", "headers"),
    [
        ("full", {"shape": [10**6, 10**6], "value": 1}, NPY),
        ("full", {"shape": [10**6, 10**6], "value": 1, "store": "huge"}, {}),
        ("arange", {"stop": 10**30}, NPY),
        ("add", {"a": [[0]] * 20_000, "b": [0] * 20_000}, NPY),
        ("full", {"shape": [8 * MIB], "value": 1}, {}),
        ("full", {"shape": [8 * MIB], "value": 1}, {"accept": "text/csv"}),
        ("abs", {"x": {"shape": [10**9, 0], "data": []}}, {}),
        ("reshape", {"x": [], "shape": [10**9, 0]}, {}),
    ],
)
def test_results_past_the_limit(small_service, refused, op, body, headers):
    refused(small_service.post(f"/tensor/{op}", json=body, headers=headers), 413, "limit")


def test_a_client_that_hangs_up_within_its_body_leaves_nothing(small_service, npy):
    body = npy(np.ones(MIB, np.float32))
    with raw_request(small_service, "PUT /tensors/half", len(body), body[:MIB]):
        pass
    assert small_service.get("/tensors/half").status_code == 404


def longest_silence_during(service, path, *curl_flags):
    """The slowest /health, as a share of the work's own time, so that a loaded machine changes nothing.

    The work goes through curl, so that its client does not hold this process's GIL.
    """
    command = ["curl", "-sS", "--noproxy", "*", "--fail", "-X", "POST", f"{service.base_url}{path}", *curl_flags]
    waits = []
    gc.collect()  # Here and now, or this process's own pause would be counted against the service.
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as curl:
        while curl.poll() is None:
            waits.append(service.get("/health").elapsed.total_seconds())
            time.sleep(0.01)
    assert curl.returncode == 0
    assert len(waits) > 3
    return max(waits) / (time.monotonic() - start)


@pytest.fixture(scope="module")
def long_call(service):
    """The path of a matmul that takes a good part of a second."""
    service.post("/tensor/full", json={"shape": [2000, 2000], "value": 1.0, "store": "ones"})
    return "/tensor/matmul?a=ones&b=ones&backend=cpu/scalar&store="


def test_health_answers_during_a_long_matmul(service, long_call):
    assert longest_silence_during(service, f"{long_call}product") < 0.3


def test_health_answers_while_50_mb_of_json_is_read_and_written(service, tmp_path):
    (tmp_path / "body").write_bytes(b'{"x": [' + b"0.1234567," * 5_000_000 + b"1]}")
    assert longest_silence_during(service, "/tensor/negative", "--data-binary", f"@{tmp_path}/body") < 0.2


def test_queued_work_is_dropped_when_its_client_hangs_up(service, long_call):
    with raw_request(service, f"POST {long_call}first") as first:
        time.sleep(0.05)
        for _ in range(20):  # More than there are workers, so that both kinds of waiting are met.
            with raw_request(service, f"POST {long_call}dropped"):
                pass
        assert first.recv(100).startswith(b"HTTP/1.1 200")
    assert service.post(f"{long_call}last").status_code == 200
    assert service.get("/tensors/dropped").status_code == 404
