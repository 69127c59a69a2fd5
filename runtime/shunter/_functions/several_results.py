"""Functions that give several tensors."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

from shunter._functions.calling import Operand, apply, apply_for_several
from shunter._ops import OPS
from shunter._tensor import Tensor

__all__ = ["nonzero", "topk", "unique_all", "unique_counts", "unique_inverse"]


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def topk(
    x: Operand, k: int, axis: int = -1, largest: bool = True, mask: Operand | None = None, *, out: Any = None
) -> tuple[Tensor, Tensor]:
    """The k best values and their indices, sorted, with ties to the lower index."""
    results = apply_for_several(OPS["topk"], (x,) if mask is None else (x, mask), (k, axis, largest), out)
    return cast("tuple[Tensor, Tensor]", results)


def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not 0."""
    return tuple(apply(OPS["nonzero"], (x,), ()))


def unique_all(x: Operand, equal_nan: bool = False) -> UniqueAll:
    """The distinct values of x, where each first occurs, the place among them of each element, and their counts."""
    return UniqueAll(*apply_for_several(OPS["unique_all"], (x,), (equal_nan,)))


def unique_counts(x: Operand, equal_nan: bool = False) -> UniqueCounts:
    """The distinct values of x, and how often each occurs."""
    return UniqueCounts(*apply_for_several(OPS["unique_counts"], (x,), (equal_nan,)))


def unique_inverse(x: Operand, equal_nan: bool = False) -> UniqueInverse:
    """The distinct values of x, and the place among them of each element."""
    return UniqueInverse(*apply_for_several(OPS["unique_inverse"], (x,), (equal_nan,)))
