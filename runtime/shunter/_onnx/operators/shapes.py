"""Operators that make tensors, or change their shapes.

Axes and sizes may be inputs that depend on data. The result's rank is fixed all the same, so its shape is then
computed as a tensor, and read when the plan gets there.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT32, INT64, Array, Shape, is_integer, shape_text
from shunter._errors import ShapeError
from shunter._layout import dense
from shunter._onnx.dtypes import dtype_of
from shunter._onnx.operators.table import Ints, X, chosen, operator
from shunter._onnx.steps import Steps, Value, is_from_data, value_of
from shunter._ops.base import broadcast_shape
from shunter._sizes import Size, equal, exact_quotient, maximum


def given(ops: Steps, x: X | Ints | None) -> X | None:
    """What is an input in later opsets, and an attribute in earlier ones."""
    return ops.vector(x) if isinstance(x, tuple) else x  # type: ignore[return-value]


def marked(ops: Steps, axes: X, rank: int) -> Any:
    """1 for each of the axes, and 0 for the others."""
    return ops.scatter(ops.zeros((rank,), INT64), axes.flattened(), 1)


def around(ops: Steps, x: X, axis: X) -> tuple[Any, int]:
    """x and its axis; or if that depends on data, x as [before, along, after] and 1."""
    if number := ops.numbers(axis):
        return x, x.axis(number[0])
    shape, here = ops.vector(x.shape), marked(ops, axis, x.ndim)
    part = 2 * ops.cumulative_sum(here) - here
    return ops.reshape(x, ops.sizes(ops.prod(ops.where(ops.equal(part, ops.arange(3)[:, None]), shape, 1), 1))), 1


@operator("Constant")
def constant(ops: Steps, **attribute: Any) -> Any:
    ((name, value),) = attribute.items()
    kinds = {"value": None, "value_float": FLOAT32, "value_floats": FLOAT32, "value_int": INT64, "value_ints": INT64}
    return ops.constant(value, chosen("its attribute", name, kinds))


@operator("ConstantOfShape")
def constant_of_shape(ops: Steps, shape: X, *, value: Array | None = None) -> Any:
    value = np.zeros((), FLOAT32) if value is None else value
    return ops.full(tuple(ops.sizes(shape)), value.item(), value.dtype)


@operator("EyeLike")
def eye_like(ops: Steps, x: X, *, dtype: int | None = None, k: int = 0) -> Any:
    return ops.eye(*x.shape, k=k, dtype=x.dtype if dtype is None else dtype_of(dtype))


@operator("Range")
def arange(ops: Steps, start: X, limit: X, delta: X, *, stash_type: int = 1) -> Any:
    dtype = start.dtype
    wide = INT64 if is_integer(dtype) else np.promote_types(dtype, FLOAT32)
    start, limit, delta = (ops.scalar(x).astype(wide) for x in (start, limit, delta))
    count = -ops.floor_divide(start - limit, delta) if wide == INT64 else ops.ceil((limit - start) / delta)
    result = ops.arange(maximum(0, *ops.integers(count)), dtype=wide)
    result = result if ops.numbers(delta) == [1] else result * delta
    return (result if ops.numbers(start) == [0] else result + start).astype(dtype)


@operator("Shape")
def shape_of(ops: Steps, x: X, *, start: int = 0, end: int | None = None) -> Any:
    return ops.vector(x.shape[start:end])


@operator("Size")
def size_of(ops: Steps, x: X) -> Any:
    return ops.vector(x.size)


@operator("Reshape")
def reshape(ops: Steps, x: X, shape: X, *, allowzero: int = 0) -> Any:
    wanted = ops.integers(shape)
    if any(map(is_from_data, wanted)):
        own = ops.vector((*x.shape, *[0] * len(wanted))[: len(wanted)])
        sizes = shape if allowzero else ops.where(ops.equal(shape, 0), own, shape)
        rest = ops.floor_divide(ops.vector(x.size), ops.abs(ops.prod(sizes)))
        return ops.reshape(x, ops.sizes(ops.where(ops.equal(sizes, -1), rest, sizes)))
    wanted = [x.shape[at] if size == 0 and not allowzero else size for at, size in enumerate(wanted)]
    # Worked out here, -1 is exact for an empty tensor too.
    if wanted.count(-1) == 1 and (rest := exact_quotient(x.size, -math.prod(wanted))) is not None:
        wanted[wanted.index(-1)] = rest
    return x if tuple(wanted) == x.shape else ops.reshape(x, tuple(wanted))


@operator("Flatten")
def flatten(ops: Steps, x: X, *, axis: int = 1) -> Any:
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def without_axes(ops: Steps, x: X, axes: X) -> Any:
    """They have the size 1, and may depend on data."""
    kept = ops.first_nonzero(1 - marked(ops, axes, x.ndim), x.ndim - ops.length(axes))
    return ops.reshape(x, ops.sizes(ops.take(ops.vector(x.shape), kept)))


@operator("Squeeze")
def squeeze(ops: Steps, x: X, axes: X | Ints | None = None) -> Any:
    if (axes := given(ops, axes)) is None or axes.size == 0:
        return ops.squeeze(x, tuple(axis for axis, size in enumerate(x.shape) if ops.decide(equal(size, 1))))
    return ops.squeeze(x, tuple(numbers)) if (numbers := ops.numbers(axes)) else without_axes(ops, x, axes)


@operator("Unsqueeze")
def unsqueeze(ops: Steps, x: X, axes: X | Ints) -> Any:
    listed = given(ops, axes)
    assert listed
    if (numbers := ops.numbers(listed)) is not None:
        return ops.expand_dims(x, tuple(numbers))
    rank = x.ndim + ops.length(listed)
    kept = ops.first_nonzero(1 - marked(ops, listed, rank), x.ndim)
    return ops.reshape(x, ops.sizes(ops.scatter(ops.ones((rank,), INT64), kept, ops.vector(x.shape))))


@operator("Transpose")
def transpose(ops: Steps, x: X, *, perm: Ints | None = None) -> Any:
    axes = tuple(range(x.ndim))[::-1] if perm is None else perm
    if (narrow := value_of(x).narrow) and axes == (1, 0):  # A product may follow, which needs no floats.
        later = partial(ops.permute_dims, x, axes)
        return X(ops, Value(dense(x.dtype, x.shape[::-1]), later=later, narrow=narrow.transposed()))
    return ops.permute_dims(x, axes)


@operator("Expand")
def expand(ops: Steps, x: X, shape: X) -> Any:
    sizes = tuple(ops.sizes(shape))
    if (both := broadcast_shape(x.shape, sizes)) is None:
        raise ShapeError(f"x is {shape_text(x.shape)}, and does not broadcast with {sizes}")
    return x if both == x.shape else ops.broadcast_to(x, both)


@operator("Tile")
def tile(ops: Steps, x: X, repeats: X) -> Any:
    pairs = list(zip(ops.sizes(repeats), x.shape, strict=True))
    repeated = ops.broadcast_to(ops.expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), sum(pairs, ()))
    return ops.reshape(repeated, tuple(map(math.prod, pairs)))


@operator("Concat")
def concat(ops: Steps, *inputs: X, axis: int) -> Any:
    parts = [x for x in inputs if x.shape[x.axis(axis)] != 0] or inputs[:1]
    result = ops.concat(parts, axis) if parts[1:] else parts[0]
    if parts[1:] and result.ndim == 1 and ops.known(result) is None:
        value_of(result).parts = parts
    return result


@operator("Split")
def split(ops: Steps, x: X, split: X | Ints | None = None, *, axis: int = 0, num_outputs: int = 0) -> Any:
    length, count = x.shape[x.axis(axis)], ops.output_count
    if listed := given(ops, split):
        sizes = ops.sizes(listed)
    else:
        longest = -(-length // count)
        sizes = [*[longest] * (count - 1), length - longest * (count - 1)]
    if not isinstance(rest := length - sum(sizes), Size) and rest:
        raise ShapeError(f"the parts {sizes} do not add up to the axis's {length}")
    return [ops.narrow(x, axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


@operator("Pad")
def pad(
    ops: Steps, x: X, pads: X | Ints, value: X | float | None = None, axes: X | None = None, *, mode: str = "constant"
) -> Any:
    listed = given(ops, pads)
    assert listed
    widths = ops.reshape(listed, (2, ops.length(listed) // 2))
    if axes:
        widths = ops.sum(widths[..., None] * ops.equal(axes[:, None] % x.ndim, ops.arange(x.ndim)).astype(INT64), 1)
    both = ops.integers(widths)
    pairs = list(zip(both[: x.ndim], both[x.ndim :], strict=True))
    added = tuple(maximum(0, width) for pair in pairs for width in pair)
    # A negative width takes places away: after a constant has been added, and else before.
    if mode != "constant":
        x = _cropped(ops, x, pairs)
        return ops.pad(x, added, mode) if any(width != 0 for width in added) else x
    if isinstance(value, X) and (number := ops.numbers(value)) is not None:
        value = number[0] if number else 0
    if isinstance(value, X):
        x = ops.where(ops.pad(ops.full(x.shape, True), added), ops.pad(x, added), ops.scalar(value))
    elif any(width != 0 for width in added):
        x = ops.pad(x, added, constant_values=value or 0)
    return _cropped(ops, x, pairs)


def _cropped(ops: Steps, x: X, widths: Sequence[tuple[int, int]]) -> Any:
    for axis, pair in enumerate(widths):
        before, after = (maximum(0, width) - width for width in pair)
        x = x if before == after == 0 else ops.narrow(x, axis, before, x.shape[axis] - before - after)
    return x


def _blocks(x: X, size: int) -> Shape:
    if x.ndim != 4 or size < 1:
        raise ShapeError(f"x is {shape_text(x.shape)} and blocksize is {size}; it takes four axes, and one from 1")
    return x.shape


@operator("DepthToSpace")
def depth_to_space(ops: Steps, x: X, *, blocksize: int, mode: str = "DCR") -> Any:
    (count, channels, height, width), n = _blocks(x, blocksize), blocksize
    forms = {
        "DCR": ((n, n, channels // n**2), (0, 3, 4, 1, 5, 2)),
        "CRD": ((channels // n**2, n, n), (0, 1, 4, 2, 5, 3)),
    }
    depth, order = chosen("mode", mode, forms)
    x = ops.permute_dims(ops.reshape(x, (count, *depth, height, width)), order)
    return ops.reshape(x, (count, channels // n**2, height * n, width * n))


@operator("SpaceToDepth")
def space_to_depth(ops: Steps, x: X, *, blocksize: int, mode: str = "DCR") -> Any:
    (count, channels, height, width), n = _blocks(x, blocksize), blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    x = ops.permute_dims(ops.reshape(x, (count, channels, height // n, n, width // n, n)), order)
    return ops.reshape(x, (count, channels * n**2, height // n, width // n))
