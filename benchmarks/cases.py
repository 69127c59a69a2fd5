"""The work that is timed, and the float64 answers that it is checked against."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from benchmarks import minilm

Array = npt.NDArray[Any]
TOP = 10


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    op: str  # matmul, search, layer, softmax, add, attention or chain; the first three keep all but `a` resident
    shapes: tuple[tuple[int, ...], ...]
    causal: bool = False
    dtype: str = "float32"  # of the operands. Only matmul has others, and int8's result is int32
    fresh: bool = False  # for matmul: whether `b` is read afresh at each call too, so that nobody packs it ahead
    transposed: str = ""  # which of "a" and "b" lie in memory as their transposes

    def inputs(self) -> list[Array]:
        generator = np.random.default_rng(0)
        if self.dtype == "int8":
            return [generator.integers(-128, 128, shape, np.int8) for shape in self.shapes]
        inputs = [generator.random(shape, np.float32) * 4 - 2 for shape in self.shapes]
        if self.op == "layer":
            inputs[1] /= math.sqrt(len(inputs[1]))  # or else the softmax would be mostly subnormals and zeros
        inputs = [x.astype(self.dtype, copy=False) for x in inputs]
        return [x.mT.copy().mT if name in self.transposed else x for name, x in zip("abc", inputs, strict=False)]

    @property
    def result_dtype(self) -> str:
        return "int32" if self.dtype == "int8" else self.dtype

    @property
    def _product_size(self) -> int:
        return math.prod(self.shapes[0][:-1]) * (self.shapes[1][-1] if len(self.shapes[1]) > 1 else 1)

    @property
    def flops(self) -> float:
        if self.op == "attention":
            keys = self.shapes[1][-2]
            return 4.0 * math.prod(self.shapes[0]) * ((keys + 1) / 2 if self.causal else keys)
        if self.op == "search":
            return 2.0 * self.shapes[0][0] * math.prod(self.shapes[1])
        return 2.0 * self._product_size * self.shapes[0][-1] if self.op in ("matmul", "layer") else 0.0

    @property
    def bytes(self) -> float:
        """The least traffic: each operand read once, and the result written once."""
        if self.op in ("matmul", "layer"):
            result = self._product_size
        else:
            result = 0 if self.op == "search" else math.prod(self.shapes[0])
        operands = sum(map(math.prod, self.shapes))
        return float(operands * np.dtype(self.dtype).itemsize + result * np.dtype(self.result_dtype).itemsize)

    def sample(self, array: Array) -> Array:
        """The rows that are checked."""
        if self.op == "attention":
            return array[..., ::31, :]
        if self.op == "matmul" and len(self.shapes[0]) != 2:  # a dot product or a batch, which are checked whole
            return array
        return array[:: max(1, len(array) // 16)] if array.ndim > 1 else array[::997]

    def answer(self, result: Any) -> Any:
        """What the checker is given of a contender's result."""
        return self.sample(np.asarray(result))

    def checker(self) -> Callable[[Array], bool]:
        """Says whether a sample of an answer is right."""
        inputs = self.inputs()
        a, b = self.sample(inputs[0]).astype(np.float64), inputs[-1].astype(np.float64)
        if self.op == "search":
            expected, bound = np.argsort(-(a @ b.T))[:, :TOP], 0
        elif self.op == "matmul":
            expected, share = a @ b, {"int8": 0, "float64": 2e-13}.get(self.dtype, 2e-5)
            bound = share * (np.abs(a) @ np.abs(b)) + (self.dtype == "float16") * 2**-11 * np.abs(expected)
        elif self.op == "attention":
            weights = np.exp(a @ inputs[1].astype(np.float64).mT / math.sqrt(a.shape[-1]))
            if self.causal:
                weights *= self.sample(np.tri(b.shape[-2]))
            expected, bound = weights @ b / weights.sum(axis=-1, keepdims=True), 1e-5
        elif self.op == "chain":
            b, c = (self.sample(x).astype(np.float64) for x in inputs[1:])
            expected, bound = a / (1 + np.exp(-(a * b + c))) - np.maximum(b, 0), 1e-5
        elif self.op in ("softmax", "layer"):
            a = np.maximum(a @ inputs[1].astype(np.float64) + b, 0) if self.op == "layer" else a
            expected = np.exp(a) / np.exp(a).sum(axis=-1, keepdims=True)
            bound = 1e-4 * expected
        else:
            expected, bound = (a + self.sample(b)).astype(np.float32), 0
        return lambda answer: answer.shape == expected.shape and bool(np.all(np.abs(answer - expected) <= bound))


