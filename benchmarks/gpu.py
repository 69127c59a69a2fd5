"""python -m benchmarks.gpu: Shunter on a card, beside CuPy and PyTorch. Exit status 1 says that an answer was wrong."""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import shunter
from benchmarks import gpu_cases
from benchmarks.gpu_cases import GpuCase
from benchmarks.gpu_contenders import CuPy, GpuContender, Shunter, Torch
from benchmarks.gpu_race import Result, race
from shunter._table import duration_text

OP_TARGET = 0.95  # times the speed of the better peer
BANDWIDTH_TARGET = 0.8  # for large adds and softmaxes
MODEL_TARGET = 1.5  # times the speed of eager PyTorch
REGRET_TARGET = 0.05
KERNEL_TARGETS = {"cuda": 0.75, "vulkan": 0.5}  # for our own matmul, times the speed of the better peer
_PEERS = CuPy.name, Torch.name
_WAIT_FOR_MEMORY = ("add", "softmax", "topk", "search", "matvec")


def cards_of(devices: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first of each API."""
    return [x for x in devices if x["kind"] in ("discrete", "integrated") and x["id"].endswith(":0")]


class Comparison:
    """Prints each row as soon as it is known, so that a run that is cut short still has its rows."""

    def __init__(self, runtime: shunter.Runtime, peers: Sequence[GpuContender], rounds: int) -> None:
        self._runtime, self._peers, self._rounds = runtime, peers, rounds
        self._cards = cards_of(runtime.devices()["devices"])
        self._card = self._cards[0]["id"]
        self._targets_met: list[bool] = []
        self.wrong_answers = 0

    def run(self, seconds: float) -> None:
        """Each table has its share of the time, and what the ones before it have left."""
        start = time.monotonic()
        self._ops(start + 0.55 * seconds)
        self._models(start + 0.75 * seconds)
        self._placements(start + 0.95 * seconds)
        self._kernels(start + seconds)
        self._tell_of_kernels_set_aside()
        met = sum(self._targets_met)
        print(f"\n{met} of {len(self._targets_met)} targets are met; wrong answers: {self.wrong_answers}.", flush=True)

    def _ops(self, deadline: float) -> None:
        copies = self._race(gpu_cases.COPY, [self._card], self._peers).seconds
        bandwidth = gpu_cases.COPY.bytes / min(copies.values(), default=float("nan"))
        times = ", ".join(f"{name} {duration_text(seconds)}" for name, seconds in copies.items())
        print(f"\nThe bandwidth is {bandwidth / 1e9:.0f} GB/s, read and written by the quickest copy ({times}).")
        self._begin(
            f"Operands on the card. Targets: auto at {OP_TARGET}x the better peer; add and softmax at "
            f"{BANDWIDTH_TARGET:.0%} of the bandwidth.\nAgainst quantized weights, the peers have float16.",
            ["Case", "auto", "on", self._card, *_PEERS, "Speed", "Bandwidth"],
        )
        for case in self._until(deadline, gpu_cases.OPS):
            result = self._race(case, ["auto", self._card], self._peers)
            share = ""
            if "auto" in result.seconds and case.op in _WAIT_FOR_MEMORY and not case.name.startswith("host time"):
                used = case.bytes / result.seconds["auto"] / bandwidth
                share = f"{used:.0%}"
                if case.op in ("add", "softmax"):
                    share += self._verdict(used >= BANDWIDTH_TARGET)
            others = _times(result, [self._card, *_PEERS])
            self._row([case.name, *_auto(result), *others, self._speed(result, "auto", OP_TARGET), share])

    def _models(self, deadline: float) -> None:
        self._begin(
            f"Random weights, from ids on the host to embeddings there. Target: auto at {MODEL_TARGET}x eager PyTorch.",
            ["Case", "auto", "on", self._card, Torch.name, "Speed"],
        )
        for case in self._until(deadline, gpu_cases.MODELS):
            result = self._race(case, ["auto", self._card], [x for x in self._peers if x.name == Torch.name])
            others = _times(result, [self._card, Torch.name])
            self._row([case.name, *_auto(result), *others, self._speed(result, "auto", MODEL_TARGET)])

    def _placements(self, deadline: float) -> None:
        pinned = ["cpu", *(card["id"] for card in self._cards)]
        self._begin(
            f"Results read on the host. Target: auto within {REGRET_TARGET:.0%} of the best pinned device.",
            ["Case", "Operands", "auto", "on", *pinned, "Regret"],
        )
        for case in self._until(deadline, gpu_cases.PLACEMENTS):
            result, regret = self._race(case, ["auto", *pinned], []), ""
            if speed := _times_as_fast(result, "auto", pinned):
                regret = f"{1 / speed - 1:.1%}{self._verdict(1 / speed - 1 <= REGRET_TARGET)}"
            self._row([case.name, case.group, *_auto(result), *_times(result, pinned), regret])

    def _kernels(self, deadline: float) -> None:
        backends = [name for card in self._cards for name in card["backends"] if not name.endswith("/wmma")]
        targets = " and ".join(f"{target}x on {api}" for api, target in KERNEL_TARGETS.items())
        self._begin(
            f"{gpu_cases.KERNEL.name} in each backend. Target: tiled at {targets}.",
            ["Backend", "Time", *_PEERS, "Speed"],
        )
        for case in self._until(deadline, [gpu_cases.KERNEL]):
            result = self._race(case, backends, self._peers)
            for name in backends:
                target = KERNEL_TARGETS.get(name.partition(":")[0]) if name.endswith("/tiled") else None
                self._row([name, *_times(result, [name, *_PEERS]), self._speed(result, name, target)])

    def _tell_of_kernels_set_aside(self) -> None:
        """Others have answered in their place."""
        for card in cards_of(self._runtime.devices()["devices"]):
            for entry in card["set_aside"]:
                is_wrong = "wrong answer" in entry["reason"]
                self.wrong_answers += is_wrong
                print(f"{'WRONG' if is_wrong else 'Note'}: {card['id']} set aside {entry['kernel']}: {entry['reason']}")

    def _race(self, case: GpuCase, selectors: Sequence[str], peers: Sequence[GpuContender]) -> Result:
        result = race(case, [Shunter(self._runtime, selector) for selector in selectors], peers, self._rounds)
        for name in result.wrong:
            if name in selectors:
                self.wrong_answers += 1
                print(f"WRONG: {name}'s answer for {case.name}", flush=True)
            else:
                print(f"Note: {name}'s answer for {case.name} is less accurate than ours must be", flush=True)
        for name, error in result.errors.items():
            print(f"Note: {name} could not run {case.name}: {error}", flush=True)
        return result

    def _speed(self, result: Result, name: str, target: float | None) -> str:
        speed = _times_as_fast(result, name, _PEERS)
        if speed is None:
            return ""
        return f"{speed:.2f}x" if target is None else f"{speed:.2f}x{self._verdict(speed >= target)}"

    def _verdict(self, is_met: bool) -> str:
        self._targets_met.append(is_met)
        return " met" if is_met else " MISSED"

    def _until(self, deadline: float, cases: Sequence[GpuCase]) -> Iterator[GpuCase]:
        for done, case in enumerate(cases):
            if time.monotonic() > deadline:
                print(f"Out of time before: {'; '.join(x.name for x in cases[done:])}", flush=True)
                return
            yield case

    def _begin(self, title: str, header: Sequence[str]) -> None:
        print(f"\n{title}\n")
        self._row(header)
        self._row(["---"] * len(header))

    def _row(self, cells: Sequence[str]) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)


def _times(result: Result, names: Sequence[str]) -> list[str]:
    return [duration_text(result.seconds[name]) if name in result.seconds else "" for name in names]


def _auto(result: Result) -> list[str]:
    return [*_times(result, ["auto"]), result.backends.get("auto") or ""]


def _times_as_fast(result: Result, name: str, rivals: Sequence[str]) -> float | None:
    """As the quickest of the rivals that ran. A wrong answer has no speed."""
    theirs = [result.seconds[rival] for rival in rivals if rival in result.seconds]
    if not theirs or name not in result.seconds or name in result.wrong:
        return None
    return min(theirs) / result.seconds[name]


def _open_peers() -> list[GpuContender]:
    peers: list[GpuContender] = []
    for kind in (CuPy, Torch):
        try:
            peers.append(peer := kind())
            print(f"{peer.name} {peer.version}")
        except Exception as error:  # whatever a broken installation raises
            print(f"Note: {kind.name} is not measured: {error!r:.200}")
    return peers


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=300, help="after which no further case starts")
    arguments, start = parser.parse_args(), time.monotonic()
    os.environ.pop("CUPY_TF32", None)
    with shunter.Runtime() as runtime:
        found = runtime.devices()
        if not cards_of(found["devices"]):
            reasons = "; ".join(f"{x['api']}: {x['reason']} ({x['fix']})" for x in found["unavailable"])
            print(f"Nothing is measured, since no card was found. {reasons}")
            return 0
        comparison = Comparison(runtime, _open_peers(), arguments.rounds)
        comparison.run(arguments.seconds - (time.monotonic() - start))
    return int(comparison.wrong_answers > 0)


if __name__ == "__main__":
    sys.exit(main())
