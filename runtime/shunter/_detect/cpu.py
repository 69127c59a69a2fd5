"""The processor: from CPUID and XCR0 on x86-64, from the kernel's capability bits on Arm."""

import platform
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shunter import _native
from shunter._detect.limits import ROOT, allowed_cpus, read_text

Cpuid = Callable[[int, int], Sequence[int]]

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM_STATE, _ZMM_STATE = 0x06, 0xE6
# name: leaf, register, bit, and the XCR0 bits without which the OS would not save the registers
_X86_FEATURES = {
    "sse2": (1, _EDX, 26, 0),
    "sse4.1": (1, _ECX, 19, 0),
    "avx": (1, _ECX, 28, _YMM_STATE),
    "avx2": (7, _EBX, 5, _YMM_STATE),
    "fma": (1, _ECX, 12, _YMM_STATE),
    "f16c": (1, _ECX, 29, _YMM_STATE),
    "avx512f": (7, _EBX, 16, _ZMM_STATE),
    "avx512dq": (7, _EBX, 17, _ZMM_STATE),
    "avx512bw": (7, _EBX, 30, _ZMM_STATE),
    "avx512vl": (7, _EBX, 31, _ZMM_STATE),
    "avx512_vnni": (7, _ECX, 11, _ZMM_STATE),
    "avx_vnni": (7, _EAX, 4, _YMM_STATE),
    "invariant_tsc": (0x80000007, _EDX, 8, 0),
}
_X86_SUBLEAVES = {"avx_vnni": 1}
_X86_VENDORS = {"GenuineIntel": "Intel", "AuthenticAMD": "AMD", "HygonGenuine": "Hygon"}
_ARM_FEATURE_BITS = {"fp16": 10, "dotprod": 20, "sve": 22}
_ARM_VENDORS = {0x41: "Arm", 0x46: "Fujitsu", 0x48: "HiSilicon", 0x4E: "NVIDIA", 0x51: "Qualcomm"}
_ARM_VENDORS |= {0x61: "Apple", 0x6D: "Microsoft", 0xC0: "Ampere"}

_AVX2 = {"avx", "avx2", "fma", "f16c"}
# What each set of kernels needs, narrowest first.
_NEEDS: dict[str, set[str]] = {
    "scalar": set(),
    "sse2": {"sse2"},
    "neon": {"neon"},
    "avx2": _AVX2,
    "avx512": _AVX2 | {"avx512f", "avx512dq", "avx512bw", "avx512vl"},
}
_BYTE_DOTS = {"neon": "dotprod", "avx2": "avx_vnni", "avx512": "avx512_vnni"}


@dataclass(frozen=True, slots=True)
class Caches:
    """Bytes of data cache at each level; 0 where there is none, or no way to tell."""

    l1: int = 0
    l2: int = 0
    l3: int = 0

    @classmethod
    def from_levels(cls, sizes: Iterable[tuple[int, int]]) -> "Caches":
        return cls(**{f"l{level}": size for level, size in sizes if 1 <= level <= 3})


@dataclass(frozen=True, slots=True)
class Cpu:
    name: str
    vendor: str
    features: tuple[str, ...]
    caches: Caches

    @property
    def has_quick_l3(self) -> bool:
        """Whether a core reads it about as fast as its L2. Across Intel's mesh it is nearer to memory's speed."""
        return self.vendor == "AMD"

    def lacks(self, instruction_set: str) -> list[str]:
        """The features that it would need to run that set's kernels."""
        return sorted(_NEEDS[instruction_set].difference(self.features))

    def lacks_byte_dots(self, instruction_set: str) -> bool:
        return instruction_set in _BYTE_DOTS and _BYTE_DOTS[instruction_set] not in self.features


@cache
def detect_cpu() -> Cpu:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return describe_x86(_native.cpuid, _native.xcr0())
    if machine in ("aarch64", "arm64"):
        return describe_arm(_native.arm_capabilities())
    return Cpu(machine, "unknown", (), _kernel_caches(ROOT))


def describe_x86(cpuid: Cpuid, xcr0: int, root: Path = ROOT) -> Cpu:
    def text(values: Iterable[int]) -> str:
        return b"".join(struct.pack("<I", value) for value in values).decode("ascii", "replace").strip("\0 ")

    def registers(leaf: int, subleaf: int) -> Sequence[int]:
        # Some processors do not answer with zeros past a leaf's last subleaf.
        return cpuid(leaf, subleaf) if subleaf <= cpuid(leaf, 0)[_EAX] else (0, 0, 0, 0)

    vendor = text(cpuid(0, 0)[register] for register in (_EBX, _EDX, _ECX))
    name = text(value for leaf in range(0x80000002, 0x80000005) for value in cpuid(leaf, 0))
    features = tuple(
        feature
        for feature, (leaf, register, bit, state) in _X86_FEATURES.items()
        if registers(leaf, _X86_SUBLEAVES.get(feature, 0))[register] >> bit & 1 and xcr0 & state == state
    )
    caches = _cpuid_caches(cpuid, 4) or _cpuid_caches(cpuid, 0x8000001D) or _kernel_caches(root)
    return Cpu(name or vendor, _X86_VENDORS.get(vendor, vendor), features, caches)


def describe_arm(capabilities: int, root: Path = ROOT) -> Cpu:
    midr = int(read_text(root / "sys/devices/system/cpu/cpu0/regs/identification/midr_el1") or "0", 16)
    vendor = _ARM_VENDORS.get(midr >> 24 & 0xFF, "Arm")
    name = f"{vendor} part {midr >> 4 & 0xFFF:#x}" if midr else "AArch64"
    extras = [feature for feature, bit in _ARM_FEATURE_BITS.items() if capabilities >> bit & 1]
    # NEON and its FMA are part of every AArch64 that runs Linux or macOS.
    return Cpu(name, vendor, ("neon", "fma", *extras), _kernel_caches(root))


def count_cores(root: Path = ROOT) -> int:
    """The physical cores among the CPUs that this process may run on."""
    folder = root / "sys/devices/system/cpu"
    return len({read_text(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed_cpus()})


def _cpuid_caches(cpuid: Cpuid, leaf: int) -> Caches | None:
    """Intel's leaf 4 and AMD's 0x8000001D have one layout."""
    sizes = []
    for subleaf in range(8):
        eax, ebx, sets, _ = cpuid(leaf, subleaf)
        if eax & 0x1F in (1, 3):  # data or unified
            ways, partitions, line = ebx >> 22, ebx >> 12 & 0x3FF, ebx & 0xFFF
            sizes.append((eax >> 5 & 7, (ways + 1) * (partitions + 1) * (line + 1) * (sets + 1)))
    return Caches.from_levels(sizes) if sizes else None


def _kernel_caches(root: Path) -> Caches:
    sizes = []
    for folder in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, kibibytes = read_text(folder / "level"), read_text(folder / "size").removesuffix("K")
        if read_text(folder / "type") != "Instruction" and level.isdigit() and kibibytes.isdigit():
            sizes.append((int(level), int(kibibytes) * 1024))
    return Caches.from_levels(sizes)
