"""Builds Shunter's kernels and thread pool for an exported file, and keeps the objects in the cache folder."""

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import platformdirs

from shunter._export.zig import zig
from shunter._formats.private_files import FILE_MODE, create_cache_folder

_SOURCES = Path(__file__).with_name("native_sources")
_BRIDGE = Path(__file__).with_name("bridge.cpp")
_FLAGS = ("-std=c++20", "-O3", "-g0", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-w")
# zig takes a processor's features in one word, and not as -mavx2.
_FEATURE = re.compile(r"-m(\w+)")


class KernelBuild(NamedTuple):
    name: str
    vector_bytes: int
    tile_rows: int
    tile_vectors: int
    flags: list[str]


@cache
def kernel_builds() -> dict[str, KernelBuild]:
    """As the runtime's own build has them."""
    recipe = (_SOURCES / "CMakeLists.txt").read_text()
    (shared,) = re.findall(r"target_compile_options\(kernels_\S+ PRIVATE\s+(-[^$]*)", recipe)
    builds = {}
    for name, size, rows, vectors, own in re.findall(r"(?m)^set\((\w+) (\d+) (\d+) (\d+)(.*)\)$", recipe):
        features = [match[1] for flag in own.split() if (match := _FEATURE.fullmatch(flag))]
        flags = [*shared.split(), *(flag for flag in own.split() if not _FEATURE.fullmatch(flag))]
        flags += [f"-mcpu={'+'.join(['baseline', *features])}"]
        values = {"NAME": f'"{name}"', "TABLE": f"kTable_{name}", "VECTOR_BYTES": size}
        values |= {"TILE_ROWS": rows, "TILE_VECTORS": vectors}
        flags += [f"-DSHUNTER_{key}={value}" for key, value in values.items()]
        builds[name] = KernelBuild(name, int(size), int(rows), int(vectors), flags)
    return builds


def link_native(
    folder: Path, target: str, arch: str, code: Path, sets: Sequence[str], cache_dir: Path | None, threads: int
) -> list[bytes]:
    triple = f"{arch}-linux-{'gnu' if target == 'shared' else 'musl'}"
    compiler = ("c++", "-target", triple, *_FLAGS, "-I", _SOURCES)
    files = sorted(file for part in ("kernels", "steps", "machine") for file in (_SOURCES / part).iterdir())
    digest = hashlib.sha256(repr((version("ziglang"), _FLAGS, kernel_builds())).encode())
    for file in (*files, _BRIDGE):
        digest.update(file.read_bytes())
    cache = cache_dir or platformdirs.user_cache_path("shunter")
    kept = cache / "export" / f"{triple}-{digest.hexdigest()[:16]}"

    def built(name: str, source: Path, flags: Sequence[str] = ("-mcpu=baseline",)) -> Path:
        ready, made = kept.absolute() / f"{name}.o", folder / f"{name}.o"
        # It is code that will run, so another user's is not taken.
        with suppress(OSError):
            if ready.stat().st_uid == os.geteuid():
                return ready
        zig(folder, *compiler, *flags, "-c", source, "-o", made)
        with suppress(OSError):
            create_cache_folder(cache, "export", kept.name)
            made.chmod(FILE_MODE)  # which its copy takes
            os.replace(shutil.copy(made, kept / f"{name}.{os.urandom(8).hex()}"), ready)
        return made

    tables = (_SOURCES / "kernels" / "tables.cpp.in").read_text()
    tables = tables.replace(
        "@SHUNTER_TABLE_DECLARATIONS@", "".join(f"extern const KernelTable kTable_{x};" for x in sets)
    )
    (folder / "tables.cpp").write_text(
        tables.replace("@SHUNTER_TABLE_ADDRESSES@", "".join(f"&kTable_{x}, " for x in sets))
    )
    with ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(built, x, _SOURCES / "kernels" / "table.cpp", kernel_builds()[x].flags) for x in sets]
        steps = [file for file in files if file.suffix == ".cpp" and file.parent.name == "steps"]
        jobs += [
            pool.submit(built, file.stem, file) for file in (*steps, _SOURCES / "machine/thread_pool.cpp", _BRIDGE)
        ]
        jobs.append(pool.submit(built, "-".join(["tables", *sets]), folder / "tables.cpp"))
        objects = [job.result() for job in jobs]
    kind = "-shared" if target == "shared" else "-static"
    zig(folder, "c++", "-target", triple, "-mcpu=baseline", "-O2", "-s", kind, code, *objects, "-o", "linked")
    return [(folder / "linked").read_bytes()]
