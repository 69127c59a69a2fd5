"""Programs, libraries and bare machine code. In pure mode nothing is linked in but the generated C."""

import struct
from collections.abc import Sequence
from pathlib import Path

from shunter._export import c_text
from shunter._export.bundle import Bundle
from shunter._export.memory import ALIGNMENT
from shunter._export.zig import zig

_SYSTEMS = {"pe": "windows-gnu", "macho": "macos"}
_FLAGS = (
    *("-O2", "-fno-unroll-loops", "-fno-math-errno", "-ffreestanding", "-fPIC", "-fno-stack-protector"),
    *("-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fno-ident"),
)

_LINUX = """\
#if defined(__x86_64__)
enum { READ = 0, WRITE = 1, EXIT = 231 };
INLINE isize system_call(isize number, isize a, const void *b, isize c) {
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
  return number;
}
#define ENTRY __attribute__((force_align_arg_pointer))
#else
enum { READ = 63, WRITE = 64, EXIT = 94 };
INLINE isize system_call(isize number, isize a, const void *b, isize c) {
  register isize x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = (isize)b, x2 __asm__("x2") = c;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}
#define ENTRY
#endif
INLINE isize receive(u8 *data, isize size) { return system_call(READ, 0, data, size); }
INLINE isize send(int stream, const void *data, isize size) { return system_call(WRITE, stream, data, size); }
"""
_WINDOWS = """\
__declspec(dllimport) void *GetStdHandle(int);
__declspec(dllimport) int ReadFile(void *, void *, u32, u32 *, void *);
__declspec(dllimport) int WriteFile(void *, const void *, u32, u32 *, void *);
__declspec(dllimport) u32 GetLastError(void);
__declspec(dllimport) void ExitProcess(u32);
enum { STANDARD_INPUT = -10, BROKEN_PIPE = 109 };
static isize receive(u8 *data, isize size) {
  u32 count;
  if (ReadFile(GetStdHandle(STANDARD_INPUT), data, size, &count, 0)) return count;
  return GetLastError() == BROKEN_PIPE ? 0 : -1;
}
static isize send(int stream, const void *data, isize size) {
  u32 count;
  return WriteFile(GetStdHandle(STANDARD_INPUT - stream), data, size, &count, 0) ? (isize)count : -1;
}
"""
_KERNEL32 = "LIBRARY kernel32.dll\nEXPORTS\nGetStdHandle\nReadFile\nWriteFile\nGetLastError\nExitProcess\n"
# macOS keeps its system calls private to libSystem.
_MACOS = """\
isize read(int, void *, isize), write(int, const void *, isize);
INLINE isize receive(u8 *data, isize size) { return read(0, data, size); }
INLINE isize send(int stream, const void *data, isize size) { return write(stream, data, size); }
"""
_MAIN = "int main(void) { return serve(); }\n"
_PROGRAMS = {
    "elf": (
        _LINUX,
        "ENTRY __attribute__((minsize)) void _start(void) {\n  for (;;) system_call(EXIT, serve(), 0, 0);\n}\n",
    ),
    "pe": (_WINDOWS, "void start(void) { ExitProcess(serve()); }\n"),
    "macho": (_MACOS, _MAIN),
}

# The headers, the code and the weights are one segment, with no padding between them.
_ELF_LAYOUT = """\
PHDRS { code PT_LOAD FILEHDR PHDRS FLAGS(5); zeros PT_LOAD FLAGS(6); stack PT_GNU_STACK FLAGS(6); }
SECTIONS {
  . = 0x400000 + SIZEOF_HEADERS;
  .text : { *(.text*) *(.rodata*) *(.weights) } :code
  . += 0x10000;
  .bss : { *(.bss*) } :zeros
  /DISCARD/ : { *(.comment) *(.note*) *(.eh_frame*) }
}
"""
_RAW_LAYOUT = """\
SECTIONS {
  .text 0 : { KEEP(*(.entry)) *(.text*) *(.rodata*) *(.weights) }
  /DISCARD/ : { *(.comment) *(.note*) *(.eh_frame*) *(.bss*) *(.data*) }
}
"""


