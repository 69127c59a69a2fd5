"""AutoTuner: when trials run. That is while the process is idle, or else within a small share of its busy time."""

import atexit
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from shunter._backends.interface import Device, KernelError
from shunter._dispatch.cache import TuningCache
from shunter._dispatch.dispatcher import Contender, Field
from shunter._dispatch.measurements import Measurement, Measurements, TuningKey
from shunter._native import activity
from shunter._profiling.profiler import Profiler

_log = logging.getLogger("shunter")

BUSY_SHARE = 0.02
_CHEAPEST_TRIAL_SECONDS = 0.002
_QUIET_SECONDS = 0.02
_QUIET_CPU_SHARE = 0.3
_WINDOW_SECONDS = 0.7  # after the last call; with one more trial, all is still within a second
_MOST_REQUESTS = 256
_MOST_SPOILED = 20

# One trial at a time in the process. A fork waits for it, since the child would inherit its locks.
_trial_turn = threading.Lock()
_tuners: "weakref.WeakSet[AutoTuner]" = weakref.WeakSet()


class Experiment(Protocol):
    """What the tuner is handed to call."""

    def untried(self) -> Sequence[Contender]: ...

    def cost_seconds(self, contender: Contender) -> float: ...

    def measure(self, contender: Contender) -> Measurement | None:
        """None if other work got in the way."""

    def release(self) -> None:
        """Frees what it keeps between trials."""


@dataclass(slots=True)
class _Request:
    key: TuningKey
    experiment: Experiment
    spoiled: int = 0


