"""shunter bench, given a model or a pipeline: its time on each device, and what takes it."""

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shunter import BackendUnavailableError, Runtime, ShunterError
from shunter._backends.interface import HOST
from shunter._dtypes import Array, DType, Shape
from shunter._execution.tensors import new_tensor
from shunter._formats import CsvOptions
from shunter._graph.aliasing import refuse_written_sources
from shunter._graph.types import sizes_from_shapes
from shunter._layout import dense
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter._sizes import Size, filled_in
from shunter._table import duration_text
from shunter.serving.pipelines import parse_inputs
from shunter.serving.runs import PreparedRun
from shunter_service.cli.output import note, print_table
from shunter_service.cli.run_pipeline import read_pipeline

_USUAL_SIZE = 128  # of a named size that is not given; but on a first axis, which is as a rule a batch, it is 1
_TIMING_SECONDS, _LONGEST_RUN_SECONDS = 1.0, 30.0
_FEWEST_RUNS, _MOST_ROWS = 3, 15


def bench_pipeline(runtime: Runtime, path: str, words: list[str], shapes: Mapping[str, str], as_json: bool) -> None:
    start = time.perf_counter()
    linked, files = read_pipeline(runtime, path, words, CsvOptions(), None)
    load_seconds, graph = time.perf_counter() - start, linked.plans.graph
    refuse_written_sources(graph, "the command line")
    given = files.inputs_of(graph)
    sampled = replace(graph, inputs={name: graph.inputs[name] for name in given})
    tensors = dict(zip(sampled.inputs, parse_inputs(runtime, sampled, given, None), strict=True))
    known = {**shapes, **{name: x._layout.shape for name, x in tensors.items()}}
    sizes = sizes_from_shapes(graph.inputs, known)
    for axis, size in (pair for x in graph.inputs.values() for pair in enumerate(x.shape) if isinstance(pair[1], Size)):
        sizes.setdefault(str(size), _USUAL_SIZE if axis else 1)
    settled = {name: filled_in(x.shape, sizes) for name, x in graph.inputs.items()}
    inputs = [
        tensors[name] if name in tensors else _made_up(runtime, x.dtype, settled[name])
        for name, x in graph.inputs.items()
    ]
    if not as_json:
        note(
            f"Loaded in {duration_text(load_seconds)}. Inputs: "
            + ", ".join(f"{n} {list(s)}" for n, s in settled.items())
        )
    try:
        results = [_timed(runtime, linked, inputs, selector) for selector in _selectors(runtime)]
    except ShunterError as error:
        hint = "; give inputs that fit with --shape NAME=SIZES, or as NAME=FILE" if len(tensors) < len(settled) else ""
        raise type(error)(f"{error}{hint}") from None
    if as_json:
        print(json.dumps({"load_seconds": load_seconds, "shapes": settled, "results": results}, indent=2))
    else:
        _print(path, results)


def _made_up(runtime: Runtime, dtype: DType, shape: Shape) -> Handle:
    """Floats between 0 and 1. Others are 1, which is a valid token, and a mask that hides nothing."""
    tensor, values = new_tensor(runtime._engine, dense(dtype, shape))
    pattern: Array = np.random.default_rng(0).random(4093) if dtype.kind == "f" else np.ones(1)
    values.flat[:] = pattern.astype(dtype)
    return tensor


def _selectors(runtime: Runtime) -> list[str]:
    if (pinned := runtime._engine.options.backend) != "auto":
        return [pinned]
    devices = [device["id"] for device in runtime.devices()["devices"]]
    return devices if devices == [HOST] else [*devices, "auto"]


def _timed(runtime: Runtime, linked: Linked, inputs: list[Any], selector: str) -> dict[str, Any]:
    """Whole calls, with the inputs and the results on the host."""
    graph, arrays = linked.plans.graph, [runtime._engine.memory.read(x) for x in inputs]

    def run() -> float:
        start = time.perf_counter()
        for result in linked.run(parse_inputs(runtime, graph, dict(zip(graph.inputs, arrays, strict=True)), None)):
            runtime._engine.memory.read(result)
        return time.perf_counter() - start

    try:
        with runtime.use(selector):
            if (
                selector != HOST
                and (seconds := PreparedRun(runtime, linked, inputs).explain()["predicted_seconds"])
                > _LONGEST_RUN_SECONDS
            ):
                return {"device": selector, "skipped": f"one run would take about {duration_text(seconds)}"}
            first, samples = run(), list[float]()
            runtime.synchronize()
            runtime.reset_profile()
            while len(samples) < _FEWEST_RUNS or sum(samples) < _TIMING_SECONDS:
                samples.append(run())
    except BackendUnavailableError as error:
        return {"device": selector, "skipped": str(error)}
    runtime.synchronize()
    profile = runtime.profile()
    moves = (
        {"op": f"{x['source']} to {x['target']}", "backend": "", "shapes": [], "gflops": 0} | x
        for x in profile["transfers"]
    )
    parts = [
        {name: x[name] for name in ("op", "backend", "shapes", "gflops")}
        | {"calls": x["calls"] / len(samples), "seconds": x["seconds"] / len(samples)}
        for x in sorted((*profile["ops"], *moves), key=lambda x: -x["seconds"])
        if x["calls"]
    ]
    return {"device": selector, "first_seconds": first, "seconds": statistics.median(samples), "parts": parts}


def _print(path: str, results: Sequence[dict[str, Any]]) -> None:
    rows = [
        (x["device"], "", f"skipped: {x['skipped']}")
        if "skipped" in x
        else (x["device"], duration_text(x["first_seconds"]), duration_text(x["seconds"]))
        for x in results
    ]
    print_table(f"{path}: time of a run", ("device", "first", "later"), rows, numeric=range(1, 3))
    for result in (x for x in results if x.get("parts")):
        parts, total = result["parts"], sum(x["seconds"] for x in result["parts"])
        lines = [_line(x, total) for x in parts[:_MOST_ROWS]]
        if rest := parts[_MOST_ROWS:]:
            others = {name: sum(x[name] for x in rest) for name in ("calls", "seconds")}
            lines.append(_line(others | {"op": "all others", "backend": "", "shapes": [], "gflops": 0}, total))
        header = ("kernel", "operands", "backend", "calls", "time", "share", "GFLOPS")
        print_table(f"What takes it on {result['device']}", header, lines, numeric=range(3, 7))


def _line(part: dict[str, Any], total: float) -> tuple[str, ...]:
    operands = ", ".join("x".join(map(str, shape)) or "scalar" for shape in part["shapes"][:2])
    times = f"{part['calls']:g}", duration_text(part["seconds"]), f"{part['seconds'] / total:.1%}"
    return part["op"], operands, part["backend"], *times, f"{part['gflops']:.0f}" if part["gflops"] else ""
