"""The profile's rows as kernels: one for all the shapes of an op, with its share of what its device can do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FMA, MEMORY = "fma", "memory"


@dataclass(frozen=True, slots=True)
class Limits:
    """The best rates that a device's own matmul has reached, which are a little under the hardware's."""

    flops: Mapping[str, float]  # by dtype: float32, and float64 once that is in use
    bytes_per_second: float
    under_load: bool  # whether other work ran during every measurement

    def merged(self, old: "Limits | None") -> "Limits":
        if not old:
            return self
        flops = {**old.flops, **{dtype: max(rate, old.flops.get(dtype, 0)) for dtype, rate in self.flops.items()}}
        return Limits(flops, max(self.bytes_per_second, old.bytes_per_second), self.under_load and old.under_load)

    def describe(self) -> dict[str, Any]:
        return {
            "gflops": {dtype: rate / 1e9 for dtype, rate in self.flops.items()},
            "bytes_per_second": self.bytes_per_second,
            "basis": "measured",
            "under_load": self.under_load,
        }


def share_of_limit(rows: Sequence[dict[str, Any]], limits: Mapping[str, Limits]) -> dict[str, Any]:
    """For rows of one backend and dtype. A row takes at least its arithmetic's time, and at least its bytes'."""
    own = limits.get(rows[0]["backend"].partition("/")[0])
    peak = own.flops.get("float64" if rows[0]["dtype"] == "float64" else "float32") if own else None
    seconds = sum(row["seconds"] for row in rows)
    if not own or not peak or not seconds:
        return {"bound": None, "share_of_limit": None}
    least = {FMA: 0.0, MEMORY: 0.0}
    for row in rows:
        computing, moving = _gigaflops(row) * 1e9 / peak, row["bytes"] / own.bytes_per_second
        least[FMA if computing > moving else MEMORY] += max(computing, moving)
    return {"bound": max(least, key=least.__getitem__), "share_of_limit": sum(least.values()) / seconds}


def kernels_of(rows: Sequence[dict[str, Any]], limits: Mapping[str, Limits]) -> list[dict[str, Any]]:
    """Both `rows` and the result have the longest time first."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["op"], row["backend"], row["dtype"]].append(row)
    total = sum(row["seconds"] for row in rows)
    kernels = []
    for (op, backend, dtype), own in groups.items():
        seconds = sum(row["seconds"] for row in own)
        busiest = next((row for row in own if row["shapes"]), own[0])
        kernels.append(
            {
                "op": op,
                "backend": backend,
                "dtype": dtype,
                "rows": len(own),
                "shapes": busiest["shapes"],
                "reason": busiest["reason"],
                "calls": sum(row["calls"] for row in own),
                "seconds": seconds,
                "share_of_time": seconds / total if total else 0.0,
                "bytes": sum(row["bytes"] for row in own),
                "gflops": sum(map(_gigaflops, own)) / seconds if seconds else 0.0,
            }
            | share_of_limit(own, limits)
        )
    return sorted(kernels, key=lambda kernel: -kernel["seconds"])


def _gigaflops(row: dict[str, Any]) -> float:
    return float(row["gflops"] * row["seconds"])