class AutoTuner:
    def __init__(
        self, open_cache: Callable[[], TuningCache | None], profiler: Profiler, on_news: Callable[[], None]
    ) -> None:
        self._open_cache = open_cache
        self._profiler = profiler
        self._on_news = on_news
        self.cache: TuningCache | None = None
        self.rejections = 0  # how many trials gave a wrong answer
        self._known: dict[Device, Measurements] = {}
        self._requests: dict[tuple[TuningKey, str, Device], _Request] = {}  # the most recently wanted last
        self._warm: _Request | None = None  # the one whose specimen is in memory
        self._spent_seconds = 0.0  # on callers' threads
        self._clear_at = 0.0
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        _tuners.add(self)

    def known(self, device: Device) -> Measurements:
        if device not in self._known:
            with _trial_turn:
                if device not in self._known:
                    self.cache = self.cache or self._open_cache()
                    drivers = {backend.name: backend.driver for backend in device.backends}
                    self._known[device] = Measurements(self.cache.load(drivers) if self.cache else {})
        return self._known[device]

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    @property
    def pending(self) -> int:
        return sum(bool(request.experiment.untried()) for request in list(self._requests.values()))

    def request(self, field: Field, experiment: Callable[[], Experiment]) -> None:
        name = field.key, field.selector, field.device
        request = self._requests.get(name) or _Request(field.key, experiment())
        self._drop(name)
        self._requests[name] = request
        for oldest in list(self._requests)[:-_MOST_REQUESTS]:
            self._drop(oldest)
        if not (self._thread and self._thread.is_alive()) and not self._stopping.is_set():
            self._thread = threading.Thread(target=self._use_idle_time, name="shunter-tuner", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # at shutdown, or past the limit on threads
                self._thread = None

    def _drop(self, name: tuple[TuningKey, str, Device]) -> None:
        with suppress(KeyError):  # another thread may just have done so
            del self._requests[name]

    def forget(self, device: Device) -> None:
        self._known.pop(device, None)
        for name in [name for name in list(self._requests) if name[-1] is device]:
            self._drop(name)

    def hold_off(self, seconds: float) -> None:
        """Says that another library's threads will keep the CPU busy for this long."""
        self._clear_at = time.monotonic() + seconds

    def use_busy_time(self, busy_seconds: float) -> None:
        """Runs one trial on the caller's thread, if the time spent on users' work has paid for it."""
        allowance = BUSY_SHARE * busy_seconds - self._spent_seconds
        if (
            allowance < _CHEAPEST_TRIAL_SECONDS
            or activity.running
            or time.monotonic() < self._clear_at
            or not _trial_turn.acquire(blocking=False)
        ):
            return
        try:
            if trial := self._next_trial(allowance):
                start = time.monotonic()
                self._run(*trial)
                self._rest()
                self._spent_seconds += time.monotonic() - start + trial[1].backend.linger_seconds
        finally:
            _trial_turn.release()

    def finish(self) -> None:
        """Runs every pending trial now."""
        while self._requests and not self._stopping.is_set():
            time.sleep(max(0, self._clear_at - time.monotonic()))
            with _trial_turn:
                if trial := self._next_trial():
                    self._run(*trial)
        with _trial_turn:
            self._rest(may_wait=True)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._requests.clear()
        with _trial_turn:
            self._rest(may_wait=True)

    def _use_idle_time(self) -> None:
        calls, last_call, quiet = activity.started, time.monotonic(), False
        while self._requests and not self._stopping.is_set() and time.monotonic() < last_call + _WINDOW_SECONDS:
            if not quiet:
                quiet = self._wait_and_listen()
            if activity.running or activity.started != calls:
                calls, last_call, quiet = activity.started, time.monotonic(), False
            if quiet or self._warm:
                with _trial_turn:
                    if not quiet:
                        self._rest()
                    elif (trial := self._next_trial()) and activity.started == calls:
                        quiet = self._run(*trial) and not trial[1].backend.linger_seconds
        with _trial_turn:
            self._rest()

    def _wait_and_listen(self) -> bool:
        """Whether the process, other libraries' threads included, left the CPU alone for a moment."""
        before = time.process_time()
        stopped = self._stopping.wait(_QUIET_SECONDS)
        return not stopped and time.process_time() - before < _QUIET_CPU_SHARE * _QUIET_SECONDS

    def _next_trial(self, allowance_seconds: float | None = None) -> tuple[_Request, Contender] | None:
        """The newest request's first, but those that leave threads spinning only after its others."""
        for name, request in reversed(list(self._requests.items())):
            untried = sorted(request.experiment.untried(), key=lambda contender: contender.backend.linger_seconds)
            if not untried or request.spoiled > _MOST_SPOILED:
                self._drop(name)
                continue
            cost = request.experiment.cost_seconds(untried[0]) + untried[0].backend.linger_seconds
            return (request, untried[0]) if allowance_seconds is None or cost <= allowance_seconds else None
        return None

    def _run(self, request: _Request, contender: Contender) -> bool:
        if self._warm and self._warm is not request:
            self._warm.experiment.release()
        self._warm = request
        start = self._profiler.clock.now()
        try:
            measurement = request.experiment.measure(contender)
        except KernelError:
            self._known[contender.backend.device].give_up(request.key, contender.entrant)
            self._on_news()
            return True
        except Exception:  # a trial is never a reason for a user's call to fail
            _log.debug("a trial of %s for %s failed", contender.entrant, request.key, exc_info=True)
            measurement, request.spoiled = None, _MOST_SPOILED
        self._profiler.add_trial(self._profiler.clock.now() - start)
        self.hold_off(contender.backend.linger_seconds)
        if measurement is None:
            request.spoiled += 1
            return False
        if measurement.rejected:
            _log.warning("%s (%s) gave a wrong answer for %s and is rejected", *contender.entrant, request.key)
        measurement = self._known[contender.backend.device].add(request.key, contender.entrant, measurement)
        self.rejections += measurement.rejected
        if self.cache:
            self.cache.put(request.key, contender.entrant, measurement)
        self._on_news()
        return True

    def _rest(self, may_wait: bool = False) -> None:
        if self._warm:
            self._warm.experiment.release()
            self._warm = None
        if self.cache:
            self.cache.save(may_wait)


def _stop_all() -> None:
    for tuner in list(_tuners):
        tuner.stop()


def _after_fork_in_child() -> None:
    _trial_turn.release()
    activity.running = 0
    for tuner in _tuners:
        tuner._stopping = threading.Event()  # the parent's thread may have held its lock


atexit.register(_stop_all)
os.register_at_fork(
    before=_trial_turn.acquire, after_in_parent=_trial_turn.release, after_in_child=_after_fork_in_child
)
