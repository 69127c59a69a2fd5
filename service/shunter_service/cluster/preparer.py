"""Sends the ops and pipelines that use a sharded matrix to the workers. All others run as they do without them."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from shunter import Runtime
from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._graph import Graph
from shunter._graph.builder import GraphBuilder
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS
from shunter._pipeline import Linked
from shunter._pipeline.inputs import as_tensor
from shunter._pipeline.tracing import type_of
from shunter_service.cluster.matrix import ShardedMatrix
from shunter_service.cluster.running import Program, ShardedRun
from shunter_service.cluster.splitting import Key, source_keys, split
from shunter_service.work import Prepared, Preparer


class ClusterPreparer(Preparer):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._calls: Recent[Program] = Recent()
        self._runs: WeakKeyDictionary[Plans, Recent[Program]] = WeakKeyDictionary()

    def call(self, op: Op, arguments: Mapping[str, Any]) -> Prepared:
        operands, options = op.bind((), arguments)
        if not any(isinstance(x, ShardedMatrix) for x in operands):
            return super().call(op, arguments)
        engine = self.runtime._engine
        given = [x if isinstance(x, (ShardedMatrix, *NUMBERS)) else as_tensor(engine, x) for x in operands]
        sources = [x for x in given if not isinstance(x, NUMBERS)]
        numbers = tuple(repr(x) if isinstance(x, NUMBERS) else None for x in given)
        key = op, op.settle(options), numbers, _kinds(sources)
        program = self._calls.get(key) or self._calls.put(
            key, self._program(_one_step(op, arguments, given), sources, names_steps=False)
        )
        return ShardedRun(self.runtime, program, sources)

    def run(self, linked: Linked, inputs: list[Handle]) -> Prepared:
        sources: list[Any] = [*inputs, *linked.refs]
        if not any(isinstance(x, ShardedMatrix) for x in sources):
            return super().run(linked, inputs)
        programs, key = self._runs.setdefault(linked.plans, Recent()), (_kinds(sources), linked.sizes)
        program = programs.get(key) or programs.put(key, self._program(linked.plans.graph, sources, True, linked.sizes))
        return ShardedRun(self.runtime, program, sources)

    def _program(self, graph: Graph, sources: Sequence[Any], names_steps: bool, sizes: Sequence[int] = ()) -> Program:
        keys, kinds = source_keys(graph), _kinds(sources)
        matrices: dict[Key, Key] = {
            key: keys[first] for key, (_, first) in zip(keys, kinds, strict=True) if first is not None
        }
        return Program(self.runtime, graph, split(graph, [layout for layout, _ in kinds], matrices, names_steps, sizes))


def _kinds(sources: Sequence[Any]) -> tuple[tuple[Any, int | None], ...]:
    """Each one's layout and, if it is sharded, where the same matrix first comes."""
    firsts = {id(x): position for position, x in reversed(list(enumerate(sources))) if isinstance(x, ShardedMatrix)}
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
