"""OpenCL, through pyopencl."""

import ctypes
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
import pyopencl as cl

from shunter._backends.gpu.device import Driver, GpuDevice, GpuInfo
from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.gpu.tiled import TiledBackend
from shunter._backends.interface import Backend, Completion, DeviceError, DeviceFullError, Unavailable
from shunter._codegen import OPENCL, KernelSpec, render
from shunter._native import DeviceBuffer, DeviceKernel, OpenclQueue
from shunter._profiling.clock import system_clock

_INSTALL_A_DRIVER = "install the GPU's OpenCL driver; in a container, mount /etc/OpenCL/vendors and the device"
_DEVICE_UUID_KHR, _UUID_BYTES = 0x106A, 16
_FULL = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.OUT_OF_RESOURCES,
)
_POLL_SECONDS, _LONGEST_SHORTAGE_SECONDS = 0.001, 5.0


def open_drivers() -> list[Driver | Unavailable]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found: list[Driver | Unavailable] = []
    for platform in platforms:
        with suppress(cl.Error):  # a platform without devices says so by an error
            found += [_open(device) for device in platform.get_devices()]
    return found or [Unavailable("opencl", "no OpenCL device was found", _INSTALL_A_DRIVER)]


def backends_for(device: GpuDevice) -> Sequence[Backend]:
    return [TiledBackend(device)]


def _open(device: Any) -> Driver | Unavailable:
    if device.profile != "FULL_PROFILE" or not device.compiler_available or not device.endian_little:
        return Unavailable("opencl", f"{device.name} lacks a compiler or 64-bit integers", "use another API for it")
    try:
        return OpenclDriver(device)
    except cl.Error as error:
        return Unavailable("opencl", f"{device.name} could not be opened: {error}", _INSTALL_A_DRIVER)


def _describe(device: Any) -> GpuInfo:
    extensions = device.extensions.split()
    # A simulator claims every type at once.
    software = device.type & cl.device_type.CPU or not device.type & cl.device_type.GPU
    features = {"fp16": "cl_khr_fp16" in extensions, "fp64": "cl_khr_fp64" in extensions, "int8": True}
    warp_size = 1 if software else 32
    if "cl_nv_device_attribute_query" in extensions:
        warp_size = device.warp_size_nv
    elif "cl_amd_device_attribute_query" in extensions and not software:
        warp_size = device.wavefront_width_amd
    return GpuInfo(
        name=device.name.strip(),
        vendor=device.vendor.strip(),
        kind="software" if software else "integrated" if device.host_unified_memory else "discrete",
        driver=f"{device.platform.name} {device.driver_version}",
        uuid=_uuid(device) if "cl_khr_device_uuid" in extensions else "",
        memory_bytes=device.global_mem_size,
        compute_units=device.max_compute_units,
        max_workgroup=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        max_workgroup_count=2**31 - 1,
        local_memory_bytes=device.local_mem_size,
        warp_size=warp_size,
        max_buffer_bytes=device.max_mem_alloc_size,
        max_binding_bytes=device.max_mem_alloc_size,
        features=tuple(name for name, present in features.items() if present),
    )


def _uuid(device: Any) -> str:
    """pyopencl cannot ask for it, so this calls the loader that pyopencl is linked to."""
    uuid = ctypes.create_string_buffer(_UUID_BYTES)
    with suppress(OSError, AttributeError):
        ask = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo
        if not ask(ctypes.c_void_p(device.int_ptr), _DEVICE_UUID_KHR, ctypes.c_size_t(_UUID_BYTES), uuid, None):
            return uuid.raw.hex()
    return ""


def _binary(program: Any) -> bytes:
    # PoCL compiles once more when it is first asked for this, and pyopencl would hold the GIL meanwhile.
    sizes = (ctypes.c_size_t * program.num_devices)()
    with suppress(OSError, AttributeError):
        ask, handle = ctypes.CDLL(cl._cl.__file__).clGetProgramInfo, ctypes.c_void_p(program.int_ptr)
        ask(handle, cl.program_info.BINARY_SIZES, ctypes.c_size_t(ctypes.sizeof(sizes)), sizes, None)
    return bytes(max(program.binaries, key=len))  # a context's other devices have none


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if isinstance(error, cl.MemoryError) or getattr(error, "code", None) in _FULL:
            raise DeviceFullError(f"needs more memory than the OpenCL driver has left: {error}") from None
        raise DeviceError(str(error)) from None


