"""Kernels to machine code. NVRTC is called directly, because CuPy's own compiler always flushes subnormals to zero."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda import pathfinder
from cupy.cuda import nvrtc

from shunter._backends.interface import DeviceError
from shunter._codegen import CUDA, KernelSpec, render

_OPTIONS = ("--std=c++17", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_MMA = "#include <mma.h>\n"
_MMA_HEADERS = ("mma.h", "crt/mma.h", "cuda_fp16.h")


def target_for(capability: int) -> str | None:
    """The card's own code; PTX for its driver to finish if it is newer than NVRTC; or None if it is too old."""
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


def compile_text(text: str, name: str, target: str, header_folders: Sequence[Path] = ()) -> bytes:
    options = [*_OPTIONS, f"--gpu-architecture={target}", *(f"-I{folder}" for folder in header_folders)]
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
    found = {folder: [(folder / name).is_file() for name in _MMA_HEADERS] for folder in _header_folders()}
    complete = tuple(folder for folder, present in found.items() if all(present))
    return complete[:1] or tuple(folder for folder, present in found.items() if any(present))


def _header_folders() -> Iterator[Path]:
    # The runtime's wheel has mma.h but not crt/mma.h, which another wheel or the system's toolkit may have.
    for library in ("cudart", "nvcc"):
        with suppress(RuntimeError):
            if folder := pathfinder.find_nvidia_header_directory(library):
                yield Path(folder)
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent / "include"
    for root in (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"):
        if root:
            yield Path(root) / "include"
