"""A program: it holds the shim's CuPy, and the calls that the backend made into it, against the real one.

CuPy's wheels have no signatures to inspect, but its functions check their arguments before they call CUDA. So each is
called where no card is visible: the right arguments end in CUDA's own error, and the wrong ones in Python's.
"""

import ctypes
import importlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress

_CUBLAS_STAND_IN = "".join(
    f"int {name}() {{ return 1; }}\n"
    for name in ("cublasCreate_v2", "cublasGetVersion_v2", "cublasSetMathMode", "cublasSetStream_v2")
)


def real_cublas(major):
    """CuPy's module over a library that only says "not initialized", since NVIDIA's is half a gigabyte."""
    name = f"libcublas.so.{major}"
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-x", "c", "-", "-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver", "-o", name]
        subprocess.run(command, input=_CUBLAS_STAND_IN, text=True, cwd=folder, check=True)
        ctypes.CDLL(os.path.join(folder, name))
    sys.setdlopenflags(os.RTLD_LAZY)
    return importlib.import_module("cupy_backends.cuda.libs.cublas")


def fault_in_call(function, arguments):
    """Each split into positional and keyword arguments, which proves the parameters' order as well as their names."""
    named = list(arguments.items())
    for split in range(len(named) + 1):
        try:
            with suppress(RuntimeError):
                function(*(value for _, value in named[:split]), **dict(named[split:]))
        except (TypeError, OverflowError) as error:
            return str(error)
    return None


def faults(constants, errors, calls):
    from cupy import cuda

    cuda.cublas = real_cublas(cuda.driver.get_build_version() // 1000)

    def find(path):
        module, _, name = path.rpartition(".")
        return getattr(getattr(cuda, module) if module else cuda, name, None)

    for path, value in constants.items():
        if find(path) != value:
            yield f"{path} is {find(path)}, not {value}"
    for path in errors:
        if not (isinstance(find(path), type) and issubclass(find(path), RuntimeError)):
            yield f"{path} is not a RuntimeError"
    for path, arguments in calls:
        if fault := fault_in_call(find(path), arguments):
            yield f"{path}: {fault}"


if __name__ == "__main__":
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "", "the handles are the shim's, and must not reach a card"
    given = json.load(sys.stdin, object_hook=lambda x: x["bytes"].encode() if "bytes" in x else x)
    print(json.dumps(list(faults(**given))))
