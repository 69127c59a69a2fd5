"""The models where nothing is warm: a fresh process's first pass over changing shapes, and then calls 100 ms apart.

`python -m benchmarks.models.cold MODEL...` runs some of them.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.contenders import Call, Contender
from benchmarks.models.checking import agrees
from benchmarks.models.files import model_file
from benchmarks.models.first_answer import RUNNERS
from benchmarks.models.inputs import CASES, PASSES, inputs_of
from benchmarks.race import _Runner
from benchmarks.report import table
from shunter._detect.limits import usable_threads
from shunter._table import duration_text

_OURS, *_PEERS = RUNNERS
_TURNS_OF_A_PASS = 16
_PAUSE_SECONDS = 0.1
_TURNS_APART, _CALLS_APART = 4, 3  # in each turn


@dataclass(frozen=True)
class _Turn(Case):
    """Some calls of the model that is its group, each after a pause."""

    calls: Sequence[dict[str, Array]] = ()
    pause: float = 0

    def answer(self, result: Any) -> Any:
        return result


class _FreshRuntime(Contender):
    """It makes no call but those that are timed."""

    version = ""

    def __init__(self, name: str, threads: int) -> None:
        self._load, self._run = partial(RUNNERS[name], threads=threads), None

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        assert isinstance(case, _Turn)
        self._run = self._run or self._load(model_file(case.group))
        return partial(self._take, case)

    def settle(self, call: Call) -> None:
        pass

    def _take(self, turn: _Turn) -> tuple[list[float], list[Array]]:
        """Each call's seconds, and the last one's results."""
        seconds, results = [], []
        for inputs in turn.calls:
            if turn.pause:
                time.sleep(turn.pause)
            start = time.perf_counter()
            results = self._run(inputs)
            seconds.append(time.perf_counter() - start)
        return seconds, [np.array(x) for x in results]


def _in_turns(runners: dict[str, _Runner], turns: Sequence[_Turn]) -> dict[str, list[float]]:
    """Each runtime's seconds for each call. Its last answer is checked."""
    seconds, results = {name: list[float]() for name in runners}, {}
    for turn in turns:
        for name, runner in runners.items():
            (times, results[name]), _ = runner.ask(turn)
            seconds[name] += times
    if not agrees(turn.group, turn.calls[-1], results[_OURS], results["ONNX Runtime"]):
        raise AssertionError(f"{_OURS} gave a wrong answer for {turn.group}")
    return seconds


def _times(model: str, threads: int) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Those of the first pass, and those of calls that lie apart."""
    turn = partial(_Turn, model, "", "model", ())
    make, sizes = CASES[model]
    calls, steady = [make(*size) for size in PASSES[model]], inputs_of(model, next(iter(sizes)))
    step = -(-len(calls) // _TURNS_OF_A_PASS)
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        with patch.dict(os.environ, SHUNTER_CACHE_DIR=cache):
            runners = {name: stack.enter_context(closing(_Runner(_FreshRuntime, name, threads))) for name in RUNNERS}
        first_pass = _in_turns(runners, [turn(calls=calls[at : at + step]) for at in range(0, len(calls), step)])
        return first_pass, _in_turns(
            runners, [turn(calls=[steady] * _CALLS_APART, pause=_PAUSE_SECONDS)] * _TURNS_APART
        )


def _cells(seconds: dict[str, float]) -> tuple[list[str], float]:
    """Also gives the ratio to the better peer."""
    ratios = [seconds[peer] / seconds[_OURS] for peer in _PEERS]
    return [duration_text(seconds[_OURS]), *(f"{x:.2f}" for x in ratios), f"**{min(ratios):.2f}**"], min(ratios)


def measure_cold(threads: int, models: Sequence[str] = tuple(CASES)) -> str:
    passes, apart, ratios = [], [], []
    for model in models:
        first_pass, sparse = _times(model, threads)
        pass_cells, pass_ratio = _cells({name: sum(times) for name, times in first_pass.items()})
        apart_cells, apart_ratio = _cells({name: statistics.median(times) for name, times in sparse.items()})
        passes.append([model, str(len(PASSES[model])), duration_text(first_pass[_OURS][0]), *pass_cells])
        apart.append([model, next(iter(CASES[model][1])), *apart_cells])
        ratios.append((pass_ratio, apart_ratio))
        print(*passes[-1], "|", *apart_cells, sep="  ", file=sys.stderr)
    pass_mean, apart_mean = map(statistics.geometric_mean, zip(*ratios, strict=True))
    return "\n\n".join(
        [
            table(["Model", "Calls", "The first of them", "First pass", *_PEERS, "Best peer"], passes),
            table(["Model", "Input", "100 ms apart", *_PEERS, "Best peer"], apart),
            f"The geometric mean is {pass_mean:.2f} for a first pass, and {apart_mean:.2f} for calls 100 ms apart.",
        ]
    )


if __name__ == "__main__":
    print(measure_cold(usable_threads(), sys.argv[1:] or tuple(CASES)))
