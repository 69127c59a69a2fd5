"""A request that offers another protocol is served as HTTP/1.1, with its whole body."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.drivers import missing
from tests.service.connections import connect, read_answer

README = b'{"a": [[1, 2], [3, 4]], "b": [[5, 6], [7, 8]]}'
PRODUCT = [[19, 22], [43, 50]]
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
OFFERS = {
    "h2c": H2C,
    "websocket": b"upgrade: WebSocket\r\nconnection: keep-alive, upgrade\r\nSec-WebSocket-Version: 13\r\n",
    "several": b"Upgrade: TLS/1.3\r\nUPGRADE: h2c\r\nX-Empty:\r\nProxy-Connection: upgrade\r\n",
}
LARGE = np.arange(1 << 20)  # 8 MiB


def request(body, offer=H2C, chunked=False, path=b"/tensor/matmul"):
    head = b"POST %b HTTP/1.1\r\nHost: localhost\r\n%b" % (path, offer)
    if not chunked:
        return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    chunks = b"".join(b"%x;a=b\r\n%b\r\n" % (len(part), part) for part in (body[:7], body[7:]))
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\nAccept: text/csv\r\n\r\n"


@pytest.fixture
def calls(service, tmp_path, npy):
    """URLs, each with the file to post and the right result."""
    service.put("/tensors/offered", json=[[1, 2], [3, 4]])
    found = []
    for path, body, result in (
        ("matmul", README, PRODUCT),
        ("sum?x=offered", b'{"axis": 0}', [4, 6]),
        ("sum", npy(LARGE), LARGE.sum()),
    ):
        file = tmp_path / str(len(found))
        file.write_bytes(body)
        found.append((f"{service.base_url}/tensor/{path}", file, result))
    yield found
    service.delete("/tensors/offered")


def results_of(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return [json.loads(line).get("result", line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("header", ["Expect:", "Transfer-Encoding: chunked", "Expect: 100-continue"])
def test_curl(calls, header):
    if not shutil.which("curl"):
        missing("curl", "curl")
    for url, file, result in calls:
        command = ["curl", "-sS", "--noproxy", "*", "--http2", "-H", header, "--data-binary", f"@{file}", url, url]
        assert results_of(command) == [result, result]


def test_java(calls):
    if not shutil.which("javac"):
        missing("java", "a JDK")
    words = [word for url, file, _ in calls for word in (url, file)]
    answers = results_of(["java", Path(__file__).with_name("DefaultClient.java"), *words])
    assert answers == [result for *_, result in calls for _ in range(3)]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("offer", OFFERS.values(), ids=OFFERS)
def test_a_request_may_be_split_anywhere(service, offer, chunked):
    whole = request(README, offer, chunked)
    with connect(service) as connection, connection.makefile("rb") as stream:
        for cut in range(len(whole)):
            connection.sendall(whole[:cut])
            time.sleep(0.001)
            connection.sendall(whole[cut:])
            assert read_answer(stream).json().get("result") == PRODUCT, cut


@pytest.mark.parametrize("secure", [False, True])
def test_pipelined_requests_are_answered_in_order(service, start_service, pem, npy, secure):
    server = start_service("--tls-cert", pem / "both.pem") if secure else service
    offers = [H2C, b"", *OFFERS.values()] * 8
    requests = [request(b"[%d, 0, 0, 0]" % n, offer, n % 3 == 0, b"/tensor/sum") for n, offer in enumerate(offers)]
    requests += [b"GET /health HTTP/1.1\r\n%b\r\n" % H2C, request(npy(LARGE), path=b"/tensor/sum")]
    requests.append(request(README, H2C + b"Connection: close\r\n"))
    with connect(server, secure and pem / "server.crt") as connection, connection.makefile("rb") as stream:
        connection.sendall(b"".join(requests))
        results = [read_answer(stream).json().get("result") for _ in requests]
        assert results == [*range(len(offers)), None, LARGE.sum(), PRODUCT]
        assert stream.read() == b""


def test_the_body_is_asked_for_once(service):
    head, _, body = request(README, H2C + b"Expect: 100-continue\r\n").partition(b"\r\n\r\n")
    with connect(service) as connection, connection.makefile("rb") as stream:
        connection.sendall(head + b"\r\n\r\n")
        assert read_answer(stream).status_code == 100
        connection.sendall(body)
        assert read_answer(stream).json()["result"] == PRODUCT


def test_a_body_is_never_taken_for_a_request(service):
    body = b"GET /v2 HTTP/1.1\r\n\r\n"
    with connect(service) as connection, connection.makefile("rb") as stream:
        connection.sendall(request(body, path=b"/nothing") + request(README))
        assert read_answer(stream).status_code == 404
        assert read_answer(stream).json()["result"] == PRODUCT


@pytest.mark.parametrize("start", [b"CONNECT /health HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"])
def test_another_protocol_that_is_not_merely_offered_is_refused(service, refused, start):
    with connect(service) as connection, connection.makefile("rb") as stream:
        connection.sendall(request(README))
        read_answer(stream)
        connection.sendall(start)
        refused(read_answer(stream), 400, "format", "HTTP/1.1")
        assert stream.read() == b""
