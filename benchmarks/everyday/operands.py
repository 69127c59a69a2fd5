"""The operands that everyday calls name. Most have `n * n` elements."""

import math
import zlib
from collections.abc import Callable

import numpy as np

from benchmarks.cases import Array

Maker = Callable[[np.random.Generator, int], Array]
Shape = Callable[[int], tuple[int, ...]]


def _square(n: int) -> tuple[int, ...]:
    return (n, n)


def _flat(n: int) -> tuple[int, ...]:
    return (n * n,)


def _spread(shape: Shape, dtype: str = "float32") -> Maker:
    """From -10 to 10. All differ, but in float16, so a peer's sort need not be stable."""

    def make(generator: np.random.Generator, n: int) -> Array:
        size = math.prod(shape(n))
        return (20 * (generator.permutation(size) + 0.5) / size - 10).reshape(shape(n)).astype(dtype)

    return make


def _factors(dtype: str) -> Maker:
    """Positive, and their product along a row stays in range."""
    return lambda generator, n: generator.uniform(0.9, 1.1, (n, n)).astype(dtype)


def _integers(shape: Shape, dtype: str, below: Callable[[int], int]) -> Maker:
    return lambda generator, n: generator.integers(0, below(n), shape(n)).astype(dtype)


def _mask(generator: np.random.Generator, n: int) -> Array:
    return generator.random((n, n)) < 0.5


OPERANDS: dict[str, Maker] = {
    "x": _spread(_square),
    "y": _spread(_square),
    "p": _factors("float32"),
    "x64": _spread(_square, "float64"),
    "y64": _spread(_square, "float64"),
    "p64": _factors("float64"),
    "x16": _spread(_square, "float16"),
    "y16": _spread(_square, "float16"),
    "i32": _integers(_square, "int32", lambda n: 1000),
    "j32": _integers(_square, "int32", lambda n: 1000),
    "i64": _integers(_square, "int64", lambda n: 1000),
    "j64": _integers(_square, "int64", lambda n: 1000),
    "i8": _integers(_square, "int8", lambda n: 60),
    "j8": _integers(_square, "int8", lambda n: 60),
    "u8": _integers(_square, "uint8", lambda n: 256),
    "mask": _mask,
    "other_mask": _mask,
    "v": _spread(_flat),
    "w": _spread(_flat),
    "v64": _spread(_flat, "float64"),
    "row": _spread(lambda n: (n,)),
    "column": _spread(lambda n: (n, 1)),
    "quads": _spread(lambda n: (n * n // 4, 4)),
    "points": _spread(lambda n: (n * n // 3, 3)),
    "point": _spread(lambda n: (3,)),
    "cube": _spread(lambda n: (round(n ** (2 / 3)),) * 3),
    "image": _integers(lambda n: (n, n, 3), "uint8", lambda n: 256),
    "picks": _integers(lambda n: (n,), "int64", lambda n: n),
    "places": _integers(_square, "int64", lambda n: n),
    "flat_picks": _integers(_flat, "int64", lambda n: n * n),
    "labels": _integers(_flat, "int64", lambda n: n),
    "edges": lambda generator, n: np.linspace(-10, 10, n, dtype=np.float32),
    "embeddings": _spread(lambda n: (30 * n, 384)),
    "tokens": _integers(lambda n: (2 * n,), "int64", lambda n: 30 * n),
}


def operand(name: str, n: int) -> Array:
    return OPERANDS[name](np.random.default_rng(zlib.crc32(name.encode())), n)
