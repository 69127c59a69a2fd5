"""One step of examples/kmeans.py, compiled, against the same code on NumPy and PyTorch."""

import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np

from benchmarks import report
from benchmarks.cases import Array, Case
from benchmarks.contenders import Call, Shunter
from benchmarks.everyday.report import PEERS, Library
from benchmarks.race import Race
from examples.kmeans import first_centres, step
from examples.word_table import download_table
from shunter._table import duration_text

_CLUSTERS = 64


class _StepCase(Case):
    def inputs(self) -> list[Array]:
        table = download_table()[1]
        return [table, first_centres(table, _CLUSTERS)]

    def sample(self, array: Array) -> Array:
        return array

    def checker(self) -> Callable[[Array], bool]:
        """A word that is about as near to two centres may go to either, and so move them a little."""
        expected = step(np, *(x.astype(np.float64) for x in self.inputs()))[0]
        return lambda answer: bool(
            np.median(np.abs(answer - expected)) < 1e-6 and np.allclose(answer, expected, 0, 1e-2)
        )


class _Stepper(Library):
    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        operands, function = list(map(self.usual.operand, inputs)), partial(step, sys.modules[self.library])
        runnable = self.usual._runtime.compile(function) if isinstance(self.usual, Shunter) else function
        return lambda: runnable(*operands)[0]


def measure_kmeans(threads: int, rounds: int) -> str:
    case = _StepCase("kmeans", "30,522 x 384", "kmeans", ((30522, 384), (_CLUSTERS, 384)))
    with closing(Race(threads, rounds, _Stepper)) as race:
        seconds, _ = race.run(case, [*PEERS, "auto"])
    cells = [f"{duration_text(seconds[peer])} (**{seconds[peer] / seconds['auto']:.2f}**)" for peer in PEERS]
    return report.table(["Shunter", "NumPy", "PyTorch"], [[duration_text(seconds["auto"]), *cells]])
