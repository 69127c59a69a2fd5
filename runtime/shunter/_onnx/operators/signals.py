"""Fourier transforms, as products with their matrices. A last axis of two holds the real and imaginary parts."""

import math
from typing import Any

from shunter._dtypes import INT64
from shunter._errors import ContentError
from shunter._onnx.operators.shapes import around
from shunter._onnx.operators.table import X, operator
from shunter._onnx.steps import Steps
from shunter._ops.base import without_half
from shunter._sizes import Size, minimum


def _transformed(ops: Steps, x: X, length: int, onesided: bool, inverse: bool) -> Any:
    """Along the axis before the last."""
    dtype, half = without_half(x.dtype), length // 2 + 1
    if isinstance(x.shape[-1], Size) or x.shape[-1] not in (1, 2):
        raise ContentError(f"the signal's last axis has the size {x.shape[-1]}, and must have 1 or 2")
    is_real = onesided and inverse
    given = minimum(x.shape[-2], half if is_real else length)
    x, places = ops.narrow(x, -2, 0, given).astype(dtype), ops.arange(given)[:, None]
    turns = places * ops.arange(half if onesided and not inverse else length) % length
    angles = (
        ops.where(turns * 2 > length, turns - length, turns).astype(dtype)
        / length
        * (math.tau if inverse else -math.tau)
    )
    cos, sin = ops.cos(angles), ops.where(ops.equal(turns * 2, length), 0, ops.sin(angles))
    if is_real:  # Each frequency but the first and the middle one stands for its mirror too.
        x = x * ops.where(ops.equal(places * 2 % length, 0), 1, 2).astype(dtype)
    real, imaginary = ops.matmul(x[..., 0], cos), ops.matmul(x[..., 0], sin)
    if x.shape[-1] == 2:
        real, imaginary = real - ops.matmul(x[..., 1], sin), imaginary + ops.matmul(x[..., 1], cos)
    result = real[..., None] if is_real else ops.stack([real, imaginary], -1)
    return result / length if inverse else result


@operator("DFT")
def dft(
    ops: Steps, x: X, length: X | None = None, axis: X | int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Any:
    which = axis if isinstance(axis, X) else ops.vector((1 if ops.opset < 20 else -2) if axis is None else axis)
    lines, at = around(ops, x, which)
    if lines is not x:
        lines = ops.reshape(lines, (*lines.shape[:2], lines.shape[2] // x.shape[-1], x.shape[-1]))
    count = ops.sizes(length)[0] if length else 2 * lines.shape[at] - 2 if inverse and onesided else lines.shape[at]
    result = ops.moveaxis(_transformed(ops, ops.moveaxis(lines, at, -2), count, bool(onesided), bool(inverse)), -2, at)
    if lines is not x:
        shape = ops.scatter(ops.vector(x.shape), which.flattened(), ops.vector([result.shape[1]]).astype(INT64))
        result = ops.reshape(result, (*ops.sizes(shape[:-1]), result.shape[-1]))
    return result.astype(x.dtype)


@operator("STFT")
def stft(ops: Steps, x: X, step: X, window: X | None = None, length: X | None = None, *, onesided: int = 1) -> Any:
    x = x[..., None] if x.ndim == 2 else x
    count = window.shape[0] if window else ops.sizes(length)[0] if length else x.shape[1]
    frames = ops.matrix_transpose(ops.slice(ops.sliding_window(x, count, 1), 1, step=ops.sizes(step)[0]))
    return _transformed(ops, frames * window[:, None] if window else frames, count, bool(onesided), False).astype(
        x.dtype
    )
