"""Calls and runs alike, as whoever schedules them sees them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from shunter._backends.interface import HOST
from shunter._dtypes import Array
from shunter._execution.plan_report import joined_plans
from shunter._execution.tensors import new_tensor
from shunter._layout import Layout, dense
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._pipeline import Linked
from shunter._runtime import Runtime
from shunter.serving.calls import BLAS, Outcome, PreparedCall, prepare
from shunter.serving.fronts import MODEL_STEPS, Divided, divided_at_the_largest
from shunter.serving.runs import PreparedRun


class Prepared(Protocol):
    """A checked call or run. Making one reads no values."""

    @property
    def outputs(self) -> tuple[Layout, ...]: ...
    @property
    def seconds(self) -> float: ...
    @property
    def peak_bytes(self) -> int: ...
    def explain(self) -> dict[str, Any]: ...
    def run(self) -> Outcome: ...


class Preparer:
    """All work passes here on its way to the runtime, so a subclass can send it elsewhere."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def call(self, op: Op, arguments: Mapping[str, Any]) -> Prepared:
        return prepare(self.runtime, op, arguments)

    def run(self, linked: Linked, inputs: list[Handle]) -> Prepared:
        """A model in front of a table is planned apart, or each append to the table would plan it again."""
        plans = linked.plans
        if linked.tables and len(plans.graph.steps) > MODEL_STEPS and not plans.cut:
            divided = divided_at_the_largest(linked, linked.tables)
            if divided and divided.is_a_model:
                return RunInTwo(self.runtime, divided, linked, inputs, partial(PreparedRun, self.runtime))
        return PreparedRun(self.runtime, linked, inputs)


class RunInTwo:
    """The front, which makes the query, and then the rest."""

    def __init__(
        self,
        runtime: Runtime,
        divided: Divided,
        linked: Linked,
        inputs: list[Handle],
        prepare_rest: Callable[[Linked, list[Handle]], Prepared],
    ) -> None:
        self._graph, self._prepare_rest = linked.plans.graph, prepare_rest
        self._rest_after = partial(divided.rest, linked, inputs)
        front = divided.front(linked)
        self._front, self._front_graph = PreparedRun(runtime, front, inputs), front.plans.graph
        layouts = dict(zip(self._front_graph.outputs, self._front.outputs, strict=True))
        # Only their layouts are read.
        blanks = {name: new_tensor(runtime._engine, dense(x.dtype, x.shape))[0] for name, x in layouts.items()}
        rest, rest_inputs = self._rest_after(blanks)
        self._rest = prepare_rest(rest, rest_inputs)
        layouts.update(zip(rest.plans.graph.outputs, self._rest.outputs, strict=True))
        self.outputs = tuple(layouts[name] for name in self._graph.outputs)
        self.seconds = self._front.seconds + self._rest.seconds
        self.peak_bytes = self._front.peak_bytes + self._rest.peak_bytes

    def explain(self) -> dict[str, Any]:
        parts = {"query": self._front.explain(), "search": self._rest.explain()}
        return {"backend": parts["search"]["backend"], **joined_plans(parts), "steps": self._graph.step_count}

    def run(self) -> Outcome:
        first = self._front.run()
        last = self._prepare_rest(*self._rest_after(first.results)).run()
        results = first.results | last.results
        named = {name: results[name] for name in self._graph.outputs}
        return Outcome(named, last.backend, first.cycles + last.cycles, first.seconds + last.seconds)


def backend_in_place_of_blas(prepared: Prepared) -> str | None:
    """The CPU's own best, if the call would go to BLAS without being pinned to it."""
    if isinstance(prepared, PreparedCall):
        engine = prepared.runtime._engine
        if engine.selector.get() in ("auto", HOST) and prepared.may_use_blas:
            return [x.name for x in engine.hardware.host.backends if x.name != BLAS][-1]
    return None


def layouts_of(values: Iterable[Handle | Array]) -> tuple[Layout, ...]:
    return tuple([x._layout if isinstance(x, Handle) else dense(x.dtype, x.shape) for x in values])
