"""Several requests' queries as one run: their rows are stacked, and the results are cut apart again."""

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shunter._dtypes import Array, DType
from shunter._execution.engine import Engine
from shunter._execution.operands import to_operands
from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._execution.tensors import new_tensor
from shunter._graph import Ref
from shunter._graph.builder import GraphBuilder
from shunter._graph.types import TensorType
from shunter._layout import Layout, dense
from shunter._native import Handle
from shunter._ops import OPS
from shunter._ops.matmul import MATMUL
from shunter._pipeline import Linked
from shunter._runtime import Runtime
from shunter.serving.fronts import Divided, divided_at_the_largest
from shunter.serving.stacking import Stacking, stacking_of

MOST_BATCH_ROWS = 64
# A batch is filled up to one of these, so that few sizes are planned and tuned.
_BATCH_ROWS = (2, 4, 8, 12, 16, 24, 32, 48, MOST_BATCH_ROWS)
_MOST_GRAPHS_FOR_EACH_SOURCE = 16  # Each holds a copy of the graph's constants.


class _Stacked:
    """The graph that requests with one signature share. It is made when they first do."""

    plans: Plans | None = None


class _Way(NamedTuple):
    """How runs of one graph with certain layouts and sizes share a batch: whole, after a front, or not at all."""

    shared: object = None  # equal for those that can
    rows: int = 0
    stacking: Stacking | None = None


@dataclass(frozen=True, slots=True)
class Query:
    """One request's run. Those with equal keys can share a batch, or will once their fronts have run."""

    linked: Linked
    inputs: list[Handle]
    key: Hashable
    rows: int
    stacking: Stacking | None

    @property
    def front(self) -> Linked | None:
        """What has to run on its inputs alone, before `Batcher.after_front`."""
        return self.key.front(self.linked) if isinstance(self.key, Divided) else None


@dataclass(slots=True)
class _Known:
    """About one graph."""

    ways: Recent[_Way] = field(default_factory=Recent)  # by layouts and sizes
    stacked: dict[Hashable, _Stacked] = field(default_factory=dict)  # by signature


class Batcher:
    def __init__(self, runtime: Runtime) -> None:
        # A batch may use another kernel than a lone query, with other last bits.
        self._is_off = runtime._engine.options.deterministic
        self._known = WeakKeyDictionary[Plans, _Known]()

    def query(self, linked: Linked, inputs: list[Handle], tables: Container[str] = ()) -> Query | None:
        """None if the run cannot be batched, or has so many rows that it would gain nothing.

        `tables` names the refs whose products are worth a batch of their own, after a front that runs alone.
        """
        if self._is_off or not all(isinstance(x, Handle) for x in inputs):
            return None
        if not (known := self._known.get(linked.plans)):
            known = self._known.setdefault(linked.plans, _Known())
        layouts = tuple([x._layout for x in (*inputs, *linked.refs)])
        key = layouts, linked.sizes
        way = known.ways.get(key) or known.ways.put(key, _find_way(known, linked, layouts, tables))
        return Query(linked, inputs, *way) if 0 < way.rows <= MOST_BATCH_ROWS // 2 else None

    def after_front(self, query: Query, made: Mapping[str, Handle]) -> Query:
        """The rest of its run. If that cannot be batched after all, no other query has its key."""
        assert isinstance(query.key, Divided)
        linked, inputs = query.key.rest(query.linked, query.inputs, made)
        return self.query(linked, inputs) or Query(linked, inputs, object(), 0, None)


def _find_way(known: _Known, linked: Linked, layouts: Sequence[Layout], tables: Container[str]) -> _Way:
    graph, divided = linked.plans.graph, divided_at_the_largest(linked, tables)
    # Stacked whole, only requests of the same length would meet.
    if not (divided and divided.takes_any_length) and (stacking := stacking_of(graph, layouts, linked.sizes)):
        if len(known.stacked) > _MOST_GRAPHS_FOR_EACH_SOURCE:
            known.ways, known.stacked = Recent(), {}
        return _Way(known.stacked.setdefault(stacking.signature, _Stacked()), stacking.rows, stacking)
    if divided:
        return _Way(divided, min((x.shape[0] for x in layouts[: len(graph.inputs)] if x.rank > 1), default=1))
    return _Way()


