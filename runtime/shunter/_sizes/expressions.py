"""A size as a polynomial in atoms: names, and functions such as min whose arguments are sizes again.

Both are interned, so two that are written alike are one object. Each knows its bounds, which is how most questions
about it are answered. Nothing here recurses far, since a graph can nest sizes thousands deep.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

LONGEST_TEXT = 1000
TOO_LONG = "\N{HORIZONTAL ELLIPSIS}"  # stands for an atom with a longer text
# A product with more terms, factors or digits than these is not multiplied out.
_MOST_TERMS, _MOST_FACTORS, _LARGEST_NUMBER = 64, 32, 2**62
_PROOF_DEPTH = 3
_ANY_SIZE = (0, math.inf)

Term: TypeAlias = tuple["Atom", ...]
Bounds: TypeAlias = tuple[float, float]
_Made = TypeVar("_Made")
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()
# Says whether a size is other than 0, where that depends on the call. See cases.py.
decider: ContextVar[Callable[[Size], bool]] = ContextVar("shunter_decider")
_interning = threading.RLock()

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


class Atom:
    """`function` is "name", or "unnamed" for an input's size that was given as -1, or else a key of FUNCTIONS."""

    __slots__ = ("__weakref__", "arguments", "bounds", "function", "serial", "text")

    def __init__(self, function: str, arguments: tuple[int, ...], text: str, bounds: Bounds) -> None:
        self.function, self.arguments, self.bounds = function, arguments, _clamped(bounds)
        self.text = text if len(text) <= LONGEST_TEXT else TOO_LONG
        self.serial = next(_serials)  # later than those of its arguments


class Size(_Number):
    """`terms` has each product of atoms with its coefficient. The product of none is the constant."""

    __slots__ = ("__weakref__", "atom", "bounds", "terms")
    __array_ufunc__ = None

    def __init__(self, terms: Mapping[Term, int]) -> None:
        self.terms = terms
        (term, coefficient), *others = terms.items()
        self.atom = term[0] if not others and coefficient == 1 and len(term) == 1 else None  # if it is nothing but that
        lows, highs = zip(*map(_term_bounds, terms, terms.values()), strict=True)
        self.bounds = _clamped((sum(lows), sum(highs)))

    def __repr__(self) -> str:
        if self.atom and not self.atom.arguments:
            return self.atom.text
        text = ""
        for term, coefficient in sorted(self.terms.items(), key=_reading_order):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not term) + [atom.text for atom in term]
            sign = "-" if coefficient < 0 else "+"
            text += (f" {sign} " if text else sign.strip("+")) + " * ".join(factors)
        return text[1:-1] if self.atom and text.startswith("(") else text

    def __bool__(self) -> bool:
        return self.bounds[0] > 0 or self.bounds[1] < 0 or decider.get()(self)

    def __add__(self, other: int) -> int:
        return _sum(self, other, 1)

    def __sub__(self, other: int) -> int:
        return _sum(self, other, -1)

    def __rsub__(self, other: int) -> int:
        return _sum(other, self, -1)

    def __neg__(self) -> int:
        return _sum(0, self, -1)

    def __mul__(self, other: int) -> int:
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> int:
        return _remainder(self, other)

    def __rmod__(self, other: int) -> int:
        return _remainder(other, self)

    def __ge__(self, other: int) -> Any:
        return _not_negative(self - other)

    def __gt__(self, other: int) -> Any:
        return _not_negative(self - other - 1)

    def __le__(self, other: int) -> Any:
        return _not_negative(other - self)

    def __lt__(self, other: int) -> Any:
        return _not_negative(other - self - 1)


@lru_cache(maxsize=1024)
def named(name: str, is_unnamed: bool = False, may_be_negative: bool = False) -> Size:
    kind, bounds = "unnamed" if is_unnamed else "name", (-math.inf if may_be_negative else 0, math.inf)
    return _alone(_intern((kind, name, bounds), lambda: Atom(kind, (), name, bounds)))


def is_certain(condition: int) -> bool:
    """Whether it holds in every call. Comparisons are simplified as they are made, so such a one is no Size."""
    return not isinstance(condition, Size) and bool(condition)


@lru_cache(maxsize=4096, typed=True)
def equal(a: int, b: int) -> int:
    difference = a - b
    if not isinstance(difference, Size):
        return difference == 0
    if difference.bounds[0] > 0 or difference.bounds[1] < 0:
        return False
    if next(iter(difference.terms.values())) < 0:
        difference = -difference
    return _applied("is_zero", (difference,), "({} == {})".format(*_sides(difference)), (0, 1))


def choose(condition: int, if_true: int, if_false: int) -> int:
    return if_false + condition * (if_true - if_false)


def maximum(*sizes: int) -> int:
    return _extreme("max", 1, sizes) if any(isinstance(x, Size) for x in sizes) else max(sizes)


