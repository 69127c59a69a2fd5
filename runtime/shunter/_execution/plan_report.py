"""What a pipeline's `explain` says."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

from shunter._backends.interface import HOST, Device, SeparateDevice
from shunter._dispatch.decision import ESTIMATED, Candidate, basis_of, figure_text, least_sure
from shunter._dispatch.dispatcher import Choice
from shunter._dispatch.explaining import (
    candidates_of,
    cost_text,
    device_text,
    first_of_each_backend,
    reason_on_device,
    total_seconds,
)
from shunter._dispatch.placement import rank_devices
from shunter._execution.actions import DeviceStretch, Launch, Stretch, Transfer
from shunter._execution.binding import Binding
from shunter._execution.engine import Engine
from shunter._execution.fast_paths import fast_path_notes
from shunter._execution.plan import PlacedPlan, Sizes
from shunter._execution.planner import Task
from shunter._execution.plans import Plans
from shunter._memory.copies import Demand
from shunter._native import Handle, Reuse
from shunter._ops.fused import SearchCall
from shunter._table import counted, duration_text, size_text, text_table

_FAR_SLOWER = 2.5
_MOST_OTHER_VARIANTS = 2  # of the backend that was chosen


class _KernelFigures:
    """A kernel's candidates on each device that may run it. Kernels that share a binding share these."""

    def __init__(self, engine: Engine, task: Task) -> None:
        live_seconds = engine.sites.live_seconds(task.site, task.node.options)
        bindings = task.site.bindings | {task.device: task.binding}
        choices = {on: _present_choice(engine, binding) for on, binding in bindings.items()}
        self.by_device = {on: candidates_of(x.field, choices[on], live_seconds) for on, x in bindings.items()}
        self.choice = choices[task.device]
        self.chosen, *others = self.by_device[task.device]
        self.measured_seconds = live_seconds.get(self.choice.winner.entrant)
        variants = [each for each in others if each.backend == self.chosen.backend][:_MOST_OTHER_VARIANTS]
        if (winner := self.choice.winner).variant.is_screened and all("screened" in x.variant for x in variants):
            # It is too slow by its estimate to be a contender, but it shows what screening saves.
            plain = winner.backend.variants(task.node.call, Reuse.FRESH)[0]
            seconds = winner.backend.estimate(task.node.call, plain)
            variants.append(Candidate.of(winner.backend.name, plain.name, seconds, ESTIMATED, 0.0))
        backends = first_of_each_backend(each for own in self.by_device.values() for each in own)
        rivals = [each for each in backends if each.backend != self.chosen.backend]
        self.alternatives = sorted([*variants, *rivals], key=total_seconds)
        self.reason = self.choice.reason
        if not engine.dispatcher.follows_rule:
            here = [each for each in self.alternatives if each in others]
            self.reason = reason_on_device(task.binding.field, self.choice, [self.chosen, *here])


def _present_choice(engine: Engine, binding: Binding) -> Choice:
    """With the trials since the plan's last review, unless they change the winner: the next run still has the old."""
    fresh = engine.dispatcher.choose(binding.field, engine.tuner.known(binding.field.device))
    return fresh if fresh.winner is binding.choice.winner else binding.choice


def describe_plan(plans: Plans, tensors: list[Handle], sizes: Sizes = ()) -> dict[str, Any]:
    return report_plan(plans, tensors, sizes)[0]


def report_plan(plans: Plans, tensors: list[Handle], sizes: Sizes = ()) -> tuple[dict[str, Any], list[Candidate]]:
    """The plan as JSON, and its candidates: itself, and then each other device that could run all of it."""
    if plans.cut:
        first = plans.first_part(tensors, sizes or plans.default_sizes)
        described, candidates = report_plan(*first) if first else (_summary("", 0.0, ESTIMATED, []), [])
        reason = f"it is cut at {plans.graph.first_cut}, and what follows is planned once that has run"
        return described | {"steps": plans.graph.step_count, "reason": reason}, candidates
    engine = plans.engine
    engine.in_flight.collect()
    plan = plans.find_placed(tensors, sizes or plans.default_sizes)
    tasks = plan.arrangement.tasks
    shared = {binding: _KernelFigures(engine, task) for binding, task in {x.binding: x for x in tasks}.items()}
    actions: list[dict[str, Any]] = []
    for action in plan.assembly.actions:
        if isinstance(action, Transfer):
            actions.append(_transfer(action))
        else:
            assert isinstance(action, Launch | Stretch | DeviceStretch)
            own = [action.task] if isinstance(action, Launch) else action.tasks
            actions += [_kernel(task, shared[task.binding]) for task in own]
    candidates = _whole_plans(plan, tensors, [shared[task.binding] for task in tasks])
    reason = plan.arrangement.reason
    if len({task.device for task in tasks}) > 1:
        # Devices work at the same time, so this is less than the sum of the actions.
        seconds, evidence = plan.arrangement.seconds, ESTIMATED
        reason += f"; on all its devices, the kernels take {cost_text(candidates[0])}"
        alone = candidates[1:]
    elif candidates:
        seconds, evidence = total_seconds(candidates[0]), candidates[0].evidence
        evidence = ESTIMATED if candidates[0].transfer_seconds else evidence
        alone = candidates if candidates[1:] else []
    else:
        seconds, evidence, alone = 0.0, ESTIMATED, []
    if alone:
        reason += f"; alone, {', and '.join(map(device_text, alone))}"
        if any(total_seconds(each) < seconds for each in alone) and not engine.dispatcher.follows_rule:
            reason += "; a plan counts its weights' upload once, and moves only for a clear gain"
    return _summary(reason, seconds, evidence, candidates) | {
        "steps": plans.graph.step_count,
        "native_calls": sum(isinstance(action, Stretch | DeviceStretch) for action in plan.assembly.actions),
        "peak_bytes": plan.assembly.peak_bytes,
        "actions": actions,
        "notes": fast_path_notes(plans, plan, tensors, sizes),
    }, candidates


