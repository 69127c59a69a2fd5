"""Reductions, scans and selections along axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from shunter._dtypes import FLOAT64, INT64, is_integer
from shunter._onnx.operators.indexing import along
from shunter._onnx.operators.shapes import around, given, marked, without_axes
from shunter._onnx.operators.table import OPERATORS, Ints, X, operator
from shunter._onnx.steps import Steps
from shunter._ops.folds import Fold
from shunter._sizes import is_certain


def _extreme(fold: Fold, ops: Steps, x: X, axes: Ints, keepdims: bool) -> Any:
    """That of no values is the worst one."""
    if not all(is_certain(x.shape[axis] > 0) for axis in axes):
        x = ops.at_least_one(x, axes, fold.neutral(x.dtype).item())
    return (ops.max if fold is Fold.MAX else ops.min)(x, axes, keepdims)


def _floats(x: X) -> X:
    return x.astype(FLOAT64) if is_integer(x.dtype) else x


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": lambda ops, x, *how: ops.sum(x, *how),
    "Mean": lambda ops, x, *how: ops.mean(x, *how),
    "Prod": lambda ops, x, *how: ops.prod(x, *how),
    "Max": partial(_extreme, Fold.MAX),
    "Min": partial(_extreme, Fold.MIN),
    "L1": lambda ops, x, *how: ops.sum(ops.abs(x), *how),
    "L2": lambda ops, x, *how: ops.norm(_floats(x), *how),
    "SumSquare": lambda ops, x, *how: ops.sum(x * x, *how),
    "LogSum": lambda ops, x, *how: ops.log(ops.sum(x, *how)),
    "LogSumExp": lambda ops, x, *how: ops.logsumexp(x, *how),
}


def _reduced(
    fold: Callable[..., Any],
    ops: Steps,
    x: X,
    axes: X | Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    listed = given(ops, axes)
    if listed is None or listed.size == 0:
        return fold(ops, x, () if noop_with_empty_axes else tuple(range(x.ndim)), bool(keepdims)).astype(x.dtype)
    if numbers := ops.numbers(listed):
        return fold(ops, x, tuple(sorted({x.axis(axis) for axis in numbers})), bool(keepdims)).astype(x.dtype)
    # Each axis becomes two, of which the second is reduced. The data say which of them has the axis's size.
    is_reduced = marked(ops, listed, x.ndim)[:, None]
    sizes = ops.sizes(ops.where(ops.equal(is_reduced, ops.arange(2)), ops.vector(x.shape)[:, None], 1))
    result = fold(ops, ops.reshape(x, sizes), tuple(range(1, len(sizes), 2)), False).astype(x.dtype)
    return result if keepdims else without_axes(ops, result, listed)


OPERATORS.update((f"Reduce{name}", partial(_reduced, fold)) for name, fold in _REDUCTIONS.items())


def _place_of(op: str, ops: Steps, x: X, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    if not select_last_index:
        return getattr(ops, op)(x, axis, bool(keepdims))
    return ops.subtract(x.shape[x.axis(axis)] - 1, getattr(ops, op)(ops.flip(x, (axis,)), axis, bool(keepdims)))


def _running(op: str, ops: Steps, x: X, axis: X, *, exclusive: int = 0, reverse: int = 0) -> Any:
    lines, at = around(ops, x, axis)
    result = getattr(ops, op)(ops.flip(lines, (at,)) if reverse else lines, at, include_initial=bool(exclusive))
    result = ops.narrow(result, at, 0, lines.shape[at]) if exclusive else result
    return ops.reshape(ops.flip(result, (at,)) if reverse else result, x.shape).astype(x.dtype)


OPERATORS.update(ArgMax=partial(_place_of, "argmax"), ArgMin=partial(_place_of, "argmin"))
OPERATORS.update(CumSum=partial(_running, "cumulative_sum"), CumProd=partial(_running, "cumulative_prod"))


def _hardmax(ops: Steps, x: X, axis: int) -> Any:
    places = along(ops.arange(x.shape[axis]), x.axis(axis), x.ndim)
    return ops.equal(ops.argmax(x, axis, keepdims=True), places).astype(x.dtype)


def _normalizing(function: Callable[..., Any], ops: Steps, x: X, *, axis: int | None = None) -> Any:
    """Before opset 13, all axes from `axis` on count as one."""
    first = x.axis((1 if ops.opset < 13 else -1) if axis is None else axis)
    if ops.opset >= 13 or first == x.ndim - 1:
        return function(ops, x, first)
    return ops.reshape(function(ops, ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first:]))), first), x.shape)


OPERATORS.update(
    Softmax=partial(_normalizing, lambda ops, x, axis: ops.softmax(x, axis)),
    LogSoftmax=partial(_normalizing, lambda ops, x, axis: ops.log_softmax(x, axis)),
    Hardmax=partial(_normalizing, _hardmax),
)


@operator("TopK")
def topk(ops: Steps, x: X, k: X | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    values, indices = ops.topk(x, ops.sizes(k)[0] if isinstance(k, X) else k, axis, bool(largest))
    return values, indices.astype(INT64)
