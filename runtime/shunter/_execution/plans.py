"""A graph's plans. It is scheduled once over its named sizes.

On the CPU one plan serves all of their values, and on a GPU those of one bucket.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._backends.interface import HOST
from shunter._dtypes import Array
from shunter._errors import ArgumentError, BackendUnavailableError, DTypeError, LimitError, ShunterError
from shunter._execution.binding import CannotReplayError, ChooseAgainError
from shunter._execution.cuts import CutGraph, Segment
from shunter._execution.derived import Derived, SourceChangedError
from shunter._execution.plan import DevicePlan, NativePlan, PlacedPlan, Plan, Sizes
from shunter._execution.planner import Arrangement, Planner
from shunter._execution.recent import Recent
from shunter._execution.sequences import Variables, any_layout, guards_for_dense, write_sequence
from shunter._execution.tensors import as_it_is, copy_in
from shunter._graph import Graph, Literal
from shunter._graph.aliasing import written_sources
from shunter._layout import Layout, dense, strided
from shunter._memory.foreign import guest_of
from shunter._native import Handle, plan_key
from shunter._ops.base import Op
from shunter._scheduling import Schedule
from shunter._scheduling.derived import split_derived
from shunter._scheduling.filling import Filler
from shunter._scheduling.lowering import schedule
from shunter._sizes import Case, Size, Values, equal, named

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_MOST_CASES = 16  # of one graph, for one kind of layouts


@dataclass(frozen=True, slots=True)
class _Scheduled:
    schedule: Schedule
    constants: list[Handle]
    guards: Sequence[Size]
    derived: Derived | None

    def held(self, tensors: list[Handle]) -> list[Handle]:
        return self.constants + (self.derived.peek(tensors) if self.derived else [])


class Plans:
    """A run's tensors are the graph's inputs, in their declared dtypes, and then its refs."""

    def __init__(self, engine: Engine, graph: Graph, gives_rules: bool = False) -> None:
        """With `gives_rules`, native code may run its sequences without looking for their plan first."""
        self.engine, self.graph, self._gives_rules = engine, graph, gives_rules
        self.default_sizes = tuple(graph.sizes.values())
        self.written = written_sources(graph)
        self.cut = CutGraph(engine, graph, partial(Plans, engine)) if graph.first_cut else None
        self._varying = [at for at, x in enumerate(graph.inputs.values()) if Size in map(type, x.shape)]
        self._variables, self._input_guards = _variables_of(graph, self._varying)
        self._names_in = partial(_names_in, self._variables)
        self._schedules: Recent[list[_Scheduled]] = Recent()
        self._plans: Recent[list[Plan]] = Recent()
        self._selectors_by_bucket: set[str] = set()  # under which a GPU has had all of it; such plans are many
        self._moves_weights = False
        literals = (x for step in graph.steps for x in step.arguments if isinstance(x, Literal))
        self._literals: dict[int, Handle | None] = {id(x.array): None for x in literals}  # shared by all schedules

    def run(self, tensors: list[Handle], sizes: Sizes = ()) -> list[Handle]:
        sizes = sizes or self.default_sizes
        for at in self.written:
            if not tensors[at]._storage.writable or tensors[at]._layout.may_overlap:
                name = [*self.graph.inputs, *self.graph.refs][at]
                raise ArgumentError(f"the pipeline writes to {name!r}, which is read-only or shows an element twice")
        if self.cut:
            self._check_dtypes(tensors)
            return self.cut.run(tensors, sizes)
        can_replay = keeps = True
        while True:
            plan = self.find(tensors, sizes, keeps=keeps)
            try:
                return (plan if can_replay else self._fallback_of(plan, tensors, sizes)).run(tensors, sizes)
            except CannotReplayError:
                can_replay = False
            except (SourceChangedError, LimitError):
                # A plan that computes everything itself reads one version, and frees each value once it is used.
                if not plan.derived:
                    raise
                keeps = False
            except ChooseAgainError:
                plan.is_stale = True
            except BackendUnavailableError:
                # What was lost with a device can be computed again elsewhere.
                if self.written or not plan.has_lost_a_device():
                    raise
                plan.is_stale = True

    def find(self, tensors: list[Handle], sizes: Sizes, waits_for_drivers: bool = False, keeps: bool = True) -> Plan:
        """For a graph without cuts. Without `keeps`, no value is derived."""
        plan = self._find(tensors, sizes, waits_for_drivers, keeps)
        if plan.derived and plan.derived.obstacle(tensors):
            return self._find(tensors, sizes, waits_for_drivers, False)
        return plan

    def derived(self, tensors: list[Handle], sizes: Sizes) -> Derived | None:
        """What it would keep, unless something is in the way."""
        return self._scheduled_for(tensors, sizes, True)[0].derived

    def _find(self, tensors: list[Handle], sizes: Sizes, waits_for_drivers: bool, keeps: bool) -> Plan:
        engine, hardware = self.engine, self.engine.hardware
        engine.check_open()
        guest = guest_of(x._storage for x in tensors) if hardware.guests else None
        selector, has_drivers = engine.selector.get(), bool(hardware.drivers.found)
        buckets = sizes if selector in self._selectors_by_bucket else None
        key: Hashable = plan_key(tensors, self._varying, has_drivers, buckets), selector, guest, keeps
        for plan in self._plans.get(key) or ():
            if not self._variables.names or plan.covers(tensors, sizes):
                if self._holds(plan, tensors, sizes):
                    return plan
                plan.is_stale = True
        exact_key = key, tuple([tensors[at]._layout for at in self._varying]), sizes
        for plan in self._plans.get(exact_key) or ():
            if self._holds(plan, tensors, sizes):
                return plan
        scheduled, filled, given = self._scheduled_for(tensors, sizes, keeps)
        plan = self._new_plan(scheduled, filled, given, sizes, waits_for_drivers)
        if isinstance(plan, DevicePlan) and not plan.is_exact:
            self._selectors_by_bucket.add(selector)
            key = plan_key(tensors, self._varying, has_drivers, sizes), selector, guest, keeps
        if plan.is_exact and self._variables.names:
            self._plans.put(exact_key, [plan])
        else:
            others = [each for each in self._plans.get(key) or () if not each.is_stale]
            self._plans.put(key, [plan, *others][:_MOST_CASES])
        return plan

    def first_part(self, tensors: list[Handle], sizes: Sizes) -> tuple[Plans, list[Handle], Sizes] | None:
        """What can be planned before anything has run: all of it, or the steps before the first cut, if any."""
        if not self.cut:
            return self, tensors, sizes
        self._check_dtypes(tensors)
        known, first = self.cut.at_first(tensors, sizes), self.cut.top.stages[0].work
        return first.call(*known) if isinstance(first, Segment) else None

    def find_placed(self, tensors: list[Handle], sizes: Sizes) -> PlacedPlan:
        """What a run would do, with each kernel chosen for these very sizes."""
        self.engine.packer.finish()
        return self._placed(self.find(tensors, sizes, waits_for_drivers=True), tensors, sizes)

    def _fallback_of(self, plan: Plan, tensors: list[Handle], sizes: Sizes) -> Plan:
        """One that can run kernel by kernel. It is kept for as long as `plan` is used."""
        key = plan, tuple(tensors[at]._layout for at in self._varying), sizes
        return (self._plans.get(key) or self._plans.put(key, [self._placed(plan, tensors, sizes)]))[0]

    def _placed(self, plan: Plan, tensors: list[Handle], sizes: Sizes) -> PlacedPlan:
        if isinstance(plan, PlacedPlan):
            return plan
        _, filled, given = self._scheduled_for(tensors, sizes, plan.derived is not None)
        planner = self._planner(filled, given)
        if isinstance(plan, DevicePlan):
            arrangement = planner.arrange(False, False)
        else:
            arrangement = planner.all_on(self.engine.hardware.host, plan.arrangement.reason)
        return PlacedPlan(self.engine, arrangement, filled, given, plan.derived)

    def _holds(self, plan: Plan, tensors: list[Handle], sizes: Sizes) -> bool:
        if plan.runs >= plan.arrangement.runs_until_moving and not plan.is_stale:
            self._moves_weights = True
            return False
        return plan.still_holds(tensors, sizes)

    def _new_plan(
        self, scheduled: _Scheduled, filled: Schedule, given: dict[int, Handle], sizes: Sizes, waits_for_drivers: bool
    ) -> Plan:
        engine, tensors = self.engine, list(given.values())[: len(given) - len(filled.held)]
        arrangement, self._moves_weights = (
            self._planner(filled, given).arrange(self._moves_weights, waits_for_drivers),
            False,
        )
        is_at_home = all(x._storage.is_on_host or not x._storage.copies for x in tensors)
        if is_at_home and len(arrangement.tasks) == len(filled.nodes) and all(x.is_native for x in arrangement.tasks):
            plan = self._native_plan(scheduled, arrangement, tensors, sizes)
            if plan.covers(tensors, sizes):  # Its formulas may overflow, where Python's integers do not.
                return plan
        gpus = {task.gpu for task in arrangement.tasks}
        if len(gpus) == 1 and None not in gpus and len(arrangement.tasks) == len(filled.nodes):
            plan = self._device_plan(scheduled, filled, arrangement, tensors, sizes)
            if plan.covers(tensors, sizes):
                return plan
        return PlacedPlan(engine, arrangement, filled, given, scheduled.derived)

    def _guards_of(self, scheduled: _Scheduled, tensors: list[Handle]) -> list[int]:
        guards: list[int] = [*self._input_guards, *self.graph.requires, *scheduled.guards]
        for at in (at for at in self._varying if self._gives_rules and tensors[at]._layout.is_dense):
            declared = list(self.graph.inputs.values())[at]
            strides = any_layout(at, declared.dtype, len(declared.shape)).strides
            guards += guards_for_dense(strided(declared.dtype, declared.shape, strides))
        return guards

    def _device_plan(
        self, scheduled: _Scheduled, filled: Schedule, arrangement: Arrangement, tensors: list[Handle], sizes: Sizes
    ) -> Plan:
        from shunter._execution.device_sequences import DeviceSequence, Example

        engine, made, bindings = (
            self.engine,
            scheduled.schedule,
            {task.node: task.binding for task in arrangement.tasks},
        )
        nodes = [(node, bindings[own]) for node, own in zip(made.nodes, filled.nodes, strict=True)]
        sources = [*range(len(tensors)), *made.held]
        scalars = {at for at, x in zip(sources, tensors + scheduled.held(tensors), strict=True) if not x._layout.rank}
        is_exact = engine.plans_exactly(any(len(task.site.bindings) > 1 for task in arrangement.tasks))
        example = Example(
            self._variables, self._names_in(tensors, sizes), self._guards_of(scheduled, tensors), is_exact
        )
        sequence = DeviceSequence(engine, nodes, sources, scalars, made.outputs, example)
        plan = DevicePlan(engine, arrangement, scheduled.constants, scheduled.derived, sequence)
        plan.is_exact = is_exact
        return plan

    def _native_plan(
        self, scheduled: _Scheduled, arrangement: Arrangement, tensors: list[Handle], sizes: Sizes
    ) -> Plan:
        engine, made, selector = self.engine, scheduled.schedule, self.engine.selector.get()
        families = [engine.families.find(node.call, node.backend or selector, planned=True) for node in made.nodes]
        nodes = [(node, family) for node, family in zip(made.nodes, families, strict=True) if family]
        guards = self._guards_of(scheduled, tensors)
        may_leave = any(family.may_leave for _, family in nodes)
        if may_leave:  # A larger call is placed afresh, since a card may be quicker there.
            own = {str(size) for x in self.graph.inputs.values() for size in x.shape} | {*self.graph.sizes}
            values = self._names_in(tensors, sizes)
            guards += (named(name) <= 1 << max(0, values[name] - 1).bit_length() for name in own & values.keys())
        sources = [*range(len(tensors)), *made.held]
        sequence = write_sequence(nodes, sources, made.outputs, self._variables, guards)
        plan = NativePlan(engine, arrangement, made, scheduled.constants, scheduled.derived, sequence, self._names_in)
        plan.is_exact = may_leave and engine.dispatcher.follows_rule  # or its device would depend on earlier calls
        return plan

    def _planner(self, filled: Schedule, given: dict[int, Handle]) -> Planner:
        lasting = given.keys() - range(len(self.graph.inputs))
        return Planner(self.engine, filled, given, lasting, self.engine.selector.get())

    def _scheduled_for(
        self, tensors: list[Handle], sizes: Sizes, keeps: bool
    ) -> tuple[_Scheduled, Schedule, dict[int, Handle]]:
        """The schedule, the same with this call's sizes, and the tensors of the buffers that no node fills."""
        actual = [x._layout for x in tensors]
        self._check_dtypes(tensors)
        own_sizes = self.graph.sizes_in_call([x.shape for x in actual], sizes)
        names, layouts = self._names_in(tensors, sizes), self._general(actual)
        known, values = self._schedules.get((layouts, keeps)) or [], Values(names)
        try:
            scheduled = next((each for each in known if all(map(values.fill, each.guards))), None)
            if not scheduled:
                scheduled = self._schedule(layouts, names, keeps)
                self._schedules.put((layouts, keeps), [scheduled, *known][:_MOST_CASES])
            filled = Filler(names).schedule(scheduled.schedule)
        except ShunterError:
            if names:  # This raises the same with numbers, which say more than names.
                schedule(self.graph, actual, own_sizes, self.evaluate)
            raise
        held = dict(zip(filled.held, scheduled.held(tensors), strict=True))
        return scheduled, filled, dict(enumerate(tensors)) | held

    def _schedule(self, layouts: Sequence[Layout], names: dict[str, int], keeps: bool) -> _Scheduled:
        keeps = keeps and bool(self.graph.inputs) and not self.written
        resident = range(len(self.graph.inputs), len(layouts)) if keeps else range(0)
        with Case(names).entered() as case:
            made = schedule(self.graph, layouts, None, self.evaluate, resident)
        made, recipes = split_derived(made, resident) if resident else (made, [])
        constants = {buffer: self._constant(array) for buffer, array in made.constants.items()}
        derived = Derived(self.engine, recipes, constants) if recipes else None
        return _Scheduled(made, list(constants.values()), list(case.guards), derived)

    def _check_dtypes(self, tensors: list[Handle]) -> None:
        for (name, declared), x in zip(self.graph.inputs.items(), tensors, strict=False):
            if x._layout.dtype != declared.dtype:
                raise DTypeError(f"input {name!r} is {x._layout.dtype}, but the pipeline takes {declared}; use astype")

    def _general(self, actual: Sequence[Layout]) -> tuple[Layout, ...]:
        """With names for the sizes that vary, and for the strides of such an input unless it is dense."""
        layouts, declared = list(actual), list(self.graph.inputs.values())
        for at in self._varying:
            dtype, shape = declared[at].dtype, declared[at].shape
            strides = any_layout(at, dtype, len(shape)).strides
            layouts[at] = dense(dtype, shape) if actual[at].is_dense else strided(dtype, shape, strides)
        return tuple(layouts)

    def _constant(self, array: Array) -> Handle:
        tensor = self._literals.get(id(array))
        if tensor is None:
            tensor = copy_in(self.engine, array)
            tensor._storage.uses = 1  # it never changes, so it is worth packing at once
            if id(array) in self._literals:
                self._literals[id(array)] = tensor
        return tensor

    def evaluate(self, op: Op, arrays: Sequence[Array | np.generic], settled: tuple[Any, ...]) -> list[Array]:
        engine = self.engine
        results = engine.run(op, tuple(as_it_is(engine, np.asarray(x)) for x in arrays), settled, HOST)
        return [engine.memory.read(x) for x in (results if isinstance(results, tuple) else (results,))]


def _variables_of(graph: Graph, varying: Sequence[int]) -> tuple[Variables, list[int]]:
    """A name takes its value from the first axis that has it. Guards hold the other axes to what is declared."""
    names: dict[str, None] = {}
    guards = []
    for at, declared in ((at, x) for at, x in enumerate(graph.inputs.values()) if at in varying):
        given = any_layout(at, declared.dtype, len(declared.shape))
        for wanted, own in zip(declared.shape, given.shape, strict=True):
            if isinstance(wanted, Size) and str(wanted) not in names:
                names[str(wanted)] = None
            else:
                names[str(own)] = None
                guards.append(equal(own, wanted))
        names |= dict.fromkeys(map(str, given.strides))
    return Variables(varying, [*names, *graph.sizes]), guards


def _names_in(variables: Variables, tensors: list[Handle], sizes: Sizes) -> dict[str, int]:
    layouts = (tensors[at]._layout for at in variables.positions)
    values = [*(size for x in layouts for size in (*x.shape, *x.strides)), *sizes]
    return dict(zip(variables.names, values, strict=True))
