"""Tensors that a function makes while it is traced and then keeps, as in `self.mask = ones(n)`.

They get their values when the trace ends, so that later code finds what an eager call would have left.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shunter._execution.apply import apply_on, dense_copy, role_of
from shunter._graph import Argument, Graph, Ref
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
    varying = _varying(graph, graph.inputs.keys() - inputs.keys())
    kept = [x for x in alive if x._name not in varying and x._writes_seen == x._family.writes and not x._float64]
    values: dict[Argument, Any] = {Ref(name): x for name, x in refs.items()}
    values.update(inputs.items())
    computed: list[Handle] = [x for x in kept if not x._view]
    for _, step in replace(graph, outputs={x._name: x._type for x in kept if not x._view}).live_steps():
        computed += (values[x] for x in step.arguments if isinstance(x, Ref))
        results = apply_on(engine, step.op, step.operands(values), step.options)
        values.update(zip(step.out, results if isinstance(results, tuple) else (results,), strict=True))
    for x in kept:
        if x._name in inputs and x._family.is_the_callers and not x._view:
            _become(x, inputs[x._name])
        elif not x._view:
            _become(x, dense_copy(engine, values[x._name]))  # two tensors may share a name, but not their memory
        elif not isinstance(base := x._view[0], Traced):
            _become(x, x._view[1](base))
    return computed


def _varying(graph: Graph, unknown_inputs: set[str]) -> set[Argument]:
    """The names whose values depend on the call."""
    names = set[Argument](unknown_inputs)
    for step in graph.steps:
        if not names.isdisjoint(step.arguments) or names_in((step.arguments, step.options)):
            names.update(step.out)
    return names


def _become(x: Any, tensor: Handle) -> None:
    x._role = role_of(x)
    for slot in Traced.__slots__:
        delattr(x, slot)
    x._assign(tensor)
    vars(object)["__class__"].__set__(x, Kept)  # Traced has a __class__ of its own
