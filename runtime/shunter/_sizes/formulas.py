"""Sizes as a straight-line program, which native/planning/formulas.h runs for each new set of a call's sizes."""

from collections.abc import Iterable, Sequence

from shunter._native import FORMULA_FUNCTIONS
from shunter._sizes.evaluation import atoms_in_order
from shunter._sizes.expressions import Atom, Size

_OPCODES = {name: opcode for opcode, name in enumerate(FORMULA_FUNCTIONS)}
_PIECE = 2**62


class Formulas:
    """The first registers are the call's own sizes, which have these names."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {name: register for register, name in enumerate(names)}
        self._first = len(names)
        self._registers: dict[int | Atom, int] = {}
        self._instructions: dict[tuple[int, int, int], int] = {}

    @property
    def instructions(self) -> list[tuple[int, int, int]]:
        return list(self._instructions)

    def registers(self, sizes: Iterable[int]) -> list[int]:
        known = self._registers
        return [known[size] if size in known else self.register(size) for size in sizes]

    def register(self, size: int) -> int:
        """The one that will hold it."""
        if size not in self._registers:
            for atom in atoms_in_order([size], self._registers) if isinstance(size, Size) else ():
                self._registers[atom] = self._of_atom(atom)
            self._registers[size] = self._of_terms(size)
        return self._registers[size]

    def emit(self, function: str, a: int, b: int) -> int:
        return self._instructions.setdefault((_OPCODES[function], a, b), self._first + len(self._instructions))

    def _folded(self, function: str, registers: Sequence[int]) -> int:
        result = registers[0]
        for register in registers[1:]:
            result = self.emit(function, result, register)
        return result

    def _of_atom(self, atom: Atom) -> int:
        if not atom.arguments:
            return self._names[atom.text]
        arguments = [self._of_terms(x) for x in atom.arguments]
        if atom.function in ("is_zero", "not_negative"):
            return self.emit(atom.function, arguments[0], arguments[0])
        return self._folded(atom.function, arguments)

    def _of_terms(self, size: int) -> int:
        if not isinstance(size, Size):
            if -2 * _PIECE <= size < 2 * _PIECE:
                return self.emit("constant", int(size), 0)
            return self.emit("*", self._of_terms(_PIECE), self._of_terms(_PIECE))  # which overflows, as it should
        products = []
        for term, coefficient in size.terms.items():
            factors = [self._registers[atom] for atom in term]
            if coefficient != 1 or not factors:
                factors.append(self._of_terms(coefficient))
            products.append(self._folded("*", factors))
        return self._folded("+", products)
