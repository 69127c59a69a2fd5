"""Runs a split graph's stages in turn."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

import numpy as np

from shunter._dispatch.decision import ESTIMATED
from shunter._dtypes import INT64, Array
from shunter._execution.plans import Plans
from shunter._graph import Argument, Graph, Literal
from shunter._graph.axes import Key, source_keys
from shunter._graph.builder import naming
from shunter._ops.gathering import NO_INDEX, out_of_range
from shunter._ops.numbers import NUMBERS
from shunter._pipeline import Linked
from shunter._runtime import Runtime
from shunter._tensor import Tensor
from shunter.serving import merging
from shunter.serving.calls import Outcome, memory_limit
from shunter.serving.runs import PreparedRun
from shunter.serving.shard_graph import sent_operands, shard_graph
from shunter.serving.sharded_matrix import RowRange, Sharded
from shunter.serving.sharding import Gather, OnFront, OnShards, SplitGraph, Stage, TakeRows

_ROUND_TRIP_SECONDS = 1e-3
_SLOWEST_BYTES_PER_SECOND = 1e9  # stands in while there is no worker


class ShardedProgram:
    """A split graph, and what is worth keeping between its runs."""

    def __init__(self, runtime: Runtime, graph: Graph, split: SplitGraph) -> None:
        self.graph, self.split = graph, split
        self.plans = {id(x): Plans(runtime._engine, x.graph) for x in split.stages if isinstance(x, OnFront)}
        self._texts: dict[int, dict[int, str]] = {id(x): {} for x in split.stages}

    def text_for(self, stage: OnShards, rows: int) -> str:
        texts = self._texts[id(stage)]
        if rows not in texts:
            texts[rows] = shard_graph(stage, self.split.layouts, rows)
        return texts[rows]


class ShardedRun:
    """`sources` are the graph's inputs and then its refs."""

    def __init__(self, runtime: Runtime, program: ShardedProgram, sources: Sequence[Any]) -> None:
        self._runtime, self._program, self._layouts = runtime, program, program.split.layouts
        self._sources = dict(zip(source_keys(program.graph), sources, strict=True))
        self._matrices = {key: x for key, x in self._sources.items() if isinstance(x, Sharded)}
        self._backend = ""
        speed = max(x.bytes_per_second for x in self._matrices.values()) or _SLOWEST_BYTES_PER_SECOND
        self.outputs = tuple(self._layouts[name] for name in program.graph.outputs)
        self.seconds = _ROUND_TRIP_SECONDS + program.split.work_bytes / speed
        self.peak_bytes = sum(map(self._bytes_for, program.split.stages))

    def _bytes_for(self, stage: Stage) -> int:
        if isinstance(stage, OnFront):
            return sum(self._layouts[name].nbytes for name in stage.graph.outputs)
        if isinstance(stage, TakeRows):
            return 2 * self._layouts[stage.out].nbytes
        if isinstance(stage, Gather):
            matrix = self._matrices[stage.matrix]
            wanted, size = None, matrix._layout.nbytes
        else:
            # The parts are here beside the result.
            matrix, wanted = self._matrices[stage.spread.matrix], self._layouts[stage.out[0]]
            copies = 2 if stage.merge == "concat" else 1 + 2 * len(matrix.placement.shards())
            size = copies * sum(self._layouts[name].nbytes for name in stage.out)
        if size > memory_limit(self._runtime):
            raise matrix.too_large(wanted, size)
        return size

    def explain(self) -> dict[str, Any]:
        stages = [self._describe(stage) for stage in self._program.split.stages]
        names = sorted({matrix.name for matrix in self._matrices.values()})
        return {
            "backend": "cluster",
            "reason": f"{' and '.join(names)}: sharded by rows, and each worker chooses its own backend",
            "candidates": [],
            "predicted_seconds": self.seconds,
            "basis": ESTIMATED,
            "evidence": ESTIMATED,
            "stages": stages,
        }

    def _describe(self, stage: Stage) -> dict[str, Any]:
        if isinstance(stage, OnFront):
            return {"on": "front", "ops": [step.op.name for step in stage.graph.steps]}
        if isinstance(stage, Gather):
            return {"on": "front", "gathers": self._matrices[stage.matrix].name}
        if isinstance(stage, TakeRows):
            return {"on": "workers", "ops": ["take"]}
        return {"on": "workers", "ops": [each.step.op.name for each in stage.spread.steps], "merge": stage.merge}

    def run(self) -> Outcome:
        clock = self._runtime._engine.clock
        start, values = clock.now(), {key: x for key, x in self._sources.items() if key not in self._matrices}
        for stage in self._program.split.stages:
            if isinstance(stage, OnFront):
                values.update(self._on_front(stage, values))
            elif isinstance(stage, Gather):
                values[stage.out] = self._matrices[stage.matrix].gather()
            elif isinstance(stage, TakeRows):
                values[stage.out] = self._take_rows(stage, _array_of(stage.indices, values))
            else:
                values.update(zip(stage.out, self._on_shards(stage, values), strict=True))
        results = {
            name: self._runtime.tensor(values[name]) if name in self._sources else values[name]
            for name in self._program.graph.outputs
        }
        ticks = clock.now() - start
        backend = self._backend or self._runtime._engine.hardware.host.reference.name  # Rows were only copied.
        return Outcome(results, backend, ticks, clock.seconds(ticks))

    def _on_front(self, stage: OnFront, values: Mapping[Key, Any]) -> Mapping[str, Tensor]:
        tensors, inputs = [values[key] for key in source_keys(stage.graph)], len(stage.graph.inputs)
        linked = Linked(self._program.plans[id(stage)], tensors[inputs:])
        outcome = PreparedRun(self._runtime, linked, tensors[:inputs]).run()
        self._backend = self._backend or outcome.backend
        return outcome.results

    def _take_rows(self, stage: TakeRows, indices: Array) -> Tensor:
        matrix = self._matrices[stage.matrix]
        (length, width), rows = matrix.shape, indices.reshape(-1)
        unfilled = rows == NO_INDEX
        refused = np.where(unfilled, stage.fill is None, (rows < -length) | (rows >= length))
        if refused.any():
            with naming(stage.place) if stage.place else nullcontext():
                raise out_of_range("take", matrix.shape, 0, int(rows[refused][0]))
        rows = rows.astype(INT64)  # only now, since a huge uint64 would become negative
        rows[(rows < 0) & ~unfilled] += length  # the unfilled stay negative, and so in no shard
        order = np.argsort(rows)

        def places_in(shard: RowRange) -> Array:
            first, last = np.searchsorted(rows, (shard.start, shard.stop), sorter=order)
            return order[first:last]

        def job_of(shard: RowRange) -> Array | None:
            return own if (own := rows[places_in(shard)] - shard.start).size else None

        tensor, taken = self._runtime._new(self._layouts[stage.out])
        if stage.fill is not None:
            taken.reshape(-1, width)[unfilled] = stage.fill
        for shard, part in matrix.placement.on_shards("take", job_of):
            taken.reshape(-1, width)[places_in(shard)] = part
        return tensor

    def _on_shards(self, stage: OnShards, values: Mapping[Key, Any]) -> Sequence[Tensor]:
        runtime, engine, axis = self._runtime, self._runtime._engine, stage.spread.axis
        operands = [(_array_of(x.key, values), x.axis) for x in sent_operands(stage)]
        pinned = None if (selector := engine.selector.get()) == "auto" else selector

        def job_of(shard: RowRange) -> tuple[str, list[Array], str | None]:
            inputs = [np.asarray(_part_of(array, along, shard), order="C") for array, along in operands]
            return self._program.text_for(stage, shard.stop - shard.start), inputs, pinned

        answers = self._matrices[stage.spread.matrix].placement.on_shards("run", job_of)
        self._backend = max(answers, key=lambda answer: answer[0].stop - answer[0].start)[1][1]
        parts = [arrays for _, (arrays, _) in answers]
        if stage.merge == "sum":
            return [merging.summed(runtime, self._layouts[stage.out[0]], [part for (part,) in parts])]
        if stage.merge == "concat":
            return [merging.joined(runtime, self._layouts[stage.out[0]], [part for (part,) in parts], axis)]
        step = stage.spread.steps[-1].step
        k, _, largest = step.op.settle(step.options)
        candidates = [(shard.start, best, indices) for shard, ((best, indices), _) in answers]
        return merging.best(runtime, candidates, k, axis, largest)


def _array_of(x: Argument, values: Mapping[Key, Any]) -> Array:
    if isinstance(x, NUMBERS):
        return np.asarray(x)
    return x.array if isinstance(x, Literal) else cast(Array, values[x].numpy())


def _part_of(array: Array, axis: int | None, shard: RowRange) -> Array:
    return array if axis is None else array[(slice(None),) * axis + (slice(shard.start, shard.stop),)]
