"""The client's side of one request: the pieces of its body, and whether it has stalled or hung up."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from starlette.types import Receive

from shunter_service.admission.ticket import Ticket
from shunter_service.errors import ClientGoneError, TimeLimitError

_STALL_SECONDS = 15.0
# Most requests are over by then, and are spared the cost of watching their connection.
_WATCH_AFTER_SECONDS = 0.002


class Sender:
    """It belongs to the event loop."""

    _watcher: asyncio.Task[None] | None = None
    _reader: asyncio.Task[Any] | None = None  # while it awaits a piece of the body
    _reading_since = 0.0

    def __init__(self, receive: Receive, ticket: Ticket) -> None:
        self._receive, self._ticket = receive, ticket

    async def next_chunk(self) -> tuple[bytes, bool]:
        """More of the body, and whether still more follows."""
        task = self._reader = asyncio.current_task()
        self._reading_since = time.perf_counter()
        try:
            message = await self._receive()
        except asyncio.CancelledError:
            if task is None or self._reader is task:  # by somebody else
                raise
            task.uncancel()
            if time.perf_counter() > self._ticket.deadline:
                raise self._ticket.too_late() from None
            raise TimeLimitError(f"the client sent nothing for {_STALL_SECONDS:g} s") from None
        finally:
            self._reader = None
        if message["type"] == "http.disconnect":
            raise ClientGoneError("the client hung up before the end of its body")
        return message.get("body", b""), message.get("more_body", False)

    def look_after(self, now: float) -> None:
        ticket = self._ticket
        if task := self._reader:
            if now > min(ticket.deadline, self._reading_since + min(_STALL_SECONDS, ticket.timeout_seconds)):
                self._reader = None
                task.cancel()
        elif outcome := ticket.awaited:
            if now > ticket.deadline:
                ticket.give_up(ticket.too_late())
            elif not self._watcher and now > ticket.stopwatch.started + _WATCH_AFTER_SECONDS:
                self._watcher = asyncio.create_task(self._watch(outcome))
                outcome.add_done_callback(self._stop_watching)

    async def _watch(self, outcome: asyncio.Future[Any]) -> None:
        with suppress(asyncio.CancelledError):
            while not outcome.done() and (await self._receive())["type"] != "http.disconnect":
                pass
            if not outcome.done():
                self._ticket.give_up(ClientGoneError("the client hung up before its answer"))

    def _stop_watching(self, _: object) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
