"""What a one-row PATCH, and the search after it, cost on a small and a large resident matrix."""

import io
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.http_load import running

COLUMNS = 384
LENGTHS = {"3MB": 2000, "307MB": 200_000}
ROUNDS = 80


@contextmanager
def service() -> Iterator[httpx.Client]:
    with (
        tempfile.TemporaryDirectory() as folder,
        running(Path(folder, "log"), "shunter_service", "serve", "--port", "0", "--data-dir", folder) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=300, trust_env=False) as client,
    ):
        yield client


def npy(array: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def milliseconds(client: httpx.Client, method: str, path: str, content: bytes) -> float:
    start = time.perf_counter()
    # Given whole, a large body is copied again for each part that the socket takes.
    parts = (content[at : at + (1 << 20)] for at in range(0, len(content), 1 << 20))
    client.request(method, path, content=parts, headers={"content-length": str(len(content))}).raise_for_status()
    return (time.perf_counter() - start) * 1000


def store_matrix(client: httpx.Client, name: str, length: int) -> None:
    table = np.random.default_rng(0).random((length, COLUMNS), np.float32)
    milliseconds(client, "PUT", f"/tensors/{name}", npy(table))
    steps = [
        {"op": "matmul", "a": "q", "b": {"ref": name}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 5, "out": ["best", "index"]},
    ]
    graph = {"version": 1, "inputs": {"q": {"shape": [-1, COLUMNS]}}, "steps": steps, "outputs": ["index"]}
    client.put(f"/pipelines/{name}", json=graph).raise_for_status()


def one_round(name: str) -> dict[str, tuple[str, str, bytes]]:
    queries = np.random.default_rng(1).random((8, COLUMNS), np.float32)
    search = ("POST", f"/pipelines/{name}/run", npy(queries))
    return {
        "Overwrite one row": ("PATCH", f"/tensors/{name}?row=1000", npy(queries[0])),
        "Search after the overwrite": search,
        "Append one row": ("PATCH", f"/tensors/{name}", npy(queries[0])),
        "Search after the append": search,
        "Search after a search": search,
    }


def main() -> None:
    times = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    with service() as client:
        for name, length in LENGTHS.items():
            store_matrix(client, name, length)
        for _ in range(ROUNDS):  # The sizes take turns, so that other load on the machine falls on both.
            for name in LENGTHS:
                for step, request in one_round(name).items():
                    times[step][name].append(milliseconds(client, *request))
    print("| Median milliseconds |", " | ".join(LENGTHS), "|\n| --- | --- | --- |")
    for step, by_size in times.items():
        print(f"| {step} |", " | ".join(f"{statistics.median(each):.1f}" for each in by_size.values()), "|")


if __name__ == "__main__":
    main()
