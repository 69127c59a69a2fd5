"""One Vulkan device as a Driver. It lasts as long as the process."""

import atexit
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shunter._backends.gpu.device import Dispatch, Driver
from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.interface import Completion, DeviceError, DeviceFullError, Unavailable
from shunter._backends.vulkan.api import VulkanError
from shunter._backends.vulkan.instance import Instance
from shunter._backends.vulkan.memory import Buffer, Memory
from shunter._backends.vulkan.physical import PhysicalDevice
from shunter._backends.vulkan.pipelines import Pipelines
from shunter._backends.vulkan.queue import Queue
from shunter._backends.vulkan.staging import Staging
from shunter._codegen import KernelSpec

_INSTALL_A_DRIVER = (
    "install the GPU's Vulkan driver (AMD and Intel on Debian: mesa-vulkan-drivers; macOS: MoltenVK); give a container"
    " --device /dev/dri, or for NVIDIA --gpus all and NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics"
)


def open_devices() -> list[Driver | Unavailable]:
    try:
        instance = Instance()
        found = [_open(instance, handle) for handle in instance.physical_devices()]
    except DeviceError as error:
        return [Unavailable("vulkan", f"no Vulkan driver was found ({error})", _INSTALL_A_DRIVER)]
    return found or [Unavailable("vulkan", "no Vulkan driver found a device", _INSTALL_A_DRIVER)]


def _open(instance: Instance, handle: Any) -> Driver | Unavailable:
    name = "a device"
    try:
        physical = PhysicalDevice(instance, handle)
        name = physical.name
        if lacking := physical.lacks():
            fix = "update its driver and the Vulkan loader, or use another API for it"
            return Unavailable("vulkan", f"{name} lacks {', '.join(lacking)}", fix)
        return VulkanDriver(physical)
    except (DeviceError, DeviceFullError) as error:
        return Unavailable("vulkan", f"{name} could not be opened: {error}", "update its driver, or free its memory")


class _Gate:
    """Keeps daemon threads out of the driver once the process is exiting, when its libraries are torn down.

    On the way out, it tells a lack of memory from a failure.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._only_thread: int | None = None

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._only_thread not in (None, threading.get_ident()):
            self._lock.release()
            raise DeviceError("the process is exiting")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._lock.release()
        if isinstance(error, VulkanError) and error.is_full:
            raise DeviceFullError(f"needs more memory than the driver has left: {error}") from None

    def close_to_others(self) -> None:
        self._only_thread = threading.get_ident()


class VulkanDriver(Driver):
    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical, self.info = physical, physical.describe()
        device = physical.open()
        self.memory, self._queue = Memory(physical, device), Queue(physical, device)
        self._staging, self._pipelines = Staging(self.memory, self._queue), Pipelines(physical, device, self.memory)
        self._gate = _Gate()
        atexit.register(self._settle, os.getpid())

    def allocate(self, size: int) -> Buffer:
        with self._gate:
            return self.memory.allocate(size)

    def free(self, buffer: Buffer) -> None:
        with self._gate:
            self.memory.free(buffer)

    def write(self, buffer: Buffer, source: memoryview) -> Completion:
        with self._gate:
            return self._staging.write(buffer, source.cast("B"))

    def read(self, buffer: Buffer, target: memoryview) -> Completion:
        with self._gate:
            return self._staging.read(buffer, target.cast("B"))

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        with self._gate:
            return self._pipelines.recipe_of(spec)

    def build(self, spec: KernelSpec, cache: KernelCache) -> Any:
        with self._gate:
            return self._pipelines.build(spec, cache)

    def submit(self, dispatches: Sequence[Dispatch]) -> Completion:
        with self._gate:
            batch = self._queue.begin()
            try:
                self._pipelines.record(batch, dispatches)
            except VulkanError:
                self._queue.abandon(batch)
                raise
            return self._queue.submit(batch)

    def synchronize(self) -> None:
        with self._gate:
            self._queue.synchronize()

    def _settle(self, owner: int) -> None:
        """A driver's own threads crash if they are still at work when the process ends."""
        if os.getpid() == owner:  # a forked child has none of them, and would wait for ever
            self._gate.close_to_others()
            with suppress(DeviceError, DeviceFullError):
                self.synchronize()
