"""Our work on other libraries' memory, in order with theirs. Streams wait for each other, and the host for nothing."""

import sys
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from cupy.cuda import get_current_stream, runtime

from shunter._backends.cuda.context import Current
from shunter._backends.cuda.streams import Lane
from shunter._native import CudaQueue, DeviceBuffer

DEFAULT_STREAM = 1  # the legacy one, which is in order with every stream that was not made non-blocking


class Lenders:
    def __init__(self, ordinal: int, compute: Lane, submitter: CudaQueue) -> None:
        self._ordinal, self._compute, self._submitter = ordinal, compute, submitter
        self._in_use: deque[tuple[int, object]] = deque()  # by which submission, and what keeps the memory alive
        self._lock = threading.Lock()

    def _streams(self, named: Iterable[int | None]) -> set[int]:
        """Where this thread's libraries queue their work for the card. Its context has to be current."""
        streams = {DEFAULT_STREAM, get_current_stream(self._ordinal).ptr, *named}
        torch: Any = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            streams.add(torch.cuda.current_stream(self._ordinal).cuda_stream)
        return {stream for stream in streams if stream}

    def wait_for_theirs(self, named: Iterable[int | None]) -> None:
        """Our next kernels come after what they have queued."""
        with Current(self._compute.context):
            for stream in self._streams(named):
                span = self._compute.span()
                runtime.eventRecord(span.end, stream)
                self._compute.wait_for(span)

    def hand_back(self, buffer: DeviceBuffer, owner: object, named: Iterable[int | None]) -> None:
        """What they queue next comes after our kernels on the buffer, and they cannot free it meanwhile."""
        with Current(self._compute.context):
            for stream in self._streams(named):
                self._submitter.order(stream, buffer.used)
        self.release_finished()
        self._in_use.append((buffer.used, owner))

    def release_finished(self) -> None:
        released = []  # Freeing them runs their libraries' code, so that waits until the lock is given up.
        with self._lock:
            while self._in_use and self._submitter.has_finished(self._in_use[0][0]):
                released.append(self._in_use.popleft())
