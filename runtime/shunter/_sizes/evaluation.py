"""The values of sizes in one call."""

import math
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from shunter._errors import LimitError, ShapeError
from shunter._sizes.expressions import Atom, Size

_LARGEST_VALUE = 2**256


def _broadcast(*sizes: int) -> int:
    if len(others := set(sizes) - {1}) > 1:
        raise ShapeError(f"the sizes {' and '.join(map(str, sorted(others)))} do not broadcast")
    return others.pop() if others else 1


# native/planning/formulas.h has the same.
FUNCTIONS: dict[str, Callable[..., int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "broadcast": _broadcast,
    "is_zero": lambda x: int(x == 0),
    "not_negative": lambda x: int(x >= 0),
    "group": lambda x: x,
}


def sizes_in(value: Any) -> Iterator[Size]:
    if isinstance(value, Size):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from sizes_in(item)


def atoms_in_order(sizes: Iterable[Size], known: Container[Any] = ()) -> list[Atom]:
    """Those that the sizes depend on, each after those in its arguments."""
    found: set[Atom] = set()
    waiting = list(sizes)
    while waiting:
        for atom in (atom for term in waiting.pop().terms for atom in term):
            if atom not in found and atom not in known:
                found.add(atom)
                waiting += sizes_in(atom.arguments)
    return sorted(found, key=lambda atom: atom.serial)


def names_in(value: Any) -> set[str]:
    return {atom.text for atom in atoms_in_order(sizes_in(value)) if not atom.arguments}


class Values:
    """Works sizes out from their names' values. `functions` may give other sizes in place of numbers."""

    def __init__(self, names: Mapping[str, int], functions: Mapping[str, Callable[..., int]] = FUNCTIONS) -> None:
        self.names, self._functions = names, functions
        self._atoms: dict[Atom, int] = {}
        self._sizes: dict[Size, int] = {}

    def fill(self, value: Any) -> Any:
        """Options or a shape with values in place of the sizes."""
        if isinstance(value, Size):
            if value not in self._sizes:
                for atom in atoms_in_order([value], self._atoms):
                    self._atoms[atom] = self._of_atom(atom)
                self._sizes[value] = self._of_terms(value)
            return self._sizes[value]
        if isinstance(value, tuple | list):
            items = [self.fill(item) for item in value]
            return getattr(type(value), "_make", type(value))(items)
        return value

    def _of_atom(self, atom: Atom) -> int:
        if not atom.arguments:
            return self.names[atom.text]
        arguments = [self._of_terms(x) if isinstance(x, Size) else x for x in atom.arguments]
        try:
            return self._functions[atom.function](*arguments)
        except ZeroDivisionError:
            raise ShapeError(f"the size {atom.text} divides by 0 in this call") from None

    def _of_terms(self, size: Size) -> int:
        value = sum(math.prod((self._atoms[atom] for atom in term), start=c) for term, c in size.terms.items())
        if not isinstance(value, Size) and not -_LARGEST_VALUE <= value <= _LARGEST_VALUE:
            raise LimitError(f"the size {size} is too large in this call")
        return value


def filled_in(value: Any, names: Mapping[str, int]) -> Any:
    return Values(names).fill(value)
