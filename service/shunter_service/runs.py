"""One run of a pipeline, for the service and the command line alike."""

from collections import defaultdict
from typing import Any, cast

from shunter import Runtime, Tensor
from shunter._backends.interface import HOST
from shunter._execution.plan_report import describe_plan
from shunter._execution.plans import Plan
from shunter._layout import Layout
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter_service.calls import Outcome


class PreparedRun:
    """A run that is planned, for the selector in use, and has not begun."""

    def __init__(self, runtime: Runtime, linked: Linked, inputs: list[Handle]) -> None:
        self._runtime, self._plans, self._tensors = runtime, linked.plans, inputs + linked.refs
        plan = self._plans.find(self._tensors)
        self.outputs: tuple[Layout, ...] = tuple(x.layout for _, x in plan.assembly.outputs)
        self.seconds = plan.arrangement.seconds
        self.peak_bytes = max(plan.assembly.peak_bytes.get(HOST, 0), sum(layout.nbytes for layout in self.outputs))

    def explain(self) -> dict[str, Any]:
        described = describe_plan(self._plans, self._tensors)
        return {"backend": _busiest_backend(self._plans.find(self._tensors)), **described}

    def run(self) -> Outcome:
        plans, clock = self._plans, self._runtime._engine.clock
        plan, start = plans.find(self._tensors), clock.now()
        results = cast(list[Tensor], plans.run(self._tensors))
        if plan.is_stale:  # another took its place
            plan = plans.find(self._tensors)
        if any(task.device.id != HOST for task in plan.arrangement.tasks):
            self._runtime.synchronize()
        ticks = clock.now() - start
        named = dict(zip(plans.graph.outputs, results, strict=True))
        return Outcome(named, _busiest_backend(plan), ticks, clock.seconds(ticks))


def _busiest_backend(plan: Plan) -> str:
    seconds = defaultdict[str, float](float)
    for task in plan.arrangement.tasks:
        seconds[task.binding.choice.winner.backend.name] += task.seconds
    return max(seconds, key=seconds.__getitem__)
