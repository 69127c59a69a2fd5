"""The loop language as Rust. Every function is unsafe, since it works on raw pointers."""

import math
from collections.abc import Sequence

import numpy as np

from shunter._codegen.loops import FLOATS, INTEGERS, Syntax, VectorUnit, width_of

_WRAPPING = {"+": "wrapping_add", "-": "wrapping_sub", "*": "wrapping_mul"}


def _spelled(kind: str) -> str:
    return "*mut " + _spelled(kind[1:]) if kind.startswith("*") else {"index": "isize", "": "()"}.get(kind, kind)


class Rust(Syntax):
    def literal(self, number: float, kind: str) -> str:
        if kind in FLOATS and not math.isfinite(number):
            return f"{kind}::{'NAN' if math.isnan(number) else 'INFINITY' if number > 0 else 'NEG_INFINITY'}"
        if kind in FLOATS:
            number = float(np.float32(number) if kind == "f32" else number)
        return f"({number!r}{_spelled(kind)})" if number < 0 else f"{number!r}{_spelled(kind)}"

    def arithmetic(self, a: str, symbol: str, b: str, kind: str) -> str:
        if kind.startswith("*"):
            return f"{a}.wrapping_offset({b})"
        return f"{a}.{_WRAPPING[symbol]}({b})" if kind in INTEGERS and symbol in _WRAPPING else f"({a} {symbol} {b})"

    def cast(self, x: str, kind: str) -> str:
        return f"({x} as {_spelled(kind)})"

    def choice(self, condition: str, a: str, b: str) -> str:
        return f"(if {condition} {{ {a} }} else {{ {b} }})"

    def element(self, pointer: str, index: str) -> str:
        return f"(*{pointer}.offset({index}))"

    def intrinsic(self, name: str, kind: str, arguments: Sequence[str]) -> str:
        if name == "bits":
            return f"({kind}::to_bits({arguments[0]}) as i{kind[1:]})"
        if name == "from_bits":
            return f"{kind}::from_bits({arguments[0]} as u{kind[1:]})"
        return f"{kind}::{'mul_add' if name == 'fma' else name}({', '.join(arguments)})"

    def declaration(self, name: str, kind: str, value: str) -> str:
        return f"let mut {name}: {_spelled(kind)} = {value};"

    def array(self, name: str, kind: str, count: int) -> str:
        room = f"std::mem::MaybeUninit::<Aligned<[{_spelled(kind)}; {count}]>>::uninit()"
        return f"let mut {name} = {room}; let {name} = {name}.as_mut_ptr() as *mut {_spelled(kind)};"

    def loop(self, name: str, start: str, stop: str, step: str | None, shared: bool, has_fault: bool) -> list[str]:
        return [f"for {name} in ({start}..{stop}){f'.step_by({step} as usize)' if step else ''} {{"]

    def signature(
        self, name: str, parameters: Sequence[tuple[str, str]], result: str, unit: VectorUnit, inline: bool
    ) -> str:
        # What is inlined takes on its caller's features.
        features = f'#[target_feature(enable = "{unit.features}")] ' if unit.features and not inline else ""
        listed = ", ".join(f"mut {each}: {_spelled(kind)}" for each, kind in parameters)
        return (
            f"#[inline({'always' if inline else 'never'})] {features}unsafe fn {name}({listed}) -> {_spelled(result)}"
        )

    def vectors(self, kind: str, name: str, unit: VectorUnit) -> str:
        lanes, inline = unit.vector_bytes // width_of(kind), "#[inline(always)] unsafe fn"
        fma = self.arithmetic(self.arithmetic("u[#]", "*", "v[#]", kind), "+", "w[#]", kind)
        if kind in FLOATS and unit.has_fma:
            fma = "u[#].mul_add(v[#], w[#])"

        def each(pattern: str) -> str:
            return f"[{', '.join(pattern.replace('#', str(lane)) for lane in range(lanes))}]"

        return f"""\
type {name} = [{kind}; {lanes}];
{inline} {name}_load(p: *mut {kind}) -> {name} {{ *(p as *mut {name}) }}
{inline} {name}_store(p: *mut {kind}, v: {name}) {{ *(p as *mut {name}) = v; }}
{inline} {name}_splat(x: {kind}) -> {name} {{ [x; {lanes}] }}
{inline} {name}_add(u: {name}, v: {name}) -> {name} {{ {each(self.arithmetic("u[#]", "+", "v[#]", kind))} }}
{inline} {name}_fma(u: {name}, v: {name}, w: {name}) -> {name} {{ {each(fma)} }}"""
