"""CuPy for CUDA 12 beside CUDA 13's wheels. CuPy, pathfinder and NVRTC 13 are real; CUDA 12's wheels are stand-ins."""

import json
import os
import subprocess
import sys

import pytest

from shunter._backends.interface import DeviceError
from tests.drivers import missing

_NVRTC_12 = """
int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 9; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int* archs) { archs[0] = 70; archs[1] = 90; return 0; }
const char* nvrtcGetErrorString(int status) { return "an error"; }
"""
_AS_CUPY_12 = """
import ctypes, json, sys
import cupy
cupy.cuda.driver.get_build_version = lambda: 12090
for library in sys.argv[1:]:  # as PyTorch does when it is imported
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
from shunter._backends.cuda import compiler
print(json.dumps([cupy.cuda.nvrtc.getVersion()[0], compiler.target_for(70), list(map(str, compiler._mma_folders()))]))
"""
_EMPTY_KERNEL = 'extern "C" __global__ void run() {}'


@pytest.fixture(scope="module")
def compiler(real_cupy):
    from shunter._backends.cuda import compiler

    if compiler.major_version() != 13 or not compiler.load_library("nvrtc"):
        missing("cuda", "NVRTC 13")
    return compiler


def as_cupy_12(compiler, site, is_13_loaded):
    arguments = [compiler.load_library("nvrtc")._name] if is_13_loaded else []
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": f"{site}/toolkit/bin:{os.environ['PATH']}"}
    command = [sys.executable, "-c", _AS_CUPY_12, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(("is_13_loaded", "cupys"), [(False, 12), (True, 13)])
def test_a_v100_gets_nvrtc_12_and_its_headers(compiler, tmp_path, is_13_loaded, cupys):
    library = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    library.parent.mkdir(parents=True)
    command = ["g++", "-x", "c", "-", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(command, input=_NVRTC_12, text=True, check=True)
    runtime, nvcc = (tmp_path / "nvidia" / wheel / "include" for wheel in ("cuda_runtime", "cuda_nvcc"))
    for file in (runtime / "mma.h", runtime / "cuda_fp16.h", nvcc / "crt/mma.h"):
        write(file)
    # These have all the headers in one folder, which would be preferred.
    for newer in (tmp_path / "nvidia/cu13/include", tmp_path / "toolkit/include"):
        for name in ("mma.h", "cuda_fp16.h", "crt/mma.h"):
            write(newer / name)
    write(tmp_path / "toolkit/include/cuda_runtime_api.h", "#define CUDART_VERSION  13000\n")
    write(tmp_path / "toolkit/bin/nvcc")
    (tmp_path / "toolkit/bin/nvcc").chmod(0o700)

    done = as_cupy_12(compiler, tmp_path, is_13_loaded)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [cupys, "sm_70", [str(nvcc), str(runtime)]]


def test_an_nvrtc_of_another_version_alone_is_refused(compiler, tmp_path):
    assert "only NVRTC 13 was found, and CuPy needs NVRTC 12" in as_cupy_12(compiler, tmp_path, True).stderr


def test_the_direct_binding_gives_what_cupys_gives(compiler, monkeypatch):
    def results():
        with pytest.raises(DeviceError, match="expected a declaration") as refusal:
            compiler.compile_text("?", "broken", "sm_80")
        images = [compiler.compile_text(_EMPTY_KERNEL, "empty", target) for target in ("sm_80", "compute_80")]
        nvrtc = compiler.matching_nvrtc()
        # CuPy drops a cubin's last byte, which is zero.
        return (
            [image.rstrip(b"\0") for image in images],
            str(refusal.value),
            nvrtc.getVersion(),
            nvrtc.getSupportedArchs(),
        )

    through_cupy = results()
    monkeypatch.setattr(compiler, "matching_nvrtc", lambda: compiler.DirectNvrtc(compiler.load_library("nvrtc")))
    assert results() == through_cupy
