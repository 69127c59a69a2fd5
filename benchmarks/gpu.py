"""python -m benchmarks.gpu: square float32 matmul on a card, against its targets. Exit status 1 says one was missed."""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import shunter
from benchmarks.cases import Case
from benchmarks.gpu_contenders import FROM_HOST, RESIDENT, make_gpu_contender
from benchmarks.race import Race
from benchmarks.report import table
from shunter._table import duration_text

SIZES = tuple(2**power for power in range(4, 14))
KERNEL_SIZE, RESIDENT_FROM = 4096, 1024
_KERNEL_TARGETS = {"cuda": 0.75, "vulkan": 0.5}  # of cuBLAS
_RESIDENT_TARGET, _HOST_TARGET = 0.95, 1 / 1.05
# A CPU that is this far behind a card only falls further behind with size, and would use up the time.
_HOPELESS = 3
_HEADER = ("Data", "Size", "Contender", "Time", "GFLOP/s", "Against", "Its time", "Ratio", "Target", "Verdict")


@dataclass(frozen=True)
class Comparison:
    case: Case
    name: str
    seconds: float
    rival: str
    rival_seconds: float
    target: float | None = None

    @property
    def missed(self) -> bool:
        return self.target is not None and self.rival_seconds / self.seconds < self.target

    def row(self) -> list[str]:
        ours = [self.name, duration_text(self.seconds), f"{self.case.flops / self.seconds / 1e9:.0f}"]
        theirs = [self.rival, duration_text(self.rival_seconds), f"{self.rival_seconds / self.seconds:.3f}"]
        verdict = ["", ""] if self.target is None else [f"{self.target:.3f}", "MISSED" if self.missed else "met"]
        return [self.case.group, self.case.name, *ours, *theirs, *verdict]


def _square(group: str, size: int) -> Case:
    return Case(group, str(size), "matmul", ((size, size), (size, size)))


def gpu_backends(devices: Sequence[dict[str, Any]]) -> list[str]:
    """Those with float32 matmul, on the first card of each API."""
    cards = [x for x in devices if x["kind"] in ("discrete", "integrated") and x["id"].endswith(":0")]
    return [name for card in cards for name in card["backends"] if not name.endswith("/wmma")]


def compare_kernels(race: Race, backends: Sequence[str], size: int) -> Iterator[Comparison]:
    case = _square(RESIDENT, size)
    seconds, _ = race.run(case, ["cupy", *backends])
    for name in backends:
        target = _KERNEL_TARGETS.get(name.partition(":")[0]) if name.endswith("/tiled") else None
        yield Comparison(case, name, seconds[name], "cuBLAS, through CuPy", seconds["cupy"], target)


def compare_resident(race: Race, peers: Sequence[str], sizes: Iterable[int]) -> Iterator[Comparison]:
    for case in (_square(RESIDENT, size) for size in sizes):
        seconds, chosen = race.run(case, [*peers, "auto"])
        for peer in peers:
            target = _RESIDENT_TARGET if peer == "cupy" else None
            yield Comparison(case, f"auto ({chosen})", seconds["auto"], peer, seconds[peer], target)


def compare_from_host(race: Race, pinned: Sequence[str], sizes: Iterable[int]) -> Iterator[Comparison]:
    for case in (_square(FROM_HOST, size) for size in sizes):
        seconds, chosen = race.run(case, [*pinned, "auto"])
        best = min(pinned, key=seconds.__getitem__)
        yield Comparison(case, f"auto ({chosen})", seconds["auto"], best, seconds[best], _HOST_TARGET)
        if not best.startswith("cpu/"):
            pinned = [x for x in pinned if not x.startswith("cpu/") or seconds[x] < _HOPELESS * seconds[best]]


def print_as_they_come(comparisons: Iterable[Comparison]) -> bool:
    """So that a run that is cut short still has its rows. Says whether every target was met."""
    print(table(_HEADER, []), flush=True)
    met = True
    for comparison in comparisons:
        print(f"| {' | '.join(comparison.row())} |", flush=True)
        met &= not comparison.missed
    return met


def _peers() -> list[str]:
    if not importlib.util.find_spec("torch"):
        return ["cupy"]
    import torch

    return ["cupy", *["torch"] * torch.cuda.is_available()]


def _all_comparisons(devices: Sequence[dict[str, Any]], rounds: int) -> Iterator[Comparison]:
    cpu, on_gpus = devices[0], gpu_backends(devices)
    widest = [name for name in cpu["backends"] if name != "cpu/blas"][-1]
    on_cpu = [name for name in cpu["backends"] if name in (widest, "cpu/blas")]
    with closing(Race(cpu["threads"], rounds, make_gpu_contender)) as race:
        yield from compare_kernels(race, on_gpus, KERNEL_SIZE)
        yield from compare_resident(race, _peers(), (size for size in SIZES if size >= RESIDENT_FROM))
        yield from compare_from_host(race, [*on_cpu, *on_gpus], SIZES)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "CUPY_TF32"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SHUNTER_CACHE_DIR"] = cache
        with shunter.Runtime() as runtime:
            found = runtime.devices()
        backends = gpu_backends(found["devices"])
        for api in _KERNEL_TARGETS:
            if f"{api}:0/tiled" not in backends:
                reasons = [f"{x['reason']} ({x['fix']})" for x in found["unavailable"] if x["api"] == api]
                print(f"Not measured: {api}; {'; '.join(reasons) or 'it shows no card'}.\n")
        if "cuda:0/tiled" not in backends:
            return 1
        return int(not print_as_they_come(_all_comparisons(found["devices"], rounds)))


if __name__ == "__main__":
    sys.exit(main())