class _Events:
    """A driver that lacks the memory to answer has not lost the work. Only the work's own status says that."""

    def __init__(self, first: Any, last: Any) -> None:
        self._first, self._last = first, last

    def done(self) -> bool:
        with suppress(DeviceFullError):
            return self._has_ended()
        return False

    def _has_ended(self) -> bool:
        with translated():
            status = self._last.command_execution_status
        if status < 0:
            raise DeviceError(f"queued work failed with OpenCL's error {status}")
        return bool(status == cl.command_execution_status.COMPLETE)

    def wait(self) -> int:
        try:
            with translated():
                self._last.wait()
        except DeviceFullError:
            self._poll()
        with suppress(DeviceFullError), translated():
            return max(1, system_clock().ticks((self._last.profile.end - self._first.profile.start) / 1e9))
        return 1

    def _poll(self) -> None:
        answered_at = time.monotonic()
        while True:
            try:
                if self._has_ended():
                    return
                answered_at = time.monotonic()
            except DeviceFullError as error:
                if time.monotonic() > answered_at + _LONGEST_SHORTAGE_SECONDS:
                    raise DeviceError(f"its work cannot be waited for: it {error}") from None
            time.sleep(_POLL_SECONDS)


def address_of(name: str) -> int | None:
    """In the loader that pyopencl is linked to."""
    return ctypes.cast(getattr(ctypes.CDLL(cl._cl.__file__), name), ctypes.c_void_p).value


def _raise_error(function: str | None, code: int) -> NoReturn:
    text = f"{function} failed with OpenCL's error {code}"
    if code in _FULL and function != "queued work":
        raise DeviceFullError(f"needs more memory than the OpenCL driver has left: {text}")
    raise DeviceError(text)


class OpenclDriver(Driver):
    def __init__(self, device: Any, context: Any = None) -> None:
        self.info, self.device = _describe(device), device
        self._context, self._devices = context, [device]
        self._kernels: list[Any] = []  # Native code has only their handles.
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]

    def start(self) -> None:
        with translated():
            self._context = self._context or cl.Context(self._devices)
            self.queue = cl.CommandQueue(self._context, self.device, cl.command_queue_properties.PROFILING_ENABLE)
        self.submitter = OpenclQueue(_raise_error, system_clock().hz, self._context.int_ptr, self.queue.int_ptr)
        self.submitter.link(address_of)

    def bindable(self, buffer: Any) -> DeviceBuffer:
        return DeviceBuffer(buffer.int_ptr)

    def allocate(self, size: int) -> Any:
        with translated():
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            # Drivers put off finding the memory until its first use, where running out could not be handled.
            cl.enqueue_fill_buffer(self.queue, buffer, np.zeros(1, np.int32), 0, 4)
            return buffer

    def free(self, buffer: Any) -> None:
        with translated():
            buffer.release()

    def write(self, buffer: Any, source: memoryview) -> Completion:
        return self._copy(buffer, source)

    def read(self, buffer: Any, target: memoryview) -> Completion:
        return self._copy(target, buffer)

    def _copy(self, target: Any, source: Any) -> Completion:
        with translated():
            event = cl.enqueue_copy(self.queue, target, source, is_blocking=True)
            return _Events(event, event)

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        return render(OPENCL, spec.source, spec.constants), *self._options

    def build(self, spec: KernelSpec, cache: KernelCache) -> DeviceKernel:
        recipe = self.recipe_of(spec)
        with translated(), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            if binary := cache.load(recipe):
                with suppress(cl.Error):
                    program = cl.Program(self._context, self._devices, [binary]).build(self._options)
                    return self._kernel_of(program, spec)
            program = self._compile(recipe[0])
            with suppress(cl.Error):
                cache.store(recipe, lambda: _binary(program))
            return self._kernel_of(program, spec)

    def _kernel_of(self, program: Any, spec: KernelSpec) -> DeviceKernel:
        self._kernels.append(kernel := cl.Kernel(program, "run"))
        return DeviceKernel(kernel.int_ptr, spec.group_size, spec.source.fused)

    def _compile(self, text: str) -> Any:
        # False keeps pyopencl from caching it a second time, outside our folder.
        return cl.Program(self._context, text).build(self._options, self._devices, cache_dir=False)  # type: ignore[arg-type]

    def synchronize(self) -> None:
        self.submitter.finish()
