"""Which cards there are and what they can do, or what is missing and how to get it."""

import ctypes
from collections.abc import Iterator
from typing import Any

from cupy.cuda import driver, runtime

from shunter._backends.cuda.compiler import check_compiler, check_mma_headers, matching_nvrtc, target_for
from shunter._backends.cuda.cublas import Cublas
from shunter._backends.cuda.driver import CudaDriver
from shunter._backends.cuda.libraries import function
from shunter._backends.gpu.device import Driver, GpuInfo
from shunter._backends.interface import DeviceError, DeviceFullError, Unavailable

INSUFFICIENT_DRIVER, NO_DEVICE = 35, 100
_FIRST_WITH_FP16, _FIRST_WITH_TENSOR_CORES = 53, 70
_UUID_BYTES = 16
_SHOW_THE_CARD = "install the NVIDIA driver; start a container with --gpus all"
_FAILURES = (RuntimeError, ImportError, OSError, DeviceError, DeviceFullError)  # CuPy's own are RuntimeErrors


def open_drivers() -> Iterator[Driver | Unavailable]:
    """No card is started. The probe stops at the first, and so does not wait for the libraries to load."""
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        yield _without_devices(error.status, str(error))
        return
    if not count:
        yield _without_devices(NO_DEVICE, "")
        return
    try:
        matching_nvrtc()
    except _FAILURES as error:
        yield _lacking("NVRTC could not be loaded", error)
        return
    for ordinal in range(count):
        yield from _open(ordinal)


def _without_devices(status: int, message: str) -> Unavailable:
    if status == NO_DEVICE:
        return Unavailable("cuda", "no CUDA device was found", f"check CUDA_VISIBLE_DEVICES; {_SHOW_THE_CARD}")
    if status != INSUFFICIENT_DRIVER:
        return Unavailable("cuda", f"the NVIDIA driver did not start: {message}", "reinstall the driver, and reboot")
    if not (version := runtime.driverGetVersion()):
        return Unavailable("cuda", "no NVIDIA driver was found", _SHOW_THE_CARD)
    return Unavailable(
        "cuda",
        f"the NVIDIA driver is too old: it has CUDA {_version_text(version)}, and CuPy needs {_major()}",
        "update the driver" + ", or replace cupy-cuda13x with shunter[cuda12]" * (version // 1000 == 12),
    )


def _open(ordinal: int) -> Iterator[Driver | Unavailable]:
    try:
        properties = runtime.getDeviceProperties(ordinal)
        capability = 10 * properties["major"] + properties["minor"]
        info, target = _describe(ordinal, properties, capability), target_for(capability)
        if target is None:
            reason = f"{info.name} (sm_{capability}) is too old for CUDA {_major()}"
            fix = "for sm_50 to sm_70, replace cupy-cuda13x with shunter[cuda12]; or use shunter[vulkan]"
            yield Unavailable("cuda", reason, fix)
            return
        try:
            check_compiler(target)
        except DeviceError as error:
            yield _lacking("NVRTC does not work", error)
            return
        card = CudaDriver(info, ordinal, target)
    except _FAILURES as error:
        fix = "see in nvidia-smi whether it works"
        yield Unavailable("cuda", f"CUDA device {ordinal} could not be described: {_first_line(error)}", fix)
        return
    yield card
    yield from _open_libraries(card, target)


def _open_libraries(card: CudaDriver, target: str) -> Iterator[Unavailable]:
    """Each of them serves one backend, and the card works without it."""
    if "tensor_cores" in card.info.features:
        try:
            check_mma_headers(target)
            card.has_wmma = True
        except _FAILURES as error:
            yield _lacking("there is no wmma backend, for want of CUDA's headers", error)
    else:
        yield Unavailable("cuda", f"there is no wmma backend on {card.info.name}", "use a card of sm_70 or later")
    try:
        card.cublas = Cublas()
    except _FAILURES as error:
        yield _lacking("there is no cublas backend, since cuBLAS could not be started", error)


def _describe(ordinal: int, properties: dict[str, Any], capability: int) -> GpuInfo:
    features = {
        "fp16": capability >= _FIRST_WITH_FP16,
        "fp64": True,
        "int8": True,
        "tensor_cores": capability >= _FIRST_WITH_TENSOR_CORES,
    }
    compiler = ".".join(map(str, matching_nvrtc().getVersion()))
    return GpuInfo(
        name=properties["name"].decode(errors="replace"),
        vendor="NVIDIA",
        kind="integrated" if properties["integrated"] else "discrete",
        driver=f"CUDA {_version_text(runtime.driverGetVersion())}, NVRTC {compiler}, sm_{capability}",
        uuid=_uuid(ordinal, properties["uuid"]),
        memory_bytes=properties["totalGlobalMem"],
        compute_units=properties["multiProcessorCount"],
        max_workgroup=properties["maxThreadsPerBlock"],
        max_workgroup_count=properties["maxGridSize"][0],
        local_memory_bytes=properties["sharedMemPerBlock"],
        warp_size=properties["warpSize"],
        max_buffer_bytes=properties["totalGlobalMem"],
        max_binding_bytes=properties["totalGlobalMem"],
        features=tuple(name for name, present in features.items() if present),
    )


def _uuid(ordinal: int, reported: bytes) -> str:
    """CuPy reads it as a C string, so it may run on past its end, or stop early at a zero byte."""
    if len(reported) >= _UUID_BYTES:
        return reported[:_UUID_BYTES].hex()
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
    try:
        failed = function("cuDeviceGet")(ctypes.byref(device), ordinal) or function("cuDeviceGetUuid_v2")(uuid, device)
    except (OSError, AttributeError):
        return ""
    return "" if failed else uuid.raw.hex()


def _lacking(what: str, error: Exception) -> Unavailable:
    return Unavailable("cuda", f"{what}: {_first_line(error)}", f"install shunter[cuda{_major()}]")


def _major() -> int:
    """Of the CUDA that CuPy was built for. The runtime's own answer needs a working driver."""
    return int(driver.get_build_version()) // 1000


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _first_line(error: Exception) -> str:
    return f"{(str(error).strip() or type(error).__name__).splitlines()[0]:.300}"
