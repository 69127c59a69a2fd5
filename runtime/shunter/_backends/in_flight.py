"""Work that devices have been given, kept until its time is known. Nobody waits for that unless they ask to."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from shunter._backends.interface import Completion, Device, DeviceError, SeparateDevice, failed

if TYPE_CHECKING:
    from shunter._profiling.clock import Clock

Then = Callable[[int, int], None]
_MOST_QUEUED = 1024  # for each device; a caller that gets further ahead waits


@contextmanager
def setting_aside(device: Device) -> Iterator[None]:
    """Marks the device as failed if its driver does."""
    try:
        yield
    except DeviceError as error:
        if isinstance(device, SeparateDevice) and not device.failure:
            import logging  # which a process that uses only the CPU does without

            device.failure = str(error) or "its driver failed"
            logging.getLogger("shunter").warning("%s is set aside: %s", device.id, device.failure)
        raise


@contextmanager
def refusing_if_it_fails(device: SeparateDevice) -> Iterator[None]:
    """For work that no other device could take over."""
    try:
        with setting_aside(device):
            yield
    except DeviceError:
        raise failed(device) from None


class InFlight:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._queues: defaultdict[SeparateDevice, deque[tuple[Completion, int, Then]]] = defaultdict(deque)
        self._ended_at: defaultdict[SeparateDevice, int] = defaultdict(int)
        self._locks: defaultdict[SeparateDevice, threading.Lock] = defaultdict(threading.Lock)

    def add(self, device: Device, completion: Completion, then: Then) -> None:
        """`then` is given when the work began and how long it took, in ticks."""
        if isinstance(device, SeparateDevice):
            self._queues[device].append((completion, self._clock.now(), then))
            self._collect(device, wait=False)
        else:
            ticks = completion.wait()
            then(max(0, self._clock.now() - ticks), ticks)

    def collect(self, wait: bool = False) -> None:
        for device in list(self._queues):
            self._collect(device, wait)
            with suppress(DeviceError), setting_aside(device):  # Whoever needs its results is told.
                if wait:
                    device.finish()  # for the work that is not timed

    def forget(self, device: SeparateDevice) -> None:
        self._collect(device, wait=True)
        with suppress(DeviceError):
            device.finish()
        for table in (self._queues, self._ended_at, self._locks):
            table.pop(device, None)

    def _collect(self, device: SeparateDevice, wait: bool) -> None:
        queue, lock = self._queues[device], self._locks[device]
        if device.failure or not lock.acquire(blocking=wait):
            return
        try:
            with setting_aside(device):
                for _ in range(len(queue)):
                    completion, queued_at, then = queue[0]
                    if not (wait or len(queue) > _MOST_QUEUED or completion.done()):
                        return
                    # A device times its work by a clock of its own. On ours, the work began when it had been queued and
                    # the work before it had ended, unless it is seen to have ended sooner than that allows.
                    ticks = completion.wait()
                    start = max(0, min(max(queued_at, self._ended_at[device]), self._clock.now() - ticks))
                    self._ended_at[device] = start + ticks
                    then(start, ticks)
                    queue.popleft()
            if not queue:
                device.card.busy_until = 0.0
        except DeviceError:
            queue.clear()  # whoever needs its results is told
        finally:
            lock.release()
