"""One shard of a matrix, in the runtime of the process that holds it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np

from shunter._detect.limits import usable_memory_bytes
from shunter._dtypes import Array, DType, Shape
from shunter._execution.derived_rows import patch_rows
from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._execution.rows import copy_with_room, has_room
from shunter._execution.tensors import as_it_is, new_tensor
from shunter._formats import JsonValue
from shunter._graph.json_form import read_graph
from shunter._layout import dense
from shunter._pipeline import Linked
from shunter._pipeline.tracing import type_of
from shunter._runtime import Runtime
from shunter.serving.calls import memory_limit
from shunter.serving.runs import PreparedRun


def options_for_holders(runtime: Runtime, count: int) -> dict[str, Any]:
    """For so many runtimes beside this one, which divide its threads and the machine's memory between them."""
    engine = runtime._engine
    threads, memory = max(1, engine.hardware.host.threads // count), usable_memory_bytes() * 3 // 4 // count
    return asdict(engine.options) | {"threads": threads, "memory_limit": memory}


class HeldShard:
    """It must not be written while it is read."""

    def __init__(self, runtime: Runtime, dtype: DType, shape: Shape) -> None:
        self._runtime, self._engine = runtime, runtime._engine
        # A dtype that was unpickled is another object than NumPy's own.
        self._tensor, _ = new_tensor(self._engine, dense(np.dtype(dtype.name), shape))
        self._plans: Recent[Plans] = Recent()

    def fill(self, row: int, rows: Array) -> None:
        """Of a new shard, whose blocks may arrive together."""
        with self._engine.memory.writing(self._tensor) as values:
            values[row : row + len(rows)] = rows

    def write(self, place: int | Array, rows: Array) -> None:
        """`place` is the first row, from which the rows may pass the end, or else each of the rows."""
        tensor = self._tensor
        if isinstance(place, int) and not has_room(tensor, place + len(rows)):
            tensor = copy_with_room(self._engine, tensor, place + len(rows))
        self._tensor = patch_rows(self._engine, tensor, place, rows)  # type: ignore[arg-type]

    def take(self, rows: Array) -> Array:
        return self._engine.memory.read(self._tensor)[rows]

    def run(self, job: tuple[str, Sequence[Array], str | None]) -> tuple[list[Array], str]:
        """A job is a graph whose one ref is the shard, its inputs and a selector. Gives the outputs and the backend."""
        (text, inputs, selector), runtime, shard = job, self._runtime, self._tensor
        key = text, shard._layout
        if not (plans := self._plans.get(key)):
            graph = read_graph(JsonValue.parse(text.encode()), lambda _: type_of(shard), memory_limit(runtime))
            plans = self._plans.put(key, Plans(self._engine, graph))
        with runtime.use(selector) if selector else nullcontext():
            tensors = [as_it_is(self._engine, x) for x in inputs]
            outcome = PreparedRun(runtime, Linked(plans, [shard]), tensors).run()
        return [result.numpy() for result in outcome.results.values()], outcome.backend
