"""What is run. A tolerance is twice the accuracy in docs/reference/python.md, since the CPU may be off too."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import shunter
from shunter import Runtime, Tensor
from shunter._dtypes import Array

_LINE = 1024  # elements; also the longest sum that cuBLAS is given in one call
_HEAD, _EMBEDDING = 64, 384  # usual widths
_TOP = 10


@dataclass(frozen=True)
class KernelCase:
    name: str
    function: Callable[..., Any]
    make_operands: Callable[[], list[Any]]
    rtol: float = 0
    atol: float = 0
    flops: float = 0  # of work that waits for arithmetic, and not for memory
    dtype: str = "float32"
    on_every_backend: bool = False


class _Operands:
    """All are cut from one draw of numbers between -1 and 1, since drawing takes longer than the kernels do."""

    def __init__(self, runtime: Runtime, elements: int) -> None:
        self._runtime = runtime
        self._generator = np.random.default_rng(0)
        self._numbers = self._generator.random(elements + _LINE, np.float32)
        self._numbers *= 2
        self._numbers -= 1

    def array(self, *shape: int) -> Array:
        start = int(self._generator.integers(_LINE))
        return self._numbers[start : start + math.prod(shape)].reshape(shape)

    def floats(self, *shape: int, dtype: str = "float32") -> Tensor:
        return self._runtime.tensor(self.array(*shape), dtype)

    def whole_numbers(self, *shape: int, largest: int) -> Tensor:
        """Sums of their products are exact, and so is rounding them to int8 where the largest is 1."""
        return self._runtime.tensor(np.rint(self.array(*shape) * largest))

    def indices(self, *shape: int, below: int) -> Tensor:
        return self._runtime.tensor(self._generator.integers(below, size=shape))

    def permutation(self, length: int) -> Tensor:
        return self._runtime.tensor(self._generator.permutation(length))


def cases(runtime: Runtime, elements: int) -> Iterator[KernelCase]:
    """The copy is first, and float32 matmul is before attention, because later cases are measured against them.

    `elements` is a power of two from 1,024 up, and the size of the largest operands.
    """
    operands = _Operands(runtime, elements)
    yield from _along_lines(runtime, operands, elements)
    yield from _products(runtime, operands, elements)


def _along_lines(runtime: Runtime, operands: _Operands, elements: int) -> Iterator[KernelCase]:
    width = min(_LINE, _side(elements))
    rows = elements // width
    few_rows = max(2, rows // 16)  # for sorting, which takes the CPU long

    def matrices(count: int, height: int = rows) -> Callable[[], list[Any]]:
        return lambda: [operands.floats(height, width) for _ in range(count)]

    def with_weights() -> list[Any]:
        return [operands.floats(rows, width), operands.floats(width), operands.floats(width)]

    def with_rows() -> list[Any]:
        return [operands.floats(rows, width), operands.permutation(rows)]

    def with_updates() -> list[Any]:
        shape = few_rows, width // 4
        return [operands.floats(few_rows, width), operands.indices(*shape, below=width), operands.floats(*shape)]

    chain = runtime.compile(lambda a, b, c: shunter.sigmoid(a * b + c) * a - shunter.relu(b))
    yield KernelCase("copy", Tensor.copy, matrices(1))
    yield KernelCase("add", shunter.add, matrices(2))
    yield KernelCase("exp", shunter.exp, matrices(1), rtol=2e-5, atol=2e-6)
    yield KernelCase("fused chain", chain, matrices(3), atol=2e-5)
    # The mean magnitude of the numbers is a half.
    yield KernelCase("sum of rows", lambda x: x.sum(axis=1), matrices(1), atol=1e-5 * width)
    yield KernelCase("sum of columns", lambda x: x.sum(axis=0), matrices(1), atol=1e-5 * rows)
    yield KernelCase("scan", lambda x: shunter.cumulative_sum(x, axis=1), matrices(1), atol=1e-5 * width)
    yield KernelCase("softmax", shunter.softmax, matrices(1), rtol=2e-5, atol=2e-6)
    yield KernelCase("layer_norm", shunter.layer_norm, with_weights, atol=2e-5)
    yield KernelCase("argmax", lambda x: shunter.argmax(x, axis=1), matrices(1))
    yield KernelCase("topk", lambda x: shunter.topk(x, _TOP), matrices(1))
    yield KernelCase("sort", shunter.sort, matrices(1, few_rows))
    yield KernelCase("take", shunter.take, with_rows)
    yield KernelCase("scatter", lambda x, at, values: shunter.scatter(x, at, values, combine="add"), with_updates)


def _products(runtime: Runtime, operands: _Operands, elements: int) -> Iterator[KernelCase]:
    side = _side(elements)
    depth = min(_LINE, side)

    def matmul(dtype: str, rtol: float) -> KernelCase:
        def pair() -> list[Any]:
            return [operands.floats(side, depth, dtype=dtype), operands.floats(depth, side, dtype=dtype)]

        flops = 2 * side * side * depth
        return KernelCase(
            f"matmul {dtype}", shunter.matmul, pair, rtol, 1e-5 * depth, flops, dtype, on_every_backend=True
        )

    def matvec(dtype: str, rtol: float) -> KernelCase:
        def pair() -> list[Any]:
            return [operands.floats(1, side, dtype=dtype), operands.floats(side, side, dtype=dtype)]

        return KernelCase(f"matvec {dtype}", _against_rows, pair, rtol, 1e-5 * side, dtype=dtype)

    def quantized_matvec(bits: int) -> KernelCase:
        def pair() -> list[Any]:
            return [operands.whole_numbers(1, side, largest=1), shunter.quantize(operands.floats(side, side), bits)]

        return KernelCase(f"matvec {bits}-bit", _against_rows, pair, atol=1e-5 * side)

    width = min(_HEAD, side)
    heads, length = max(2, side // 256), max(2, side // 4)

    def with_heads() -> list[Any]:
        return [operands.floats(1, heads, length, width) for _ in "qkv"]

    def with_table() -> list[Any]:
        length = min(_EMBEDDING, side)
        return [operands.whole_numbers(count, length, largest=8) for count in (1, elements // length)]

    yield matmul("float32", rtol=0)
    yield matmul("float16", rtol=2**-10)
    yield matvec("float32", rtol=0)
    yield matvec("float16", rtol=2**-10)
    yield quantized_matvec(8)
    yield quantized_matvec(4)
    flops = 2 * heads * length * (length + 1) * width
    yield KernelCase("attention", partial(shunter.attention, causal=True), with_heads, atol=2e-5, flops=flops)
    yield KernelCase("search", runtime.compile(lambda query, table: shunter.topk(query @ table.T, _TOP)), with_table)


def _against_rows(x: Tensor, weights: Any) -> Any:
    return x @ weights.T


def _side(elements: int) -> int:
    """Of the largest square that fits, as a power of two."""
    return 1 << (elements.bit_length() - 1) // 2
