"""Writes the function of each op that has none written by hand, so that editors see its signature."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from shunter._ops import OPS
from shunter._ops.base import REQUIRED, Op, Option
from shunter._ops.views import View

FOLDER = Path(__file__).parent.parent / "runtime/shunter/_functions"
TARGET = FOLDER / "generated.py"
# At the top level, `trace` and `diagonal` would be taken for NumPy's, which have other axes.
ONLY_IN_LINALG = ("diagonal", "matrix_norm", "matrix_power", "trace", "vector_norm")
_TYPES = {
    "flag": "bool",
    "integer": "int",
    "integers": "Integers",
    "number": "float",
    "dtype": "DTypeLike",
    "word": "str",
}
_NESTED = ("pad_width", "axes", "padding")
_HEAD = '''"""`make functions` writes this file from the ops' definitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shunter._functions.calling import DTypeLike, Integers, Operand, apply
from shunter._ops import OPS
from shunter._tensor import Tensor
'''


def _parameter(op: Op, name: str, default: object) -> str:
    option = next((each for each in op.options if each.name == name), None)
    kind = _TYPES[option.kind] if option else "Operand"
    if option and option.words:
        kind += " | str"
    if name in _NESTED and not isinstance(op, View):
        kind += " | Sequence[Integers]" + " | str" * (name == "padding")
    if default is REQUIRED:
        return f"{name}: {kind}"
    return f"{name}: {kind}{' | None' * (default is None)} = {default!r}"


def _tuple(names: list[str] | tuple[str, ...]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


def _is_default(option: Option) -> str:
    if option.default is None:
        return f"{option.name} is None"
    if option.kind == "flag":
        return f"{option.name} is {option.default}"
    return f"type({option.name}) is {type(option.default).__name__} and {option.name} == {option.default!r}"


def _function(op: Op) -> str:
    parameters = [_parameter(op, name, default) for name, default in op.parameters().items()]
    out = "" if isinstance(op, View) else ", out"
    lines = [
        f"def {op.name}({', '.join(parameters)}{out and ', *, out: Any = None'}) -> Tensor:",
        f'"""{op.summary}"""',
    ]
    operands, options = _tuple(op.operands), [option.name for option in op.options]
    if len(op.optional_operands) == 1:
        operands += f" if {op.optional_operands[0]} is None else {_tuple(op.operands + op.optional_operands)}"
    elif op.optional_operands:
        lines += [f"operands: tuple[Any, ...] = {operands}", "present: tuple[str, ...] = ()"]
        for name in op.optional_operands:
            lines += [f"if {name} is not None:", f"    operands, present = (*operands, {name}), (*present, {name!r})"]
        operands, options = "operands", [*options, "present"]
    if op.plain is not op:
        own = [option.name for option in op.plain.options]
        unused = " and ".join(_is_default(option) for option in op.options if option.name not in own)
        lines += [f"if {unused}:", f"    return apply(OPS[{op.name!r}].plain, {operands}, {_tuple(own)}{out})"]
    return "\n    ".join([*lines, f"return apply(OPS[{op.name!r}], {operands}, {_tuple(options)}{out})"])


def source() -> str:
    modules = (ast.parse(path.read_text()) for path in FOLDER.glob("*.py") if path != TARGET)
    by_hand = {node.name for module in modules for node in module.body if isinstance(node, ast.FunctionDef)}
    names = sorted(OPS.keys() - by_hand, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(3), name))
    public = [name for name in names if name not in ONLY_IN_LINALG]
    text = "\n".join([_HEAD, f"__all__ = {public}", *(_function(OPS[name]) for name in names)])
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    TARGET.write_text(source())
