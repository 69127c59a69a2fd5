"""The ops that a backend may claim with a kernel of its own, each as one function over other ops.

A backend that has no kernel for such a call runs the function's steps, and for one that has, they are the reference.
A function takes `ops`, the checked call, and its inputs. Its sizes are numbers, and its result is not empty.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, INT64, Shape
from shunter._ops.along_axis import ArgCall, ArgReduction, Softmax, SoftmaxCall, Sort, SortCall
from shunter._ops.base import Call, Op
from shunter._ops.bisect import Bisect, BisectCall, places_in_sorted
from shunter._ops.composite import Ops, Placeholder
from shunter._ops.folds import Fold
from shunter._ops.gathering import NO_INDEX, FirstNonzero
from shunter._ops.layers import Attention, AttentionCall, Norm, NormCall
from shunter._ops.movement import Concat, ConcatCall, Pad, PadCall
from shunter._ops.quantized import PANEL, QuantizedCall, QuantizedMatmul, floats_of
from shunter._ops.windows import Convolve, ConvolveCall, Pool, PoolCall, Windows

_LARGEST_BAND_BYTES = 8 << 20  # of what is copied to be a matmul's operand: windows, or dequantized weights


def softmax(ops: Ops, call: SoftmaxCall, x: Placeholder) -> Any:
    x = x.astype(call.computed_in)
    largest = ops.max(x, call.axes, keepdims=True)
    if call.logarithm:
        return x - largest - ops.log(ops.sum(ops.exp(x - largest), call.axes, keepdims=True))
    terms = ops.exp(x - largest)
    return terms / ops.sum(terms, call.axes, keepdims=True)


def norm(ops: Ops, call: NormCall, x: Placeholder, *vectors: Placeholder) -> Any:
    x, limits = x.astype(call.computed_in), np.finfo(call.computed_in)
    # An eps that is not 0 must stay so, or a constant row would give NaN.
    root_eps = max(math.sqrt(call.eps), 2 * float(limits.tiny)) if call.eps else 0.0
    if call.centred:
        # Halves have no difference that overflows. Taking the first from all leaves no large mean to be rounded.
        x, root_eps = x * 0.5 - ops.slice(x, -1, 0, 1) * 0.5, root_eps * 0.5
        x = x - ops.mean(x, -1, keepdims=True)
    # In units of the largest, the squares neither overflow nor vanish.
    unit = ops.clip(ops.max(ops.abs(x), -1, keepdims=True), root_eps, float(limits.max))
    x, scaled = x / unit, root_eps / unit
    result = x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + scaled * scaled)
    for name, vector in zip(call.names[1:], vectors, strict=True):
        row = ops.reshape(vector, -1).astype(call.computed_in)
        result = result * row if name == "weight" else result + row
    return result


def attention(
    ops: Ops, call: AttentionCall, q: Placeholder, k: Placeholder, v: Placeholder, *masks: Placeholder
) -> Any:
    sizes, dtype = call.sizes, call.computed_in
    if not sizes.keys:
        return ops.full(call.outputs[0].shape, 0, dtype)
    q, k, v, *biases = (ops.reshape(x, call.with_heads_grouped(x.shape)) for x in (q, k, v, *masks))
    scores = ops.matmul(q.astype(dtype), k.astype(dtype), transpose_b=True) * call.scale
    shown = ops.full((sizes.queries, sizes.keys), True, BOOL)
    if call.causal:
        shown = ops.less_equal(
            ops.arange(sizes.keys), _with_new_axis(ops, ops.arange(sizes.queries) + call.diagonal, 1)
        )
    for mask in biases:
        if mask.dtype == BOOL:
            shown = ops.bitwise_and(shown, mask)
        else:
            shown, scores = ops.bitwise_and(shown, ops.not_equal(mask, -math.inf)), scores + mask.astype(dtype)
    scores = ops.where(shown, scores, -math.inf)
    # A softmax, but for a row with nothing shown, whose weights are 0. Any other has a term of 1.
    terms = ops.exp(scores - ops.maximum(ops.max(scores, -1, keepdims=True), float(np.finfo(dtype).min)))
    weights = terms / ops.maximum(ops.sum(terms, -1, keepdims=True), 1)
    # weights @ v, but without the hidden keys: a weight of 0 would not hide a NaN.
    products = _with_new_axis(ops, weights, -1) * _with_new_axis(ops, v.astype(dtype), -3)
    return ops.reshape(ops.sum(ops.where(_with_new_axis(ops, shown, -1), products, 0), -2), call.outputs[0].shape)


def _with_new_axis(ops: Ops, x: Placeholder, axis: int) -> Any:
    at = axis % (len(x.shape) + 1)
    return ops.reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def arg_reduction(ops: Ops, call: ArgCall, x: Placeholder) -> Any:
    best = (ops.max if call.largest else ops.min)(x, call.axes, keepdims=True)
    # If there is a NaN, the best is NaN too, and equals nothing.
    is_best = ops.bitwise_or(ops.equal(x, best), ops.not_equal(x, x))
    line = [size if axis in call.axes else 1 for axis, size in enumerate(x.shape)]
    places = ops.reshape(ops.arange(length := math.prod(line)), line)
    return ops.reshape(ops.min(ops.where(is_best, places, length), call.axes), call.outputs[0].shape)


def sort(ops: Ops, call: SortCall, x: Placeholder) -> Any:
    values, indices = ops.topk(x, x.shape[call.axes[0]], call.axes[0], largest=call.descending)
    return indices if call.gives_indices else values


def bisect(ops: Ops, call: BisectCall, a: Placeholder, values: Placeholder) -> Any:
    return ops.reshape(places_in_sorted(ops, a, ops.reshape(values, -1), call.after_equals), values.shape)


def first_nonzero(ops: Ops, call: Call, x: Placeholder) -> Any:
    size, count = math.prod(x.shape), call.outputs[0].size
    found = ops.not_equal(ops.reshape(x, size), 0)
    # Every element goes to a place of its own: those that are not wanted, to one past the result.
    ranks, places = ops.cumulative_sum(found) - 1, ops.arange(size)
    targets = ops.where(ops.multiply(found, ranks < count), ranks, places + count)
    return ops.slice(ops.scatter(ops.full(count + size, NO_INDEX, INT64), targets, places), 0, None, count)


def pad(ops: Ops, call: PadCall, x: Placeholder) -> Any:
    result = _writable(ops, call, call.value)
    inside = result
    for axis, (start, size) in enumerate(zip(call.before, x.shape, strict=True)):
        inside = ops.slice(inside, axis, start, start + size)
    ops.assign(inside, x)
    return result


def concat(ops: Ops, call: ConcatCall, *tensors: Placeholder) -> Any:
    result, start = _writable(ops, call, 0), 0
    for x in tensors:
        ops.assign(ops.slice(result, call.axis, start, start + x.shape[call.axis]), x)
        start += x.shape[call.axis]
    return result


def convolve(ops: Ops, call: ConvolveCall, x: Placeholder, weights: Placeholder) -> Any:
    (out,), groups, rank = call.outputs, call.groups, x.ndim - 2
    if not x.size or not weights.size:
        return ops.full(out.shape, 0, out.dtype)
    taps = windows_of(ops, x, call.windows, 0)
    if call.is_depthwise:
        products = ops.moveaxis(taps, rank + 1, -1).astype(call.computed_in) * weights[..., 0, :].astype(
            call.computed_in
        )
        return ops.sum(products, tuple(range(rank + 1, 2 * rank + 1)))
    # As [groups, images, windows..., taps..., channels], so that each window is one row of a matmul.
    taps = ops.reshape(taps, (*out.shape[:-1], groups, weights.shape[-2], *call.windows.taps))
    taps = ops.moveaxis(taps, (rank + 1, rank + 2), (0, -1))
    depth = math.prod(weights.shape[:-1])
    matrices = ops.moveaxis(ops.reshape(weights, (depth, groups, out.shape[-1] // groups)), 1, 0)
    bands = []
    for part in _bands(out.shape[:-1], max(1, _LARGEST_BAND_BYTES // (groups * depth * x.dtype.itemsize))):
        product = ops.matmul(
            ops.reshape(taps[(slice(None), *part)], (groups, -1, depth)), matrices, dtype=call.computed_in
        )
        bands.append(ops.moveaxis(product, 0, 1))
    return ops.reshape(ops.concat(bands) if len(bands) > 1 else bands[0], out.shape)


def _bands(shape: Shape, most: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover the shape in order, in parts of at most so many places."""
    if (inner := math.prod(shape[1:])) <= most:
        yield from ((slice(start, start + most // inner),) for start in range(0, shape[0], most // inner))
    else:
        yield from ((at, *part) for at in range(shape[0]) for part in _bands(shape[1:], most))


def quantized_matmul(ops: Ops, call: QuantizedCall, x: Placeholder, *parts: Placeholder) -> Any:
    form, x = call.form, x.astype(FLOAT32)
    if not form.width:
        return ops.full(call.outputs[0].shape, 0, FLOAT32)
    step, bands = max(1, _LARGEST_BAND_BYTES // (PANEL * form.padded_width * FLOAT32.itemsize)), []
    for first in range(0, parts[0].shape[0], step):
        weights = floats_of(ops, form, *(ops.matrix_transpose(each[first : first + step]) for each in parts))
        weights = ops.reshape(weights, (-1, form.width))[: form.rows - first * PANEL]
        bands.append(ops.matmul(x, weights, transpose_b=True))
    return ops.concat(bands, -1) if len(bands) > 1 else bands[0]


def pool(ops: Ops, call: PoolCall, x: Placeholder) -> Any:
    x, rank = x.astype(call.computed_in), x.ndim - 2
    fold, nothing = ops.max if call.fold is Fold.MAX else ops.sum, call.fold.neutral(call.dtype).item()
    return fold(windows_of(ops, x, call.windows, nothing), tuple(range(-rank, 0)))


def windows_of(ops: Ops, x: Placeholder, windows: Windows, fill: float) -> Any:
    """A view of the padded images as [images, windows..., channels, taps...]."""
    if any(width != 0 for width in (*windows.before, *windows.after)):
        x = ops.pad(x, [(0, 0), *zip(windows.before, windows.after, strict=True), (0, 0)], constant_values=fill)
    for axis, (span, stride, dilation) in enumerate(
        zip(windows.spans, windows.stride, windows.dilation, strict=True), 1
    ):
        x = ops.slice(ops.sliding_window(x, span, axis), axis, step=stride)[..., ::dilation]
    return x


def _writable(ops: Ops, call: Call, value: object) -> Any:
    """A result that is filled with one value. That of `full` is never stored, so it is copied."""
    (out,) = call.outputs
    return ops.astype(ops.full(out.shape, value, out.dtype), out.dtype)


DEFINITIONS: dict[type[Op], Callable[..., Placeholder]] = {
    Softmax: softmax,
    Norm: norm,
    Attention: attention,
    ArgReduction: arg_reduction,
    Sort: sort,
    Bisect: bisect,
    FirstNonzero: first_nonzero,
    Pad: pad,
    Concat: concat,
    Convolve: convolve,
    Pool: pool,
    QuantizedMatmul: quantized_matmul,
}
