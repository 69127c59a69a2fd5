"""What real compilers make of the builds that large calls launch: no spills, no stack, and the fast instructions."""

import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter._backends.vulkan import _VulkanBackend
from shunter._codegen import KernelSpec
from tests.backends import radv
from tests.backends.hot_builds import CALLS, specs_of
from tests.cuda.cubins import attributes_of, real_compiler

FLOATS = "float32", "float16"
_FRAME_SIZE = 0x11


@pytest.fixture(scope="module")
def compiler():
    return real_compiler()


def cuda_types():
    from shunter._backends.cuda.tiled import CudaTiledBackend, WmmaBackend

    return CudaTiledBackend, WmmaBackend


def hot_specs(backend_types):
    """Each with the name of a call that launches it."""
    found = {}
    for name in CALLS:
        for dtype in FLOATS:
            specs = [spec for backend_type in backend_types for spec in specs_of(backend_type, name, dtype)]
            assert specs, f"{name} of {dtype} no longer launches that kernel"
            found |= dict.fromkeys(specs, f"{name} of {dtype}")
    return found


def with_too_many_sums(backend_type):
    """A matmul whose threads each have 256 sums."""
    spec, *_ = (x for x in specs_of(backend_type, "matmul", "float16") if x.source.kernel == "matmul")
    changed = {"GROUP": 64, "TILE_M": 128, "TILE_N": 128, "THREAD_M": 16, "THREAD_N": 16}
    return KernelSpec(spec.source, tuple((dict(spec.constants) | changed).items()))


def stack_bytes(cubin):
    """Of the kernel or of a routine that it calls. Spilled registers are on the stack too."""
    return max(struct.unpack("<II", frame)[1] for frame in attributes_of(cubin, ".nv.info", _FRAME_SIZE))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_no_hot_kernel_uses_the_stack_on_nvidia(compiler, target):
    specs = hot_specs(cuda_types())
    assert {"sgemm", "matmul", "wmma"} <= {spec.source.kernel for spec in specs}
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        sizes = pool.map(lambda spec: stack_bytes(compiler.compile_kernel(spec, target)), specs)
    assert [(name, size, spec) for (spec, name), size in zip(specs.items(), sizes, strict=True) if size] == []


def test_a_spill_is_seen_on_nvidia(compiler):
    assert stack_bytes(compiler.compile_kernel(with_too_many_sums(cuda_types()[0]), "sm_80")) > 0


def spills_in(statistics):
    return {name: statistics[name] for name in ("Spilled SGPRs", "Spilled VGPRs", "Scratch size") if statistics[name]}


def test_no_hot_kernel_spills_on_amd():
    specs = hot_specs([_VulkanBackend])
    spills = map(spills_in, radv.statistics_of(list(specs)))
    assert [(name, each, spec) for (spec, name), each in zip(specs.items(), spills, strict=True) if each] == []


def test_a_spill_is_seen_on_amd():
    (statistics,) = radv.statistics_of([with_too_many_sums(_VulkanBackend)])
    assert spills_in(statistics)


LOAD, STORE, SHARED_LOAD = (rf"{access}\S*\.v4\.[bsuf]32" for access in ("ld.global", "st.global", "ld.shared"))
SHUFFLE = r"shfl\.sync\.bfly"
WIDENING, NARROWING = r"cvt\.f32\.f16", r"cvt\.rn\.f16\.f32"
# What the PTX has for every dtype, and besides for float16.
INSTRUCTIONS = {
    "map": ([LOAD, STORE], [WIDENING, NARROWING]),
    "chain": ([LOAD, STORE], [WIDENING, NARROWING]),
    "fold": ([SHUFFLE], [WIDENING]),
    "softmax": ([SHUFFLE], [WIDENING, NARROWING]),
    "norm": ([SHUFFLE], [WIDENING, NARROWING]),
    "matvec along k": ([LOAD, SHUFFLE], [WIDENING]),
    "matvec across k": ([LOAD, SHUFFLE], [WIDENING]),
    "quantized_matvec 4": ([LOAD, SHUFFLE], [WIDENING]),
    "attention 128": ([LOAD, SHARED_LOAD, SHUFFLE], [r"ld\.global\S*\.v2\.", WIDENING]),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_fast_instructions_are_there(compiler, name, dtype):
    spec, *_ = specs_of(cuda_types()[0], name, dtype)
    ptx, (always, for_halves) = compiler.compile_kernel(spec, "compute_80").decode(), INSTRUCTIONS[name]
    wanted = always + for_halves if dtype == "float16" else always
    assert [pattern for pattern in wanted if not re.search(pattern, ptx)] == []
