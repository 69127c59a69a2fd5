"""The variables, attributes and items that a function's code reads, found in its bytecode."""

import dis
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

_ACTIONS = {
    "LOAD_GLOBAL": "global",
    "LOAD_DEREF": "local",
    "LOAD_FAST": "local",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "BINARY_OP": "operator",
    "BINARY_SUBSCR": "item",
    "STORE_SUBSCR": "store item",
    "MATCH_CLASS": "match",
    "COPY": "copy",
    "STORE_FAST": "store",
    "STORE_DEREF": "store",
    "STORE_GLOBAL": "store",
}


class Key(NamedTuple):
    value: int | str


class Write(Enum):
    """Ends the path of what is only written. That matters for a tensor, but not for a log or a count."""

    TO_IT = auto()  # `x[key] = v` or `x += 1`
    TO_AN_ITEM = auto()  # `x[key] += v`


Path: TypeAlias = tuple[str | Key | Write, ...]


class Name(NamedTuple):
    """`config.model["scale"]` has the variable `config`, an attribute and a key. `(a or b).scale` has no variable."""

    variable: str | None
    is_global: bool
    path: Path


class _Instruction(NamedTuple):
    action: str
    name: Any
    is_jumped_to: bool = False


@lru_cache(maxsize=1024)
def names_read(code: CodeType) -> tuple[Name, ...]:
    """Those of its lambdas, inner functions and comprehensions too."""
    names: list[Name] = []
    steps = list(_instructions(code))
    for at, step in enumerate(steps):
        if step.action in ("global", "local") and _only_counts(steps[at : at + 4]):
            names.append(Name(step.name, step.action == "global", (Write.TO_IT,)))
        elif step.action in ("global", "local"):
            names += _name(step.name, step.action == "global", steps, at + 1)
        elif step.action == "attribute" and (
            step.is_jumped_to or steps[at - 1].action not in ("global", "local", "attribute", "copy")
        ):
            names += _name(None, False, steps, at)
        elif step.action == "match":  # `case Config(scale=s)`
            names += (Name(None, False, (attribute,)) for attribute in steps[at - 1].name or ())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_read(constant)
    return tuple(dict.fromkeys(names))


def _name(variable: str | None, is_global: bool, steps: list[_Instruction], at: int) -> Iterator[Name]:
    """With the path that follows it from `at`."""
    path: list[str | Key] = []
    while True:
        step, following = steps[at], [each.action for each in steps[at + 1 : at + 3]]
        if step.action == "attribute":
            path.append(step.name)
            at += 1
        elif step.action == "constant" and following[:1] == ["item"] and isinstance(step.name, int | str):
            path.append(Key(step.name))
            at += 2
        else:
            break
    has_a_key = step.action in ("constant", "local", "global")
    if has_a_key and following[:1] == ["store item"]:
        yield Name(variable, is_global, (*path, Write.TO_IT))
    elif has_a_key and following == ["copy", "copy"]:
        yield Name(variable, is_global, (*path, Write.TO_AN_ITEM))
    else:
        yield Name(variable, is_global, tuple(path))
    if step.action == "copy" and following[:1] == ["attribute"]:  # `self.calls += 1`
        yield Name(variable, is_global, (*path, steps[at + 1].name, Write.TO_IT))


def _only_counts(steps: list[_Instruction]) -> bool:
    """`calls += 1` alone cannot change what the function returns."""
    actions = [step.action for step in steps[1:]]
    return actions == ["constant", "operator", "store"] and steps[3].name == steps[0].name


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """What each instruction does and to which name, in words that are the same for every version of Python."""
    for instruction in dis.get_instructions(code):
        opname = instruction.opname.replace("_BORROW", "").replace("_CHECK", "")
        if opname.count("_FAST") == 2:  # two instructions in one, such as STORE_FAST_LOAD_FAST
            halves = opname.replace("_FAST_", "_FAST ").split()
            yield from map(_Instruction, (_ACTIONS[half] for half in halves), instruction.argval)
        elif opname == "BINARY_OP" and instruction.argrepr == "[]":
            yield _Instruction("item", None)
        elif opname != "EXTENDED_ARG":
            yield _Instruction(_ACTIONS.get(opname, "other"), instruction.argval, instruction.is_jump_target)
