"""The builds of the C++ code that tests run beside the installed one. They are kept under build/, and incremental."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOST = platform.machine()


@dataclass(frozen=True)
class Build:
    name: str
    sets: tuple[str, ...]
    flags: str
    machine: str = HOST
    emulated_cpu: str | None = None
    compiler: str = "g++"
    emulated_features: tuple[str, ...] = ()
    compiled_as: str | None = None  # another build with the same code

    @property
    def folder(self):
        return ROOT / "build" / (self.compiled_as or self.name)

    @property
    def emulator(self):
        return [find_tool(f"qemu-{self.machine}"), "-cpu", self.emulated_cpu] if self.emulated_cpu else []

    def compile(self):
        compiler = self.compiler if self.machine == HOST else f"{self.machine}-linux-gnu-{self.compiler}"
        settings = {
            "SHUNTER_PYTHON": "OFF",
            "SHUNTER_TESTS": "ON",
            "SHUNTER_WERROR": "ON",
            "SHUNTER_SETS": ";".join(self.sets),
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            "CMAKE_CXX_COMPILER": find_tool(compiler),
            "CMAKE_CXX_FLAGS": self.flags,
        }
        if self.emulated_cpu:
            settings |= {
                "CMAKE_SYSTEM_NAME": "Linux",
                "CMAKE_SYSTEM_PROCESSOR": self.machine,
                "CMAKE_CROSSCOMPILING_EMULATOR": ";".join(self.emulator),
                "CMAKE_EXE_LINKER_FLAGS": "-static",
            }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        run(find_tool("cmake"), "-S", ROOT, "-B", self.folder, "-G", "Ninja", *definitions)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        run(find_tool("cmake"), "--build", self.folder, "--parallel", jobs)


def find_tool(name):
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not found:
        raise FileNotFoundError(f"{name} is not installed; .ci/run lists the packages that these tests need")
    return found


def run(*command):
    """Gives the output, or fails with it."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} ended with {done.returncode}:\n{done.stdout[-8000:]}")
    return done.stdout


_USUAL = "avx2" if HOST == "x86_64" else "neon"
# Optimized, the unrolled kernels take minutes to compile with these checks.
_ASAN = "-O0 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"

BUILDS = {
    build.name: build
    for build in (
        Build("asan", (_USUAL, "wide512"), f"{_ASAN} -fno-sanitize-address-use-after-scope"),
        # A narrow set must also be right when the user's flags allow wider instructions.
        Build("tsan", ("scalar",), "-O1 -g1 -fsanitize=thread -march=native"),
        # Cortex-A53 has nothing beyond ARMv8.0, and Nehalem has no AVX.
        Build("neon", ("neon",), "-O3", "aarch64", "cortex-a53"),
        Build(
            "neon-dot", ("neon",), "-O3", "aarch64", "neoverse-n1", emulated_features=("dotprod",), compiled_as="neon"
        ),
        Build("sse2", ("sse2",), "-O3", "x86_64", "Nehalem"),
        Build("clang", (_USUAL, "wide512"), "-O2", compiler="clang++"),
    )
}
