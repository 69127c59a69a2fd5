"""shunter bench, given a model or a pipeline: its time on each device, and what takes it."""

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from shunter.serving import (
    BackendUnavailableError,
    CsvOptions,
    Runtime,
    SampleRun,
    ShunterError,
    duration_text,
    options_of,
    share_text,
)
from shunter_service.cli.output import note, print_table
from shunter_service.cli.run_pipeline import read_pipeline

_TIMING_SECONDS, _LONGEST_RUN_SECONDS = 1.0, 30.0
_FEWEST_RUNS, _MOST_ROWS = 3, 15
_NO_KERNEL: dict[str, Any] = {
    "backend": "",
    "shapes": [],
    "gflops": 0,
    "bound": None,
    "share_of_limit": None,
    "reason": "",
}


def bench_pipeline(runtime: Runtime, path: str, words: list[str], shapes: Mapping[str, str], as_json: bool) -> None:
    start = time.perf_counter()
    linked, files = read_pipeline(runtime, path, words, CsvOptions(), None)
    load_seconds, given = time.perf_counter() - start, files.inputs_of(linked.plans.graph)
    run = SampleRun(runtime, linked, given, shapes)
    if not as_json:
        note(
            f"Loaded in {duration_text(load_seconds)}. Inputs: "
            + ", ".join(f"{n} {list(s)}" for n, s in run.shapes.items())
        )
    try:
        results = [_timed(runtime, run, selector) for selector in _selectors(runtime)]
    except ShunterError as error:
        hint = "; give inputs that fit with --shape NAME=SIZES, or as NAME=FILE" if len(given) < len(run.shapes) else ""
        raise type(error)(f"{error}{hint}") from None
    if as_json:
        print(json.dumps({"load_seconds": load_seconds, "shapes": run.shapes, "results": results}, indent=2))
    else:
        _print(path, results)


def _selectors(runtime: Runtime) -> list[str]:
    if (pinned := options_of(runtime).backend) != "auto":
        return [pinned]
    devices = [device["id"] for device in runtime.devices()["devices"]]
    return devices if devices == ["cpu"] else [*devices, "auto"]


def _timed(runtime: Runtime, run: SampleRun, selector: str) -> dict[str, Any]:
    try:
        with runtime.use(selector):
            if selector != "cpu" and (seconds := run.predicted_seconds()) > _LONGEST_RUN_SECONDS:
                return {"device": selector, "skipped": f"one run would take about {duration_text(seconds)}"}
            first, samples = run.seconds(), list[float]()
            runtime.synchronize()
            runtime.reset_profile()
            while len(samples) < _FEWEST_RUNS or sum(samples) < _TIMING_SECONDS:
                samples.append(run.seconds())
    except BackendUnavailableError as error:
        return {"device": selector, "skipped": str(error)}
    runtime.synchronize()
    runtime.measure_limits()
    profile = runtime.profile()
    moves = (_NO_KERNEL | {"op": f"{x['source']} to {x['target']}"} | x for x in profile["transfers"])
    parts = [
        {name: x[name] for name in ("op", *_NO_KERNEL)}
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
            lines.append(_line(_NO_KERNEL | others | {"op": "all others"}, total))
        header = ("kernel", "operands", "backend", "calls", "time", "share", "GFLOPS", "of the limit")
        print_table(f"What takes it on {result['device']}", header, lines, numeric=range(3, 7))


def _line(part: dict[str, Any], total: float) -> tuple[str, ...]:
    operands = ", ".join("x".join(map(str, shape)) or "scalar" for shape in part["shapes"][:2])
    times = f"{part['calls']:g}", duration_text(part["seconds"]), f"{part['seconds'] / total:.1%}"
    gflops = f"{part['gflops']:.0f}" if part["gflops"] else ""
    return part["op"], operands, part["backend"], *times, gflops, share_text(part)
