"""Other people's OpenCL buffers: checking them, a device for each of their contexts, and tensors over them."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from shunter._backends import opencl
from shunter._backends.drivers import FORK_FAILURE
from shunter._backends.gpu.device import GpuDevice
from shunter._backends.gpu.pool import Block
from shunter._backends.gpu.reports import settle
from shunter._backends.in_flight import refusing_if_it_fails
from shunter._backends.interface import Card, Route, SeparateDevice, failed
from shunter._backends.opencl import routes
from shunter._backends.opencl.routes import Extent, flags_of
from shunter._dtypes import Array, parse_dtype, shape_text
from shunter._errors import ArgumentError, DTypeError, OutOfRangeError, ShunterError
from shunter._layout import Layout
from shunter._memory.foreign import ForeignCopy
from shunter._native import DeviceBuffer, Handle, Storage
from shunter._ops.movement import FULL
from shunter._runtime import Runtime

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_MOST_GUESTS = 8
_LOWEST_ADDRESS = 1 << 16
_guests_lock = threading.Lock()
_living_guests: weakref.WeakSet[GpuDevice] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    """The driver's threads are gone, so whatever was queued would be awaited for ever."""
    global _guests_lock
    _guests_lock = threading.Lock()
    for guest in _living_guests:
        guest.failure = FORK_FAILURE


os.register_at_fork(after_in_child=_after_fork_in_child)


def retained(what: str, mem: Any, kind: Any, name: str) -> Any:
    """A reference of our own to a pyopencl object or a raw handle."""
    handle = getattr(mem, "int_ptr", None) if isinstance(mem, kind) else mem
    if isinstance(handle, bool) or not isinstance(handle, int | np.integer | None):
        raise ArgumentError(f"{what}: needs a pyopencl {name} or its handle as an integer, not {mem!r:.80}")
    if not handle:
        raise ArgumentError(f"{what}: the {name}'s handle is null")
    # A handle is an address, which the driver would follow.
    if not _LOWEST_ADDRESS <= handle < 2**63 or handle % 8:
        raise ArgumentError(f"{what}: {handle} cannot be the handle of an OpenCL {name}")
    try:
        return (cl.MemoryObject if kind is cl.MemoryObjectHolder else kind).from_int_ptr(int(handle), retain=True)
    except cl.Error as error:
        raise ArgumentError(f"{what}: {handle:#x} is no OpenCL {name}: {error}") from None


def buffer_of(what: str, mem: Any) -> Any:
    buffer = retained(what, mem, cl.MemoryObjectHolder, "buffer")
    if buffer.type != cl.mem_object_type.BUFFER:
        raise ArgumentError(f"{what}: this is an image or a pipe, not a buffer; copy it into a buffer first")
    return buffer


def what_backs(mem: Any) -> object:
    """What a reference to the buffer does not keep: its host memory, or its loan from a pool."""
    return mem.hostbuf if isinstance(mem, cl.MemoryObject) else mem


def describe(mem: Any) -> dict[str, Any]:
    buffer, pointer = buffer_of("inspect", mem), None
    flags = flags_of(buffer)
    if flags & cl.mem_flags.USE_HOST_PTR:
        parent = buffer.associated_memobject
        root, offset = (buffer, 0) if parent is None else (parent, buffer.offset)
        pointer = root.get_host_array((1,), np.int8).ctypes.data + offset
    return {
        "size": buffer.size,
        "flags": flags,
        "context": buffer.context,
        "device": buffer.context.devices[0],
        "host_pointer": pointer,
        "readable": not flags & cl.mem_flags.WRITE_ONLY,
        "writable": not flags & cl.mem_flags.READ_ONLY,
    }


def locate(what: str, engine: Engine, buffer: Any, offset: Any, layout: Layout) -> tuple[GpuDevice, Extent]:
    try:
        offset = operator.index(offset)
    except TypeError:
        raise ArgumentError(f"{what}: offset must be a whole number of bytes, not {offset!r:.80}") from None
    if not 0 <= offset <= buffer.size - layout.nbytes:
        raise OutOfRangeError(
            f"{what}: {shape_text(layout.shape)} of {layout.dtype} takes {layout.nbytes} bytes, "
            f"which at offset {offset} do not lie in the buffer's {buffer.size}"
        )
    guest = _guest_for(engine, buffer.context)
    return guest, extent_on(guest, buffer, offset, layout.nbytes)


