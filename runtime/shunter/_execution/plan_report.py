"""What a pipeline's `explain` says."""

from collections.abc import Iterable
from typing import Any, Self

from shunter._backends.interface import SeparateDevice
from shunter._execution.actions import DeviceStretch, Launch, Stretch, Transfer
from shunter._execution.engine import Engine
from shunter._execution.plan import Sizes
from shunter._execution.planner import Task
from shunter._execution.plans import Plans
from shunter._native import Handle
from shunter._table import duration_text, size_text, text_table


def describe_plan(plans: Plans, tensors: list[Handle], sizes: Sizes = ()) -> dict[str, Any]:
    if plans.cut:
        first = plans.first_part(tensors, sizes or plans.default_sizes)
        nothing = {"predicted_seconds": 0.0, "native_calls": 0, "peak_bytes": {}, "actions": []}
        reason = f"it is cut at {plans.graph.first_cut}, and what follows is planned once that has run"
        return (describe_plan(*first) if first else nothing) | {"steps": plans.graph.step_count, "reason": reason}
    engine = plans.engine
    engine.in_flight.collect()
    plan = plans.find_placed(tensors, sizes or plans.default_sizes)
    actions: list[dict[str, Any]] = []
    tasks = {task.binding: task for task in plan.arrangement.tasks}
    measured = {binding: _measured_seconds(task, engine) for binding, task in tasks.items()}
    for action in plan.assembly.actions:
        if isinstance(action, Transfer):
            ends = (action.device, action.source)
            link = next(end.links[way] for way, end in enumerate(ends) if isinstance(end, SeparateDevice))
            transfer = {"source": action.source.id, "target": action.device.id, "bytes": action.size}
            actions.append(transfer | {"predicted_seconds": link.seconds_for(action.size)})
        else:
            assert isinstance(action, Launch | Stretch | DeviceStretch)
            own = [action.task] if isinstance(action, Launch) else action.tasks
            actions += [_kernel(task, measured[task.binding]) for task in own]
    return {
        "steps": plans.graph.step_count,
        "reason": plan.arrangement.reason,
        "predicted_seconds": plan.arrangement.seconds,
        "native_calls": sum(isinstance(action, Stretch | DeviceStretch) for action in plan.assembly.actions),
        "peak_bytes": plan.assembly.peak_bytes,
        "actions": actions,
    }


def _measured_seconds(task: Task, engine: Engine) -> float | None:
    binding, call = task.binding, task.node.call
    backend = binding.choice.winner.backend
    if binding.live_ticks:
        return engine.clock.seconds(binding.live_ticks) + backend.overhead_seconds
    # A first run has a binding of its own, from before its weights were known to be reused.
    return engine.sites.live_seconds(call.op, call.operands, task.node.options).get(backend.name)


def _kernel(task: Task, measured: float | None) -> dict[str, Any]:
    binding, call = task.binding, task.node.call
    backend = binding.choice.winner.backend
    return {
        "steps": list(task.node.steps),
        "group": call.label,
        "dtype": call.outputs[0].dtype.name,
        "shape": list(call.outputs[0].shape),
        "backend": backend.name,
        "variant": binding.choice.winner.variant.name,
        "predicted_seconds": binding.predicted_seconds,
        "measured_seconds": measured,
    }


class PlanText(str):
    """Shows as it would print, at a prompt too."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    @classmethod
    def of(cls, plan: dict[str, Any]) -> Self:
        kernels = [action for action in plan["actions"] if "group" in action]
        transfers = [action for action in plan["actions"] if "group" not in action]
        measured = [action["measured_seconds"] for action in kernels]
        header = ("steps", "group", "result", "backend", "predicted", "measured", "variant")
        lines = [
            f"{_counted(plan['steps'], 'step')} in {_counted(len(kernels), 'kernel')}, "
            f"{sum('+' in action['group'] for action in kernels)} fused; {plan['reason']}",
            text_table(header, map(_row, plan["actions"]), numeric=range(4, 6)),
            f"predicted: {duration_text(plan['predicted_seconds'])}; measured in kernels: "
            + (duration_text(sum(measured)) if None not in measured else "not yet run"),
            f"transfers: {len(transfers)}, {size_text(sum(action['bytes'] for action in transfers))}",
            "peak memory: "
            + (", ".join(f"{size_text(size)} on {on}" for on, size in plan["peak_bytes"].items()) or "0 B"),
        ]
        return cls("\n".join(lines))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _row(action: dict[str, Any]) -> tuple[str, ...]:
    predicted = duration_text(action["predicted_seconds"])
    if "group" not in action:
        return (
            "",
            "transfer",
            size_text(action["bytes"]),
            f"{action['source']} to {action['target']}",
            predicted,
            "",
            "",
        )
    measured = "" if action["measured_seconds"] is None else duration_text(action["measured_seconds"])
    result = f"{action['dtype']}{action['shape']}"
    return _ranges(action["steps"]), action["group"], result, action["backend"], predicted, measured, action["variant"]


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)
