"""Which copies of a storage are current, and what a read or a write does to them.

A storage's `host` buffer and the entries of its `copies` are the current ones; a stale copy is dropped.
Nobody's buffer changes under them: a write to one that a snapshot or a running op holds replaces it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from shunter import _native
from shunter._backends.cpu.panels import PanelForm
from shunter._backends.in_flight import InFlight, refusing_if_it_fails, setting_aside
from shunter._backends.interface import (
    HOST,
    Device,
    DeviceError,
    DeviceFullError,
    Packing,
    Region,
    Route,
    SeparateDevice,
)
from shunter._dtypes import INT8, Array
from shunter._errors import ArgumentError, BackendUnavailableError, DTypeError, ShapeError
from shunter._layout import Layout, extent
from shunter._memory.copies import Demand, DeviceCopy, copies_of, copy_on, drop, is_only_copy, moments, victims
from shunter._memory.foreign import ForeignCopy, foreign_copy
from shunter._native import Handle, HostBuffer, Storage

if TYPE_CHECKING:
    from shunter._backends.cpu.device import CpuDevice
    from shunter._profiling.profiler import Profiler

# Held while a storage's set of copies changes, so that a fork never sees one half done.
changes = threading.RLock()
os.register_at_fork(before=changes.acquire, after_in_parent=changes.release, after_in_child=changes.release)
# A write to foreign memory reads a span, changes it and writes it back. Any two tensors may lie over the same span.
_rewrites = threading.RLock()
os.register_at_fork(before=_rewrites.acquire, after_in_parent=_rewrites.release, after_in_child=_rewrites.release)


def as_array(buffer: Any, layout: Layout, offset: int = 0) -> Array:
    """Over a host buffer, and writable only if it is."""
    if not layout.size:
        return np.ndarray(layout.shape, layout.dtype, buffer)
    return np.ndarray(layout.shape, layout.dtype, buffer, offset, layout.strides)


def as_bytes(buffer: Any) -> Array:
    return np.frombuffer(buffer, INT8)


def storage_on(device: Device, buffer: Any, size: int, demand: Demand | None = None) -> Storage:
    storage = Storage(size)
    if isinstance(device, SeparateDevice):
        DeviceCopy(storage, device, buffer, demand)
    else:
        storage.host = buffer
    return storage


class Memory:
    def __init__(self, host: CpuDevice, profiler: Profiler, in_flight: InFlight) -> None:
        self.host = host
        self._profiler = profiler
        self._in_flight = in_flight

    def location(self, storage: Storage) -> set[str]:
        with changes:
            return {copy.device.id for copy in copies_of(storage)} | ({HOST} if storage.host else set())

    def hold(self, storages: Iterable[Storage], device: Device) -> int:
        """Marks their copies on `device` as just used. Given the moment returned, `allocate` will not evict them."""
        moment = next(moments)
        for storage in storages:
            if copy := copy_on(storage, device):
                copy.used_at = moment
        return moment

    def allocate(self, device: Device, size: int, held_since: int) -> Any:
        if device is self.host:
            return device.allocate(size)
        return self.allocate_on_gpu(cast(SeparateDevice, device), size, held_since)

    def allocate_on_gpu(self, device: SeparateDevice, size: int, held_since: int) -> Any:
        budget = self.host.budget
        try:
            return device.allocate(size, True, budget)
        except DeviceFullError:
            if size > budget.limit_on(device):
                raise
        for sibling in device.card.devices:
            sibling.trim()
        for storage, holder in victims(device.card, held_since):
            with suppress(DeviceFullError):
                return device.allocate(size, True, budget)
            self.evict(storage, holder)
            holder.trim()
        return device.allocate(size, True, budget)

    def evict(self, storage: Storage, device: SeparateDevice) -> None:
        """Drops that device's copy, after writing it back if it is the only one."""
        with changes:
            if is_only_copy(storage) and not device.failure:
                try:
                    self._bring_home(storage, wanted=False)
                except (ShapeError, DTypeError):  # Its kernels met bad data, which is for its reader to be told.
                    return
            drop(storage, device)
            storage.credit = None  # or it would be moved back at once, and another evicted for it

    def current(self, storage: Storage, device: Device, held_since: int | None = None) -> Any:
        """The storage's buffer on `device`, brought up to date if need be."""
        if not isinstance(device, SeparateDevice):
            return storage.host or self._bring_home(storage)
        copy = copy_on(storage, device)
        if isinstance(copy, ForeignCopy) and copy.buffer:
            self._timed(device.id, device.id, 0, copy.settle)
        if copy and copy.buffer:
            return copy.buffer
        buffer = self.allocate(device, storage.size, next(moments) if held_since is None else held_since)
        if isinstance(copy, ForeignCopy):
            self._timed(device.id, device.id, storage.size, partial(copy.copy_to_block, buffer))
            return buffer
        version, source = self._home_at_version(storage)
        completion = device.upload(source, buffer)
        self._in_flight.add(device, completion, partial(self._profiler.add_transfer, HOST, device.id, storage.size))
        with changes:
            # Others can write shared memory unseen, so no copy of it stays current.
            if storage.version == version and not storage.shared:
                DeviceCopy(storage, device, buffer)
        return buffer

    def _home_at_version(self, storage: Storage) -> tuple[int, HostBuffer]:
        if unpacked := self._unpacked(storage):
            return storage.version, unpacked
        buffer = self._bring_home(storage)  # the wait for a device is kept out of the lock
        with changes:
            return storage.version, buffer if storage.shared else self._bring_home(storage)

    def _timed(self, source: str, target: str, size: int, move: Callable[[], Route]) -> None:
        start = self._profiler.clock.now()
        route = move()
        self._profiler.add_transfer(source, target, size, start, self._profiler.clock.now() - start, route)

    def _fetch(self, foreign: ForeignCopy) -> HostBuffer:
        """Its bytes as they are now, for one use."""
        with refusing_if_it_fails(foreign.device):
            if mapping := foreign.mapped():
                self._timed(foreign.device.id, HOST, 0, lambda: mapping[1])
                return _native.lend(mapping[0])
            buffer = self.host.allocate(foreign.size)
            self._timed(foreign.device.id, HOST, foreign.size, partial(foreign.read, 0, as_bytes(buffer)))
        return buffer

    def _bring_home(self, storage: Storage, wanted: bool = True) -> HostBuffer:
        while True:
            if foreign := foreign_copy(storage):
                return self._fetch(foreign)
            with changes:
                if storage.host:
                    return storage.host
                if unpacked := self._unpacked(storage):  # Both forms are wanted, as other weights may have them.
                    storage.host, storage.is_owned = unpacked, False
                    return unpacked
                version, copies = storage.version, copies_of(storage)
                if not storage.copies:
                    raise ArgumentError("this tensor stood for a value while a function was traced, and has none")
                if not copies:
                    lost = ", ".join(f"{device.id} ({device.failure})" for device in storage.copies or ())
                    raise BackendUnavailableError(f"this tensor's values are lost: they were only on {lost}")
            copy, buffer = copies[0], self.host.allocate(storage.size)
            with suppress(DeviceError), setting_aside(copy.device):
                ticks = self._download(copy, buffer)
                self._profiler.add_transfer(
                    copy.device.id, HOST, storage.size, max(0, self._profiler.clock.now() - ticks), ticks
                )
                self._in_flight.collect()
                if copy.demand and wanted:
                    copy.demand.reads += 1
                with changes:
                    if storage.version == version and not storage.host and not storage.shared:
                        storage.host = buffer

    def _unpacked(self, storage: Storage) -> HostBuffer | None:
        """The original of weights that are held only in a packed form."""
        if not (only := storage.only_form):
            return None
        buffer = self.host.allocate(storage.size, recycle=False)
        PanelForm(*only[0]).unpack(only[1], buffer)
        return buffer

    def _download(self, copy: DeviceCopy, buffer: HostBuffer) -> int:
        """If the driver lacks memory for it, copies that exist elsewhere go. The others would need downloads too."""
        with suppress(DeviceFullError):
            return copy.device.download(copy.buffer, buffer).wait()
        with changes:
            for storage, holder in victims(copy.device.card, next(moments)):
                if not is_only_copy(storage):
                    self.evict(storage, holder)
        for device in copy.device.card.devices:
            device.trim()
        return copy.device.download(copy.buffer, buffer).wait()

    def raise_faults(self, tensors: Iterable[Handle]) -> None:
        """Raises now what reading them would, if a GPU's kernels met bad data on the way to them."""
        for copy in (copy for x in tensors if x._storage.copies for copy in copies_of(x._storage)):
            with refusing_if_it_fails(copy.device):
                for report in copy.buffer.reports if copy.buffer else ():
                    report.settle()

    def read(self, tensor: Handle) -> Array:
        """A read-only array over the host copy. Only the owner of shared memory can change it."""
        storage = tensor._storage
        buffer = storage.host or self._unpacked(storage) or self._bring_home(storage)
        return as_array(buffer, tensor._layout, tensor._offset)

    def snapshots(self, tensors: Sequence[Handle]) -> list[Handle]:
        """The tensors as of one moment, over their host copies. Memory that others can write is given as it is."""
        storages = {id(storage): storage for storage in (x._storage for x in tensors)}
        for storage in storages.values():
            if not storage.shared:
                self._bring_home(storage)  # the wait for a device is kept out of the lock
        with changes:
            frozen = {
                key: storage if storage.shared else storage_on(self.host, self._bring_home(storage), storage.size)
                for key, storage in storages.items()
            }
        return [x._engine.wrap(frozen[id(x._storage)], x._layout, x._offset) for x in tensors]

    @contextmanager
    def writing(self, tensor: Handle) -> Iterator[Array]:
        """The tensor as a writable array. Meanwhile its storage has no host buffer, so readers wait."""
        storage = tensor._storage
        if not storage.writable:
            raise ArgumentError("this tensor shares read-only memory; make a copy with rt.tensor before writing")
        if foreign := foreign_copy(storage):
            yield from self._rewrite(foreign, tensor._layout, tensor._offset)
            return
        self._bring_home(storage)
        with changes:
            self._bring_home(storage)
            buffer = storage.take_host()
            assert buffer
            try:
                if buffer.holders > 1 and not storage.shared:
                    buffer = self._duplicate(buffer, storage.size)
                storage.invalidate()
                yield as_array(buffer, tensor._layout, tensor._offset)
            finally:
                storage.host = buffer

    @contextmanager
    def writing_on(self, device: Device, tensor: Handle, held_since: int) -> Iterator[Region]:
        """The tensor as a kernel's output. Afterwards only this device's copy is current."""
        if not isinstance(device, SeparateDevice):
            with self.writing(tensor) as array:
                yield _native.lend(array), -extent(tensor._layout)[0]
            return
        storage = tensor._storage
        self.current(storage, device, held_since)  # the wait for an upload is kept out of the lock
        with changes:
            buffer = self.current(storage, device, held_since)
            yield buffer, tensor._offset
            # Only now, so that a launch that fails loses nothing. The device's queue keeps later reads in order.
            with self.replacing(storage):
                DeviceCopy(storage, device, buffer)

    def _rewrite(self, foreign: ForeignCopy, layout: Layout, offset: int) -> Iterator[Array]:
        if not layout.size:
            yield np.empty(layout.shape, layout.dtype)
            return
        (low, high), device = extent(layout), foreign.device
        span = as_bytes(self.host.allocate(high - low))[: high - low]
        with _rewrites, refusing_if_it_fails(device):
            self._timed(device.id, HOST, span.size, partial(foreign.read, offset + low, span))
            yield as_array(span, layout, -low)
            self._timed(HOST, device.id, span.size, partial(foreign.write, offset + low, span))

    def share_on_host(self, tensor: Handle) -> Array:
        """From now on others can write its host buffer, which no snapshot has and no write replaces."""
        storage = tensor._storage
        if not storage.shared:
            with self.writing(tensor):
                storage.shared = True
        return self.read(tensor)

    @contextmanager
    def replacing(self, storage: Storage) -> Iterator[None]:
        """Drops its copies, for the caller to give it others."""
        with changes:
            storage.take_host()  # first, or a reader could get the old values under the new version
            storage.invalidate()
            yield

    def copy_within_device(self, source: Handle, target: Handle) -> bool:
        """From a result to foreign memory on the same device. False if they are not that, or differ in layout."""
        foreign, layout = foreign_copy(target._storage), target._layout
        copy = copy_on(source._storage, foreign.device) if foreign else None
        are_alike = layout.is_dense and source._layout.is_dense and layout.dtype == source._layout.dtype
        if not (foreign and copy and are_alike and layout.size):
            return False
        with refusing_if_it_fails(copy.device):
            move = partial(foreign.copy_from_block, copy.buffer, source._offset, target._offset, layout.nbytes)
            self._timed(copy.device.id, copy.device.id, layout.nbytes, move)
        return True

    def _duplicate(self, buffer: HostBuffer, size: int) -> HostBuffer:
        duplicate = self.host.allocate(size)
        np.copyto(as_bytes(duplicate), as_bytes(buffer))
        return duplicate

    def move(self, source: Storage, target: Storage) -> None:
        """Overwrites all of `target` by giving it the buffers of `source`, which nobody else may hold."""
        with changes:
            if not copies_of(source):
                self._bring_home(source)  # which says so if the result was lost with its device
            with self.replacing(target):
                for copy in copies_of(source):
                    DeviceCopy(target, copy.device, copy.buffer, copy.demand)
                if source.host:
                    target.host = source.host

    def packed(self, tensor: Handle, packing: Packing) -> HostBuffer | None:
        """The packed form of the tensor's present version; None if it would take memory that others need."""
        storage = tensor._storage
        if form := storage.find_packed(packing.key, tensor._offset):
            return form
        if not self.host.has_room(packing.size + packing.kernel.scratch_bytes):
            return None
        version, source = self._home_at_version(storage)
        form = self.host.allocate(packing.size, recycle=False)
        scratch = self.host.allocate(packing.kernel.scratch_bytes)
        packing.kernel.launch([(source, tensor._offset), (form, 0)], scratch).wait()
        with changes:
            if storage.version == version and not storage.shared:
                storage.keep_packed(packing.key, tensor._offset, self.host.pool, form)
        return form
