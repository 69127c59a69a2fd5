"""The profile as text: what takes the time, on one screen, or every row."""

from collections.abc import Iterator, Sequence
from typing import Any

from shunter._profiling.roofline import FMA
from shunter._table import counted, duration_text, shortened, size_text, text_table

WIDTH = 140
_MOST_KERNELS = 14
_MOST_TRANSFERS = 3
_MOST_LIMITS = 2


def profile_text(report: dict[str, Any], all_rows: bool = False) -> str:
    """Without `all_rows`, it has at most 41 lines of WIDTH columns."""
    lines = [*_kernels(report, all_rows), ""]
    if all_rows and report["ops"]:
        lines += [_every_shape(report["ops"]), ""]
    lines += [*_transfers(report["transfers"], all_rows), *_limits(report, all_rows)]
    clock, tuning = report["clock"], report["tuning"]
    lines.append(
        f"Clock: {clock['source']} at {clock['hz'] / 1e9:.4f} GHz. "
        f"Tuning: {counted(tuning['trials'], 'trial')} in {duration_text(tuning['seconds'])}."
    )
    return "\n".join(lines if all_rows else (shortened(line, WIDTH) for line in lines))


def _kernels(report: dict[str, Any], all_rows: bool) -> Iterator[str]:
    kernels = report["kernels"]
    if not kernels:
        yield "No kernel has run since the profile began, or profiling is off."
        return
    shown = kernels if all_rows else kernels[:_MOST_KERNELS]
    calls, seconds = (sum(kernel[name] for kernel in kernels) for name in ("calls", "seconds"))
    yield f"Kernels: {counted(calls, 'call')} took {duration_text(seconds)}. Under each is why it ran there."
    header = ("kernel", "backend", "dtype", "busiest shapes", "calls", "time", "share", "rate", "of the limit")
    heading, *rows = text_table(header, (_row(kernel, all_rows) for kernel in shown), range(4, 8)).split("\n")
    yield heading
    for row, kernel in zip(rows, shown, strict=True):
        yield row
        yield f"    {kernel['reason']}"
    left_out = []
    if rest := kernels[len(shown) :]:
        share = sum(kernel["share_of_time"] for kernel in rest)
        left_out.append(f"{counted(len(rest), 'kernel')} with {share:.1%} of the time")
    if not all_rows:
        left_out.append(f"{counted(len(report['ops']), 'row')} by shape")
        yield f"Left out: {', and '.join(left_out)}. all=true has them (in Python, all_rows=True)."


def _row(kernel: dict[str, Any], is_whole: bool) -> tuple[str, ...]:
    more = f" +{kernel['rows'] - 1}" if kernel["rows"] > 1 else ""
    op, shapes = kernel["op"], _shapes_text(kernel["shapes"])
    rate = f"{kernel['bytes'] / (kernel['seconds'] or 1) / 1e9:,.1f} GB/s"
    if kernel["bound"] == FMA or (not kernel["bound"] and kernel["gflops"]):
        rate = f"{kernel['gflops']:,.1f} GFLOPS"
    return (
        op if is_whole else shortened(op, 28),
        kernel["backend"],
        kernel["dtype"],
        (shapes if is_whole else shortened(shapes, 29 - len(more))) + more,
        f"{kernel['calls']:,}",
        duration_text(kernel["seconds"]),
        f"{kernel['share_of_time']:.0%}",
        rate,
        share_text(kernel),
    )


def share_text(row: dict[str, Any]) -> str:
    if not row["bound"]:
        return ""
    return f"{row['share_of_limit']:4.0%} {'FMA' if row['bound'] == FMA else 'memory'}"


def _shapes_text(shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes) or "others"


def _every_shape(rows: Sequence[dict[str, Any]]) -> str:
    header = ("op", "backend", "dtype", "shapes", "calls", "cycles", "time", "p50", "p99", "bytes", "GFLOPS")
    cells = [
        (
            *(row[name] for name in header[:3]),
            _shapes_text(row["shapes"]),
            f"{row['calls']:,}",
            f"{row['cycles']:,}",
            *(duration_text(row[name]) for name in ("seconds", "p50_seconds", "p99_seconds")),
            f"{row['bytes']:,}",
            f"{row['gflops']:.1f}",
            share_text(row),
            row["reason"],
        )
        for row in rows
    ]
    return text_table((*header, "of the limit", "reason"), cells, numeric=range(4, len(header)))


def _transfers(transfers: Sequence[dict[str, Any]], all_rows: bool) -> Iterator[str]:
    moves = sorted(transfers, key=lambda move: -move["seconds"])
    shown = moves if all_rows else moves[:_MOST_TRANSFERS]
    for move in shown:
        route = f", {move['route']}" if "route" in move else ""
        totals = f"{counted(move['calls'], 'transfer')}, {size_text(move['bytes'])}, {duration_text(move['seconds'])}"
        yield f"{move['source']} to {move['target']}: {totals}{route}"
    if rest := moves[len(shown) :]:
        calls, seconds = (sum(move[name] for move in rest) for name in ("calls", "seconds"))
        yield f"Left out: {counted(calls, 'other transfer')} that took {duration_text(seconds)}."


def _limits(report: dict[str, Any], all_rows: bool) -> Iterator[str]:
    devices = list(dict.fromkeys(kernel["backend"].partition("/")[0] for kernel in report["kernels"]))
    for device in devices if all_rows else devices[:_MOST_LIMITS]:
        if not (limits := report["limits"].get(device)):
            yield f"Limits of {device}: not measured, which takes a real device with memory to spare."
            continue
        peaks = " and ".join(f"{rate:,.0f} GFLOPS in {dtype}" for dtype, rate in limits["gflops"].items())
        how = (
            "measured while other work ran, so shares may be too high"
            if limits["under_load"]
            else "measured with its best matmul"
        )
        yield f"Limits of {device}: FMA {peaks}, memory {limits['bytes_per_second'] / 1e9:,.1f} GB/s; {how}."
    if any((kernel["share_of_limit"] or 0) > 1 for kernel in report["kernels"]):
        yield "A share passes 100% where data stays in the cache, or a kernel skips work, as a screened search does."
