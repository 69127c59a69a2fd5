"""A cuBLAS handle of our own, and products of row-major matrices in its column-major terms."""

import ctypes
from collections.abc import Iterable
from typing import Any, NamedTuple

from cupy.cuda import get_current_stream, runtime

from shunter._backends.interface import DeviceError, DeviceFullError
from shunter._dtypes import FLOAT16, FLOAT32, FLOAT64, DType

# CuPy has no names for these.
DISALLOW_REDUCED_PRECISION_REDUCTION = 16
ALLOC_FAILED = 3

_TYPES = {FLOAT16: runtime.CUDA_R_16F, FLOAT32: runtime.CUDA_R_32F, FLOAT64: runtime.CUDA_R_64F}
_SINGLES, _DOUBLES = (ctypes.c_float(0), ctypes.c_float(1)), (ctypes.c_double(0), ctypes.c_double(1))


class Matrices(NamedTuple):
    """A batch that is contiguous along rows or columns. The offset is in bytes, and the distances are in elements."""

    offset: int
    dtype: DType
    by_columns: bool
    leading: int
    batch_stride: int


class Gemm(NamedTuple):
    """c = a @ b, or with `adds` c += a @ b, for `batch` matrices. c is by rows."""

    a: Matrices
    b: Matrices
    c: Matrices
    batch: int
    m: int
    n: int
    k: int
    adds: bool


class Cublas:
    """The stream's context has to be current."""

    def __init__(self, stream: Any) -> None:
        from cupy.cuda import cublas  # this loads the library, which may be missing

        self._library, self._stream = cublas, stream
        self._handle = cublas.create()
        # The default mode has no TF32.
        cublas.setMathMode(self._handle, cublas.CUBLAS_DEFAULT_MATH | DISALLOW_REDUCED_PRECISION_REDUCTION)
        self.version: int = cublas.getVersion(self._handle)

    def queue(self, gemms: Iterable[Gemm], a_address: int, b_address: int, c_address: int) -> None:
        cublas = self._library
        # CuPy gives every call the thread's current stream. A `with` would forget one that the user chose by `use`.
        users = get_current_stream()
        try:
            self._stream.use()
            for gemm in gemms:
                self._call(gemm, a_address + gemm.a.offset, b_address + gemm.b.offset, c_address + gemm.c.offset)
        except cublas.CUBLASError as error:
            if error.status == ALLOC_FAILED:
                raise DeviceFullError(f"needs more memory than cuBLAS could find: {error}") from None
            raise DeviceError(f"cuBLAS failed: {error}") from None
        finally:
            users.use()

    def _call(self, gemm: Gemm, a_address: int, b_address: int, c_address: int) -> None:
        """To cuBLAS a matrix by rows is its transpose, so it is asked for c.T = b.T @ a.T."""
        cublas, (a, b, c, batch, m, n, k, adds) = self._library, gemm
        scalars, compute = (
            (_DOUBLES, cublas.CUBLAS_COMPUTE_64F) if c.dtype == FLOAT64 else (_SINGLES, cublas.CUBLAS_COMPUTE_32F)
        )
        alpha, beta = ctypes.addressof(scalars[1]), ctypes.addressof(scalars[adds])
        a_op = cublas.CUBLAS_OP_T if a.by_columns else cublas.CUBLAS_OP_N
        b_op = cublas.CUBLAS_OP_T if b.by_columns else cublas.CUBLAS_OP_N
        # fmt: off
        if batch == 1:
            cublas.gemmEx(
                self._handle, b_op, a_op, n, m, k,
                alpha, b_address, _TYPES[b.dtype], b.leading, a_address, _TYPES[a.dtype], a.leading,
                beta, c_address, _TYPES[c.dtype], c.leading,
                compute, cublas.CUBLAS_GEMM_DEFAULT,
            )
        else:
            cublas.gemmStridedBatchedEx(
                self._handle, b_op, a_op, n, m, k,
                alpha, b_address, _TYPES[b.dtype], b.leading, b.batch_stride,
                a_address, _TYPES[a.dtype], a.leading, a.batch_stride,
                beta, c_address, _TYPES[c.dtype], c.leading, c.batch_stride,
                batch, compute, cublas.CUBLAS_GEMM_DEFAULT,
            )
        # fmt: on
