"""Every kernel compiles with the real NVRTC, to code that has the arguments and the resources that the host assumes."""

import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter._backends.gpu import attention
from shunter._backends.gpu.chain import Chain
from shunter._backends.gpu.device import MORE_BUFFERS, MORE_WORDS, WORDS
from shunter._backends.gpu.matmul import portable_tilings
from shunter._backends.gpu.sources import SOURCES
from shunter._backends.interface import DeviceError
from shunter._backends.planning import Operand
from shunter._codegen import OPCODES, SHADERS, KernelSpec, Source
from shunter._dtypes import DTYPES, FLOAT32, FLOAT64, INT8, INT32, INT64, bits_of
from shunter._ops.base import CONSTANT, CONVERT, Instruction
from tests.cuda.cubins import attributes_of, real_compiler, sections_of

TARGETS = ("sm_75", "sm_80", "sm_90")
COMPUTED_IN = (INT32, INT64, FLOAT32, FLOAT64)
_GROUP = (("GROUP", 256),)
_ALL_FLOAT32 = ("KNOWN_DTYPES", DTYPES.index(FLOAT32) * 0x1111)
_RESERVED_SHARED_BYTES = 1024  # from sm_90 on, the system's share is counted in the kernel's
_PARAMETER_INFO = 0x17


@pytest.fixture(scope="module")
def compiler():
    return real_compiler()


def parameters_of(cubin):
    """Each one's offset and size."""
    records = (struct.unpack_from("<HI", each, 6) for each in attributes_of(cubin, ".nv.info.run", _PARAMETER_INFO))
    return sorted((offset, bits >> 18) for offset, bits in records)


def compile_all(compiler, specs, target):
    with ThreadPoolExecutor(min(8, os.cpu_count())) as pool:
        cubins = list(pool.map(lambda spec: compiler.compile_kernel(spec, target), specs))
    for spec, cubin in zip(specs, cubins, strict=True):
        more = [(32 + 4 * WORDS, 8 * MORE_BUFFERS + 4 * MORE_WORDS)] * spec.source.fused
        assert parameters_of(cubin) == [(0, 8), (8, 8), (16, 8), (24, 8), (32, 4 * WORDS), *more], spec
    return cubins


def tiled_kernels():
    from shunter._backends.cuda.tiled import SGEMM_TILINGS, WMMA_TILINGS

    own = [(tiling, FLOAT32) for tiling in SGEMM_TILINGS + WMMA_TILINGS]
    return own + [(tiling, dtype) for dtype in COMPUTED_IN for tiling in portable_tilings(dtype)]


def other_sources():
    return [source for source in SOURCES if source.kernel not in ("matmul", "sgemm")]


def spec_of(source, constants=_GROUP):
    """A fused kernel gets the program x * y + 2, where y is int8."""
    if source.fused:
        dtype = source.computed_in
        program = (
            Instruction(CONVERT, (1,), dtype),
            Instruction("multiply", (0, 2), dtype),
            Instruction(CONSTANT, (), dtype, (bits_of(dtype.type(2)),)),
            Instruction("add", (3, 4), dtype),
        )
        chain = Chain(tuple(Operand(0, 0, each, (), ()) for each in (dtype, INT8)), program)
        constants += tuple(chain.fusion(dtype).constants.items())
    return KernelSpec(source, constants)


def test_no_kernel_is_left_out(compiler):
    files = [*SHADERS.glob("common/*.kernel"), *SHADERS.glob("cuda/*.cu")]
    compiled = {source.kernel for source in other_sources()} | {tiling.kernel for tiling, _ in tiled_kernels()}
    assert compiled == {file.stem for file in files} - {"prelude"}


@pytest.mark.parametrize("target", TARGETS)
def test_every_source_compiles_in_every_dtype(compiler, target):
    specialized = KernelSpec(Source("map", FLOAT32), (*_GROUP, _ALL_FLOAT32, ("KNOWN_OPCODE", OPCODES["add"])))
    compile_all(compiler, [specialized, *map(spec_of, other_sources())], target)


