"""What the suite expects of each backend. A new backend needs one row in TRAITS."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatch


@dataclass(frozen=True)
class Traits:
    # Given an op's name, and the names of its operands' dtypes and of its results'. What it lacks, it must refuse.
    has: Callable[[str, set[str], set[str]], bool] = lambda op, operands, results: True
    # Larger cases are left out: elements of one tensor, and multiply-adds of one matmul.
    most_elements: int = 2**32
    most_multiply_adds: int = 2**27
    # A tile is worked out whole, however little of it is wanted. Variants that take more are not forced.
    most_padded_multiply_adds: float = math.inf
    # Whether its plans follow the host's threads and caches, so that it is also run with others.
    plans_for_host: bool = False
    # Whether, though it has only matmul, it takes a fused group whose matmul it has.
    has_matmul_groups: bool = False


_SIMD = Traits(plans_for_host=True)
_EMULATED = replace(_SIMD, most_elements=2**18, most_multiply_adds=2**21)
_INSTRUMENTED = replace(_SIMD, most_elements=2**20, most_multiply_adds=2**23)
_SOFTWARE_GPU = Traits(most_elements=2**20, most_multiply_adds=2**22, most_padded_multiply_adds=2**23)

# By a pattern for the backend's name.
TRAITS = {
    "cpu/scalar": _SIMD,
    "cpu/sse2": _SIMD,
    "cpu/avx2": _SIMD,
    "cpu/avx512": _SIMD,
    "cpu/neon": _SIMD,
    "cpu/blas": Traits(
        has=lambda op, operands, results: op == "matmul" and operands | results in ({"float32"}, {"float64"})
    ),
    "cuda:*/tiled": Traits(),
    "cuda:*/wmma": Traits(
        has=lambda op, operands, results: (
            op == "matmul" and operands == {"float16"} and results <= {"float16", "float32"}
        ),
        has_matmul_groups=True,
    ),
    "cuda:*/cublas": Traits(
        has=lambda op, operands, results: op == "matmul" and results <= {"float16", "float32", "float64"},
        has_matmul_groups=True,
    ),
    "vulkan:*/tiled": _SOFTWARE_GPU,
    "opencl:*/tiled": _SOFTWARE_GPU,
    # The builds of tests/native.
    "cpu/asan-*": _INSTRUMENTED,
    "cpu/tsan-*": _EMULATED,
    "cpu/neon-*": _EMULATED,
    "cpu/sse2-*": _EMULATED,
    "cpu/clang-*": _INSTRUMENTED,
}


def traits_of(backend):
    matches = [traits for pattern, traits in TRAITS.items() if fnmatch(backend, pattern)]
    assert len(matches) == 1, f"{backend} needs exactly one row in TRAITS"
    return matches[0]


def on_the_cuda_shim(traits):
    return replace(traits, most_elements=2**18, most_multiply_adds=2**21)
