"""A graph's plan: what is run, and a look now and then at whether it is still the best."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shunter._backends.in_flight import setting_aside
from shunter._backends.interface import HOST, DeviceError, DeviceFullError, KernelError
from shunter._execution.actions import run_sequence
from shunter._execution.assembly import assemble
from shunter._execution.binding import REVIEW_SECONDS, REVIEW_SECONDS_WHILE_TUNING, ChooseAgainError, Site
from shunter._execution.derived import Derived
from shunter._execution.planner import Arrangement, Planner
from shunter._layout import Layout
from shunter._native import Handle, KernelSequence
from shunter._scheduling import Node, Schedule
from shunter._scheduling.filling import Filler

if TYPE_CHECKING:
    from shunter._execution.device_sequences import DeviceSequence
    from shunter._execution.engine import Engine

_MOST_REVIEW_SHARE = 0.01  # of the time between reviews
_USUAL_REVIEW_SECONDS = 0.0003  # for each kernel that is unlike the others
_DRIFT = 1.25

Sizes = tuple[int, ...]  # the values of a graph's declared sizes


class Forecast(NamedTuple):
    outputs: Sequence[Layout]
    host_bytes: int  # at the peak
    seconds: float
    seconds_by_backend: Mapping[str, float]


class Plan(ABC):
    """Its methods take the graph's inputs and refs."""

    is_exact = True  # whether it is kept only for the sizes that it was made for

    def __init__(
        self, engine: Engine, arrangement: Arrangement, constants: list[Handle], derived: Derived | None
    ) -> None:
        self.arrangement = arrangement  # for the call that it was made in
        self.is_stale = False
        self.runs = 0
        self._engine, self.constants, self.derived = engine, constants, derived
        self._tasks = list({task.binding: task for task in arrangement.tasks}.values())
        self.has_rivals = any(len(task.site.bindings) > 1 for task in self._tasks)
        self._drivers_seen = engine.hardware.drivers.found
        self.review_at = 0  # on the clock, once it is in use
        self._ticks_to_repay = 0  # the time of which the last review was the allowed share
        self._adopt()

    def covers(self, tensors: list[Handle], sizes: Sizes) -> bool:
        return True

    def held(self, tensors: list[Handle]) -> list[Handle]:
        """For planning, a tensor for each of the schedule's `held` buffers."""
        return self.constants + self.derived.peek(tensors) if self.derived else self.constants

    def forecast(self, tensors: list[Handle], sizes: Sizes) -> Forecast:
        own = self._forecast(tensors, sizes)
        if not self.derived:
            return own
        size, seconds = self.derived.cost(tensors)
        return own._replace(host_bytes=own.host_bytes + size, seconds=own.seconds + seconds)

    @abstractmethod
    def _forecast(self, tensors: list[Handle], sizes: Sizes) -> Forecast: ...

    @abstractmethod
    def _run(self, tensors: list[Handle], held: list[Handle], sizes: Sizes) -> list[Handle]: ...

    def run(self, tensors: list[Handle], sizes: Sizes) -> list[Handle]:
        if self._profile_epoch != self._engine.profile_epoch:
            self._adopt()
        if self.derived:
            outputs = self.derived.use(tensors, lambda values: self._run(tensors, self.constants + values, sizes))
        else:
            outputs = self._run(tensors, self.constants, sizes)
        self.runs += 1
        return outputs

    def _seconds_by_backend(self) -> dict[str, float]:
        seconds = defaultdict[str, float](float)
        for task in self.arrangement.tasks:
            seconds[task.binding.choice.winner.backend.name] += task.seconds
        return seconds

    def _adopt(self) -> None:
        self._profile_epoch = self._engine.profile_epoch
        for task in self._tasks:
            self._engine.enter_in_profile(task.binding, [])
            if task.is_native:
                self._engine.families.adopt(task.site, task.binding)

    def _check_kernels(self) -> None:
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
                self._engine.sites.set_aside(task.site, task.binding, error)
                is_sound = False
        if not is_sound:
            raise ChooseAgainError

    def has_lost_a_device(self) -> bool:
        return not all(self._engine.sites.is_current(task.site) for task in self._tasks)

    def still_holds(self, tensors: list[Handle], sizes: Sizes) -> bool:
        """Now and then, this gives the tuner its turn and sees whether it has found anything better."""
        if self.is_stale or self._drivers_seen is not self._engine.hardware.drivers.found:
            return False
        clock = self._engine.clock
        if (start := clock.now()) < self.review_at or not self.review_at:
            self.review_at = self.review_at or start + clock.ticks(REVIEW_SECONDS_WHILE_TUNING)
            return True
        if not self._is_worth_reviewing():
            return True
        is_tuning = self._review(tensors, sizes)
        pause = clock.ticks(REVIEW_SECONDS_WHILE_TUNING if is_tuning else REVIEW_SECONDS)
        self._ticks_to_repay = int((clock.now() - start) / _MOST_REVIEW_SHARE)
        self.review_at = clock.now() + max(pause, self._ticks_to_repay)
        return not self.is_stale and not self.has_lost_a_device()

    def _is_worth_reviewing(self) -> bool:
        return True

    def _review(self, tensors: list[Handle], sizes: Sizes) -> bool:
        """Marks it stale if it should be placed again. Gives whether the tuner has work left on it."""
        clock, is_tuning = self._engine.clock, False
        for task in self._tasks:
            site, rivals = task.site, list(task.site.bindings.values())
            before = [binding.predicted_seconds for binding in rivals]
            is_tuning |= self._review_site(site)
            self.is_stale |= site.bindings[task.device] is not task.binding
            if len(rivals) > 1:
                now = [task.binding.expected_seconds(clock), *(b.predicted_seconds for b in site.bindings.values())]
                pairs = zip(now, [task.seconds, *before], strict=True)
                self.is_stale |= any(not old / _DRIFT <= new <= old * _DRIFT for new, old in pairs)
        self._profile_epoch = -1  # reasons change with measurements
        return is_tuning

    def _review_site(self, site: Site) -> bool:
        sites = self._engine.sites
        sites.review(site, self._engine.busy_ticks)
        return any(site.bindings[device].choice.untried for device in sites.devices_to_measure(site))


