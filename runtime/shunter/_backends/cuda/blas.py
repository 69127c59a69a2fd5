"""cuBLAS as one more candidate for matmul. Our own kernels first copy what it cannot read."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

from shunter._backends.cuda.cublas import TYPES, Cublas
from shunter._backends.cuda.driver import CudaDriver
from shunter._backends.gpu.chain import Chain, map_chain
from shunter._backends.gpu.device import GpuDevice
from shunter._backends.gpu.elementwise import copy, dense_copy
from shunter._backends.gpu.matmul import Multiplier
from shunter._backends.gpu.plan import Place, Plan, Step, Task, Use, two_words
from shunter._backends.gpu.tiled import TiledBackend, device_seconds
from shunter._backends.interface import Variant
from shunter._backends.planning import MatmulOperands, Operand, divide_up
from shunter._dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from shunter._errors import LimitError
from shunter._native import DeviceKernel, Reuse
from shunter._ops.base import Call, without_half
from shunter._ops.matmul import MATMUL
from shunter._sizes.recording import least, most

_LARGEST_INT = 2**31 - 1
# By the result's dtype. cuBLAS may keep one running sum over all of k, which would miss our accuracy bound, so it is
# given k in blocks. A float16 result is rounded far more than its float32 sum drifts.
_LONGEST_SUM = {FLOAT16: _LARGEST_INT, FLOAT32: 1024, FLOAT64: 4096}
# Guesses: its share of the float32 peak, without and with tensor cores, and the host's time for each call.
_EFFICIENCY, _TENSOR_CORE_EFFICIENCY = 0.95, 8.0
_CALL_SECONDS = 5e-6


class CublasBackend(TiledBackend):
    def __init__(self, device: GpuDevice, cublas: Cublas) -> None:
        super().__init__(device, "cublas")
        self._cublas = cublas
        self.driver += f" cuBLAS {cublas.version}"

    def describe(self) -> dict[str, int]:
        return {"cublas_version": self._cublas.version}

    def refusal(self, call: Call) -> str | None:
        call = call.core
        if call.op is not MATMUL or call.computed_in.kind != "f":
            return "it has only matmul of floats"
        return "its sizes must be below 2^31" if max(MatmulOperands.of(call).sizes) > _LARGEST_INT else None

    def variants(self, call: Call, reuse: Reuse) -> Sequence[Variant]:
        return [Variant("gemm")]

    def estimate(self, call: Call, variant: Variant) -> float:
        if call.op is not MATMUL:
            return super().estimate(call, variant)
        info, problem, (read_as, written_as) = self.device.info, MatmulOperands.of(call), _dtypes(call)
        batch, k = problem.c.shape[:-2], problem.sizes[3]
        blocks = divide_up(k, _LONGEST_SUM[written_as])
        calls = blocks * math.prod(sorted(batch)[:-1])
        copied = [x.size for x in (problem.a, problem.b) if not _is_readable(x, read_as)]
        moved = call.bytes + 2 * sum(copied) * read_as.itemsize + 2 * max(0, blocks - 1) * call.outputs[0].nbytes
        efficiency = _TENSOR_CORE_EFFICIENCY if read_as == FLOAT16 and "tensor_cores" in info.features else _EFFICIENCY
        seconds = device_seconds(info, call.computed_in, call.flops / efficiency, moved, calls + len(copied))
        return self.overhead_seconds + max(0, calls - 1) * _CALL_SECONDS + seconds

    def multiplier(self, matmul_call: Call, variant: Variant) -> Multiplier:
        return partial(self._multiply, *_dtypes(matmul_call))

    def _multiply(
        self, read_as: DType, written_as: DType, plan: Plan, problem: MatmulOperands, chain: Chain | None
    ) -> None:
        if most(*problem.sizes) > _LARGEST_INT:  # Asked here too, since a plan also serves larger calls.
            raise LimitError("has sizes that are too large for cuBLAS")
        a, b = (_readable(plan, x, read_as) for x in (problem.a, problem.b))
        c = problem.c if problem.c.dtype == written_as else plan.temporary(written_as, problem.c.shape)
        plan.steps += (Step(self._gemm, 1, places, words) for places, words in _gemms(a, b, c))
        task = Task("cublas", without_half(written_as), [a, b, None, c], groups=lambda shape: 1)
        plan.uses.setdefault(Use.of_library(task), task)
        if c is not problem.c:
            copy(plan, c, problem.c)
        if chain and chain.program:
            map_chain(plan, chain, chain.operands[0])

    def _gemm(self) -> DeviceKernel:
        with self.device.turn() as driver:
            assert isinstance(driver, CudaDriver)
            return driver.gemm


def _dtypes(call: Call) -> tuple[DType, DType]:
    """What cuBLAS reads, and what it writes."""
    if call.computed_in == FLOAT32 and all(x.dtype == FLOAT16 for x in call.inputs):
        return FLOAT16, call.outputs[0].dtype
    return call.computed_in, call.computed_in


def _order(x: Operand) -> tuple[bool, int] | None:
    """Whether x's matrices are by columns, and their leading dimension; None if they are not laid out for BLAS."""
    sizes, strides = x.shape[-2:], [stride // x.dtype.itemsize for stride in x.strides[-2:]]
    for outer, inner in ((0, 1), (1, 0)):
        leading = strides[outer] if sizes[outer] > 1 else sizes[inner]
        if (sizes[inner] == 1 or strides[inner] == 1) and sizes[inner] <= leading <= _LARGEST_INT:
            return outer == 1, leading
    return None


def _is_readable(x: Operand, dtype: DType) -> bool:
    return x.dtype == dtype and min(x.strides[:-2], default=0) >= 0 and _order(x) is not None


def _readable(plan: Plan, x: Operand, dtype: DType) -> Operand:
    if _is_readable(x, dtype):
        return x
    distinct = [size if stride else 1 for size, stride in zip(x.shape[:-2], x.strides, strict=False)]
    return dense_copy(plan, x.seen_as((*distinct, *x.shape[-2:]), x.strides), dtype).broadcast_to(x.shape)


def _gemms(a: Operand, b: Operand, c: Operand) -> Iterator[tuple[tuple[Place, ...], tuple[int, ...]]]:
    """Each call's places and words. cuBLAS takes the longest axis of the batch; the others, and k, are walked here.

    To cuBLAS a matrix by rows is its transpose, so it is asked for c.T = b.T @ a.T.
    """
    *batch, m, n = c.shape
    k, depth = a.shape[-1], _LONGEST_SUM[c.dtype]
    *walked, longest = sorted(range(len(batch)), key=batch.__getitem__) or [-1]
    count = batch[longest] if batch else 1

    def place(x: Operand, position: Sequence[int], skipped_bytes: int) -> Place:
        steps = sum(start * x.strides[axis] for axis, start in zip(walked, position, strict=True))
        first = x.offset + steps + skipped_bytes
        return Place(x.slot, first, first, first, 1)

    def described(x: Operand) -> tuple[int, ...]:
        order = _order(x)
        assert order
        return TYPES[x.dtype], int(order[0]), order[1], *two_words(x.strides[longest] // x.dtype.itemsize)

    matrices = (*described(b), *described(a), *described(c))
    for position in itertools.product(*(range(batch[axis]) for axis in walked)):
        for first in (block * depth for block in range(divide_up(k, depth))):
            inputs = place(b, position, first * b.strides[-2]), place(a, position, first * a.strides[-1])
            yield (*inputs, *[place(c, position, 0)] * 2), (count, n, m, least(depth, k - first), first > 0, *matrices)