def extent_on(device: Any, buffer: Any, start: int, size: int) -> Extent:
    return Extent(device.driver.queue, buffer, start, size)


def _guest_for(engine: Engine, context: Any) -> GpuDevice:
    """A queue and our kernels in that context. The last few are kept, until the runtime is closed."""
    engine.check_open()
    guests: dict[int, Any] = engine.hardware.guests
    with _guests_lock:
        guest: GpuDevice | None = guests.pop(context.int_ptr, None)
        guests[context.int_ptr] = guest = guest if guest and not guest.failure else _new_guest(engine, context)
        if len(guests) > _MOST_GUESTS:
            engine.forget_device(guests.pop(next(iter(guests))))
    return guest


def _new_guest(engine: Engine, context: Any) -> GpuDevice:
    engine.hardware.drivers.open("opencl")
    others: list[Any] = [each for each in engine.hardware.others if each.id.startswith("opencl:")]
    for each in (*others, *_living_guests):
        _refuse_if_forked(each)
    device = root = context.devices[0]
    with suppress(cl.Error):
        while root.parent_device is not None:
            root = root.parent_device
    own = next((each for each in others if each.driver.device == root), None)
    driver = opencl.OpenclDriver(device, context)
    guest = GpuDevice(own.id if own else "opencl:foreign", driver, Card(driver.info.memory_bytes))
    guest.stands_for, guest.backends = own, opencl.backends_for(guest) if own else []
    with refusing_if_it_fails(guest):
        guest.start()
    _living_guests.add(guest)
    return guest


def _refuse_if_forked(device: SeparateDevice) -> None:
    if device.failure == FORK_FAILURE:
        raise failed(device)


class OpenclCopy(ForeignCopy):
    __slots__ = ("_backing", "extent")

    def __init__(self, storage: Storage, guest: GpuDevice, extent: Extent, itemsize: int, backing: object) -> None:
        in_place = not (flags_of(extent.buffer) & cl.mem_flags.WRITE_ONLY or extent.start % itemsize)
        block = Block.borrowed(extent.buffer, DeviceBuffer(extent.buffer.int_ptr, extent.start)) if in_place else None
        super().__init__(storage, guest, block)
        self.extent, self._backing = extent, backing

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        _refuse_if_forked(self.device)
        with opencl.translated():
            yield

    def hand_back(self) -> None:
        self.device.finish()  # Its owner's queues are not known, and may use it as soon as the call has returned.

    def mapped(self) -> tuple[Array, Route] | None:
        with self._reaching():
            route = self.extent.mapping_route(write=False) if self.buffer else None
            return (self.extent.mapped(write=False), route) if route else None

    def read(self, start: int, target: Array) -> Route:
        with self._reaching():
            return routes.read(self.extent.part(start, target.size), target)

    def write(self, start: int, source: Array) -> Route:
        with self._reaching():
            return routes.write(self.extent.part(start, source.size), source)

    def copy_to_block(self, block: Any) -> Route:
        with self._reaching():
            return routes.copy(self.extent, extent_on(self.device, block.buffer, 0, self.size))

    def copy_from_block(self, block: Any, offset: int, start: int, size: int) -> Route:
        settle(block)
        with self._reaching():
            return routes.copy(extent_on(self.device, block.buffer, offset, size), self.extent.part(start, size))


def wrapped(rt: Runtime, mem: Any, shape: Any, dtype: Any, offset: Any) -> Handle:
    if not isinstance(rt, Runtime):
        raise ArgumentError(f"wrap: the first argument is a runtime, not {rt!r:.80}")
    engine, full, buffer = rt._engine, FULL, buffer_of("wrap", mem)
    try:
        (layout,) = full.describe((), full.settle((shape, 0, parse_dtype(dtype)))).outputs
    except ShunterError as error:
        raise type(error)(f"wrap: {str(error).removeprefix('full: ')}") from None
    if not np.dtype(dtype).isnative:
        raise DTypeError(f"wrap: {np.dtype(dtype).str} is not in this machine's byte order; swap the bytes first")
    guest, extent = locate("wrap", engine, buffer, offset, layout)
    if not layout.size:
        return rt.zeros(layout.shape, layout.dtype)
    storage = Storage(layout.nbytes)
    storage.writable = not flags_of(buffer) & cl.mem_flags.READ_ONLY
    OpenclCopy(storage, guest, extent, layout.dtype.itemsize, what_backs(mem))
    return engine.wrap(storage, layout, 0)