def minimum(*sizes: int) -> int:
    return _extreme("min", -1, sizes) if any(isinstance(x, Size) for x in sizes) else min(sizes)


def broadcast(*sizes: int) -> int:
    """The one that is not 1, given that they broadcast."""
    others = {part for x in sizes for part in _arguments_if("broadcast", x)} - {1}
    numbers = [x for x in others if not isinstance(x, Size)]
    if numbers or len(others) < 2:
        return min(numbers or others, default=1)
    lows, highs = zip(*map(_bounds, others), strict=True)
    return _call("broadcast", others, (min(0, *lows), max(highs)))  # An expression in a pipeline may be negative.


def exact_quotient(a: int, b: int) -> int | None:
    """a / b, if every term of a has b as a factor."""
    if not isinstance(a, Size) and not isinstance(b, Size):
        return a // b if b and a % b == 0 else None
    if len(divisor := _terms(b)) != 1:
        return _quotient_by_sum(a, b)
    ((factors, scale),), quotient = divisor.items(), {}
    for term, coefficient in _terms(a).items():
        if (rest := _without(term, factors)) is None or coefficient % scale:
            return None
        quotient[rest] = coefficient // scale
    return _polynomial(quotient)


def _quotient_by_sum(a: int, b: int) -> int | None:
    """Long division, by the terms of the highest degree."""

    def leading(x: int) -> int:
        return _polynomial(dict([max(_terms(x).items(), key=lambda item: (len(item[0]), _serials_of(item[0])))]))

    quotient = 0
    for _ in range(_MOST_TERMS if b != 0 else 0):
        if a == 0:
            return quotient
        if (part := exact_quotient(leading(a), leading(b))) is None:
            break
        quotient, a = quotient + part, a - part * b
    return None


def _intern(key: Any, make: Callable[[], _Made]) -> _Made:
    with _interning:
        found: _Made | None = _interned.get(key)
        if found is None:
            found = _interned[key] = make()
        return found


def _serials_of(term: Term) -> list[int]:
    return [atom.serial for atom in term]


def _reading_order(item: tuple[Term, int]) -> tuple[Any, ...]:
    term, coefficient = item
    return coefficient < 0, -len(term), [atom.text for atom in term]


def _terms(x: int) -> Mapping[Term, int]:
    return x.terms if isinstance(x, Size) else {(): int(x)} if x else {}


def _bounds(x: int) -> Bounds:
    return x.bounds if isinstance(x, Size) else _clamped((x, x))


def _clamped(bounds: Bounds) -> Bounds:
    """So that repeated products do not grow without end."""
    low, high = bounds
    return (
        -math.inf if low < -_LARGEST_NUMBER else min(low, _LARGEST_NUMBER),
        math.inf if high > _LARGEST_NUMBER else max(high, -_LARGEST_NUMBER),
    )


def _term_bounds(term: Term, coefficient: int) -> Bounds:
    low, high = _clamped((coefficient, coefficient))
    for atom in term:
        if atom.bounds == _ANY_SIZE:  # the usual case
            low, high = -math.inf if low < 0 else 0, math.inf if high > 0 else 0
        else:
            corners = [a * b if a and b else 0 for a in (low, high) for b in atom.bounds]
            low, high = _clamped((min(corners), max(corners)))
    return low, high


def _polynomial(terms: Mapping[Term, int]) -> int:
    kept = [item for item in terms.items() if item[1]]
    if len(kept) > 1:
        kept.sort(key=lambda item: _serials_of(item[0]), reverse=True)
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    return _intern(tuple(kept), lambda: Size(dict(kept)))


def _alone(atom: Atom) -> Size:
    return _polynomial({(atom,): 1})  # type: ignore[return-value]


def _applied(function: str, arguments: tuple[int, ...], text: str, bounds: Bounds) -> Size:
    return _alone(_intern((function, arguments), lambda: Atom(function, arguments, text, bounds)))


def _call(function: str, arguments: Iterable[int], bounds: Bounds) -> Size:
    """Of a function to which the order of its arguments is nothing."""
    ordered = tuple(sorted(arguments, key=repr))
    return _applied(function, ordered, f"{function}({', '.join(map(repr, ordered))})", bounds)


def _grouped(x: int) -> Size:
    """As one atom, which a product does not multiply out."""
    return _applied("group", (x,), f"({x})", _bounds(x))


def _operand_text(x: int) -> str:
    return x.atom.text if isinstance(x, Size) and x.atom else f"({x})" if isinstance(x, Size) or x < 0 else f"{x:d}"


def _sides(difference: int) -> tuple[str, str]:
    positive = _polynomial({term: c for term, c in _terms(difference).items() if c > 0})
    sides = positive, positive - difference
    left, right = (x.atom.text if isinstance(x, Size) and x.atom else str(x) for x in sides)
    return left, right