class Batch:
    """Queries with equal keys and no front, as one run of `linked` on `inputs`. A lone query runs as it is."""

    def __init__(self, queries: Sequence[Query]) -> None:
        first = queries[0]
        self.linked, self.inputs, self.stacked_bytes = first.linked, first.inputs, 0
        self._stackings = [query.stacking for query in queries if query.stacking] if queries[1:] else []
        if self._stackings:
            shared = first.key
            assert isinstance(shared, _Stacked)
            engine, refs = first.linked.plans.engine, first.linked.tensors
            if shared.plans is None:
                shared.plans = Plans(engine, self._stackings[0].graph({name: x._layout for name, x in refs.items()}))
            self.linked = Linked(shared.plans, [refs[name] for name in shared.plans.graph.refs])
            columns = zip(*(query.inputs for query in queries), strict=True)
            self.inputs = [self._stack(engine, *each) for each in zip(shared.plans.graph.inputs, columns, strict=True)]
            self.stacked_bytes = sum(x._layout.nbytes for x in self.inputs)

    def _stack(self, engine: Engine, name: str, tensors: Sequence[Handle]) -> Handle:
        placed, rows = self._stackings[0].inputs[name], sum(x.rows for x in self._stackings)
        filled_rows = next((size for size in _BATCH_ROWS if size >= rows), rows)
        stacked, values = new_tensor(engine, dense(placed.layout.dtype, placed.shape_in_batch(filled_rows)))
        values, start = _rows_first(values, placed.axis), 0
        for stacking, x in zip(self._stackings, tensors, strict=True):
            values[start : start + stacking.rows] = _rows_first(engine.memory.read(x), placed.axis)
            start += stacking.rows
        values[rows:] = values[0]  # Zeros might be no valid input.
        return stacked

    def parts(self, results: Mapping[str, Array]) -> list[dict[str, Array]]:
        """Each query's own results."""
        parts, start = [], 0
        for stacking in self._stackings:
            part = {}
            for name, placed in stacking.outputs.items():
                if placed.axis is None:
                    part[name] = results[name][start, ...]
                else:
                    part[name] = results[name][(slice(None),) * placed.axis + (slice(start, start + placed.rows),)]
            parts.append(part)
            start += stacking.rows
        return parts or [dict(results)]


def _rows_first(array: Array, axis: int | None) -> Array:
    return np.moveaxis(array, axis, 0) if axis else array


def matmul_as_run(runtime: Runtime, arguments: Mapping[str, Any], side: str) -> tuple[Linked, list[Handle]] | None:
    """A matmul as a pipeline of one step, whose one ref is the operand that `side` names."""
    engine = runtime._engine
    (a, b), options = MATMUL.bind((), arguments)
    query, weights = (a, b) if side == "b" else (b, a)
    if not isinstance(query, Handle | np.ndarray):
        return None
    (query,) = to_operands(engine, OPS["astype"], (query,))
    types = query._layout.dtype, query._layout.rank, weights.dtype, len(weights.shape)
    return Linked(_matmul_plans(engine, side, *types, MATMUL.settle(options)), [weights]), [query]


@lru_cache(maxsize=64)
def _matmul_plans(
    engine: Engine,
    side: str,
    dtype: DType,
    rank: int,
    weights_dtype: DType,
    weights_rank: int,
    options: tuple[Any, ...],
) -> Plans:
    builder = GraphBuilder(lambda _: TensorType(weights_dtype, (1,) * weights_rank))
    builder.add_input("query", {"dtype": dtype, "shape": [-1] * rank})
    keywords: dict[str, Any] = {"a": "query", "b": "query", side: Ref("weights")}
    keywords |= {option.name: value for option, value in zip(MATMUL.options, options, strict=True)}
    builder.add_step(MATMUL, keywords, MATMUL.results)
    return Plans(engine, builder.finish(MATMUL.results))
