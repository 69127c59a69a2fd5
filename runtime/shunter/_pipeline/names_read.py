"""The variables and dotted attributes that a function's code reads, found in its bytecode."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_MOST_ALIASES = 16  # `node = node.next`, written again and again, would double them each time


class Name(NamedTuple):
    """`config.model.scale` has the variable `config` and two attributes."""

    variable: str
    is_global: bool
    attributes: tuple[str, ...] = ()


@lru_cache(maxsize=1024)
def names_read(code: CodeType) -> tuple[Name, ...]:
    """Those of its inner functions and comprehensions too. After `c = self.config`, `c.t` is `self.config.t`."""
    names: list[Name] = []
    aliases: dict[str, list[Name]] = {}
    for name, stored_as in _loads(code):
        known = [] if name.is_global else aliases.get(name.variable, [])
        meanings = [name, *(each._replace(attributes=each.attributes + name.attributes) for each in known)]
        names += meanings
        if stored_as:
            aliases[stored_as] = list(dict.fromkeys([*aliases.get(stored_as, []), *meanings]))[:_MOST_ALIASES]
    return tuple(dict.fromkeys(names))


def _loads(code: CodeType) -> Iterator[tuple[Name, str | None]]:
    """Each name that is read, and the local variable that it goes straight into, if any."""
    steps = list(_instructions(code))
    for at, (action, variable) in enumerate(steps):
        if action not in ("global", "local") or _only_counts(steps[at : at + 4]):
            continue
        end = at + 1
        while steps[end][0] == "attribute":
            end += 1
        attributes = tuple(attribute for _, attribute in steps[at + 1 : end])
        yield Name(variable, action == "global", attributes), steps[end][1] if steps[end][0] == "store" else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loads(constant)


def _only_counts(steps: list[tuple[str, str]]) -> bool:
    """`calls += 1` alone cannot change what the function returns."""
    variable = steps[0][1]
    return [action for action, _ in steps[1:]] == ["constant", "operator", "store"] and steps[3][1] == variable


_ACTIONS = {
    "LOAD_GLOBAL": "global",
    "LOAD_DEREF": "local",
    "LOAD_FAST": "local",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "BINARY_OP": "operator",
    "STORE_FAST": "store",
    "STORE_DEREF": "store",
    "STORE_GLOBAL": "store",
}


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    """What each instruction does and to which name, in words that are the same for every version of Python."""
    for instruction in dis.get_instructions(code):
        opname = instruction.opname.replace("_BORROW", "").replace("_CHECK", "")
        if opname.count("_FAST") == 2:  # two instructions in one, such as STORE_FAST_LOAD_FAST
            halves = opname.replace("_FAST_", "_FAST ").split()
            yield from zip((_ACTIONS[half] for half in halves), instruction.argval, strict=True)
        elif opname != "EXTENDED_ARG":
            yield _ACTIONS.get(opname, "other"), instruction.argval
