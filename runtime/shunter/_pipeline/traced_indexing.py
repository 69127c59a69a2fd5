"""NumPy's indexing as slice, take and reshape steps."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from shunter._errors import ArgumentError, OutOfRangeError
from shunter._execution.python_data import is_lender, refuse_masked, to_array
from shunter._native import Handle
from shunter._ops.gathering import refuse_no_index
from shunter._pipeline.traced import Traced
from shunter._pipeline.traced_sizes import TracedSize
from shunter._sizes import Size
from shunter._tensor import Tensor


def index_steps(apply: Callable[..., Any], x: Any, index: Any) -> tuple[Any, Literal["view", "copy", "element"]]:
    """The result, and what it would be eagerly. `apply` records an op, given its name, operands and options."""
    parts = list(map(_plain, index if type(index) is tuple else (index,)))
    _check(parts, x.ndim)
    result = _steps(apply, x, list(parts))
    if not result.ndim and not any(part is Ellipsis for part in parts):
        return result, "element"
    arrays = [part for part in parts if _picks(part) and not (isinstance(part, Tensor) and not part.ndim)]
    return result, "copy" if arrays else "view"


def _steps(apply: Callable[..., Any], x: Any, parts: list[Any]) -> Any:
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
        elif type(part) is int and not _has_named_sizes(x):
            refuse_no_index(part)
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


def _picks(part: Any) -> bool:
    return isinstance(part, Handle | np.ndarray | list | range) or is_lender(part)


def _has_named_sizes(x: Any) -> bool:
    return isinstance(x, Traced) and any(isinstance(size, Size) for size in x._type.shape)


def _plain(part: Any) -> Any:
    refuse_masked(part)
    return int(part) if isinstance(part, np.integer) else part


def _check(parts: list[Any], rank: int) -> None:
    if sum(part is not None and part is not Ellipsis for part in parts) > rank or sum(p is Ellipsis for p in parts) > 1:
        raise OutOfRangeError(f"the tensor has {rank} axes, and is given too many indices")
    picking = [part for part in parts if _picks(part)]
    if any((part._layout if isinstance(part, Handle) else to_array(part)).dtype.kind == "b" for part in picking):
        raise ArgumentError("a mask as an index gives a size that depends on values, which cannot be traced; use where")
    if picking and len(picking) + sum(type(part) in (int, TracedSize) for part in parts) > 1:
        raise ArgumentError("a traced index may have one array of indices, and then no integer; index in two goes")
    for part in parts:
        if not (part is None or part is Ellipsis or type(part) in (int, TracedSize, slice) or _picks(part)):
            raise ArgumentError(f"{part!r:.80} cannot be an index; use integers, slices, None, ... or an array")
