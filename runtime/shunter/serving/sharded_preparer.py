"""Sends the ops and pipelines that use a sharded matrix to the workers. All others run as they do without them."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._graph import Graph
from shunter._graph.axes import Key, source_keys
from shunter._graph.builder import GraphBuilder
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS
from shunter._pipeline import Linked
from shunter._pipeline.inputs import as_tensor
from shunter._pipeline.tracing import type_of
from shunter._runtime import Runtime
from shunter.serving.fronts import Divided, divided_at_the_largest
from shunter.serving.preparing import Prepared, Preparer, RunInTwo
from shunter.serving.sharded_matrix import Sharded
from shunter.serving.sharded_runs import ShardedProgram, ShardedRun
from shunter.serving.sharding import split


class ClusterPreparer(Preparer):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._calls: Recent[ShardedProgram] = Recent()
        self._runs: WeakKeyDictionary[Plans, Recent[ShardedProgram]] = WeakKeyDictionary()

    def call(self, op: Op, arguments: Mapping[str, Any]) -> Prepared:
        operands, options = op.bind((), arguments)
        if not any(isinstance(x, Sharded) for x in operands):
            return super().call(op, arguments)
        engine = self.runtime._engine
        given = [x if isinstance(x, (Sharded, *NUMBERS)) else as_tensor(engine, x) for x in operands]
        sources = [x for x in given if not isinstance(x, NUMBERS)]
        numbers = tuple(repr(x) if isinstance(x, NUMBERS) else None for x in given)
        key = op, op.settle(options), numbers, _kinds(sources)
        program = self._calls.get(key) or self._calls.put(
            key, self._program(_one_step(op, arguments, given), sources, names_steps=False)
        )
        return ShardedRun(self.runtime, program, sources)

    def run(self, linked: Linked, inputs: list[Handle]) -> Prepared:
        sources: list[Any] = [*inputs, *linked.refs]
        if not any(isinstance(x, Sharded) for x in sources):
            return super().run(linked, inputs)
        if divided := self._with_an_encoder(linked, inputs):
            return _ShardedSearch(self.runtime, divided, linked, inputs, self.on_shards)
        return self.on_shards(linked, inputs)

    def _with_an_encoder(self, linked: Linked, inputs: list[Handle]) -> Divided | None:
        """A graph is split anew for each shape. So steps that take any length are better kept out of it."""
        plans = linked.plans
        if plans.cut or any(isinstance(x, Sharded) for x in inputs):
            return None
        tables = {name for name, x in linked.tensors.items() if isinstance(x, Sharded)}
        divided = divided_at_the_largest(linked, tables)
        is_of_use = divided and divided.takes_any_length and tables.isdisjoint(divided.front(linked).tensors)
        return divided if is_of_use else None

    def on_shards(self, linked: Linked, inputs: list[Handle]) -> ShardedRun:
        sources: list[Any] = [*inputs, *linked.refs]
        programs, key = self._runs.setdefault(linked.plans, Recent()), (_kinds(sources), linked.sizes)
        program = programs.get(key) or programs.put(key, self._program(linked.plans.graph, sources, True, linked.sizes))
        return ShardedRun(self.runtime, program, sources)

    def _program(
        self, graph: Graph, sources: Sequence[Any], names_steps: bool, sizes: Sequence[int] = ()
    ) -> ShardedProgram:
        keys, kinds = source_keys(graph), _kinds(sources)
        matrices: dict[Key, Key] = {
            key: keys[first] for key, (_, first) in zip(keys, kinds, strict=True) if first is not None
        }
        return ShardedProgram(
            self.runtime, graph, split(graph, [layout for layout, _ in kinds], matrices, names_steps, sizes)
        )


class _ShardedSearch(RunInTwo):
    def explain(self) -> dict[str, Any]:
        first = {"on": "front", "ops": [step.op.name for step in self._front_graph.steps]}
        rest = self._rest.explain()
        return rest | {"predicted_seconds": self.seconds, "stages": [first, *rest["stages"]]}


def _kinds(sources: Sequence[Any]) -> tuple[tuple[Any, int | None], ...]:
    """Each one's layout and, if it is sharded, where the same matrix first comes."""
    firsts = {id(x): position for position, x in reversed(list(enumerate(sources))) if isinstance(x, Sharded)}
    return tuple((x._layout, firsts.get(id(x))) for x in sources)


def _one_step(op: Op, arguments: Mapping[str, Any], operands: Sequence[Any]) -> Graph:
    builder, named = GraphBuilder(lambda _: type_of(operands[0])), list[Any]()
    for x in operands:
        named.append(x if isinstance(x, NUMBERS) else f"operand{len(named)}")
        if isinstance(named[-1], str):
            builder.add_input(named[-1], {"dtype": x._layout.dtype.name, "shape": x._layout.shape})
    names = op.operand_names(len(operands), op.bind((), arguments)[1])
    tensors = {op.operands[0]: named} if op.variadic else dict(zip(names, named, strict=True))
    builder.add_step(op, {**arguments, **tensors}, op.results)
    return builder.finish(op.results)
