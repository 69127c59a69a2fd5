"""One request's place in the service: its deadline, its memory, its timings, and its work off the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from shunter import LimitError
from shunter._native import STOP_TOKEN, HostBuffer, StopToken
from shunter_service.admission.control import Admission
from shunter_service.admission.workers import Workers
from shunter_service.errors import BusyError, ClientGoneError, TimeLimitError

PHASES = ("queue", "decode", "compute", "encode")
Result = TypeVar("Result")

# Smaller amounts are bounded by the number of requests.
COUNTED_FROM_BYTES = 1 << 16
_STALL_SECONDS = 15.0
_MEMORY_WAIT_SECONDS = 10.0
_MEMORY_POLL_SECONDS = 0.005
# Most requests are over by then, and are spared the cost of watching their connection.
_WATCH_AFTER_SECONDS = 0.002
_SHORT_OF_MEMORY = "other requests in flight hold the memory that this one needs"
_STALLED = f"the client sent nothing for {_STALL_SECONDS:g} s"


class Ticket:
    """Its coroutines, `look_after` and `close` belong to the event loop; the rest to whichever thread has its work."""

    # The usual values, which most requests never change.
    batch_size = 1
    _batch: Sequence["Ticket"] = ()
    _batch_token = StopToken()
    _held_bytes = _released_before = 0
    _blocks: tuple[HostBuffer, ...] = ()
    _given_up: Exception | None = None
    _must_finish = _is_closed = False
    _outcome: asyncio.Future[Any] | None = None  # while a thread or a queue has its work
    _watcher: asyncio.Task[None] | None = None
    _awaiting_client: asyncio.Task[Any] | None = None
    _awaiting_since = 0.0

    def __init__(self, admission: Admission, receive: Callable[[], Awaitable[MutableMapping[str, Any]]]) -> None:
        self.admission = admission
        self._receive = receive
        self.stop_token = StopToken()  # set when nobody wants the answer any more
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._lap_start = self._arrived = time.perf_counter()
        self.deadline = self._arrived + admission.timeout_seconds

    def lap(self, phase: str) -> None:
        """Counts the time since the last lap as this phase."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._lap_start
        self._lap_start = now

    def hold(self, size: int) -> None:
        """Notes bytes that the request is taking from the runtime's pool."""
        if size >= COUNTED_FROM_BYTES:
            self._held_bytes += size
            self.admission.memory.hold(size)

    def claim(self, size: int) -> None:
        """Makes room, under the memory limit, for bytes that the request is about to take outside the pool."""
        if size >= COUNTED_FROM_BYTES:
            try:
                self._blocks += (self.admission.memory.host.allocate(size, recycle=False),)
            except LimitError:
                raise LimitError(f"the request needs {size:,} more bytes than are left of --memory-limit") from None
            self.hold(size)

    def unpack(self, unpack: Callable[[int], Result], guess: int, limit: int) -> Result:
        """Calls `unpack(max_bytes)` with no more than has been claimed, and again with more if that is too little."""
        claimed, size = 0, min(limit, max(guess, COUNTED_FROM_BYTES - 1))
        while True:
            self.claim(size - claimed)
            try:
                return unpack(size)
            except LimitError:
                if size == limit:
                    raise
            claimed, size = size, min(limit, 4 * size)

    def blame(self, error: Exception) -> Exception:
        """The error, or BusyError if it is for lack of memory that other requests held."""
        memory = self.admission.memory
        others = memory.held_bytes - self._held_bytes + memory.released_bytes - self._released_before
        if isinstance(error, LimitError) and memory.is_due_to_others(error, others):
            busy = BusyError(_SHORT_OF_MEMORY)
            busy.__context__ = error
            return busy
        return error

    async def wait_for_memory(self, body_bytes: int) -> None:
        """Only a request that holds nothing yet may wait, or two could wait for each other."""
        admission = self.admission
        if admission.memory.must_wait(body_bytes):
            admission.check_queue()
            self._lap_start = time.perf_counter()
            until = min(self.deadline, self._lap_start + _MEMORY_WAIT_SECONDS)
            admission.waiting_for_memory += 1
            try:
                while admission.memory.must_wait(body_bytes):
                    if time.perf_counter() > until:
                        raise BusyError(_SHORT_OF_MEMORY)
                    await asyncio.sleep(_MEMORY_POLL_SECONDS * (1 + admission.waiting_for_memory / 8))
            finally:
                admission.waiting_for_memory -= 1
                self.lap("queue")
        self._released_before = admission.memory.released_bytes

    async def from_client(self, transfer: Awaitable[Result]) -> Result:
        """Awaits a piece of the body, unless the client stalls."""
        task = self._awaiting_client = asyncio.current_task()
        self._awaiting_since = time.perf_counter()
        try:
            return await transfer
        except asyncio.CancelledError:
            if task is None or self._awaiting_client is task:  # by somebody else
                raise
            task.uncancel()
            is_late = time.perf_counter() > self.deadline
            raise (self._too_late() if is_late else TimeLimitError(_STALLED)) from None
        finally:
            self._awaiting_client = None

    async def next_chunk(self) -> tuple[bytes, bool]:
        """More of the body, and whether still more follows."""
        message = await self.from_client(self._receive())
        if message["type"] == "http.disconnect":
            raise ClientGoneError("the client hung up before the end of its body")
        return message.get("body", b""), message.get("more_body", False)

    def put_back(self, chunks: Iterator[bytes], more: bool) -> None:
        """Has these chunks of the body come again. `more` is whether others follow them."""
        receive = self._receive

        async def replay() -> MutableMapping[str, Any]:
            if (chunk := next(chunks, None)) is None:
                self._receive = receive
            return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None or more}

        self._receive = replay

    def in_worker(self, work: Callable[..., Result], *arguments: Any) -> Awaitable[Result]:
        """Runs `work` off the event loop, to its end once it has begun. The body must have been read by now."""

        def errand() -> None:
            self.commit()
            self.finish(work(*arguments))

        return self.hand_to(self.admission.errands, errand)

    def hand_to(self, workers: Workers, first_step: Callable[..., None], *arguments: Any) -> asyncio.Future[Any]:
        """The future of what the last step gives to `finish`."""
        if workers.spare_threads <= 0:
            self.admission.check_queue()
        outcome = self._outcome = asyncio.get_running_loop().create_future()
        self._lap_start = time.perf_counter()
        workers.submit(self, self.step, first_step, *arguments)
        return outcome

    def step(self, work: Callable[..., None], *arguments: Any) -> None:
        """Does a part of the work that has been queued."""
        outer = STOP_TOKEN.set(self.stop_token)
        try:
            self.leave_queue()
            work(*arguments)
        except Exception as error:
            self.fail(error)
        finally:
            STOP_TOKEN.reset(outer)

    def leave_queue(self) -> None:
        self.lap("queue")
        self._released_before = self.admission.memory.released_bytes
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
        self._tell_loop(None, self.blame(error))

    def _tell_loop(self, result: object, error: Exception | None) -> None:
        assert self._outcome
        try:  # noqa: SIM105 - `suppress` takes a microsecond
            self._outcome.get_loop().call_soon_threadsafe(self._settle, result, error)
        except RuntimeError:  # The service has stopped.
            pass

    def _settle(self, result: object, error: Exception | None) -> None:
        outcome, self._outcome, self._must_finish = self._outcome, None, False
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
        if outcome is None or outcome.done():
            release_frames(error)
        elif error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)
        if self._is_closed:
            self.close()

    def look_after(self, now: float) -> None:
        if task := self._awaiting_client:
            if now > min(self.deadline, self._awaiting_since + min(_STALL_SECONDS, self.admission.timeout_seconds)):
                self._awaiting_client = None
                task.cancel()
        elif self._outcome and not self._given_up:
            if now > self.deadline:
                self._give_up(self._too_late())
            elif not self._watcher and now > self._arrived + _WATCH_AFTER_SECONDS:
                self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        with suppress(asyncio.CancelledError):
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self._watcher = None
            self._give_up(ClientGoneError("the client hung up before its answer"))

    def _give_up(self, error: Exception) -> None:
        """Its memory stays counted until its work has stopped. A kernel on a card runs to its end."""
        self._given_up = error
        if not self._must_finish:
            self.stop_token.set()
            if all(ticket.stop_token.is_set for ticket in self._batch):
                self._batch_token.set()
        if self.admission.withdraw(self):
            self._settle(None, error)
        elif self._outcome and not self._outcome.done() and not self._must_finish:
            self._outcome.set_exception(error)

    def _too_late(self) -> TimeLimitError:
        return TimeLimitError(f"the request took more than {self.admission.timeout_seconds:g} s (--timeout)")

    def close(self) -> None:
        self._is_closed = True
        self.admission.in_flight.discard(self)
        if self._held_bytes and not self._outcome:
            self._blocks = ()
            self.admission.memory.release(self._held_bytes)
            self._held_bytes = 0


@contextmanager
def stopped_by_all(tickets: Sequence[Ticket]) -> Iterator[None]:
    """For work that these requests share: it stops when none of them is wanted any more."""
    token = StopToken()
    for ticket in tickets:
        ticket._batch_token, ticket._batch = token, tickets
    if all(ticket.stop_token.is_set for ticket in tickets):
        token.set()
    outer = STOP_TOKEN.set(token)
    try:
        yield
    finally:
        STOP_TOKEN.reset(outer)
        for ticket in tickets:
            ticket._batch = ()


def release_frames(error: BaseException | None) -> None:
    """An error and its future hold each other, and would keep the request's memory until the next collection."""
    while error is not None:
        error.__traceback__, error = None, error.__context__
