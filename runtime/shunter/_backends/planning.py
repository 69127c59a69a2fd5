"""What the planners of all devices share: strided operands in slots, and the normal forms of ops."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from shunter._dtypes import DType, Shape
from shunter._errors import DTypeError, StoppedError
from shunter._layout import Layout, broadcast_strides, coalesce, dense_strides, reshaped_strides
from shunter._ops.along_axis import FoldCall
from shunter._ops.base import Call
from shunter._ops.gathering import IndexedCall
from shunter._ops.layers import AttentionCall, AttentionSizes, NormCall
from shunter._ops.matmul import matmul_in

_ALIGNMENT = 256
_INDEX_OUT_OF_RANGE, _OUTSIDE_DOMAIN, _CANCELLED = 1, 2, 3


@dataclass(frozen=True, slots=True)
class Operand:
    """Strided data in one of a plan's slots."""

    slot: int
    offset: int
    dtype: DType
    shape: Shape
    strides: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def seen_as(self, shape: Iterable[int], strides: Iterable[int]) -> "Operand":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def permuted(self, axes: Sequence[int]) -> "Operand":
        return self.seen_as((self.shape[axis] for axis in axes), (self.strides[axis] for axis in axes))

    def with_axis_last(self, axis: int) -> "Operand":
        return self.permuted([other for other in range(len(self.shape)) if other != axis] + [axis])

    def part(self, axis: int, start: int, size: int) -> "Operand":
        shape = list(self.shape)
        shape[axis] = size
        return replace(self, offset=self.offset + start * self.strides[axis], shape=tuple(shape))

    def broadcast_to(self, shape: Shape) -> "Operand":
        return self.seen_as(shape, broadcast_strides(self.shape, self.strides, shape))

    def reshaped(self, shape: Shape) -> "Operand | None":
        strides = reshaped_strides(self.shape, self.strides, shape, self.dtype.itemsize)
        return None if strides is None else self.seen_as(shape, strides)

    def densely(self, shape: Shape) -> "Operand":
        """A dense operand in another shape."""
        return self.seen_as(shape, dense_strides(shape, self.dtype.itemsize))


