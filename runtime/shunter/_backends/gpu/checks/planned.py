"""The builds that a plan launches, and for each a few small launches of that very build.

A small call would not do: large calls have builds of their own, and their later passes use further kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shunter._backends.gpu import matmul
from shunter._backends.gpu.checks import dense_cases, line_cases
from shunter._backends.gpu.checks.cases import (
    FORMULAS,
    Case,
    call_of,
    fold_of,
)
from shunter._backends.gpu.checks.samples import Sample
from shunter._backends.gpu.checks.verdicts import Build
from shunter._backends.gpu.device import GpuDevice, GpuInfo
from shunter._backends.gpu.launch import PlannedKernel
from shunter._backends.gpu.plan import Plan, Use
from shunter._backends.interface import Kernel, KernelError
from shunter._layout import Layout

# Kernels that hand each other data in a form of their own, and so give an answer only together.
_TEAMS = _SELECTION, _ATTENTION = ("leaders", "select", "sort", "merge", "pick"), ("attention", "attention_finish")


@dataclass(frozen=True, slots=True)
class Origin:
    """The real call's plan, and what it is launched with."""

    device: GpuDevice
    plan: Plan
    multiplier: matmul.Multiplier | None
    driver: str  # with the version of a vendor's library
    cache_dir: Path | None


def builds_of(origin: Origin) -> list[Build]:
    teams = dict.fromkeys(_team_of(use, origin.plan) for use in origin.plan.uses)
    # Those that stand alone come first, since a team's samples may need them too.
    return [_PlannedBuild(origin, team) for team in sorted(teams, key=len)]


def _team_of(use: Use, plan: Plan) -> tuple[Use, ...]:
    """The use; and if its kernel is in a team, one build of each of the others that work on the same call."""
    team = next((team for team in _TEAMS if use.kernel in team), None)
    if not team:
        return (use,)

    def form(use: Use) -> tuple[Any, bool]:
        return plan.uses[use].constants, use.is_specialized

    mates = [x for x, task in plan.uses.items() if x.kernel in team and task.call is plan.uses[use].call]
    forms = {other.kernel: form(other) for other in [*reversed(mates), use]}
    return tuple(other for other in mates if forms[other.kernel] == form(other))


class _SamplePlan(Plan):
    def __init__(self, info: GpuInfo, layouts: Sequence[Layout], uses: Sequence[Use]) -> None:
        super().__init__(info, layouts)
        self._specialized = {use.kernel for use in uses if use.is_specialized}

    def specializes(self, kernel: str, size: int) -> bool:
        return kernel in self._specialized


class _PlannedBuild(Build):
    def __init__(self, origin: Origin, uses: tuple[Use, ...]) -> None:
        self._origin, self._uses, self.key = origin, uses, frozenset(uses)
        self._tasks = {use.kernel: origin.plan.uses[use] for use in uses}

    @property
    def name(self) -> str:
        task = next(iter(self._tasks.values()))
        kernel = "+".join(self._tasks)
        if task.kernel == "map":
            kernel += f" {FORMULAS[task.opcode]}"
        elif fold := fold_of(task):
            kernel += f" {fold.name.lower().replace('_', ' ')}"
        if task.fusion:
            kernel += f" with {'+'.join(each.kernel for each in task.fusion.program if each.inputs) or 'no op'}"
        notes = [f"{name.lower()}={value}" for name, value in (task.constants or {}).items() if "TILE" in name]
        if not task.fusion and any(use.is_specialized for use in self._uses):
            notes.append("for large calls")
        dtypes = dict.fromkeys(x.dtype.name for x in task.operands[:2] + task.operands[3:] if x)  # type: ignore[operator]
        return f"{kernel} ({', '.join([*dtypes, *notes])})"

    def recipe(self) -> Sequence[str]:
        recipes = []
        for use in self._uses:
            code = self._origin.device.recipe_of(use.spec) if use.spec else [self._origin.driver]
            recipes.append(repr((use.kernel, use.dtypes, use.opcode, *code)))
        return sorted(recipes)

    def load(self) -> None:
        for use in self._uses:
            if use.spec:
                self._origin.device.kernel(use.spec, self._origin.cache_dir)

    def cases(self) -> Iterator[tuple[Sample, Kernel]]:
        device, unchecked = self._origin.device, set(self._uses)
        for sample, add_launches in self._samples():
            plan = _SamplePlan(device.info, sample.layouts, self._uses)
            add_launches(plan)
            unchecked -= plan.uses.keys()
            yield sample, PlannedKernel(device, plan, self._origin.cache_dir)
        if unchecked:
            raise KernelError("no sample launches it, so it cannot be checked")

    def _samples(self) -> Iterator[Case]:
        origin, (task, *_) = self._origin, self._tasks.values()
        if task.kernel in _SELECTION:
            return line_cases.selections(self._tasks, origin.plan.group_size)
        if task.kernel in _ATTENTION:
            return dense_cases.attentions(self._tasks["attention"])
        if task.kernel == "map":
            return dense_cases.maps(task)
        if task.kernel == "chain":
            return dense_cases.chains(task)
        if task.kernel == "fold":
            return line_cases.folds(task, origin.plan.group_size)
        if task.kernel == "scan":
            return line_cases.scans(task, origin.plan.group_size)
        if task.kernel == "take":
            return dense_cases.takes(task)
        if task.kernel == "scatter":
            return line_cases.scatters(task)
        if task.kernel == "quantized_matvec":
            return dense_cases.quantized_products(task, origin.plan.group_size)
        if task.kernel == "arg_fold":
            return line_cases.arg_folds(task, origin.plan.group_size)
        if task.kernel == "softmax":
            return line_cases.softmaxes(task, origin.plan.group_size)
        if task.kernel == "norm":
            return line_cases.norms(call_of(task), origin.plan.group_size)
        assert task.constants or origin.multiplier, f"{task.kernel} has no samples"
        return dense_cases.products(task, origin.multiplier)
