"""Scans, sorts, gathers and other small ops, against the better of NumPy and PyTorch."""

import math
import statistics
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from benchmarks import report
from benchmarks.cases import Array, Case
from benchmarks.contenders import Call, Contender, make_contender
from benchmarks.race import Race
from shunter._table import duration_text

PEERS = ("numpy", "torch")
_SIDES = (1000, 10)


class Forms(NamedTuple):
    """One op in each library. A form takes the library's module, and then the operands."""

    operands: str  # a letter for each, as PrimitiveCase.inputs reads them
    numpy: Callable[..., Any]
    torch: Callable[..., Any]
    shunter: Callable[..., Any]


def _alike(operands: str, form: Callable[..., Any]) -> Forms:
    return Forms(operands, form, form, form)


def _add_at(_: Any, x: Array, indices: Array, values: Array) -> Array:
    result = x.copy()
    np.add.at(result, indices, values)
    return result


def _running_sum(axis: int) -> Forms:
    return Forms(
        "x", lambda m, x: m.cumsum(x, axis), lambda m, x: m.cumsum(x, axis), lambda m, x: m.cumulative_sum(x, axis)
    )


_GENERATOR = np.random.SFC64(0)  # NumPy's quickest
_SORT = Forms("x", lambda m, x: m.sort(x), lambda m, x: m.sort(x).values, lambda m, x: m.sort(x))
_ARGSORT = _alike("x", lambda m, x: m.argsort(x))
_MATRIX_FORMS = {
    "prod": _alike("f", lambda m, x: m.prod(x, 1)),
    "cumulative_sum, axis 0": _running_sum(0),
    "cumulative_sum, axis 1": _running_sum(1),
    "sort of rows": _SORT,
    "argsort of rows": _ARGSORT,
    "take_along_axis": Forms(
        "xi",
        lambda m, x, indices: m.take_along_axis(x, indices, 1),
        lambda m, x, indices: m.gather(x, 1, indices),
        lambda m, x, indices: m.take_along_axis(x, indices, 1),
    ),
    "var of rows": Forms(
        "x", lambda m, x: m.var(x, 1), lambda m, x: m.var(x, 1, correction=0), lambda m, x: m.var(x, 1)
    ),
    "pad": Forms(
        "x", lambda m, x: m.pad(x, 2), lambda m, x: m.nn.functional.pad(x, (2,) * 4), lambda m, x: m.pad(x, 2)
    ),
}
_VECTOR_FORMS = {
    "sort": _SORT,
    "argsort": _ARGSORT,
    "scatter, add": Forms(
        "xif",
        _add_at,
        lambda m, x, indices, values: m.scatter_add(x, 0, indices, values),
        lambda m, x, indices, values: m.scatter(x, indices, values, combine="add"),
    ),
    "first_nonzero": Forms(
        "b",
        lambda m, x: m.flatnonzero(x),
        lambda m, x: m.nonzero(x, as_tuple=True)[0],
        lambda m, x: m.first_nonzero(x, x.size // 4),
    ),
    "random_bits": Forms(
        "sx",
        lambda m, seed, x: _GENERATOR.random_raw(x.shape),
        lambda m, seed, x: m.empty(x.shape, dtype=m.int64).random_(-(2**63), None),
        lambda m, seed, x: m.random_bits(seed, x.shape),
    ),
    "sin": _alike("x", lambda m, x: m.sin(x)),
    "log1p": _alike("f", lambda m, x: m.log1p(x)),
    "tan": _alike("f", lambda m, x: m.tan(x)),
    "atan": _alike("x", lambda m, x: m.atan(x)),
    "sinh": _alike("x", lambda m, x: m.sinh(x)),
    "log2": _alike("f", lambda m, x: m.log2(x)),
    "hypot": _alike("xf", lambda m, a, b: m.hypot(a, b)),
    "isnan": _alike("x", lambda m, x: m.isnan(x)),
    "floor": _alike("x", lambda m, x: m.floor(x)),
    "remainder": _alike("xf", lambda m, a, b: m.remainder(a, b)),
}
FORMS = _MATRIX_FORMS | _VECTOR_FORMS


class PrimitiveCase(Case):
    """Its op is a key of FORMS."""

    def inputs(self) -> list[Array]:
        generator, (shape,) = np.random.default_rng(0), self.shapes
        order = generator.permutation(size := math.prod(shape)).reshape(shape)
        kinds = {
            "x": (20 * order / size - 10).astype(np.float32),  # all differ, so a peer's sort need not be stable
            "f": generator.uniform(0.9, 1.1, shape).astype(np.float32),  # factors, whose product stays in range
            "i": generator.integers(0, shape[-1], shape),
            "b": order < size // 4,
            "s": np.array(0),
        }
        return [kinds[letter] for letter in FORMS[self.op].operands]

    def sample(self, array: Array) -> Array:
        return array

    def checker(self) -> Callable[[Array], bool]:
        if self.op == "random_bits":
            return self._looks_random
        inputs = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in self.inputs()]
        form = FORMS[self.op].numpy
        expected = form(np, *inputs)
        scale = form(np, *map(np.abs, inputs)) if "sum" in self.op else 1 + np.abs(expected)
        if expected.dtype.kind != "f" or self.op.startswith(("sort", "take", "pad", "floor")):
            return lambda answer: np.array_equal(answer, expected)
        return lambda answer: answer.shape == expected.shape and bool(np.all(np.abs(answer - expected) <= 1e-5 * scale))

    def _looks_random(self, answer: Array) -> bool:
        """Each library has a generator of its own."""
        if answer.shape != self.shapes[0] or answer.itemsize != 8 or len(np.unique(answer)) < answer.size:
            return False
        return bool(abs(np.bitwise_count(answer.view(np.uint64)).mean() - 32) < 24 / math.sqrt(answer.size))


CASES = [
    PrimitiveCase("primitives", " x ".join(f"{size:,}" for size in shape), op, (shape,))
    for side in _SIDES
    for op in FORMS
    for shape in [(side * side,) if op in _VECTOR_FORMS else (side, side)]
]


class Library(Contender):
    def __init__(self, name: str, threads: int) -> None:
        self.library = name if name in PEERS else "shunter"
        self.usual = make_contender(name, threads)
        self.version = self.usual.version

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        module, form = sys.modules[self.library], getattr(FORMS[case.op], self.library)
        operands = [self.usual.operand(x) for x in inputs]
        return lambda: form(module, *operands)

    def settle(self, call: Call) -> None:
        self.usual.settle(call)


def measure_primitives(threads: int, rounds: int) -> str:
    rows, ratios = [], []
    with closing(Race(threads, rounds, Library)) as race:
        for case in CASES:
            seconds, _ = race.run(case, [*PEERS, "auto"])
            each = [seconds[peer] / seconds["auto"] for peer in PEERS]
            ratios.append(min(each))
            cells = [duration_text(seconds["auto"]), *(f"{ratio:.2f}" for ratio in each), f"**{min(each):.2f}**"]
            rows.append([case.op, case.name, *cells])
            print(f"{case.group} {case.op} {case.name}: {min(each):.2f}", file=sys.stderr)
    table = report.table(["Op", "Shape", "Shunter", "NumPy", "PyTorch", "Best peer"], rows)
    return f"{table}\n\nThe geometric mean against the best peer is {statistics.geometric_mean(ratios):.2f}."
