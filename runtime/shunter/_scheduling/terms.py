"""Other ways to see a term, for the passes that move views across ops."""

from collections.abc import Sequence
from typing import TypeVar

from shunter._dtypes import Shape
from shunter._layout import dense, strided
from shunter._scheduling import Value
from shunter._scheduling.fusion import Generated
from shunter._sizes import same

_Term = TypeVar("_Term", Value, Generated)


def permuted(x: _Term, axes: Sequence[int]) -> _Term:
    """Axes that it lacks are added in front first, as broadcasting adds them."""
    lacking = len(axes) - x.layout.rank
    shape, strides = (1,) * lacking + x.layout.shape, (0,) * lacking + x.layout.strides
    return x._replace(layout=strided(x.layout.dtype, *(tuple(each[at] for at in axes) for each in (shape, strides))))


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_all_of(x: Value, result: Value) -> bool:
    """Whether it is the dense result, in any shape."""
    if x == result:
        return True
    axes = zip(x.layout.shape, x.layout.strides, dense(x.layout.dtype, x.layout.shape).strides, strict=True)
    is_dense = x.offset == 0 and all(same(size, 1) or same(own, wanted) for size, own, wanted in axes)
    return is_dense and same(x.layout.size, result.layout.size)
