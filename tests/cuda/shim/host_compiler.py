"""CUDA source to a library for this CPU, kept under build/."""

import ctypes
import hashlib
import platform
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
INCLUDE = HERE / "include"
_CACHE = HERE.parents[2] / "build" / "cuda-shim"
_COMMON = ["g++", "-std=c++20", "-shared", "-fPIC", "-pipe", "-fcf-protection=none", "-fno-stack-protector"]
_KERNEL = [
    *(
        "-O1",
        "-w",
        "-fwrapv",
        "-fno-strict-aliasing",
        "-fno-exceptions",
        "-fno-math-errno",
        "-fvisibility-inlines-hidden",
    ),
    *("-fsanitize=thread,bounds,alignment", "-fno-sanitize-recover=bounds,alignment"),
    *("--param=tsan-instrument-func-entry-exit=0", "-nodefaultlibs", "-include", str(INCLUDE / "cuda_shim.h")),
]


class CompileError(Exception):
    pass


@cache
def _shim_version():
    files = sorted([HERE / "blocks.cpp", *INCLUDE.rglob("*.h")])
    return platform.machine() + "".join(file.read_text() for file in files)


def _build(text, flags, libraries):
    digest = hashlib.sha256(repr((text, _COMMON, flags, libraries, _shim_version())).encode()).hexdigest()
    path = _CACHE / f"{digest[:24]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            built = Path(folder) / path.name
            command = [*_COMMON, *flags, "-x", "c++", "-", "-x", "none", *libraries, "-o", str(built)]
            done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
            if done.returncode:
                raise CompileError(done.stderr)
            # Never replaced: another test run may have it loaded, and the loader tells libraries apart by inode.
            with suppress(FileExistsError):
                path.hardlink_to(built)
    return str(path)


@cache
def _blocks_path():
    return _build((HERE / "blocks.cpp").read_text(), ["-O2", "-Wall", "-Werror", "-U_FORTIFY_SOURCE"], [])


@cache
def launcher():
    """It keeps the GIL, since there is one set of fibers."""
    launch = ctypes.PyDLL(_blocks_path()).shim_launch
    launch.restype = ctypes.c_char_p
    launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    return launch


def compile_for_host(text, include_options=()):
    return _build(text, [*_KERNEL, *include_options], [_blocks_path(), "-lm", "-lc", "-lgcc"])
