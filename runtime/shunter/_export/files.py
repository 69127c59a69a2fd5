"""From a pipeline to the files of one target."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from shunter._dtypes import Array
from shunter._errors import ArgumentError, suggest
from shunter._execution.plans import Plans
from shunter._export import c_text, rust_text
from shunter._export.binaries import compile_object, link_pure
from shunter._export.bundle import SIGNATURE, Bundle
from shunter._export.freezing import freeze
from shunter._export.native_build import link_native
from shunter._export.native_calls import DECLARATION, NativeCalls
from shunter._export.program import Writers
from shunter._export.units import parse_arch, units_for
from shunter._export.zig import find_zig
from shunter._formats.files import save_pieces
from shunter._onnx import refuse_replacing_model

_SOURCES, _PROGRAMS = ("c", "openmp", "rust"), ("elf", "pe", "macho")
_TARGETS = (*_SOURCES, "shared", *_PROGRAMS, "raw")
_MODES = ("pure", "runtime", "hybrid")
_LINKED_WITH_KERNELS = ("elf", "shared")


def export(
    plans: Plans,
    refs: Sequence[Array],
    path: str | os.PathLike[str],
    target: str,
    shapes: object,
    arch: str | None,
    isa: str | None,
    mode: str,
) -> None:
    _check(path, target, mode)
    arch, host = parse_arch(arch), plans.engine.hardware.host
    units, is_pure = units_for(target, arch, isa), mode == "pure"
    writers = Writers() if is_pure else NativeCalls(host, units, mode == "hybrid")
    bundle = Bundle(freeze(plans, refs, shapes), units, writers)
    if target in _SOURCES:
        save_pieces(path, rust_text.source(bundle) if target == "rust" else c_text.source(bundle, target == "openmp"))
        return
    with tempfile.TemporaryDirectory(prefix="shunter-export-") as name:
        folder = Path(name)
        code = compile_object(folder, bundle, target, arch, "" if is_pure else DECLARATION)
        if is_pure:
            save_pieces(path, link_pure(folder, target, arch, code))
        else:
            sets, cache_dir = [unit.name for unit in units], plans.engine.options.cache_dir
            save_pieces(path, link_native(folder, target, arch, code, sets, cache_dir, host.threads))
    if target == "shared":
        save_pieces(Path(path).with_suffix(".h"), [c_text.header(bundle).encode()])
    if target in _PROGRAMS:
        permissions = os.stat(path).st_mode
        os.chmod(path, permissions | (permissions & 0o444) >> 2)


def _check(path: object, target: object, mode: object) -> None:
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise ArgumentError(f"export: {path!r:.80} is not a file's path")
    if os.fspath(path) == "-":
        raise ArgumentError("export: it cannot write to standard output; name a file")
    if os.fspath(path).endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
        raise ArgumentError(f"export: {os.fspath(path)} is a folder or a device; name a file")
    refuse_replacing_model(path)
    for word, value, choices in (("target", target, _TARGETS), ("mode", mode, _MODES)):
        if value not in choices:
            raise ArgumentError(f"export: there is no {word} {value!r:.80}; {suggest(str(value), choices)}")
    if mode != "pure" and target not in _LINKED_WITH_KERNELS:
        raise ArgumentError(f"export: {mode} mode links Shunter's kernels in, which only elf and shared can do")
    if target == "shared":
        _check_header(Path(path))
    if target not in _SOURCES:
        find_zig()


def _check_header(library: Path) -> None:
    """The user did not name the header, so it replaces only an exported one."""
    header, start = library.with_suffix(".h"), f"// {SIGNATURE}".encode()
    if header == library:
        raise ArgumentError("export: the library's header is written beside it, as .h; end the library's name in .so")
    if header.is_file():
        with header.open("rb") as file:
            if file.read(len(start)) == start:
                return
    if header.exists():
        raise ArgumentError(f"export: the library's header would replace {header}; move that, or rename the library")
