"""shunter tune."""

from typing import Any

from shunter.serving import ArgumentError, Runtime, duration_text, prepare, tune_now, tuning_report
from shunter_service.cli.flags import with_runtime_flags
from shunter_service.cli.output import note, print_table, with_progress
from shunter_service.cli.workloads import DTypeName, OpNames, Sizes, choose, dtype_flag, resident_arguments

_OPS = ("matmul", "softmax", "add", "sum", "topk")


@with_runtime_flags
def tune(
    *, ops: OpNames = None, sizes: Sizes = None, dtype: DTypeName = "float32", runtime_options: dict[str, Any]
) -> None:
    """Measure the backends now and fill the cache, so that later runs start with the winners."""
    workloads, operand_dtype = choose(ops, _OPS, sizes), dtype_flag(dtype)
    with Runtime(**runtime_options) as runtime:
        if tuning_report(runtime)["mode"] != "online":
            raise ArgumentError("tune measures, so it needs --tuning online and --no-deterministic")
        runtime.backends()  # Waits for the drivers.
        rows = []
        for op, size in with_progress("Tuning", workloads):
            arguments = resident_arguments(runtime, op, size, operand_dtype)
            tune_now(prepare(runtime, op, arguments))
            decision = runtime.explain(op.name, **arguments)
            winner = next(each for each in decision.candidates if each.backend == decision.backend)
            time = duration_text(winner.kernel_seconds)
            rows.append((op.name, str(size), time, winner.basis, winner.backend, winner.variant))
        totals = tuning_report(runtime)
    header = ("op", "size", "time", "basis", "backend", "variant")
    print_table(f"Winners in {operand_dtype}", header, rows, range(1, 3))
    note(f"{totals['trials']} trials in {duration_text(totals['seconds'])}")
