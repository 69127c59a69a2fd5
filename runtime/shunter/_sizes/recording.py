"""Integer arithmetic, recorded as formulas while it is done.

A Size is simplified, and a shape rule is written with it in mind. A RecordedInt needs no such care: it acts as its
value in one example would, so any code runs on it. Each comparison becomes a guard, and whatever takes its value as a
plain number holds it to that. So the formulas are right for every call that meets the guards.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, cast

from shunter._sizes.evaluation import FUNCTIONS, Values
from shunter._sizes.expressions import Size
from shunter._sizes.formulas import Formulas

if TYPE_CHECKING:
    _Number = int
else:
    _Number = object

Bounds = tuple[int, int]


class Recording:
    """`example` has each variable's value, in order. `bounds_of` gives the values that one with a name may take."""

    def __init__(self, example: Mapping[str, int], bounds_of: Callable[[str, int], Bounds]) -> None:
        self.formulas = Formulas(list(example))
        self.ranges: list[tuple[int, int, int]] = []  # of the variables that are used: which, and its bounds
        self.guards: dict[int, None] = {}  # registers, none of which may be 0
        self._made: dict[int, RecordedInt] = {}
        self._values = Values(
            _Variables(self, example, bounds_of), FUNCTIONS | {"broadcast": _broadcast, "min": least, "max": most}
        )

    def fill(self, value: Any) -> Any:
        """With a RecordedInt for each Size, however deep."""
        return _mapped(value, Size, self._values.fill)

    def register(self, value: int) -> int:
        if isinstance(value, RecordedInt) and value.low < value.high:
            return value.register
        return self.formulas.register(int(value))

    def registers(self, values: Iterable[int]) -> list[int]:
        return list(map(self.register, values))

    def made(self, register: int, value: int, bounds: Bounds) -> int:
        if register not in self._made:
            self._made[register] = RecordedInt(self, register, value, bounds)
        return self._made[register]

    def apply(self, function: str, a: int, b: int, value: int, bounds: Bounds) -> int:
        if bounds[0] == bounds[1]:
            return value
        return self.made(self.formulas.emit(function, self.register(a), self.register(b)), value, bounds)

    def require(self, test: str, x: int) -> None:
        register = self.register(x)
        self.guards[self.formulas.emit(test, register, register) if test else register] = None


def pinned(value: Any) -> Any:
    """With plain numbers, however deep, for code that needs them. The recording then holds only for those."""
    return _mapped(value, RecordedInt, int)


def least(*values: int) -> int:
    """As `min`, which would need a guard for each comparison."""
    return reduce(partial(_extreme, "min", min), values)


def most(*values: int) -> int:
    return reduce(partial(_extreme, "max", max), values)


def _extreme(name: str, pick: Callable[[int, int], int], a: int, b: int) -> int:
    recorded = a if isinstance(a, RecordedInt) else b
    (x, x_low, x_high), (y, y_low, y_high) = _parts(a), _parts(b)
    if not isinstance(recorded, RecordedInt) or x_high <= y_low or y_high <= x_low:
        return a if pick(x_low + x_high, y_low + y_high) == x_low + x_high else b
    return recorded.recording.apply(name, a, b, pick(x, y), (pick(x_low, y_low), pick(x_high, y_high)))


