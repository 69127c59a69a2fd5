"""CuPy's `cublas` module: column-major, strict about leading dimensions, and with one running sum over all of k."""

import ctypes
from types import SimpleNamespace

import numpy as np

from tests.cuda.shim.fake_cuda import Runtime, StatusError
from tests.cuda.shim.machine import require

_DTYPES = {Runtime.CUDA_R_16F: np.dtype("f2"), Runtime.CUDA_R_32F: np.dtype("f4"), Runtime.CUDA_R_64F: np.dtype("f8")}
_NO_REDUCED_PRECISION = 16
_INVALID_VALUE, _NOT_SUPPORTED = 7, 15


class Cublas:
    CUBLAS_DEFAULT_MATH = 0

    class CUBLASError(StatusError):
        pass

    def __init__(self, machine):
        self._machine = machine

    def create(self):
        return self._machine.keep(SimpleNamespace(card=self._machine.current_card, mode=0, stream=None))

    def getVersion(self, handle):
        return 130000

    def setMathMode(self, handle, mode):
        self._machine.own(handle).mode = mode

    def setStream(self, handle, stream):
        self._machine.own(handle).stream = stream


class Gemms:
    """The library's own functions. Native code has these constants as numbers."""

    CUBLAS_GEMM_DEFAULT = -1
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70
    CUBLASError = Cublas.CUBLASError

    def cublasGemmEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, computeType,
        algo,
    ):  # fmt: skip
        a, b, c = (A, Atype, lda, 0), (B, Btype, ldb, 0), (C, Ctype, ldc, 0)
        self.cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *a, *b, beta, *c, 1, computeType, algo)

    def cublasGemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C, Ctype,
        ldc, strideC, batchCount, computeType, algo,
    ):  # fmt: skip
        machine = self._machine
        require(machine.own(handle).mode == _NO_REDUCED_PRECISION, "the math mode allows lower precision")
        require(algo == self.CUBLAS_GEMM_DEFAULT, "the other algorithms are deprecated")
        queue = machine.own(machine.own(handle).stream)
        supported = {self.CUBLAS_COMPUTE_32F: ("eee", "eef", "fff"), self.CUBLAS_COMPUTE_64F: ("ddd",)}
        if "".join(_DTYPES[each].char for each in (Atype, Btype, Ctype)) not in supported.get(computeType, ()):
            raise self.CUBLASError(_NOT_SUPPORTED)
        stored = [(k, m) if transa else (m, k), (n, k) if transb else (k, n), (m, n)]
        if min(m, n, k) < 1 or any(ld < rows for ld, (rows, _) in zip((lda, ldb, ldc), stored, strict=True)):
            raise self.CUBLASError(_INVALID_VALUE)
        require(batchCount == 1 or min(strideA, strideB, strideC - ldc * n) >= 0, "batches go backwards or overlap")
        scalar = ctypes.c_double if computeType == self.CUBLAS_COMPUTE_64F else ctypes.c_float
        scale, kept = scalar.from_address(alpha).value, scalar.from_address(beta).value

        def matrices(address, kind, leading, stride, shape):
            dtype, steps, shape = _DTYPES[kind], (stride * (batchCount > 1), 1, leading), (batchCount, *shape)
            require(address % dtype.itemsize == 0, "a misaligned matrix")
            reach = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
            memory = machine.bytes_at(address, reach * dtype.itemsize, queue.card)
            return np.ndarray(shape, dtype, memory, strides=[step * dtype.itemsize for step in steps])

        def run():
            a, b = matrices(A, Atype, lda, strideA, stored[0]), matrices(B, Btype, ldb, strideB, stored[1])
            a, b = (a.mT if transa else a).astype(scalar), (b.mT if transb else b).astype(scalar)
            c, sums = matrices(C, Ctype, ldc, strideC, stored[2]), np.zeros((batchCount, m, n), scalar)
            with np.errstate(all="ignore"):
                for i in range(k):
                    sums += a[:, :, i, None] * b[:, None, i]
                c[...] = scale * sums + (kept * c if kept else 0)
            machine.kernels_run.append("cublas")

        queue.waiting.append(run)
