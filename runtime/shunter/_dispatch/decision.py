"""What `Runtime.explain` answers, and where each of its figures comes from."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from shunter._table import duration_text, text_table

MEASURED = "measured"  # in calls of these very layouts, or in a trial of their size
FROM_A_SMALLER_TRIAL = "scaled from a smaller trial"
FROM_A_TRIAL = "scaled from a trial"  # of another size, of a group's main op, or by how the winner's calls went
FROM_NEARBY_SIZES = "scaled from trials of nearby sizes"
ESTIMATED = "estimated"
_SUREST_FIRST = (MEASURED, FROM_A_SMALLER_TRIAL, FROM_A_TRIAL, FROM_NEARBY_SIZES, ESTIMATED)


def least_sure(evidence: Iterable[str]) -> str:
    """The evidence for a figure that is worked out from several."""
    return max(evidence, key=_SUREST_FIRST.index, default=ESTIMATED)


def basis_of(evidence: str) -> str:
    """measured, scaled or estimated."""
    return evidence.partition(" ")[0]


def figure_text(seconds: float, evidence: str) -> str:
    return f"{duration_text(seconds)} ({evidence})"


@dataclass(frozen=True, slots=True)
class Candidate:
    """One way to run a call. `basis` and `evidence` are of `kernel_seconds`; `transfer_seconds` is an estimate."""

    backend: str
    kernel_seconds: float
    transfer_seconds: float
    measured: bool
    variant: str
    basis: str = ESTIMATED
    evidence: str = ESTIMATED

    @classmethod
    def of(cls, backend: str, variant: str, seconds: float, evidence: str, transfer_seconds: float) -> Self:
        return cls(backend, seconds, transfer_seconds, evidence == MEASURED, variant, basis_of(evidence), evidence)


@dataclass(frozen=True, slots=True)
class Decision:
    """Where a call would run, why, and each backend's best way to run it."""

    backend: str
    reason: str
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        chosen = next((each for each in self.candidates if each.backend == self.backend), None)
        rows = [
            (
                "*" if candidate is chosen else "",
                candidate.backend,
                duration_text(candidate.kernel_seconds),
                candidate.evidence,
                figure_text(candidate.transfer_seconds, ESTIMATED) if candidate.transfer_seconds else "none",
                candidate.variant,
            )
            for candidate in self.candidates
        ]
        table = text_table(("", "backend", "kernel", "basis", "transfer", "variant"), rows, numeric=range(2, 3))
        return f"{self.backend}: {self.reason}\n{table}"
