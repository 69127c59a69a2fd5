"""shunter bench."""

import json
import statistics
import time
from collections import defaultdict
from dataclasses import asdict, replace
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from shunter.serving import (
    ArgumentError,
    BackendUnavailableError,
    DType,
    Op,
    PreparedCall,
    Runtime,
    allowed_backends,
    duration_text,
    flops_of,
    prepare,
    wait_until_quiet,
)
from shunter_service.cli.flags import named_values, with_runtime_flags
from shunter_service.cli.output import note, print_table, with_progress
from shunter_service.cli.workloads import DTypeName, OpNames, Sizes, Timing, choose, dtype_flag, resident_arguments

_CPU = "cpu"
_OPS = ("matmul", "softmax", "add")
_LONGEST_CALL_SECONDS = 0.25
_TIMING_SECONDS = 0.08
_FEWEST_CALLS = 3


@with_runtime_flags
def bench(
    *,
    pipeline: Annotated[
        str | None, typer.Argument(metavar="[PIPELINE]", help="An ONNX model, or a pipeline's JSON or saved file.")
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=FILE]...", help="Its refs, and inputs in place of made-up ones."),
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SIZES", help="The shape of its input, as in x=1,128; repeatable.")
    ] = None,
    ops: OpNames = None,
    sizes: Sizes = None,
    dtype: DTypeName = "float32",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot GFLOPS against size: .png, .svg or .pdf.")
    ] = None,
    runtime_options: dict[str, Any],
) -> None:
    """Time a pipeline on each device, and show what takes it. Without one, time each backend by op and size."""
    if pipeline:
        from shunter_service.cli.bench_pipeline import bench_pipeline

        if ops or sizes or plot or dtype != "float32":
            raise ArgumentError("--op, --size, --dtype and --plot are for ops; a pipeline takes --shape NAME=SIZES")
        with Runtime(**runtime_options) as runtime:
            bench_pipeline(runtime, pipeline, files or [], named_values("--shape", shape, "x=1,128"), as_json)
        return
    if shape:
        raise ArgumentError("--shape is for a pipeline; ops take --sizes")
    workloads, operand_dtype = choose(ops, _OPS, sizes), dtype_flag(dtype)
    if plot:
        from shunter_service.cli.plot import check_plot_path, save_plot

        check_plot_path(plot)
    with Runtime(**runtime_options) as runtime:
        timings, skipped = _time_all(runtime, workloads, operand_dtype)
    if not timings:
        raise BackendUnavailableError(f"nothing was timed: {skipped[0]['reason']}")
    by_workload: defaultdict[tuple[str, int], list[Timing]] = defaultdict(list)
    for timing in sorted(timings, key=lambda each: each.size):
        by_workload[timing.op, timing.size].append(timing)
    winners = [min(rivals, key=lambda each: each.seconds) for rivals in by_workload.values()]
    crossovers = find_crossovers(timings)
    if as_json:
        report = {"results": list(map(asdict, timings)), "winners": list(map(asdict, winners)), "skipped": skipped}
        print(json.dumps({"dtype": operand_dtype.name} | report | {"crossovers": crossovers}, indent=2))
    else:
        for op in dict.fromkeys(timing.op for timing in timings):
            _print_op(op, operand_dtype, timings, [winner for winner in winners if winner.op == op])
        if crossovers:
            rows = [[str(value or "never") for value in row.values()] for row in crossovers]
            header = ("op", "device", "host data", "resident data")
            print_table("The size from which each device beats the CPU", header, rows, numeric=range(2, 4))
    if plot:
        save_plot(plot, timings, operand_dtype)
        note(f"The plot is in {plot}")


def _time_all(
    runtime: Runtime, workloads: list[tuple[Op, int]], dtype: DType
) -> tuple[list[Timing], list[dict[str, Any]]]:
    names = allowed_backends(runtime)
    timings, skipped = [], []
    previous = None
    for name, (op, size) in with_progress("Timing", [(name, each) for name in names for each in workloads]):
        if previous not in (None, name):
            wait_until_quiet(runtime, str(previous))
        previous = name
        arguments = resident_arguments(runtime, op, size, dtype)
        with runtime.use(name):
            if reason := _reason_to_skip(runtime, op, arguments):
                skipped.append({"op": op.name, "size": size, "backend": name, "reason": reason})
                continue
            call = prepare(runtime, op, arguments)
            seconds, host_seconds = _median_seconds(call), None
            if not all(other.startswith(_CPU) for other in names):
                # Arrays are never kept on a device, so each call sends them again.
                arrays = tuple(operand.numpy() for operand in call.operands)
                host_seconds = _median_seconds(replace(call, operands=arrays), reads=True)
        timings.append(Timing(op.name, size, name, seconds, flops_of(call) / seconds / 1e9, host_seconds))
    return timings, skipped


def find_crossovers(timings: list[Timing]) -> list[dict[str, Any]]:
    """For each op and device, the smallest size from which it wins at every size that both it and the CPU ran."""

    def start(op: str, device: str, column: str) -> int | None:
        best: defaultdict[int, dict[str, float]] = defaultdict(dict)
        for timing in sorted((each for each in timings if each.op == op), key=attrgetter(column), reverse=True):
            best[timing.size][timing.device] = getattr(timing, column)
        sizes = sorted((size for size in best if {_CPU, device} <= best[size].keys()), reverse=True)
        return min(takewhile(lambda size: best[size][device] < best[size][_CPU], sizes), default=None)

    if not any(timing.device == _CPU for timing in timings):
        return []
    return [
        {
            "op": op,
            "device": device,
            "from_host_data": start(op, device, "host_seconds"),
            "from_resident_data": start(op, device, "seconds"),
        }
        for op, device in dict.fromkeys((timing.op, timing.device) for timing in timings if timing.device != _CPU)
    ]


def _reason_to_skip(runtime: Runtime, op: Op, arguments: dict[str, Any]) -> str | None:
    try:
        seconds = runtime.explain(op.name, **arguments).candidates[0].kernel_seconds
    except BackendUnavailableError as error:
        return str(error)
    return f"one call would take about {duration_text(seconds)}" if seconds > _LONGEST_CALL_SECONDS else None


def _median_seconds(call: PreparedCall, reads: bool = False) -> float:
    """Of whole calls, once the backend has packed its weights."""
    call.run()
    call.run()
    samples: list[float] = []
    end = time.perf_counter() + _TIMING_SECONDS
    while (start := time.perf_counter()) < end or len(samples) < _FEWEST_CALLS:
        results = call.run().results
        for result in results.values() if reads else ():
            result.to_cpu()
        call.runtime.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _print_op(op: str, dtype: DType, timings: list[Timing], winners: list[Timing]) -> None:
    cells = {(t.backend, t.size): f"{duration_text(t.seconds)} ({t.gflops:.1f})" for t in timings if t.op == op}
    backends = list(dict.fromkeys(backend for backend, _ in cells))
    rows = [
        (str(winner.size), *(cells.get((backend, winner.size), "skipped") for backend in backends), winner.backend)
        for winner in winners
    ]
    title = f"{op} in {dtype}: time of a call (GFLOPS)"
    print_table(title, ("size", *backends, "winner"), rows, numeric=range(len(backends) + 1))
