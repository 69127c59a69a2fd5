"""NumPy's indexing as slice, take and reshape steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shunter._errors import ArgumentError, OutOfRangeError
from shunter._execution.operands import is_lender, to_array
from shunter._graph.sizes import Size
from shunter._native import Handle

_PICKING = (Handle, np.ndarray, list, range)


def index_steps(apply: Callable[..., Any], x: Any, index: Any) -> Any:
    """`apply` records an op, given its name, its operands and then its options."""
    parts = list(map(_plain, index if type(index) is tuple else (index,)))
    _check(parts, x.shape)
    gap = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
    named = sum(part is not None and part is not Ellipsis for part in parts)
    parts[gap : gap + 1] = [slice(None)] * (x.ndim - named)

    # Axes of size 1 come and go in one reshape at the end. `kept` has the axes that stay, and None for a new one.
    kept: list[int | None] = []
    axis = 0
    for part in parts:
        count = 1
        if part is None:
            kept.append(None)
            continue
        if isinstance(part, slice):
            if any(bound is not None for bound in (part.start, part.stop, part.step)):
                x = apply("slice", (x,), axis, part.start, part.stop, part.step)
        elif type(part) is int and not any(isinstance(size, Size) for size in x.shape):
            if not -x.shape[axis] <= part < x.shape[axis]:
                raise OutOfRangeError(f"index {part} is out of range for axis {axis} of size {x.shape[axis]}")
            x = apply("slice", (x,), axis, part, part + 1 or None, None)
            axis += 1
            continue
        else:
            rank, x = x.ndim, apply("take", (x, part), axis)
            count = x.ndim - rank + 1
        kept += range(axis, axis + count)
        axis += count
    if kept == list(range(x.ndim)):
        return x
    return apply("reshape", (x,), tuple(1 if axis is None else x.shape[axis] for axis in kept))


def _plain(part: Any) -> Any:
    return int(part) if isinstance(part, np.integer) else to_array(part) if is_lender(part) else part


def _check(parts: list[Any], shape: tuple[Any, ...]) -> None:
    if (
        sum(part is not None and part is not Ellipsis for part in parts) > len(shape)
        or sum(p is Ellipsis for p in parts) > 1
    ):
        raise OutOfRangeError(f"the tensor has {len(shape)} axes, and is given too many indices")
    picking = [part for part in parts if isinstance(part, _PICKING)]
    if any((part._layout if isinstance(part, Handle) else np.asarray(part)).dtype.kind == "b" for part in picking):
        raise ArgumentError("a mask as an index gives a size that depends on values, which cannot be traced; use where")
    if picking and len(picking) + sum(type(part) is int for part in parts) > 1:
        raise ArgumentError("a traced index may have one array of indices, and then no integer; index in two goes")
    for part in parts:
        if not (part is None or part is Ellipsis or type(part) in (int, slice) or isinstance(part, _PICKING)):
            raise ArgumentError(f"{part!r:.80} cannot be an index; use integers, slices, None, ... or an array")
