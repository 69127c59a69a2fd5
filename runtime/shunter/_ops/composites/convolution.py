"""Convolution and pooling as PyTorch has them, with the channels before an image's 1 to 3 axes.

Their results lie in memory with the channels last, which is how the next one reads them best.
"""

import math
from typing import Any

from shunter._dtypes import DType, Shape, shape_text
from shunter._errors import ArgumentError, ShapeError
from shunter._ops.base import Option, parse_integers, parse_nested, without_half
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._ops.composites.phases import convolve_phases
from shunter._ops.composites.statistics import averaged_dtype
from shunter._ops.windows import Windows
from shunter._sizes import assume, equal, fixed, is_certain, maximum

_NAMED_PADDINGS = ("valid", "same", "same_lower")


def _parse_padding(value: Any) -> Shape | str:
    if isinstance(value, str) and value in _NAMED_PADDINGS:
        return value
    value = parse_nested(value)
    if isinstance(value, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        value = [width for pair in value for width in pair]
    try:
        return parse_integers(value)
    except ValueError:
        raise ValueError("must be whole numbers, pairs of them, valid, same or same_lower") from None


_STRIDE, _DILATION, _GROUPS = Option.integers("stride", 1), Option.integers("dilation", 1), Option.integer("groups", 1)
_PADDING = Option("padding", "integers", _parse_padding, 0)
_POOLING = (
    Option.integers("window"),
    Option.integers("stride", None),
    _PADDING,
    _DILATION,
    Option.flag("ceil_mode", False),
)
_WITH_A_BIAS = {"optional_operands_last": False, "vector_operands": ("bias",)}


def _for_each_axis(name: str, given: int | Shape, rank: int, least: int = 1) -> Shape:
    values = given if isinstance(given, tuple) else (given,)
    if len(values) not in (1, rank) or min(values) < least:
        raise ArgumentError(f"{name} is a number from {least}, or one for each of the image's {rank} axes, not {given}")
    return values * (rank // len(values))


def _borders(padding: int | Shape, rank: int) -> tuple[Shape, Shape]:
    widths = padding if isinstance(padding, tuple) else (padding,)
    if len(widths) == 2 * rank:
        return widths[::2], widths[1::2]
    if len(widths) not in (1, rank):
        raise ArgumentError(f"padding is a number, or for each of the image's {rank} axes one or a pair, not {padding}")
    return (widths * (rank // len(widths)),) * 2


def windows_for(image: Shape, taps: Shape, stride: Any, padding: Any, dilation: Any) -> Windows:
    rank = len(taps)
    strides, dilations = _for_each_axis("stride", stride, rank), _for_each_axis("dilation", dilation, rank)
    windows = Windows(taps, strides, dilations, *_borders(0 if isinstance(padding, str) else padding, rank))
    if padding not in ("same", "same_lower"):
        return windows
    axes = zip(image, windows.spans, strides, strict=True)
    totals = [maximum(0, span - 1 - (length - 1) % step) for length, span, step in axes]
    smaller, larger = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    before, after = (smaller, larger) if padding == "same" else (larger, smaller)
    return windows._replace(before=before, after=after)


def with_ceiling(windows: Windows, image: Shape) -> Windows:
    """Padded for one more window where the last would not fit, unless it would begin in the padding."""
    afters = []
    for length, span, step, before, after in zip(image, windows.spans, windows.stride, *windows[3:], strict=True):
        more = -(before + length + after - span) % step
        afters.append(after + more * (after + more < span))
    return windows._replace(after=tuple(afters))


def _channels_last(ops: Ops, x: Placeholder, rank: int) -> Any:
    """With an axis for the images, which a single one may lack."""
    if not 1 <= rank <= 3 or x.ndim - rank not in (1, 2):
        raise ShapeError(
            f"x is {shape_text(x.shape)}, and the window has {rank} axes; a window has 1 to 3, "
            "and x has as many after its batch and its channels"
        )
    return ops.moveaxis(x[None] if x.ndim == rank + 1 else x, 1, -1)


def _as_given(ops: Ops, result: Placeholder, x: Placeholder) -> Any:
    result = ops.moveaxis(result, -1, 1)
    return result[0] if x.ndim < result.ndim else result


def _checked_bias(bias: Placeholder, filters: int) -> Placeholder:
    if bias.ndim != 1 or not assume(equal(bias.shape[0], filters)):
        raise ShapeError(f"bias is {shape_text(bias.shape)}, and must be a vector of {filters}, one for each filter")
    return bias


@composite(_STRIDE, _PADDING, _DILATION, _GROUPS, Option.dtype(), **_WITH_A_BIAS)
def conv(
    ops: Ops,
    x: Placeholder,
    weight: Placeholder,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    groups: int,
    dtype: DType | None,
    bias: Placeholder | None = None,
) -> Any:
    """x, [batch, channels, ...], convolved with the weight, [filters, channels / groups, ...], in 1 to 3 dimensions."""
    images, rank = _channels_last(ops, x, weight.ndim - 2), weight.ndim - 2
    filters, channels, *taps = map(fixed, weight.shape)
    if groups < 1 or filters % groups or not assume(equal(channels * groups, images.shape[-1])):
        raise ShapeError(
            f"x has {images.shape[-1]} channels, the weight is {shape_text(weight.shape)} and groups is {groups}; "
            "the weight must be filters x (channels / groups) x ..., and groups must divide the filters"
        )
    windows = windows_for(images.shape[1:-1], tuple(taps), stride, padding, dilation)
    if groups == 1 and {*taps, *windows.stride} == {1} and {*windows.before, *windows.after} == {0}:
        result = ops.matmul(images, ops.reshape(weight, (filters, channels)), transpose_b=True, dtype=dtype)
    else:
        if channels == 1 < groups < filters:  # With each channel repeated, it is depthwise.
            repeated = ops.broadcast_to(images[..., None], (*images.shape, filters // groups))
            images, groups = ops.reshape(repeated, (*images.shape[:-1], filters)), filters
        weights = ops.permute_dims(weight, (*range(2, 2 + rank), 1, 0))
        result = ops.convolve(images, weights, *windows[1:], groups, dtype)
    return _as_given(ops, result if bias is None else result + _checked_bias(bias, filters), x)


@composite(_STRIDE, _PADDING, Option.integers("output_padding", 0), _GROUPS, _DILATION, **_WITH_A_BIAS)
def conv_transpose(
    ops: Ops,
    x: Placeholder,
    weight: Placeholder,
    stride: Shape,
    padding: Shape,
    output_padding: Shape,
    groups: int,
    dilation: Shape,
    bias: Placeholder | None = None,
) -> Any:
    """The transpose of conv, which enlarges by the stride. The weight is [channels, filters / groups, ...]."""
    rank = weight.ndim - 2
    images = _channels_last(ops, x, rank)
    channels, filters, *taps = map(fixed, weight.shape)
    if isinstance(padding, str):
        raise ArgumentError(f"padding must be numbers here, not {padding}")
    if groups < 1 or channels % groups or not assume(equal(channels, images.shape[-1])) or min(taps) < 1:
        raise ShapeError(
            f"x has {images.shape[-1]} channels, the weight is {shape_text(weight.shape)} and groups is {groups}; "
            "the weight must be channels x (filters / groups) x ..., and groups must divide the channels"
        )
    windows = windows_for(images.shape[1:-1], tuple(taps), stride, padding, dilation)
    if bias is not None:
        bias = ops.reshape(_checked_bias(bias, groups * filters), (groups, *(1,) * rank, filters))
    borders, crops = [], []
    extras = _for_each_axis("output_padding", output_padding, rank, least=0)
    for length, span, step, before, after, extra in zip(
        images.shape[1:-1], windows.spans, windows.stride, *windows[3:], extras, strict=True
    ):
        reach = -(-span // step)
        skipped, beyond = min(before // step, reach - 1), span + extra - before - after - step
        start = before - skipped * step
        borders.append((reach - 1 - skipped, max(0, -(-(start + beyond) // step) + skipped)))
        if not assume(length * step + beyond > 0):
            raise ShapeError(f"x is {shape_text(x.shape)}, and the padding {padding} leaves nothing of the result")
        crops.append((start, length * step + beyond))
    result = convolve_phases(ops, images, weight, bias, windows, borders, groups)
    count, *places = result.shape[: 1 + rank]
    in_turn = (each for axis in range(rank) for each in (1 + axis, 2 + rank + axis))
    result = ops.permute_dims(result, (0, *in_turn, 1 + rank, 2 + 2 * rank))
    result = ops.reshape(
        result, (count, *(a * b for a, b in zip(places, windows.stride, strict=True)), groups * filters)
    )
    for axis, (start, length) in enumerate(crops, 1):
        result = ops.narrow(result, axis, start, length)
    return _as_given(ops, result, x)


def _pooling(ops: Ops, x: Placeholder, window: Shape, stride: Any, padding: Any, dilation: Any) -> tuple[Any, Windows]:
    rank = len(window) if len(window) > 1 else max(1, x.ndim - 2)
    images, taps = _channels_last(ops, x, rank), _for_each_axis("window", window, rank)
    return images, windows_for(images.shape[1:-1], taps, taps if stride is None else stride, padding, dilation)


@composite(*_POOLING)
def max_pool(
    ops: Ops, x: Placeholder, window: Shape, stride: Shape | None, padding: Shape, dilation: Shape, ceil_mode: bool
) -> Any:
    """The largest value in each window of x, [batch, channels, ...]. The stride is the window by default."""
    images, windows = _pooling(ops, x, window, stride, padding, dilation)
    return _as_given(
        ops, ops.pool(images, *(with_ceiling(windows, images.shape[1:-1]) if ceil_mode else windows), "max"), x
    )


@composite(*_POOLING, Option.flag("count_include_pad", True))
def avg_pool(
    ops: Ops,
    x: Placeholder,
    window: Shape,
    stride: Shape | None,
    padding: Shape,
    dilation: Shape,
    ceil_mode: bool,
    count_include_pad: bool,
) -> Any:
    """The mean of each window of x, [batch, channels, ...]. The stride is the window by default."""
    images, given = _pooling(ops, x, window, stride, padding, dilation)
    dtype, image = averaged_dtype(x), images.shape[1:-1]
    windows = counted = with_ceiling(given, image) if ceil_mode else given
    if count_include_pad:
        image = tuple(map(sum, zip(given.before, image, given.after, strict=True)))
        beyond = tuple(a - b for a, b in zip(windows.after, given.after, strict=True))
        counted = windows._replace(before=(0,) * len(image), after=beyond)
    counts = math.prod(windows.taps)
    if not all(is_certain(equal(width, 0)) for width in (*counted.before, *counted.after)):
        counts = ops.pool(ops.ones((1, *image, 1), without_half(dtype)), *counted, "sum")
    return _as_given(ops, (ops.pool(images.astype(without_half(dtype)), *windows, "sum") / counts).astype(dtype), x)
