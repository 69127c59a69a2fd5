"""One Vulkan device as a Driver. It lasts as long as the process."""

import atexit
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from shunter._backends.gpu.device import Driver
from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.interface import Completion, DeviceError, DeviceFullError, Unavailable
from shunter._backends.vulkan.api import number_of, telling_full_from_failed
from shunter._backends.vulkan.instance import Instance
from shunter._backends.vulkan.layouts import Layouts
from shunter._backends.vulkan.memory import Buffer, Memory
from shunter._backends.vulkan.physical import PhysicalDevice
from shunter._backends.vulkan.pipelines import Pipelines
from shunter._backends.vulkan.queue import open_queue
from shunter._backends.vulkan.staging import Staging
from shunter._codegen import KernelSpec
from shunter._native import DeviceBuffer, DeviceKernel, VulkanQueue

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
    """Keeps daemon threads out of the driver once the process is exiting, when its libraries are torn down."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._only_thread: int | None = None

    @contextmanager
    def passing(self) -> Iterator[None]:
        with self._lock, telling_full_from_failed():
            if self._only_thread not in (None, threading.get_ident()):
                raise DeviceError("the process is exiting")
            yield

    def close_to_others(self) -> None:
        self._only_thread = threading.get_ident()
        with self._lock:  # for one that is inside
            pass


class VulkanDriver(Driver):
    submitter: VulkanQueue

    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical, self.info = physical, physical.describe()
        self._gate, self._building = _Gate(), _Gate()

    def start(self) -> None:
        physical = self.physical
        with self._gate.passing():
            device = physical.open()
            self.memory = Memory(physical, device)
            layouts = Layouts(device, self.memory)
            self.submitter = open_queue(physical, device, layouts)
            self._staging, self._pipelines = Staging(self.memory, self.submitter), Pipelines(physical, device, layouts)
        atexit.register(self._settle, os.getpid())

    def free_bytes(self) -> int | None:
        with self._gate.passing():
            return self.memory.free_bytes()

    def allocate(self, size: int) -> Buffer:
        with self._gate.passing():
            return self.memory.allocate(size)

    def bindable(self, buffer: Buffer) -> DeviceBuffer:
        return buffer.bindable

    def free(self, buffer: Buffer) -> None:
        with self._gate.passing():
            self.memory.free(buffer)

    def write(self, buffer: Buffer, source: memoryview) -> Completion:
        return self._staging.write(buffer, source.cast("B"))

    def read(self, buffer: Buffer, target: memoryview) -> Completion:
        return self._staging.read(buffer, target.cast("B"))

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        with self._building.passing():
            return self._pipelines.recipe_of(spec)

    def build(self, spec: KernelSpec, cache: KernelCache) -> DeviceKernel:
        with self._building.passing():
            return DeviceKernel(number_of(self._pipelines.build(spec, cache)), spec.group_size, spec.source.fused)

    def synchronize(self) -> None:
        self.submitter.finish()

    def _settle(self, owner: int) -> None:
        """A driver's own threads crash if they are still at work when the process ends."""
        if os.getpid() == owner:  # a forked child has none of them, and would wait for ever
            for each in (self._gate, self._building, self.submitter):
                each.close_to_others()
            with suppress(DeviceError, DeviceFullError):
                self.synchronize()
