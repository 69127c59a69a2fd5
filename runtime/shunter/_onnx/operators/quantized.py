"""Quantized tensors. Their products run on the int8 kernels, whose sums are exact.

Those take signed values, so unsigned ones are moved down by 128, and so are their zero points. The zero points are
taken out afterwards: (a - za) @ (b - zb) = a @ b - za * sums(b) - (sums(a) - depth * za) * zb.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT32, INT8, INT32, UINT8, DType, shape_text
from shunter._errors import ShapeError
from shunter._layout import dense
from shunter._onnx.dtypes import dtype_of
from shunter._onnx.operators.indexing import along
from shunter._onnx.operators.placing import placing
from shunter._onnx.operators.table import Ints, X, operator
from shunter._onnx.steps import NarrowMatrix, Quantized, Steps, Value, value_of
from shunter._ops.composites.convolution import windows_for
from shunter._sizes import equal, is_certain

_MOST_TERMS = 2**31 // 255**2  # whose sum always fits int32


def _check_parameters(ops: Steps, x: X, scale: X, zero: X | None, axis: int, block_size: int) -> None:
    for name, given in (("scale", scale), ("zero point", zero)):
        if not given or (given.size == 1 and not block_size):
            continue
        at, shape = x.axis(axis), given.shape if block_size else (given.size,)
        blocks = (x.shape[at] + block_size - 1) // max(1, block_size)
        wanted = (*x.shape[:at], blocks, *x.shape[at + 1 :]) if block_size else (x.shape[at],)
        if len(shape) != len(wanted) or not all(map(ops.builder.require, map(equal, shape, wanted))):
            raise ShapeError(f"its {name} is {shape_text(given.shape)}, and must be {shape_text(wanted)}")


def _spread(ops: Steps, parameter: X, x: X, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point, which is one for all of x, for each place of an axis, or for each block along that."""
    if block_size:
        return ops.take(parameter, ops.floor_divide(ops.arange(x.shape[x.axis(axis)]), block_size), axis)
    return ops.scalar(parameter) if parameter.size == 1 else along(parameter, x.axis(axis), x.ndim)


def _is_zero(ops: Steps, x: X | None) -> bool:
    return x is None or ((known := ops.known(x)) is not None and not known.any())


def _rounded(ops: Steps, steps: X, zero: X | None, dtype: DType) -> Any:
    """A number of steps from the zero point, as a quantized value."""
    whole, limits = ops.round(steps.astype(np.promote_types(steps.dtype, FLOAT32))), np.iinfo(dtype)

    def moved(down: int, to: DType) -> Any:
        shift = (zero.astype(whole.dtype) if zero else ops.constant(0, whole.dtype)) - down
        return ops.clip(whole if _is_zero(ops, shift) else whole + shift, limits.min - down, limits.max - down).astype(
            to
        )

    if dtype != UINT8 or ops.known(whole) is not None:
        return moved(0, dtype)
    return X(ops, Value(dense(dtype, whole.shape), later=partial(moved, 0, dtype), signed=partial(moved, 128, INT8)))