def joined_plans(parts: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Of plans that run one after another. Each candidate names its part."""
    plans = list(parts.values())
    devices = dict.fromkeys(device for plan in plans for device in plan["peak_bytes"])
    return {
        "reason": "; then ".join(f"the {name} is {plan['reason']}" for name, plan in parts.items()),
        **_prediction(sum(x["predicted_seconds"] for x in plans), least_sure(x["evidence"] for x in plans)),
        "candidates": [each | {"part": name} for name, plan in parts.items() for each in plan["candidates"]],
        "native_calls": sum(plan["native_calls"] for plan in plans),
        "peak_bytes": {device: max(plan["peak_bytes"].get(device, 0) for plan in plans) for device in devices},
        "actions": [action for plan in plans for action in plan["actions"]],
        "notes": [note for plan in plans for note in plan["notes"]],
    }


def _summary(reason: str, seconds: float, evidence: str, candidates: list[Candidate]) -> dict[str, Any]:
    return {
        "steps": 0,
        "reason": reason,
        **_prediction(seconds, evidence),
        "candidates": [
            {name: value for name, value in asdict(each).items() if name != "variant"} for each in candidates
        ],
        "native_calls": 0,
        "peak_bytes": {},
        "actions": [],
        "notes": [],
    }


def _prediction(seconds: float, evidence: str) -> dict[str, Any]:
    return {"predicted_seconds": seconds, "basis": basis_of(evidence), "evidence": evidence}


def _whole_plans(plan: PlacedPlan, tensors: list[Handle], kernels: Sequence[_KernelFigures]) -> list[Candidate]:
    tasks = plan.arrangement.tasks
    if not tasks:
        return []
    groups = ", ".join(task.node.call.label for task in tasks)
    storages = [x._storage for x in (*tensors, *plan.constants) if x._layout.rank]
    result_bytes = sum(x.layout.nbytes for _, x in plan.assembly.outputs)

    def summed(parts: list[Candidate], transfer_seconds: float) -> Candidate:
        backends = dict.fromkeys(part.backend for part in parts)
        busiest = max(backends, key=lambda name: sum(part.kernel_seconds for part in parts if part.backend == name))
        seconds, evidence = sum(part.kernel_seconds for part in parts), least_sure(part.evidence for part in parts)
        return Candidate.of(busiest, groups, seconds, evidence, transfer_seconds)

    def moving_to(device: Device) -> float:
        return rank_devices({device: 0.0}, storages, result_bytes, Demand())[0].transfer_seconds

    used = {task.device for task in tasks}
    able = [device for device in kernels[0].by_device if all(device in each.by_device for each in kernels)]
    alone = {on: summed([each.by_device[on][0] for each in kernels], moving_to(on)) for on in able}
    if len(used) == 1:
        own = alone.pop(tasks[0].device)
    else:
        moves = (_transfer(action) for action in plan.assembly.actions if isinstance(action, Transfer))
        own = summed([each.chosen for each in kernels], sum(move["predicted_seconds"] for move in moves))
    return [own, *sorted(alone.values(), key=total_seconds)]


def _transfer(action: Transfer) -> dict[str, Any]:
    ends = (action.device, action.source)
    link = next(end.links[way] for way, end in enumerate(ends) if isinstance(end, SeparateDevice))
    return {
        "source": action.source.id,
        "target": action.device.id,
        "bytes": action.size,
        "predicted_seconds": link.seconds_for(action.size),
        "basis": ESTIMATED,
    }


def _kernel(task: Task, figures: _KernelFigures) -> dict[str, Any]:
    call, chosen = task.node.call, figures.chosen
    return {
        "steps": list(task.node.steps),
        "group": call.label,
        "dtype": call.outputs[0].dtype.name,
        "shape": list(call.outputs[0].shape),
        "backend": chosen.backend,
        "variant": chosen.variant,
        **_prediction(chosen.kernel_seconds, chosen.evidence),
        "measured_seconds": figures.measured_seconds,
        "reason": figures.reason,
        "alternatives": [
            {"backend": each.backend, "variant": each.variant, **_prediction(each.kernel_seconds, each.evidence)}
            for each in figures.alternatives
        ],
        "notes": [*_notes(task, figures.choice), *_notes_on_a_search(task, figures)],
    }


def _notes(task: Task, choice: Choice) -> Iterator[str]:
    """Sentences on the ways to run this kernel that were not open to it."""
    for entrant, cause in task.site.set_aside.items():
        yield f"{entrant.backend} ({entrant.variant}) is set aside: {cause}"
    for entrant, result in choice.results.items():
        if result.rejected:
            yield f"{entrant.backend} ({entrant.variant}) gave a wrong answer in a trial"


def _notes_on_a_search(task: Task, figures: _KernelFigures) -> Iterator[str]:
    """Its time depends on values, and not only on sizes."""
    call, choice = task.node.call, figures.choice
    if not isinstance(call, SearchCall) or task.device.id != HOST:
        return
    if len(call.topk.inputs) > 1 or "where" in call.label.split("+"):
        yield (
            "where a run's filter leaves few rows, only those are read, whatever the variant; "
            "a measured time is that of the quickest recent run, whose filter may have been another"
        )
    expected, measured = choice.seconds[choice.winner.entrant], figures.measured_seconds
    if choice.winner.variant.is_screened and measured and measured > _FAR_SLOWER * expected:
        yield (
            f"it has run {measured / expected:.1f} times as long as was expected; "
            "a sketch rules out few rows where many scores are nearly equal, or have no bounds"
        )


class PlanText(str):
    """Shows as it would print, at a prompt too."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    @classmethod
    def of(cls, plan: dict[str, Any]) -> Self:
        kernels = [action for action in plan["actions"] if "group" in action]
        transfers = [action for action in plan["actions"] if "group" not in action]
        measured = [action["measured_seconds"] for action in kernels if action["measured_seconds"] is not None]
        if kernels and not measured:
            so_far = "measured in kernels: not yet run"
        else:
            some = "kernels" if len(measured) == len(kernels) else f"{len(measured)} of {len(kernels)} kernels"
            so_far = f"measured in {some}: {duration_text(sum(measured))}"
        header = ("steps", "group", "result", "backend", "time", "basis", "variant")
        heading, *rows = text_table(header, map(_row, plan["actions"]), numeric=range(4, 5)).split("\n")
        lines = [
            f"{counted(plan['steps'], 'step')} in {counted(len(kernels), 'kernel')}, "
            f"{sum('+' in action['group'] for action in kernels)} fused; {plan['reason']}",
            heading,
        ]
        indent, seen = " " * (heading.index("group") + 2), set()
        for row, action in zip(rows, plan["actions"], strict=True):
            lines.append(row)
            # A model's layers repeat, and what is said of the first holds for the others.
            if "group" in action and (remarks := (action["group"], *_remarks(action))) not in seen:
                seen.add(remarks)
                lines += [indent + remark for remark in remarks[1:]]
        lines += [
            *(f"note: {note}" for note in plan["notes"]),
            f"predicted: {figure_text(plan['predicted_seconds'], plan['evidence'])}; {so_far}",
            f"transfers: {len(transfers)}, {size_text(sum(action['bytes'] for action in transfers))}",
            "peak memory: "
            + (", ".join(f"{size_text(size)} on {on}" for on, size in plan["peak_bytes"].items()) or "0 B"),
        ]
        return cls("\n".join(lines))


def _row(action: dict[str, Any]) -> tuple[str, ...]:
    figure = duration_text(action["predicted_seconds"]), action["basis"]
    if "group" not in action:
        return "", "transfer", size_text(action["bytes"]), f"{action['source']} to {action['target']}", *figure, ""
    result = f"{action['dtype']}{action['shape']}"
    return _ranges(action["steps"]), action["group"], result, action["backend"], *figure, action["variant"]


def _remarks(kernel: dict[str, Any]) -> Iterator[str]:
    """The lines under a kernel's row."""
    others = [
        f"{each['variant'] if each['backend'] == kernel['backend'] else each['backend']} "
        + figure_text(each["predicted_seconds"], each["basis"])
        for each in kernel["alternatives"]
    ]
    if others:
        yield f"or {', '.join(others)}"
    if any(each["predicted_seconds"] < kernel["predicted_seconds"] for each in kernel["alternatives"]):
        yield f"why: {kernel['reason']}"
    yield from (f"note: {note}" for note in kernel["notes"])


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)
