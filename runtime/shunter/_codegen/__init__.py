"""GPU kernels as source text: one set in shaders/common, and a small dialect for each language.

Besides the preprocessor's, a source has four directives, each on a line of its own:
    include FILE;            a file of the language's folder, or else of shaders/common
    constant NAME = VALUE;   an integer that is chosen when the kernel is built, with its default
    shared DECLARATION;      memory of the workgroup
    instructions;            a constant CODE_n for each of a program's, and INSTRUCTIONS(X), which is each X(n, CODE_n)
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shunter._dtypes import FLOAT64, DType
from shunter._ops.elementwise import ELEMENTWISE

SHADERS = Path(__file__).parent.parent / "_shaders"

_INCLUDE = re.compile(r"^include (\S+);$", re.MULTILINE)
_CONSTANT = re.compile(r"^constant (\w+) = (-?\d+);$", re.MULTILINE)
_SHARED = re.compile(r"^shared (.+;)$", re.MULTILINE)
_LITERAL = re.compile(r"\bK\((-?\d[\d.e+-]*)\)")

# Kernel name: its formula, and whether that is for floats alone.
_FORMULAS = {
    "copy": ("a", False),
    "constant": ("value_of_bits(given)", False),
    "count": ("CAST(T, given + CAST(i64, position))", False),
} | {name: (formula, op.needs_floats) for op in ELEMENTWISE for name, formula in op.formulas.items()}
OPCODES = {name: opcode for opcode, name in enumerate(_FORMULAS)}
MOST_INSTRUCTIONS = 56
# In a program, so that no compiler joins the arithmetic of two instructions.
_EXACT = {
    "add": "exact_sum(a, b)",
    "subtract": "exact_sum(a, negated(b))",
    "multiply": "exact_product(a, b)",
    "negative": "negated(a)",
}
_CALLED = re.compile(r"\w+(?=\()")


@dataclass(frozen=True, slots=True)
class Dialect:
    folder: str
    suffix: str
    constant: str  # a pattern of id, name and value
    shared: str
    shared_in_kernel: bool
    double_suffix: str = ""  # for literals, where the prelude's K cannot add it
    formulas: tuple[tuple[str, str], ...] = ()  # its own, where the language's operator is too loose


CUDA = Dialect("cuda", "cu", "constexpr int {name} = {value};", "__shared__ {}", shared_in_kernel=True)
OPENCL = Dialect("opencl", "cl", "enum {{ {name} = {value} }};", "__local {}", shared_in_kernel=True)
GLSL = Dialect(
    "glsl",
    "comp",
    "layout(constant_id = {id}) const int {name} = {value};",
    "shared {}",
    shared_in_kernel=False,
    double_suffix="lf",
    formulas=(("divide", "quotient(a, b)"),),
)


@dataclass(frozen=True, slots=True)
class Source:
    """A kernel before its constants are chosen: what Vulkan compiles ahead of time."""

    kernel: str
    computed_in: DType
    stores_float64: bool = False  # while it computes in something else
    fused: bool = False  # whether it has a program; see shaders/common/program.h

    @property
    def name(self) -> str:
        return f"{self.kernel}-{self.computed_in}" + "-to-float64" * self.stores_float64 + "-fused" * self.fused


@dataclass(frozen=True, slots=True)
class KernelSpec:
    source: Source
    constants: tuple[tuple[str, int], ...]

    @property
    def group_size(self) -> int:
        return dict(self.constants)["GROUP"]


def render(dialect: Dialect, source: Source, constants: tuple[tuple[str, int], ...] = ()) -> str:
    """A constant that is not given has its default."""
    dtype, chosen, ids = source.computed_in, dict(constants), constant_ids(dialect, source)
    defines = {
        "FLOATING": int(dtype.kind == "f"),
        "WIDE": int(dtype.itemsize == 8),
        "HAS_F64": int(dtype == FLOAT64 or source.stores_float64),
        "T": f"{dtype.kind}{8 * dtype.itemsize}",
        "OPCODE_POW": OPCODES["pow"],
    }
    if source.fused:
        defines |= {"OPCODE_CONSTANT": OPCODES["constant"], "MOST_INSTRUCTIONS": MOST_INSTRUCTIONS}
    text = _CONSTANT.sub(
        lambda line: dialect.constant.format(id=ids[line[1]], name=line[1], value=int(chosen.get(line[1], line[2]))),
        _template(dialect, source.kernel, source.fused),
    )
    if dialect.shared_in_kernel:
        declarations = "".join(f"\n  {dialect.shared.format(declaration)}" for declaration in _SHARED.findall(text))
        text = _SHARED.sub("", text).replace("\nKERNEL {", "\nKERNEL {" + declarations)
    for name, formulas in _formula_lists(dialect, dtype).items():
        lines = (f"  if (opcode == {OPCODES[op]}) return {formula};\n" for op, formula in formulas.items())
        text = text.replace(f"  {name}\n", "".join(lines))
    if dialect.double_suffix and dtype == FLOAT64:
        text = _LITERAL.sub(rf"K(\g<1>{dialect.double_suffix})", text)
    # GLSL's version has to come before anything else.
    version, text = text.split("\n", 1) if text.startswith("#version") else ("", text)
    return "\n".join([version, *(f"#define {name} {value}" for name, value in defines.items()), text])


def constant_ids(dialect: Dialect, source: Source) -> dict[str, int]:
    """The kernel's constants, numbered as Vulkan's specialization knows them. GROUP is 0."""
    constants = _CONSTANT.findall(_template(dialect, source.kernel, source.fused))
    return {name: number for number, (name, _) in enumerate(constants)}


@cache
def _template(dialect: Dialect, kernel: str, fused: bool) -> str:
    """A language's own kernel of that name, if it has one; else the common one."""
    own = SHADERS / dialect.folder / f"{kernel}.{dialect.suffix}"
    parts = [
        SHADERS / dialect.folder / f"prelude.{dialect.suffix}",
        SHADERS / "common" / "shared.h",
        *[SHADERS / "common" / "program.h"] * fused,
        own if own.exists() else SHADERS / "common" / f"{kernel}.kernel",
    ]
    text = _with_includes(dialect, "\n".join(part.read_text() for part in parts))
    numbers = range(MOST_INSTRUCTIONS)
    codes = "".join(f"constant CODE_{n} = 0;\n" for n in numbers)
    each = " ".join(f"X({n}, CODE_{n})" for n in numbers)
    return text.replace("\ninstructions;\n", f"\n{codes}#define INSTRUCTIONS(X) {each}\n")


