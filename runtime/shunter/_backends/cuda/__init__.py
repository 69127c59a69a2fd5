"""CUDA, through CuPy's thin bindings. CuPy's arrays, pools and handles are its user's, and are left alone."""

from collections.abc import Sequence

from shunter._backends.cuda.blas import CublasBackend
from shunter._backends.cuda.detect import open_drivers
from shunter._backends.cuda.driver import CudaDriver
from shunter._backends.cuda.tiled import CudaTiledBackend, WmmaBackend
from shunter._backends.cuda.toolkit import load_library
from shunter._backends.gpu.device import GpuDevice
from shunter._backends.interface import Backend

__all__ = ["backends_for", "open_drivers"]

load_library("nvrtc")  # before anything makes CuPy look for one


def backends_for(device: GpuDevice) -> Sequence[Backend]:
    driver = device.driver
    assert isinstance(driver, CudaDriver)
    backends: list[Backend] = [CudaTiledBackend(device)]
    if driver.has_wmma:
        backends.append(WmmaBackend(device, "wmma"))
    if driver.cublas:
        backends.append(CublasBackend(device, driver.cublas))
    return backends
