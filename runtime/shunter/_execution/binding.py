"""A call bound to one device: its choice there, its kernel, and how it has been doing."""

from dataclasses import dataclass, field
from functools import cached_property

from shunter import _native
from shunter._backends.compiling import compile_for_use
from shunter._backends.interface import Device, Kernel
from shunter._dispatch.dispatcher import Choice, Field
from shunter._dispatch.measurements import Entrant
from shunter._memory.copies import Demand
from shunter._native import Reuse
from shunter._ops.base import Call
from shunter._profiling.clock import Clock

REVIEW_SECONDS_WHILE_TUNING = 0.02
REVIEW_SECONDS = 0.5
_REVIEW_CALLS = 16
_WARM_CALLS = 3
_DRIFT = 1.5
_DRIFTING_REVIEWS = 3


class ChooseAgainError(Exception):
    """What a choice rested on has changed."""


class CannotReplayError(Exception):
    """A GPU's sequence did not run. Launched one by one, its kernels can be split, moved or set aside."""


class Binding:
    def __init__(self, field: Field, choice: Choice) -> None:
        call = field.call
        self.field = field
        self.choice = choice
        self.launch = _native.Launch(choice.winner.backend.name, call.flops, call.bytes)
        self.profile_epoch = -1
        self.reviewed = False
        self._reviewed_ticks = 0
        self._reviewed_calls = 0
        self._usual_ticks = 0
        self._drifting = 0
        self._patience = _DRIFTING_REVIEWS

    @cached_property
    def kernel(self) -> Kernel:
        """Compiled only once its device has been chosen."""
        winner = self.choice.winner
        kernel = compile_for_use(winner.backend, self.field.call, winner.variant, self.field.cache_dir)
        if kernel.program:
            kernel.program.is_stoppable = not self.field.call.op.writes
        self.launch.set_kernel(kernel.program, kernel.packing.key if kernel.packing else None)
        return kernel

    @property
    def predicted_seconds(self) -> float:
        return self.choice.seconds[self.choice.winner.entrant]

    def expected_seconds(self, clock: Clock) -> float:
        """Once it is warm, its own time: specimens are small, and stay in the caches as the real call may not."""
        if self._reviewed_calls + self.launch.calls < _WARM_CALLS:
            return self.predicted_seconds
        return clock.seconds(self.live_ticks) + self.choice.winner.backend.overhead_seconds

    @property
    def live_ticks(self) -> int:
        """The best recent time of users' own calls; 0 if there were none."""
        recent = self.launch.fastest if self.launch.calls else 0
        return min((ticks for ticks in (recent, self._reviewed_ticks) if ticks), default=0)

    def is_due(self, clock: Clock) -> bool:
        return self.launch.calls >= self.launch.review_calls and clock.now() >= self.launch.review_at

    def schedule_review(self, clock: Clock) -> None:
        tuning = bool(self.choice.untried)
        if self.launch.calls:
            self._reviewed_ticks = self.launch.fastest
            self._reviewed_calls += self.launch.calls
        self.reviewed, self.launch.calls = True, 0
        self.launch.review_calls = 0 if tuning else _REVIEW_CALLS
        self.launch.review_at = clock.now() + clock.ticks(REVIEW_SECONDS_WHILE_TUNING if tuning else REVIEW_SECONDS)

    def has_drifted(self) -> bool:
        """Whether the calls have for a while been far from their usual time. Asked once at each review."""
        ticks = max(1, self.launch.fastest)
        if self.launch.calls < _REVIEW_CALLS:
            return False
        self._usual_ticks = self._usual_ticks or ticks
        self._drifting = 0 if 1 / _DRIFT < ticks / self._usual_ticks < _DRIFT else self._drifting + 1
        if self._drifting < self._patience:
            return False
        # A machine whose load keeps changing is measured ever more rarely.
        self._usual_ticks, self._drifting, self._patience = 0, 0, 2 * self._patience
        return True


@dataclass(slots=True)
class Site:
    """One op on one set of layouts and options, under one selector."""

    call: Call
    selector: str
    reuse: Reuse  # of its weights
    planned: bool  # whether it is part of a pipeline
    bindings: dict[Device, Binding]
    drivers_seen: object  # what was open when it was made
    set_aside: dict[Entrant, str]  # the contenders whose kernels are wrong or failed, and why
    demand: Demand = field(default_factory=Demand)
    is_stale: bool = False  # a contender was set aside after it was made
