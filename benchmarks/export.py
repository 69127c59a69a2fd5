"""Exported programs against the runtime, and their start against Python with ONNX Runtime."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

import shunter
from benchmarks.report import table
from examples.minilm import compile_encoder
from shunter._table import duration_text, size_text

_MODES = ("pure", "hybrid", "runtime")
_MLP_WIDTHS = (784, 256, 128, 10)
_ROUNDS, _STARTS = 15, 9
_WARMING_SECONDS, _ROUND_SECONDS = 2, 0.05
_PEER = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
x = numpy.frombuffer(sys.stdin.buffer.read(int(sys.argv[2])), "f4")[None]
sys.stdout.buffer.write(session.run(None, {"x": x})[0].tobytes())
sys.stdout.flush()
"""
_random = np.random.default_rng(0)
_LAYERS = [
    (_random.standard_normal((rows, columns), "f4") / rows**0.5, _random.standard_normal(columns, "f4"))
    for rows, columns in pairwise(_MLP_WIDTHS)
]


def _compile_mlp(rt: shunter.Runtime) -> shunter.Pipeline:
    *hidden, last = [(rt.tensor(weight), rt.tensor(bias)) for weight, bias in _LAYERS]

    def mlp(x: shunter.Tensor) -> shunter.Tensor:
        for weight, bias in hidden:
            x = shunter.relu(x @ weight + bias)
        return shunter.softmax(x @ last[0] + last[1])

    return rt.compile(mlp, inputs={"x": {"shape": [-1, _MLP_WIDTHS[0]]}})


def _save_onnx_mlp(path: Path) -> None:
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights, x = [], [], "x"
    for n, layer in enumerate(_LAYERS):
        weights += [numpy_helper.from_array(array, f"{kind}{n}") for kind, array in zip("wb", layer, strict=True)]
        nodes.append(helper.make_node("Gemm", [x, f"w{n}", f"b{n}"], [f"sum{n}"]))
        nodes.append(helper.make_node("Relu" if n + 1 < len(_LAYERS) else "Softmax", [f"sum{n}"], [x := f"out{n}"]))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "mlp", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())


def _start(command: Sequence[Any]) -> Any:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _ask(process: Any, record: bytes, like: Any) -> Any:
    process.stdin.write(record)
    process.stdin.flush()
    return np.frombuffer(process.stdout.read(like.nbytes), like.dtype).reshape(like.shape)


def _times(calls: Sequence[Callable[[], object]]) -> list[list[float]]:
    """Of each call, in each round. They take turns, since the host's speed wanders."""
    rounds = []
    for _ in range(_ROUNDS):
        rounds.append(row := [])
        for call in calls:
            samples, end = [], time.perf_counter() + _ROUND_SECONDS
            while len(samples) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
            row.append(min(samples))
    return [list(column) for column in zip(*rounds, strict=True)]


def _speed_row(name: str, pipeline: shunter.Pipeline, inputs: dict[str, Any], folder: Path) -> list[str]:
    expected, record = pipeline(**inputs).numpy(), b"".join(x.tobytes() for x in inputs.values())
    calls: list[Callable[[], Any]] = [lambda: pipeline(**inputs).numpy()]
    with ExitStack() as processes:
        for mode in _MODES:
            pipeline.export(folder / mode, "elf", shapes={key: x.shape for key, x in inputs.items()}, mode=mode)
            calls.append(partial(_ask, processes.enter_context(_start([folder / mode])), record, expected))
            np.testing.assert_allclose(calls[-1](), expected, atol=1e-5)
        end = time.perf_counter() + _WARMING_SECONDS
        while time.perf_counter() < end:  # for the runtime's tuner
            calls[0]()
        ours, *exported = _times(calls)
    ratios = (statistics.median(a / b for a, b in zip(ours, theirs, strict=True)) for theirs in exported)
    return [name, duration_text(statistics.median(ours)), *(f"{ratio:.2f}" for ratio in ratios)]


def _speed_rows(threads: int, folder: Path) -> Iterator[list[str]]:
    # The kernels take minutes to build, so they are kept in the user's own cache.
    with shunter.Runtime(backend="cpu", threads=threads, cache_dir=platformdirs.user_cache_path("shunter")) as rt:
        encoder, suffix = compile_encoder(rt), f", {threads} thread{'s' * (threads > 1)}"
        for shape in [(1, 16), (1, 128), (8, 64)] if threads == 1 else [(8, 64)]:
            tokens = {"input_ids": _random.integers(1000, 30000, shape), "attention_mask": np.ones(shape, np.int64)}
            yield _speed_row(f"MiniLM {shape[0]}x{shape[1]}{suffix}", encoder, tokens, folder)


def _first_answer_seconds(command: Sequence[Any], x: Any, expected: Any) -> float:
    start = time.perf_counter()
    with _start(command) as process:
        answer = _ask(process, x.tobytes(), expected)
        seconds = time.perf_counter() - start
    np.testing.assert_allclose(answer, expected, atol=1e-5)
    return seconds


def _start_rows(folder: Path) -> list[list[str]]:
    x, program = _random.standard_normal((1, _MLP_WIDTHS[0]), "f4"), folder / "mlp"
    with shunter.Runtime(backend="cpu") as rt:
        mlp = _compile_mlp(rt)
        expected = np.array(mlp(x))
        mlp.export(program, "elf", shapes={"x": x.shape})
    _save_onnx_mlp(folder / "mlp.onnx")
    ours, theirs = (
        statistics.median(_first_answer_seconds(command, x, expected) for _ in range(_STARTS))
        for command in ([program], [sys.executable, "-c", _PEER, folder / "mlp.onnx", str(x.nbytes)])
    )
    code = program.stat().st_size - sum(weight.nbytes + bias.nbytes for weight, bias in _LAYERS)
    return [
        ["Start to first answer", f"{duration_text(ours)}, **{theirs / ours:.0f}** times as fast as the peer"],
        ["The peer: Python with ONNX Runtime", duration_text(theirs)],
        ["The file, less its weights", size_text(code)],
    ]


def measure_export() -> str:
    with tempfile.TemporaryDirectory() as name:
        cpus, speeds = sorted(os.sched_getaffinity(0)), []
        for threads in sorted({1, len(cpus)}):
            os.sched_setaffinity(0, cpus[:threads])  # for the programs too, since a host's cores differ in speed
            speeds += _speed_rows(threads, Path(name))
        starts = _start_rows(Path(name))
    mlp = f"An MLP of {'-'.join(map(str, _MLP_WIDTHS))}, in pure mode"
    header = ["Case", "The runtime", *(f"`{mode}`" for mode in _MODES)]
    return f"{table(header, speeds)}\n\n{table([mlp, 'Measured'], starts)}"
