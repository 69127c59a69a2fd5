"""A card's context, made current only for the length of a call, and the place where CUDA's errors become ours."""

from concurrent.futures import ThreadPoolExecutor

from cupy.cuda import driver, runtime

from shunter._backends.interface import DeviceError, DeviceFullError

OUT_OF_MEMORY = 2  # in the runtime's and the driver's API alike
_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)


def primary_context(ordinal: int) -> int:
    """Found on a thread of its own, since a thread remembers setDevice, and undoing that would start another card."""

    def start() -> int:
        runtime.setDevice(ordinal)
        runtime.memGetInfo()
        return int(driver.ctxGetCurrent())

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(start).result()


class Current:
    """Within it, this thread's CUDA calls go to the context. Then the thread has what it had, even if that was none."""

    __slots__ = ("_context", "_previous")

    def __init__(self, context: int) -> None:
        self._context = context

    def __enter__(self) -> None:
        try:
            self._previous = driver.ctxGetCurrent()
            if self._previous != self._context:
                driver.ctxSetCurrent(self._context)
        except _ERRORS as error:
            raise DeviceError(str(error)) from None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._previous != self._context:
            try:
                driver.ctxSetCurrent(self._previous)
            except _ERRORS as later:
                error = error or later
        if isinstance(error, _ERRORS):
            if getattr(error, "status", None) == OUT_OF_MEMORY:
                raise DeviceFullError(f"needs more memory than the CUDA device has left: {error}") from None
            raise DeviceError(str(error)) from None
