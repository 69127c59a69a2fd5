"""Functions that reshape, join or take apart tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from shunter._dtypes import MAX_RANK, shape_text
from shunter._errors import ArgumentError, ShapeError, ShunterError
from shunter._execution.recording import recorder
from shunter._execution.rules import MOST_OPERANDS
from shunter._functions.calling import Integers, Operand, apply, as_tensor
from shunter._native import joined
from shunter._ops import OPS
from shunter._ops.base import Op, broadcast_shape
from shunter._ops.composites import manipulation as composites
from shunter._ops.gathering import TAKE
from shunter._ops.movement import CONCAT
from shunter._tensor import Tensor

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "concat",
    "meshgrid",
    "repeat",
    "reshape",
    "stack",
    "take",
    "unstack",
]


def reshape(x: Operand, shape: Integers, *, copy: bool | None = None) -> Tensor:
    """x in another shape, of which one size may be -1. It is a view if it can be, unless copy is true."""
    if copy is None:
        return apply(OPS["reshape"], (x,), (shape,))
    x = as_tensor(x)
    result = (x.copy() if copy else x).reshape(shape)
    if not (copy or recorder.get()) and result._storage is not x._storage:
        raise ArgumentError("reshape: these strides have no view of that shape, and copy=False forbids a copy")
    return result


def concat(tensors: Sequence[Operand], axis: int | None = 0, *, out: Any = None) -> Tensor:
    """The tensors joined along an axis, or with None as one vector."""
    return _join(composites.concat if axis is None else CONCAT, tensors, axis, out)


def stack(tensors: Sequence[Operand], axis: int = 0, *, out: Any = None) -> Tensor:
    """The tensors joined along a new axis."""
    return _join(composites.stack, tensors, axis, out)


def _join(op: Op, tensors: Sequence[Operand], axis: int | None, out: Any) -> Tensor:
    """A list that is too long for a rule is packed into one operand, if its tensors are small."""
    operands = op.spread(tensors)
    is_long = len(operands) > MOST_OPERANDS and type(axis) is int and abs(axis) <= MAX_RANK
    if is_long and not recorder.get() and (packed := joined(operands, axis or 0, op is composites.stack)) is not None:
        return apply(CONCAT, (packed,), (0,), out)
    return apply(op, operands, (axis,), out)


def unstack(x: Operand, axis: int = 0) -> tuple[Tensor, ...]:
    """A view of each entry along an axis."""
    return tuple(apply(OPS["moveaxis"], (x,), (axis, 0)))


def take(x: Operand, indices: Operand, axis: int | None = 0, fill: float | None = None, *, out: Any = None) -> Tensor:
    """The entries of x at these indices along an axis, or with None of x as one vector. NO_INDEX gives fill."""
    return apply(composites.take if axis is None else TAKE, (x, indices), (axis, fill), out)


def repeat(x: Operand, repeats: Operand, axis: int | None = None, *, out: Any = None) -> Tensor:
    """Each entry along an axis so many times, by one count or one for each. Without an axis, x is one vector."""
    if type(repeats) is not int or recorder.get():
        return apply(composites.repeat, (x, repeats), (axis,), out)
    try:  # This needs no look at a tensor, and so is one native call.
        return apply(composites.repeat_each, (x,), (repeats, axis), out)
    except ShunterError as error:
        raise composites.repeat.as_its_own(error) from None


def broadcast_shapes(*shapes: Integers) -> tuple[int, ...]:
    """The shape that all of these broadcast to."""
    given = [tuple(shape) if isinstance(shape, Sequence | np.ndarray) else (shape,) for shape in shapes]
    trace = recorder.get()
    common = trace.broadcast_shape(given) if trace else broadcast_shape((), *given)
    if common is None or any(isinstance(size, int) and size < 0 for size in common):
        raise ShapeError(
            f"{' and '.join(map(shape_text, given))} do not broadcast: sizes from the right must be equal or 1"
        )
    return common


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """Views of them all in one shape."""
    tensors = list(map(as_tensor, arrays))
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(apply(OPS["broadcast_to"], (x,), (shape,)) for x in tensors)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Each vector along an axis of its own, repeated along the others. "xy" exchanges the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r:.40}')
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = (
        as_tensor(x).ravel()[(..., *[None] * (len(axes) - 1 - axis))] for x, axis in zip(arrays, axes, strict=True)
    )
    return tuple(x.copy() for x in broadcast_arrays(*lines))
