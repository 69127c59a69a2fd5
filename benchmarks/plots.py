"""The results as SVG."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import PEERS
from benchmarks.report import Run

_NAMES = {"numpy": "NumPy", "torch": "PyTorch", "onnxruntime": "ONNX Runtime"}


def write_plots(run: Run, folder: Path) -> None:
    for name, draw in (("ratios", _draw_ratios), ("limits", _draw_limits)):
        figure = Figure(figsize=(8, 1.2 + 0.21 * len(run.results)), layout="constrained")
        axes = figure.subplots()
        draw(run, axes)
        axes.set_yticks(range(len(run.results)), [f"{each.case.group} {each.case.name}" for each in run.results])
        axes.set_ylim(len(run.results) - 0.4, -0.6)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(color="0.9")
        axes.set_axisbelow(True)
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
            figure.savefig(folder / f"performance-{name}.svg", metadata={"Date": None, "Creator": None})


def _draw_ratios(run: Run, axes: Axes) -> None:
    for peer, marker in zip(PEERS, "os^", strict=True):
        ratios = [result.seconds[peer] / result.seconds[run.own] for result in run.results]
        axes.plot(ratios, range(len(ratios)), marker, markersize=5, label=_NAMES[peer])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("The peer's time over Shunter's; left of the line is a loss")


def _draw_limits(run: Run, axes: Axes) -> None:
    nearest = [run.nearest_limit(result) for result in run.results]
    for kind, label in (("FMA", "FMA peak"), ("memory", "Memory bandwidth")):
        axes.barh(range(len(nearest)), [share * (limit == kind) for share, limit in nearest], 0.7, label=label)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set_xlabel("Share of the nearer limit")
