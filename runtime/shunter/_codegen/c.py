"""The loop language as C, for GCC and Clang. It needs no header and no library."""

import math
from collections.abc import Sequence

import numpy as np

from shunter._codegen.loops import FLOATS, INTEGERS, Syntax, VectorUnit, width_of

PRELUDE = """\
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "this code counts on exact rounding and on infinities; compile it without -Ofast, -ffast-math and their parts"
#endif

// Only an explicit fma joins a product and a sum, so that a fused group rounds as its ops would.
#if defined(__clang__)
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off", "no-trapping-math", "tree-vectorize", "vect-cost-model=dynamic")
#pragma GCC diagnostic ignored "-Wrestrict"  // only what is read is given twice
#endif
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-parameter"

// One arena holds values of every type in turn.
#define SCALAR(type, name) typedef type name __attribute__((may_alias))
SCALAR(__UINT8_TYPE__, u8);
SCALAR(__UINT16_TYPE__, u16);
SCALAR(__UINT32_TYPE__, u32);
SCALAR(__UINT64_TYPE__, u64);
SCALAR(__INT8_TYPE__, i8);
SCALAR(__INT16_TYPE__, i16);
SCALAR(__INT32_TYPE__, i32);
SCALAR(__INT64_TYPE__, i64);
SCALAR(float, f32);
SCALAR(double, f64);
typedef __PTRDIFF_TYPE__ isize;
#define INLINE static inline __attribute__((always_inline, unused))
#define APART static __attribute__((noinline))
#define SAME_BITS(from, to, x) (((union { from given; to seen; }){x}).seen)
"""
_NAMES = {"index": "isize", "bool": "_Bool", "": "void"}


def _spelled(kind: str) -> str:
    return _spelled(kind[1:]) + " *" if kind.startswith("*") else _NAMES.get(kind, kind)


def _target(unit: VectorUnit) -> str:
    return f'__attribute__((target("{unit.features}"))) ' if unit.features else ""


class C(Syntax):
    def __init__(self, openmp: bool) -> None:
        self._openmp = openmp

    def literal(self, number: float, kind: str) -> str:
        if kind not in FLOATS:
            text = f"({number + 1} - 1)" if number == -(2**63) else f"({number})" if number < 0 else str(number)
            return text if kind == "index" else self.cast(text + "u" * (number >= 2**63), kind)
        suffix = "f" * (kind == "f32")
        if math.isnan(number):
            return f'__builtin_nan{suffix}("")'
        size = abs(float(np.float32(number) if suffix else number))
        text = f"__builtin_inf{suffix}()" if math.isinf(size) else f"{size!r}{suffix}"
        return f"(-{text})" if number < 0 else text

    def arithmetic(self, a: str, symbol: str, b: str, kind: str) -> str:
        if kind in INTEGERS and symbol in ("+", "-", "*", "<<"):
            unsigned = "u64" if width_of(kind) == 8 else "u32"
            return self.cast(f"(({unsigned}){a} {symbol} ({unsigned}){b})", kind)
        return f"({a} {symbol} {b})"

    def cast(self, x: str, kind: str) -> str:
        return f"(({_spelled(kind)}){x})"

    def choice(self, condition: str, a: str, b: str) -> str:
        return f"({condition} ? {a} : {b})"

    def element(self, pointer: str, index: str) -> str:
        return f"{pointer}[{index}]"

    def intrinsic(self, name: str, kind: str, arguments: Sequence[str]) -> str:
        if name.endswith("bits"):
            kinds = (kind, f"i{kind[1:]}")[:: 1 if name == "bits" else -1]
            return f"SAME_BITS({', '.join([*kinds, *arguments])})"
        return f"__builtin_{name}{'f' * (kind == 'f32')}({', '.join(arguments)})"

    def declaration(self, name: str, kind: str, value: str) -> str:
        return f"{_spelled(kind)} {name} = {value};"

    def array(self, name: str, kind: str, count: int) -> str:
        return f"{_spelled(kind)} {name}[{count}] __attribute__((aligned(64)));"

    def loop(self, name: str, start: str, stop: str, step: str | None, shared: bool, has_fault: bool) -> list[str]:
        pragma = "#pragma omp parallel for" + " reduction(| : fault)" * has_fault
        head = f"for (isize {name} = {start}; {name} < {stop}; {name} += {step or 1}) {{"
        return [pragma, head] if shared and self._openmp else [head]

    def signature(
        self, name: str, parameters: Sequence[tuple[str, str]], result: str, unit: VectorUnit, inline: bool
    ) -> str:
        listed = ", ".join(f"{_spelled(kind)}{'restrict' * kind.startswith('*')} {each}" for each, kind in parameters)
        return f"{'INLINE' if inline else 'APART'} {_target(unit)}{_spelled(result)} {name}({listed})"

    def vectors(self, kind: str, name: str, unit: VectorUnit) -> str:
        size, inline = width_of(kind), f"INLINE {_target(unit)}"
        lanes, lane = unit.vector_bytes // size, kind.replace("i", "u")
        fma = "w += u * v;"
        if kind in FLOATS and unit.arch == "x86_64":
            fma = f'__asm__("vfmadd231p{"sd"[size == 8]} %2, %1, %0" : "+v"(w) : "v"(u), "v"(v));'
        elif kind in FLOATS and unit.arch == "aarch64":
            form = f"{lanes}{'sd'[size == 8]}"
            fma = f'__asm__("fmla %0.{form}, %1.{form}, %2.{form}" : "+w"(w) : "w"(u), "w"(v));'
        return f"""\
typedef {lane} {name} __attribute__((vector_size({unit.vector_bytes}), aligned({size}), may_alias));
{inline}{name} {name}_load({kind} *p) {{ return *({name} *)p; }}
{inline}void {name}_store({kind} *p, {name} v) {{ *({name} *)p = v; }}
{inline}{name} {name}_splat({lane} x) {{ return ({name}){{{", ".join("x" * lanes)}}}; }}
{inline}{name} {name}_add({name} u, {name} v) {{ return u + v; }}
{inline}{name} {name}_fma({name} u, {name} v, {name} w) {{ {fma} return w; }}"""
