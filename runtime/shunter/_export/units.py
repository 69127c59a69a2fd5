"""The instruction sets that exported code has a path for."""

import platform

from shunter._codegen.loops import VectorUnit
from shunter._errors import ArgumentError

_AVX2 = "avx,avx2,fma"
PORTABLE = VectorUnit("portable", None, 16, 3, 1)
SSE2 = VectorUnit("sse2", None, 16, 3, 1)
AVX2 = VectorUnit("avx2", "x86_64", 32, 6, 1, _AVX2)
AVX512 = VectorUnit("avx512", "x86_64", 64, 12, 2, f"{_AVX2},avx512f,avx512dq,avx512bw,avx512vl")
NEON = VectorUnit("neon", "aarch64", 16, 6, 1)
# Narrowest first. Every processor of an architecture has its first.
UNITS = {"x86_64": (SSE2, AVX2, AVX512), "aarch64": (NEON,)}
_SPELLINGS = {"x86-64": "x86_64", "amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64", "arm": "aarch64"}


def parse_arch(arch: object) -> str:
    name = (platform.machine() if arch is None else str(arch)).lower()
    if (name := _SPELLINGS.get(name, name)) not in UNITS:
        raise ArgumentError(f"export: arch must be {' or '.join(UNITS)}, not {name!r:.80}")
    return name


def units_for(target: str, arch: str, isa: object) -> tuple[VectorUnit, ...]:
    is_source = target in ("c", "openmp", "rust")
    # Rust has AVX-512 only in its latest versions.
    units = tuple(unit for unit in UNITS[arch] if (target, unit) != ("rust", AVX512))
    if isa is None:
        return (PORTABLE, *(unit for unit in units if unit.arch)) if is_source else units
    choices = {unit.name: unit for unit in (*[PORTABLE] * is_source, *units)}
    if not isinstance(isa, str) or isa not in choices:
        raise ArgumentError(f"export: for {target} on {arch}, isa must be one of {', '.join(choices)}, not {isa!r:.80}")
    return (choices[isa],)
