"""Copies between the host and OpenCL buffers of any context, each by the cheapest route that its flags allow.

Each has ended when it returns, and gives its route.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyopencl as cl

from shunter._backends.interface import Route
from shunter._dtypes import INT8, Array

CHUNK_BYTES = 8 << 20
_FLAGS = cl.mem_flags
_KERNEL_ACCESS = _FLAGS.READ_WRITE | _FLAGS.READ_ONLY | _FLAGS.WRITE_ONLY
_HOST_ACCESS = _FLAGS.HOST_NO_ACCESS | _FLAGS.HOST_READ_ONLY | _FLAGS.HOST_WRITE_ONLY
_ON_THE_HOST = _FLAGS.USE_HOST_PTR | _FLAGS.ALLOC_HOST_PTR
_map_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_map_locks_lock = threading.Lock()


def flags_of(buffer: Any) -> int:
    """With those that a sub-buffer inherits, which some drivers leave out."""
    flags: int = buffer.flags
    if (parent := buffer.associated_memobject) is not None:
        for group in (_KERNEL_ACCESS, _HOST_ACCESS, _ON_THE_HOST):
            flags |= 0 if flags & group else parent.flags & group
    return flags


@dataclass(frozen=True, slots=True)
class Extent:
    """Bytes of a buffer, and an in-order queue of its context."""

    queue: Any
    buffer: Any
    start: int
    size: int

    def part(self, start: int, size: int) -> Extent:
        return replace(self, start=self.start + start, size=size)

    def lets_the_host(self, write: bool) -> bool:
        barred = _FLAGS.HOST_NO_ACCESS | (_FLAGS.HOST_READ_ONLY if write else _FLAGS.HOST_WRITE_ONLY)
        return not flags_of(self.buffer) & barred

    def mapping_route(self, write: bool) -> Route | None:
        """None unless the host may map it, and that copies nothing."""
        if not self.lets_the_host(write):
            return None
        flags = flags_of(self.buffer)
        # Asking an OpenCL 1.2 driver is an error.
        with suppress(cl.Error):
            if flags & _FLAGS.USE_HOST_PTR and self.buffer.uses_svm_pointer:
                return "svm"
        return "mapped" if flags & _ON_THE_HOST or self.queue.device.host_unified_memory else None

    def mapped(self, write: bool) -> Array:
        """It is unmapped when the last view of it goes."""
        return np.asarray(_Mapping(self, write))


def _map_lock(extent: Extent) -> threading.RLock:
    """One for each buffer. PoCL knows a mapping by its address, so an unmap can free one that is still being made."""
    root, _ = _place_in_root(extent)
    with _map_locks_lock:
        return _map_locks.setdefault(root, threading.RLock())


class _Mapping:
    def __init__(self, extent: Extent, write: bool) -> None:
        self._queue, self._map = extent.queue, None
        self._lock = _map_lock(extent)
        flags = cl.map_flags.WRITE_INVALIDATE_REGION if write else cl.map_flags.READ
        with self._lock:
            mapping: Any = cl.enqueue_map_buffer(extent.queue, extent.buffer, flags, extent.start, (extent.size,), INT8)
        array, _ = mapping
        self._map = array.base
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, not write)}

    def __del__(self) -> None:
        # pyopencl would not wait, and the buffer's owner may use it at once on another queue.
        if self._map is not None:
            with suppress(cl.Error), self._lock:
                self._map.release(self._queue).wait()


class _HostDoor:
    """Queues copies of parts of an extent. Where the host is barred, they go through a buffer of our own."""

    def __init__(self, extent: Extent, write: bool) -> None:
        self._extent, self._between = extent, None
        if not extent.lets_the_host(write):
            self._between = cl.Buffer(extent.queue.context, _FLAGS.READ_WRITE, min(CHUNK_BYTES, extent.size))

    def read(self, start: int, target: Array) -> Any:
        queue, source, start = self._extent.queue, self._extent.buffer, self._extent.start + start
        if self._between is not None:
            cl.enqueue_copy(queue, self._between, source, byte_count=target.size, src_offset=start)
            source, start = self._between, 0
        return self._flushed(cl.enqueue_copy(queue, target, source, src_offset=start, is_blocking=False))

    def write(self, start: int, source: Array) -> Any:
        queue, target, start = self._extent.queue, self._extent.buffer, self._extent.start + start
        if self._between is None:
            return self._flushed(cl.enqueue_copy(queue, target, source, dst_offset=start, is_blocking=False))
        cl.enqueue_copy(queue, self._between, source)
        return self._flushed(cl.enqueue_copy(queue, target, self._between, byte_count=source.size, dst_offset=start))

    def _flushed(self, event: Any) -> Any:
        self._extent.queue.flush()
        return event


def _chunks(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES))


def read(source: Extent, target: Array) -> Route:
    if route := source.mapping_route(write=False):
        np.copyto(target, source.mapped(write=False))
        return route
    door, is_direct = _HostDoor(source, write=False), source.lets_the_host(write=False)
    for start, size in [(0, source.size)] if is_direct else _chunks(source.size):
        door.read(start, target[start : start + size]).wait()
    return "direct" if is_direct else "staged"


def write(target: Extent, source: Array) -> Route:
    if route := target.mapping_route(write=True):
        np.copyto(target.mapped(write=True), source)
        return route
    door, is_direct = _HostDoor(target, write=True), target.lets_the_host(write=True)
    for start, size in [(0, target.size)] if is_direct else _chunks(target.size):
        door.write(start, source[start : start + size]).wait()
    return "direct" if is_direct else "staged"


def copy(source: Extent, target: Extent) -> Route:
    if source.queue.context == target.queue.context:
        return _copy_in_context(source, target)
    if route := source.mapping_route(write=False):
        return "staged" if write(target, source.mapped(write=False)) == "staged" else route
    if route := target.mapping_route(write=True):
        return "staged" if read(source, target.mapped(write=True)) == "staged" else route
    # One chunk is read while the last is written.
    out, into = _HostDoor(source, write=False), _HostDoor(target, write=True)
    staging, writing = np.empty((2, min(CHUNK_BYTES, source.size)), np.int8), None
    for number, (start, size) in enumerate(_chunks(source.size)):
        chunk = staging[number % 2, :size]
        out.read(start, chunk).wait()
        if writing is not None:
            writing.wait()
        writing = into.write(start, chunk)
    assert writing is not None
    writing.wait()
    return "staged"


def _copy_in_context(source: Extent, target: Extent) -> Route:
    (root, start), (other_root, other_start) = map(_place_in_root, (source, target))
    if (root, start) == (other_root, other_start):
        return "in place"
    if root == other_root and abs(start - other_start) < source.size:  # OpenCL refuses an overlap
        spare = Extent(source.queue, cl.Buffer(source.queue.context, _FLAGS.READ_WRITE, source.size), 0, source.size)
        _copy_in_context(source, spare)
        source = spare
    cl.enqueue_copy(
        source.queue,
        target.buffer,
        source.buffer,
        byte_count=source.size,
        src_offset=source.start,
        dst_offset=target.start,
    ).wait()
    return "device copy"


def _place_in_root(extent: Extent) -> tuple[int, int]:
    parent = extent.buffer.associated_memobject
    if parent is None:
        return extent.buffer.int_ptr, extent.start
    return parent.int_ptr, extent.buffer.offset + extent.start
