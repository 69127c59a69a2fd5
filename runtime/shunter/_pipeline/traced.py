"""The tensors that a function is traced with."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from shunter._errors import ArgumentError
from shunter._graph import Argument
from shunter._graph.sizes import TensorType
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from shunter._ops.base import Op
    from shunter._pipeline.tracing import Trace


@dataclass(slots=True, eq=False)
class Family:
    """A tensor and its views. Eagerly, a write to one of them shows through the others."""

    is_the_callers: bool = False  # an input or a captured tensor
    writes: int = 0


class Traced(Tensor):
    """Stands for a tensor that a later run will have."""

    __slots__ = ("_family", "_float64", "_list", "_name", "_recipe", "_trace", "_type", "_writes_seen")
    _family: Family
    _float64: Argument | None  # for a list of Python floats, the same with all their digits
    _list: tuple[list[Any], list[Any]] | None  # the argument that it came from, and the part of that which it is
    _name: str
    _recipe: tuple[Op, tuple[Any, ...], tuple[Any, ...]] | None  # how it was made, if it depends on no input
    _trace: Trace
    _type: TensorType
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

    def __repr__(self) -> str:
        return f"Tensor(traced, {self._type})"

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise ArgumentError("a traced tensor has no memory to share")

    def to(self, device: str) -> NoReturn:
        raise ArgumentError("a traced tensor cannot be moved; pin the ops that read it with rt.use")
