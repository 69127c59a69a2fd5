"""The memory that requests in flight hold, each and together.

The runtime's pool is the one ledger. Memory that a request takes elsewhere, such as parsed text, is reserved there.
This file knows how much of the pool is the requests', and so whether waiting would help.
"""

import threading

from shunter.serving import HostMemory, LimitError
from shunter_service.errors import BusyError

# Smaller amounts are bounded by the number of requests.
COUNTED_FROM_BYTES = 1 << 16
SHORT_OF_MEMORY = "other requests in flight hold the memory that this one needs"
_ROOM_FOR_EACH_BODY_BYTE = 3  # for its parsed form, its result and its answer


class RequestMemory:
    """Of all requests."""

    def __init__(self, host: HostMemory) -> None:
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
        free, held = self.host.free_bytes, self.held_bytes
        wanted = _rounded_up(body_bytes) + _ROOM_FOR_EACH_BODY_BYTE * min(body_bytes, held)
        return held > 0 and free < wanted and body_bytes <= free + _rounded_up(held)

    def is_due_to_others(self, error: BaseException | None, others_bytes: int) -> bool:
        return others_bytes > 0 and self.host.would_have_fitted(error, _rounded_up(others_bytes))


class Claims:
    """Of one request."""

    # The usual values, which most requests never change.
    held_bytes = _released_before = 0
    _reserved: tuple[object, ...] = ()

    def __init__(self, shared: RequestMemory) -> None:
        self.shared = shared

    def hold(self, size: int) -> None:
        """Notes bytes that the request is taking from the runtime's pool."""
        if size >= COUNTED_FROM_BYTES:
            self.held_bytes += size
            self.shared.hold(size)

    def claim(self, size: int) -> None:
        """Makes room, under the memory limit, for bytes that the request is about to take outside the pool."""
        if size >= COUNTED_FROM_BYTES:
            try:
                self._reserved += (self.shared.host.reserve(size),)
            except LimitError:
                raise LimitError(f"the request needs {size:,} more bytes than are left of --memory-limit") from None
            self.hold(size)

    def start_step(self) -> None:
        """What others released before now cannot be why this request runs out."""
        self._released_before = self.shared.released_bytes

    def blame(self, error: Exception) -> Exception:
        """The error, or BusyError if it is for lack of memory that other requests held."""
        shared = self.shared
        others = shared.held_bytes - self.held_bytes + shared.released_bytes - self._released_before
        if isinstance(error, LimitError) and shared.is_due_to_others(error, others):
            busy = BusyError(SHORT_OF_MEMORY)
            busy.__context__ = error
            return busy
        return error

    def release(self) -> None:
        self._reserved = ()
        self.shared.release(self.held_bytes)
        self.held_bytes = 0


def _rounded_up(size: int) -> int:
    """The most that the pool takes for this size."""
    return size + size // 16
