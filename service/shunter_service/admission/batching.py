"""Several requests' queries as one run: their rows are stacked, and the results are cut apart again."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from shunter._dtypes import Array
from shunter._execution.engine import Engine
from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._execution.tensors import new_tensor
from shunter._graph.types import TensorType
from shunter._layout import dense
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter_service.admission.rows import RowForm, row_form

MOST_BATCH_ROWS = 64
# A batch is filled up to one of these, so that few sizes are planned and tuned.
_BATCH_ROWS = (2, 4, 8, 12, 16, 24, 32, 48, MOST_BATCH_ROWS)
_MOST_GRAPHS_FOR_EACH_SOURCE = 8


@dataclass(frozen=True, slots=True)
class Query:
    """One request's part in a batch. Those with equal keys can share one."""

    key: Hashable
    form: RowForm
    plans: Plans
    refs: Mapping[str, Handle]
    inputs: Sequence[Handle]


@dataclass(slots=True)
class _Known:
    """About one graph."""

    forms: Recent[tuple[RowForm, Plans] | tuple[()]] = field(default_factory=Recent)  # by layouts and sizes
    plans: dict[Hashable, Plans] = field(default_factory=dict)  # by signature


class Batcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known = WeakKeyDictionary[Plans, _Known]()

    def query(self, linked: Linked, inputs: Sequence[Handle], selector: str | None) -> Query | None:
        """None if the run cannot be batched, or has so many rows that it would gain nothing."""
        if not all(isinstance(x, Handle) for x in inputs):
            return None
        known = self._known.get(linked.plans) or self._known.setdefault(linked.plans, _Known())
        key = tuple([x._layout for x in (*inputs, *linked.refs)]), linked.sizes
        found = known.forms.get(key)
        if found is None:
            found = known.forms.put(key, self._rewrite(known, linked, inputs))
        if not found:
            return None
        form, plans = found
        return Query((plans, selector), form, plans, linked.tensors, inputs)

    def _rewrite(self, known: _Known, linked: Linked, inputs: Sequence[Handle]) -> tuple[RowForm, Plans] | tuple[()]:
        source, refs = linked.plans.graph, {name: x._layout for name, x in linked.tensors.items()}
        form = row_form(source, [x._layout for x in inputs], list(refs.values()), linked.sizes)
        if form is None or form.rows > MOST_BATCH_ROWS // 2:
            return ()
        if len(known.plans) > _MOST_GRAPHS_FOR_EACH_SOURCE:  # Each holds a copy of the graph's constants.
            known.forms, known.plans = Recent(), {}
        if (plans := known.plans.get(form.signature)) is None:
            graph = form.graph(source, lambda name: TensorType(refs[name].dtype, refs[name].shape))
            plans = known.plans.setdefault(form.signature, Plans(self._engine, graph))
        return form, plans

    def stack(self, queries: Sequence[Query]) -> tuple[Linked, list[Handle]]:
        first, rows = queries[0], sum(query.form.rows for query in queries)
        filled_rows = next((size for size in _BATCH_ROWS if size >= rows), rows)
        stacked = []
        for position, placed in enumerate(first.form.inputs):
            tensor, values = new_tensor(self._engine, dense(placed.layout.dtype, (filled_rows, *placed.row_shape)))
            start = 0
            for query in queries:
                array, axis = self._engine.memory.read(query.inputs[position]), query.form.inputs[position].axis
                values[start : start + query.form.rows] = np.moveaxis(array, axis, 0) if axis else array
                start += query.form.rows
            values[rows:] = values[0]  # Zeros might be no valid input.
            stacked.append(tensor)
        return Linked(first.plans, [first.refs[name] for name in first.plans.graph.refs]), stacked


def unstack(queries: Sequence[Query], results: Mapping[str, Array]) -> list[dict[str, Array]]:
    parts, start = [], 0
    for query in queries:
        part = {}
        for (name, array), placed in zip(results.items(), query.form.outputs, strict=True):
            rows = array[start, ...] if placed.axis is None else array[start : start + placed.rows]
            part[name] = np.moveaxis(rows, 0, placed.axis) if placed.axis else rows
        parts.append(part)
        start += query.form.rows
    return parts
