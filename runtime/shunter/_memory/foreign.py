"""Device memory that others can write. It is its storage's only copy, never evicted, and read afresh each time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from shunter._backends.interface import Device, Route, SeparateDevice
from shunter._dtypes import Array
from shunter._memory.copies import DeviceCopy
from shunter._native import Storage


class ForeignCopy(DeviceCopy, ABC):
    """`buffer` is what the device's kernels can read in place, or None. Its owner may use it once a method returns."""

    __slots__ = ("size",)

    def __init__(self, storage: Storage, device: SeparateDevice, buffer: Any) -> None:
        self.storage, self.device, self.buffer, self.demand, self.used_at = storage.weak(), device, buffer, None, 0
        self.size, self.is_asked_for = storage.size, True
        storage.shared, storage.copies = True, {device: self}

    def settle(self) -> Route:
        """Before kernels read `buffer`, puts them after what its other users have queued."""
        return "in place"

    @abstractmethod
    def hand_back(self) -> None:
        """Puts what its other users do next after the kernels that have been given `buffer`."""

    def mapped(self) -> tuple[Array, Route] | None:
        """Its bytes without a copy, for as long as the array lives; and the route."""
        return None

    @abstractmethod
    def read(self, start: int, target: Array) -> Route: ...

    @abstractmethod
    def write(self, start: int, source: Array) -> Route: ...

    @abstractmethod
    def copy_to_block(self, block: Any) -> Route:
        """Of its own device's."""

    @abstractmethod
    def copy_from_block(self, block: Any, offset: int, start: int, size: int) -> Route: ...


def foreign_copy(storage: Storage) -> ForeignCopy | None:
    copy: ForeignCopy | None = next(iter(storage.copies.values())) if storage.shared and storage.copies else None
    return copy


def hand_back(storages: Iterable[Storage], device: Device) -> None:
    """After kernels on that device have been given them."""
    for copy in filter(None, map(foreign_copy, storages)):
        if copy.device is device and copy.buffer:
            copy.hand_back()


def guest_of(storages: Iterable[Storage]) -> SeparateDevice | None:
    """The foreign context that holds one of them, if any does. Work on its hardware is best done in there."""
    return next((device for storage in storages for device in storage.copies or () if device.stands_for), None)
