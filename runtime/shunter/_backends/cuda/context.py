"""A card's context, made current only for the length of a call, and the place where CUDA's errors become ours."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from cupy.cuda import driver, runtime

from shunter._backends.cuda.libraries import function
from shunter._backends.interface import DeviceError, DeviceFullError

OUT_OF_MEMORY = 2  # in the runtime's and the driver's API alike
RELAXED_CAPTURE = 2
_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)


def primary_context(ordinal: int) -> int:
    """Found on a thread of its own, since a thread remembers setDevice, and undoing that would start another card."""

    def start() -> int:
        _exchange_capture_mode(ctypes.c_int(RELAXED_CAPTURE))
        runtime.setDevice(ordinal)
        runtime.memGetInfo()
        return int(driver.ctxGetCurrent())

    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(start).result()
    except _ERRORS as error:
        raise _translated(error) from None


def _translated(error: BaseException) -> Exception:
    if getattr(error, "status", None) == OUT_OF_MEMORY:
        return DeviceFullError(f"needs more memory than the CUDA device has left: {error}")
    return DeviceError(str(error))


def _exchange_capture_mode(mode: ctypes.c_int) -> None:
    function("cuThreadExchangeStreamCaptureMode")(ctypes.byref(mode))


class Current:
    """Within it, this thread's CUDA calls go to the context. Then the thread has what it had, even if that was none.

    It may allocate and wait meanwhile, although another library is capturing a graph, which that would otherwise end.
    """

    __slots__ = ("_capture_mode", "_context", "_previous")

    def __init__(self, context: int) -> None:
        self._context = context

    def __enter__(self) -> None:
        try:
            self._previous = driver.ctxGetCurrent()
            if self._previous != self._context:
                driver.ctxSetCurrent(self._context)
        except _ERRORS as error:
            raise DeviceError(str(error)) from None
        self._capture_mode = ctypes.c_int(RELAXED_CAPTURE)
        _exchange_capture_mode(self._capture_mode)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _exchange_capture_mode(self._capture_mode)
        if self._previous != self._context:
            try:
                driver.ctxSetCurrent(self._previous)
            except _ERRORS as later:
                error = error or later
        if isinstance(error, _ERRORS):
            raise _translated(error) from None
