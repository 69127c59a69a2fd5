"""How a function runs its op, and the types of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy.typing as npt

from shunter._execution.apply import apply_on, engine_of, write_out
from shunter._native import make_apply
from shunter._ops.base import Op
from shunter._ops.views import INDEX
from shunter._runtime import default_runtime
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

Operand: TypeAlias = npt.ArrayLike  # a tensor, any library's array, lists or a number
Integers: TypeAlias = int | Sequence[int]
DTypeLike: TypeAlias = npt.DTypeLike


class _Apply(Protocol):
    def __call__(self, op: Op, operands: tuple[Any, ...], options: tuple[Any, ...], out: Any = None, /) -> Tensor: ...


def engine_for(*operands: Any) -> Engine:
    return engine_of(operands, lambda: default_runtime()._engine)


def _in_python(op: Op, operands: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    result = apply_on(engine_for(*operands), op, operands, options, out)
    return result if out is None else write_out(op, result, out)


apply: _Apply = make_apply(_in_python)
apply_for_several: Callable[..., tuple[Tensor, ...]] = make_apply(_in_python)


def as_tensor(x: Operand) -> Tensor:
    """As an op would read it."""
    return x if isinstance(x, Tensor) else apply(INDEX, (x,), ((...,),))
