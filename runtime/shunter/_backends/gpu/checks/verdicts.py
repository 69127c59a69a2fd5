"""Running a check, and remembering what it found: for the process, and beside the compiled kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from shunter._backends.gpu.checks.samples import Sample
from shunter._backends.gpu.device import ALIGNMENT, GpuDevice
from shunter._backends.gpu.kernel_cache import VERDICTS_FOLDER_NAME, KernelCache
from shunter._backends.interface import Completion, DeviceError, DeviceFullError, Kernel, KernelError, Region
from shunter._backends.planning import round_up
from shunter._dtypes import bits_of

# Change it with the samples or the bounds, so that no old verdict is taken for a new one.
_CHECK_VERSION = "check 4"
_RIGHT = b"right"
# What a check's memory holds beforehand. It is no bool, and as any other dtype it is far from the answers.
_UNWRITTEN = 0x5B


class Build(ABC):
    """Machine code that a call will launch, as far as it is checked and set aside together."""

    key: Hashable  # among the device's

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def recipe(self) -> Sequence[str]:
        """All that its answers depend on, besides the device and the driver."""

    def load(self) -> None:  # noqa: B027 - some have nothing to load
        """Compiles it, or takes it from the cache."""

    @abstractmethod
    def cases(self) -> Iterator[tuple[Sample, Kernel]]:
        """Each kernel launches this very code, on the sample's layouts."""


class _KernelFullError(DeviceFullError):
    """The driver had no memory to build or launch a kernel."""


def _require(device: GpuDevice, build: Build, cache_dir: Path | None, evict: Callable[[], bool] | None) -> None:
    """Returns if the build is loaded and right, or else raises KernelError."""
    if build.key not in device.verdicts.faults:
        device.check_alive()  # before the lock, which a forked child may have inherited
        while not _try_to_judge(device, build, cache_dir, evict):
            pass
    if fault := device.verdicts.faults[build.key]:
        raise KernelError(fault)


def _try_to_judge(device: GpuDevice, build: Build, cache_dir: Path | None, evict: Callable[[], bool] | None) -> bool:
    """False if memory ran out, and some has been made free."""
    try:
        with device.verdicts.lock:
            if build.key not in device.verdicts.faults:
                fault = _fault_of(device, build, cache_dir)
                device.verdicts.faults[build.key] = device.set_aside(build.name, fault) if fault else ""
                if not fault and build.key in device.verdicts.lacked_memory:
                    device.reinstate(build.name)
        return True
    except DeviceFullError as error:
        if not evict:
            raise
        # Memory may be there next time, so this is no verdict. But the card is emptied for a kernel only once.
        if build.key not in device.verdicts.lacked_memory and evict():
            return False
        if not isinstance(error, _KernelFullError):
            raise
        device.verdicts.lacked_memory.add(build.key)
        raise KernelError(device.set_aside(build.name, f"it {error}")) from None


def _fault_of(device: GpuDevice, build: Build, cache_dir: Path | None) -> str:
    # Two cards of one model share their compiled code, but only one of them may be faulty.
    cache = KernelCache(cache_dir, (*device.owner, device.info.uuid.strip("0") or device.id), VERDICTS_FOLDER_NAME)
    try:
        with _blaming_the_kernel(device, "it could not be built"):
            recipe = _CHECK_VERSION, *build.recipe()
            verdict = cache.load(recipe)
            if verdict in (None, _RIGHT):
                build.load()
        if verdict is None:
            with np.errstate(all="ignore"):
                faults = (_fault_in_case(device, *case) for case in build.cases())
                verdict = found = next(filter(None, faults), "").encode() or _RIGHT
            cache.store(recipe, lambda: found)
    except KernelError as error:
        return str(error)  # not stored, since its cause may be gone in the next process
    return "" if verdict == _RIGHT else f"it gave a wrong answer when it was checked: {verdict.decode()}"


@contextmanager
def _blaming_the_kernel(device: GpuDevice, what: str) -> Iterator[None]:
    try:
        yield
    except DeviceFullError as error:
        raise _KernelFullError(str(error)) from None
    except DeviceError as error:
        if not device.responds():
            raise
        raise KernelError(f"{what}: {error}") from None


def _fault_in_case(device: GpuDevice, sample: Sample, kernel: Kernel) -> str | None:
    """Inputs and outputs share one block, with gaps, so that a write to any other place is seen too."""
    layouts, count = sample.layouts, len(sample.inputs)
    *starts, size = accumulate((round_up(x.nbytes, ALIGNMENT) + ALIGNMENT for x in layouts), initial=0)
    before, after = np.full(size, _UNWRITTEN, np.uint8), np.zeros(size, np.uint8)
    for array, x, start in zip(sample.inputs, layouts, starts, strict=False):
        np.ndarray(x.shape, x.dtype, before, start, x.strides)[...] = array

    with device.block_for_a_check(size) as block, device.block_for_a_check(kernel.scratch_bytes) as scratch:
        device.upload(before, block)
        device.upload(np.full(kernel.scratch_bytes, _UNWRITTEN, np.uint8), scratch)
        with _blaming_the_kernel(device, "it failed when it was checked"):
            regions: list[Region] = [(block, start) for start in starts]
            for at, array in enumerate(sample.inputs):
                if at in kernel.takes_numbers and not array.ndim:
                    regions[at] = None, bits_of(array.flat[0])
            kernel.launch(regions, scratch).wait()
        device.download(block, after).wait()

    for expected, x, start in zip(sample.expected, layouts[count:], starts[count:], strict=True):
        written = after[start : start + x.nbytes]
        answer = written.view(x.dtype).reshape(x.shape)
        fault = expected.fault_in(answer)
        if (written == _UNWRITTEN).all() and (fault or not expected.known.any()):
            return "it wrote nothing"
        if x.dtype.kind == "b" and written.max() > 1:
            return "it left bytes that are no bools"
        if fault:
            return fault
        written[:] = _UNWRITTEN
    return None if np.array_equal(before, after) else "memory outside its result was changed"


class CheckedKernel(Kernel):
    """A kernel that is launched only once all of its builds have been found right."""

    def __init__(
        self,
        device: GpuDevice,
        kernel: Kernel,
        name: str,
        builds: Callable[[], Sequence[Build]],
        cache_dir: Path | None,
    ) -> None:
        self._device, self._kernel, self._name, self._builds, self._cache_dir = device, kernel, name, builds, cache_dir
        self.scratch_bytes, self.packing = kernel.scratch_bytes, kernel.packing
        self.plan, self.takes_numbers = kernel.plan, kernel.takes_numbers
        self.is_ready = False

    def prepare(self, evict: Callable[[], bool] | None = None) -> None:
        for build in self._builds():
            _require(self._device, build, self._cache_dir, evict)
        self.is_ready = True

    def launch(self, regions: Sequence[Region], scratch: Any, is_trial: bool = False) -> Completion:
        if not self.is_ready:
            self.prepare()
        try:
            return self._kernel.launch(regions, scratch, is_trial)
        except DeviceError as error:
            if not self._device.responds():
                raise
            raise KernelError(self._device.set_aside(self._name, f"it could not be launched: {error}")) from None
