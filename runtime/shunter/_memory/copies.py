"""A storage's copies on devices with memory of their own."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from shunter._backends.interface import Card, Device, SeparateDevice
from shunter._native import Storage

moments = itertools.count()


@dataclass(slots=True)
class Demand:
    """How often the results that one call site left on a device were then needed on the host."""

    results: int = 0
    reads: int = 0

    @property
    def share(self) -> float:
        """All of them, until that is seen to be false."""
        return min(1.0, (self.reads + 1) / (self.results + 1))


class DeviceCopy:
    __slots__ = ("__weakref__", "buffer", "demand", "device", "is_asked_for", "storage", "used_at")

    def __init__(self, storage: Storage, device: SeparateDevice, buffer: Any, demand: Demand | None = None) -> None:
        """Adds itself to the storage's current copies."""
        self.storage, self.device, self.buffer, self.demand = storage.weak(), device, buffer, demand
        self.used_at, self.is_asked_for = next(moments), False
        storage.copies = {**(storage.copies or {}), device: self}
        on_card = device.card.copies
        on_card.add(weakref.ref(self, on_card.discard))


def copies_of(storage: Storage) -> list[DeviceCopy]:
    """Those that can still be read."""
    return [copy for copy in (storage.copies or {}).values() if not copy.device.failure]


def copy_on(storage: Storage, device: Device) -> DeviceCopy | None:
    return copies.get(device) if (copies := storage.copies) else None


def drop(storage: Storage, device: SeparateDevice) -> None:
    storage.copies = {other: copy for other, copy in (storage.copies or {}).items() if other is not device} or None


def victims(card: Card, unused_since: int) -> list[tuple[Storage, SeparateDevice]]:
    """The card's copies in the order in which to evict them: the clean ones first, and the longest unused."""
    copies = (reference() for reference in card.copies.copy())
    stored = [
        (copy, storage) for copy in copies if copy and copy.used_at < unused_since and (storage := copy.storage.get())
    ]
    stored.sort(key=lambda pair: (is_only_copy(pair[1]), pair[0].used_at))
    return [(storage, copy.device) for copy, storage in stored]


def is_only_copy(storage: Storage) -> bool:
    return not storage.is_on_host and len(copies_of(storage)) <= 1
