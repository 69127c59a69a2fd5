"""The queues in which calls wait for their turn at the processor."""

import threading
from bisect import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A call waits only behind those whose estimate lies between the same two bounds.
LANE_BOUNDS_SECONDS = (0.002, 0.1, 3.0)


class Waiting(NamedTuple):
    """Jobs with equal keys can share a batch. One whose key is None runs alone."""

    job: Any
    ticket: object
    batch_key: Hashable = None
    share: float = 1.0  # of a full batch


@dataclass(slots=True)
class Lane:
    waiting: list[Waiting] = field(default_factory=list)
    is_taken: bool = False


class Lanes:
    """Each lane runs one call or batch at a time. Whoever takes a lane passes it on until nothing waits in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes = [Lane() for _ in range(len(LANE_BOUNDS_SECONDS) + 1)]
        self.batches = self.batched_requests = 0

    @property
    def waiting(self) -> int:
        return sum(len(lane.waiting) for lane in self._lanes)

    def lane_for(self, seconds: float) -> Lane:
        return self._lanes[bisect(LANE_BOUNDS_SECONDS, seconds)]

    def has_longer_running(self, seconds: float) -> bool:
        return any(lane.is_taken for lane in self._lanes[bisect(LANE_BOUNDS_SECONDS, seconds) + 1 :])

    def take_if_free(self, lane: Lane) -> bool:
        with self._lock:
            was_taken, lane.is_taken = lane.is_taken, True
        return not was_taken

    def join(self, lane: Lane, waiting: Waiting, check_queue: Callable[[], None]) -> bool:
        """Tells whether the lane was free, and is now the caller's to pass on."""
        with self._lock:
            if was_taken := lane.is_taken:
                check_queue()
            lane.waiting.append(waiting)
            lane.is_taken = True
        return not was_taken

    def next_turn(self, lane: Lane) -> list[Any]:
        """The job that has waited longest, and those that can share its batch."""
        with self._lock:
            if not lane.waiting:
                return []
            first, *others = lane.waiting
            if first.batch_key is None:
                lane.waiting = others
                return [first.job]
            turn, filled, lane.waiting = [first.job], first.share, []
            for each in others:
                if each.batch_key == first.batch_key and filled + each.share <= 1:
                    turn.append(each.job)
                    filled += each.share
                else:
                    lane.waiting.append(each)
        return turn

    def leave_if_empty(self, lane: Lane) -> bool:
        with self._lock:
            lane.is_taken = bool(lane.waiting)
            return not lane.is_taken

    def count_batch(self, requests: int) -> None:
        with self._lock:
            self.batches += 1
            self.batched_requests += requests

    def withdraw(self, ticket: object) -> bool:
        with self._lock:
            for lane in self._lanes:
                for position, each in enumerate(lane.waiting):
                    if each.ticket is ticket:
                        del lane.waiting[position]
                        return True
        return False
