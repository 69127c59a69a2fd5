"""One request's work off the event loop: its way through the queues, and its end if nobody wants it any more."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from shunter.serving import STOP_TOKEN, StopToken
from shunter_service.admission.memory import SHORT_OF_MEMORY, Claims
from shunter_service.admission.queues import Queues
from shunter_service.admission.stopwatch import Stopwatch
from shunter_service.admission.workers import ThreadPool
from shunter_service.errors import BusyError, TimeLimitError

Result = TypeVar("Result")

# The id and the traceparent of the request that is being served, for the log. They follow its work into threads.
REQUEST_IDS = ContextVar("shunter_request_ids", default=(b"", b""))

_MEMORY_WAIT_SECONDS = 10.0
_MEMORY_POLL_SECONDS = 0.005


class Ticket:
    """`step`, `commit`, `finish` and `fail` belong to whichever thread has its work, and the rest to the event loop."""

    # The usual values, which most requests never change.
    batch_size = 1
    batch: Sequence["Ticket"] = ()
    batch_token = StopToken()
    _given_up: Exception | None = None
    _must_finish = _is_closed = False
    _outcome: asyncio.Future[Any] | None = None  # while a thread or a queue has its work

    def __init__(self, queues: Queues, memory: Claims, timeout_seconds: float) -> None:
        self._queues, self.memory, self.timeout_seconds = queues, memory, timeout_seconds
        self.stopwatch, self.log_ids = Stopwatch(), REQUEST_IDS.get()
        self.stop_token = StopToken()  # set when nobody wants the answer any more
        self.deadline = self.stopwatch.started + timeout_seconds

    @property
    def awaited(self) -> asyncio.Future[Any] | None:
        """The outcome of work that is under way, and still wanted."""
        return None if self._given_up else self._outcome

    async def wait_for_memory(self, body_bytes: int) -> None:
        """Only a request that holds nothing yet may wait, or two could wait for each other."""
        queues, shared = self._queues, self.memory.shared
        if shared.must_wait(body_bytes):
            queues.check_room()
            self.stopwatch.start_lap()
            until = min(self.deadline, time.perf_counter() + _MEMORY_WAIT_SECONDS)
            queues.waiting_for_memory += 1
            try:
                while shared.must_wait(body_bytes):
                    if time.perf_counter() > until:
                        raise BusyError(SHORT_OF_MEMORY)
                    await asyncio.sleep(_MEMORY_POLL_SECONDS * (1 + queues.waiting_for_memory / 8))
            finally:
                queues.waiting_for_memory -= 1
                self.stopwatch.lap("queue")
        self.memory.start_step()

    def in_worker(self, work: Callable[..., Result], *arguments: Any) -> Awaitable[Result]:
        """Runs `work` off the event loop, to its end once it has begun. The body must have been read by now."""

        def errand() -> None:
            self.commit()
            self.finish(work(*arguments))

        return self.hand_to(self._queues.errands, errand)

    def hand_to(self, workers: ThreadPool, first_step: Callable[..., None], *arguments: Any) -> asyncio.Future[Any]:
        """The future of what the last step gives to `finish`."""
        if workers.spare_threads <= 0:
            self._queues.check_room()
        outcome = self._outcome = asyncio.get_running_loop().create_future()
        self.stopwatch.start_lap()
        workers.submit(self, self.step, first_step, *arguments)
        return outcome

    def step(self, work: Callable[..., None], *arguments: Any) -> None:
        """Does a part of the work that has been queued."""
        outer, outer_ids = STOP_TOKEN.set(self.stop_token), REQUEST_IDS.set(self.log_ids)
        try:
            self.leave_queue()
            work(*arguments)
        except Exception as error:
            self.fail(error)
        finally:
            STOP_TOKEN.reset(outer)
            REQUEST_IDS.reset(outer_ids)

    def leave_queue(self) -> None:
        self.stopwatch.lap("queue")
        self.memory.start_step()
        self.check_wanted()

    def check_wanted(self) -> None:
        if self._given_up:
            raise self._given_up

    def commit(self) -> None:
        """From here on the request is answered by its work, so that no error is told of a write that happened."""
        self._must_finish = True
        self.check_wanted()

    def finish(self, result: object) -> None:
        self._tell_loop(result, None)

    def fail(self, error: Exception) -> None:
        if isinstance(error, StopIteration):  # A future refuses it, and the request would never be answered.
            cause, error = error, RuntimeError("the work raised StopIteration")
            error.__cause__ = cause
        self._tell_loop(None, self.memory.blame(error))

    def give_up(self, error: Exception) -> None:
        """Its memory stays counted until its work has stopped. A kernel on a card runs to its end."""
        self._given_up = error
        if not self._must_finish:
            self.stop_token.set()
            if all(ticket.stop_token.is_set for ticket in self.batch):
                self.batch_token.set()
        if self._queues.withdraw(self):
            self._settle(None, error)
        elif self._outcome and not self._outcome.done() and not self._must_finish:
            self._outcome.set_exception(error)

    def too_late(self) -> TimeLimitError:
        return TimeLimitError(f"the request took more than {self.timeout_seconds:g} s (--timeout)")

    def close(self) -> None:
        self._is_closed = True
        if self.memory.held_bytes and not self._outcome:
            self.memory.release()

    def _tell_loop(self, result: object, error: Exception | None) -> None:
        assert self._outcome
        try:  # noqa: SIM105 - `suppress` takes a microsecond
            self._outcome.get_loop().call_soon_threadsafe(self._settle, result, error)
        except RuntimeError:  # The service has stopped.
            pass

    def _settle(self, result: object, error: Exception | None) -> None:
        outcome, self._outcome, self._must_finish = self._outcome, None, False
        if outcome is None or outcome.done():
            release_frames(error)
        elif error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)
        if self._is_closed:
            self.close()


@contextmanager
def stopped_by_all(tickets: Sequence[Ticket]) -> Iterator[None]:
    """For work that these requests share: it stops when none is wanted any more, and logs as the first."""
    token = StopToken()
    for ticket in tickets:
        ticket.batch_token, ticket.batch = token, tickets
    if all(ticket.stop_token.is_set for ticket in tickets):
        token.set()
    outer, outer_ids = STOP_TOKEN.set(token), REQUEST_IDS.set(tickets[0].log_ids)
    try:
        yield
    finally:
        STOP_TOKEN.reset(outer)
        REQUEST_IDS.reset(outer_ids)
        for ticket in tickets:
            ticket.batch = ()


def release_frames(error: BaseException | None) -> None:
    """An error and its future hold each other, and would keep the request's memory until the next collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__