class Slots:
    """A plan's operands: the call's inputs and outputs, and one more slot that holds all temporaries."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.operands = [Operand(slot, 0, x.dtype, x.shape, x.strides) for slot, x in enumerate(layouts)]
        self.temporary_bytes = 0

    def temporary(self, dtype: DType, shape: Shape) -> Operand:
        operand = Operand(len(self.operands), self.temporary_bytes, dtype, (), ()).densely(shape)
        self.temporary_bytes += round_up(operand.size * dtype.itemsize, _ALIGNMENT)
        return operand


@dataclass(frozen=True, slots=True)
class MatmulOperands:
    a: Operand
    b: Operand
    c: Operand

    @classmethod
    def of(cls, call: Call, c: Operand | None = None) -> "MatmulOperands":
        p, (a, b) = matmul_in(call).product, call.core.inputs
        return cls(
            Operand(0, 0, a.dtype, (*p.batch, p.m, p.k), p.a_strides),
            Operand(1, 0, b.dtype, (*p.batch, p.k, p.n), p.b_strides),
            (c or Operand(2, 0, call.computed_in, (), ())).densely((*p.batch, p.m, p.n)),
        )

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        *batch, m, n = self.c.shape
        return math.prod(batch), m, n, self.a.shape[-1]

    def transposed(self) -> "MatmulOperands":
        rank = len(self.c.shape)
        axes = (*range(rank - 2), rank - 1, rank - 2)
        return MatmulOperands(self.b.permuted(axes), self.a.permuted(axes), self.c.permuted(axes))


def with_fewest_batch_axes(operands: Sequence[Operand], inner_rank: int, least: int = 0) -> list[Operand]:
    """Operands that share all but their last `inner_rank` axes, with those merged, down to `least`, where all allow."""
    batch, strides = coalesce(operands[0].shape[:-inner_rank], [x.strides[:-inner_rank] for x in operands])
    padding = max(0, least - len(batch))
    return [
        x.seen_as((1,) * padding + batch + x.shape[-inner_rank:], (0,) * padding + steps + x.strides[-inner_rank:])
        for x, steps in zip(operands, strides, strict=True)
    ]


def attention_operands(call: AttentionCall, operands: Sequence[Operand]) -> list[Operand]:
    """q, k, v, the mask if there is one, and the output, as matrices over the same few batch axes."""
    sizes: AttentionSizes = call.sizes
    q, k, v, *masks, out = (_with_heads_grouped(call, x) for x in operands)
    batch = out.shape[:-2]
    matrices = [x.broadcast_to(batch + x.shape[-2:]) for x in (q, k, v)]
    matrices += [mask.broadcast_to((*batch, sizes.queries, sizes.keys)) for mask in masks]
    # Rows of one element count as contiguous.
    matrices = [x.seen_as(x.shape, (*x.strides[:-1], x.dtype.itemsize)) if x.shape[-1] == 1 else x for x in matrices]
    q, k, v, *rest = with_fewest_batch_axes([*matrices, out], 2)
    if sizes.queries == 1 and len(q.shape) > 2 and k.strides[-3] == v.strides[-3] == 0 and not call.hides_later_keys:
        # Heads of one query that share their keys and values are queries of one head, which reads those once.
        q, *rest = (x.seen_as(x.shape[:-2] + x.shape[-1:], x.strides[:-2] + x.strides[-1:]) for x in (q, *rest))
        k, v = (x.seen_as(x.shape[:-3] + x.shape[-2:], x.strides[:-3] + x.strides[-2:]) for x in (k, v))
    return [q, k, v, *rest]


def _with_heads_grouped(call: AttentionCall, x: Operand) -> Operand:
    if (shape := call.with_heads_grouped(x.shape)) == x.shape:
        return x
    return x.seen_as(shape, (*x.strides[:-3], shape[-3] * x.strides[-3], *x.strides[-3:]))


def merged_attention_sizes(call: AttentionCall) -> AttentionSizes:
    q, _, v, *_ = attention_operands(call, Slots(call.inputs + call.outputs).operands)
    return AttentionSizes(q.shape[:-2], q.shape[-2], v.shape[-2], q.shape[-1], v.shape[-1])


def norm_vectors(call: NormCall, operands: Sequence[Operand]) -> dict[str, Operand]:
    """Those of the weight and the bias that are there, each as long as a row."""
    length = call.inputs[0].shape[-1]
    return {
        name: vector.seen_as((length,), (vector.strides[-1] if vector.size > 1 else 0,))
        for name, vector in zip(call.names[1:], operands[1:-1], strict=True)
    }


def may_leave_range(reduction: FoldCall, total: DType) -> bool:
    """Whether a total in this dtype can overflow or underflow, although the mean or norm that it gives would not."""
    return (reduction.averages or reduction.fold.squares) and reduction.inputs[0].dtype == total


def kept_axes_first(xs: Sequence[Operand], out: Operand, axes: tuple[int, ...]) -> tuple[list[Operand], Operand, int]:
    """Operands of one shape, and out, over the fewest axes, at least one kept and one folded; and how many are kept.

    The folded axes go in the order of the first operand's memory.
    """

    def merged(order: list[int]) -> tuple[Shape, list[Shape]]:
        shape, strides = coalesce(xs[0].permuted(order).shape, [x.permuted(order).strides for x in xs])
        return (shape, strides) if shape else ((1,), [(x.dtype.itemsize,) for x in xs])

    kept, outer = merged([axis for axis in range(len(xs[0].shape)) if axis not in axes])
    folded, inner = merged(sorted(axes, key=lambda axis: -abs(xs[0].strides[axis])))
    xs = [x.seen_as(kept + folded, first + last) for x, first, last in zip(xs, outer, inner, strict=True)]
    return xs, out.densely(kept + (1,) * len(folded)), len(kept)


def concat_parts(operands: Sequence[Operand], axis: int) -> Iterator[tuple[Operand, Operand]]:
    """Each input, with the part of the output that it fills."""
    *inputs, out = operands
    start = 0
    for x in inputs:
        yield x, out.part(axis, start, x.shape[axis])
        start += x.shape[axis]


def raise_fault(call: Call | None, fault: int, value: int) -> None:
    if fault == _INDEX_OUT_OF_RANGE:
        assert isinstance(call, IndexedCall)
        raise call.out_of_range(value)
    if fault == _OUTSIDE_DOMAIN:
        raise DTypeError("pow: integers have no negative powers; convert to a float with astype")
    if fault == _CANCELLED:
        raise StoppedError


def divide_up(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return divide_up(size, step) * step
