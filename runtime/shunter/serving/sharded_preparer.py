"""Sends the ops and pipelines that use a sharded matrix to the workers. All others run as they do without them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._graph import Graph
from shunter._graph.axes import Key, source_keys
from shunter._graph.builder import GraphBuilder
from shunter._layout import Layout
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS
from shunter._pipeline import Linked
from shunter._pipeline.inputs import as_tensor
from shunter._pipeline.tracing import type_of
from shunter._runtime import Runtime
from shunter.serving.calls import Outcome
from shunter.serving.fronts import Divided, Divisions
from shunter.serving.preparing import Prepared, Preparer
from shunter.serving.runs import PreparedRun
from shunter.serving.sharded_matrix import Sharded
from shunter.serving.sharded_runs import Program, ShardedRun
from shunter.serving.sharding import split


class ClusterPreparer(Preparer):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._calls: Recent[Program] = Recent()
        self._runs: WeakKeyDictionary[Plans, Recent[Program]] = WeakKeyDictionary()
        self._divisions: WeakKeyDictionary[Plans, Divisions] = WeakKeyDictionary()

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
            return _EncodedRun(self, divided, linked, inputs)
        return self.on_shards(linked, inputs)

    def _with_an_encoder(self, linked: Linked, inputs: list[Handle]) -> Divided | None:
        """A graph is split anew for each shape. So steps that take any length are better kept out of it."""
        plans = linked.plans
        if plans.cut or any(isinstance(x, Sharded) for x in inputs):
            return None
        divisions = self._divisions.get(plans) or self._divisions.setdefault(plans, Divisions(plans.graph))
        tables = {name for name, x in linked.tensors.items() if isinstance(x, Sharded)}
        divided = divisions.at_the_largest(linked, tables)
        is_of_use = divided and divided.takes_any_length and tables.isdisjoint(divided.front(linked).tensors)
        return divided if is_of_use else None

    def on_shards(self, linked: Linked, inputs: list[Handle]) -> ShardedRun:
        sources: list[Any] = [*inputs, *linked.refs]
        programs, key = self._runs.setdefault(linked.plans, Recent()), (_kinds(sources), linked.sizes)
        program = programs.get(key) or programs.put(key, self._program(linked.plans.graph, sources, True, linked.sizes))
        return ShardedRun(self.runtime, program, sources)

    def _program(self, graph: Graph, sources: Sequence[Any], names_steps: bool, sizes: Sequence[int] = ()) -> Program:
        keys, kinds = source_keys(graph), _kinds(sources)
        matrices: dict[Key, Key] = {
            key: keys[first] for key, (_, first) in zip(keys, kinds, strict=True) if first is not None
        }
        return Program(self.runtime, graph, split(graph, [layout for layout, _ in kinds], matrices, names_steps, sizes))


@dataclass(frozen=True, slots=True)
class _NotYetMade:
    _layout: Layout


class _EncodedRun:
    """The steps that make the query run as any pipeline does, and then the rest is split."""

    def __init__(self, preparer: ClusterPreparer, divided: Divided, linked: Linked, inputs: list[Handle]) -> None:
        self._preparer, self._divided, self._linked, self._inputs = preparer, divided, linked, inputs
        front = divided.front(linked)
        self._front, self._front_ops = PreparedRun(preparer.runtime, front, inputs), front.plans.graph.steps
        layouts = dict(zip(front.plans.graph.outputs, self._front.outputs, strict=True))
        self._rest = self._rest_after({name: _NotYetMade(x) for name, x in layouts.items()})
        layouts.update(zip(self._rest.output_names, self._rest.outputs, strict=True))
        self._names = list(linked.plans.graph.outputs)
        self.outputs = tuple(layouts[name] for name in self._names)
        self.seconds = self._front.seconds + self._rest.seconds
        self.peak_bytes = self._front.peak_bytes + self._rest.peak_bytes

    def _rest_after(self, made: Mapping[str, Any]) -> ShardedRun:
        return self._preparer.on_shards(*self._divided.rest(self._linked, self._inputs, made))

    def explain(self) -> dict[str, Any]:
        rest, first = self._rest.explain(), {"on": "front", "ops": [step.op.name for step in self._front_ops]}
        return rest | {"predicted_seconds": self.seconds, "stages": [first, *rest["stages"]]}

    def run(self) -> Outcome:
        first = self._front.run()
        last = self._rest_after(first.results).run()
        results = first.results | last.results
        return replace(
            last,
            results={name: results[name] for name in self._names},
            cycles=first.cycles + last.cycles,
            seconds=first.seconds + last.seconds,
        )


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
