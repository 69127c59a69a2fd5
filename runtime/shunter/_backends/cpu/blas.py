"""NumPy's BLAS as one more candidate for matmul."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from shunter._backends.cpu.target import Target
from shunter._backends.interface import Backend, Completion, Device, Finished, Kernel, Region, Variant
from shunter._backends.planning import divide_up
from shunter._dtypes import FLOAT32, FLOAT64, Array
from shunter._errors import StoppedError
from shunter._native import STOP_TOKEN, Reuse
from shunter._ops.base import Call
from shunter._ops.matmul import MATMUL, MatmulCall, Product, matmul_in
from shunter._profiling.clock import system_clock

# For thin products BLAS keeps one running sum over all of k, which would miss our accuracy bound.
_THIN = 32
_LONGEST_SUM = 1024
_ROWS_TO_PACK = 16
_FLOPS_AT_ONCE = 10**10  # for each thread
_HANDICAP = 1.1  # so that our own kernels go first until it has been measured


class BlasBackend(Backend):
    overhead_seconds = 15e-6  # its calls come through Python
    suits_pipelines = False  # it would break the one native call in two, and its threads would slow what follows

    def __init__(self, device: Device, target: Target, machine: str) -> None:
        self.name = f"{device.id}/blas"
        self.device = device
        self.driver = f"{machine} numpy {np.__version__} {os.environ.get('OPENBLAS_CORETYPE', '')}"
        self.linger_seconds = 0.15 if target.threads > 1 else 0.0
        self._target, self._planner = target, target.planner()

    def refusal(self, call: Call) -> str | None:
        if call.op is not MATMUL:
            return "it has only matmul"
        dtypes = {layout.dtype for layout in call.inputs + call.outputs}
        return (
            None if dtypes in ({FLOAT32}, {FLOAT64}) else "its operands and result must be all float32 or all float64"
        )

    def variants(self, call: Call, reuse: Reuse) -> Sequence[Variant]:
        return [Variant("numpy", (("threads", self._target.threads),))]

    def estimate(self, call: Call, variant: Variant) -> float:
        p = matmul_in(call).product
        packing = 1 if min(p.m, p.n) <= 1 else 1 + _ROWS_TO_PACK / min(p.m, p.n)
        ops = call.flops / 2 * max(packing, 2 if min(p.m, p.n) <= 1 else 1) / self._target.isa.lanes(call.computed_in)
        fastest = min(self._planner.seconds(ops, call.bytes, threads) for threads in (1, variant["threads"]))
        return self.overhead_seconds + _HANDICAP * fastest

    def compile(self, call: Call, variant: Variant) -> Kernel:
        return _BlasKernel(matmul_in(call), variant["threads"])


class _BlasKernel(Kernel):
    def __init__(self, call: MatmulCall, threads: int) -> None:
        self._product: Product = call.product
        self._dtype = call.computed_in
        self._threads = threads
        self._in_blocks = min(self._product.m, self._product.n) <= _THIN and self._product.k > _LONGEST_SUM
        # BLAS cannot be stopped, so a long product is given to it in parts. None is thin, since thin sums are long.
        parts = max(1, min(call.flops // (threads * _FLOPS_AT_ONCE), self._product.m // (4 * _THIN)))
        self._rows_at_once = max(1, divide_up(self._product.m, parts))
        self.scratch_bytes = call.outputs[0].nbytes if self._in_blocks else 0

    def launch(self, regions: Sequence[Region], scratch: Any, is_trial: bool = False) -> Completion:
        p, clock = self._product, system_clock()
        a = self._array(regions[0], (p.m, p.k), p.a_strides)
        b = self._array(regions[1], (p.k, p.n), p.b_strides)
        c = self._array(regions[2], (p.m, p.n), None)
        with _blas_threads(self._threads), np.errstate(all="ignore"):
            start = clock.now()
            for first in range(0, p.m, self._rows_at_once):
                if (token := STOP_TOKEN.get(None)) and token.is_set and not is_trial:
                    raise StoppedError
                rows = ..., slice(first, first + self._rows_at_once), slice(None)
                self._multiply(a[rows], b, c[rows], scratch)
            return Finished(max(1, clock.now() - start))

    def _multiply(self, a: Array, b: Array, c: Array, scratch: Any) -> None:
        if not self._in_blocks:
            np.matmul(a, b, out=c)
            return
        np.matmul(a[..., :_LONGEST_SUM], b[..., :_LONGEST_SUM, :], out=c)
        part = np.ndarray(c.shape, self._dtype, scratch) if c.size else c
        for first in range(_LONGEST_SUM, self._product.k, _LONGEST_SUM):
            block = slice(first, first + _LONGEST_SUM)
            c += np.matmul(a[..., block], b[..., block, :], out=part)

    def _array(self, region: Region, matrix: tuple[int, int], strides: tuple[int, ...] | None) -> Array:
        shape = self._product.batch + matrix
        return np.empty(shape, self._dtype) if 0 in shape else np.ndarray(shape, self._dtype, *region, strides)


_turn = threading.Lock()
# OpenBLAS stops its threads at a fork, which hangs a product that is running on another thread.
os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def _blas_threads(threads: int) -> Iterator[None]:
    """The count belongs to the whole process, so it is put back for the user's own NumPy calls."""
    with _turn:
        changed = [(library, count) for library in _libraries() if (count := library.get_num_threads()) != threads]
        for library, _ in changed:
            library.set_num_threads(threads)
        try:
            yield
        finally:
            for library, count in changed:
                library.set_num_threads(count)
