"""What a worker does for its front: it holds shards in a runtime of its own, and runs graphs on them."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from shunter.serving import Array, DType, HeldShard, Runtime, Shape, ShunterError, memory_limit

_PROBE_BYTES = 64 << 20  # more than most caches hold
_PROBE_WIDTH = 384
_PROBE_SECONDS = 0.1
_PROBE_RUNS = 5


class ShardGoneError(Exception):
    """The front named a shard that has been moved."""


class Shards:
    """Each method is a call that the front can make. It sees to it that a shard is not written while it is read."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._held: dict[int, HeldShard] = {}

    def devices(self) -> dict[str, Any]:
        return self.runtime.devices()

    def profile(self) -> dict[str, Any]:
        return self.runtime.profile()

    def reset_profile(self) -> None:
        self.runtime.reset_profile()

    def measure(self) -> tuple[int, float]:
        """The memory limit, and the bytes of a matrix that one query is scored against in a second."""
        runtime, limit = self.runtime, memory_limit(self.runtime)
        row_bytes = _PROBE_WIDTH * np.dtype(np.float32).itemsize
        rows = max(1, min(_PROBE_BYTES, limit // 4) // row_bytes)
        column = np.random.default_rng(0).random((rows, 1), np.float32)
        probe = runtime.tensor(np.broadcast_to(column, (rows, _PROBE_WIDTH)))
        with suppress(ShunterError):  # Shards move to a GPU once they have been used a few times.
            probe.to_gpu()
        # No topk: a search is screened once its sketch is made, and then seems many times as fast. An idle worker gets
        # that far in this time and a busy one does not, so equal workers would have very unequal shares.
        query, score = runtime.ones((1, _PROBE_WIDTH)), runtime.compile(lambda q: q @ probe.T)
        seconds: list[float] = []
        while len(seconds) < _PROBE_RUNS or sum(seconds[1:]) < _PROBE_SECONDS:
            start = time.perf_counter()
            score(query).numpy()
            seconds.append(time.perf_counter() - start)
        runtime.reset_profile()
        return limit, rows * row_bytes / min(seconds)

    def create(self, key: int, dtype: DType, shape: Shape) -> None:
        self._held[key] = HeldShard(self.runtime, dtype, shape)

    def fill(self, key: int, row: int, rows: Array) -> None:
        self._find(key).fill(row, rows)

    def write(self, key: int, place: int | Array, rows: Array) -> None:
        self._find(key).write(place, rows)

    def drop(self, key: int) -> None:
        self._held.pop(key, None)

    def take(self, jobs: Mapping[int, Array]) -> dict[int, Array]:
        return {key: self._find(key).take(rows) for key, rows in jobs.items()}

    def run(self, jobs: Mapping[int, Any]) -> dict[int, Any]:
        return {key: self._find(key).run(job) for key, job in jobs.items()}

    def _find(self, key: int) -> HeldShard:
        if (shard := self._held.get(key)) is None:
            raise ShardGoneError
        return shard