def _with_includes(dialect: Dialect, text: str) -> str:
    def included(line: re.Match[str]) -> str:
        own = SHADERS / dialect.folder / line[1]
        return _with_includes(dialect, (own if own.exists() else SHADERS / "common" / line[1]).read_text())

    return _INCLUDE.sub(included, text)


def _formula_lists(dialect: Dialect, dtype: DType) -> dict[str, dict[str, str]]:
    """By the word that stands for them in a source: the map kernel's, and a program's for floats and for integers."""
    floats = {name: formula for name, (formula, _) in _FORMULAS.items()} | dict(dialect.formulas)
    integers = {name: formula for name, (formula, needs_floats) in _FORMULAS.items() if not needs_floats}

    def in_a_program(formulas: dict[str, str]) -> dict[str, str]:
        return {name: formula for name, formula in (formulas | _EXACT).items() if name not in ("constant", "count")}

    return {
        "FORMULAS": floats if dtype.kind == "f" else integers,
        "FLOAT_FORMULAS": in_a_program(floats),
        "INTEGER_FORMULAS": {
            name: _CALLED.sub(r"OF_I(\g<0>)", formula).replace("ZERO", "CAST(I, 0)").replace("ONE", "CAST(I, 1)")
            for name, formula in in_a_program(integers).items()
        },
    }
