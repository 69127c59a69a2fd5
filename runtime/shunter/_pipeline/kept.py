"""Tensors that a function makes while it is traced and then keeps, as in `self.mask = ones(n)`.

They get their values when the trace ends, so that later code finds what an eager call would have left.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shunter._execution.apply import role_of
from shunter._execution.copying import dense_copy
from shunter._execution.plans import Plans
from shunter._graph import Argument, Graph, Ref, with_nested
from shunter._graph.aliasing import written_sources
from shunter._graph.control import REQUIRE
from shunter._native import Handle
from shunter._pipeline.traced import Traced
from shunter._sizes import names_in
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class Kept(Tensor):
    """An ordinary tensor. It has Traced's slots only because Python needs that to change an object's class."""

    __slots__ = Traced.__slots__


def give_values(
    engine: Engine, graph: Graph, refs: Mapping[str, Handle], inputs: Mapping[str, Handle], alive: Sequence[Traced]
) -> list[Handle]:
    """Returns those that were computed, and their sources. In `alive`, a view comes after what it views."""
    varying = _varying(graph, inputs)
    kept = [x for x in alive if x._name not in varying and not x._float64]
    computed = [x for x in kept if not x._view and x._name not in inputs]
    values, sources = _evaluate(engine, graph, varying, {**inputs, **{Ref(n): x for n, x in refs.items()}}, computed)
    views = [(x, x._view) for x in kept if x._view]
    for x in [x for x in kept if not x._view]:
        _become(x, inputs[x._name] if x._name in inputs else values[x._name])
    for x, view in views:
        if not isinstance(view.base, Traced):
            _become(x, view.again(view.base))
    return [*computed, *sources]


def _varying(graph: Graph, known_inputs: Mapping[str, Handle]) -> set[Argument]:
    """The tensors whose values depend on the call."""
    names, roots = set[Argument](graph.inputs.keys() - known_inputs.keys()), graph.roots()
    if written_sources(graph) and not known_inputs:
        names.update(map(Ref, graph.refs))
    for step in () if known_inputs else graph.steps:  # With all inputs, every size has a value.
        if names_in([(each.arguments, each.options) for each in with_nested([step])]):
            names.update(step.out, step.targets, (roots.get(x, x) for x in step.targets))
    count = -1
    while count < len(names):  # A write makes a tensor vary that earlier steps have read.
        count = len(names)
        for step in graph.steps:
            if not names.isdisjoint((*step.reads, *step.targets)):
                names.update(step.out, step.targets, (roots.get(x, x) for x in step.targets))
    return names


def _evaluate(
    engine: Engine, graph: Graph, varying: set[Argument], given: dict[Any, Handle], wanted: Sequence[Traced]
) -> tuple[dict[str, Handle], list[Handle]]:
    """Their values, and the captured tensors that those depend on. The run itself will write, so this does not."""
    if not wanted:
        return {}, []
    steps = tuple(
        step for step in graph.steps if varying.isdisjoint((*step.out, *step.reads)) and step.op is not REQUIRE
    )
    part = replace(graph, steps=steps, outputs={x._name: x._type for x in wanted})
    steps = tuple(step for _, step in part.live_steps())
    read = [x for x in given if any(x in step.reads for step in steps)]
    names, refs = [x for x in read if isinstance(x, str)], [x for x in read if isinstance(x, Ref)]
    part = replace(part, inputs={x: graph.inputs[x] for x in names}, refs=tuple(x.name for x in refs), steps=steps)
    tensors = [given[x] for x in (*names, *refs)]
    for at in written_sources(part):
        tensors[at] = dense_copy(engine, tensors[at])
    return dict(zip(part.outputs, Plans(engine, part).run(tensors), strict=True)), [given[x] for x in refs]


def _become(x: Any, tensor: Handle) -> None:
    x._role = role_of(x)
    for slot in Traced.__slots__:
        delattr(x, slot)
    x._assign(tensor)
    vars(object)["__class__"].__set__(x, Kept)  # Traced has a __class__ of its own
