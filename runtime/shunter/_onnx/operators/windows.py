"""Convolution and pooling."""

import math
from typing import Any

from shunter._dtypes import INT64, Shape
from shunter._errors import ContentError
from shunter._onnx.operators.placing import placing
from shunter._onnx.operators.quantized import conv_of_dequantized
from shunter._onnx.operators.table import Ints, X, operator
from shunter._onnx.steps import Steps
from shunter._ops.composites import convolution
from shunter._ops.definitions import windows_of
from shunter._ops.folds import Fold
from shunter._sizes import Size


@operator("Conv")
def conv(
    ops: Steps, x: X, weight: X, bias: X | None = None, *, group: int = 1, kernel_shape: Ints = (), **rest: Any
) -> Any:
    options = placing(**rest) | {"groups": group}
    return conv_of_dequantized(ops, x, weight, bias, options) or ops.conv(x, weight, bias, **options)


@operator("ConvTranspose")
def conv_transpose(
    ops: Steps,
    x: X,
    weight: X,
    bias: X | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str = "NOTSET",
    **rest: Any,
) -> Any:
    options, rank = placing(**rest), x.ndim - 2
    windows = convolution.windows_for(x.shape[2:], weight.shape[2:], **options)
    extras = list(output_padding or [0] * rank)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [
            length * step for length, step in zip(x.shape[2:], windows.stride, strict=True)
        ]
        borders = []
        for axis, length in enumerate(x.shape[2:]):
            total = (length - 1) * windows.stride[axis] + extras[axis] + windows.spans[axis] - wanted[axis]
            if isinstance(total, Size):
                raise ContentError("output_shape needs an image whose size is fixed")
            extras[axis], total = extras[axis] + max(0, -total), max(0, total)
            borders += [total // 2, total - total // 2][:: 1 if auto_pad == "SAME_UPPER" else -1]
        options["padding"] = tuple(borders)
    # Its own steps, and not the op, so that constant weights are rearranged once.
    function = convolution.conv_transpose.function
    return function(ops, x, weight, output_padding=tuple(extras), groups=group, bias=bias, **options)


@operator("AveragePool")
def average_pool(
    ops: Steps, x: X, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **rest: Any
) -> Any:
    return ops.avg_pool(
        x, kernel_shape, ceil_mode=bool(ceil_mode), count_include_pad=bool(count_include_pad), **placing(**rest)
    )


@operator("LpPool")
def lp_pool(ops: Steps, x: X, *, kernel_shape: Shape, p: int = 2, ceil_mode: int = 0, **rest: Any) -> Any:
    windows = convolution.windows_for(x.shape[2:], kernel_shape, **placing(**rest))
    windows = convolution.with_ceiling(windows, x.shape[2:]) if ceil_mode else windows
    return ops.pow(ops.moveaxis(ops.pool(ops.moveaxis(ops.pow(ops.abs(x), p), 1, -1), *windows, "sum"), -1, 1), 1 / p)


@operator("MaxPool")
def max_pool(ops: Steps, x: X, *, kernel_shape: Shape, ceil_mode: int = 0, storage_order: int = 0, **rest: Any) -> Any:
    result = ops.max_pool(x, kernel_shape, ceil_mode=bool(ceil_mode), **placing(**rest))
    if ops.output_count == 1:
        return result
    windows, image = convolution.windows_for(x.shape[2:], kernel_shape, **placing(**rest)), x.shape[2:]
    windows = convolution.with_ceiling(windows, image) if ceil_mode else windows
    places = ops.reshape(ops.arange(x.size), (*x.shape[:2], *image[:: -1 if storage_order else 1]))
    if storage_order:
        places = ops.permute_dims(places, (0, 1, *range(x.ndim - 1, 1, -1)))

    def taps_of(y: X, fill: float) -> Any:
        taps = ops.moveaxis(windows_of(ops, ops.moveaxis(y, 1, -1), windows, fill), x.ndim - 1, 1)
        return ops.reshape(taps, (*result.shape, math.prod(kernel_shape)))

    values, places = taps_of(x, Fold.MAX.neutral(x.dtype).item()), taps_of(places, -1)
    is_best = (ops.equal(values, result[..., None]) | ops.isnan(values)) & (places >= 0)
    return result, ops.take_along_axis(places, ops.argmax(is_best, -1, keepdims=True))[..., 0]


@operator("MaxUnpool")
def max_unpool(ops: Steps, x: X, indices: X, shape: X | None = None, *, kernel_shape: Shape, **rest: Any) -> Any:
    windows = convolution.windows_for(x.shape[2:], kernel_shape, **placing(**rest))
    axes = zip(x.shape[2:], windows.stride, windows.taps, windows.before, windows.after, strict=True)
    own = (*x.shape[:2], *((count - 1) * step + taps - before - after for count, step, taps, before, after in axes))
    own = tuple(ops.sizes(shape)) if shape else own
    return ops.reshape(
        ops.scatter(ops.zeros((math.prod(own),), x.dtype), indices.flattened().astype(INT64), x.flattened()), own
    )


@operator("GlobalAveragePool")
def global_average_pool(ops: Steps, x: X) -> Any:
    return ops.mean(x, tuple(range(2, x.ndim)), True)


@operator("GlobalMaxPool")
def global_max_pool(ops: Steps, x: X) -> Any:
    return ops.max(x, tuple(range(2, x.ndim)), True)


@operator("GlobalLpPool")
def global_lp_pool(ops: Steps, x: X, *, p: int = 2) -> Any:
    return ops.vector_norm(x, tuple(range(2, x.ndim)), True, p)
