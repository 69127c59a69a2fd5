"""The kernels, compiled ahead of time so that users need no compiler. Run as a program, this compiles them again."""

import gzip
import hashlib
import json
import struct
import subprocess
import tempfile
from pathlib import Path

from shunter._backends.gpu.sources import SOURCES
from shunter._backends.interface import DeviceError
from shunter._codegen import GLSL, SHADERS, Source, render

FOLDER = SHADERS / "spirv"
MANIFEST = FOLDER / "sources.json"  # the compiler's version, and the digest of each module's text


def path_of(source: Source) -> Path:
    return FOLDER / f"{source.name}.spv.gz"


def load(source: Source) -> list[int]:
    try:
        code = gzip.decompress(path_of(source).read_bytes())
    except OSError as error:
        raise DeviceError(f"the kernel {source.name} cannot be read ({error.strerror}); reinstall shunter") from None
    return list(struct.unpack(f"<{len(code) // 4}I", code))


def digest_of(source: Source) -> str:
    return hashlib.sha256(render(GLSL, source).encode()).hexdigest()


def compile_source(source: Source) -> bytes:
    """Not optimized: every driver does that itself, once the constants are known."""
    with tempfile.TemporaryDirectory() as folder:
        glsl, module = Path(folder, f"{source.name}.comp"), Path(folder, "module.spv")
        glsl.write_text(render(GLSL, source))
        command = ["glslangValidator", "--quiet", "--target-env", "vulkan1.1", "-g0", "-o", str(module), str(glsl)]
        subprocess.run(command, check=True)
        return module.read_bytes()


def compiler_version() -> str:
    return subprocess.check_output(["glslangValidator", "--version"], text=True).splitlines()[0].split(":")[-1].strip()


def write_all() -> None:
    for source in SOURCES:
        path_of(source).write_bytes(gzip.compress(compile_source(source), mtime=0))
    for stale in set(FOLDER.glob("*.spv.gz")) - set(map(path_of, SOURCES)):
        stale.unlink()
    manifest = {"glslang": compiler_version(), "sources": {source.name: digest_of(source) for source in SOURCES}}
    MANIFEST.write_text(json.dumps(manifest, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    write_all()
