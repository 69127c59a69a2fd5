"""Contenders take turns, each in its own process, because thread pools spin after a call and slow the next one."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.contenders import Call, Contender, make_contender

Maker = Callable[[str, int], Contender]  # given a name and the threads
_TURN_SECONDS = 0.03  # short turns and many rounds share out a noisy host fairly
_SHORTEST_SAMPLE_SECONDS = 1e-4  # quicker calls are timed in batches
_PERCENTILE = 10


def _samples(call: Call) -> list[float]:
    start = time.perf_counter()
    call()
    if time.perf_counter() - start < _TURN_SECONDS:  # a long call does not notice cold caches
        start = time.perf_counter()
        call()
    batch = range(1 + int(_SHORTEST_SAMPLE_SECONDS / (time.perf_counter() - start)))
    samples: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while not samples or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in batch:
            call()
        samples.append((time.perf_counter() - start) / len(batch))
    return samples


def _serve(make: Maker, name: str, threads: int, pipe: Connection) -> None:
    contender = make(name, threads)
    pipe.send(contender.version)
    while True:
        request = pipe.recv()
        if isinstance(request, Case):
            call = contender.prepare(request, request.inputs())
            contender.settle(call)
            result = call()
            pipe.send((request.answer(result), getattr(result, "backend", None)))
        else:
            pipe.send(_samples(call))


class _Runner:
    """A contender's process, which is stopped between its turns."""

    def __init__(self, make: Maker, name: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, name, threads, theirs))
        self._process.start()
        theirs.close()
        self.version: str = self._pipe.recv()

    def ask(self, request: object) -> Any:
        assert self._process.pid
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(request)
        answer = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()


class Race:
    def __init__(self, threads: int, rounds: int, make: Maker = make_contender) -> None:
        self._make = make
        self._threads = threads
        self._rounds = rounds
        self.runners: dict[str, _Runner] = {}

    def run(
        self, case: Case, names: Sequence[str], after_round: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, float], str | None]:
        """Each contender's seconds for one call, and the backend that `auto` chose."""
        backends, is_right = {}, case.checker()
        time.sleep(0.2)  # for the threads of our own BLAS to stop spinning
        for name in names:
            if name not in self.runners:
                self.runners[name] = _Runner(self._make, name, self._threads)
            answer, backends[name] = self.runners[name].ask(case)
            if not is_right(answer):
                raise AssertionError(f"{name} gave a wrong answer for {case.group} {case.name}")
        samples: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(self._rounds):
            for name in names:
                samples[name] += self.runners[name].ask("time")
            after_round()
        return {name: float(np.percentile(times, _PERCENTILE)) for name, times in samples.items()}, backends.get("auto")

    def close(self) -> None:
        for runner in self.runners.values():
            runner.close()
