"""What a traced function sees in `x.shape` where a size changes from call to call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from shunter._errors import ArgumentError
from shunter._graph.sizes import Size


class TracedSize:
    """It is no number, and whatever would treat it as one is refused. `use` gives its name, for a step."""

    __slots__ = ("name", "use")
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to us

    def __init__(self, name: Size, use: Callable[[], Size]) -> None:
        self.name, self.use = name, use

    def __repr__(self) -> str:
        return str(self.name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TracedSize) and self.name == other.name:
            return self.use() == other.use()
        if isinstance(other, TracedSize) or (isinstance(other, int | float | np.number) and other >= 0):
            self._refuse()
        return isinstance(other, str) and self.name == other

    def _refuse(self, *others: object) -> NoReturn:
        raise ArgumentError(
            f"the size {self} changes from call to call, so it cannot be calculated with or compared while tracing; "
            "give it as it is to reshape, slice, arange, full or topk, give equal sizes one name, "
            "or compile without inputs, which traces each shape"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __neg__ = _refuse
    __index__ = __int__ = __float__ = __bool__ = __hash__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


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