class _Variables(dict[str, int]):
    def __init__(self, recording: Recording, example: Mapping[str, int], bounds_of: Callable[[str, int], Bounds]):
        self._recording, self._example, self._bounds_of = recording, example, bounds_of

    def __missing__(self, name: str) -> int:
        number, value = list(self._example).index(name), self._example[name]
        low, high = self._bounds_of(name, value)
        self._recording.ranges.append((number, low, high))
        return self.setdefault(name, value if low == high else self._recording.made(number, value, (low, high)))


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """What has nothing to change stays the same object."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, tuple):
        items = [_mapped(item, kind, function) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(type(value), "_make", tuple)(items)
    if is_dataclass(value) and not isinstance(value, type):
        old = {each.name: getattr(value, each.name) for each in fields(value)}
        new = {name: _mapped(item, kind, function) for name, item in old.items()}
        return value if all(new[name] is old[name] for name in old) else replace(value, **new)
    return value


def _broadcast(*sizes: int) -> int:
    first, *others = [size for size in sizes if size != 1] or [1]
    are_equal = all(size == first for size in others)  # which is recorded
    assert are_equal, "the example's sizes broadcast"
    return first


def _parts(x: int) -> tuple[int, int, int]:
    """Its value in the example, and its bounds."""
    return (x.value, x.low, x.high) if isinstance(x, RecordedInt) else (x, x, x)


def _divisor(x: int) -> tuple[int, int, int]:
    """Its parts, once its sign is guarded."""
    if not (x > 0 or x < 0):
        raise ZeroDivisionError("integer division or modulo by zero")
    return _parts(x)


def _extremes(function: Callable[[int, int], int], a: Sequence[int], b: Sequence[int]) -> Bounds:
    corners = [function(x, y) for x in a for y in b]
    return min(corners), max(corners)


def _add(recording: Recording, a: int, b: int) -> int:
    (x, x_low, x_high), (y, y_low, y_high) = _parts(a), _parts(b)
    if x_low == x_high == 0 or y_low == y_high == 0:
        return a if y_low == y_high == 0 else b
    return recording.apply("+", a, b, x + y, (x_low + y_low, x_high + y_high))


def _subtract(recording: Recording, a: int, b: int) -> int:
    (x, x_low, x_high), (y, y_low, y_high) = _parts(a), _parts(b)
    if a is b or y_low == y_high == 0:
        return 0 if a is b else a
    return recording.apply("-", a, b, x - y, (x_low - y_high, x_high - y_low))


def _multiply(recording: Recording, a: int, b: int) -> int:
    (x, *x_bounds), (y, *y_bounds) = _parts(a), _parts(b)
    if [1, 1] in (x_bounds, y_bounds):
        return a if y_bounds == [1, 1] else b
    return recording.apply("*", a, b, x * y, _extremes(operator.mul, x_bounds, y_bounds))


def _divide(recording: Recording, a: int, b: int) -> int:
    (x, *x_bounds), (y, *y_bounds) = _parts(a), _divisor(b)
    if a is b or y_bounds == [1, 1]:
        return 1 if a is b else a
    return recording.apply("//", a, b, x // y, _extremes(operator.floordiv, x_bounds, y_bounds))


def _modulo(recording: Recording, a: int, b: int) -> int:
    (x, x_low, x_high), (y, y_low, y_high) = _parts(a), _divisor(b)
    if a is b or (x_low >= 0 and x_high < y_low):
        return 0 if a is b else a
    return recording.apply("%", a, b, x % y, (min(0, y_low + 1), max(0, y_high - 1)))


def _two_to(recording: Recording, exponent: int) -> int:
    if not isinstance(exponent, RecordedInt) or not 0 <= exponent < 63:
        return 1 << int(exponent)
    value, low, high = _parts(exponent)
    return recording.apply("two_to", exponent, exponent, 1 << value, (1 << max(0, low), 1 << min(62, high)))


def _shift_left(recording: Recording, a: int, b: int) -> int:
    return a * _two_to(recording, b)


def _shift_right(recording: Recording, a: int, b: int) -> int:
    return a // _two_to(recording, b)


def _is_at_least(recording: Recording, a: int, b: int) -> bool:
    (x, x_low, x_high), (y, y_low, y_high) = _parts(a), _parts(b)
    if a is not b and x_low < y_high and x_high >= y_low:
        larger, smaller, gap = (a, b, 0) if x >= y else (b, a, 1)
        recording.require("not_negative", larger - gap - smaller)
        # The guard holds wherever the formulas are used, so the bounds narrow.
        if isinstance(larger, RecordedInt):
            larger.low = max(larger.low, _parts(smaller)[1] + gap)
        if isinstance(smaller, RecordedInt):
            smaller.high = min(smaller.high, _parts(larger)[2] - gap)
    return x >= y


def _is_equal(recording: Recording, a: int, b: int) -> bool:
    (x, x_low, x_high), (y, y_low, y_high) = _parts(a), _parts(b)
    if a is not b and x_low <= y_high and y_low <= x_high and (x_low < x_high or y_low < y_high):
        recording.require("is_zero" if x == y else "", a - b)
        for each in (a, b) if x == y else ():
            if isinstance(each, RecordedInt):
                each.low, each.high = max(x_low, y_low), min(x_high, y_high)
    return x == y


def _operator(plain: Callable[[Any, Any], Any], recorded: Callable[..., Any] | None = None) -> tuple[Any, Any]:
    """A method and its reflection. Without `recorded`, or beside a float, the value is taken as a plain number."""

    def method(self: RecordedInt, other: Any, is_reflected: bool = False) -> Any:
        if recorded and (isinstance(other, RecordedInt) or hasattr(other, "__index__")):
            other = other if isinstance(other, RecordedInt) else operator.index(other)
            return recorded(self.recording, *((other, self) if is_reflected else (self, other)))
        if not hasattr(other, "__float__"):
            return NotImplemented
        return plain(other, int(self)) if is_reflected else plain(int(self), other)

    return method, lambda self, other: method(self, other, True)


class RecordedInt(_Number):
    """It is no int, or Python could take its value unseen. Two are the same key only if they are the same object."""

    __slots__ = ("high", "low", "recording", "register", "value")
    __array_ufunc__ = None
    __hash__ = object.__hash__

    def __init__(self, recording: Recording, register: int, value: int, bounds: Bounds) -> None:
        self.recording, self.register, self.value = recording, register, value
        self.low, self.high = bounds

    __add__, __radd__ = _operator(operator.add, _add)
    __sub__, __rsub__ = _operator(operator.sub, _subtract)
    __mul__, __rmul__ = _operator(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv, _divide)
    __mod__, __rmod__ = _operator(operator.mod, _modulo)
    __divmod__, __rdivmod__ = _operator(divmod, lambda recording, a, b: (a // b, a % b))
    __lshift__, __rlshift__ = _operator(operator.lshift, _shift_left)
    __rshift__, __rrshift__ = _operator(operator.rshift, _shift_right)
    __ge__, __le__ = _operator(operator.ge, _is_at_least)
    __lt__, __gt__ = _operator(operator.lt, lambda recording, a, b: not _is_at_least(recording, a, b))
    __eq__, _ = _operator(operator.eq, _is_equal)
    __truediv__, __rtruediv__ = _operator(operator.truediv)
    __pow__, __rpow__ = _operator(operator.pow)
    __and__, __rand__ = _operator(operator.and_)
    __or__, __ror__ = _operator(operator.or_)

    def __index__(self) -> int:
        _is_equal(self.recording, self, self.value)
        return self.value

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return cast(int, self) != 0

    def __neg__(self) -> int:
        return cast(int, 0 - self)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __repr__(self) -> str:
        return repr(self.value)

    def bit_length(self) -> int:
        if self < 0:
            return (-self).bit_length()
        bounds = max(0, self.low).bit_length(), self.high.bit_length()
        return self.recording.apply("bit_length", self, self, self.value.bit_length(), bounds)
