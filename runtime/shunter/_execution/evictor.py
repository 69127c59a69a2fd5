"""Room for what a driver allocates by itself, such as a pipeline or a command buffer, whose size is not known."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from shunter._backends.interface import Device, DeviceFullError, SeparateDevice
from shunter._memory import Memory
from shunter._memory.copies import victims

_Result = TypeVar("_Result")


class Evictor:
    """Each call evicts twice as many of the card's copies as the last. It gives False once nothing is left."""

    def __init__(self, memory: Memory, device: Device, held_since: int) -> None:
        self._memory, self._device, self._held_since = memory, device, held_since
        self._count = 0  # at first, only the spare buffers of the card's other APIs go

    def __call__(self) -> bool:
        if not isinstance(self._device, SeparateDevice):
            return False
        card = self._device.card
        chosen = victims(card, self._held_since)[: self._count]
        if self._count and not chosen:
            return False
        self._count = max(1, 2 * self._count)
        for storage, holder in chosen:
            self._memory.evict(storage, holder)
        for device in card.devices:
            device.trim()
        return True

    def retry(self, work: Callable[[], _Result], error: DeviceFullError) -> _Result:
        """`work` has just failed with `error`."""
        while self():
            with suppress(DeviceFullError):
                return work()
        raise DeviceFullError(str(error))
