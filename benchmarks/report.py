"""The results as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.cases import Case
from benchmarks.contenders import PEERS
from benchmarks.limits import Limits
from shunter._table import duration_text


@dataclass(frozen=True)
class Result:
    case: Case
    seconds: dict[str, float]
    chosen: str | None
    limits: Limits

    def ratio(self, contender: str) -> float:
        """Above 1 is faster than the best peer."""
        return min(self.seconds[peer] for peer in PEERS) / self.seconds[contender]

    @property
    def auto_loss(self) -> float:
        """The share of time that `auto` takes beyond the best pinned backend."""
        pinned = [seconds for name, seconds in self.seconds.items() if "/" in name and " " not in name]
        return self.seconds["auto"] / min(pinned) - 1


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


@dataclass(frozen=True)
class Run:
    results: Sequence[Result]
    own: str  # our widest kernels
    cache_bytes: int

    def fma_share(self, result: Result) -> float:
        wide = 2 if result.case.dtype == "float64" else 1
        return wide * result.case.flops / result.seconds[self.own] / result.limits.flops_per_second

    def memory_share(self, result: Result) -> float:
        """A search reads a sketch of its rows, with a byte for each value."""
        moved = result.case.bytes / (4 if result.case.op == "search" else 1)
        return moved / result.seconds[self.own] / result.limits.bytes_per_second if moved > self.cache_bytes else 0

    def nearest_limit(self, result: Result) -> tuple[float, str]:
        return max((self.fma_share(result), "FMA"), (self.memory_share(result), "memory"))


def case_table(run: Run) -> str:
    own = run.own

    def row(result: Result) -> list[str]:
        seconds, unpacked = result.seconds, f"{own} unpacked"
        share, limit = run.nearest_limit(result)
        return [
            f"{result.case.group} {result.case.name}",
            duration_text(seconds[own]),
            *(f"{seconds[peer] / seconds[own]:.2f}" for peer in PEERS),
            f"**{result.ratio(own):.2f}**",
            f"{result.ratio(unpacked):.2f}" if unpacked in seconds else "",
            f"{result.ratio('auto'):.2f}" + (f" ({result.chosen})" if result.chosen != own else ""),
            f"{share:.0%} {limit}" if share >= 0.2 else "in cache",
        ]

    header = ["Case", f"`{own}`", "NumPy", "PyTorch", "ONNX Runtime", "Best peer", "Unpacked", "`auto`", "Limit"]
    return table(header, map(row, run.results))


def budget_table(budgets: dict[str, Any]) -> str:
    rows = [
        ["`import shunter`, after NumPy", duration_text(budgets["import_seconds"])],
        [
            "Peak memory of a 2048 matmul and its tuning, beyond operands, packed weights and result",
            f"{budgets['scratch_bytes'] / 2**20:.1f} MiB",
        ],
        [
            "The same for attention of length 16,384 and width 64",
            f"{budgets['attention_scratch_bytes'] / 2**20:.1f} MiB",
        ],
        *(
            [
                f"First call of a new process, matmul {tuple(shape)}",
                f"{duration_text(first)}; steady {duration_text(steady)}",
            ]
            for shape, first, steady in budgets["first_calls"]
        ),
        *(
            [
                f"A pipeline of {steps:,} softmax step{'s' * (steps > 1)} on four elements, call and kernels included",
                f"{duration_text(steady / steps)} a step; {duration_text(first)} for the first call, which plans it",
            ]
            for steps, first, steady in budgets["plans"]
        ),
    ]
    return table(["Cost", "Measured"], rows)
