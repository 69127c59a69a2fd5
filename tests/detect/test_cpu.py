import json
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import shunter
from shunter._detect import limits
from shunter._detect.cpu import Caches, count_cores, describe_arm, describe_x86, detect_cpu


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def bits(*positions):
    return sum(1 << position for position in positions)


def skylake_server(leaf, subleaf):
    ebx, edx, ecx = struct.unpack("<3I", b"GenuineIntel")
    if leaf == 4 and subleaf < 3:
        kind, level, ways, sets = [(1, 1, 8, 64), (2, 1, 8, 128), (3, 2, 16, 1024)][subleaf]
        return level << 5 | kind, (ways - 1) << 22 | 63, sets - 1, 0
    if (leaf, subleaf) == (7, 1):  # which it does not have
        return (bits(*range(32)),) * 4
    leaves = {
        0: (22, ebx, ecx, edx),
        1: (0, 0, bits(12, 19, 27, 28, 29), bits(26)),
        7: (0, bits(5, 16, 17, 30, 31), 0, 0),
    }
    return leaves.get(leaf, (0, 0, 0, 0))


@pytest.mark.parametrize(
    ("xcr0", "usable"),
    [(0xE7, ["sse2", "avx2", "avx512"]), (0x07, ["sse2", "avx2"]), (0x03, ["sse2"]), (0, ["sse2"])],
)
def test_a_set_is_usable_only_if_the_os_saves_its_registers(xcr0, usable):
    cpu = describe_x86(skylake_server, xcr0)
    assert [name for name in ("sse2", "avx2", "avx512", "neon") if not cpu.lacks(name)] == usable
    assert ("avx" in cpu.features) == ("avx2" in usable)
    assert cpu.lacks_byte_dots("avx2")
    assert cpu.lacks_byte_dots("avx512")
    assert (cpu.vendor, cpu.caches) == ("Intel", Caches(32 << 10, 1 << 20, 0))


@pytest.mark.parametrize(("vendor", "is_quick"), [(b"AuthenticAMD", True), (b"GenuineIntel", False)])
def test_the_l3_is_judged_by_the_vendor(vendor, is_quick):
    ebx, edx, ecx = struct.unpack("<3I", vendor)
    cpu = describe_x86(lambda leaf, subleaf: (0, 0, 0, 0) if leaf else (1, ebx, ecx, edx), 0)
    assert cpu.has_quick_l3 == is_quick


def test_arm_comes_from_the_kernel(tmp_path):
    cpu0 = "sys/devices/system/cpu/cpu0"
    files = {f"{cpu0}/regs/identification/midr_el1": "0x00000000413fd0c1"}
    for index, cache in enumerate([("Data", 1, "64K"), ("Instruction", 1, "32K"), ("Unified", 2, "1024K")]):
        files |= {
            f"{cpu0}/cache/index{index}/{name}": str(v)
            for name, v in zip(("type", "level", "size"), cache, strict=True)
        }
    cpu = describe_arm(bits(1, 10, 20), lay_out(tmp_path, files))
    assert (cpu.name, cpu.features) == ("Arm part 0xd0c", ("neon", "fma", "fp16", "dotprod"))
    assert cpu.caches == Caches(64 << 10, 1 << 20, 0)
    assert not cpu.lacks("neon")
    assert not cpu.lacks_byte_dots("neon")
    assert describe_arm(bits(1, 10), tmp_path).lacks_byte_dots("neon")


def test_this_processor_is_what_the_kernel_says():
    line = next(
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("flags", "Features"))
    )
    flags, features = set(line.split()), set(detect_cpu().features)
    if platform.machine() == "x86_64":
        names = {"sse2", "sse4.1", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"}
        names |= {"avx512_vnni", "avx_vnni"}
        assert features & names == {name for name in names if name.replace(".", "_") in flags}
        assert detect_cpu().caches.l1 == int(subprocess.check_output(["getconf", "LEVEL1_DCACHE_SIZE"]))
    else:
        assert ("neon" in features, "dotprod" in features) == ("asimd" in flags, "asimddp" in flags)


@pytest.mark.parametrize(
    ("files", "threads", "memory"),
    [
        (
            {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000", "sys/fs/cgroup/memory.max": "4096"},
            2,
            4096,
        ),
        (
            {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"},
            64,
            None,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "10000 100000"}, 1, None),
        (
            {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}
            | {"sys/fs/cgroup/pod/app/cpu.max": "800000 100000"},
            3,
            None,
        ),
        (
            {"proc/self/cgroup": "4:cpu,cpuacct:/docker/f00\n3:memory:/docker/f00"}
            | {
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            }
            | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "8192"},
            2,
            8192,
        ),
        (
            {"proc/self/cgroup": "1:cpu:/", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}
            | {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"},
            64,
            None,
        ),
        ({}, 64, None),
    ],
)
def test_control_groups_on_a_64_core_host(tmp_path, monkeypatch, files, threads, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    root = lay_out(tmp_path, files)
    assert limits.usable_threads(root) == threads
    assert limits.usable_memory_bytes(root) == (memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def test_sibling_threads_are_one_core(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(["0,2", "1,3", "0,2"])
    }
    assert count_cores(lay_out(tmp_path, siblings)) == 2


def test_threads_follow_affinity():
    script = (
        "import json, os, shunter; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "print(json.dumps(shunter.Runtime().devices()))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script]))["devices"][0]["threads"] == 1


def test_the_cpu_is_reported():
    with shunter.Runtime() as rt:
        cpu = rt.devices()["devices"][0]
    assert (cpu["id"], cpu["kind"], cpu["state"]) == ("cpu", "cpu", "ready")
    assert (
        cpu["simd_width"] == {"cpu/sse2": 128, "cpu/neon": 128, "cpu/avx2": 256, "cpu/avx512": 512}[cpu["backends"][-2]]
    )
    assert (cpu["backends"][0], cpu["backends"][-1]) == ("cpu/scalar", "cpu/blas")
