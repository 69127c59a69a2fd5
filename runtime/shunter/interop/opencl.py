"""OpenCL buffers of any context or platform. `mem` is a pyopencl buffer, or a raw `cl_mem` as an integer.

Offsets are in bytes. Every function may be called from many threads.
"""

from __future__ import annotations

import atexit
import importlib.util
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from shunter._errors import BackendUnavailableError
from shunter._runtime import Runtime
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from collections.abc import Callable
    from concurrent.futures import Future

__all__ = ["BufferInfo", "PendingCopy", "copy_from", "copy_to", "inspect", "wrap"]

_THREAD_NAME = "shunter-copy"
_SECONDS_AT_EXIT = 10.0


@dataclass(frozen=True, slots=True)
class BufferInfo:
    """`context` and `device` are pyopencl's. `readable` and `writable` are by kernels."""

    size: int
    flags: int
    context: Any
    device: Any
    host_pointer: int | None
    readable: bool
    writable: bool


class PendingCopy:
    """A copy that goes on in the background."""

    def __init__(self, work: Callable[[], None]) -> None:
        from concurrent.futures import Future  # with logging, which `import shunter` does without

        self._future: Future[None] = Future()
        self._thread = threading.Thread(target=_run, args=(work, self._future), name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        """Raises the copy's error, if it had one."""
        self._thread.join()
        self._future.result()


def _run(work: Callable[[], None], future: Future[None]) -> None:
    try:
        work()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(None)


@atexit.register
def _finish_copies() -> None:
    """Python's exit aborts in the driver under a running copy. One may also wait for an event that never comes."""
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(0.0, deadline - time.monotonic()))


def inspect(mem: Any) -> BufferInfo:
    _require_pyopencl()
    from shunter.interop._buffers import describe

    return BufferInfo(**describe(mem))


def wrap(rt: Runtime, mem: Any, shape: Any, dtype: Any, offset: int = 0) -> Tensor:
    """A tensor over the buffer, which it keeps alive and reads afresh for every op."""
    _require_pyopencl()
    from shunter.interop._buffers import wrapped

    return cast(Tensor, wrapped(rt, mem, shape, dtype, offset))


def copy_from(
    tensor: Tensor, mem: Any, offset: int = 0, wait: bool = True, *, wait_for: Iterable[Any] = (), queue: Any = None
) -> PendingCopy | None:
    """Fills the whole tensor from `mem`: after the events in `wait_for`, and in line with the work on `queue`."""
    return _copy(tensor, mem, offset, wait, wait_for, queue, fills_tensor=True)


def copy_to(
    tensor: Tensor, mem: Any, offset: int = 0, wait: bool = True, *, wait_for: Iterable[Any] = (), queue: Any = None
) -> PendingCopy | None:
    """Writes the whole tensor into `mem`: after the events in `wait_for`, and in line with the work on `queue`."""
    return _copy(tensor, mem, offset, wait, wait_for, queue, fills_tensor=False)


def _copy(
    tensor: Tensor, mem: Any, offset: int, wait: bool, wait_for: Iterable[Any], queue: Any, fills_tensor: bool
) -> PendingCopy | None:
    _require_pyopencl()
    from shunter.interop._copies import prepare_copy

    work = prepare_copy(tensor, mem, offset, wait_for, queue, fills_tensor)
    return work() if wait else PendingCopy(work)


def _require_pyopencl() -> None:
    if importlib.util.find_spec("pyopencl") is None:
        raise BackendUnavailableError("the pyopencl package is not installed; install shunter[opencl]")
