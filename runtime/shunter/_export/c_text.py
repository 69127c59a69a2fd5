"""The C around the generated functions: the choice of a path, the entry points, the header and main."""

from shunter._codegen.c import PRELUDE, C
from shunter._export.bundle import CUT_SHORT, READ_FAILED, WRITE_FAILED, Bundle, escaped

_PARAMETERS = "const void *const *inputs, void *const *outputs"

_X86_LEVEL = """\
#if defined(__x86_64__)
typedef struct { u32 a, b, c, d; } Registers;
INLINE Registers cpuid(u32 leaf) {
  Registers r;
  __asm__ volatile("cpuid" : "=a"(r.a), "=b"(r.b), "=c"(r.c), "=d"(r.d) : "a"(leaf), "c"(0));
  return r;
}

// 1 for SSE2, 2 for AVX2 and 3 for AVX-512. XGETBV says which registers the operating system saves.
APART int widest_level(void) {
  const u32 fma_osxsave_avx_f16c = 0x38001000, avx2 = 0x20, avx512_f_dq_bw_vl = 0xc0030000;
  if (cpuid(0).a < 7 || (cpuid(1).c & fma_osxsave_avx_f16c) != fma_osxsave_avx_f16c) return 1;
  u32 saved, unused, extended = cpuid(7).b;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  if ((saved & 0x6) != 0x6 || !(extended & avx2)) return 1;
  return (saved & 0xe6) == 0xe6 && (extended & avx512_f_dq_bw_vl) == avx512_f_dq_bw_vl ? 3 : 2;
}
#endif
"""
_TESTS = {"avx2": "level >= 2", "avx512": "level >= 3", "neon": "1"}

_STDIO = """\
#include <stdio.h>
static isize receive(u8 *data, isize size) {
  const isize count = (isize)fread(data, 1, size, stdin);
  return count == 0 && ferror(stdin) ? -1 : count;
}
static isize send(int stream, const void *data, isize size) {
  FILE *file = stream == 1 ? stdout : stderr;
  const isize count = (isize)fwrite(data, 1, size, file);
  return fflush(file) == 0 ? count : -1;
}
"""


def _guarded(arch: str | None, text: str) -> str:
    return f"#if defined(__{arch}__)\n{text}\n#endif\n" if arch else text + "\n"


def functions(bundle: Bundle, weights: str, openmp: bool = False, declarations: str = "", level: str = "") -> str:
    """Up to run_widest. `weights` declares them, and `level` is where the answer of CPUID is kept, if not static."""
    first, *wider = bundle.programs
    parts = [PRELUDE, declarations, weights, first.render(C(openmp)), ""]
    parts += [_guarded(program.unit.arch, program.render(C(openmp))) for program in wider]
    arguments = "(u8 **)inputs, (u8 **)outputs, (u8 *)arena, (u8 *)weights"
    choices = [
        f"  if ({_TESTS[program.unit.name]}) return run_{program.unit.name}({arguments});" for program in wider[::-1]
    ]
    if wider and wider[0].unit.arch == "x86_64":
        parts.append(_X86_LEVEL)
        choices[:0] = [
            f"  int *const known = {level};" if level else "  static int known[1];",
            "  int level = __atomic_load_n(known, __ATOMIC_RELAXED);",
            "  if (level < 1 || level > 3) __atomic_store_n(known, level = widest_level(), __ATOMIC_RELAXED);",
        ]
    choice = _guarded(wider[0].unit.arch, "\n".join(choices)) if wider else ""
    parts.append(
        f"INLINE int run_widest({_PARAMETERS}, void *arena) {{\n"
        f"{choice}  return run_{first.unit.name}({arguments});\n}}"
    )
    return "\n".join(parts) + "\n\n"


def _static_arena(bundle: Bundle) -> str:
    return f"static u8 static_arena[{bundle.arena_bytes}] __attribute__((aligned(64)));\n"


def entry_points(bundle: Bundle) -> str:
    return f"""{_static_arena(bundle)}
int shunter_run_in({_PARAMETERS}, void *arena) {{ return run_widest(inputs, outputs, arena); }}
int shunter_run({_PARAMETERS}) {{ return run_widest(inputs, outputs, static_arena); }}
"""


def header(bundle: Bundle) -> str:
    sizes = [
        f"#define SHUNTER_{word}_{number}_BYTES {layout.nbytes}"
        for word, layouts in (("INPUT", bundle.inputs), ("OUTPUT", bundle.outputs))
        for number, layout in enumerate(layouts.values())
    ]
    return f"""{bundle.summary()}#pragma once

#define SHUNTER_INPUTS {len(bundle.inputs)}
#define SHUNTER_OUTPUTS {len(bundle.outputs)}
{chr(10).join(sizes)}
#define SHUNTER_ARENA_BYTES {bundle.arena_bytes}

#ifdef __cplusplus
extern "C" {{
#endif

int shunter_run({_PARAMETERS});
int shunter_run_in({_PARAMETERS}, void *arena);

#ifdef __cplusplus
}}
#endif
"""


def serve(bundle: Bundle, has_arena: bool = False) -> str:
    """The protocol, over `receive` and `send`. It gives the exit status."""
    count, inputs = len(bundle.buffers), len(bundle.inputs)
    faults = "".join(f'    if (fault == {fault}) FAIL("{message}");\n' for fault, message in bundle.faults.items())
    return f"""{"" if has_arena else _static_arena(bundle)}
static u8 buffers[{bundle.buffer_bytes}] __attribute__((aligned(64)));
static const u32 starts[] = {{{", ".join(str(start) for start, _ in bundle.buffers)}}};
static const u32 sizes[] = {{{", ".join(str(size) for _, size in bundle.buffers)}}};
#define FAIL(text) do {{ message = text "\\n"; length = sizeof text; goto failed; }} while (0)

static int serve(void) {{
  const char *message;
  int length;
  void *tensors[{count}];
  for (int n = 0; n < {count}; ++n) tensors[n] = buffers + starts[n];
  do {{
    int begun = 0;
    for (int n = 0; n < {inputs}; ++n) {{
      for (isize done = 0, count; done < (isize)sizes[n]; done += count, begun = 1) {{
        count = receive((u8 *)tensors[n] + done, sizes[n] - done);
        if (count < 0) FAIL("{READ_FAILED}");
        if (count == 0 && begun) FAIL("{CUT_SHORT}");
        if (count == 0) return 0;
      }}
    }}
    const int fault = run_widest((const void *const *)tensors, tensors + {inputs}, static_arena);
{faults}    for (int n = {inputs}; n < {count}; ++n) {{
      for (isize done = 0, count; done < (isize)sizes[n]; done += count) {{
        count = send(1, (u8 *)tensors[n] + done, sizes[n] - done);
        if (count <= 0) FAIL("{WRITE_FAILED}");
      }}
    }}
  }} while ({int(bundle.reads_input)});
  return 0;
failed:
  send(2, message, length);
  return 1;
}}
"""


def source(bundle: Bundle, openmp: bool) -> list[bytes]:
    declared = f"static const unsigned char weights[{bundle.weights.size + 1}] __attribute__((aligned(64)))"
    main = f"{_STDIO}{serve(bundle, has_arena=True)}\nint main(void) {{ return serve(); }}"
    code = functions(bundle, declared + ";\n", openmp) + entry_points(bundle)
    text = f'{bundle.summary()}\n{code}\n#ifdef SHUNTER_MAIN\n{main}\n#endif\n\n{declared} =\n"'
    return [text.encode(), *escaped(bundle.weights.block(), "\\{:03o}", b'"\n"'), b'";\n']
