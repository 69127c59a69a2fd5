"""The latest kernels and transfers in the Trace Event Format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shunter._profiling.clock import Clock


class Kind(NamedTuple):
    name: str
    track: str
    details: dict[str, Any]


def trace_of(events: Sequence[Sequence[int]], kinds: Mapping[int, Kind], clock: Clock) -> dict[str, Any]:
    """Each event is a kind's number, a start and a duration, in ticks."""
    known = sorted((start, ticks, number) for number, start, ticks in events if number in kinds)
    lane_ends: defaultdict[str, list[int]] = defaultdict(list)
    lanes: dict[str, int] = {}
    slices = []
    for start, ticks, number in known:
        name, track, details = kinds[number]
        # Slices of one track must not overlap, and those of several calling threads can.
        ends = lane_ends[track]
        lane = next((lane for lane, end in enumerate(ends) if end <= start), len(ends))
        ends[lane : lane + 1] = [start + ticks]
        thread = lanes.setdefault(f"{track} ({lane + 1})" if lane else track, len(lanes) + 1)
        # Whole nanoseconds, as Perfetto keeps them, so that slices that touch are not rounded into each other.
        begin, end = (round(clock.seconds(moment - known[0][0]) * 1e9) for moment in (start, start + ticks))
        times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
        slices.append({"name": name, "ph": "X", "pid": 1, "tid": thread, **times, "args": details})
    names = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "shunter"}}]
    names += [{"name": "thread_name", "ph": "M", "pid": 1, "tid": n, "args": {"name": t}} for t, n in lanes.items()]
    return {"traceEvents": names + slices}
