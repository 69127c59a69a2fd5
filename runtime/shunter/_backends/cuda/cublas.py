"""cuBLAS, with handles of our own. Native code makes the calls; see native/gpu/cuda.h."""

from cupy.cuda import runtime

from shunter._backends.cuda.toolkit import load_library
from shunter._backends.interface import DeviceError, DeviceFullError
from shunter._dtypes import FLOAT16, FLOAT32, FLOAT64

# CuPy has no names for these.
DISALLOW_REDUCED_PRECISION_REDUCTION = 16
ALLOC_FAILED = 3

TYPES = {FLOAT16: runtime.CUDA_R_16F, FLOAT32: runtime.CUDA_R_32F, FLOAT64: runtime.CUDA_R_64F}


class Cublas:
    def __init__(self) -> None:
        load_library("cublas")
        from cupy.cuda import cublas  # The library may be missing.

        self._library = cublas
        self.version: int = cublas.getVersion(0)  # which needs no handle, and so starts no card

    def new_handle(self, stream: int) -> int:
        """The stream's context has to be current."""
        cublas = self._library
        try:
            handle: int = cublas.create()
            # The default mode has no TF32.
            cublas.setMathMode(handle, cublas.CUBLAS_DEFAULT_MATH | DISALLOW_REDUCED_PRECISION_REDUCTION)
            cublas.setStream(handle, stream)
        except cublas.CUBLASError as error:
            raise error_of(error.status, str(error)) from None
        return handle


def error_of(status: int, text: str) -> Exception:
    if status == ALLOC_FAILED:
        return DeviceFullError(f"needs more memory than cuBLAS could find: {text}")
    return DeviceError(f"cuBLAS failed: {text}")
