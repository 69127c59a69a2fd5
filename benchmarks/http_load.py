"""Servers on loopback, and a load generator that is light, since it shares their cores."""

import re
import selectors
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

_LENGTH = re.compile(rb"content-length: (\d+)")
_SCRATCH = memoryview(bytearray(1 << 20))


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def memory_bytes(self, field: str) -> int:
        """VmRSS or VmHWM."""
        found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        assert found
        return 1024 * int(found[1])


@contextmanager
def running(log: Path, *arguments: str) -> Iterator[Server]:
    with log.open("w") as file, subprocess.Popen([sys.executable, "-m", *arguments], stderr=file) as process:
        try:
            while not (found := re.search(r"Serving on http://\S+:(\d+) ", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            yield Server(int(found[1]), process.pid)
        finally:
            process.terminate()


def request_bytes(path: str, body: bytes, media_type: str, accept: str = "*/*", method: str = "POST") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {media_type}\r\nAccept: {accept}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def _connect(server: Server) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _body_bytes_left(start: bytes) -> int:
    length = _LENGTH.search(start)
    assert start.startswith(b"HTTP/1.1 200"), start[:500]
    assert length
    return start.index(b"\r\n\r\n") + 4 + int(length[1]) - len(start)


def answer_to(server: Server, request: bytes) -> bytes:
    with _connect(server) as connection, connection.makefile("rb") as reader:
        connection.sendall(request)
        head = b"".join(iter(reader.readline, b"\r\n")) + b"\r\n"
        return reader.read(_body_bytes_left(head))


def latencies(server: Server, request: bytes, seconds: float) -> list[float]:
    """Of one request after another on one connection."""
    times = []
    with _connect(server) as connection:
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            connection.sendall(request)
            left = _body_bytes_left(connection.recv(4096))
            while left:
                left -= connection.recv_into(_SCRATCH)
            times.append(time.perf_counter() - start)
    return times


@dataclass(slots=True)
class _Client:
    unsent: memoryview
    unread: int | None = None


def throughput(server: Server, request: bytes, seconds: float, connections: int) -> float:
    """Answers a second. Each connection sends at least one request, and all that are sent are waited for."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(connections):
            connection = stack.enter_context(_connect(server))
            connection.setblocking(False)
            selector.register(connection, selectors.EVENT_WRITE, (connection, _Client(memoryview(request))))
        start, answers = time.perf_counter(), 0
        while selector.get_map():
            for key, _ in selector.select():
                connection, client = key.data
                if not client.unsent:
                    if client.unread is None:
                        client.unread = _body_bytes_left(connection.recv(4096))
                    else:
                        client.unread -= connection.recv_into(_SCRATCH)
                    if client.unread:
                        continue
                    answers += 1
                    if time.perf_counter() > start + seconds:
                        selector.unregister(connection)
                        continue
                    client.unsent, client.unread = memoryview(request), None
                client.unsent = client.unsent[connection.send(client.unsent) :]
                selector.modify(connection, selectors.EVENT_WRITE if client.unsent else selectors.EVENT_READ, key.data)
        return answers / (time.perf_counter() - start)


def overload(server: Server, request: bytes, expected: bytes, clients: int, seconds: float) -> dict[str, float]:
    """Clients that ask again 20 ms after a 503, while /health and the server's memory are watched."""
    end, health = time.perf_counter() + seconds, request_bytes("/health", b"", "text/plain", method="GET")

    def client(_: int) -> Counter[int]:
        statuses = Counter[int]()
        with _connect(server) as connection, connection.makefile("rb") as reader:
            while time.perf_counter() < end:
                connection.sendall(request)
                head = b"".join(iter(reader.readline, b"\r\n"))
                status, body = int(head[9:12]), reader.read(int(_LENGTH.findall(head)[0]))
                assert body == expected or (status == 503 and b"retry-after" in head), head
                statuses[status] += 1
                time.sleep(0.02 * (status == 503))
        return statuses

    with ThreadPoolExecutor(clients) as threads:
        counts, waits, memory = threads.map(client, range(clients)), [], []
        while (start := time.perf_counter()) < end:
            answer_to(server, health)
            waits.append(time.perf_counter() - start)
            memory.append(server.memory_bytes("VmRSS"))
            time.sleep(0.02)
    statuses, half = sum(counts, Counter[int]()), len(memory) // 2
    return {
        "answered": statuses[200],
        "refused": statuses[503],
        "health_seconds": max(waits),
        "early_bytes": max(memory[:half]),
        "late_bytes": max(memory[half:]),
    }
