"""Random tensors. A node with a seed gives the same values at every call, and one without gives fresh ones."""

import math
import struct
from typing import Any

from shunter._dtypes import DType
from shunter._onnx.dtypes import dtype_of
from shunter._onnx.operators.table import Ints, X, operator
from shunter._onnx.steps import Steps
from shunter._ops.base import without_half


def _seed(ops: Steps, seed: float | None) -> Any:
    return ops.fresh_seed() if seed is None else ops.constant(struct.unpack("q", struct.pack("d", float(seed)))[0])


def _kind(like: X | None, shape: Ints, dtype: int | None) -> tuple[Ints, DType]:
    return like.shape if like else shape, like.dtype if like and dtype is None else dtype_of(dtype or 1)


@operator("RandomUniform", "RandomUniformLike")
def uniform(
    ops: Steps,
    like: X | None = None,
    *,
    shape: Ints = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Any:
    sizes, kind = _kind(like, shape, dtype)
    return ops.random_uniform(_seed(ops, seed), sizes, dtype=kind) * (high - low) + low


@operator("RandomNormal", "RandomNormalLike")
def normal(
    ops: Steps,
    like: X | None = None,
    *,
    shape: Ints = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Any:
    """By the Box-Muller transform."""
    sizes, kind = _kind(like, shape, dtype)
    pair = ops.random_uniform(_seed(ops, seed), (2, *sizes), dtype=without_half(kind))
    return (ops.sqrt(ops.log1p(-pair[0]) * -2) * ops.cos(pair[1] * math.tau) * scale + mean).astype(kind)


@operator("Multinomial")
def multinomial(ops: Steps, logits: X, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Any:
    return ops.random_categorical(_seed(ops, seed), logits, sample_size).astype(dtype_of(dtype))
