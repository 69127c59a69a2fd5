"""Copies between host and device through a ring of pinned chunks: the host works on one while the bus moves another."""

import ctypes
from collections import deque

import numpy as np
from cupy.cuda import runtime

from shunter._backends.cuda.streams import Lane

CHUNK_BYTES = 2 << 20
_CHUNKS = 8


class _Chunk:
    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        self.moved: int = runtime.eventCreateWithFlags(runtime.eventDisableTiming)


class Staging:
    """For one direction. The lane's context has to be current."""

    def __init__(self, lane: Lane) -> None:
        self.lane, self._size = lane, CHUNK_BYTES
        pinned = runtime.hostAlloc(_CHUNKS * self._size, runtime.hostAllocDefault)
        self._ring = deque(_Chunk(pinned + number * self._size, self._size) for number in range(_CHUNKS))

    def upload(self, address: int, source: memoryview) -> None:
        """Returns once `source` has been read, while the last chunks are still on their way."""
        data, stream = np.frombuffer(source, np.uint8), self.lane.handle
        for start in range(0, data.size, self._size):
            part, chunk = data[start : start + self._size], self._ring[0]
            self._ring.rotate(-1)
            runtime.eventSynchronize(chunk.moved)
            chunk.bytes[: part.size] = part
            runtime.memcpyAsync(address + start, chunk.address, part.size, runtime.memcpyHostToDevice, stream)
            runtime.eventRecord(chunk.moved, stream)

    def download(self, address: int, target: memoryview) -> None:
        """Returns once `target` is filled."""
        data, stream = np.frombuffer(target, np.uint8), self.lane.handle
        parts = [data[start : start + self._size] for start in range(0, data.size, self._size)]
        asked = 0
        for number, part in enumerate(parts):
            while asked < min(len(parts), number + _CHUNKS):
                chunk, source = self._ring[asked % _CHUNKS], address + asked * self._size
                runtime.memcpyAsync(chunk.address, source, parts[asked].size, runtime.memcpyDeviceToHost, stream)
                runtime.eventRecord(chunk.moved, stream)
                asked += 1
            chunk = self._ring[number % _CHUNKS]
            runtime.eventSynchronize(chunk.moved)
            part[:] = chunk.bytes[: part.size]
