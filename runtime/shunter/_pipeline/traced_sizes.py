"""What a traced function sees in `x.shape` where a size changes from call to call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from shunter._dtypes import DType
from shunter._errors import ArgumentError
from shunter._sizes import Size, equal, is_certain


def seen(size: int, dtype: DType | None = None) -> Any:
    return TracedSize(size, dtype) if isinstance(size, Size) else size if dtype is None else dtype.type(size)


def unwrapped(value: Any) -> Any:
    """With the sizes themselves in place of what the function saw."""
    if isinstance(value, list | tuple):
        return tuple(map(unwrapped, value))
    return value.size if isinstance(value, TracedSize) else value


def _arithmetic(function: Callable[[int, int], int]) -> tuple[Callable[[TracedSize, Any], Any], ...]:
    def method(self: TracedSize, other: Any) -> Any:
        number = self._whole(other)
        return NotImplemented if number is None else seen(function(self.size, number), self._dtype_with(other))

    def reflected(self: TracedSize, other: Any) -> Any:
        number = self._whole(other)
        return NotImplemented if number is None else seen(function(number, self.size), self._dtype_with(other))

    return method, reflected


def _comparison(condition: Callable[[int, int], int]) -> Callable[[TracedSize, Any], Any]:
    def method(self: TracedSize, other: Any) -> Any:
        number = self._whole(other)
        return NotImplemented if number is None else self._answer(condition(self.size, number))

    return method


class TracedSize:
    """It takes whole-number arithmetic, and goes to ops as a size or a number. What needs its value is refused."""

    __slots__ = ("numpy_dtype", "size")
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to us

    def __init__(self, size: Size, numpy_dtype: DType | None = None) -> None:
        self.size = size
        self.numpy_dtype = numpy_dtype  # arithmetic with one of NumPy's integers gives another, which has a dtype

    def __repr__(self) -> str:
        return repr(self.size)

    def _whole(self, other: Any) -> int | None:
        """None for a tensor, whose own operator then takes the size as a number."""
        if isinstance(other, float | np.floating | np.ndarray):
            self._refuse()
        if isinstance(other, TracedSize):
            return other.size
        return int(other) if isinstance(other, int | np.integer) else None

    def _dtype_with(self, other: Any) -> DType | None:
        theirs = other.dtype if isinstance(other, np.integer) else getattr(other, "numpy_dtype", None)
        dtypes = [dtype for dtype in (self.numpy_dtype, theirs) if dtype is not None]
        return np.result_type(*dtypes) if dtypes else None

    def _answer(self, condition: int) -> bool:
        if isinstance(condition, Size):
            raise ArgumentError(
                f"the size {self} changes from call to call, so a comparison has no answer while tracing; give cond, "
                "while_loop or where one that an op makes, such as shunter.greater(n, 0); give equal sizes one name; "
                "or for an input's size, compile without inputs, which traces each shape"
            )
        return is_certain(condition)

    def _refuse(self, *others: object, **keywords: object) -> NoReturn:
        raise ArgumentError(
            f"the size {self} changes from call to call, so it has no value while tracing; use + - * // % with whole "
            "numbers, x.shape[0] for len(x) and math.prod for np.prod; give it to an op, as in x / n or "
            "full((1,), n); or for an input's size, compile without inputs, which traces each shape"
        )

    def _divide(self, other: Any) -> Any:
        return NotImplemented if self._whole(other) is None else self._refuse()

    def __neg__(self) -> Any:
        return seen(-self.size, self.numpy_dtype)

    def __pos__(self) -> TracedSize:
        return self

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201 - `!=` is made from `==`

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __eq__ = _comparison(equal)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __divmod__ = __rdivmod__ = _divide
    __index__ = __int__ = __float__ = __abs__ = __round__ = __hash__ = __array__ = _refuse


class TracedShape(tuple[Any, ...]):
    """Two shapes that differ in their ranks or their numbers are unequal whatever their named sizes are."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        if any(type(a) is int and type(b) is int and a != b for a, b in zip(self, other, strict=True)):
            return False
        return tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other
