"""The libraries and headers of the CUDA that CuPy was built for.

CuPy leaves the search to cuda-pathfinder, which takes the newest that it finds. That is the wrong one where CUDA 13's
wheels, which PyTorch brings, lie beside those of the `cuda12` extra.
"""

import ctypes
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda import pathfinder
from cupy.cuda import driver

_LAST_WITH_A_FOLDER_FOR_EACH_WHEEL = 12  # Later wheels share one, such as nvidia/cu13.


def major_version() -> int:
    """The runtime's own answer would need a working driver."""
    return int(driver.get_build_version()) // 1000


@cache
def load_library(name: str) -> ctypes.CDLL | None:
    """Such as "nvrtc" or "cublas". Pathfinder takes a library that is loaded already, so CuPy then gets this one."""
    file = f"lib{name}.so.{major_version()}"
    # In pathfinder's order. A bare name leaves the search to the system's loader.
    early = [*_wheel_folders("lib"), *_folders_under("lib", "CONDA_PREFIX")]
    late = _folders_under("lib64", "CUDA_PATH", "CUDA_HOME")
    for path in [*(folder / file for folder in early), Path(file), *(folder / file for folder in late)]:
        with suppress(OSError):
            library = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
            if path.is_absolute():
                # NVRTC 13.0 loads this by its bare name when it first compiles, and would not look beside itself.
                for companion in path.parent.glob(f"lib{name}-builtins.so.{major_version()}.*"):
                    ctypes.CDLL(str(companion), os.RTLD_GLOBAL)
            return library
    return None


def header_folders() -> list[Path]:
    """The likeliest first. None is known to be of another major version."""
    return [folder for folder in dict.fromkeys(_any_header_folders()) if _major_of(folder) in (None, major_version())]


def _any_header_folders() -> Iterator[Path]:
    # The runtime's wheel has mma.h but not crt/mma.h, which another wheel or the system's toolkit may have.
    for library in ("cudart", "nvcc"):
        with suppress(RuntimeError):
            if folder := pathfinder.find_nvidia_header_directory(library):
                yield Path(folder)
    yield from _wheel_folders("include")
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent / "include"
    yield from _folders_under("include", "CUDA_PATH", "CUDA_HOME")
    yield Path("/usr/local/cuda/include")


def _major_of(headers: Path) -> int | None:
    if headers.parent.parent.name == "nvidia":
        shared = re.fullmatch(r"cu(\d+)", headers.parent.name)
        return int(shared[1]) if shared else _LAST_WITH_A_FOLDER_FOR_EACH_WHEEL
    with suppress(OSError):
        text = (headers / "cuda_runtime_api.h").read_text(errors="replace")
        if found := re.search(r"#define CUDART_VERSION +(\d+)", text):
            return int(found[1]) // 1000
    return None


def _wheel_folders(name: str) -> list[Path]:
    return [folder for entry in sys.path if entry for folder in sorted(Path(entry).absolute().glob(f"nvidia/*/{name}"))]


def _folders_under(name: str, *variables: str) -> list[Path]:
    return [Path(root, name).absolute() for variable in variables if (root := os.environ.get(variable))]
