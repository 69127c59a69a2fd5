"""Builds exported pipelines and runs them."""

import importlib.util
import platform
import shutil
import subprocess

import numpy as np

from tests.drivers import missing

HOST = platform.machine()
OTHER = "aarch64" if HOST == "x86_64" else "x86_64"
BASELINE = "sse2" if HOST == "x86_64" else "neon"
_COMPILERS = {
    "c": ["cc", "-Wall", "-Werror", "-DSHUNTER_MAIN", "-lm"],
    "openmp": ["cc", "-Wall", "-Werror", "-DSHUNTER_MAIN", "-fopenmp", "-lm"],
    "rust": ["rustc", "--edition", "2021", "-Dwarnings", "--cfg", "shunter_main"],
}


def tool(name):
    return shutil.which(name) or missing("export", name)


def needs_zig():
    return importlib.util.find_spec("ziglang") or missing("export", "ziglang")


def build(pipeline, folder, target, flags=(), **options):
    """The command that runs it. `flags` are for the compiler of a source."""
    program = folder / f"{target}-program"
    if target in _COMPILERS:
        source = folder / ("pipeline.rs" if target == "rust" else "pipeline.c")
        pipeline.export(source, target, **options)
        compiler, *usual = _COMPILERS[target]
        subprocess.run([tool(compiler), source, *usual, *flags, "-o", program], check=True)
        return [program]
    needs_zig()
    pipeline.export(program, target, **options)
    return [program] if options.get("arch", HOST) == HOST else [tool(f"qemu-{OTHER}"), program]


def record(arrays):
    return b"".join(np.asarray(x, x.dtype.name).tobytes() for x in arrays)


def run(command, data):
    return subprocess.run(command, input=data, capture_output=True, timeout=120)


def answers(command, inputs, like):
    """Of one record that is sent twice, since the second finds the arena used. `like` has (dtype, shape) pairs."""
    data = record(inputs)
    done = run(command, data * 2)
    assert (done.returncode, done.stderr) == (0, b"")
    results, start = [], 0
    for dtype, shape in like:
        results.append(np.ndarray(shape, dtype, done.stdout, start))
        start += results[-1].nbytes
    assert done.stdout == done.stdout[:start] * (2 if data else 1)
    return results


def declared(arrays):
    return {f"x{number}": {"dtype": x.dtype.name, "shape": x.shape} for number, x in enumerate(arrays)}