class ModelCase(Case):
    """all-MiniLM-L6-v2, from token ids to embeddings. Its one shape is batch and length. Nothing is padding."""

    def inputs(self) -> list[Array]:
        return [np.random.default_rng(0).integers(1000, 30_000, self.shapes[0]), np.ones(self.shapes[0], np.int64)]

    @property
    def flops(self) -> float:
        return minilm.flops(*self.shapes[0])

    @property
    def bytes(self) -> float:
        return minilm.WEIGHT_BYTES

    def checker(self) -> Callable[[Array], bool]:
        weights = {name: x.astype(np.float64) for name, x in minilm.read_weights().items()}
        expected = minilm.in_numpy(weights)(*map(self.sample, self.inputs()))
        return lambda answer: answer.shape == expected.shape and bool(np.abs(answer - expected).max() <= 1e-4)


# M, N, K: shapes from Baidu's DeepBench (Apache-2.0), turned to row-major, and layers of MiniLM and GPT-2.
_INFERENCE = [
    (1, 3072, 1024),
    (1, 4224, 128),
    (1, 128, 1024),
    (2, 512, 512),
    (4, 3072, 1024),
    (4, 6144, 2048),
    (8, 3072, 768),
    (700, 35, 2048),
    (1500, 128, 1280),
    (1500, 3072, 128),
    (128, 1536, 384),
    (1, 50257, 768),
]

_ATTENTION = [(1, 512, 512), (12, 512, 64), (4, 2048, 64)]  # heads, length, width

# M, N, K, and which operands are transposed.
_ODD = [
    *((n, n, n, "") for n in (65, 77, 100, 129, 201, 255, 333, 511)),
    (67, 301, 129, ""),
    (333, 71, 450, ""),
    (97, 97, 97, "a"),
    (97, 97, 97, "b"),
    (150, 211, 93, "ab"),
    (301, 301, 301, "a"),
    (301, 301, 301, "b"),
]

_DOTS = [(1000, "float32"), (100_000, "float32"), (1_000_000, "float32"), (10_000_000, "float32")]
_DOTS += [(30_000, "float64"), (1_000_000, "float64")]

_TINY = [(2, 2, 2), (3, 3, 3), (3, 1, 3), (4, 4, 4), (4, 1, 4), (5, 7, 6), (8, 8, 8), (16, 16, 16)]  # M, N, K


def _fresh(
    group: str, name: str, a: tuple[int, ...], b: tuple[int, ...], dtype: str = "float32", transposed: str = ""
) -> Case:
    if transposed:
        name += f", {' and '.join(transposed)} transposed"
    if dtype != "float32":
        name += f" {dtype}"
    return Case(group, name, "matmul", (a, b), dtype=dtype, fresh=True, transposed=transposed)


CASES = [
    Case("call", "4x4", "matmul", ((4, 4), (4, 4))),
    *(Case("square", str(n), "matmul", ((n, n), (n, n))) for n in (64, 256, 1024, 2048)),
    *(_fresh("odd", f"{m}, {n}, {k}", (m, k), (k, n), transposed=which) for m, n, k, which in _ODD),
    *(_fresh("odd", f"{n}, {n}, {n}", (n, n), (n, n), "float64") for n in (75, 250)),
    *(_fresh("dot", f"{length:,}", (length,), (length,), dtype) for length, dtype in _DOTS),
    _fresh("dot", "3, 3, 300000", (3, 300_000), (300_000, 3), transposed="a"),
    *(
        _fresh("tiny", f"10,000 of {m}, {n}, {k}", (10_000, m, k), (10_000, k, n), dtype)
        for dtype in ("float32", "float64")
        for m, n, k in _TINY
    ),
    _fresh("tiny", "10,000 of 3, 3, 3", (10_000, 3, 3), (10_000, 3, 3), transposed="b"),
    _fresh("tiny", "10,000 of 3, 3, 3 by one", (10_000, 3, 3), (3, 3)),
    _fresh("tiny", "1,000 of 32, 32, 32", (1000, 32, 32), (1000, 32, 32)),
    *(Case("dtypes", f"1024 {x}", "matmul", ((1024, 1024),) * 2, dtype=x) for x in ("float64", "float16", "int8")),
    *(Case("inference", f"{m}, {n}, {k}", "matmul", ((m, k), (k, n))) for m, n, k in _INFERENCE),
    *(Case("search", f"{count} x 200000 x 384", "search", ((count, 384), (200_000, 384))) for count in (1, 32)),
    *(Case("softmax", f"{m} x {n}", "softmax", ((m, n),)) for m, n in ((1, 2**20), (1024, 1024), (65536, 16))),
    Case("add", "10 million", "add", ((10_000_000,), (10_000_000,))),
    *(
        Case("attention", ", ".join(map(str, shape)) + " causal" * causal, "attention", ((1, *shape),) * 3, causal)
        for shape in _ATTENTION
        for causal in (False, True)
    ),
    Case("chain", "4 million", "chain", ((4_000_000,),) * 3),
    *(Case("cached", f"chain of {size:,}", "chain", ((size,),) * 3) for size in (16_000, 250_000)),
    Case("layer", "256, 1024, 1024", "layer", ((256, 1024), (1024, 1024), (1024,))),
    *(ModelCase("MiniLM", f"{m} x {n}", "model", ((m, n),)) for m, n in ((1, 16), (1, 128), (32, 64))),
]
