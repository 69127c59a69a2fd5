"""Streams, and the events that time and order the work on them."""

from collections import deque

from cupy.cuda import Stream, runtime

from shunter._backends.cuda.context import Current
from shunter._profiling.clock import system_clock

NOT_READY = 600


class Lane:
    """A stream that does not wait for the default one, with its spare events. Its context has to be current."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.stream = Stream(non_blocking=True)
        self.handle: int = self.stream.ptr
        self.spare_events: deque[tuple[int, int]] = deque()

    def wait_for(self, span: "Span") -> None:
        runtime.streamWaitEvent(self.handle, span.end)

    def span(self) -> "Span":
        events = self.spare_events.pop() if self.spare_events else (runtime.eventCreate(), runtime.eventCreate())
        return Span(self, *events)


class Span:
    """The work that was queued on a lane inside its `with`, and that work's completion."""

    __slots__ = ("_lane", "_start", "end")

    def __init__(self, lane: Lane, start: int, end: int) -> None:
        self._lane, self._start, self.end = lane, start, end

    def __enter__(self) -> None:
        runtime.eventRecord(self._start, self._lane.handle)

    def __exit__(self, *exception: object) -> None:
        runtime.eventRecord(self.end, self._lane.handle)

    def __del__(self) -> None:
        # A stream that waits for an event keeps waiting for the same work when the event is recorded anew.
        self._lane.spare_events.append((self._start, self.end))

    def done(self) -> bool:
        with Current(self._lane.context):
            status = runtime.eventQuery(self.end)
            if status != NOT_READY:
                runtime.check_status(status)
            return bool(status != NOT_READY)

    def wait(self) -> int:
        with Current(self._lane.context):
            runtime.eventSynchronize(self.end)
            milliseconds = runtime.eventElapsedTime(self._start, self.end)
        return max(1, system_clock().ticks(milliseconds / 1e3))
