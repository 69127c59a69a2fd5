"""What one connection may hold: its headers' memory, and its place while it is silent."""

import http.client
import os
import resource
import select
import time
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.service.conftest import running_service
from tests.service.connections import connect, read_answer, wait_until

MIB = 1 << 20
TIMEOUT = 1
LATE = 2  # for a busy machine
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
POST = b"POST /tensor/abs HTTP/1.1\r\nAuthorization: Bearer sesame\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    flags = ("--api-key", "sesame", "--timeout", str(TIMEOUT))
    with running_service(tmp_path_factory.mktemp("guarded") / "log", *flags) as client:
        yield client


def open_sockets(service):
    folder, found = f"/proc/{service.process.pid}/fd", set()
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):
            found.add(os.readlink(f"{folder}/{name}"))
    return {target for target in found if target.startswith("socket:")}


def seconds_until_closed(connection, drip=b""):
    start = time.monotonic()
    with suppress(ConnectionError):
        while time.monotonic() < start + TIMEOUT + LATE:
            connection.sendall(drip)
            if select.select([connection], [], [], 0.05)[0] and not connection.recv(MIB):
                break
    return time.monotonic() - start


ENDLESS = {
    "large headers": (b"GET /tensors HTTP/1.1\r\n", b"X: " + b"a" * MIB + b"\r\n"),
    "small headers": (b"GET /tensors HTTP/1.1\r\n", b"X:\r\n"),
    "value": (b"GET /tensors HTTP/1.1\r\nX: ", b"a"),
    "name": (b"GET /tensors HTTP/1.1\r\n", b"a"),
    "offer": (b"GET /tensors HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: ", b"a"),
    "url": (b"GET /", b"a"),
    "empty lines": (b"", b"\r\n"),
    "chunk size": (CHUNKED, b"0"),
    "chunk extension": (CHUNKED + b"1;a=", b"a"),
    "trailer": (CHUNKED + b"3\r\n[1]\r\n0\r\nX: ", b"a"),
    "trailers": (CHUNKED + b"3\r\n[1]\r\n0\r\n", b"X: a\r\n"),
}


@pytest.mark.parametrize(("start", "piece"), ENDLESS.values(), ids=ENDLESS)
def test_endless_headers_are_refused_early(service, refused, start, piece):
    block = piece * max(1, MIB // len(piece))
    with connect(service) as connection, connection.makefile("rb") as stream:
        connection.settimeout(10)
        connection.sendall(start + block)
        refused(read_answer(stream), 431, "limit", "65,536")
        with pytest.raises(ConnectionError):
            connection.sendall(block * 32)


def test_headers_and_urls_near_the_limit(service, refused):
    assert service.get("/health?" + "a" * 65_000, headers={"cookie": "a" * 65_000}).status_code == 200
    refused(service.get("/health", headers={"cookie": "a" * 66_000}), 431, "limit")
    with connect(service) as connection, connection.makefile("rb") as stream:
        for _ in range(4):  # Each request has the whole allowance.
            connection.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 60_000)
            time.sleep(0.01)
            connection.sendall(b"\r\n\r\n")
            assert read_answer(stream).status_code == 200


@pytest.mark.parametrize("fault", [b"not HTTP\r\n\r\n", b"GET /" + b"a" * 70_000], ids=["garbage", "url"])
def test_the_requests_before_a_fault_get_their_own_answers(service, fault):
    with connect(service) as connection, connection.makefile("rb") as stream:
        connection.sendall(HEALTH * 3 + fault)
        assert [read_answer(stream).status_code for _ in range(3)] == [200] * 3


SILENCES = {
    "nothing": (b"", b""),
    "half a line": (b"GET /hea", b""),
    "a drip of headers": (b"GET /health HTTP/1.1\r\n", b"X: a\r\n"),
    "a drip of empty lines": (b"", b"\r\n"),
    "after an answer": (HEALTH, b""),
    "a drip after an answer": (HEALTH + b"GET /", b"a"),
    "a refused body": (b"PUT /tensors/x HTTP/1.1\r\nContent-Length: 9999\r\n\r\n[", b""),
    "a drip of a refused body": (b"PUT /tensors/x HTTP/1.1\r\nContent-Length: 9999\r\n\r\n[", b" "),
}


