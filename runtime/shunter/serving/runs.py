"""One run of a pipeline, for the service and the command line alike."""

from typing import Any, cast

from shunter import Runtime, Tensor
from shunter._backends.interface import HOST
from shunter._execution.plan import Forecast
from shunter._execution.plan_report import describe_plan
from shunter._graph import with_nested
from shunter._graph.control import WHILE_LOOP
from shunter._layout import Layout, dense
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter.serving.calls import SECONDS_AFTER_A_CUT, Outcome

_SECONDS_FOR_A_LOOP = 0.1


class PreparedRun:
    """A run that is planned, for the selector in use, and has not begun."""

    def __init__(self, runtime: Runtime, linked: Linked, inputs: list[Handle]) -> None:
        self._runtime, self._plans, self._tensors = runtime, linked.plans, inputs + linked.refs
        self._sizes = linked.sizes or linked.plans.default_sizes
        self._first = self._plans.first_part(self._tensors, self._sizes)
        self._plan = self._first[0].find(*self._first[1:]) if self._first else None
        self._forecast = forecast = self._present_forecast()
        self.outputs: tuple[Layout, ...] = tuple(forecast.outputs)
        self.seconds = forecast.seconds
        if self._plans.cut:
            graph = self._plans.graph
            self.outputs = tuple(dense(x.dtype, (0,) * len(x.shape)) for x in graph.outputs.values())
            has_a_loop = any(step.op is WHILE_LOOP for step in with_nested(graph.steps))
            self.seconds = max(self.seconds, _SECONDS_FOR_A_LOOP if has_a_loop else SECONDS_AFTER_A_CUT)
        self.peak_bytes = max(forecast.host_bytes, sum(layout.nbytes for layout in self.outputs))

    def explain(self) -> dict[str, Any]:
        described = describe_plan(self._plans, self._tensors, self._sizes)
        return {"backend": _busiest_backend(self._present_forecast()), **described}

    def run(self) -> Outcome:
        engine = self._runtime._engine
        start = engine.clock.now()
        results = cast(list[Tensor], self._plans.run(self._tensors, self._sizes))
        forecast = self._present_forecast() if self._plan and self._plan.is_stale else self._forecast
        if self._plans.cut or any(not name.startswith(f"{HOST}/") for name in forecast.seconds_by_backend):
            engine.in_flight.collect(wait=True)
            engine.memory.raise_faults(results)
        ticks = engine.clock.now() - start
        named = dict(zip(self._plans.graph.outputs, results, strict=True))
        return Outcome(
            named,
            str(results[0].backend) if self._plans.cut else _busiest_backend(forecast),
            ticks,
            engine.clock.seconds(ticks),
        )

    def _present_forecast(self) -> Forecast:
        if not self._first:
            return Forecast((), 0, 0.0, {self._runtime._engine.hardware.host.reference.name: 0.0})
        plans, tensors, sizes = self._first
        return (self._plan if self._plan and not self._plan.is_stale else plans.find(tensors, sizes)).forecast(
            tensors, sizes
        )


def _busiest_backend(forecast: Forecast) -> str:
    return max(forecast.seconds_by_backend, key=forecast.seconds_by_backend.__getitem__)