class PlacedPlan(Plan):
    """For one set of sizes, on any devices. Python issues its actions one by one."""

    def __init__(
        self,
        engine: Engine,
        arrangement: Arrangement,
        schedule: Schedule,
        given: dict[int, Handle],
        derived: Derived | None,
    ) -> None:
        super().__init__(engine, arrangement, [given[buffer] for buffer in schedule.constants], derived)
        self.schedule = schedule
        self.assembly = assemble(engine, arrangement.tasks, given, schedule.outputs)
        self._unfilled: list[Any] = [None] * (self.assembly.slot_count - len(given))

    def _forecast(self, tensors: list[Handle], sizes: Sizes) -> Forecast:
        outputs = [x.layout for _, x in self.assembly.outputs]
        return Forecast(
            outputs, self.assembly.peak_bytes.get(HOST, 0), self.arrangement.seconds, self._seconds_by_backend()
        )

    def _run(self, tensors: list[Handle], held: list[Handle], sizes: Sizes) -> list[Handle]:
        if not self.runs:
            self._check_kernels()
        return self.assembly.run(self._engine, tensors, held + self._unfilled)


class DevicePlan(Plan):
    """All on one GPU, as one submission, for the sizes in its buckets that meet its guards."""

    def __init__(
        self,
        engine: Engine,
        arrangement: Arrangement,
        constants: list[Handle],
        derived: Derived | None,
        sequence: DeviceSequence,
    ) -> None:
        super().__init__(engine, arrangement, constants, derived)
        self.sequence = sequence

    def covers(self, tensors: list[Handle], sizes: Sizes) -> bool:
        return self.sequence.native.covers(tensors, sizes)

    def _forecast(self, tensors: list[Handle], sizes: Sizes) -> Forecast:
        outputs, _ = self.sequence.native.forecast(tensors + self.held(tensors), sizes)
        return Forecast(outputs, 0, self.arrangement.seconds, self._seconds_by_backend())

    def _run(self, tensors: list[Handle], held: list[Handle], sizes: Sizes) -> list[Handle]:
        if not self.runs:
            self._check_kernels()
        return self.sequence.run(self._engine, tensors + held, sizes)


