"""What all requests in flight share: the threads, the bounded queue, the memory and the clock."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from shunter._backends.cpu.device import CpuDevice
from shunter_service.admission.lanes import Lanes
from shunter_service.admission.memory import RequestMemory
from shunter_service.admission.workers import Workers
from shunter_service.errors import BusyError

if TYPE_CHECKING:
    from shunter_service.admission.ticket import Ticket

# To decode or encode more than this takes milliseconds.
BULKY_BYTES = 1 << 20

# One timer serves all requests, because a timer each would cost a small request a twentieth of its time.
_ROUND_SECONDS = 0.005
_ROUND_SECONDS_FOR_EACH_REQUEST = 20e-6


class Admission:
    def __init__(self, host: CpuDevice, max_queue: int, timeout_seconds: float) -> None:
        self.max_queue, self.timeout_seconds = max_queue, timeout_seconds
        self.memory = RequestMemory(host)
        self.quick = Workers("quick", 16, eager=False)
        self.bulk = Workers("bulk", 8, eager=True)
        self.errands = Workers("errand", 16, eager=True)  # may wait for the disk or for a tensor's readers
        self.lanes = Lanes()
        self.in_flight: set[Ticket] = set()
        self.waiting_for_memory = 0
        self.draining = False
        self.refused = self.timed_out = self.dropped = 0
        self._pools = (self.quick, self.bulk, self.errands)
        self._round_is_due = False

    @property
    def queued(self) -> int:
        without_a_thread = sum(max(0, -pool.spare_threads) for pool in self._pools)
        return self.waiting_for_memory + without_a_thread + self.lanes.waiting

    def report(self) -> dict[str, int]:
        return {
            "in_flight": len(self.in_flight),
            "queued": self.queued,
            "claimed_bytes": self.memory.held_bytes,
            "refused": self.refused,
            "timed_out": self.timed_out,
            "dropped": self.dropped,
            "batches": self.lanes.batches,
            "batched_requests": self.lanes.batched_requests,
        }

    def count_failure(self, status: int) -> None:
        self.refused += status == 503
        self.timed_out += status == 504
        self.dropped += status == 499

    def check_queue(self) -> None:
        """Asked before a request is made to wait."""
        if self.queued >= self.max_queue:
            raise BusyError(f"the service is busy, and no more than {self.max_queue:,} requests may wait (--max-queue)")

    def workers_for(self, size: int) -> Workers:
        return self.bulk if size > BULKY_BYTES else self.quick

    def withdraw(self, ticket: Ticket) -> bool:
        """Takes a request's work out of whichever queue it waits in."""
        return self.lanes.withdraw(ticket) or any(pool.withdraw(ticket) for pool in self._pools)

    def enter(self, ticket: Ticket) -> None:
        if self.draining:
            raise BusyError("the service is shutting down")
        self.in_flight.add(ticket)
        if not self._round_is_due:
            self._plan_round()

    def _plan_round(self) -> None:
        self._round_is_due = True
        pause = max(_ROUND_SECONDS, _ROUND_SECONDS_FOR_EACH_REQUEST * len(self.in_flight))
        asyncio.get_running_loop().call_later(pause, self._make_round)

    def _make_round(self) -> None:
        self._round_is_due = False
        if self.in_flight:
            self._plan_round()
            self.quick.notice_delay()
            now = time.perf_counter()
            for ticket in list(self.in_flight):
                ticket.look_after(now)
