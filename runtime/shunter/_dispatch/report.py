"""What `GET /tuning` shows of the measurements."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from shunter._dispatch.decision import MEASURED
from shunter._dispatch.measurements import Entrant, Measurements, TuningKey, fastest
from shunter._ops import INNER_OPS, OPS
from shunter._ops.along_axis import AlongAxis, TopK
from shunter._ops.base import Op
from shunter._ops.composite import Composite
from shunter._ops.gathering import Gather, Scatter, Take
from shunter._ops.layers import Attention, Norm
from shunter._ops.matmul import Matmul
from shunter._ops.quantized import QuantizedMatmul
from shunter._ops.windows import Convolve, Pool
from shunter._table import counted, duration_text, shortened, text_table

# What `Op.workload` gives, in order. Subclasses come before their bases.
_SIZE_NAMES: tuple[tuple[type[Op], tuple[str, ...]], ...] = (
    (Matmul, ("batch", "m", "n", "k")),
    (QuantizedMatmul, ("m", "n", "k")),
    (Attention, ("heads", "queries", "keys", "width", "value_width")),
    (Norm, ("rows", "length")),
    (TopK, ("rows", "length", "inner", "k")),
    (AlongAxis, ("rows", "length", "inner")),
    (Take, ("rows", "indices", "inner")),
    (Gather, ("rows", "indices", "inner")),
    (Scatter, ("rows", "indices", "inner")),
    (Convolve, ("pixels", "filters", "channels")),  # a depthwise one has no channels
    (Pool, ("pixels", "channels")),
    (Op, ("elements",)),
)
_MOST_LINES = 50  # of the table


def named_sizes(key: TuningKey) -> dict[str, int]:
    op = OPS.get(key.op) or INNER_OPS.get(key.op)
    op = op.plain if isinstance(op, Composite) else op
    names = next((names for kind, names in _SIZE_NAMES if isinstance(op, kind)), ("elements",))
    return dict(zip(names, key.buckets, strict=False))


def tuning_entries(
    device: str, known: Measurements, in_use: Mapping[TuningKey, Collection[Entrant]]
) -> list[dict[str, Any]]:
    """`in_use` has what this process's calls in each bucket have chosen."""
    entries = []
    for key, results in sorted(known.items(), key=lambda item: item[0]):
        winner = fastest(results)
        best = results[winner] if winner else None
        candidates = [
            {
                "backend": entrant.backend,
                "variant": entrant.variant,
                "seconds": result.seconds,
                "work": result.work,
                "relative_time": result.seconds / result.work / (best.seconds / best.work) if best else 1.0,
                "basis": "scaled" if best and best.work != result.work else MEASURED,  # of the relative time
                "rejected": result.rejected,
            }
            for entrant, result in results.items()
        ]
        entries.append(
            {
                "device": device,
                "op": key.op,
                "dtypes": key.dtypes,
                "layout": key.layout.strip(),
                "sizes_up_to": list(key.buckets),
                "sizes": named_sizes(key),
                "in_use": [entrant._asdict() for entrant in sorted(in_use.get(key, ()))],
                "winner": winner.backend if winner else None,
                "candidates": sorted(candidates, key=lambda row: (row["rejected"], row["relative_time"])),
            }
        )
    return entries


def tuning_text(report: dict[str, Any], all_rows: bool = False) -> str:
    """A line for each bucket: the largest of those in use, or with `all_rows` every one, with every candidate."""
    entries = [entry for entry in report["entries"] if entry["candidates"]]
    lines = [
        f"Tuning is {report['mode']}: {counted(len(entries), 'bucket')} measured and {report['pending']} waiting; "
        f"{counted(report['trials'], 'trial')} took {duration_text(report['seconds'])} since the profile began."
    ]
    if not entries:
        return lines[0]
    ranked = sorted(entries, key=lambda entry: (not entry["in_use"], -math.prod(entry["sizes_up_to"])))
    kept = set(map(id, ranked if all_rows else ranked[:_MOST_LINES]))
    shown = [entry for entry in entries if id(entry) in kept]
    header = ("op", "dtypes", "layout", "sizes up to", "fastest", "trial")
    if all_rows:
        rows = [row for entry in shown for row in _rows_of_candidates(entry)]
        lines += ["", text_table((*header[:4], "candidate", "trial", "relative", ""), rows, range(5, 7))]
    else:
        lines += ["", text_table((*header, "next backend"), map(_row_of_bucket, shown), range(5, 6))]
    lines += [
        "",
        "Times are measured in trials, which cut a large call down: explain gives a call's own time, and the variants.",
        "* is what calls use. That is the model's choice, unless another was clearly faster.",
    ]
    if len(shown) < len(entries):
        lines.append(
            f"Left out: {counted(len(entries) - len(shown), 'bucket')}, smaller or not in use; all=true has them."
        )
    return "\n".join(lines)


def _bucket_cells(entry: dict[str, Any]) -> tuple[str, str, str, str]:
    """A size of 1 says little, so it is left out."""
    sizes = [f"{name}={size}" for name, size in entry["sizes"].items() if size != 1]
    operands, _, result = entry["dtypes"].partition("->")
    dtypes = ",".join(dict.fromkeys(filter(None, [*operands.split(","), result])))
    return entry["op"], dtypes, entry["layout"], " ".join(sizes) or "1"


def _relative_text(candidate: dict[str, Any]) -> str:
    if candidate["rejected"]:
        return "wrong"
    return f"{candidate['relative_time']:.2f}x" + ("" if candidate["basis"] == MEASURED else " (scaled)")


def _row_of_bucket(entry: dict[str, Any]) -> tuple[str, ...]:
    def marked(backend: str) -> str:
        return f"{backend}*" if any(each["backend"] == backend for each in entry["in_use"]) else backend

    first, *others = entry["candidates"]
    rivals = [each for each in others if each["backend"] != first["backend"]]
    rival = min(rivals, key=lambda each: not marked(each["backend"]).endswith("*"), default=None)
    op, dtypes, layout, sizes = _bucket_cells(entry)
    return (
        shortened(op, 16),
        shortened(dtypes, 15),
        shortened(layout, 20),
        sizes,
        "none is right"
        if first["rejected"]
        else marked(first["backend"]) + " screened" * ("screened" in first["variant"]),
        duration_text(first["seconds"]),
        f"{marked(rival['backend'])} {_relative_text(rival)}" if rival else "",
    )


def _rows_of_candidates(entry: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for each in entry["candidates"]:
        bucket = ("",) * 4 if rows else _bucket_cells(entry)
        is_in_use = {"backend": each["backend"], "variant": each["variant"]} in entry["in_use"]
        name = f"{each['backend']} {each['variant']}"
        rows.append((*bucket, name, duration_text(each["seconds"]), _relative_text(each), "*" if is_in_use else ""))
    return rows
