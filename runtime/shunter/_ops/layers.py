"""The layers of a transformer that are more than a chain of other ops: attention and the two norms."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import DType, Shape, is_integer, shape_text
from shunter._errors import DTypeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import (
    Call,
    Cut,
    Op,
    OperandType,
    Option,
    Specimen,
    Workload,
    broadcast_axis,
    broadcast_shape,
    broadcasts_to,
    call_type,
    default_dtype,
    float_dtype,
    without_half,
)
from shunter._options import parse_real
from shunter._sizes import assume, choose, equal, maximum, minimum

LOWER_RIGHT = "lower_right"


def _result_dtype(dtypes: list[DType]) -> DType:
    return float_dtype(reduce(np.promote_types, dtypes))


@call_type
class NormCall(Call):
    eps: float
    centred: bool
    names: tuple[str, ...]  # of the inputs


class Norm(Op):
    optional_operands_last = False
    options = (Option("eps", "number", partial(parse_real, lowest=0), 1e-5),)

    def __init__(self, name: str, summary: str, centred: bool) -> None:
        super().__init__(name, summary)
        self.centred = centred
        self.optional_operands = ("weight", "bias") if centred else ("weight",)

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        result = _result_dtype([default_dtype(types[0]), *(kind for kind in types if isinstance(kind, np.dtype))])
        return tuple(kind if isinstance(kind, np.dtype) else result for kind in types)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> NormCall:
        x, names = inputs[0], self.operand_names(len(inputs), options)
        if not x.rank:
            raise ShapeError(f"{self.name}: x is a scalar, which has no last axis; reshape it to a vector")
        for name, vector in zip(names[1:], inputs[1:], strict=True):
            if not broadcasts_to(vector.shape, (1,) * vector.rank + x.shape[-1:]):
                raise ShapeError(
                    f"{self.name}: x is {shape_text(x.shape)} and {name} is {shape_text(vector.shape)}; "
                    f"{name} must be a vector or a single row of {x.shape[-1]}, or one number"
                )
        output = dense(_result_dtype([operand.dtype for operand in inputs]), x.shape)
        flops = (3 + 2 * self.centred + len(inputs) - 1) * x.size
        return NormCall(self, inputs, (output,), without_half(output.dtype), flops, options[0], self.centred, names)

    def cuts(self, call: Call) -> Iterator[Cut]:
        return (Cut(axis, (axis, *(None for _ in call.inputs[1:]))) for axis in range(call.inputs[0].rank - 1))

    def workload(self, call: Call) -> Workload:
        x = call.inputs[0]
        return Workload("dense" if x.is_dense else "strided", (math.prod(x.shape[:-1]), x.shape[-1]))

    def specimen(self, call: NormCall, extents: Shape) -> Specimen:
        x, *vectors = call.inputs
        inputs = (dense(x.dtype, extents), *(dense(vector.dtype, extents[1:]) for vector in vectors))
        _, options = self.bind((), dict(zip(call.names, inputs, strict=True)) | {"eps": 1.0})
        return Specimen(inputs, options, by_rows=1)


class AttentionSizes(NamedTuple):
    batch: Shape
    queries: int
    keys: int
    width: int  # of a query and of a key
    value_width: int

    def pairs(self, causal: bool | str) -> int:
        """How many scores one matrix has, less those above the diagonal if it is causal."""
        side = minimum(self.queries, self.keys)
        whole_lines = (self.keys if causal == LOWER_RIGHT else self.queries) - side
        return side * (side + 1) // 2 + whole_lines * side if causal else self.queries * self.keys


@call_type
class AttentionCall(Call):
    sizes: AttentionSizes
    causal: bool | str
    given_scale: float | None

    @property
    def diagonal(self) -> int:
        """If it is causal, query i sees no key after diagonal + i."""
        return self.sizes.keys - self.sizes.queries if self.causal == LOWER_RIGHT else 0

    @property
    def hides_later_keys(self) -> bool:
        return bool(self.causal) and self.diagonal + 1 < self.sizes.keys

    @property
    def sharing_heads(self) -> int:
        """How many neighbouring heads of q have the same keys and values."""
        heads, own = _heads(self.outputs[0].shape), max(_heads(x.shape) for x in self.inputs[1:3])
        return heads // own if heads > own > 0 else 1

    def with_heads_grouped(self, shape: Shape) -> Shape:
        """An operand's or the result's shape, with the heads as two axes if that is what makes them broadcast."""
        heads = _heads(self.outputs[0].shape)
        if len(shape) < 3 or self.sharing_heads in (1, heads):
            return shape
        inner = self.sharing_heads if shape[-3] == heads else 1
        return (*shape[:-3], shape[-3] // inner, inner, *shape[-2:])

    @property
    def scale(self) -> float:
        return max(1, self.sizes.width) ** -0.5 if self.given_scale is None else self.given_scale


class Attention(Op):
    operands = ("q", "k", "v")
    optional_operands = ("mask",)
    optional_operands_last = False
    options = (Option.flag("causal", False, LOWER_RIGHT), Option("scale", "number", parse_real, None))

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        own = super().operand_dtypes(types)
        scores = without_half(_result_dtype(list(own[:3])))
        return tuple(scores if kind is float else dtype for kind, dtype in zip(types, own, strict=True))

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> AttentionCall:
        (q, k, v, *masks), (causal, scale) = inputs, options
        sizes = _attention_sizes(q.shape, k.shape, v.shape)
        for mask in masks:
            _check_mask(mask, (*sizes.batch, sizes.queries, sizes.keys))
        output = dense(_result_dtype([q.dtype, k.dtype, v.dtype]), (*sizes.batch, sizes.queries, sizes.value_width))
        flops = 2 * math.prod(sizes.batch) * sizes.pairs(causal) * (sizes.width + sizes.value_width)
        return AttentionCall(self, inputs, (output,), without_half(output.dtype), flops, sizes, causal, scale)

    def cuts(self, call: AttentionCall) -> Iterator[Cut]:
        (q, _, v, *masks), rank = call.inputs, call.outputs[0].rank
        are_grouped = 1 < call.sharing_heads < _heads(call.outputs[0].shape)
        for axis in range(rank - 2 - are_grouped):
            yield Cut(axis, tuple(broadcast_axis(x.shape, axis - rank) for x in call.inputs))
        if not call.causal:  # or the later queries would lose their positions
            yield Cut(rank - 2, (q.rank - 2, None, None, *(broadcast_axis(mask.shape, -2) for mask in masks)))
        yield Cut(rank - 1, (None, None, v.rank - 1, *(None for _ in masks)))

    def workload(self, call: AttentionCall) -> Workload:
        sizes, layout = call.sizes, "full"
        if call.hides_later_keys:
            layout = LOWER_RIGHT if call.causal == LOWER_RIGHT else "causal"
        # Heads of one query that share their keys and values run as the queries of one head.
        joined = call.sharing_heads if sizes.queries == 1 and layout == "full" else 1
        extents = math.prod(sizes.batch) // joined, sizes.queries * joined, sizes.keys, sizes.width, sizes.value_width
        return Workload(layout + ", mask by query" * _masks_by_query(call), extents)

    def specimen(self, call: AttentionCall, extents: Shape) -> Specimen:
        count, queries, keys, width, value_width = extents
        shapes = [(queries, width), (keys, width), (keys, value_width), (queries if _masks_by_query(call) else 1, keys)]
        inputs = tuple(dense(x.dtype, (count, *shape)) for x, shape in zip(call.inputs, shapes, strict=False))
        # Specimens are positive, so that with the usual scale their scores would grow with the width.
        return Specimen(inputs, (call.hides_later_keys and call.causal, 1 / max(1, width)), by_rows=len(inputs))


def _attention_sizes(q: Shape, k: Shape, v: Shape) -> AttentionSizes:
    shapes = f"attention: q is {shape_text(q)}, k is {shape_text(k)} and v is {shape_text(v)}"
    if min(len(q), len(k), len(v)) < 2:
        raise ShapeError(f"{shapes}; each needs the axes (..., length, width), so reshape a vector to one row")
    if not assume(equal(q[-1], k[-1])):
        raise ShapeError(f"{shapes}; q and k must have the same width, their last size, not {q[-1]} and {k[-1]}")
    if not assume(equal(k[-2], v[-2])):
        raise ShapeError(f"{shapes}; k and v must have a row for each key, but have {k[-2]} and {v[-2]}")
    shared = broadcast_shape(k[:-2], v[:-2])
    batch = None if shared is None else _batch_of(q[:-2], shared)
    if batch is None:
        raise ShapeError(
            f"{shapes}; the batch sizes do not broadcast, so make each equal or 1, or q's heads a multiple of k's"
        )
    return AttentionSizes(batch, q[-2], k[-2], q[-1], v[-1])


def _batch_of(q: Shape, shared: Shape) -> Shape | None:
    """They broadcast, but for the last axis: there q may have a multiple of the heads of the keys and values."""
    if not (q and shared) or 1 in (q[-1], shared[-1]) or q[-1] == shared[-1]:
        return broadcast_shape(q, shared)
    heads, own, outer = q[-1], shared[-1], broadcast_shape(q[:-1], shared[:-1])
    is_multiple = (heads > 0) * (own > 0) * equal(heads % maximum(own, 1), 0)
    if outer is None or not assume(maximum(equal(heads, 1), equal(own, 1), equal(heads, own), is_multiple)):
        return None
    return (*outer, choose(equal(heads, 1), own, heads))


def _heads(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _check_mask(mask: Layout, scores: Shape) -> None:
    if is_integer(mask.dtype):
        raise DTypeError(
            f"attention: mask is {mask.dtype}, which is ambiguous; give booleans, true where a query attends, "
            "or floats (0.0, not 0) to add to the scores"
        )
    if not broadcasts_to(mask.shape, scores):
        raise ShapeError(
            f"attention: mask is {shape_text(mask.shape)} and does not broadcast to the scores, {shape_text(scores)}; "
            "its last two axes are queries and keys, and any axis may be 1"
        )


def _masks_by_query(call: Call) -> bool:
    return any(broadcast_axis(mask.shape, -2) is not None for mask in call.inputs[3:])


ATTENTION = Attention(
    "attention",
    "softmax(scale * q @ k.T + mask) @ v; a true mask entry attends, and scale is 1 / sqrt(width) by default.",
)
LAYER_NORM = Norm("layer_norm", "(x - mean) / sqrt(variance + eps) * weight + bias over the last axis.", centred=True)
RMS_NORM = Norm("rms_norm", "x / sqrt(mean(x * x) + eps) * weight over the last axis.", centred=False)
LAYERS = (LAYER_NORM, RMS_NORM, ATTENTION)
