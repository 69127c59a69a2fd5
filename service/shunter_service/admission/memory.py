"""The memory that requests in flight hold together.

The runtime's pool is the one ledger. Memory that a request takes elsewhere, such as parsed text, is entered there as a
block that is never touched. This file knows how much of the pool is the requests', and so whether waiting would help.
"""

import re
import threading

from shunter._backends.cpu.device import CpuDevice
from shunter._native import OverLimit

_SHORTAGE = re.compile(r"needs (\d+) bytes, but (\d+) of")
_ROOM_FOR_EACH_BODY_BYTE = 3  # for its parsed form, its result and its answer


class RequestMemory:
    def __init__(self, host: CpuDevice) -> None:
        self.host = host
        self._lock = threading.Lock()
        self.held_bytes = 0
        self.released_bytes = 0  # ever

    def hold(self, size: int) -> None:
        with self._lock:
            self.held_bytes += size

    def release(self, size: int) -> None:
        with self._lock:
            self.held_bytes -= size
            self.released_bytes += size

    def must_wait(self, body_bytes: int) -> bool:
        """Whether a body would leave too little for the work, and has room once other requests are over."""
        pool, held = self.host.pool, self.held_bytes
        free = pool.limit - pool.used_bytes + pool.evictable_bytes
        wanted = _rounded_up(body_bytes) + _ROOM_FOR_EACH_BODY_BYTE * min(body_bytes, held)
        return held > 0 and free < wanted and body_bytes <= free + _rounded_up(held)

    def is_due_to_others(self, error: BaseException | None, others_bytes: int) -> bool:
        """Whether the error comes of a refusal by the pool that would have been spared without these bytes."""
        while error is not None and not isinstance(error, OverLimit):
            error = error.__context__
        found = _SHORTAGE.match(str(error)) if others_bytes > 0 else None
        if not found:
            return False
        needed, used, pool = int(found[1]), int(found[2]), self.host.pool
        return needed <= pool.limit - max(0, used - pool.evictable_bytes - _rounded_up(others_bytes))


def _rounded_up(size: int) -> int:
    """The most that the pool takes for this size."""
    return size + size // 16
