"""The variables and dotted attributes that a function's code reads, found in its bytecode."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_ACTIONS = {
    "LOAD_GLOBAL": "global",
    "LOAD_DEREF": "local",
    "LOAD_FAST": "local",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "BINARY_OP": "operator",
    "COPY": "copy",
    "STORE_FAST": "store",
    "STORE_DEREF": "store",
    "STORE_GLOBAL": "store",
}


class Name(NamedTuple):
    """`config.model.scale` has the variable `config` and two attributes. `(a or b).scale` has no variable."""

    variable: str | None
    is_global: bool
    attributes: tuple[str, ...]


class _Instruction(NamedTuple):
    action: str
    name: str
    is_jumped_to: bool = False


@lru_cache(maxsize=1024)
def names_read(code: CodeType) -> tuple[Name, ...]:
    """Those of its lambdas, inner functions and comprehensions too."""
    names = []
    steps = list(_instructions(code))
    for at, step in enumerate(steps):
        if step.action in ("global", "local") and not _only_counts(steps[at : at + 4]):
            names.append(Name(step.name, step.action == "global", _attributes(steps, at + 1)))
        # After a copy comes `self.calls += 1`, which only counts.
        elif step.action == "attribute" and (
            step.is_jumped_to or steps[at - 1].action not in ("global", "local", "attribute", "copy")
        ):
            names.append(Name(None, False, _attributes(steps, at)))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_read(constant)
    return tuple(dict.fromkeys(names))


def _attributes(steps: list[_Instruction], start: int) -> tuple[str, ...]:
    end = start
    while steps[end].action == "attribute":
        end += 1
    return tuple(step.name for step in steps[start:end])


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
        elif opname != "EXTENDED_ARG":
            yield _Instruction(_ACTIONS.get(opname, "other"), instruction.argval, instruction.is_jump_target)
