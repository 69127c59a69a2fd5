"""What a worker does for its front: it holds shards in a runtime of its own, and runs graphs on them."""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from shunter import Runtime, ShunterError
from shunter._dtypes import FLOAT32, Array, DType, Shape
from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._execution.rows import copy_with_room, has_room, overwrite_rows
from shunter._execution.tensors import as_it_is, new_tensor
from shunter._formats import JsonValue
from shunter._graph.json_form import read_graph
from shunter._layout import dense
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter._pipeline.tracing import type_of
from shunter.serving.calls import memory_limit
from shunter.serving.runs import PreparedRun

_PROBE_BYTES = 64 << 20  # more than most caches hold
_PROBE_WIDTH = 384
_PROBE_SECONDS = 0.1
_PROBE_RUNS = 5


class ShardGoneError(Exception):
    """The front named a shard that has been moved."""


class Shards:
    """Each method is a call that the front can make. It sees to it that a shard is not written while it is read."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._engine = runtime, runtime._engine
        self._tensors: dict[int, Handle] = {}
        self._plans: Recent[Plans] = Recent()

    def devices(self) -> dict[str, Any]:
        return self.runtime.devices()

    def profile(self) -> dict[str, Any]:
        return self.runtime.profile()

    def reset_profile(self) -> None:
        self.runtime.reset_profile()

    def measure(self) -> tuple[int, float]:
        """The memory limit, and the bytes of a matrix that one query is scored against in a second."""
        runtime, limit = self.runtime, memory_limit(self.runtime)
        row_bytes = _PROBE_WIDTH * FLOAT32.itemsize
        probe, values = runtime._new(dense(FLOAT32, (max(1, min(_PROBE_BYTES, limit // 4) // row_bytes), _PROBE_WIDTH)))
        values[:] = np.random.default_rng(0).random((len(values), 1), FLOAT32)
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
        return limit, values.nbytes / min(seconds)

    def create(self, key: int, dtype: DType, shape: Shape) -> None:
        self._tensors[key] = new_tensor(self._engine, dense(np.dtype(dtype.name), shape))[0]

    def fill(self, key: int, row: int, rows: Array) -> None:
        """Of a new shard, whose blocks may arrive together."""
        with self._engine.memory.writing(self._find(key)) as values:
            values[row : row + len(rows)] = rows

    def write(self, key: int, place: int | Array, rows: Array) -> None:
        """`place` is the first row, from which the rows may pass the end, or else each of the rows."""
        tensor = self._find(key)
        if isinstance(place, int) and not has_room(tensor, place + len(rows)):
            tensor = copy_with_room(self._engine, tensor, place + len(rows))
        self._tensors[key] = overwrite_rows(self._engine, tensor, place, rows)  # type: ignore[arg-type]

    def drop(self, key: int) -> None:
        self._tensors.pop(key, None)

    def take(self, jobs: Mapping[int, Array]) -> dict[int, Array]:
        return {key: self._engine.memory.read(self._find(key))[rows] for key, rows in jobs.items()}

    def run(self, jobs: Mapping[int, tuple[str, Sequence[Array], str | None]]) -> dict[int, tuple[list[Array], str]]:
        """A job is a graph whose one ref is the shard, its inputs and a selector. Gives the outputs and the backend."""
        return {key: self._run(self._find(key), *job) for key, job in jobs.items()}

    def _run(self, shard: Handle, text: str, inputs: Sequence[Array], selector: str | None) -> tuple[list[Array], str]:
        key = text, shard._layout
        if not (plans := self._plans.get(key)):
            graph = read_graph(JsonValue.parse(text.encode()), lambda _: type_of(shard), memory_limit(self.runtime))
            plans = self._plans.put(key, Plans(self._engine, graph))
        with self.runtime.use(selector) if selector else nullcontext():
            tensors = [as_it_is(self._engine, x) for x in inputs]
            outcome = PreparedRun(self.runtime, Linked(plans, [shard]), tensors).run()
        return [result.numpy() for result in outcome.results.values()], outcome.backend

    def _find(self, key: int) -> Handle:
        if (tensor := self._tensors.get(key)) is None:
            raise ShardGoneError
        return tensor
