"""The state of a pretended GPU host: cards, memory, and streams that put work off for as long as they may."""

import bisect
import itertools
import threading
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tests.cuda.shim.host_compiler import INCLUDE


class MisuseError(BaseException):
    """A call that a real card might punish. The code under test cannot catch it by mistake."""


def require(holds, what):
    if not holds:
        raise MisuseError(what)


def card(**changes):
    """Its properties, as CuPy gives them."""
    return {
        "name": b"Shim",
        "uuid": bytes(range(1, 17)),
        "major": 9,
        "minor": 0,
        "integrated": 0,
        "totalGlobalMem": 1 << 30,
        "multiProcessorCount": 2,
        "maxThreadsPerBlock": 1024,
        "maxGridSize": (2**31 - 1, 65535, 65535),
        "sharedMemPerBlock": 48 << 10,
        "warpSize": 32,
    } | changes


@dataclass
class Allocation:
    bytes: np.ndarray
    address: int
    card: int | None  # None for pinned host memory


class Queue:
    def __init__(self, card):
        self.card = card
        self.waiting = deque()
        self.finished = 0

    @property
    def end(self):
        return self.finished + len(self.waiting)

    def run_until(self, count):
        while self.finished < count:
            work = self.waiting.popleft()
            self.finished += 1
            work()


class _PerThread(threading.local):
    context = 0  # one more than its card's ordinal
    stream = None
    capture_mode = 0


@dataclass
class Machine:
    cards: list = field(default_factory=lambda: [card()])
    driver_version: int = 13000
    has_nvrtc: bool = True
    has_cublas: bool = True
    headers: str | None = str(INCLUDE)
    # Otherwise copies wait like all work, until something needs them. Each way shows other missing waits.
    copies_hurry: bool = False
    free_bytes: int = 1 << 40
    is_held_by_another: bool = False  # as in exclusive-process mode
    calls: dict | None = None  # if given, it gets each function's latest arguments

    def __post_init__(self):
        self.lock = threading.RLock()
        self.thread = _PerThread()
        self.objects = {}
        self.fault = self.misuse = None
        self.contexts = set()  # the cards that have one
        self.default_streams = [Queue(ordinal) for ordinal in range(len(self.cards))]
        self.submissions = 0
        self.streams_that_never_wait = set()
        self.is_capturing = False  # whether another library is capturing a graph
        self.kernels_run = []
        self.nanoseconds = 0
        self._handles = itertools.count(1000)
        self.allocations = {}
        self._addresses = []

    @property
    def current_card(self):
        require(self.thread.context, "no context is current")
        return self.thread.context - 1

    def keep(self, thing):
        self.objects[handle := next(self._handles)] = thing
        return handle

    def own(self, handle):
        """A stream, event, function or cuBLAS handle, which has to be the current card's."""
        require(handle in self.objects, f"{handle} is not a handle of ours; the default stream is the user's")
        require(self.objects[handle].card == self.current_card, "another card is current")
        return self.objects[handle]

    def stream(self, handle):
        """One of ours, or of another library's."""
        return self.default_streams[self.current_card] if handle == 1 else self.own(handle)

    def unsafe_call(self):
        require(not self.is_capturing or self.thread.capture_mode == 2, "this would end another library's capture")

    def allocate(self, size, card):
        room = np.full(size + 256, 0xFF, np.uint8)
        start = -room.ctypes.data % 256
        address = room.ctypes.data + start
        self.allocations[address] = Allocation(room[start : start + size], address, card)
        bisect.insort(self._addresses, address)
        return address

    def release(self, address):
        self._addresses.remove(address)
        return self.allocations.pop(address)

    def allocation_at(self, address, card):
        found = self.allocations[self._addresses[bisect.bisect(self._addresses, address) - 1]]
        require(0 <= address - found.address < found.bytes.size, "an address outside every allocation")
        require(found.card == card, "an address in the wrong memory")
        return found

    def bytes_at(self, address, size, card):
        found = self.allocation_at(address, card)
        part = found.bytes[address - found.address :][:size]
        require(part.size == size, "a range that passes the end of its allocation")
        return part
