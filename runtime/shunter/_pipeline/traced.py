"""The tensors that a function is traced with."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from shunter._errors import ArgumentError
from shunter._execution.apply import is_scalar
from shunter._graph import Argument
from shunter._graph.types import TensorType
from shunter._ops import OPS
from shunter._ops.views import View
from shunter._tensor import Tensor


class Trace(Protocol):
    """What a traced tensor asks of the trace that made it."""

    def shape_of(self, x: Traced) -> tuple[Any, ...]: ...

    def items_of(self, x: Any) -> list[Any]: ...


class LeftOverError(ArgumentError):
    """A trace met a tensor of an earlier one."""


@dataclass(slots=True, eq=False)
class Family:
    """A tensor and its views. A write to one of them shows through the others."""

    block: object  # that it was made in
    is_the_callers: bool = False  # an input or a captured tensor
    why_unwritable: str | None = None
    views: list[weakref.ref[Traced]] = field(default_factory=list)


class Viewing(NamedTuple):
    """What a tensor views, and how to take the same view again.

    Where a tensor of one integer is an index, the graph reads the values with `take`, which needs no cut. But eagerly
    that gives a view. So it is `gathered` again once anything has been written, and `exact` gives the view itself.
    """

    base: Any
    again: Callable[[Any], Any]
    gathered_at: object = None  # the moment in the trace, if it or its base was gathered
    exact: Callable[[Any], Any] | None = None


class Traced(Tensor):
    """Stands for a tensor that a later run will have."""

    __slots__ = ("_family", "_float64", "_given", "_list", "_name", "_trace", "_type", "_view")
    _family: Family
    _float64: Argument | None  # for a list of Python floats, the same with all their digits
    _given: tuple[type, Any] | None  # for an argument, what `given_as` says of it
    _list: tuple[list[Any], list[Any]] | None  # the argument that it came from, and the part of that which it is
    _name: str
    _trace: Trace
    _type: TensorType
    _view: Viewing | None

    @property
    def shape(self) -> Any:
        return self._trace.shape_of(self)

    # A function that asks whether its argument is an array, or is uint8, must take the branch that it takes eagerly.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._given[0] if self._given and _is_asked_by_the_user() else type(self)

    @property
    def dtype(self) -> Any:
        return self._given[1] if self._given and not self._list and _is_asked_by_the_user() else self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self._type.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def _apply(self, name: str, *options: Any) -> Tensor:
        result = super()._apply(name, *options)
        return standing_for_a_part_of(self, result) if isinstance(OPS[name], View) else result

    def __getattr__(self, name: str) -> NoReturn:
        way_out = "; a tensor stands in for each list or array argument, so do this before the call"
        raise AttributeError(f"a traced tensor has no attribute {name!r}{way_out}")

    def __bool__(self) -> bool:
        return len(self._list[1]) > 0 if self._list else super().__bool__()

    def __contains__(self, item: Any) -> bool:
        return item in self._trace.items_of(self) if self._list else super().__contains__(item)

    def __add__(self, other: Any) -> Any:
        self._refuse_joining(other)
        return super().__add__(other)

    def __radd__(self, other: Any) -> Any:
        self._refuse_joining(other)
        return super().__radd__(other)

    def _refuse_joining(self, other: Any) -> None:
        if self._list and isinstance(other, list):
            raise ArgumentError(
                "a list argument becomes a tensor, so + with a list could join or add; use concat or add"
            )

    def __repr__(self) -> str:
        return f"Tensor(traced, {self._type})"

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise ArgumentError("a traced tensor has no memory to share")

    def to(self, device: str) -> NoReturn:
        raise ArgumentError("a traced tensor cannot be moved; pin the ops that read it with rt.use")


def given_as(x: Any) -> tuple[type, Any] | None:
    """The class and dtype of an argument that becomes a tensor. Shunter's own code only sees the tensor's."""
    if type(x) is list:
        return list, None
    return (type(x), x.dtype) if isinstance(x, np.ndarray | np.generic) else None


def standing_for_a_part_of(x: Any, part: Tensor) -> Tensor:
    """A row, an element or a view of a NumPy argument is NumPy's too, with the same dtype."""
    if isinstance(x, Traced) and isinstance(part, Traced) and x._given and not x._list:
        kind, dtype = x._given
        part._given = (dtype.type if is_scalar(part) else kind if issubclass(kind, np.ndarray) else np.ndarray), dtype
    return part


def _is_asked_by_the_user() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] not in ("shunter", "numpy")