@pytest.mark.parametrize("target", TARGETS)
def test_every_tiling_compiles_within_the_shared_memory_that_it_states(compiler, target):
    kernels = tiled_kernels()
    specs = [KernelSpec(Source(tiling.kernel, dtype), tiling.constants) for tiling, dtype in kernels]
    for (tiling, _), cubin in zip(kernels, compile_all(compiler, specs, target), strict=True):
        size, _ = sections_of(cubin)[".nv.shared.run"]
        assert size - _RESERVED_SHARED_BYTES * (target == "sm_90") <= tiling.shared_bytes <= 48 << 10, tiling


def test_every_matmul_compiles_with_an_epilogue(compiler):
    smallest = {(tiling.kernel, dtype): tiling.constants for tiling, dtype in tiled_kernels()}
    sources = [source for source in SOURCES if source.fused and source.kernel in ("matmul", "sgemm")]
    compile_all(compiler, [spec_of(x, smallest[x.kernel, x.computed_in]) for x in sources], "sm_80")


def test_a_program_folds_to_its_own_arithmetic_and_is_not_contracted(compiler):
    ptx = compiler.compile_kernel(spec_of(Source("chain", FLOAT32, fused=True)), "compute_75").decode()
    assert re.findall(r"\b(?:add|sub|mul|div|fma|ex2)\.\S*f32", ptx) == ["mul.rn.f32", "add.rn.f32"]
    assert ".local" not in ptx


def test_attention_compiles_within_the_shared_memory_that_it_states(compiler):
    specs = [KernelSpec(Source("attention", FLOAT32), tuple(tiling.constants.items())) for tiling in attention.TILINGS]
    for tiling, cubin in zip(attention.TILINGS, compile_all(compiler, specs, "sm_80"), strict=True):
        assert sections_of(cubin)[".nv.shared.run"][0] <= tiling.shared_bytes(FLOAT32) <= 48 << 10, tiling


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_shape_of_matvec_compiles(compiler, target):
    shapes = [(*_GROUP, ("TILE_M", rows), ("TILE_N", columns)) for rows in (1, 2, 4, 8) for columns in (8, 32)]
    compile_all(compiler, [KernelSpec(Source("matvec", dtype), x) for dtype in COMPUTED_IN for x in shapes], target)


def ptx_of(compiler, kernel):
    return compiler.compile_kernel(KernelSpec(Source(kernel, FLOAT32), _GROUP), "compute_75").decode()


def test_only_wmma_uses_tensor_cores_and_it_sums_in_float32(compiler):
    assert "m16n16k16.f32.f32" in ptx_of(compiler, "wmma")
    sgemm = ptx_of(compiler, "sgemm")
    assert ("fma.rn.f32" in sgemm, "mma." in sgemm, ".ftz" in sgemm) == (True, False, False)


def test_division_and_roots_are_exact_and_keep_subnormals(compiler):
    text = 'extern "C" __global__ void run(float* x) { x[0] = sqrtf(x[1]) / x[2]; }'
    ptx = compiler.compile_text(text, "exact", "compute_75").decode()
    assert ("div.rn.f32" in ptx, "sqrt.rn.f32" in ptx, ".ftz" in ptx) == (True, True, False)


def test_a_card_that_is_newer_than_nvrtc_gets_ptx_and_an_older_one_nothing(compiler):
    assert (compiler.target_for(80), compiler.target_for(30)) == ("sm_80", None)
    assert compiler.target_for(990).startswith("compute_")


def test_a_compiler_error_is_a_device_error_that_quotes_it(compiler):
    with pytest.raises(DeviceError, match=r"could not compile broken.*nothing_here"):
        compiler.compile_text("__global__ void run() { nothing_here(); }", "broken", "sm_75")
