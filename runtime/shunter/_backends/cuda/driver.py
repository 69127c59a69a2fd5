"""One card through CUDA. Kernels, uploads and downloads each have a stream, and wait only for their own buffers."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cupy.cuda import driver, runtime

from shunter._backends.cuda.compiler import compile_kernel, recipe_of
from shunter._backends.cuda.context import Current
from shunter._backends.cuda.cublas import Cublas
from shunter._backends.cuda.staging import Staging
from shunter._backends.cuda.streams import Lane, Span
from shunter._backends.gpu.device import (
    BUFFERS,
    MORE_BUFFERS,
    MORE_WORDS,
    WORDS,
    Block,
    Dispatch,
    Driver,
    GpuInfo,
    Window,
)
from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.interface import Completion, DeviceError
from shunter._codegen import KernelSpec

# What a dispatch's kernel is here. It queues its work on the compute stream, given the groups, windows and words.
Launcher = Callable[[int, Sequence[Window], Sequence[int]], None]
_ARGUMENTS, _MORE = struct.Struct(f"{BUFFERS}Q{WORDS}i"), struct.Struct(f"{MORE_BUFFERS}Q{MORE_WORDS}i")


@dataclass(eq=False, slots=True)
class Buffer:
    address: int
    used: Span | None = None  # by the last kernels that touch it
    written: Span | None = None  # by the last kernels or upload that may change it
    arriving: Span | None = None  # an upload that the compute stream has not been told to wait for


class CudaDriver(Driver):
    has_wmma = False
    cublas: Cublas | None = None

    def __init__(self, info: GpuInfo, ordinal: int, context: int, target: str) -> None:
        self.info, self.ordinal, self._context, self._target = info, ordinal, context, target
        with Current(context):
            self._compute = Lane(context)
            self.stream = self._compute.handle
            self._uploads, self._downloads = Staging(Lane(context)), Staging(Lane(context))
        # A launch copies its arguments, so one block serves all: four pointers, the words, and a fused kernel's more.
        self._arguments = (ctypes.c_uint64 * ((_ARGUMENTS.size + _MORE.size) // 8))()
        offsets = [*(8 * n for n in range(BUFFERS + 1)), _ARGUMENTS.size]
        self._pointers = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(self._arguments) + at for at in offsets))

    def open_cublas(self) -> None:
        with Current(self._context):
            self.cublas = Cublas(self._compute.stream)

    def allocate(self, size: int) -> Buffer:
        with Current(self._context):
            return Buffer(runtime.malloc(size))

    def borrow(self, address: int) -> Block:
        return Block.borrowed(Buffer(address), 0)

    def ordinal_at(self, address: int) -> int:
        """The card whose memory that is; or LookupError."""
        with Current(self._context), suppress(runtime.CUDARuntimeError):
            found = runtime.pointerGetAttributes(address)
            if found.type in (runtime.memoryTypeDevice, runtime.memoryTypeManaged):
                return int(found.device)
        raise LookupError(address)

    def free(self, buffer: Buffer) -> None:
        with Current(self._context):
            runtime.free(buffer.address)

    def write(self, buffer: Buffer, source: memoryview) -> Completion:
        with Current(self._context):
            self._uploads.lane.wait_for(buffer.used)
            buffer.written = buffer.arriving = span = self._uploads.lane.span()
            with span:
                self._uploads.upload(buffer.address, source)
        return span

    def read(self, buffer: Buffer, target: memoryview) -> Completion:
        """It is over when this returns, so nothing later has to wait for it."""
        with Current(self._context):
            self._downloads.lane.wait_for(buffer.written)
            span = self._downloads.lane.span()
            with span:
                self._downloads.download(buffer.address, target)
        return span

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        return recipe_of(spec, self._target)

    def build(self, spec: KernelSpec, cache: KernelCache) -> Launcher:
        recipe, function = self.recipe_of(spec), None
        if kept := cache.load(recipe):
            with suppress(DeviceError):
                function = self._load(kept)
        if function is None:
            image = compile_kernel(spec, self._target)
            function = self._load(image)
            cache.store(recipe, lambda: image)
        threads, stream = spec.group_size, self._compute.handle
        arguments, pointers = self._arguments, ctypes.addressof(self._pointers)

        def launch(groups: int, windows: Sequence[Window], words: Sequence[int]) -> None:
            addresses = [buffer.address + offset for buffer, offset, _ in windows]
            _ARGUMENTS.pack_into(arguments, 0, *addresses[:BUFFERS], *words[:WORDS])
            if spec.source.fused:
                _MORE.pack_into(arguments, _ARGUMENTS.size, *addresses[BUFFERS:], *words[WORDS:])
            if groups:
                driver.launchKernel(function, groups, 1, 1, threads, 1, 1, 0, stream, pointers, 0)

        return launch

    def _load(self, image: bytes) -> int:
        with Current(self._context):
            return int(driver.moduleGetFunction(driver.moduleLoadData(image), "run"))

    def submit(self, dispatches: Sequence[Dispatch]) -> Completion:
        with Current(self._context):
            span = self._compute.span()
            for _, _, windows, _ in dispatches:
                for buffer, _, _ in windows:
                    if buffer.arriving:
                        self._compute.wait_for(buffer.arriving)
                        buffer.arriving = None
                    buffer.used = span
                # Besides the output, the third window is where kernels report bad data.
                windows[2].buffer.written = windows[3].buffer.written = span
            with span:
                for launch, groups, windows, words in dispatches:
                    launch(groups, windows, words)
        return span

    def synchronize(self) -> None:
        with Current(self._context):
            for lane in (self._uploads.lane, self._compute, self._downloads.lane):
                runtime.streamSynchronize(lane.handle)

    def synchronize_card(self) -> None:
        """Waits for other libraries' streams too."""
        with Current(self._context):
            runtime.deviceSynchronize()
