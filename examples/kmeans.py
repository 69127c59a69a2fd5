"""Clusters the 30,522 word embeddings of all-MiniLM-L6-v2 with k-means, and plots the clusters.

    python examples/kmeans.py [--clusters 64] [--output kmeans.png]

`step` is plain array code, which runs on NumPy and PyTorch too. Needs huggingface-hub, matplotlib and safetensors.
"""

import argparse
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import shunter

MOST_STEPS = 100


def step(xp: Any, points: Any, centres: Any) -> tuple[Any, Any]:
    """One of Lloyd's iterations: the new centres, and each point's cluster. `xp` is the array library."""
    # A point's own length is the same for every centre, so its squared distance need not include it.
    labels = xp.argmin(xp.sum(centres * centres, axis=1) / 2 - points @ centres.T, axis=1)
    members = xp.asarray(labels[:, None] == xp.arange(centres.shape[0]), dtype=points.dtype)
    counts = xp.sum(members, axis=0)[:, None]
    return xp.where(counts > 0, members.T @ points / xp.clip(counts, min=1), centres), labels


def first_centres(table: Any, count: int) -> Any:
    return table[np.random.default_rng(0).choice(len(table), count, replace=False)]


def plot(path: Path, points: shunter.Tensor, centres: shunter.Tensor, labels: shunter.Tensor, names: list[str]) -> None:
    """Along the centres' second and third principal axes. The first only sets the unused tokens apart."""
    from matplotlib.figure import Figure

    middle = points.mean(0)
    plane = shunter.linalg.svd(centres - middle, full_matrices=False).Vh[1:3].T
    figure = Figure(figsize=(13, 9), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*((points - middle) @ plane).T.numpy(), c=(labels % 20).numpy(), cmap="tab20", s=2, linewidths=0)
    for name, place in zip(names, ((centres - middle) @ plane).tolist(), strict=True):
        axes.annotate(name if name.isascii() else "", place, ha="center", fontsize=8, parse_math=False)
    axes.set(title=f"{len(points):,} words in {len(centres)} clusters, each named by its most central word")
    figure.savefig(path, dpi=110)


def main() -> None:
    from word_table import download_table

    parser = argparse.ArgumentParser(description="Clusters a table of word embeddings with k-means.")
    parser.add_argument("--clusters", type=int, default=64)
    parser.add_argument("--output", type=Path, default=Path("kmeans.png"))
    arguments = parser.parse_args()
    if not find_spec("matplotlib"):
        parser.error('the plot needs matplotlib, which is not installed; run pip install "shunter[plot]"')
    words, table = download_table()
    rt = shunter.default_runtime()
    points, centres = rt.tensor(table), rt.tensor(first_centres(table, arguments.clusters))
    compiled = rt.compile(partial(step, shunter))

    start, steps, has_moved = time.perf_counter(), 0, True
    while has_moved and steps < MOST_STEPS:
        before, (centres, labels) = centres, compiled(points, centres)
        steps, has_moved = steps + 1, bool(shunter.any(centres != before))
    print(f"{steps} steps of {(time.perf_counter() - start) / steps * 1000:.1f} ms")

    exact_labels = step(np, table.astype(np.float64), before.numpy().astype(np.float64))[1]
    print(f"The last step gives {np.mean(exact_labels == labels.numpy()):.2%} of the words float64 NumPy's cluster.")
    nearest = shunter.topk(centres @ points.T, 5)[1].tolist()
    sizes = shunter.bincount(labels, minlength=arguments.clusters)
    for cluster in shunter.argsort(sizes, descending=True)[:10].tolist():
        print(f"{sizes[cluster]:6,} words, such as {', '.join(words[row] for row in nearest[cluster])}")
    plot(arguments.output, points, centres, labels, [words[rows[0]] for rows in nearest])
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