def _without(term: Term, factors: Term) -> Term | None:
    rest = list(term)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _arguments_if(function: str, x: int) -> tuple[int, ...]:
    return x.atom.arguments if isinstance(x, Size) and x.atom and x.atom.function == function else (x,)


@lru_cache(maxsize=4096)
def _sum(a: int, b: int, sign: int) -> int:
    if b == 0:
        return a
    terms = dict(_terms(a))
    for term, coefficient in _terms(b).items():
        terms[term] = terms.get(term, 0) + sign * coefficient
    return _polynomial(terms)


@lru_cache(maxsize=4096)
def _product(a: int, b: int) -> int:
    if b in (0, 1):
        return a if b else 0
    left, right = _terms(a), _terms(b)
    has_many_terms = min(len(left), len(right)) > 1 and len(left) * len(right) > _MOST_TERMS
    has_many_factors = max(map(len, left)) + max(map(len, right)) > _MOST_FACTORS
    is_huge = max(map(abs, left.values())) * max(map(abs, right.values())) > _LARGEST_NUMBER
    if has_many_terms or has_many_factors or is_huge:
        left, right = (_terms(_grouped(x) if isinstance(x, Size) else x) for x in (a, b))
    terms: dict[Term, int] = {}
    for (first, x), (second, y) in itertools.product(left.items(), right.items()):
        term = tuple(sorted(first + second, key=lambda atom: -atom.serial))
        terms[term] = terms.get(term, 0) + x * y
    return _polynomial(terms)


def _split(a: int, divisor: int) -> tuple[int, int]:
    """As whole * divisor + rest, for a positive number."""
    whole = _polynomial({term: c // divisor for term, c in _terms(a).items() if not term or c % divisor == 0})
    return whole, a - whole * divisor


def _quotient(a: int, b: int) -> int:
    if isinstance(b, Size) and b.bounds[0] > 0 and (exact := exact_quotient(a, b)) is not None:
        return exact
    whole, bounds = 0, (0 if _bounds(a)[0] >= 0 and _bounds(b)[0] >= 0 else -math.inf, math.inf)
    if not isinstance(b, Size):
        if b <= 0:
            return (-a) // (-b) if b else 1 // b
        whole, a = _split(a, b)
        low, high = _bounds(a)
        bounds = (low // b if math.isfinite(low) else low, high // b if math.isfinite(high) else high)
        if bounds[0] == bounds[1]:
            return whole + int(bounds[0])
    return whole + _applied("//", (a, b), f"({_operand_text(a)} // {_operand_text(b)})", bounds)


def _remainder(a: int, b: int) -> int:
    if not isinstance(b, Size):
        if b <= 0:
            return -((-a) % (-b)) if b else 1 % b
        a = _split(a, b)[1]
        if _bounds(a)[0] >= 0 and _bounds(a)[1] < b:
            return a
    low, high = _bounds(b)
    return _applied("%", (a, b), f"({_operand_text(a)} % {_operand_text(b)})", (min(0, low), max(0, high - 1)))


def _not_negative(x: int) -> int:
    if _is_never_negative(x, _PROOF_DEPTH):
        return True
    if _is_never_negative(-1 - x, _PROOF_DEPTH):
        return False
    return _applied("not_negative", (x,), "({} >= {})".format(*_sides(x)), (0, 1))


@lru_cache(maxsize=4096)
def _is_never_negative(x: int, depth: int) -> bool:
    """Where the bounds do not tell, it tries each argument of a min or max in its place."""
    if _bounds(x)[0] >= 0:
        return True
    for term, coefficient in _terms(x).items() if depth else ():
        if len(term) == 1 and term[0].function in ("min", "max"):
            rest = x - coefficient * _alone(term[0])
            proofs = (_is_never_negative(rest + coefficient * each, depth - 1) for each in term[0].arguments)
            one_is_enough = (term[0].function == "max") == (coefficient > 0)
            return any(proofs) if one_is_enough else all(proofs)
    return False


def _extreme(function: str, sign: int, sizes: Iterable[int]) -> int:
    candidates: list[int] = []
    for x in sizes:
        constant = _terms(x).get((), 0)  # max(a, max(b, c) + 1) is max(a, b + 1, c + 1)
        for new in (part + constant for part in _arguments_if(function, x - constant)):
            if not any(_is_never_negative(sign * (old - new), _PROOF_DEPTH) for old in candidates):
                kept = (old for old in candidates if not _is_never_negative(sign * (new - old), _PROOF_DEPTH))
                candidates = [*kept, new]
    if len(candidates) == 1:
        return candidates[0]
    pick = max if sign > 0 else min
    lows, highs = zip(*map(_bounds, candidates), strict=True)
    return _call(function, candidates, (pick(lows), pick(highs)))