def compile_object(folder: Path, bundle: Bundle, target: str, arch: str, declarations: str = "") -> Path:
    """With `declarations` of Shunter's kernels, it will be linked with a C library, which calls main."""
    (folder / "weights.bin").write_bytes(bundle.weights.block().data)
    weights = _included_weights(bundle, target)
    if target == "raw":
        # It may not write to itself, so what CPUID said is kept in the arena.
        text = c_text.functions(bundle, weights, level=f"(int *)((u8 *)arena + {bundle.arena_bytes})")
        text += f"""\
__attribute__((section(".entry"))) isize entry(const void *const *inputs, void *const *outputs, void *arena) {{
  return arena ? run_widest(inputs, outputs, arena) : {bundle.arena_bytes + ALIGNMENT};
}}
"""
    elif target == "shared":
        text = c_text.functions(bundle, weights, declarations=declarations) + c_text.entry_points(bundle)
    else:
        system, start = _PROGRAMS[target]
        text = c_text.functions(bundle, weights, declarations=declarations) + system + c_text.serve(bundle)
        text += _MAIN if declarations else start
    (folder / "pipeline.c").write_text(text)
    triple = f"{arch}-{_SYSTEMS.get(target, 'linux-musl')}"
    flags = [*_FLAGS, *["-mno-stack-arg-probe"] * (target == "pe")]
    zig(
        folder,
        "clang",
        f"--target={triple.replace('-', '-apple-' if target == 'macho' else '-unknown-', 1)}",
        *flags,
        "-c",
        "pipeline.c",
        "-o",
        "pipeline.o",
    )
    return folder / "pipeline.o"


def _included_weights(bundle: Bundle, target: str) -> str:
    if not bundle.weights.size:
        return "static u8 *const weights = 0;\n"
    section = {"pe": '.section .rdata,\\"dr\\"', "macho": ".const"}.get(target, '.section .weights,\\"a\\"')
    lines = (section, f".balign {ALIGNMENT}", "shunter_weights:", '.incbin \\"weights.bin\\"', ".text")
    hidden = "" if target == "pe" else ' __attribute__((visibility("hidden")))'
    assembly = "".join(f"{line}\\n" for line in lines)
    return f'__asm__("{assembly}");\nextern const u8 weights[] __asm__("shunter_weights"){hidden};\n'


def link_pure(folder: Path, target: str, arch: str, code: Path) -> Sequence[bytes]:
    if target == "pe":
        (folder / "kernel32.def").write_text(_KERNEL32)
        machine = "i386:x86-64" if arch == "x86_64" else "arm64"
        zig(folder, "dlltool", "-m", machine, "-d", "kernel32.def", "-l", "kernel32.lib")
        # The whole stack is committed, so no function has to probe it.
        options = ("/entry:start", "/subsystem:console", "/stack:1048576,1048576", "/Brepro", "/out:linked")
        zig(folder, "lld-link", *options, code, "kernel32.lib")
    elif target == "macho":
        options = ("-target", f"{arch}-macos", "-fno-compiler-rt", "-OReleaseSmall", "-femit-bin=linked")
        zig(folder, "build-exe", *options, "-lc", code)
    elif target == "shared":
        zig(folder, "ld.lld", "-shared", "--no-undefined", "-s", code, "-o", "linked")
    else:
        (folder / "layout.ld").write_text(_RAW_LAYOUT if target == "raw" else _ELF_LAYOUT)
        form = ("--oformat=binary", "-e", "entry") if target == "raw" else ()
        zig(folder, "ld.lld", "-static", "-s", "-T", "layout.ld", *form, code, "-o", "linked")
    linked = (folder / "linked").read_bytes()
    return _without_section_table(linked) if target == "elf" else [linked]


def _without_section_table(elf: bytes) -> list[bytes]:
    """Only linkers and debuggers read it. The first segment is all that is loaded from the file."""
    (segments,) = struct.unpack_from("<Q", elf, 32)
    (end,) = struct.unpack_from("<Q", elf, segments + 32)
    return [elf[:40], bytes(8), elf[48:58], bytes(6), elf[64:end]]
