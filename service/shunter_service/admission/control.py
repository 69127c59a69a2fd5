"""Lets requests in, and looks after those in flight."""

import asyncio
import time
from typing import Protocol

from shunter.serving import HostMemory
from shunter_service.admission.memory import Claims, RequestMemory
from shunter_service.admission.queues import Queues
from shunter_service.admission.ticket import Ticket
from shunter_service.errors import BusyError

# One timer serves all requests, because a timer each would cost a small request a twentieth of its time.
_ROUND_SECONDS = 0.005
_ROUND_SECONDS_FOR_EACH_REQUEST = 20e-6


class Watched(Protocol):
    def look_after(self, now: float) -> None:
        """Ends the request if it is late, or if its client has stalled or gone."""


class Admission:
    def __init__(self, host: HostMemory, max_queue: int, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.memory = RequestMemory(host)
        self.queues = Queues(max_queue)
        self.in_flight: set[Watched] = set()
        self.draining = False
        self.refused = self.timed_out = self.dropped = 0
        self._round_is_due = False

    def new_ticket(self) -> Ticket:
        return Ticket(self.queues, Claims(self.memory), self.timeout_seconds)

    def enter(self, request: Watched) -> None:
        if self.draining:
            raise BusyError("the service is shutting down")
        self.in_flight.add(request)
        if not self._round_is_due:
            self._plan_round()

    def report(self) -> dict[str, int]:
        return {
            "in_flight": len(self.in_flight),
            "queued": self.queues.queued,
            "claimed_bytes": self.memory.held_bytes,
            "refused": self.refused,
            "timed_out": self.timed_out,
            "dropped": self.dropped,
            "batches": self.queues.lanes.batches,
            "batched_requests": self.queues.lanes.batched_requests,
        }

    def count_failure(self, status: int) -> None:
        self.refused += status == 503
        self.timed_out += status == 504
        self.dropped += status == 499

    def _plan_round(self) -> None:
        self._round_is_due = True
        pause = max(_ROUND_SECONDS, _ROUND_SECONDS_FOR_EACH_REQUEST * len(self.in_flight))
        asyncio.get_running_loop().call_later(pause, self._make_round)

    def _make_round(self) -> None:
        self._round_is_due = False
        if self.in_flight:
            self._plan_round()
            self.queues.quick.notice_delay()
            now = time.perf_counter()
            for request in list(self.in_flight):
                request.look_after(now)
