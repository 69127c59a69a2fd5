"""One card through CUDA. Kernels, uploads and downloads each have a stream, so that copies overlap compute."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

from cupy.cuda import driver, runtime

from shunter._backends.cuda.compiler import compile_kernel, recipe_of
from shunter._backends.cuda.context import OUT_OF_MEMORY, Current, primary_context
from shunter._backends.cuda.cublas import Cublas, error_of
from shunter._backends.cuda.lenders import Lenders
from shunter._backends.cuda.libraries import address_of
from shunter._backends.cuda.staging import Staging
from shunter._backends.cuda.streams import Lane
from shunter._backends.gpu.device import Driver, GpuInfo
from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.gpu.pool import Block
from shunter._backends.interface import Completion, DeviceError, DeviceFullError
from shunter._codegen import KernelSpec
from shunter._native import CudaQueue, DeviceBuffer, DeviceKernel
from shunter._profiling.clock import system_clock


class CudaDriver(Driver):
    """A buffer is a DeviceBuffer, whose handle is its address."""

    has_wmma = False
    cublas: Cublas | None = None
    submitter: CudaQueue
    # In exclusive-process mode, a card that this process uses would refuse the probe's.
    is_started_by_the_probe = False

    def __init__(self, info: GpuInfo, ordinal: int, target: str) -> None:
        self.info, self.ordinal, self._target = info, ordinal, target

    def start(self) -> None:
        self._context = context = primary_context(self.ordinal)
        with Current(context):
            self._compute = Lane(context)
            self.stream = self._compute.handle
            self._uploads, self._downloads = Staging(Lane(context)), Staging(Lane(context))
        self.submitter = CudaQueue(_raise_error, system_clock().hz, context, self.stream)
        self.submitter.link(lambda name: None if name.startswith("cublas") else address_of(name))
        self.lenders = Lenders(self.ordinal, self._compute, self.submitter)

    @cached_property
    def gemm(self) -> DeviceKernel:
        assert self.cublas
        with Current(self._context):
            handle = self.cublas.new_handle(self.stream)
        try:
            self.submitter.link(lambda name: address_of(name) if name.startswith("cublas") else None)
        except (OSError, AttributeError) as error:
            raise DeviceError(f"cuBLAS's functions were not found: {error}") from None
        return DeviceKernel.of_cublas(handle)

    def free_bytes(self) -> int:
        with Current(self._context):
            return int(runtime.memGetInfo()[0])

    def allocate(self, size: int) -> DeviceBuffer:
        with Current(self._context):
            return DeviceBuffer(runtime.malloc(size))

    def bindable(self, buffer: DeviceBuffer) -> DeviceBuffer:
        return buffer

    def borrow(self, address: int) -> Block:
        buffer = DeviceBuffer(address)
        return Block.borrowed(buffer, buffer)

    @staticmethod
    def ordinal_at(address: int) -> int:
        """The card whose memory that is; or LookupError."""
        with suppress(runtime.CUDARuntimeError):
            found = runtime.pointerGetAttributes(address)
            if found.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged):
                return int(found.device)
        raise LookupError(address)

    def free(self, buffer: DeviceBuffer) -> None:
        with Current(self._context):
            runtime.free(buffer.handle)

    def write(self, buffer: DeviceBuffer, source: memoryview) -> Completion:
        with Current(self._context):
            self.submitter.order(self._uploads.lane.handle, buffer.used)
            with (span := self._uploads.lane.span()):
                self._uploads.upload(buffer.handle, source)
            # Little of it is left by now, since the host has had to wait for the ring.
            self._compute.wait_for(span)
            self._downloads.lane.wait_for(span)
        return span

    def read(self, buffer: DeviceBuffer, target: memoryview) -> Completion:
        """It is over when this returns, so nothing later has to wait for it."""
        with Current(self._context):
            self.submitter.order(self._downloads.lane.handle, buffer.written)
            with (span := self._downloads.lane.span()):
                self._downloads.download(buffer.handle, target)
        self.lenders.release_finished()
        return span

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        return recipe_of(spec, self._target)

    def build(self, spec: KernelSpec, cache: KernelCache) -> DeviceKernel:
        recipe = self.recipe_of(spec)
        if kept := cache.load(recipe):
            with suppress(DeviceError):
                return self._load(spec, kept)
        image = compile_kernel(spec, self._target)
        kernel = self._load(spec, image)
        cache.store(recipe, lambda: image)
        return kernel

    def _load(self, spec: KernelSpec, image: bytes) -> DeviceKernel:
        with Current(self._context):
            function = driver.moduleGetFunction(driver.moduleLoadData(image), "run")
        return DeviceKernel(function, spec.group_size, spec.source.fused)

    def synchronize(self) -> None:
        with Current(self._context):
            for lane in (self._uploads.lane, self._compute, self._downloads.lane):
                runtime.streamSynchronize(lane.handle)
        self.lenders.release_finished()

    def finish(self) -> None:
        super().finish()
        self.lenders.release_finished()

    def sweep(self) -> None:
        self.lenders.release_finished()

    def wait_for_others(self, named: Iterable[int | None]) -> None:
        """Has all of our streams wait for what other libraries have queued, and for our own kernels."""
        with Current(self._context):
            self.lenders.wait_for_theirs(named)
            with (span := self._compute.span()):
                pass
            for staging in (self._uploads, self._downloads):
                staging.lane.wait_for(span)


def _raise_error(function: str | None, code: int) -> NoReturn:
    if function and function.startswith("cublas"):
        raise error_of(code, f"{function} gave status {code}")
    text = f"{function} gave CUDA's error {code}"
    if code == OUT_OF_MEMORY:
        raise DeviceFullError(f"needs more memory than the CUDA device has left: {text}")
    raise DeviceError(text)
