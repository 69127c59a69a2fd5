"""Totals and percentiles for each op, backend, dtype and set of shapes."""

import math
from collections.abc import Mapping
from typing import Any

from shunter._dtypes import Shape
from shunter._native import ProfileRows, Tally, Timeline
from shunter._profiling.clock import Clock
from shunter._profiling.roofline import Limits, kernels_of, share_of_limit
from shunter._profiling.trace import Kind, trace_of

# Past this many rows, further shapes share one row for each op, backend and dtype.
MOST_ROWS = 1024


class Profiler:
    """Native code keeps the rows of ops, and adds those of the sizes that it plans itself."""

    def __init__(self, clock: Clock, timeline: Timeline, rows: ProfileRows) -> None:
        self.clock = clock
        self._timeline, self._rows = timeline, rows
        self._kinds: dict[tuple[str, str, str], tuple[str, str, str]] = {}
        self.reset()

    def reset(self) -> None:
        self._rows.clear()
        self._transfers: dict[tuple[str, str, str], Tally] = {}
        self._trials = Tally()
        self._timeline.clear()

    def kind(self, op: str, backend: str, dtype: str) -> tuple[str, str, str]:
        """Rows know their kind by identity."""
        return self._kinds.setdefault((op, backend, dtype), (op, backend, dtype))

    def op_row(self, op: str, backend: str, dtype: str, shapes: tuple[Shape, ...], reason: str) -> Tally:
        """The tally that such calls add themselves to, until the next reset."""
        return self._rows.tally(self.kind(op, backend, dtype), shapes, reason)

    def add_transfer(self, source: str, target: str, size: int, start: int, ticks: int, route: str = "") -> None:
        """Only memory that others own has a choice of `route`."""
        key = source, target, route
        tally = self._transfers.get(key) or self._transfers.setdefault(key, Tally())
        tally.add(ticks, 0, size)
        self._timeline.add(tally.id, start, ticks)

    def add_trial(self, ticks: int) -> None:
        self._trials.add(ticks, 0, 0)

    def tuning_totals(self) -> dict[str, Any]:
        return {"trials": self._trials.calls, "seconds": self.clock.seconds(self._trials.ticks)}

    def kinds_in_use(self) -> set[tuple[str, str, str]]:
        """The op, backend and dtype of the calls so far."""
        return {kind for kind, _, _, tally in self._rows.list() if tally.calls}

    def report(self, limits: Mapping[str, Limits]) -> dict[str, Any]:
        ops: list[dict[str, Any]] = [
            {"op": op, "backend": backend, "dtype": dtype, "shapes": [list(shape) for shape in shapes]}
            | self._totals(tally)
            | self._speeds(tally)
            | {"reason": reason}
            for (op, backend, dtype), shapes, reason, tally in sorted(self._rows.list(), key=lambda row: row[-1].id)
            if tally.calls
        ]
        ops = [row | share_of_limit([row], limits) for row in sorted(ops, key=lambda row: -row["cycles"])]
        return {
            "clock": {"source": self.clock.source, "hz": self.clock.hz},
            "limits": {device: own.describe() for device, own in limits.items()},
            "kernels": kernels_of(ops, limits),
            "ops": ops,
            "transfers": [
                {"source": source, "target": target} | ({"route": route} if route else {}) | self._totals(tally)
                for (source, target, route), tally in list(self._transfers.items())
            ],
            "tuning": self.tuning_totals(),
        }

    def trace(self) -> dict[str, Any]:
        kinds = {
            tally.id: Kind(
                op, backend.partition("/")[0], {"backend": backend, "dtype": dtype, "shapes": tuple(shapes) or None}
            )
            for (op, backend, dtype), shapes, _, tally in self._rows.list()
        }
        for (source, target, route), tally in list(self._transfers.items()):
            track = f"{target if source == 'cpu' else source} transfers"
            kinds[tally.id] = Kind(f"{source} to {target}", track, {"route": route} if route else {})
        return trace_of(self._timeline.events, kinds, self.clock)

    def _totals(self, tally: Tally) -> dict[str, Any]:
        ticks = tally.ticks
        return {
            "calls": tally.calls,
            "cycles": ticks,
            "seconds": self.clock.seconds(ticks),
            "bytes": int(tally.bytes),
        }

    def _speeds(self, tally: Tally) -> dict[str, Any]:
        latest = sorted(tally.latest)
        percentiles = {
            f"p{percent}_seconds": self.clock.seconds(latest[math.ceil(len(latest) * percent / 100) - 1])
            for percent in (50, 99)
        }
        return {"gflops": tally.flops / self.clock.seconds(max(1, tally.ticks)) / 1e9} | percentiles
