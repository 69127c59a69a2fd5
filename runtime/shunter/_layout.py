"""How a tensor's elements lie in its storage. Strides are in bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

from shunter._dtypes import MAX_RANK, DType, Shape
from shunter._errors import LimitError
from shunter._native import Layout as Layout
from shunter._sizes import Size, choose, equal, exact_quotient, is_certain, same

_MOST_BYTES = 2**62


@dataclass(frozen=True, slots=True)
class _NamedLayout:
    """Like a Layout, where a size or a stride is a Size."""

    dtype: DType
    shape: Shape
    strides: Shape
    size: int
    nbytes: int

    @property
    def rank(self) -> int:
        return len(self.shape)


@lru_cache(maxsize=4096)
def strided(dtype: DType, shape: Shape, strides: Shape) -> Layout:
    if len(shape) > MAX_RANK:
        raise LimitError(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    if math.prod(size or 1 for size in shape if not isinstance(size, Size)) * dtype.itemsize > _MOST_BYTES:
        raise LimitError(f"a tensor of shape {shape} is too large to address")
    if Size not in map(type, shape + strides):
        return Layout(dtype, shape, strides)
    size = math.prod(shape)
    return cast(Layout, _NamedLayout(dtype, shape, strides, size, size * dtype.itemsize))


def dense(dtype: DType, shape: Shape) -> Layout:
    return strided(dtype, shape, dense_strides(shape, dtype.itemsize))


def dense_strides(shape: Sequence[int], itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= 1 if size == 0 else size
    return tuple(reversed(strides))


def extent(layout: Layout) -> tuple[int, int]:
    """Where its bytes begin and end, counted from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
    return (low, high + layout.dtype.itemsize) if layout.size else (0, 0)


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """A named size may turn out to be 1, and is then repeated too."""
    lead = len(target) - len(shape)
    axes = zip(shape, strides, target[lead:], strict=True)
    own = (step if size == wanted != 1 else choose(equal(size, 1), 0, step) for size, step, wanted in axes)
    return (*[0] * lead, *own)


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that walk several operands in the same order as `shape` does."""
    sizes: list[int] = []
    steps: list[Shape] = []
    for size, step in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if sizes and all(outer == inner * size for outer, inner in zip(steps[-1], step, strict=True)):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(step)
    return tuple(sizes), [tuple(step[operand] for step in steps) for operand in range(len(strides))]


def reshaped_strides(shape: Shape, strides: Shape, target: Shape, itemsize: int) -> Shape | None:
    """Strides that show the same elements in the shape `target`; None if that may take a copy."""
    if is_certain(math.prod(shape) <= 1):
        return dense_strides(target, itemsize)
    sizes, (steps,) = coalesce(shape, [strides])
    runs = list(zip(sizes, steps, strict=True))
    result = []
    left, step = runs.pop()
    for size in reversed(target):
        if runs and left == 1 and size != 1:
            left, step = runs.pop()
        if runs:  # The first run takes whatever sizes are left.
            if (rest := 1 if same(left, size) else exact_quotient(left, size)) is None:
                return None
            left = rest
        result.append(step)
        step *= size
    return None if runs else tuple(reversed(result))