@operator("QuantizeLinear")
def quantize(
    ops: Steps,
    x: X,
    scale: X,
    zero: X | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    _check_parameters(ops, x, scale, zero, axis, block_size)
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else UINT8
    divided_in = dtype_of(precision) if precision else scale.dtype
    steps = x.astype(divided_in) / _spread(ops, scale, x, axis, block_size).astype(divided_in)
    return _rounded(ops, steps, zero and _spread(ops, zero, x, axis, block_size), dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(ops: Steps, x: X) -> Any:
    some = x if is_certain(x.size > 0) else ops.at_least_one(x, tuple(range(x.ndim)), 0)
    low, high = ops.minimum(ops.min(some), 0), ops.maximum(ops.max(some), 0)
    scale = ops.where(ops.equal(high, low), 1, (high - low) / 255)
    zero = ops.round(ops.clip(-low / scale, 0, 255))
    return _rounded(ops, x / scale, zero, UINT8), scale, zero.astype(UINT8)


@operator("DequantizeLinear")
def dequantize(
    ops: Steps, x: X, scale: X, zero: X | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    _check_parameters(ops, x, scale, zero, axis, block_size)
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype

    def spread() -> Quantized:
        return Quantized(x, _spread(ops, scale, x, axis, block_size), zero and _spread(ops, zero, x, axis, block_size))

    def floats() -> Any:
        parts, whole = spread(), x.astype(FLOAT32)
        whole = whole if parts.zero is None or _is_zero(ops, parts.zero) else whole - parts.zero.astype(FLOAT32)
        return (whole * parts.scale.astype(FLOAT32)).astype(dtype)

    fits = x.dtype in (INT8, UINT8) and dtype == FLOAT32 and not block_size
    narrow = _as_narrow(ops, x, scale, zero, axis, block_size) if x.ndim == 2 and x.dtype in (INT8, UINT8) else None
    return X(ops, Value(dense(dtype, x.shape), later=floats, quantized=spread() if fits else None, narrow=narrow))


def _as_narrow(ops: Steps, x: X, scale: X, zero: X | None, axis: int, block_size: int) -> NarrowMatrix | None:
    values, scales, zeros = value_of(x).known, value_of(scale).known, value_of(zero).known if zero else np.zeros(())
    if values is None or scales is None or zeros is None or not values.size or block_size < 0:
        return None
    blocks = [1, 1] if block_size else list(values.shape)
    if block_size or scales.size > 1:
        blocks[x.axis(axis)] = block_size or 1
    shape = tuple(-(-size // block) for size, block in zip(values.shape, blocks, strict=True))
    if zeros.size not in (1, scales.size):
        return None
    return NarrowMatrix(values, scales.reshape(shape), np.resize(zeros, shape), tuple(blocks))


def _signed(ops: Steps, x: X, zero: X | None) -> tuple[Any, Any]:
    """The values as int8, and their zero point as int32."""
    point = zero.astype(INT32) if zero else ops.constant(0, INT32)
    if x.dtype != UINT8:
        return x, point
    signed = value_of(x).signed
    return signed() if signed else (x ^ 128).astype(INT8), point - 128


def _sums(ops: Steps, x: X, axes: int | Ints, keepdims: bool) -> Any:
    return ops.sum(x, axes, keepdims).astype(INT32)


@operator("MatMulInteger")
def matmul_integer(ops: Steps, a: X, b: X, a_zero: X | None = None, b_zero: X | None = None) -> Any:
    (a, za), (b, zb) = _signed(ops, a, a_zero), _signed(ops, b, b_zero)
    za = ops.scalar(za) if za.size == 1 else za[:, None] if za.ndim == 1 else za
    result = ops.matmul(a, b, dtype=INT32)
    if not _is_zero(ops, za):
        result = result - za * _sums(ops, b, max(0, b.ndim - 2), b.ndim > 2)
    if not _is_zero(ops, zb):
        result = result - (_sums(ops, a, -1, b.ndim > 1) - za * a.shape[-1]) * zb
    return result


def _conv_integer(ops: Steps, x: X, weight: X, x_zero: X | None, weight_zero: X | None, options: dict[str, Any]) -> Any:
    (x, zx), (weight, zw) = _signed(ops, x, x_zero), _signed(ops, weight, weight_zero)
    zx, groups = ops.scalar(zx), options["groups"]
    windows = windows_for(x.shape[2:], weight.shape[2:], options["stride"], options["padding"], options["dilation"])
    widths = [(0, 0), (0, 0), *zip(windows.before, windows.after, strict=True)]
    if not _is_zero(ops, zx) and any(pair != (0, 0) for pair in widths):  # The padding is the zero point.
        if number := ops.numbers(zx):
            x = ops.pad(x, widths, constant_values=number[0])
        else:
            inside = ops.pad(ops.full((1, 1, *x.shape[2:]), True), widths)
            x = ops.where(inside, ops.pad(x, widths), zx.astype(INT8))
        options = options | {"padding": 0}
    result = ops.conv(x, weight, **options, dtype=INT32)
    if not _is_zero(ops, zx):
        result = result - zx * along(_sums(ops, weight, tuple(range(1, weight.ndim)), False), 1, x.ndim)
    if not _is_zero(ops, zw):
        totals = ops.conv(x, ops.ones((groups, *weight.shape[1:]), INT8), **options, dtype=INT32)
        totals = totals - zx * math.prod(weight.shape[1:])
        if groups > 1:
            totals = ops.take(totals, ops.floor_divide(ops.arange(weight.shape[0]), weight.shape[0] // groups), 1)
        result = result - totals * _spread(ops, zw.flattened(), result, 1)
    return result


@operator("ConvInteger")
def conv_integer(
    ops: Steps,
    x: X,
    weight: X,
    x_zero: X | None = None,
    weight_zero: X | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **rest: Any,
) -> Any:
    return _conv_integer(ops, x, weight, x_zero, weight_zero, placing(**rest) | {"groups": group})


@operator("QLinearMatMul")
def qlinear_matmul(ops: Steps, a: X, a_scale: X, a_zero: X, b: X, b_scale: X, b_zero: X, scale: X, zero: X) -> Any:
    a_scale = a_scale[:, None] if a_scale.ndim == 1 and a_scale.size != 1 else a_scale
    factor = a_scale.astype(FLOAT32) * b_scale.astype(FLOAT32) / scale.astype(FLOAT32)
    return _rounded(ops, matmul_integer(ops, a, b, a_zero, b_zero).astype(FLOAT32) * factor, zero, zero.dtype)


@operator("QLinearConv")
def qlinear_conv(
    ops: Steps,
    x: X,
    x_scale: X,
    x_zero: X,
    weight: X,
    weight_scale: X,
    weight_zero: X,
    scale: X,
    zero: X,
    bias: X | None = None,
    **attributes: Any,
) -> Any:
    sums = conv_integer(ops, x, weight, x_zero, weight_zero, **attributes)
    sums = sums + along(bias, 1, x.ndim) if bias else sums
    factor = ops.scalar(x_scale) * _spread(ops, weight_scale, sums, 1) / ops.scalar(scale)
    return _rounded(ops, sums.astype(FLOAT32) * factor, ops.scalar(zero), zero.dtype)


def _factors(a: X, b: X, filters: int, terms: int) -> tuple[Quantized, Quantized] | None:
    """What both were dequantized from, if their scales can wait: one for a, and one for each of b's filters."""
    left, right = value_of(a).quantized, value_of(b).quantized
    if not left or not right or left.scale.ndim or (right.scale.ndim and right.scale.ndim != b.ndim - filters):
        return None
    if not is_certain(terms <= _MOST_TERMS):
        return None
    if right.scale.ndim:
        right = Quantized(right.values, right.scale.flattened(), right.zero and right.zero.flattened())
    return left, right


def matmul_of_dequantized(ops: Steps, a: X, b: X, transpose_b: bool) -> Any:
    if min(a.ndim, b.ndim) < 2 or not (factors := _factors(a, b, b.ndim - 1 - transpose_b, b.shape[transpose_b - 2])):
        return None
    left, right = factors
    values = ops.matrix_transpose(right.values) if transpose_b else right.values
    return matmul_integer(ops, left.values, values, left.zero, right.zero).astype(FLOAT32) * (left.scale * right.scale)


def conv_of_dequantized(ops: Steps, x: X, weight: X, bias: X | None, options: dict[str, Any]) -> Any:
    if not (factors := _factors(x, weight, 0, math.prod(weight.shape[1:]))):
        return None
    left, right = factors
    sums = _conv_integer(ops, left.values, right.values, left.zero, right.zero, options)
    result = sums.astype(FLOAT32) * _spread(ops, left.scale * right.scale, sums, 1)
    return result + along(bias, 1, x.ndim) if bias else result
