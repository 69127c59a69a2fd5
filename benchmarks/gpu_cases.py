"""The work that is timed on a card, and the float64 answers that it is checked against."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

import shunter
from benchmarks import gpu_minilm, minilm
from benchmarks.cases import TOP, Array, Case

# Where the operands are. Other than on the card, each call's result is brought to the host.
ON_THE_CARD, FROM_THE_HOST, FIRST_FROM_THE_HOST = "on the card", "from the host", "the first from the host"
_EVERY_CHECKED_WEIGHT_ROW = 61


@dataclass(frozen=True)
class GpuCase(Case):
    """`group` says where the operands are. Its further ops are copy, topk, matvec and model."""

    bits: int = 0  # that a matvec's weights are quantized to

    def inputs(self) -> list[Array]:
        return _inputs(self)

    def for_peers(self) -> "GpuCase":
        """They have no public product with quantized weights, so they get their narrowest floats."""
        return replace(self, bits=0, dtype="float16") if self.bits else self

    @property
    def bytes(self) -> float:
        if self.op == "matvec":
            rows, width = self.shapes[1]
            bits = self.bits + 16 / 32 if self.bits else 16  # with a float16 scale for every 32
            return rows * width * bits / 8
        return super().bytes / 2 if self.op == "topk" else super().bytes

    def sample(self, array: Array) -> Array:
        """Of a model or a search, only the first and last rows, since float64 takes long for each."""
        return array[:: max(1, len(array) - 1)] if self.op in ("model", "search") else super().sample(array)

    def answer(self, result: Any) -> Array:
        array = np.asarray(result)
        return array[0, ::_EVERY_CHECKED_WEIGHT_ROW] if self.op == "matvec" else self.sample(array)

    def checker(self) -> Callable[[Array], bool]:
        inputs = self.inputs()
        first = self.sample(inputs[0])
        if self.op == "copy":
            return _within(first, 0)
        if self.op == "topk":
            return _picks_the_best(first, 0)
        if self.op == "search":
            scores = [first @ block.astype(np.float64).T for block in np.array_split(inputs[1], 256)]
            # Twice matmul's bound, for the two scores of a near tie. The table's mean magnitude is 1.
            return _picks_the_best(np.hstack(scores), 4e-5 * np.abs(first).sum(-1).max())
        if self.op == "matvec":
            return self._matvec_checker(inputs[0][0].astype(np.float64), inputs[1][::_EVERY_CHECKED_WEIGHT_ROW])
        if self.op == "model":
            weights = {name: x.astype(np.float64) for name, x in gpu_minilm.random_weights().items()}
            return _within(minilm.in_numpy(weights)(first, self.sample(inputs[1])), 1e-4)
        return super().checker()

    def _matvec_checker(self, x: Array, weights: Array) -> Callable[[Array], bool]:
        if self.bits:  # Each row is quantized by itself.
            with shunter.Runtime(backend="cpu", tuning="frozen") as runtime:
                weights = shunter.quantize(runtime.tensor(weights), self.bits).dequantize().numpy()
        weights = weights.astype(np.float64)
        expected = weights @ x
        rounding = 0 if self.bits else 2**-11 * np.abs(expected)
        return _within(expected, 2e-5 * (np.abs(weights) @ np.abs(x)) + rounding)


@lru_cache(maxsize=2)
def _inputs(case: GpuCase) -> list[Array]:
    """Kept for the case's other contenders, since drawing them takes longer than timing them."""
    if case.op == "model":
        ids = np.random.default_rng(0).integers(gpu_minilm.VOCABULARY, size=case.shapes[0])
        return [ids, np.ones_like(ids)]
    inputs = Case.inputs(case)
    if case.bits:  # A kernel may round x to integers, which leaves signs as they are.
        inputs[0] = np.sign(inputs[0])
    return inputs


def _within(expected: Array, bound: Any) -> Callable[[Array], bool]:
    return lambda answer: answer.shape == expected.shape and bool(np.all(np.abs(answer - expected) <= bound))


def _picks_the_best(scores: Array, bound: float) -> Callable[[Array], bool]:
    """By their scores, since right answers may order near ties differently."""
    has_the_best_scores = _within(np.sort(scores)[:, : -TOP - 1 : -1], bound)

    def is_right(indices: Array) -> bool:
        if indices.shape != (len(scores), TOP) or indices.min() < 0 or indices.max() >= scores.shape[1]:
            return False
        are_distinct = bool(np.diff(np.sort(indices)).all())
        return are_distinct and has_the_best_scores(np.take_along_axis(scores, indices, -1))

    return is_right


def _matmul(group: str, size: int, dtype: str = "float32") -> GpuCase:
    return GpuCase(group, f"matmul {size} {dtype}", "matmul", ((size, size),) * 2, dtype=dtype)


def _search(group: str, queries: int) -> GpuCase:
    return GpuCase(group, f"search {queries} x 500k x 384", "search", ((queries, 384), (500_000, 384)))


_LARGE = (8192, 8192)  # five times the cache of an H100
_MATVEC = (1, 8192), (16384, 8192)

COPY = GpuCase(ON_THE_CARD, "copy", "copy", (_LARGE,))
KERNEL = _matmul(ON_THE_CARD, 4096)
# One of each op comes first, in case the time runs out.
OPS = [
    GpuCase(ON_THE_CARD, "add 8192 x 8192", "add", (_LARGE,) * 2),
    GpuCase(ON_THE_CARD, "softmax 8192 x 8192", "softmax", (_LARGE,)),
    KERNEL,
    GpuCase(ON_THE_CARD, "topk 1024 x 32768", "topk", ((1024, 32768),)),
    _search(ON_THE_CARD, 1),
    GpuCase(ON_THE_CARD, "attention 16 x 2048 x 64 causal", "attention", ((1, 16, 2048, 64),) * 3, causal=True),
    GpuCase(ON_THE_CARD, "matvec 16384 x 8192 float16", "matvec", _MATVEC, dtype="float16"),
    GpuCase(ON_THE_CARD, "matvec 16384 x 8192 8-bit", "matvec", _MATVEC, bits=8),
    GpuCase(ON_THE_CARD, "matvec 16384 x 8192 4-bit", "matvec", _MATVEC, bits=4),
    GpuCase(ON_THE_CARD, "host time: add 16 x 16", "add", ((16, 16),) * 2),
    GpuCase(ON_THE_CARD, "host time: matmul 16", "matmul", ((16, 16),) * 2),
    _matmul(ON_THE_CARD, 1024),
    _matmul(ON_THE_CARD, 4096, "float16"),
    GpuCase(ON_THE_CARD, "softmax 262144 x 256", "softmax", ((262_144, 256),)),
    _search(ON_THE_CARD, 256),
    GpuCase(ON_THE_CARD, "attention 96 x 512 x 64", "attention", ((8, 12, 512, 64),) * 3),
]
MODELS = [GpuCase(FROM_THE_HOST, f"MiniLM {m} x {n}", "model", ((m, n),)) for m, n in ((32, 128), (1, 128), (1, 16))]
PLACEMENTS = [
    *(_matmul(FROM_THE_HOST, size) for size in (64, 256, 1024, 4096)),
    GpuCase(FROM_THE_HOST, "add 2048 x 2048", "add", ((2048, 2048),) * 2),
    GpuCase(FROM_THE_HOST, "softmax 1024 x 1024", "softmax", ((1024, 1024),)),
    GpuCase(FIRST_FROM_THE_HOST, "matmul 32 x 768 x 3072", "matmul", ((32, 768), (768, 3072))),
    _search(FIRST_FROM_THE_HOST, 1),
]
