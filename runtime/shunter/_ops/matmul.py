"""Matrix products, with NumPy's rules for batches and vectors."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import INT64, UINT64, DType, Shape, is_integer, shape_text
from shunter._errors import ShapeError
from shunter._layout import Layout, broadcast_strides, coalesce, dense, dense_strides, strided
from shunter._ops.along_axis import compared_in
from shunter._ops.base import Call, Cut, Op, Option, Specimen, Workload, broadcast_axis, broadcast_shape, call_type
from shunter._sizes import assume, equal


class Product(NamedTuple):
    """c[batch..., m, n] = a[batch..., m, k] @ b[batch..., k, n]. c is dense; a and b have these strides.

    An axis of size 1 has the stride of one element, so that it counts as contiguous.
    """

    batch: Shape
    m: int
    n: int
    k: int
    a_strides: Shape
    b_strides: Shape


def order_of(strides: Shape, itemsize: int) -> str:
    """Which way the matrices with these strides are contiguous."""
    return "rows" if strides[-1] == itemsize else "columns" if strides[-2] == itemsize else "strided"


@call_type
class MatmulCall(Call):
    batch: Shape
    transpose_a: bool
    transpose_b: bool

    @property
    def dtype(self) -> DType:
        return np.promote_types(self.inputs[0].dtype, self.inputs[1].dtype)

    @cached_property
    def product(self) -> Product:
        a_shape, a_strides = _as_matrices(self.inputs[0], self.transpose_a, vector_axis=1)
        b_shape, b_strides = _as_matrices(self.inputs[1], self.transpose_b, vector_axis=0)
        (m, k), n = a_shape[-2:], b_shape[-1]
        sizes, (a_batch, b_batch) = coalesce(
            self.batch,
            [
                broadcast_strides(shape[:-2], strides[:-2], self.batch)
                for shape, strides in ((a_shape, a_strides), (b_shape, b_strides))
            ],
        )
        a_strides = a_strides[-2:]
        if sizes and b_batch[-1] == 0 and (m == 1 or a_batch[-1] == m * a_strides[0]):
            # Matrices of a that follow each other and meet one b are one taller matrix.
            a_strides = (a_batch[-1] if m == 1 else a_strides[0], a_strides[1])
            m, sizes, a_batch, b_batch = m * sizes[-1], sizes[:-1], a_batch[:-1], b_batch[:-1]
        return Product(sizes, m, n, k, a_batch + a_strides, b_batch + b_strides[-2:])


def matmul_in(call: Call) -> MatmulCall:
    """The call itself, or the core of its group."""
    assert isinstance(call.core, MatmulCall)
    return call.core


class Matmul(Op):
    operands = ("a", "b")
    options = (Option.flag("transpose_a", False), Option.flag("transpose_b", False), Option.dtype())
    weights = 1

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> MatmulCall:
        (a, b), (transpose_a, transpose_b, wanted) = inputs, options
        shapes = f"matmul: a is {_text(a, transpose_a)} and b is {_text(b, transpose_b)}"
        if not a.rank or not b.rank:
            raise ShapeError(f"{shapes}; use multiply for a scalar")
        a_shape, _ = _as_matrices(a, transpose_a, vector_axis=1)
        b_shape, _ = _as_matrices(b, transpose_b, vector_axis=0)
        (m, k), (inner, n) = a_shape[-2:], b_shape[-2:]
        if not assume(equal(k, inner)):
            raise ShapeError(f"{shapes}; the inner sizes {k} and {inner} differ")
        batch = broadcast_shape(a_shape[:-2], b_shape[:-2])
        if batch is None:
            raise ShapeError(f"{shapes}; the batch sizes do not broadcast")

        natural = np.promote_types(a.dtype, b.dtype)
        result = natural if wanted is None else wanted
        self.require_result_dtype(natural, result)
        # Its products have the same bits as int64's, and a narrower integer takes the lowest of them.
        is_uint64 = is_integer(result) and UINT64 in (natural, result)
        computed_in = INT64 if is_uint64 else compared_in(np.promote_types(natural, result))
        output = dense(result, batch + (m,) * (a.rank > 1) + (n,) * (b.rank > 1))

        flops = 2 * output.size * k
        return MatmulCall(self, inputs, (output,), computed_in, flops, batch, transpose_a, transpose_b)

    def cuts(self, call: MatmulCall) -> Iterator[Cut]:
        (a, b), (transpose_a, transpose_b) = call.inputs, (call.transpose_a, call.transpose_b)
        batch_rank = max(a.rank, b.rank, 2) - 2
        for axis in range(batch_rank):
            yield Cut(axis, tuple(broadcast_axis(x.shape[:-2], axis - batch_rank) for x in call.inputs))
        if a.rank > 1:
            yield Cut(batch_rank, (a.rank - 2 + transpose_a, None))
        if b.rank > 1:
            yield Cut(call.outputs[0].rank - 1, (None, b.rank - 1 - transpose_b))

    def workload(self, call: MatmulCall) -> Workload:
        product = call.product
        return Workload(",".join(_orders(call)), (math.prod(product.batch), product.m, product.n, product.k))

    def specimen(self, call: MatmulCall, extents: Shape) -> Specimen:
        count, m, n, k = extents
        batch = (count,) * (count > 1)
        a, b = call.inputs
        a_by_columns, b_by_columns = (order == "columns" for order in _orders(call))
        b_is_shared = not any(call.product.b_strides[:-2])
        inputs = (
            _matrices(a.dtype, batch, (m, k), a_by_columns),
            _matrices(b.dtype, (1,) * len(batch) if b_is_shared else batch, (k, n), b_by_columns),
        )
        return Specimen(inputs, (False, False, call.outputs[0].dtype), by_rows=1 + len(batch))


def _text(x: Layout, transposed: bool) -> str:
    return shape_text(x.shape) + " (transposed)" * (transposed and x.rank > 1)


def _as_matrices(x: Layout, transposed: bool, vector_axis: int) -> tuple[Shape, Shape]:
    axes = list(zip(x.shape, x.strides, strict=True))
    if x.rank == 1:
        axes.insert(1 - vector_axis, (1, 0))
    elif transposed:
        axes[-2:] = axes[-1], axes[-2]
    return tuple(size for size, _ in axes), tuple(x.dtype.itemsize if size == 1 else step for size, step in axes)


def _orders(call: MatmulCall) -> tuple[str, str]:
    product = call.product
    a, b = call.inputs
    return order_of(product.a_strides, a.dtype.itemsize), order_of(product.b_strides, b.dtype.itemsize)


def _matrices(dtype: DType, batch: Shape, shape: Shape, by_columns: bool) -> Layout:
    if not by_columns:
        return dense(dtype, batch + shape)
    *outer, columns, rows = dense_strides(batch + shape[::-1], dtype.itemsize)
    return strided(dtype, batch + shape, (*outer, rows, columns))


MATMUL = Matmul("matmul", "The matrix product a @ b; dtype is the result's, and int8 into int32 is exact.")
