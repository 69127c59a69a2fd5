"""The service against the plain FastAPI and NumPy one; and what a request's size costs it in time and memory."""

import io
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.http_load import Server, answer_to, latencies, overload, request_bytes, running, throughput
from benchmarks.report import table
from shunter._table import duration_text

_JSON, _NPZ, _NPY, _BYTES = (f"application/{name}" for name in ("json", "x-npz", "x-npy", "octet-stream"))
_PEERS = ("def", "async")
_DOCS_SHAPE = (200_000, 384)
_ROUNDS, _ROUND_SECONDS = 4, 0.2
_ROUNDS_END_SECONDS = 5  # No round starts later than this in a case.
_SHORT_QUEUE = 8
_SETTLE_SECONDS = 0.15  # for OpenBLAS's threads to stop spinning
_TARGET = 1.0  # for every row, against each peer
_SEARCH = {
    "version": 1,
    "inputs": {"q": {"shape": [1, _DOCS_SHAPE[1]]}},
    "steps": [
        {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 10, "out": ["best", "index"]},
    ],
    "outputs": ["best", "index"],
}


@dataclass(frozen=True)
class Case:
    name: str
    requests: dict[str, bytes]  # by contender
    check: Callable[[bytes], None]


def _saved(save: Callable[..., None], *arrays: Any, **named: Any) -> bytes:
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def _random(*shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _matmul_case(size: int, format: str) -> Case:
    a, b = _random(size, size), _random(size, size, seed=1)
    is_json = format == "JSON"
    body = json.dumps({"a": a.tolist(), "b": b.tolist()}).encode() if is_json else _saved(np.savez, a=a, b=b)
    media_type = _JSON if is_json else _BYTES
    requests = {peer: request_bytes(f"/{peer}/{format.lower()}", body, media_type) for peer in _PEERS}
    requests["own"] = request_bytes("/tensor/matmul", body, media_type, _JSON if is_json else _NPZ)

    def check(answer: bytes) -> None:
        result = (json.loads(answer) if is_json else np.load(io.BytesIO(answer)))["result"]
        assert (abs(result - a.astype(float) @ b) <= 2e-5 * (abs(a) @ abs(b))).all()

    return Case(f"matmul {size}, {format}", requests, check)


def _search_case(docs: Any) -> Case:
    q = _random(docs.shape[1], seed=2)
    requests = {
        peer: request_bytes(f"/{peer}/search", json.dumps({"q": q.tolist()}).encode(), _JSON) for peer in _PEERS
    }
    body = json.dumps({"inputs": {"q": [q.tolist()]}}).encode()
    requests["own"] = request_bytes("/pipelines/search/run", body, _JSON)
    expected = np.argsort(-np.einsum("nk,k", docs, q, dtype=float))[:10]

    def check(answer: bytes) -> None:
        fields = json.loads(answer)
        assert np.array_equal(np.ravel(fields.get("outputs", fields)["index"]), expected)

    return Case("search", requests, check)


def _race(case: Case, connections: int, servers: dict[str, Server]) -> list[str]:
    """Each contender's best round: its median latency, or its time for each answer under load."""
    seconds: dict[str, list[float]] = {name: [] for name in servers}
    start = time.perf_counter()
    while len(seconds["own"]) < _ROUNDS and time.perf_counter() < start + _ROUNDS_END_SECONDS:
        for name, server in servers.items():
            time.sleep(_SETTLE_SECONDS)
            if connections == 1:
                seconds[name].append(statistics.median(latencies(server, case.requests[name], _ROUND_SECONDS)))
            else:
                seconds[name].append(1 / throughput(server, case.requests[name], _ROUND_SECONDS, connections))
    own, *peers = (min(seconds[name]) for name in ("own", *_PEERS))
    row = [
        case.name,
        str(connections),
        duration_text(own) if connections == 1 else f"{1 / own:,.0f} a second",
        *(f"{peer / own:.2f}" for peer in peers),
        "yes" if min(peers) >= _TARGET * own else "**no**",
    ]
    print("http", *row, file=sys.stderr)
    return row


@contextmanager
def _service(folder: Path, *flags: str) -> Iterator[Server]:
    """Once its drivers have opened, which takes time and memory."""
    flags = ("--port", "0", "--data-dir", tempfile.mkdtemp(dir=folder), *flags)
    with running(folder / "own.log", "shunter_service", "serve", *flags) as server:
        answer_to(server, request_bytes("/devices", b"", _JSON, method="GET"))
        yield server


def _speed_rows(folder: Path) -> Iterator[list[str]]:
    docs = _random(*_DOCS_SHAPE)
    np.save(folder / "docs.npy", docs)
    with _service(folder) as own, running(folder / "peer.log", "benchmarks.http_peer", f"{folder}/docs.npy") as peer:
        answer_to(own, request_bytes("/tensors/docs", _saved(np.save, docs), _NPY, method="PUT"))
        answer_to(own, request_bytes("/pipelines/search", json.dumps(_SEARCH).encode(), _JSON, method="PUT"))
        servers = {"own": own} | dict.fromkeys(_PEERS, peer)
        matmuls = (_matmul_case(size, format) for size in (4, 256, 1024) for format in ("JSON", "npz"))
        for case in (*matmuls, _search_case(docs)):
            for name, server in servers.items():
                case.check(answer_to(server, case.requests[name]))
            for connections in (1, 16):
                yield _race(case, connections, servers)


def _sized_request(format: str, rows: int) -> tuple[bytes, int]:
    """A matmul of `rows` x 512 by 512 x 512, and the bytes of its operands and result."""
    a, b = _random(rows, 512), _random(512, 512)
    size = 2 * a.nbytes + b.nbytes
    if format == "JSON":
        body = json.dumps({"a": a.astype(float).round(5).tolist(), "b": b.astype(float).round(5).tolist()}).encode()
        return request_bytes("/tensor/matmul", body, _JSON), size
    if format == "npz":
        return request_bytes("/tensor/matmul", _saved(np.savez, a=a, b=b), _NPZ, _NPZ), size
    head = b'--edge\r\nContent-Disposition: form-data; name="%s"; filename="x.npy"\r\n\r\n'
    body = b"".join(head % name + _saved(np.save, x) + b"\r\n" for name, x in ((b"a", a), (b"b", b))) + b"--edge--\r\n"
    return request_bytes("/tensor/matmul", body, "multipart/form-data; boundary=edge", _NPY), size


def _cost(folder: Path, format: str, rows: int) -> tuple[float, int, int]:
    """In a new process: the time, the growth of its peak memory, and the bytes of the operands and result."""
    request, size = _sized_request(format, rows)
    with _service(folder) as server:
        answer_to(server, _sized_request(format, 1)[0])
        before = server.memory_bytes("VmRSS")
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # which resets the peak
        seconds = min(min(latencies(server, request, 0.3)) for _ in range(3))
        return seconds, server.memory_bytes("VmHWM") - before, size


def _size_rows(folder: Path) -> Iterator[list[str]]:
    for format, rows in (("npz", 2048), ("multipart npy", 8192), ("JSON", 2048)):
        (seconds, peak, size), (more_seconds, more_peak, more_size) = (
            _cost(folder, format, n) for n in (rows, 10 * rows)
        )
        yield [
            f"{format}, {rows:,} and {10 * rows:,} rows",
            f"{duration_text(seconds)}, {duration_text(more_seconds)} ({more_seconds / seconds:.1f}x)",
            f"{peak / 2**20:.0f} MiB, {more_peak / 2**20:.0f} MiB ({more_peak / peak:.1f}x)",
            f"{peak / size:.2f}, {more_peak / more_size:.2f}",
        ]


def _overload_text(folder: Path) -> str:
    """Small integers, so that the right answer has the same bytes from any kernel."""
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 700, 700)).astype(np.float32)
    request = request_bytes("/tensor/matmul?backend=cpu/scalar", _saved(np.savez, a=a, b=b), _NPZ, _NPY)
    clients = 4 * (_SHORT_QUEUE + 1)
    with _service(folder, "--max-queue", str(_SHORT_QUEUE)) as server:
        found = overload(server, request, _saved(np.save, (a.astype(float) @ b).astype(np.float32)), clients, 10)
    return (
        f"With `--max-queue {_SHORT_QUEUE}`, {clients} clients sent a 700 matmul on `cpu/scalar` for 10 s. They got "
        f"{found['answered']:,} right answers, {found['refused']:,} 503s and nothing else. The slowest `/health` took "
        f"{duration_text(found['health_seconds'])}. Memory peaked at {found['early_bytes'] / 2**20:.0f} MiB in the "
        f"first half and {found['late_bytes'] / 2**20:.0f} MiB in the second."
    )


def measure_http() -> str:
    with tempfile.TemporaryDirectory() as name:
        header = ["Case", "Connections", "Shunter", "`def`", "`async def`", f"At least {_TARGET:.1f}"]
        speed = table(header, _speed_rows(Path(name)))
        header = ["Matmul by 512 x 512", "Time", "Peak memory", "Peak over operands and result"]
        return "\n\n".join([speed, table(header, _size_rows(Path(name))), _overload_text(Path(name))])
