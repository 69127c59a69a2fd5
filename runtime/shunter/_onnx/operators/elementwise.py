"""Functions of each element, and casts."""

import math
from functools import partial, reduce
from typing import Any

from onnx import TensorProto

from shunter._dtypes import FLOAT32, FLOAT64, is_integer
from shunter._onnx.dtypes import dtype_of
from shunter._onnx.operators.table import OPERATORS, X, chosen, operator
from shunter._onnx.steps import Steps

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN Less Log Log1p "
    "Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Where"
)
_OURS = {name: name.lower() for name in _SAME_NAME.split()} | {
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "BitwiseNot": "bitwise_invert",
    **{prefix + name: f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
}


def _applied(op: str, ops: Steps, *inputs: X) -> Any:
    return getattr(ops, op)(*inputs)


def _of_all(op: str, ops: Steps, *inputs: X) -> Any:
    return reduce(getattr(ops, op), inputs)


OPERATORS.update((name, partial(_applied, op)) for name, op in _OURS.items())
OPERATORS.update(Sum=partial(_of_all, "add"), Max=partial(_of_all, "maximum"), Min=partial(_of_all, "minimum"))


@operator("Identity")
def identity(ops: Steps, x: X) -> Any:
    return x


@operator("Cast")
def cast(ops: Steps, x: X, *, to: int, **for_float8: Any) -> Any:
    x = x.astype(dtype_of(to))
    if to != TensorProto.BFLOAT16:
        return x
    # It has 8 significant bits, and float32's exponents.
    unit = ops.pow(2.0, ops.clip(ops.floor(ops.log2(ops.abs(x))), -126, 127)) / 128
    return ops.round(x / unit) * unit


@operator("CastLike")
def cast_like(ops: Steps, x: X, like: X, **for_float8: Any) -> Any:
    return x.astype(like.dtype)


@operator("Not")
def logical_not(ops: Steps, x: X) -> Any:
    return x ^ True


@operator("Erf")
def erf(ops: Steps, x: X) -> Any:
    return ops.erf(x).astype(x.dtype)


@operator("Mean")
def mean(ops: Steps, *inputs: X) -> Any:
    return reduce(ops.add, inputs) / len(inputs)


def _rounds_down(ops: Steps, a: X, b: X) -> Any:
    """1 where the floor of a / b is not a / b cut toward zero."""
    return (((a < 0) ^ (b < 0)) & ops.not_equal(a % b, 0)).astype(a.dtype)


@operator("Div")
def divide(ops: Steps, a: X, b: X) -> Any:
    return ops.floor_divide(a, b) + _rounds_down(ops, a, b) if is_integer(a.dtype) else a / b


@operator("Mod")
def mod(ops: Steps, a: X, b: X, *, fmod: int = 0) -> Any:
    if not fmod:
        return a % b
    return a % b - b * _rounds_down(ops, a, b) if is_integer(a.dtype) else ops.copysign(ops.abs(a) % ops.abs(b), a)


@operator("Pow")
def power(ops: Steps, x: X, exponent: X) -> Any:
    if (number := ops.numbers(exponent)) in ([1], [2], [3]) and exponent.ndim <= x.ndim:
        return reduce(ops.multiply, [x] * int(number[0]))
    if is_integer(x.dtype) and not is_integer(exponent.dtype):
        return ops.pow(x.astype(FLOAT64), exponent).astype(x.dtype)
    wider = max(x.dtype, FLOAT32, key=lambda dtype: dtype.itemsize) if x.dtype.kind == "f" else x.dtype
    return ops.pow(x.astype(wider), exponent.astype(wider)).astype(x.dtype)


@operator("BitShift")
def bit_shift(ops: Steps, x: X, count: X, *, direction: str) -> Any:
    return chosen("direction", direction, {"LEFT": ops.bitwise_left_shift, "RIGHT": ops.bitwise_right_shift})(x, count)


@operator("IsInf")
def is_inf(ops: Steps, x: X, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ops.equal(x, math.inf) & bool(detect_positive) | ops.equal(x, -math.inf) & bool(detect_negative)


@operator("Clip")
def clip(ops: Steps, x: X, low: X | None = None, high: X | None = None, **limits: float) -> Any:
    for limit, op in ((low or limits.get("min"), ops.maximum), (high or limits.get("max"), ops.minimum)):
        x = x if limit is None else op(x, limit)
    return x


@operator("LeakyRelu")
def leaky_relu(ops: Steps, x: X, *, alpha: float = 0.01) -> Any:
    return ops.maximum(x, x * alpha) if 0 < alpha <= 1 else ops.where(x < 0, x * alpha, x)


@operator("PRelu")
def prelu(ops: Steps, x: X, slope: X) -> Any:
    return ops.where(x < 0, x * slope, x)


@operator("Elu")
def elu(ops: Steps, x: X, *, alpha: float = 1.0) -> Any:
    return ops.where(x < 0, ops.expm1(x) * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(ops: Steps, x: X, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return ops.minimum(ops.relu(x * alpha + beta), 1)


@operator("HardSwish")
def hard_swish(ops: Steps, x: X) -> Any:
    return x * hard_sigmoid(ops, x, alpha=1 / 6)


@operator("Softplus")
def softplus(ops: Steps, x: X) -> Any:
    return ops.relu(x) + ops.log1p(ops.exp(-ops.abs(x)))


@operator("Gelu")
def gelu(ops: Steps, x: X, *, approximate: str = "none") -> Any:
    return ops.gelu(x, approximate)
