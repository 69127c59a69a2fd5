"""Runs the jobs of new_shapes.py in turns, and gives their table."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from benchmarks.new_shapes import EAGER_ROUNDS, MANY_SHAPES, SENTENCES, SHAPES, SMALL_CALLS
from benchmarks.report import table
from shunter._table import duration_text

_ROUNDS, _ROUNDS_OF_A_SHORT_JOB = 7, 31
Runs = list[dict[str, Any]]


def _in_turns(*jobs: str, rounds: int = _ROUNDS) -> list[Runs]:
    runs: list[Runs] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, own in zip(jobs, runs, strict=True):
            with tempfile.TemporaryDirectory() as empty:
                command = [sys.executable, "-m", "benchmarks.new_shapes", *job.split()]
                own.append(json.loads(subprocess.check_output(command, env=os.environ | {"SHUNTER_CACHE_DIR": empty})))
    return runs


def _median(runs: Runs, figure: str = "seconds") -> Any:
    return np.median([run[figure] for run in runs], axis=0)


def _low(runs: Runs, figure: str = "seconds") -> Any:
    """A burst of other load on the host can cover a whole job, so this is the 10th percentile, as in race.py."""
    return np.percentile([run[figure] for run in runs], 10, axis=0)


def _row(work: str, ours: float, against: str, theirs: float, most: float | None) -> list[str]:
    verdict = "" if most is None else "yes" if ours <= most * theirs else "**no**"
    limit = "" if most is None else f"{most:.3g}"
    return [work, duration_text(ours), f"{against}: {duration_text(theirs)}", f"{ours / theirs:.2f}", limit, verdict]


def _agreeing(ours: Runs, theirs: Runs) -> tuple[Runs, Runs]:
    np.testing.assert_allclose(ours[0]["answer"], theirs[0]["answer"], rtol=1e-4, atol=1e-4)
    return ours, theirs


def _rows(threads: int, notes: list[str]) -> Iterator[list[str]]:
    for count in EAGER_ROUNDS:
        turns = _in_turns(f"eager shunter {count}", f"eager numpy {count}", rounds=_ROUNDS_OF_A_SHORT_JOB)
        own, peers = map(_low, _agreeing(*turns))
        yield _row(f"{count:,} rounds of eager ops on random shapes", own, "NumPy", peers, 1.25)

    models = (30, 64), (6, 384)
    for (layers, width), runs in zip(models, _in_turns(*(f"pipeline {n} {d}" for n, d in models)), strict=True):
        work = f"{layers} layers of width {width}, first pass over {SHAPES} new lengths"
        yield _row(work, _low(runs, "first_pass"), "warm", _low(runs, "warm"), 1.15)
        notes.append(f"The first call of the {layers} layers takes {duration_text(_median(runs, 'first_call'))}.")

    ours, theirs = _agreeing(*_in_turns(f"sentences shunter {threads}", f"sentences onnxruntime {threads}"))
    yield _row(f"MiniLM on {SENTENCES} sentences, first pass", _low(ours), "ONNX Runtime", _low(theirs), 1 / 1.1)
    peaks = (f"{_median(runs, 'bytes') / 2**20:.0f} MiB" for runs in (ours, theirs))
    notes.append("MiniLM's process peaks at {}, and ONNX Runtime's at {}.".format(*peaks))

    ours, theirs = _in_turns("small_calls shunter", "small_calls torch")
    for call in SMALL_CALLS:
        yield _row(f"`{call}`, warm", _low(ours, call), "PyTorch", _low(theirs, call), 1.5)

    many, searches = _in_turns("many_shapes", "searches")
    seconds, memory = _low(many), _median(many, "bytes")
    yield _row(f"A call, in the last tenth of {MANY_SHAPES:,} new shapes", seconds[-1], "the second", seconds[1], None)
    notes.append(
        f"From that second tenth to the last, the process grows by {(memory[-1] - memory[1]) / 2**20:.1f} MiB."
    )
    slowest, first = (median(max(run["seconds"][calls]) for run in searches) for calls in (slice(1, None), slice(1)))
    yield _row("The slowest of searches 2 to 100 of 200,000 x 384", slowest, "the first", first, None)


def measure_new_shapes(threads: int) -> str:
    notes: list[str] = []
    rows = table(["Work", "Time", "Against", "Ratio", "At most", "Met"], _rows(threads, notes))
    return f"{rows}\n\n{' '.join(notes)}"
