"""A stored pipeline's graph, for its resident tensors and inner pipelines as they are at one moment."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

from shunter._dtypes import DType, Shape
from shunter._errors import ArgumentError, ShapeError, ShunterError
from shunter._execution.plans import Plans
from shunter._formats import JsonValue
from shunter._graph import Graph, Literal, with_nested
from shunter._graph.builder import GraphBuilder
from shunter._graph.json_form import GraphReader, InnerGraph
from shunter._graph.positions import lookups
from shunter._graph.types import TensorType
from shunter._native import Handle
from shunter._ops.movement import FULL
from shunter._pipeline import Linked
from shunter._pipeline.tracing import type_of
from shunter._runtime import Runtime
from shunter.serving.calls import memory_limit
from shunter.serving.fronts import MODEL_STEPS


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
        return Linked(self.plans, refs, tables=self.resident_types)

    def with_plans_of(self, earlier: "Fitted | None") -> "Fitted":
        """Most steps do not depend on a table's length, and what was planned and measured for them then holds."""
        return replace(self, plans=earlier.plans) if earlier and self.has_the_steps_of(earlier) else self

    def stand_in(self) -> "Fitted":
        """For a model, a graph of a few steps with the same inputs and outputs, which is quick to check."""
        graph = self.plans.graph
        if len(graph.steps) < MODEL_STEPS or self.resident_types or graph.first_cut:
            return self
        builder = GraphBuilder(no_pipeline)
        for name, x in graph.inputs.items():
            builder.add_input(name, {"dtype": x.dtype, "shape": x.shape})
        sizes = [builder.add_size(name, default) for name, default in graph.sizes.items()]
        # Each size is in some step, as it may be in one of the model's.
        for size in (*sizes, *(size for x in graph.inputs.values() for size in x.shape)):
            builder.add_step(FULL, {"shape": (size,), "value": 0}, [builder.unused_name("size")])
        for name, x in graph.outputs.items():
            if name not in graph.inputs:
                builder.add_step(FULL, {"shape": x.shape, "value": 0, "dtype": x.dtype}, [name])
        plans = Plans(self.plans.engine, replace(builder.finish(list(graph.outputs)), requires=graph.requires))
        return replace(self, plans=plans, weights={})

    def has_the_steps_of(self, other: "Fitted") -> bool:
        return _outline(self.plans.graph) == _outline(other.plans.graph)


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
    inner_weights: dict[str, Handle] = {}

    def ref_type(name: str) -> TensorType:
        found = inner_weights[name] if name in inner_weights else find_ref(name)
        if isinstance(found, TensorType):
            return residents.setdefault(name, found)
        return type_of(weights.setdefault(name, found))

    def inner_graph(pipeline: str) -> InnerGraph:
        inner = find_pipeline(pipeline)
        checked.update(inner.checked_types)

        def ref_name(name: str) -> str:
            if name not in inner.weights:
                return name
            inner_weights[outer := f"{pipeline}/{name}"] = inner.weights[name]  # No resident tensor has such a name.
            return outer

        return InnerGraph(inner.plans.graph, ref_name)

    builder = GraphBuilder(ref_type)
    graph = GraphReader(builder, memory_limit(runtime), inner_graph).read(text)
    checked.update(checked_types)
    _check_lookups(builder, residents, checked)
    return Fitted(Plans(runtime._engine, graph), graph.outputs, weights, residents, checked)


def _check_lookups(builder: GraphBuilder, present: Mapping[str, TensorType], checked: Mapping[str, TensorType]) -> None:
    """A table keeps in step with the tensor in which its hits are looked up; or, if that was longer, within it."""
    for ref, axis, positions in lookups(builder):
        if ref not in present or positions == (length := present[ref].shape[axis]):
            continue
        for table, now in present.items():
            was, ref_was = checked[table].shape, checked[ref].shape
            if now.shape[:1] == (positions,) and was and ref_was:
                spare = ref_was[axis % len(ref_was)] - was[0]
                if spare == 0 or (spare > 0 and positions > length):
                    raise ShapeError(f"{table} has {positions:,} rows, but {ref}, which names them, has {length:,}")


def check_single_rows(fitted: Fitted, fit_to: Callable[[Mapping[str, TensorType]], object]) -> None:
    """Refuses a tensor that is left with one row beside one that it was as long as, and is paired with row by row.

    Shape rules would broadcast that row, and so give one document's tenant to all. `fit_to` checks other types.
    """
    present, checked = fitted.resident_types, fitted.checked_types

    def fits(names: Collection[str], rows: int) -> bool:
        try:
            fit_to({**present, **{x: replace(present[x], shape=(rows, *present[x].shape[1:])) for x in names}})
        except ShunterError:
            return False
        return True

    lengths = {name: x.shape[0] for name, x in present.items() if x.shape}
    for name in (name for name, rows in lengths.items() if rows == 1):
        peers = [x for x, rows in lengths.items() if rows != 1 and checked[x].shape[:1] == checked[name].shape[:1]]
        # It is paired with them if it can take another length only together with them.
        if peers and not fits([name], other := max(lengths.values()) + 2) and fits([name, *peers], other):
            raise ShapeError(
                f"{peers[0]} has {lengths[peers[0]]:,} rows, but {name} has 1; if so meant, store the pipeline again"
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
