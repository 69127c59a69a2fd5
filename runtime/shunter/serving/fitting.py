"""A stored pipeline's graph, for its resident tensors and inner pipelines as they are at one moment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

from shunter._dtypes import DType, Shape
from shunter._errors import ArgumentError, ShapeError
from shunter._execution.plans import Plans
from shunter._formats import JsonValue
from shunter._graph import Graph, Literal, with_nested
from shunter._graph.builder import GraphBuilder
from shunter._graph.json_form import GraphReader, InnerGraph
from shunter._graph.positions import lookups
from shunter._graph.types import TensorType
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter._pipeline.tracing import type_of
from shunter._runtime import Runtime
from shunter.serving.calls import memory_limit


class Typed(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> Shape: ...


@dataclass(frozen=True, slots=True, eq=False)
class Fitted:
    """Each ref of the graph is one of `weights` or a resident tensor. Those of inner pipelines count too."""

    plans: Plans
    outputs: Mapping[str, TensorType]
    weights: Mapping[str, Handle]
    resident_types: Mapping[str, TensorType]
    checked_types: Mapping[str, TensorType]  # those of the resident tensors when it was stored

    def link(self, find_resident: Callable[[str], Handle]) -> Linked:
        refs = [self.weights[name] if name in self.weights else find_resident(name) for name in self.plans.graph.refs]
        return Linked(self.plans, refs)

    def with_plans_of(self, earlier: "Fitted | None") -> "Fitted":
        """Most steps do not depend on a table's length, and what was planned and measured for them then holds."""
        if earlier and _outline(earlier.plans.graph) == _outline(self.plans.graph):
            return replace(self, plans=earlier.plans)
        return self


def no_pipeline(name: str) -> NoReturn:
    raise ArgumentError(f"there is no pipeline {name!r:.80}")


def fit(
    runtime: Runtime,
    text: JsonValue,
    find_ref: Callable[[str], Handle | TensorType],
    find_pipeline: Callable[[str], Fitted],
    checked_types: Mapping[str, TensorType],
) -> Fitted:
    """`find_ref` gives one of the pipeline's own weights, or the type of a resident tensor."""
    weights, residents, checked = dict[str, Handle](), dict[str, TensorType](), dict[str, TensorType]()
    inner_refs: dict[str, Handle | TensorType] = {}

    def ref_type(name: str) -> TensorType:
        found = inner_refs[name] if name in inner_refs else find_ref(name)
        if isinstance(found, TensorType):
            return residents.setdefault(name, found)
        return type_of(weights.setdefault(name, found))

    def inner_graph(pipeline: str) -> InnerGraph:
        inner = find_pipeline(pipeline)
        checked.update(inner.checked_types)

        def ref_name(name: str) -> str:
            outer = f"{pipeline}/{name}" if name in inner.weights else name  # No resident tensor has such a name.
            inner_refs[outer] = inner.weights[name] if name in inner.weights else inner.resident_types[name]
            return outer

        return InnerGraph(inner.plans.graph, ref_name)

    builder = GraphBuilder(ref_type)
    graph = GraphReader(builder, memory_limit(runtime), inner_graph).read(text)
    checked.update(checked_types)
    _check_lookups(builder, residents, checked)
    return Fitted(Plans(runtime._engine, graph), graph.outputs, weights, residents, checked)


def _check_lookups(builder: GraphBuilder, present: Mapping[str, TensorType], checked: Mapping[str, TensorType]) -> None:
    """A table may not outgrow the tensor in which its hits are looked up."""
    for ref, axis, positions in lookups(builder):
        if ref not in present or positions <= (length := present[ref].shape[axis]):
            continue
        for table, now in present.items():
            was, ref_was = checked[table].shape, checked[ref].shape
            if now.shape[:1] == (positions,) and was and ref_was and was[0] <= ref_was[axis % len(ref_was)]:
                raise ShapeError(
                    f"{table} has {positions:,} rows, but {ref}, which they are looked up in, has {length:,}"
                )


def _outline(graph: Graph) -> Sequence[Any]:
    def plain(x: Any) -> Any:
        # A number goes by its text, since 1, 1.0 and True are equal.
        return (x.array.dtype, x.array.shape, x.array.tobytes()) if isinstance(x, Literal) else repr(x)

    steps = [
        (x.op, list(map(plain, x.arguments)), repr(x.options), x.out, x.backend, x.number, [*map(_ends, x.blocks)])
        for x in with_nested(graph.steps)
    ]
    return graph.refs, graph.requires, steps


def _ends(block: Any) -> tuple[int, list[str]]:
    return len(block.steps), list(block.outputs)
