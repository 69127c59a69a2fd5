"""Contenders take turns in one process: a card's work needs no spinning threads, and opening it takes seconds."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benchmarks.cases import Array
from benchmarks.gpu_cases import GpuCase
from benchmarks.gpu_contenders import Call, GpuContender

_TURN_SECONDS = 0.02
_MOST_CALLS = 500  # in a turn. More would fill a driver's queue, and then a small op's time would not be the host's


@dataclass
class Result:
    """By the contenders' names. One that raised an error has no time."""

    seconds: dict[str, float] = field(default_factory=dict)
    backends: dict[str, str | None] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)


def race(case: GpuCase, ours: Sequence[GpuContender], peers: Sequence[GpuContender], rounds: int) -> Result:
    """The time of a call is that of the quickest turn, in which calls are queued back to back and then waited for."""
    result = Result()
    cases = dict.fromkeys(ours, case) | dict.fromkeys(peers, case.for_peers())
    checkers = {each: each.checker() for each in set(cases.values())}
    turns = {}
    for contender, its_case in cases.items():
        try:
            turns[contender] = _enter(contender, its_case, checkers[its_case], result)
        except Exception as error:  # whatever a library raises; the others can still be timed
            result.errors[contender.name] = f"{type(error).__name__}: {str(error).strip():.200}".splitlines()[0]
    for _ in range(rounds):
        for contender, (call, count) in turns.items():
            with contender.scope():
                seconds = _seconds_of(contender, call, count)
            result.seconds[contender.name] = min(seconds, result.seconds.get(contender.name, math.inf))
    return result


def _enter(
    contender: GpuContender, case: GpuCase, is_right: Callable[[Array], bool], result: Result
) -> tuple[Call, int]:
    """Its call, and how many of them make a turn."""
    contender.release()
    with contender.scope():
        call = contender.prepare(case)
        contender.settle(call)
        answer = call()
        if not is_right(case.answer(contender.fetch(answer))):
            result.wrong.append(contender.name)
        result.backends[contender.name] = getattr(answer, "backend", None)
        return call, min(_MOST_CALLS, math.ceil(_TURN_SECONDS / _seconds_of(contender, call, 2)))


def _seconds_of(contender: GpuContender, call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    contender.wait()
    return (time.perf_counter() - start) / count
