"""The products and norms of linear algebra."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from shunter._dtypes import DType, Shape, shape_text
from shunter._errors import ArgumentError, ShapeError
from shunter._ops.base import Option, without_half
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._ops.composites.contraction import dots
from shunter._ops.composites.statistics import AXES, KEEPDIMS, averaged_dtype
from shunter._options import parse_choice, parse_integer
from shunter._sizes import assume, equal, fixed

_AXIS = Option.integer("axis", -1)
# These need a factorization, which is no op.
FACTORIZATIONS = "cholesky det eig eigh eigvals eigvalsh inv matrix_rank pinv qr slogdet solve svd svdvals".split()  # noqa: SIM905
BY_SINGULAR_VALUES = ("2", "-2", "nuc")


def only_eagerly(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} needs a factorization, which LAPACK does on the host and only in eager Python: not in a trace, a "
        "pipeline, the service or export. Compute it beforehand with shunter.linalg, and pass the result in"
    )


def _vectors(ops: Ops, a: Placeholder, b: Placeholder, axis: int) -> tuple[Any, Any]:
    """Both with that axis last."""
    if not all(-x.ndim <= axis < x.ndim for x in (a, b)) or not assume(equal(a.shape[axis], b.shape[axis])):
        raise ShapeError(f"a is {shape_text(a.shape)} and b is {shape_text(b.shape)}; they must agree in axis {axis}")
    return ops.moveaxis(a, axis, -1), ops.moveaxis(b, axis, -1)


@composite(_AXIS)
def vecdot(ops: Ops, a: Placeholder, b: Placeholder, axis: int) -> Any:
    """The dot products of the vectors along an axis; the other axes broadcast."""
    a, b = _vectors(ops, a, b, axis)
    return ops.matmul(a, b) if b.ndim == 1 else dots(ops, a, b, (-1,))


@composite(_AXIS)
def cross(ops: Ops, a: Placeholder, b: Placeholder, axis: int) -> Any:
    """The cross products of the vectors of three along an axis; the other axes broadcast."""
    a, b = _vectors(ops, a, b, axis)
    if not assume(equal(a.shape[-1], 3)):
        raise ShapeError(f"takes vectors of 3, but axis {axis} has {a.shape[-1]}")
    dtype = np.result_type(a.dtype, b.dtype)
    a = a.astype(without_half(dtype))
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return ops.stack([part.astype(dtype) for part in parts], axis)


@composite()
def outer(ops: Ops, a: Placeholder, b: Placeholder) -> Any:
    """The matrix of each element of a times each of b."""
    return a.flattened()[:, None] * b.flattened()


@composite(Option.size("offset", 0), Option.dtype())
def trace(ops: Ops, x: Placeholder, offset: int, dtype: DType | None) -> Any:
    """The sum along a diagonal of the last two axes."""
    return ops.sum(ops.diagonal(x, offset), -1, dtype=dtype)


def require_matrices(shape: Shape, square: bool = False) -> None:
    if len(shape) < 2 or (square and not assume(equal(*shape[-2:]))):
        raise ShapeError(f"x is {shape_text(shape)}, and must be a {'square ' * square}matrix or a stack of them")


@composite(Option("n", "integer", lambda value: parse_integer(value, highest=2**63)))
def matrix_power(ops: Ops, x: Placeholder, n: int) -> Any:
    """A square matrix times itself, n times."""
    require_matrices(x.shape, square=True)
    if n < 0:
        raise only_eagerly("a negative power")
    result = x if n else ops.broadcast_to(ops.eye(x.shape[-1], dtype=x.dtype), x.shape)
    for bit in f"{n:b}"[1:]:
        result = ops.matmul(result, result, dtype=without_half(x.dtype))
        result = ops.matmul(result, x) if bit == "1" else result
    return result.astype(x.dtype)


def _parse_order(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and not math.isnan(order := float(value)):
            return order
    raise ValueError("must be a number, which may be infinite")


def _largest(ops: Ops, sizes: Placeholder, axis: Shape | None, keepdims: bool) -> Any:
    """Of values that are not negative, so that of none it is 0."""
    return (ops.max if fixed(sizes.size > 0) else ops.sum)(sizes, axis, keepdims)


@composite(AXES, KEEPDIMS, Option("ord", "number", _parse_order, 2))
def vector_norm(ops: Ops, x: Placeholder, axis: Shape | None, keepdims: bool, ord: float) -> Any:
    """sum(abs(x) ** ord) ** (1 / ord). Infinite orders give the largest and the least, and 0 counts what is not 0."""
    dtype = averaged_dtype(x)
    if ord == 2:
        return ops.norm(x, axis, keepdims)
    sizes = ops.abs(x.astype(without_half(dtype)))
    if ord in (0, 1):
        return (ops.sum if ord else ops.count_nonzero)(sizes, axis, keepdims).astype(dtype)
    if math.isinf(ord):
        return (_largest(ops, sizes, axis, keepdims) if ord > 0 else ops.min(sizes, axis, keepdims)).astype(dtype)
    # In units of the value that counts most, the powers neither overflow nor vanish.
    unit = _largest(ops, sizes, axis, True) if ord > 0 or not fixed(x.size > 0) else ops.min(sizes, axis, True)
    unit = ops.where((unit > 0) & (unit < math.inf), unit, 1)
    total = ops.sum(ops.pow(sizes / unit, ord), axis, keepdims)
    return (ops.pow(total, 1 / ord) * ops.reshape(unit, total.shape)).astype(dtype)


def parse_matrix_order(value: Any) -> str:
    with suppress(ValueError):
        value = f"{_parse_order(value):.17g}"
    return parse_choice("fro", "1", "-1", "inf", "-inf", *BY_SINGULAR_VALUES)(value)


@composite(KEEPDIMS, Option("ord", "word", parse_matrix_order, "fro"))
def matrix_norm(ops: Ops, x: Placeholder, keepdims: bool, ord: str) -> Any:
    """Over the last two axes: "fro", or the largest sum of a column (1) or a row (inf), or the least (-1, -inf)."""
    require_matrices(x.shape)
    if ord in BY_SINGULAR_VALUES:
        raise only_eagerly(f"ord={ord}")
    if ord == "fro":
        return ops.norm(x, (-2, -1), keepdims)
    sums = ops.vector_norm(x, -1 if ord.endswith("inf") else -2, True, 1)
    return ops.min(sums, (-2, -1), keepdims) if ord.startswith("-") else _largest(ops, sums, (-2, -1), keepdims)
