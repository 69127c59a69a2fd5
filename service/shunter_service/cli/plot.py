"""The plot of `shunter bench`: GFLOPS against size, with a panel for each op and a line for each backend."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from shunter.serving import ArgumentError, DType, ShunterError
from shunter_service.cli.workloads import Timing

_EXTENSIONS = (".png", ".svg", ".pdf")
_MARKERS = "osD^v<>P"
_MOST_COLUMNS = 3


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _EXTENSIONS:
        raise ArgumentError(f"--plot must end with one of {', '.join(_EXTENSIONS)}")
    if not path.parent.is_dir():
        raise ArgumentError(f"--plot: there is no folder {path.parent}")
    if not find_spec("matplotlib"):
        raise ShunterError('--plot needs matplotlib, which is not installed; run pip install "shunter[plot]"')


def save_plot(path: Path, timings: Sequence[Timing], dtype: DType) -> None:
    from matplotlib.figure import Figure

    ops = list(dict.fromkeys(timing.op for timing in timings))
    backends = list(dict.fromkeys(timing.backend for timing in timings))
    columns, rows = min(len(ops), _MOST_COLUMNS), -(-len(ops) // _MOST_COLUMNS)
    figure = Figure(figsize=(4.4 * columns + 1.4, 3.8 * rows), layout="constrained")
    lines = {}
    for position, op in enumerate(ops, 1):
        panel = figure.add_subplot(rows, columns, position)
        for number, backend in enumerate(backends):
            if points := [(t.size, t.gflops) for t in timings if (t.op, t.backend) == (op, backend)]:
                marker = _MARKERS[number % len(_MARKERS)]
                (lines[backend],) = panel.plot(*zip(*points, strict=True), color=f"C{number}", marker=marker)
        sizes = sorted({timing.size for timing in timings if timing.op == op})
        panel.set_xscale("log", base=2)
        panel.set_xticks(sizes, map(str, sizes))
        panel.minorticks_off()
        panel.set(title=f"{op}, {dtype}", xlabel="side of the square operands", ylabel="GFLOPS", ylim=(0, None))
        panel.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)
