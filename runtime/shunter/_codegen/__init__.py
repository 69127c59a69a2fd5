"""GPU kernels as source text: one set in shaders/common, and a small dialect for each language.

Besides the preprocessor's, a source has four directives, each on a line of its own:
    include FILE;            a file of the language's folder, or else of shaders/common
    constant NAME = VALUE;   an integer that is chosen when the kernel is built, with its default
    shared DECLARATION;      memory of the workgroup
    instructions;            a constant CODE_n for each of a program's, and INSTRUCTIONS(X), which is each X(n, CODE_n)

The numbers of dtypes, ops and folds, and the formulas, are written in from their tables.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from pathlib import Path

from shunter._dtypes import DTYPES, FLOAT64, DType
from shunter._ops.elementwise import ELEMENTWISE
from shunter._ops.folds import Fold

SHADERS = Path(__file__).parent.parent / "_shaders"

_INCLUDE = re.compile(r"^include (\S+);$", re.MULTILINE)
_CONSTANT = re.compile(r"^constant (\w+) = (-?\d+);$", re.MULTILINE)
_SHARED = re.compile(r"^shared (.+;)$", re.MULTILINE)
_LITERAL = re.compile(r"\bK\((-?\d[\d.e+-]*)\)")


class Rescaled(Enum):
    """What fold.kernel has besides, for totals that may leave the range. Their last level gives the mean or norm."""

    QUOTIENT, NORM_OF_VALUES, NORM_OF_PARTS = auto(), auto(), auto()

    @property
    def next_level(self) -> "Rescaled":
        return Rescaled.NORM_OF_PARTS if self is Rescaled.NORM_OF_VALUES else self


FOLDS: tuple[Fold | Rescaled, ...] = (*Fold, *Rescaled)  # in the order of their numbers
_NEUTRALS = {0: "ZERO", 1: "ONE", math.inf: "HIGHEST", -math.inf: "LOWEST"}
COUNTS = len(DTYPES)  # in place of the dtype of a program's operand that counts

# By kernel name. GLSL's own division is too loose.
_FLOAT_FORMULAS = {
    name: formula for op in ELEMENTWISE if not op.needs_integers for name, formula in op.formulas.items()
} | {"divide": "quotient(a, b)"}
_INTEGER_FORMULAS = {name: x for op in ELEMENTWISE if not op.needs_floats for name, x in op.formulas.items()}
OPCODES = {name: n for n, name in enumerate(["copy", "constant", "count", *(_FLOAT_FORMULAS | _INTEGER_FORMULAS)])}
assert COUNTS < 2**4, "kernels have four bits for a dtype"
assert len(OPCODES) <= 2**6, "a program has six bits for an opcode"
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


CUDA = Dialect("cuda", "cu", "constexpr int {name} = {value};", "__shared__ {}", shared_in_kernel=True)
OPENCL = Dialect("opencl", "cl", "enum {{ {name} = {value} }};", "__local {}", shared_in_kernel=True)
GLSL = Dialect(
    "glsl",
    "comp",
    "layout(constant_id = {id}) const int {name} = {value};",
    "shared {}",
    shared_in_kernel=False,
    double_suffix="lf",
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
        "UNSIGNED": int(dtype.kind == "u"),
        "WIDE": int(dtype.itemsize == 8),
        "HAS_F64": int(dtype == FLOAT64 or source.stores_float64),
        "ONLY_MULTIPLIES": int(source.kernel in ("matmul", "matvec", "quantized_matvec", "attention")),
        "T": f"{dtype.kind}{8 * dtype.itemsize}",
        **_numbers(),
    }
    text = _CONSTANT.sub(
        lambda line: dialect.constant.format(id=ids[line[1]], name=line[1], value=int(chosen.get(line[1], line[2]))),
        _template(dialect, source.kernel, source.fused),
    )
    if dialect.shared_in_kernel:
        declarations = "".join(f"\n  {dialect.shared.format(declaration)}" for declaration in _SHARED.findall(text))
        text = _SHARED.sub("", text).replace("\nKERNEL {", "\nKERNEL {" + declarations)
    for word, cases in _case_lists().items():
        lines = (f"  if ({condition}) return {value};\n" for condition, value in cases.items())
        text = text.replace(f"  {word}\n", "".join(lines))
    if dialect.double_suffix and dtype == FLOAT64:
        text = _LITERAL.sub(rf"K(\g<1>{dialect.double_suffix})", text)
    # GLSL's version has to come before anything else.
    version, text = text.split("\n", 1) if text.startswith("#version") else ("", text)
    return "\n".join([version, *(f"#define {name} {value}" for name, value in defines.items()), text])


def as_word(bits: int) -> int:
    """The int32 that has the lowest 32 of these bits."""
    return (bits + 2**31) % 2**32 - 2**31


def opcode_constants(for_floats: Iterable[str], for_integers: Iterable[str]) -> dict[str, int]:
    """The constants of shaders/common/opcodes.h, for a build that has only these ops."""
    constants: dict[str, int] = {}
    for kind, kernels in (("FLOAT", for_floats), ("INTEGER", for_integers)):
        bits = sum({1 << OPCODES[kernel] for kernel in kernels})
        constants |= {f"{kind}_OPCODES_{n}": as_word(bits >> 32 * n) for n in range(2)}
    return constants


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


@cache
def _numbers() -> dict[str, int]:
    """Kernels tell an integer dtype by its size and sign. Any other needs code that names it."""
    dtypes, shared = dict(enumerate(DTYPES)), (SHADERS / "common" / "shared.h").read_text()
    for dtype in DTYPES:
        assert dtype.kind in "iu" or f"== {dtype.name.upper()}" in shared, f"shared.h cannot load and store {dtype}"
    return {
        **{dtype.name.upper(): n for n, dtype in dtypes.items()},
        "COUNTS": COUNTS,
        "FLOAT_DTYPES": sum((dtype.kind == "f") << n for n, dtype in dtypes.items()),
        "UNSIGNED_DTYPES": sum((dtype.kind == "u") << n for n, dtype in dtypes.items()),
        "SIZE_EXPONENTS": sum((1, 2, 4, 8).index(dtype.itemsize) << 2 * n for n, dtype in dtypes.items()),
        **{f"FOLD_{fold.name}": n for n, fold in enumerate(FOLDS)},
        "SQUARING_FOLDS": sum(fold.squares << FOLDS.index(fold) for fold in Fold),
        **{f"OPCODE_{name.upper()}": OPCODES[name] for name in ("constant", "count", "pow")},
        "MOST_INSTRUCTIONS": MOST_INSTRUCTIONS,
    }


@cache
def _case_lists() -> dict[str, dict[str, str]]:
    """Conditions and what each returns, by the word that stands for them in a source."""

    def by_opcode(kind: str, formulas: dict[str, str]) -> dict[str, str]:
        return {f"HAS_{kind}_OP({OPCODES[name]}) && opcode == {OPCODES[name]}": x for name, x in formulas.items()}

    integers = {
        name: _CALLED.sub(r"OF_I(\g<0>)", formula).replace("ZERO", "I_ZERO").replace("ONE", "I_ONE")
        for name, formula in (_INTEGER_FORMULAS | _EXACT).items()
    }
    folds = {f"fold == FOLD_{fold.name}": fold for fold in Fold}
    return {
        "FORMULAS": by_opcode("FLOAT", _FLOAT_FORMULAS),  # the map kernel's
        "FLOAT_FORMULAS": by_opcode("FLOAT", _FLOAT_FORMULAS | _EXACT),  # a program's
        "INTEGER_FORMULAS": by_opcode("INTEGER", integers),
        "FOLD_FORMULAS": {case: _FLOAT_FORMULAS[fold.combine] for case, fold in folds.items()},
        "FOLD_NEUTRALS": {case: _NEUTRALS[fold.neutral(FLOAT64).item()] for case, fold in folds.items()},
    }
