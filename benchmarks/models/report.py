"""The models' tables: warm runs side by side, and fresh processes to their first answer."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Array, Case
from benchmarks.contenders import Call, Contender
from benchmarks.limits import Probe
from benchmarks.models import first_answer
from benchmarks.models.checking import agrees
from benchmarks.models.files import model_file
from benchmarks.models.first_answer import RUNNERS, onnxruntime_runner
from benchmarks.models.inputs import CASES, inputs_of
from benchmarks.race import Race
from benchmarks.report import table
from shunter._table import duration_text

_PEERS = "ONNX Runtime", "OpenVINO"
_STARTS = 5


class _ModelCase(Case):
    """Its group is the model, and its name the size."""

    def inputs(self) -> list[Array]:
        return list(inputs_of(self.group, self.name).values())

    def answer(self, result: Any) -> Any:
        return [np.array(x) for x in result]

    def checker(self) -> Callable[[Any], bool]:
        inputs = inputs_of(self.group, self.name)
        wanted = onnxruntime_runner(model_file(self.group), threads=1)(inputs)
        return lambda answer: agrees(self.group, inputs, answer, wanted)


class _Runtime(Contender):
    def __init__(self, name: str, threads: int) -> None:
        self._name, self._threads, self._model = name, threads, ""
        self.version = version(name.lower().replace(" ", ""))

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        if self._model != case.group:
            self._model, self._run = case.group, RUNNERS[self._name](model_file(case.group), self._threads)
        return partial(self._run, inputs_of(case.group, case.name))

    def settle(self, call: Call) -> None:
        super().settle(call)
        time.sleep(1)  # in which our tuner makes its trials
        call()


def _product_flops(model: str, size: str) -> int:
    """Of the file's matmuls and convolutions, from the shapes in ONNX Runtime's profile of it."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(model_file(model), options)
        session.run(None, inputs_of(model, size))
        events = json.loads(Path(session.end_profiling()).read_text())
    sizes = {
        "Gemm": lambda result, a, *_: math.prod(result) * a[-1],
        "MatMul": lambda result, a, *_: math.prod(result) * a[-1],
        "MatMulInteger": lambda result, a, *_: math.prod(result) * a[-1],
        "Conv": lambda result, x, weight, *_: math.prod(result) * math.prod(weight[1:]),
        "ConvTranspose": lambda result, x, weight, *_: math.prod(x) * math.prod(weight[1:]),
    }
    return sum(
        2 * sizes[node["op_name"]](*(shape for x in typed for shape in x.values()))
        for node in (event.get("args", {}) for event in events)
        if node.get("op_name") in sizes and (typed := node["output_type_shape"] + node["input_type_shape"])
    )


def _warm(models: Sequence[str], threads: int, rounds: int) -> str:
    rows, ratios = [], {model: list[float]() for model in models}
    with closing(Probe(threads)) as probe, closing(Race(threads, rounds, _Runtime)) as race:
        for model, size in ((name, size) for name in models for size in CASES[name][1]):
            seconds, _ = race.run(_ModelCase(model, size, "model", ()), list(RUNNERS), probe.sample)
            each = [seconds[peer] / seconds["Shunter"] for peer in _PEERS]
            share = _product_flops(model, size) / seconds["Shunter"] / probe.best().flops_per_second
            ratios[model].append(min(each))
            cells = *(f"{ratio:.2f}" for ratio in each), f"**{min(each):.2f}**", f"{share:.0%}"
            rows.append([model, size, duration_text(seconds["Shunter"]), *cells])
            print(*rows[-1], sep="  ", file=sys.stderr)
        peers = " and ".join(f"{peer} {race.runners[peer].version}" for peer in _PEERS)
    mean = statistics.geometric_mean(map(statistics.geometric_mean, ratios.values()))
    header = ["Model", "Input", "Shunter", *_PEERS, "Best peer", "FMA peak"]
    return f"{table(header, rows)}\n\nWith each model counted once, the geometric mean is {mean:.2f}. Peers: {peers}."


def _start(runtime: str, model: str, arrays: Path) -> tuple[float, int]:
    """The seconds to a fresh process's first answer, and its peak memory."""
    start = time.time()
    answered, peak = subprocess.check_output(
        [sys.executable, first_answer.__file__, runtime, model_file(model), arrays]
    ).split()
    return float(answered) - start, int(peak)


def _cold(models: Sequence[str]) -> Iterator[list[str]]:
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(arrays := Path(folder, "inputs.npz"), **inputs_of(model, next(iter(CASES[model][1]))))
            starts = [[_start(name, model, arrays) for name in ("Shunter", _PEERS[0])] for _ in range(_STARTS)]
        (seconds, peak), (their_seconds, their_peak) = np.median(starts, axis=0)
        row = [model, duration_text(seconds), f"{seconds / their_seconds:.2f}"]
        yield (row := [*row, f"{peak / 2**20:,.0f} MiB", f"{peak / their_peak:.2f}"])
        print(*row, sep="  ", file=sys.stderr)


def measure_models(threads: int, rounds: int, models: Sequence[str] = tuple(CASES)) -> str:
    header = ["Model", "Start to first answer", "Over ONNX Runtime's", "Peak memory", "Over ONNX Runtime's"]
    return f"{_warm(models, threads, rounds)}\n\n{table(header, _cold(models))}"
