"""The profile's totals since the start, which a reset of the profile does not wind back."""

import threading
from collections import Counter
from typing import TypeAlias

from shunter.serving import Runtime

MOST_OPS = 256
OTHER_OPS = "other"

# By "ops" or "transfers" or "tuning", the quantity, and the labels' values.
Totals: TypeAlias = dict[tuple[str, str, tuple[str, ...]], float]


class WorkTotals:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lock = threading.Lock()
        self._before_reset: Totals = {}
        self._ops: set[str] = set()

    def read(self) -> Totals:
        with self._lock:
            return self._with_profile()

    def reset_profile(self) -> None:
        """Calls that end between the reading and the reset go uncounted."""
        self._runtime.synchronize()
        with self._lock:
            self._before_reset = self._with_profile()
            self._runtime.reset_profile()

    def _with_profile(self) -> Totals:
        profile, totals = self._runtime.profile(), Counter(self._before_reset)
        for row in profile["ops"]:
            for quantity in ("calls", "seconds", "bytes"):
                totals["ops", quantity, (self._label(row["op"]), row["backend"])] += row[quantity]
        for row in profile["transfers"]:
            for quantity in ("calls", "seconds", "bytes"):
                totals["transfers", quantity, (row["source"], row["target"])] += row[quantity]
        for quantity in ("trials", "seconds"):
            totals["tuning", quantity, ()] += profile["tuning"][quantity]
        return dict(totals)

    def _label(self, op: str) -> str:
        """A fused group is named after its ops, so users can make any number of names."""
        if "+" in op and op not in self._ops:
            if len(self._ops) >= MOST_OPS:
                return OTHER_OPS
            self._ops.add(op)
        return op