@pytest.mark.parametrize(("start", "drip"), SILENCES.values(), ids=SILENCES)
def test_a_silent_connection_is_closed(guarded, start, drip):
    with connect(guarded) as connection:
        connection.sendall(start)
        assert TIMEOUT / 2 < seconds_until_closed(connection, drip) < TIMEOUT + LATE


@pytest.mark.parametrize(
    "requests",
    [
        b"GET /static/swagger-ui-bundle.js HTTP/1.1\r\n\r\n" * 20,
        POST.replace(b"abs", b"full?shape=5000000&value=1") + b"Accept: application/x-npy\r\n\r\n",
    ],
    ids=["pipelined", "large"],
)
def test_a_client_that_never_reads_is_dropped(guarded, requests):
    before = open_sockets(guarded)
    with connect(guarded) as connection:
        connection.sendall(requests)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: open_sockets(guarded) <= before)


@pytest.mark.parametrize("secure", [False, True])
def test_a_slow_download_outlasts_the_limit(start_service, pem, secure):
    service = start_service("--timeout", str(TIMEOUT), *["--tls-cert", pem / "both.pem"] * secure)
    with connect(service, secure and pem / "server.crt") as connection, connection.makefile("rb") as stream:
        connection.sendall(b"POST /tensor/full?shape=2000000&value=1 HTTP/1.1\r\nAccept: application/x-npy\r\n\r\n")
        assert stream.readline().startswith(b"HTTP/1.1 200")
        left = int(http.client.parse_headers(stream)["content-length"])
        for _ in range(50):  # 640 KiB a second
            left -= len(stream.read(32 << 10))
            time.sleep(0.05)
        assert len(stream.read(left)) == left


def test_a_connection_in_use_outlasts_the_limit(guarded):
    with connect(guarded) as connection, connection.makefile("rb") as stream:
        for _ in range(6):
            connection.sendall(HEALTH)
            assert read_answer(stream).status_code == 200
            time.sleep(TIMEOUT / 4)
        connection.sendall(POST + b"Content-Length: 9\r\n\r\n[")
        assert read_answer(stream).status_code == 504  # A request that is being served is told why it ends.


def test_silence_under_tls(start_service, pem):
    service = start_service("--tls-cert", pem / "both.pem", "--timeout", str(TIMEOUT))
    start_of_a_handshake = bytes.fromhex("1603010200")
    for start, drip in ((b"", b""), (start_of_a_handshake, b"\1")):
        with connect(service) as connection:
            connection.sendall(start)
            assert seconds_until_closed(connection, drip) < TIMEOUT + LATE
    before = open_sockets(service)
    with connect(service, pem / "server.crt"), connect(service, pem / "server.crt") as unread:
        unread.sendall(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        start = time.monotonic()
        wait_until(lambda: open_sockets(service) <= before)
        assert time.monotonic() - start < TIMEOUT + LATE


@pytest.mark.parametrize("timeout", [TIMEOUT, pytest.param(300, marks=pytest.mark.slow)])
def test_the_service_recovers_from_more_silent_connections_than_it_may_open(start_service, timeout):
    def is_healthy():
        with suppress(httpx.TransportError):
            return service.get("/health").is_success

    service = start_service("--timeout", str(timeout))
    resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE, (256, 256))
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(service)) for _ in range(280)]
        start = time.monotonic()
        for connection in silent[::2]:
            with suppress(ConnectionError):
                connection.sendall(b"GET /hea")
        for connection in silent:
            with suppress(ConnectionError):
                assert connection.recv(1) == b""
        wait_until(is_healthy)
        assert time.monotonic() - start < min(15, timeout + LATE)
