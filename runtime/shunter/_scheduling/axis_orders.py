"""The axes in which an op is computed. An op that reads a view is computed on what the view shows, where that pays.

A convolution's result lies with its channels last. The ops that follow keep it so, and then no convolution has to copy
its images. And elementwise ops and topk on a view of a product are done in the product's own shape, to fuse with it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from shunter._dtypes import Shape
from shunter._layout import broadcast_strides, dense, reshaped_strides, strided
from shunter._ops.along_axis import TOPK, Reduction
from shunter._ops.base import Op, broadcast_shape
from shunter._ops.elementwise import ASTYPE, Elementwise
from shunter._ops.gathering import TAKE
from shunter._ops.movement import CONCAT, PAD, widths_for
from shunter._scheduling import Value
from shunter._scheduling.fusion import Term
from shunter._scheduling.terms import is_all_of, permuted, same_shape


class Moved(NamedTuple):
    """An op's operands and options in other axes. Its result is then permuted, or else reshaped."""

    operands: list[Term]
    options: tuple[Any, ...]
    axes: Shape | None = None
    shape: Shape = ()

    def restored(self, result: Value) -> Value:
        return (
            permuted(result, self.axes) if self.axes else Value(result.buffer, dense(result.layout.dtype, self.shape))
        )


def _has_channels_last(x: Term, products: Mapping[int, Value]) -> bool:
    layout, item = x.layout, x.layout.dtype.itemsize
    if not isinstance(x, Value) or layout.rank < 3 or layout.strides[1] != item:
        return False
    if layout.shape[1] != 1 and layout.strides[-1] != item:
        return True
    return x.buffer in products and layout != dense(layout.dtype, layout.shape)


def with_channels_last(
    op: Op, operands: Sequence[Term], options: tuple[Any, ...], products: Mapping[int, Value]
) -> Moved | None:
    rank = max((x.layout.rank for x in operands), default=0)
    if not any(x.layout.rank == rank and _has_channels_last(x, products) for x in operands):
        return None
    order, back = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))
    first, rest = operands[0], list(operands[1:])
    if isinstance(op, Elementwise):
        if op is ASTYPE and options[0] == first.layout.dtype:  # A copy is asked for to get the usual order.
            return None
        rest = [permuted(cast(Any, x), order) if x.layout.rank else x for x in rest]
    elif op is CONCAT and all(x.layout.rank == rank for x in operands):
        rest, options = [permuted(cast(Any, x), order) for x in rest], (back[op.axis_of(first.layout, options[0])],)
    elif op is TAKE and rest[0].layout.rank == 1:
        options = (back[op.axis_of(first.layout, options[0])], *options[1:])
    elif op is PAD:
        widths = widths_for(first.layout.shape, options[0])
        options = (tuple(width for axis in order for width in widths[2 * axis : 2 * axis + 2]), *options[1:])
    elif type(op) is Reduction and options[1]:
        options = (tuple(back[axis] for axis in op.describe((first.layout,), options).axes), True)
    else:
        return None
    return Moved([permuted(cast(Any, first), order) if first.layout.rank else first, *rest], options, back)


def in_a_products_shape(
    operands: Sequence[Term], options: tuple[Any, ...], products: Mapping[int, Value]
) -> Moved | None:
    """For an elementwise op. `products` are the results of products, and of the elementwise ops that follow them."""
    seen = [x for x in operands if isinstance(x, Value) and x.buffer in products]
    if not seen:
        return None
    x, product = seen[-1], products[seen[-1].buffer]
    shape = broadcast_shape(*(each.layout.shape for each in operands))
    if not (
        shape and is_all_of(x, product) and same_shape(shape, (1,) * (len(shape) - x.layout.rank) + x.layout.shape)
    ):
        return None
    if x == product and len(shape) == x.layout.rank:
        return None
    moved = [product if each == x else _reshaped(each, shape, product.layout.shape) for each in operands]
    return None if None in moved else Moved(cast(list[Term], moved), options, shape=shape)


def in_a_products_order(
    op: Op, operands: Sequence[Term], options: tuple[Any, ...], products: Mapping[int, Value]
) -> Moved | None:
    """For an elementwise op or a topk on a transposed product."""
    scores = [x for x in operands if isinstance(x, Value) and x.buffer in products and x.layout.rank == 2]
    if not any(x != products[x.buffer] == permuted(x, (1, 0)) for x in scores):
        return None
    if any(x.layout.rank > 2 for x in operands):
        return None
    if op is TOPK:
        k, axis, largest = options
        options = k, 1 - op.axis_of(operands[0].layout, axis), largest
    return Moved([permuted(cast(Any, x), (1, 0)) if x.layout.rank else x for x in operands], options, (1, 0))


def along_a_products_axis(
    operands: Sequence[Term], options: tuple[Any, ...], products: Mapping[int, Value]
) -> Moved | None:
    """For a topk on a reshaped product, such as one without its axes of size 1."""
    (x, *masks), (k, _, largest) = operands, options
    if not isinstance(x, Value) or (product := products.get(x.buffer, x)) == x or not is_all_of(x, product):
        return None
    call, own = TOPK.describe(tuple(each.layout for each in operands), options), product.layout
    line = x.layout.shape[call.axes[0]], x.layout.strides[call.axes[0]]
    axes = [axis for axis in range(own.rank) if same_shape(line, (own.shape[axis], own.strides[axis]))]
    moved = [_reshaped(mask, x.layout.shape, own.shape) for mask in masks]
    if not axes or None in moved:
        return None
    return Moved([product, *cast(list[Term], moved)], (k, axes[-1], largest), shape=call.outputs[0].shape)


def _reshaped(x: Term, shape: Shape, wanted: Shape) -> Term | None:
    """For an operand that is broadcast to `shape`."""
    layout = x.layout
    strides = reshaped_strides(
        shape, broadcast_strides(layout.shape, layout.strides, shape), wanted, layout.dtype.itemsize
    )
    if strides is None:
        return None
    sizes = tuple(1 if stride == 0 else size for size, stride in zip(wanted, strides, strict=True))
    return x._replace(layout=strided(layout.dtype, sizes, strides))
