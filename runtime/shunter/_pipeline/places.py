"""Places in Python's state, from which a value can be read again at each call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter, is_, itemgetter
from types import BuiltinMethodType, FunctionType
from typing import Any, TypeAlias

import numpy as np

from shunter._pipeline.names_written import ANYTHING, ITEMS
from shunter._pipeline.traced import Traced

MISSING: Any = object()
BY_VALUE = (int, float, complex, str, bytes, range, np.generic, np.dtype, type(None))
# A function, its positional arguments and its keywords.
Call: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Place:
    """It starts from the call, so that it keeps neither arguments nor `self` alive."""

    key: Hashable  # of the root
    root: Callable[[Call], Any]
    text: str
    attributes: tuple[str, ...] = ()
    is_argument: bool = False  # or an item of one; those have chosen the trace already
    is_a_guess: bool = False  # no code names it, so the function may only count in it
    write_root: Callable[[Call, Any], None] | None = None
    way_to_root: tuple[str, ...] = ()  # the variable, attributes and ITEMS that lead there

    def depends_on(self, names_written: set[str]) -> bool:
        return not names_written.isdisjoint((ANYTHING, *self.way_to_root, *self.attributes))

    def dot(self, attribute: str) -> Place:
        text = self.text if attribute.startswith("__") else f"{self.text}.{attribute}"
        return replace(self, text=text, attributes=(*self.attributes, attribute), is_argument=False)

    def then(self, step: Callable[[Any], Any], text: str, put: Callable[[Any, Any], None] | None = None) -> Place:
        """The place of `step(value)`, such as an item. `put(value, x)` writes x there."""
        read, key = self.reader(), (self.key, self.attributes, text)
        write = (lambda call, x: put(read(call), x)) if put else None
        way = (*self.way_to_root, *self.attributes, ITEMS)
        return Place(key, lambda call: step(read(call)), self.text + text, (), self.is_argument, False, write, way)

    def item(self, key: Hashable, text: str) -> Place:
        """A dict's is read with `get`, since a defaultdict would add the key."""
        return self.then(
            lambda of: of.get(key, MISSING) if isinstance(of, dict) else of[key],
            text,
            lambda of, x: _put_item(of, key, x),
        )

    def put_back(self, call: Call, value: Any) -> None:
        with suppress(AttributeError, LookupError, TypeError):  # It follows from other places, as a property does.
            if self.attributes:
                owner, name = replace(self, attributes=self.attributes[:-1]).reader()(call), self.attributes[-1]
                delattr(owner, name) if value is MISSING else setattr(owner, name, value)
            elif self.write_root:
                self.write_root(call, value)

    def reader(self) -> Callable[[Call], Any]:
        root = self.root
        get = attrgetter(".".join(self.attributes)) if self.attributes else None

        def read(call: Call) -> Any:
            try:
                return get(root(call)) if get else root(call)
            except Exception:  # the function may never reach it; if it does, it raises the same
                return MISSING

        return read


THE_FUNCTION = Place("function", itemgetter(0), "self")


def argument(at: int | str) -> Place:
    among = 1 if isinstance(at, int) else 2
    return Place(("argument", at), lambda call: call[among][at], str(at), is_argument=True)  # type: ignore[index]


def global_variable(namespace: dict[str, Any], name: str) -> Place:
    def write(call: Call, x: Any) -> None:
        _put_item(namespace, name, x)

    return Place((id(namespace), name), lambda call: namespace[name], name, write_root=write, way_to_root=(name,))


def fixed(value: Any, name: str) -> Place:
    return Place(id(value), lambda call: value, name)


def variables_of(function: FunctionType, args: list[Place], named: dict[str, Place]) -> dict[str, Place]:
    """Its closure's variables, and its parameters in a call with these arguments."""
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return (
        {name: _cell(cell, name) for name, cell in cells}
        | {name: fixed(value, name) for name, value in defaults.items()}
        | named
        | dict(zip(positional, args, strict=False))
    )


def _cell(cell: Any, name: str) -> Place:
    def write(call: Call, x: Any) -> None:
        delattr(cell, "cell_contents") if x is MISSING else setattr(cell, "cell_contents", x)

    return Place(id(cell), lambda call: cell.cell_contents, name, write_root=write, way_to_root=(name,))


def _put_item(container: Any, key: Hashable, x: Any) -> None:
    if x is MISSING:
        del container[key]
    else:
        container[key] = x


def is_same(a: Any, b: Any) -> bool:
    """Numbers, text and tuples count by value, and everything else by identity."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, float | complex | np.inexact):
        return repr(a) == repr(b)  # -0.0 equals 0.0, and NaN equals nothing
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(is_same, a, b)))
    # What an earlier trace left behind, as in `self.h = x @ w`, cannot be used, so one is as good as another.
    return isinstance(a, Traced) or (isinstance(a, (*BY_VALUE, BuiltinMethodType)) and bool(a == b))
