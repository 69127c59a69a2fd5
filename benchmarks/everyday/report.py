"""Checks and times the everyday calls."""

import ast
import importlib
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from benchmarks import report
from benchmarks.cases import Array, Case
from benchmarks.contenders import Call, Contender, make_contender
from benchmarks.everyday.calls import LARGE, SMALL, Forms
from benchmarks.everyday.operands import OPERANDS, operand
from benchmarks.race import Race
from shunter._table import duration_text

PEERS = ("numpy", "torch")
_EXACT_FAMILIES = ("Masks", "Sorting", "Gathers", "Casts", "Copies", "Views", "In and out")
_SHARE_BY_ITEM_SIZE = {2: 1e-3, 4: 2e-5, 8: 1e-12}  # of an answer's size, by which it may be off


class Suite(NamedTuple):
    calls: dict[str, list[str | Forms]]
    n: int
    judges: tuple[str, ...]  # the peers of which the best counts
    mean_target: float
    least_target: float


SUITES = {"large": Suite(LARGE, 1000, PEERS, 1.4, 0.9), "small": Suite(SMALL, 10, ("torch",), 1.2, 0.7)}


def _added_at(x: Array, indices: Array, values: Array) -> Array:
    result = x.copy()
    np.add.at(result, indices, values)
    return result


@dataclass(frozen=True)
class EverydayCase(Case):
    """Its group is a family of calls, and its name is Shunter's form."""

    forms: tuple[str, str, str] = ("", "", "")
    n: int = 0

    def inputs(self) -> list[Array]:
        return []  # Each form names its own.

    def function(self, library: str, hold: Callable[[Array], Any]) -> Call:
        """The library's form, on operands that `hold` has given to it."""
        source = getattr(Forms(*self.forms), library) or self.name
        named = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        names = {name: hold(operand(name, self.n)) for name in named & OPERANDS.keys()}
        names |= {"xp": importlib.import_module(library), "n": self.n, "special": special, "added_at": _added_at}
        if "hundred" in named:
            names["hundred"] = [hold(operand("row", self.n)) for _ in range(100)]
        if "array" in named:
            names["array"] = operand("x", self.n)
        if library == "torch":
            names["functional"] = names["xp"].nn.functional
        if isinstance(ast.parse(self.name).body[0], ast.Expr):
            return eval(f"lambda: {source}", names)

        def write_afresh() -> Any:
            fresh = names | {"x": hold(operand("x", self.n))}
            exec(source, fresh)
            return fresh["x"]

        # Writes pile up in `x`, so the call hands out the way to an answer that can be checked.
        exec(f"def write():\n global x\n {source}\n return answer", (scope := names | {"answer": write_afresh}))
        return scope["write"]

    def answer(self, result: Any) -> Any:
        return np.asarray(result() if callable(result) else result)

    def checker(self) -> Callable[[Array], bool]:
        def in_float64(x: Array) -> Array:
            return x.astype(np.float64) if x.dtype.kind == "f" else x

        expected = scale = self.answer(self.function("numpy", in_float64)())
        if expected.dtype.kind != "f" or self.group in _EXACT_FAMILIES:
            return lambda answer: np.array_equal(answer, expected)
        if re.search(r"sum\(|mean|@", self.name):  # A sum's error goes by the sizes of its terms.
            scale = self.answer(self.function("numpy", lambda x: np.abs(in_float64(x)))())

        def is_right(answer: Array) -> bool:
            bound = _SHARE_BY_ITEM_SIZE[answer.itemsize] * (1 + np.abs(scale))
            return answer.shape == expected.shape and bool(np.all(np.abs(answer - expected) <= bound))

        return is_right


class Library(Contender):
    def __init__(self, name: str, threads: int) -> None:
        self.library = name if name in PEERS else "shunter"
        self.usual = make_contender(name, threads)
        self.version = self.usual.version

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        assert isinstance(case, EverydayCase)
        return case.function(self.library, self._in_its_own_dtype)

    def _in_its_own_dtype(self, array: Array) -> Any:
        """Shunter widens uint8 unless it is asked for."""
        held = self.usual.operand(array)
        return held if self.library in PEERS else held.astype(array.dtype, copy=False)

    def settle(self, call: Call) -> None:
        self.usual.settle(call)


def cases_of(suite: Suite) -> Iterator[EverydayCase]:
    for family, calls in suite.calls.items():
        for call in calls:
            forms = Forms(call) if isinstance(call, str) else call
            yield EverydayCase(family, forms.shunter, "", (), forms=forms, n=suite.n)


def measure_everyday(suite: Suite, threads: int, rounds: int, pattern: str = "") -> tuple[str, str]:
    """The summary by family, and the table of each call. `pattern` picks calls by their family and text."""
    rows, by_family = [], defaultdict[str, list[tuple[float, str]]](list)
    with closing(Race(threads, rounds, Library)) as race:
        for case in cases_of(suite):
            if not re.search(pattern, f"{case.group} {case.name}"):
                continue
            seconds, _ = race.run(case, [*PEERS, "auto"])
            ratio = min(seconds[peer] for peer in suite.judges) / seconds["auto"]
            by_family[case.group].append((ratio, f"`{case.name}`"))
            each = (f"{seconds[peer] / seconds['auto']:.2f}" for peer in PEERS)
            rows.append([case.group, f"`{case.name}`", duration_text(seconds["auto"]), *each])
            print(f"{case.name}: {ratio:.2f}", file=sys.stderr)

    def summary(title: str, found: list[tuple[float, str]]) -> list[str]:
        mean, (least, call) = statistics.geometric_mean(ratio for ratio, _ in found), min(found)
        return [title, str(len(found)), f"{mean:.2f}", f"{least:.2f}, {call}"]

    families = [summary(*family) for family in by_family.items()]
    families.append(summary("**All**", [each for found in by_family.values() for each in found]))
    families.append(["Target", "", str(suite.mean_target), str(suite.least_target)])
    return (
        report.table(["Family", "Calls", "Times as fast (geometric mean)", "Worst call"], families),
        report.table(["Family", "Call", "Shunter", "NumPy", "PyTorch"], rows),
    )
