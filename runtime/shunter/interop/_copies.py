"""Copies between tensors and other people's OpenCL buffers, in order with their work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from shunter._backends import opencl
from shunter._backends.gpu.reports import settle
from shunter._backends.in_flight import refusing_if_it_fails
from shunter._backends.interface import HOST, Route
from shunter._backends.opencl import routes
from shunter._backends.opencl.routes import Extent, flags_of
from shunter._dtypes import INT8, Array
from shunter._errors import ArgumentError
from shunter._execution.recording import refuse_while_tracing
from shunter._execution.tensors import copy_in, new_tensor
from shunter._layout import dense
from shunter._memory import storage_on
from shunter._memory.copies import DeviceCopy, copies_of
from shunter._native import Storage
from shunter._tensor import Tensor
from shunter.interop._buffers import OpenclCopy, buffer_of, extent_on, locate, retained, what_backs

if TYPE_CHECKING:
    from shunter._backends.gpu.device import GpuDevice

# Does the copy, and gives its route and the device that the tensor was on for it.
_Move = Callable[[Extent], tuple[Route, str]]
_being_filled: dict[object, Storage] = {}  # for each copy into a tensor that has not ended


def prepare_copy(
    tensor: Tensor, mem: Any, offset: Any, wait_for: Iterable[Any] | None, queue: Any, fills_tensor: bool
) -> Callable[[], None]:
    """Checks all that it can, and takes its place on `queue`. What it gives must then be called."""
    what = "copy_from" if fills_tensor else "copy_to"
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{what}: the first argument is a tensor, not {tensor!r:.80}; make one with rt.tensor")
    refuse_while_tracing("copied")
    engine, buffer = tensor._engine, buffer_of(what, mem)
    if fills_tensor and not tensor._storage.writable:
        raise ArgumentError(f"{what}: the tensor is read-only")
    if not fills_tensor and flags_of(buffer) & cl.mem_flags.READ_ONLY:
        raise ArgumentError(f"{what}: the buffer is read-only (CL_MEM_READ_ONLY)")
    guest, extent = locate(what, engine, buffer, offset, tensor._layout)
    given = () if wait_for is None else wait_for if isinstance(wait_for, Iterable) else [wait_for]
    events = [retained(what, event, cl.Event, "event") for event in given]
    queue = None if queue is None else retained(what, queue, cl.CommandQueue, "queue")
    move = _mover(tensor, guest, fills_tensor)
    ended, backing = None, what_backs(mem)
    if queue is not None:
        # The queue's earlier work comes before the copy, and its later work waits for it.
        ended = cl.UserEvent(queue.context)
        events.append(cl.enqueue_marker(queue))
        cl.enqueue_barrier(queue, [ended])
        queue.flush()
    ticket = object()
    if fills_tensor:
        _being_filled[ticket] = tensor._storage

    def work(backing: object = backing) -> None:
        try:
            _wait(what, events)
            if extent.size:
                start = engine.clock.now()
                with refusing_if_it_fails(guest), opencl.translated():
                    route, place = move(extent)
                ends = (guest.id, place) if fills_tensor else (place, guest.id)
                engine.profiler.add_transfer(*ends, extent.size, start, engine.clock.now() - start, route)
        finally:
            _being_filled.pop(ticket, None)
            if ended is not None:
                ended.set_status(cl.command_execution_status.COMPLETE)

    return work


def _mover(tensor: Tensor, guest: GpuDevice, fills_tensor: bool) -> _Move:
    if fills_tensor:
        return lambda extent: _fill(tensor, guest, extent)
    if any(storage is tensor._storage for storage in list(_being_filled.values())):
        # The copy that fills it may be ahead in the queue, so its values are taken when this one's turn comes.
        return lambda extent: _sender(tensor, guest)(extent)
    return _sender(tensor, guest)


def _wait(what: str, events: list[Any]) -> None:
    try:
        for event in events:  # one by one, since they may be of several contexts
            event.wait()
    except cl.Error as error:
        raise ArgumentError(f"{what}: nothing was copied, since work that it waited for failed: {error}") from None


def _opencl_copy(tensor: Tensor, guest: GpuDevice) -> DeviceCopy | None:
    """The one in the buffer's own context if there is one, if the tensor's elements are in order there."""
    if not tensor._layout.is_dense:
        return None
    copies = [copy for copy in copies_of(tensor._storage) if copy.device.id.startswith("opencl:")]
    return min(copies, key=lambda copy: copy.device is not guest, default=None)


def _extent_in(copy: DeviceCopy, tensor: Tensor) -> Extent:
    if isinstance(copy, OpenclCopy):
        return copy.extent.part(tensor._offset, tensor._layout.nbytes)
    settle(copy.buffer)
    return extent_on(copy.device, copy.buffer.buffer, tensor._offset, tensor._layout.nbytes)


def _sender(tensor: Tensor, guest: GpuDevice) -> _Move:
    """It holds the tensor's present buffer, which later writes replace unless others own it."""
    engine, copy = tensor._engine, _opencl_copy(tensor, guest)
    if copy and (copy.device is guest or not tensor._storage.host):
        return lambda extent: (routes.copy(_extent_in(copy, tensor), extent), copy.device.id)
    snapshot = None if tensor._storage.shared else engine.memory.read(tensor)

    def send(extent: Extent) -> tuple[Route, str]:
        values = engine.memory.read(tensor) if snapshot is None else snapshot
        if not values.flags.c_contiguous:
            values = engine.memory.read(copy_in(engine, values))
        return routes.write(extent, _bytes_of(values)), HOST

    return send


def _fill(tensor: Tensor, guest: GpuDevice, extent: Extent) -> tuple[Route, str]:
    engine, storage, copy = tensor._engine, tensor._storage, _opencl_copy(tensor, guest)
    memory = engine.memory
    if isinstance(copy, OpenclCopy):
        return routes.copy(extent, _extent_in(copy, tensor)), copy.device.id
    if copy and extent.size == storage.size:
        # A new block, since a running op may be reading the old one.
        block = memory.allocate(copy.device, extent.size, memory.hold((), copy.device))
        route = routes.copy(extent, extent_on(copy.device, block.buffer, 0, extent.size))
        memory.move(storage_on(copy.device, block, extent.size), storage)
        return route, copy.device.id
    if tensor._layout.is_dense and not storage.shared:
        with memory.writing(tensor) as values:
            return routes.read(extent, _bytes_of(values)), HOST
    _, gathered = new_tensor(engine, dense(tensor.dtype, tensor.shape))
    route = routes.read(extent, _bytes_of(gathered))
    with memory.writing(tensor) as values:
        np.copyto(values, gathered)
    return route, HOST


def _bytes_of(values: Array) -> Array:
    return values.reshape(-1).view(INT8)
