"""A device's buffers. Freed ones are kept for reuse, since allocating stalls a card; but few, and not for long."""

import atexit
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from shunter._backends.interface import Card
from shunter._native import DeviceBuffer, HostBuffer, HostPool

# Every buffer's size, and every window's start, is a multiple of this: the strictest that Vulkan may ask for.
ALIGNMENT = 256
SWEEP_SECONDS = 1.0
_IDLE_SWEEPS = 2  # without a loan, after which all spare buffers go
_LONGEST_SPARE_SWEEPS = 30  # on a busy device
_ALWAYS_SPARE_BYTES = 64 << 20

Kind = tuple[int, HostPool | None]  # a capacity, and the pool that counts the memory if it is the host's


def capacity_for(size: int) -> int:
    """Sixteen for each doubling, so that a buffer serves nearby sizes."""
    step = 1 << size.bit_length() >> 5 if size > 16 * ALIGNMENT else ALIGNMENT
    return -(-size // step) * step or step


@cache
def _serving(capacity: int) -> list[int]:
    """The capacities of spare buffers that will do for this one: up to a quarter larger."""
    capacities = [capacity]
    while (larger := capacity_for(capacities[-1] + 1)) <= capacity * 5 // 4:
        capacities.append(larger)
    return capacities


@dataclass(eq=False, slots=True)
class Allocation:
    buffer: Any  # the driver's
    bindable: DeviceBuffer | None  # as native code takes it
    capacity: int = 0
    kind: Kind | None = None  # None if it is not to be reused
    reservation: HostBuffer | None = None  # in the host's pool, if the memory is the host's
    lent_at: int = 0  # by the count of loans


class Block:
    """A buffer on loan. Queued work may still use it when it returns, but is ahead in line.

    `reports` are those of the kernels that its values come from, which have not been looked at; see reports.py.
    """

    __slots__ = ("_allocation", "_returned", "bindable", "buffer", "reports")

    def __init__(self, allocation: Allocation, returned: deque[Allocation]) -> None:
        self.buffer, self.bindable = allocation.buffer, allocation.bindable
        self._allocation, self._returned = allocation, returned
        self.reports: tuple[Any, ...] = ()

    @classmethod
    def borrowed(cls, buffer: Any, bindable: DeviceBuffer | None) -> "Block":
        """Over memory that is no pool's."""
        return cls(Allocation(buffer, bindable), deque(maxlen=0))

    def keep_out_of_the_pool(self) -> None:
        self._allocation.kind = None

    def __del__(self) -> None:
        # The collector can run this anywhere, so it takes no lock and calls no driver.
        self._returned.append(self._allocation)


class Pool:
    """It calls no driver. Whoever takes buffers out of it has to free them."""

    def __init__(self, card: Card) -> None:
        self._card, self._lock = card, threading.Lock()
        self.held_bytes = 0  # on loan or spare
        self._returned: deque[Allocation] = deque()
        self._spares: dict[Kind | None, list[Allocation]] = {}
        self._sorted_bytes = self._loans = 0  # The first are those in `_spares`.
        self._peak_bytes = 0  # on loan, since it was last idle
        self._sweeps: deque[int] = deque(maxlen=_LONGEST_SPARE_SWEEPS)  # the count of loans at each of the latest

    @property
    def spare_bytes(self) -> int:
        return self._sorted_bytes + sum(allocation.capacity for allocation in self._returned.copy())

    def reuse(self, kind: Kind) -> Block | None:
        wanted, host = kind
        with self._lock:
            self._take_back()
            for capacity in _serving(wanted):
                if spares := self._spares.get((capacity, host)):
                    break
            else:
                return None
            allocation = spares.pop()
            self._sorted_bytes -= capacity
            allocation.lent_at = self._loans = self._loans + 1
        return Block(allocation, self._returned)

    def add(self, allocation: Allocation) -> Block:
        with self._lock:
            self._account(allocation.capacity)
            self._peak_bytes = max(self._peak_bytes, self.held_bytes - self.spare_bytes)
            allocation.lent_at = self._loans = self._loans + 1
        return Block(allocation, self._returned)

    def take_all(self) -> list[Allocation]:
        return self._take(0, self._loans)

    def take_excess(self) -> list[Allocation]:
        """Once the spares have failed to fit a call: all but as many bytes as have been in use at once."""
        return self._take(max(_ALWAYS_SPARE_BYTES, self._peak_bytes), 0)

    def take_stale(self) -> list[Allocation]:
        """Called at each sweep."""
        sweeps = self._sweeps
        sweeps.append(self._loans)
        if sweeps.count(self._loans) > _IDLE_SWEEPS:
            self._peak_bytes = 0
            return self.take_all()
        return self._take(self.held_bytes, sweeps[0] if len(sweeps) == sweeps.maxlen else 0)

    def _take(self, most_kept_bytes: int, last_stale_loan: int) -> list[Allocation]:
        with self._lock:
            self._take_back()
            if self._sorted_bytes <= most_kept_bytes and not last_stale_loan and None not in self._spares:
                return []
            taken, kept_bytes = self._spares.pop(None, []), 0
            spares = sorted((x for each in self._spares.values() for x in each), key=lambda x: -x.lent_at)
            self._spares = {}
            for allocation in spares:
                if allocation.lent_at > last_stale_loan and kept_bytes + allocation.capacity <= most_kept_bytes:
                    kept_bytes += allocation.capacity
                    self._spares.setdefault(allocation.kind, []).insert(0, allocation)
                else:
                    taken.append(allocation)
            self._sorted_bytes = kept_bytes
            self._account(-sum(allocation.capacity for allocation in taken))
        return taken

    def _take_back(self) -> None:
        while self._returned:
            allocation = self._returned.popleft()
            self._sorted_bytes += allocation.capacity
            self._spares.setdefault(allocation.kind, []).append(allocation)

    def _account(self, size: int) -> None:
        self.held_bytes += size
        self._card.used_bytes += size


class _Sweeper:
    """One thread, while any device holds memory."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._devices: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock, self._is_exiting = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def watch(self, device: Any) -> None:
        with self._lock, suppress(RuntimeError):  # at shutdown, or past the limit on threads
            self._devices.add(device)
            if not self._thread:
                thread = threading.Thread(target=self._run, name="shunter-sweeper", daemon=True)
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        """A driver is torn down as the process ends, and must have no caller then."""
        self._is_exiting.set()
        if thread := self._thread:
            thread.join(10 * SWEEP_SECONDS)

    def _run(self) -> None:
        while not self._is_exiting.wait(SWEEP_SECONDS) and self._sweep():
            pass

    def _sweep(self) -> bool:
        with self._lock:
            devices = list(self._devices)
        for device in devices:
            device.sweep()
        with self._lock:
            if not any(device.pool.held_bytes and not device.failure for device in self._devices):
                self._thread = None
            return self._thread is not None


SWEEPER = _Sweeper()
atexit.register(SWEEPER.stop)
os.register_at_fork(after_in_child=SWEEPER.reset)