class NativePlan(Plan):
    """All on the CPU's own kernels, as one native call, for any sizes that meet its guards.

    `names_in` gives the values of the schedule's names in a call.
    """

    def __init__(
        self,
        engine: Engine,
        arrangement: Arrangement,
        schedule: Schedule,
        constants: list[Handle],
        derived: Derived | None,
        sequence: KernelSequence,
        names_in: Callable[[list[Handle], Sizes], Mapping[str, int]],
    ) -> None:
        super().__init__(engine, arrangement, constants, derived)
        self._schedule, self.sequence, self._names_in = schedule, sequence, names_in
        self._selector = engine.selector.get()
        self._unlike_nodes = list({(node.signature, node.backend): node for node in schedule.nodes}.values())
        self._ticks_to_repay = engine.clock.ticks(len(self._unlike_nodes) * _USUAL_REVIEW_SECONDS / _MOST_REVIEW_SHARE)
        self._has_been_reviewed, self._rejections_seen = False, engine.tuner.rejections
        self.serves_a_rule = False  # whose calls run it without Python, until `review_at`

    def covers(self, tensors: list[Handle], sizes: Sizes) -> bool:
        return self.sequence.covers(self._engine, tensors + self.held(tensors), sizes)

    def _forecast(self, tensors: list[Handle], sizes: Sizes) -> Forecast:
        outputs, peak, seconds = self.sequence.forecast(self._engine, tensors + self.held(tensors), sizes)
        return Forecast(outputs, peak, sum(seconds.values()), seconds)

    def _run(self, tensors: list[Handle], held: list[Handle], sizes: Sizes) -> list[Handle]:
        def node_at(stage: int) -> Node:
            return Filler(self._names_in(tensors, sizes)).node(self._schedule.nodes[stage])

        before = self._engine.busy_ticks
        outputs = run_sequence(self._engine, self.sequence, tensors + held, sizes, node_at)
        self._ticks_to_repay -= self._engine.busy_ticks - before
        return outputs

    def _is_worth_reviewing(self) -> bool:
        """Only its own kernels' time repays a review, since all that can be gained is a part of that.

        By the clock alone, every call after a pause would have one, and each of a model's plans would take a share.
        A rule goes by the clock all the same: its calls' time is not seen here, and it is slow until it is reviewed.
        """
        tuner = self._engine.tuner
        if self.serves_a_rule or self.has_rivals:
            return True
        if self._ticks_to_repay <= 0 or self._rejections_seen != tuner.rejections:
            return True
        return not self._has_been_reviewed and not tuner.has_requests  # It takes up the first results at once.

    def _review(self, tensors: list[Handle], sizes: Sizes) -> bool:
        """The kernels are reviewed at this call's sizes, so the tuner meets the buckets in which time is spent."""
        engine, filler = self._engine, Filler(self._names_in(tensors, sizes))
        self._has_been_reviewed, self._rejections_seen = True, engine.tuner.rejections
        is_tuning = self.has_rivals and super()._review(tensors, sizes)
        given = dict(enumerate(tensors)) | dict(zip(self._schedule.held, self.held(tensors), strict=True))
        planner = Planner(engine, self._schedule, given, set(), self._selector)
        for site in (planner.site(filler.node(node)) for node in self._unlike_nodes):
            is_tuning |= self._review_site(site)
            binding = site.bindings.get(engine.hardware.host)
            if binding and binding.kernel.program:
                engine.enter_in_profile(binding, [])
                engine.families.adopt(site, binding)
            else:
                self.is_stale = True
        if is_tuning:  # Sizes that never recur give no site a second review, where it would get its trial.
            engine.tuner.use_busy_time(engine.clock.seconds(engine.busy_ticks))
        return is_tuning
