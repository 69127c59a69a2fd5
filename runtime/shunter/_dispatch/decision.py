"""What `Runtime.explain` answers."""

from dataclasses import dataclass

from shunter._table import duration_text, text_table


@dataclass(frozen=True, slots=True)
class Candidate:
    """A backend's best way to run the call. `measured` is false while its time is only an estimate."""

    backend: str
    kernel_seconds: float
    transfer_seconds: float
    measured: bool
    variant: str


@dataclass(frozen=True, slots=True)
class Decision:
    """Where a call would run, why, and what else was considered."""

    backend: str
    reason: str
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        rows = [
            (
                "*" * (candidate.backend == self.backend),
                candidate.backend,
                duration_text(candidate.kernel_seconds),
                duration_text(candidate.transfer_seconds),
                "measured" if candidate.measured else "estimated",
                candidate.variant,
            )
            for candidate in self.candidates
        ]
        table = text_table(("", "backend", "kernel", "transfer", "source", "variant"), rows, numeric=range(2, 4))
        return f"{self.backend}: {self.reason}\n{table}"
