"""Kernels to machine code. NVRTC is called directly, because CuPy's own compiler always flushes subnormals to zero."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cupy.cuda import nvrtc as cupys_nvrtc

from shunter._backends.cuda.direct_nvrtc import DirectNvrtc
from shunter._backends.cuda.toolkit import header_folders, load_library, major_version
from shunter._backends.interface import DeviceError
from shunter._codegen import CUDA, KernelSpec, render

_OPTIONS = ("--std=c++17", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_MMA = "#include <mma.h>\n"
_MMA_HEADERS = ("mma.h", "crt/mma.h", "cuda_fp16.h")


@cache
def matching_nvrtc() -> Any:
    """The one of CuPy's major version. A newer one drops old cards, and makes code that an older driver refuses."""
    library = load_library("nvrtc")
    nvrtc = cupys_nvrtc
    found = nvrtc.getVersion()[0]
    if found == major_version():
        return nvrtc
    if library is None:
        raise DeviceError(f"only NVRTC {found} was found, and CuPy needs NVRTC {major_version()}")
    return DirectNvrtc(library)


def target_for(capability: int) -> str | None:
    """The card's own code; PTX for its driver to finish if it is newer than NVRTC; or None if it is too old."""
    nvrtc = matching_nvrtc()
    known = [arch for arch in nvrtc.getSupportedArchs() if arch <= capability]
    if not known:
        return None
    return f"sm_{capability}" if capability in known else f"compute_{max(known)}"


def compile_kernel(spec: KernelSpec, target: str) -> bytes:
    text = render(CUDA, spec.source, spec.constants)
    if spec.source.kernel == "wmma":
        return compile_text(_MMA + text, spec.source.name, target, _mma_folders())
    return compile_text(text, spec.source.name, target)


def recipe_of(spec: KernelSpec, target: str) -> tuple[str, ...]:
    """All that the machine code depends on, besides the toolkit's version."""
    return render(CUDA, spec.source, spec.constants), target, *_OPTIONS


def compile_text(text: str, name: str, target: str, include: Sequence[Path] = ()) -> bytes:
    nvrtc = matching_nvrtc()
    options = [*_OPTIONS, f"--gpu-architecture={target}", *(f"-I{folder}" for folder in include)]
    try:
        program = nvrtc.createProgram(text, f"{name}.cu", (), ())
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC could not start on {name}: {error}") from None
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        faults = [line for line in nvrtc.getProgramLog(program).splitlines() if "error" in line]
        raise DeviceError(f"NVRTC could not compile {name}: {'; '.join(faults[:3]) or error}") from None
    finally:
        nvrtc.destroyProgram(program)


@cache
def check_compiler(target: str) -> None:
    """NVRTC loads a second library only when it first compiles."""
    compile_text('extern "C" __global__ void run() {}', "an empty kernel", target)


@cache
def check_mma_headers(target: str) -> None:
    compile_text(_MMA + 'extern "C" __global__ void run() {}', "mma.h", target, _mma_folders())


@cache
def _mma_folders() -> tuple[Path, ...]:
    """One folder that has all the headers, so that releases are not mixed; else those that have any."""
    found = {folder: [(folder / name).is_file() for name in _MMA_HEADERS] for folder in header_folders()}
    complete = tuple(folder for folder, present in found.items() if all(present))
    return complete[:1] or tuple(folder for folder, present in found.items() if any(present))
