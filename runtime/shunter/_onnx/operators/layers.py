"""Products and norms."""

import math
from typing import Any

from shunter._dtypes import FLOAT16, FLOAT32, DType
from shunter._errors import ContentError
from shunter._onnx.dtypes import dtype_of
from shunter._onnx.operators.indexing import along
from shunter._onnx.operators.quantized import matmul_of_dequantized
from shunter._onnx.operators.quantized_weights import matmul_of_narrow
from shunter._onnx.operators.table import X, operator
from shunter._onnx.steps import Steps
from shunter._ops.base import without_half

TRAINING = "it is in training mode, and only inference is supported; export the model after .eval()"


@operator("MatMul")
def matmul(ops: Steps, a: X, b: X) -> Any:
    narrow = matmul_of_dequantized(ops, a, b, False) or matmul_of_narrow(ops, a, b, False)
    return narrow.astype(a.dtype) if narrow else ops.matmul(a, b)


@operator("Gemm")
def gemm(
    ops: Steps,
    a: X,
    b: X,
    c: X | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    result = (
        None if transA else matmul_of_dequantized(ops, a, b, bool(transB)) or matmul_of_narrow(ops, a, b, bool(transB))
    )
    wide = {"dtype": FLOAT32} if a.dtype == FLOAT16 else {}  # The product alone may not fit.
    result = result or ops.matmul(
        *(ops.matrix_transpose(x) if turned else x for x, turned in ((a, transA), (b, transB))), **wide
    )
    result = result if alpha == 1 else result * alpha
    if c and beta:
        result = result + (c if beta == 1 else c.astype(result.dtype) * beta)
    return result.astype(a.dtype)


@operator("Einsum")
def einsum(ops: Steps, *inputs: X, equation: str) -> Any:
    return ops.einsum(list(inputs), equation.replace(" ", "")).astype(inputs[0].dtype)


@operator("Dropout")
def dropout(ops: Steps, x: X, ratio: X | float = 0.5, training: X | None = None, *, seed: int = 0) -> Any:
    if training and ops.numbers(training) != [False]:
        raise ContentError(TRAINING)
    return x, ops.full(x.shape, True) if ops.output_count > 1 else None


@operator("BatchNormalization")
def batch_norm(
    ops: Steps,
    x: X,
    *vectors: X,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    if training_mode or ops.output_count > 1:
        raise ContentError(TRAINING)
    weight, bias, mean, variance = (each.astype(without_half(x.dtype)) for each in vectors)
    scale = weight / ops.sqrt(variance + epsilon)
    mean, scale, bias = (along(each, 1, x.ndim) if each.ndim == 1 else each for each in (mean, scale, bias))
    return ((x - mean) * scale + bias).astype(x.dtype)


@operator("InstanceNormalization")
def instance_norm(ops: Steps, x: X, weight: X, bias: X, *, epsilon: float = 1e-5) -> Any:
    rows = ops.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
    return ops.reshape(ops.layer_norm(rows, eps=epsilon) * weight[:, None] + bias[:, None], x.shape)


def _norm(ops: Steps, op: str, x: X, axis: int, eps: float, weight: X, bias: X | None = None) -> Any:
    """The weight and the bias join the norm when the graph is lowered, if they can."""
    first = x.axis(axis)
    rows = x if first == x.ndim - 1 else ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first:])))
    if rows is x and all(each.ndim == 1 for each in (weight, bias or weight)):
        return getattr(ops, op)(x, weight, *filter(None, [bias]), eps=eps).astype(weight.dtype)
    result = ops.reshape(getattr(ops, op)(rows, eps=eps), x.shape).astype(weight.dtype) * weight
    return result + bias if bias else result


@operator("LayerNormalization")
def layer_norm(
    ops: Steps, x: X, weight: X, bias: X | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    result = _norm(ops, "layer_norm", x, axis, epsilon, weight, bias)
    if ops.output_count == 1:
        return result
    stashed: DType = dtype_of(stash_type)
    x, axes = x.astype(stashed), tuple(range(x.axis(axis), x.ndim))
    return result, ops.mean(x, axes, True), ops.rsqrt(ops.var(x, axes, True) + epsilon)


@operator("RMSNormalization")
def rms_norm(ops: Steps, x: X, weight: X, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    return _norm(ops, "rms_norm", x, axis, epsilon, weight)


@operator("LpNormalization")
def lp_norm(ops: Steps, x: X, *, axis: int = -1, p: int = 2) -> Any:
    norm = ops.vector_norm(x, axis, True, p)
    return ops.where(ops.equal(norm, 0), 0, x / norm)


@operator("LRN")
def local_response_norm(
    ops: Steps, x: X, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    wide = x.astype(without_half(x.dtype))
    squares = ops.pad(wide * wide, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    return (wide / ops.pow(ops.sum(ops.sliding_window(squares, size, 1), -1) * (alpha / size) + bias, beta)).astype(
        x.dtype
    )
