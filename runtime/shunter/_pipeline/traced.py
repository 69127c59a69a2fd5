"""The tensors that a function is traced with."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from shunter._errors import ArgumentError
from shunter._graph import Argument
from shunter._graph.sizes import TensorType
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from shunter._pipeline.tracing import Trace


@dataclass(slots=True, eq=False)
class Family:
    """A tensor and its views. Eagerly, a write to one of them shows through the others."""

    is_the_callers: bool = False  # an input or a captured tensor
    writes: int = 0


class Traced(Tensor):
    """Stands for a tensor that a later run will have."""

    __slots__ = ("_family", "_float64", "_list", "_name", "_trace", "_type", "_view", "_writes_seen")
    _family: Family
    _float64: Argument | None  # for a list of Python floats, the same with all their digits
    _list: tuple[list[Any], list[Any]] | None  # the argument that it came from, and the part of that which it is
    _name: str
    _trace: Trace
    _type: TensorType
    _view: tuple[Any, Callable[[Any], Any]] | None  # what it views, and how to take the same view eagerly
    _writes_seen: int  # of its family's

    @property
    def shape(self) -> Any:
        return self._trace.shape_of(self)

    @property
    def ndim(self) -> int:
        return len(self._type.shape)

    @property
    def size(self) -> int:
        return int(math.prod(self.shape))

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
