"""The threads and lanes for which requests wait, and the bound on how many may."""

from shunter_service.admission.lanes import Lanes
from shunter_service.admission.workers import ThreadPool
from shunter_service.errors import BusyError

# To decode or encode more than this takes milliseconds.
BULKY_BYTES = 1 << 20


class Queues:
    def __init__(self, max_queue: int) -> None:
        self.max_queue = max_queue
        self.quick = ThreadPool("quick", 16, eager=False)
        self.bulk = ThreadPool("bulk", 8, eager=True)
        self.errands = ThreadPool("errand", 16, eager=True)  # may wait for the disk or for a tensor's readers
        self.lanes = Lanes()
        self.waiting_for_memory = 0
        self._pools = (self.quick, self.bulk, self.errands)

    @property
    def queued(self) -> int:
        without_a_thread = sum(max(0, -pool.spare_threads) for pool in self._pools)
        return self.waiting_for_memory + without_a_thread + self.lanes.waiting

    def check_room(self) -> None:
        """Asked before a request is made to wait."""
        if self.queued >= self.max_queue:
            raise BusyError(f"the service is busy, and no more than {self.max_queue:,} requests may wait (--max-queue)")

    def workers_for(self, size: int) -> ThreadPool:
        return self.bulk if size > BULKY_BYTES else self.quick

    def withdraw(self, ticket: object) -> bool:
        """Takes a request's work out of whichever queue it waits in."""
        return self.lanes.withdraw(ticket) or any(pool.withdraw(ticket) for pool in self._pools)
