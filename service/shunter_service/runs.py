"""One run of a pipeline, for the service and the command line alike."""

from typing import Any, cast

from shunter import Runtime, Tensor
from shunter._backends.interface import HOST
from shunter._execution.plan import Forecast
from shunter._execution.plan_report import describe_plan
from shunter._layout import Layout
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter_service.calls import Outcome


class PreparedRun:
    """A run that is planned, for the selector in use, and has not begun."""

    def __init__(self, runtime: Runtime, linked: Linked, inputs: list[Handle]) -> None:
        self._runtime, self._plans, self._tensors = runtime, linked.plans, inputs + linked.refs
        self._sizes = linked.sizes or linked.plans.default_sizes
        self._plan = self._plans.find(self._tensors, self._sizes)
        self._forecast = forecast = self._plan.forecast(self._tensors, self._sizes)
        self.outputs: tuple[Layout, ...] = tuple(forecast.outputs)
        self.seconds = forecast.seconds
        self.peak_bytes = max(forecast.host_bytes, sum(layout.nbytes for layout in self.outputs))

    def explain(self) -> dict[str, Any]:
        described = describe_plan(self._plans, self._tensors, self._sizes)
        return {"backend": _busiest_backend(self._present_forecast()), **described}

    def run(self) -> Outcome:
        engine = self._runtime._engine
        start = engine.clock.now()
        results = cast(list[Tensor], self._plans.run(self._tensors, self._sizes))
        forecast = self._present_forecast() if self._plan.is_stale else self._forecast
        if any(not name.startswith(f"{HOST}/") for name in forecast.seconds_by_backend):
            engine.in_flight.collect(wait=True)
        ticks = engine.clock.now() - start
        named = dict(zip(self._plans.graph.outputs, results, strict=True))
        return Outcome(named, _busiest_backend(forecast), ticks, engine.clock.seconds(ticks))

    def _present_forecast(self) -> Forecast:
        return self._plans.find(self._tensors, self._sizes).forecast(self._tensors, self._sizes)


def _busiest_backend(forecast: Forecast) -> str:
    return max(forecast.seconds_by_backend, key=forecast.seconds_by_backend.__getitem__)
