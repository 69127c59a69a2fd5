"""The CPUs and memory that affinity and control groups (v1 and v2) leave to this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def read_text(path: Path) -> str:
    """A kernel file's text; empty if it is absent or closed to us."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_threads(root: Path = ROOT) -> int:
    threads = len(allowed_cpus())
    for folder in _cgroup_folders("cpu", root):
        quota, _, period = read_text(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = read_text(folder / "cpu.cfs_quota_us"), read_text(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            threads = min(threads, math.ceil(int(quota) / int(period)))
    return max(1, threads)


def usable_memory_bytes(root: Path = ROOT) -> int:
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders("memory", root):
        limit = read_text(folder / "memory.max") or read_text(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            size = min(size, int(limit))
    return size


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Our group and all above it: any may set the limit, and a container sees its own group as the top one."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        path = PurePosixPath(group.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / mount / level
