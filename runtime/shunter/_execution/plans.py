"""A graph's plans, made once for each set of layouts and kept in a bounded cache; and their executor."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from shunter._backends.in_flight import setting_aside
from shunter._backends.interface import HOST, DeviceError, DeviceFullError, KernelError
from shunter._dtypes import Array
from shunter._errors import BackendUnavailableError, DTypeError
from shunter._execution.assembly import assemble
from shunter._execution.binding import REVIEW_SECONDS, REVIEW_SECONDS_WHILE_TUNING, ChooseAgainError
from shunter._execution.operands import copy_in, to_operands
from shunter._execution.planner import Arrangement, Planner
from shunter._graph import Graph, Literal
from shunter._layout import Layout
from shunter._memory.foreign import guest_of
from shunter._native import Handle, states_of
from shunter._ops.base import Op
from shunter._scheduling import Schedule
from shunter._scheduling.lowering import schedule

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

MOST_PLANS = 128
_MOST_REVIEW_SHARE = 0.01  # of the time between reviews
_DRIFT = 1.25
_Item = TypeVar("_Item")


class Recent(Generic[_Item]):
    """Forgets the item that has gone unused for longest. Threads may race, and at worst make an item twice."""

    def __init__(self) -> None:
        self._items: dict[Hashable, _Item] = {}

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Hashable) -> _Item | None:
        if len(self._items) < MOST_PLANS:
            return self._items.get(key)
        item = self._items.pop(key, None)
        return None if item is None else self.put(key, item)

    def put(self, key: Hashable, item: _Item) -> _Item:
        self._items[key] = item
        for oldest in list(self._items)[:-MOST_PLANS] if len(self._items) > MOST_PLANS else ():
            self._items.pop(oldest, None)
        return item


@dataclass(frozen=True, slots=True)
class _Scheduled:
    schedule: Schedule
    constants: list[Handle]


class Plan:
    def __init__(self, engine: Engine, scheduled: _Scheduled, tensors: dict[int, Handle], arrangement: Arrangement):
        self.arrangement = arrangement
        self.assembly = assemble(arrangement.tasks, tensors, scheduled.schedule.outputs, engine.hardware.host)
        self.is_stale = False
        self.runs = 0
        self._rest: list[Any] = [*scheduled.constants, *[None] * (self.assembly.slot_count - len(tensors))]
        self._tasks = list({task.binding: task for task in arrangement.tasks}.values())
        self._profile_epoch = -1
        self._drivers_seen = engine.hardware.drivers.found
        self._review_at = 0
        # Native kernels do not count the uses of their weights, and a second use is what has those packed.
        slots = {buffer: slot for slot, buffer in enumerate(tensors)}
        nodes = (task.node for task in arrangement.tasks if task.binding.kernel.program)
        weights = {node.inputs[node.call.op.weights].buffer for node in nodes if node.call.op.weights >= 0}
        self._unpacked = [slots[buffer] for buffer in weights & slots.keys() if not tensors[buffer]._storage.reused]

    def run(self, engine: Engine, tensors: list[Handle]) -> list[Handle]:
        if not self.runs:
            self._check_kernels(engine)
        if self._profile_epoch != engine.profile_epoch:
            self._profile_epoch = engine.profile_epoch
            for task in self._tasks:
                engine.enter_in_profile(task.binding, [])
        for slot in self._unpacked:
            (tensors[slot] if slot < len(tensors) else self._rest[slot - len(tensors)])._storage.uses += 1
        outputs = self.assembly.run(engine, tensors, self._rest)
        self.runs += 1
        return outputs

    def _check_kernels(self, engine: Engine) -> None:
        """All before any runs, or the work so far would be done again for each one that is set aside."""
        is_sound = True
        for task in self._tasks:
            try:
                with setting_aside(task.device):
                    task.binding.kernel.prepare()
            except DeviceFullError:
                continue  # its launch evicts for it
            except DeviceError:
                is_sound = False
            except KernelError as error:
                engine.sites.set_aside(task.site, task.binding, error)
                is_sound = False
        if not is_sound:
            raise ChooseAgainError

    def has_lost_a_device(self, engine: Engine) -> bool:
        return not all(engine.sites.is_current(task.site) for task in self._tasks)

    def still_holds(self, engine: Engine) -> bool:
        """Now and then, this gives the tuner its turn and sees whether it has found anything better."""
        if self.is_stale or self._drivers_seen is not engine.hardware.drivers.found:
            return False
        clock = engine.clock
        if (start := clock.now()) < self._review_at or not self._review_at:
            self._review_at = self._review_at or start + clock.ticks(REVIEW_SECONDS_WHILE_TUNING)
            return True
        tuning = False
        for task in self._tasks:
            site, rivals = task.site, list(task.site.bindings.values())
            before = [binding.predicted_seconds for binding in rivals]
            engine.sites.review(site, engine.busy_ticks)
            tuning |= any(site.bindings[device].choice.untried for device in engine.sites.hopeful(site))
            self.is_stale |= site.bindings[task.device] is not task.binding
            if len(rivals) > 1:
                now = [task.binding.expected_seconds(clock), *(b.predicted_seconds for b in site.bindings.values())]
                pairs = zip(now, [task.seconds, *before], strict=True)
                self.is_stale |= any(not old / _DRIFT <= new <= old * _DRIFT for new, old in pairs)
        self._profile_epoch = -1  # reasons change with measurements
        pause = clock.ticks(REVIEW_SECONDS_WHILE_TUNING if tuning else REVIEW_SECONDS)
        self._review_at = clock.now() + (
            pause if tuning else max(pause, int((clock.now() - start) / _MOST_REVIEW_SHARE))
        )
        return not self.is_stale and not self.has_lost_a_device(engine)


class Plans:
    """A run's tensors are the graph's inputs, in their declared dtypes, and then its refs."""

    def __init__(self, engine: Engine, graph: Graph) -> None:
        self.engine, self.graph = engine, graph
        self._schedules: Recent[_Scheduled] = Recent()
        self._plans: Recent[Plan] = Recent()
        self._moves_weights = False
        literals = (x for step in graph.steps for x in step.arguments if isinstance(x, Literal))
        self._literals: dict[int, Handle | None] = {id(x.array): None for x in literals}  # shared by all schedules

    def run(self, tensors: list[Handle]) -> list[Handle]:
        while True:
            plan = self.find(tensors)
            try:
                return plan.run(self.engine, tensors)
            except ChooseAgainError:
                plan.is_stale = True
            except BackendUnavailableError:
                # What was lost with a device can be computed again elsewhere.
                if not plan.has_lost_a_device(self.engine):
                    raise
                plan.is_stale = True

    def find(self, tensors: list[Handle], patient: bool = False) -> Plan:
        engine = self.engine
        engine.check_open()
        layouts = tuple([x._layout for x in tensors])
        guest = guest_of(x._storage for x in tensors) if engine.hardware.guests else None
        key = layouts, states_of(tensors), engine.selector.get(), guest
        plan = self._plans.get(key)
        if plan and plan.runs >= plan.arrangement.runs_until_moving:
            self._moves_weights = True
        elif plan and plan.still_holds(engine):
            return plan
        scheduled = self._schedules.get(layouts) or self._schedules.put(layouts, self._schedule(layouts))
        constants = dict(zip(scheduled.schedule.constants, scheduled.constants, strict=True))
        given = dict(enumerate(tensors)) | constants
        lasting = {*range(len(self.graph.inputs), len(tensors)), *constants}
        planner = Planner(engine, scheduled.schedule, given, lasting, key[2])
        arrangement, self._moves_weights = planner.arrange(self._moves_weights, patient), False
        return self._plans.put(key, Plan(engine, scheduled, given, arrangement))

    def _schedule(self, layouts: Sequence[Layout]) -> _Scheduled:
        for (name, declared), layout in zip(self.graph.inputs.items(), layouts, strict=False):
            if layout.dtype != declared.dtype:
                raise DTypeError(f"input {name!r} is {layout.dtype}, but the pipeline takes {declared}; use astype")
        made = schedule(self.graph, layouts, self.graph.sizes_in_call([x.shape for x in layouts]), self.evaluate)
        return _Scheduled(made, [self._constant(array) for array in made.constants.values()])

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
        results = engine.run(op, to_operands(engine, op, tuple(map(np.asarray, arrays))), settled, HOST)
        return [engine.memory.read(x) for x in (results if isinstance(results, tuple) else (results,))]
