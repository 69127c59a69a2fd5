"""`make functions` writes this file from the ops' definitions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shunter._functions.calling import DTypeLike, Integers, Operand, apply
from shunter._ops import OPS
from shunter._tensor import Tensor

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "avg_pool",
    "bincount",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "broadcast_to",
    "ceil",
    "clip",
    "conj",
    "conv",
    "conv_transpose",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cross",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "divide",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "first_nonzero",
    "flip",
    "floor",
    "floor_divide",
    "gelu",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "nextafter",
    "norm",
    "not_equal",
    "outer",
    "pad",
    "permute_dims",
    "positive",
    "pow",
    "prod",
    "random_bits",
    "random_categorical",
    "random_uniform",
    "real",
    "reciprocal",
    "relu",
    "remainder",
    "roll",
    "round",
    "rsqrt",
    "scatter",
    "searchsorted",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinh",
    "slice",
    "sliding_window",
    "softmax",
    "sort",
    "sqrt",
    "square",
    "squeeze",
    "std",
    "subtract",
    "sum",
    "swapaxes",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "unique_values",
    "var",
    "vecdot",
    "where",
]


def abs(x: Operand, *, out: Any = None) -> Tensor:
    """The absolute value."""
    return apply(OPS["abs"], (x,), (), out)


def acos(x: Operand, *, out: Any = None) -> Tensor:
    """The inverse cosine, from 0 to pi."""
    return apply(OPS["acos"], (x,), (), out)


def acosh(x: Operand, *, out: Any = None) -> Tensor:
    """The inverse hyperbolic cosine."""
    return apply(OPS["acosh"], (x,), (), out)


def add(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a + b."""
    return apply(OPS["add"], (a, b), (), out)


def all(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """Whether no element is 0."""
    return apply(OPS["all"], (x,), (axis, keepdims), out)


def any(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """Whether some element is not 0."""
    return apply(OPS["any"], (x,), (axis, keepdims), out)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """The index of the first largest value, or of the first NaN."""
    return apply(OPS["argmax"], (x,), (axis, keepdims), out)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """The index of the first smallest value, or of the first NaN."""
    return apply(OPS["argmin"], (x,), (axis, keepdims), out)


def argsort(x: Operand, axis: int = -1, descending: bool = False, stable: bool = True, *, out: Any = None) -> Tensor:
    """The indices that sort x along an axis, with ties to the lower index."""
    return apply(OPS["argsort"], (x,), (axis, descending, stable), out)


def asin(x: Operand, *, out: Any = None) -> Tensor:
    """The inverse sine, from -pi/2 to pi/2."""
    return apply(OPS["asin"], (x,), (), out)


def asinh(x: Operand, *, out: Any = None) -> Tensor:
    """The inverse hyperbolic sine."""
    return apply(OPS["asinh"], (x,), (), out)


def atan(x: Operand, *, out: Any = None) -> Tensor:
    """The inverse tangent, from -pi/2 to pi/2."""
    return apply(OPS["atan"], (x,), (), out)


def atan2(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """The angle of the point (b, a), from -pi to pi."""
    return apply(OPS["atan2"], (a, b), (), out)


def atanh(x: Operand, *, out: Any = None) -> Tensor:
    """The inverse hyperbolic tangent."""
    return apply(OPS["atanh"], (x,), (), out)


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    *,
    out: Any = None,
) -> Tensor:
    """softmax(scale * q @ k.T + mask) @ v; a true mask entry attends, and scale is 1 / sqrt(width) by default."""
    return apply(OPS["attention"], (q, k, v) if mask is None else (q, k, v, mask), (causal, scale), out)


def avg_pool(
    x: Operand,
    window: Integers,
    stride: Integers | None = None,
    padding: Integers | Sequence[Integers] | str = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    out: Any = None,
) -> Tensor:
    """The mean of each window of x, [batch, channels, ...]. The stride is the window by default."""
    return apply(OPS["avg_pool"], (x,), (window, stride, padding, dilation, ceil_mode, count_include_pad), out)


def bincount(x: Operand, weights: Operand | None = None, minlength: int = 0, *, out: Any = None) -> Tensor:
    """How often each number from 0 occurs in the vector x; or with weights, the sum of theirs, in float64."""
    return apply(OPS["bincount"], (x,) if weights is None else (x, weights), (minlength,), out)


def bitwise_and(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a & b."""
    return apply(OPS["bitwise_and"], (a, b), (), out)


def bitwise_invert(x: Operand, *, out: Any = None) -> Tensor:
    """~x."""
    return apply(OPS["bitwise_invert"], (x,), (), out)


def bitwise_left_shift(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a << b; 0 once every bit is gone."""
    return apply(OPS["bitwise_left_shift"], (a, b), (), out)


def bitwise_or(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a | b."""
    return apply(OPS["bitwise_or"], (a, b), (), out)


def bitwise_right_shift(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a >> b, which keeps the sign."""
    return apply(OPS["bitwise_right_shift"], (a, b), (), out)


def bitwise_xor(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a ^ b."""
    return apply(OPS["bitwise_xor"], (a, b), (), out)


def broadcast_to(x: Operand, shape: Integers) -> Tensor:
    """x repeated to fill a shape, as a view that cannot be written."""
    return apply(OPS["broadcast_to"], (x,), (shape,))


def ceil(x: Operand, *, out: Any = None) -> Tensor:
    """The smallest whole number that is not below x."""
    return apply(OPS["ceil"], (x,), (), out)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None, *, out: Any = None) -> Tensor:
    """x, but no less than min and no more than max; a NaN stays."""
    operands: tuple[Any, ...] = (x,)
    present: tuple[str, ...] = ()
    if min is not None:
        operands, present = (*operands, min), (*present, "min")
    if max is not None:
        operands, present = (*operands, max), (*present, "max")
    return apply(OPS["clip"], operands, (present,), out)


def conj(x: Operand, *, out: Any = None) -> Tensor:
    """A copy of x, since no dtype is complex."""
    return apply(OPS["conj"], (x,), (), out)


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Integers = 1,
    padding: Integers | Sequence[Integers] | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
) -> Tensor:
    """x, [batch, channels, ...], convolved with the weight, [filters, channels / groups, ...], in 1 to 3 dimensions."""
    return apply(
        OPS["conv"], (x, weight) if bias is None else (x, weight, bias), (stride, padding, dilation, groups, dtype), out
    )


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Integers = 1,
    padding: Integers | Sequence[Integers] | str = 0,
    output_padding: Integers = 0,
    groups: int = 1,
    dilation: Integers = 1,
    *,
    out: Any = None,
) -> Tensor:
    """The transpose of conv, which enlarges by the stride. The weight is [channels, filters / groups, ...]."""
    return apply(
        OPS["conv_transpose"],
        (x, weight) if bias is None else (x, weight, bias),
        (stride, padding, output_padding, groups, dilation),
        out,
    )


def copysign(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a with the sign of b."""
    return apply(OPS["copysign"], (a, b), (), out)


def cos(x: Operand, *, out: Any = None) -> Tensor:
    """The cosine, of radians."""
    return apply(OPS["cos"], (x,), (), out)


def cosh(x: Operand, *, out: Any = None) -> Tensor:
    """The hyperbolic cosine."""
    return apply(OPS["cosh"], (x,), (), out)


def count_nonzero(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """How many elements are not 0."""
    return apply(OPS["count_nonzero"], (x,), (axis, keepdims), out)


def cross(a: Operand, b: Operand, axis: int = -1, *, out: Any = None) -> Tensor:
    """The cross products of the vectors of three along an axis; the other axes broadcast."""
    return apply(OPS["cross"], (a, b), (axis,), out)


def cumprod(x: Operand, axis: int | None = None, dtype: DTypeLike | None = None, *, out: Any = None) -> Tensor:
    """cumulative_prod, but without an axis it runs through all of x."""
    return apply(OPS["cumprod"], (x,), (axis, dtype), out)


def cumsum(x: Operand, axis: int | None = None, dtype: DTypeLike | None = None, *, out: Any = None) -> Tensor:
    """cumulative_sum, but without an axis it runs through all of x."""
    return apply(OPS["cumsum"], (x,), (axis, dtype), out)


def cumulative_prod(
    x: Operand,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    *,
    out: Any = None,
) -> Tensor:
    """The running product along an axis; without a dtype, integers and bools give 64 bits."""
    if dtype is None and include_initial is False:
        return apply(OPS["cumulative_prod"].plain, (x,), (axis,), out)
    return apply(OPS["cumulative_prod"], (x,), (axis, dtype, include_initial), out)


def cumulative_sum(
    x: Operand,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    *,
    out: Any = None,
) -> Tensor:
    """The running sum along an axis; without a dtype, integers and bools give 64 bits."""
    if dtype is None and include_initial is False:
        return apply(OPS["cumulative_sum"].plain, (x,), (axis,), out)
    return apply(OPS["cumulative_sum"], (x,), (axis, dtype, include_initial), out)


def diagonal(x: Operand, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Tensor:
    """A diagonal of two axes, by default the last two, as a new last axis."""
    return apply(OPS["diagonal"], (x,), (offset, axis1, axis2))


def diff(
    x: Operand,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
    *,
    out: Any = None,
) -> Tensor:
    """Each element less the one before it along an axis, n times over, once prepend and append are joined to x."""
    operands: tuple[Any, ...] = (x,)
    present: tuple[str, ...] = ()
    if prepend is not None:
        operands, present = (*operands, prepend), (*present, "prepend")
    if append is not None:
        operands, present = (*operands, append), (*present, "append")
    return apply(OPS["diff"], operands, (n, axis, present), out)


def divide(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a / b; integers give float64."""
    return apply(OPS["divide"], (a, b), (), out)


def equal(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a == b."""
    return apply(OPS["equal"], (a, b), (), out)


def erf(x: Operand, *, out: Any = None) -> Tensor:
    """The error function."""
    return apply(OPS["erf"], (x,), (), out)


def exp(x: Operand, *, out: Any = None) -> Tensor:
    """e to the power x."""
    return apply(OPS["exp"], (x,), (), out)


def expand_dims(x: Operand, axis: Integers = 0) -> Tensor:
    """x with new axes of size 1 at these places."""
    return apply(OPS["expand_dims"], (x,), (axis,))


def expm1(x: Operand, *, out: Any = None) -> Tensor:
    """exp(x) - 1, accurate near 0."""
    return apply(OPS["expm1"], (x,), (), out)


def first_nonzero(x: Operand, count: int, *, out: Any = None) -> Tensor:
    """The flat indices of the first count elements that are not 0; NO_INDEX for any lacking."""
    return apply(OPS["first_nonzero"], (x,), (count,), out)


def flip(x: Operand, axis: Integers | None = None) -> Tensor:
    """x in reverse along these axes, or along all."""
    return apply(OPS["flip"], (x,), (axis,))


def floor(x: Operand, *, out: Any = None) -> Tensor:
    """The largest whole number that is not above x."""
    return apply(OPS["floor"], (x,), (), out)


def floor_divide(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a // b, rounded down; an integer over 0 gives 0."""
    return apply(OPS["floor_divide"], (a, b), (), out)


def gelu(x: Operand, approximate: str = "none", *, out: Any = None) -> Tensor:
    """x times the normal distribution function; approximate="tanh" gives the tanh form."""
    return apply(OPS["gelu"], (x,), (approximate,), out)


def greater(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a > b."""
    return apply(OPS["greater"], (a, b), (), out)


def greater_equal(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a >= b."""
    return apply(OPS["greater_equal"], (a, b), (), out)


def hypot(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """sqrt(a * a + b * b), without its overflow."""
    return apply(OPS["hypot"], (a, b), (), out)


def imag(x: Operand, *, out: Any = None) -> Tensor:
    """Zeros, since no dtype is complex."""
    return apply(OPS["imag"], (x,), (), out)


def isfinite(x: Operand, *, out: Any = None) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return apply(OPS["isfinite"], (x,), (), out)


def isin(a: Operand, b: Operand, invert: bool = False, *, out: Any = None) -> Tensor:
    """Whether each element of a is among those of b; with invert, whether it is not."""
    return apply(OPS["isin"], (a, b), (invert,), out)


def isinf(x: Operand, *, out: Any = None) -> Tensor:
    """Whether x is infinite."""
    return apply(OPS["isinf"], (x,), (), out)


def isnan(x: Operand, *, out: Any = None) -> Tensor:
    """Whether x is NaN."""
    return apply(OPS["isnan"], (x,), (), out)


def less(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a < b."""
    return apply(OPS["less"], (a, b), (), out)


def less_equal(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a <= b."""
    return apply(OPS["less_equal"], (a, b), (), out)


def log(x: Operand, *, out: Any = None) -> Tensor:
    """The natural logarithm."""
    return apply(OPS["log"], (x,), (), out)


def log1p(x: Operand, *, out: Any = None) -> Tensor:
    """log(1 + x), accurate near 0."""
    return apply(OPS["log1p"], (x,), (), out)


def log2(x: Operand, *, out: Any = None) -> Tensor:
    """The logarithm to the base 2."""
    return apply(OPS["log2"], (x,), (), out)


def log10(x: Operand, *, out: Any = None) -> Tensor:
    """The logarithm to the base 10."""
    return apply(OPS["log10"], (x,), (), out)


def log_softmax(x: Operand, axis: int = -1, *, out: Any = None) -> Tensor:
    """The logarithm of softmax, without its underflow."""
    return apply(OPS["log_softmax"], (x,), (axis,), out)


def logaddexp(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """log(exp(a) + exp(b)), without its overflow."""
    return apply(OPS["logaddexp"], (a, b), (), out)


def logical_and(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """Whether neither a nor b is 0."""
    return apply(OPS["logical_and"], (a, b), (), out)


def logical_not(x: Operand, *, out: Any = None) -> Tensor:
    """Whether x is 0."""
    return apply(OPS["logical_not"], (x,), (), out)


def logical_or(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """Whether a or b is not 0."""
    return apply(OPS["logical_or"], (a, b), (), out)


def logical_xor(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """Whether just one of a and b is 0."""
    return apply(OPS["logical_xor"], (a, b), (), out)


def logsumexp(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """log(sum(exp(x))), without its overflow."""
    return apply(OPS["logsumexp"], (x,), (axis, keepdims), out)


def matmul(
    a: Operand,
    b: Operand,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
) -> Tensor:
    """The matrix product a @ b; dtype is the result's, and int8 into int32 is exact."""
    return apply(OPS["matmul"], (a, b), (transpose_a, transpose_b, dtype), out)


def matrix_norm(x: Operand, keepdims: bool = False, ord: str = "fro", *, out: Any = None) -> Tensor:
    """Over the last two axes: "fro", or the largest sum of a column (1) or a row (inf), or the least (-1, -inf)."""
    return apply(OPS["matrix_norm"], (x,), (keepdims, ord), out)


def matrix_power(x: Operand, n: int, *, out: Any = None) -> Tensor:
    """A square matrix times itself, n times."""
    return apply(OPS["matrix_power"], (x,), (n,), out)


def matrix_transpose(x: Operand) -> Tensor:
    """x with its last two axes exchanged."""
    return apply(OPS["matrix_transpose"], (x,), ())


def max(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """The largest value; a NaN stays."""
    return apply(OPS["max"], (x,), (axis, keepdims), out)


def max_pool(
    x: Operand,
    window: Integers,
    stride: Integers | None = None,
    padding: Integers | Sequence[Integers] | str = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    *,
    out: Any = None,
) -> Tensor:
    """The largest value in each window of x, [batch, channels, ...]. The stride is the window by default."""
    return apply(OPS["max_pool"], (x,), (window, stride, padding, dilation, ceil_mode), out)


def maximum(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """The larger of a and b; a NaN stays."""
    return apply(OPS["maximum"], (a, b), (), out)


def mean(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """The mean; integers and bools give float64."""
    return apply(OPS["mean"], (x,), (axis, keepdims), out)


def min(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """The smallest value; a NaN stays."""
    return apply(OPS["min"], (x,), (axis, keepdims), out)


def minimum(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """The smaller of a and b; a NaN stays."""
    return apply(OPS["minimum"], (a, b), (), out)


def moveaxis(x: Operand, source: Integers, destination: Integers) -> Tensor:
    """x with some axes moved to other places."""
    return apply(OPS["moveaxis"], (x,), (source, destination))


def multiply(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a * b."""
    return apply(OPS["multiply"], (a, b), (), out)


def negative(x: Operand, *, out: Any = None) -> Tensor:
    """-x."""
    return apply(OPS["negative"], (x,), (), out)


def nextafter(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """The float next to a, in the direction of b."""
    return apply(OPS["nextafter"], (a, b), (), out)


def norm(x: Operand, axis: Integers | None = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
    """The Euclidean norm."""
    return apply(OPS["norm"], (x,), (axis, keepdims), out)


def not_equal(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a != b."""
    return apply(OPS["not_equal"], (a, b), (), out)


def outer(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """The matrix of each element of a times each of b."""
    return apply(OPS["outer"], (a, b), (), out)


def pad(
    x: Operand,
    pad_width: Integers | Sequence[Integers],
    mode: str = "constant",
    constant_values: float = 0,
    *,
    out: Any = None,
) -> Tensor:
    """x within a border. pad_width is one width, a pair (before, after), or a pair for each axis."""
    if type(mode) is str and mode == "constant":
        return apply(OPS["pad"].plain, (x,), (pad_width, constant_values), out)
    return apply(OPS["pad"], (x,), (pad_width, mode, constant_values), out)


def permute_dims(x: Operand, axes: Integers) -> Tensor:
    """x with its axes in this order."""
    return apply(OPS["permute_dims"], (x,), (axes,))


def positive(x: Operand, *, out: Any = None) -> Tensor:
    """+x, which is a copy."""
    return apply(OPS["positive"], (x,), (), out)


def pow(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a to the power b."""
    return apply(OPS["pow"], (a, b), (), out)


def prod(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, dtype: DTypeLike | None = None, *, out: Any = None
) -> Tensor:
    """The product; without a dtype, integers and bools give 64 bits."""
    if dtype is None:
        return apply(OPS["prod"].plain, (x,), (axis, keepdims), out)
    return apply(OPS["prod"], (x,), (axis, keepdims, dtype), out)


def random_bits(seed: Operand, shape: Integers, *, out: Any = None) -> Tensor:
    """Uniform uint64 values, the same for one seed on every backend: SplitMix64, from the first value of the seed's."""
    return apply(OPS["random_bits"], (seed,), (shape,), out)


def random_categorical(seed: Operand, logits: Operand, count: int | None = None, *, out: Any = None) -> Tensor:
    """An index into the last axis, drawn by softmax(logits); or count of them. NO_INDEX if a line has no softmax."""
    return apply(OPS["random_categorical"], (seed, logits), (count,), out)


def random_uniform(
    seed: Operand,
    shape: Integers,
    low: float = 0.0,
    high: float = 1.0,
    dtype: DTypeLike | None = None,
    *,
    out: Any = None,
) -> Tensor:
    """Uniform floats from low up to but not including high; float32 by default."""
    return apply(OPS["random_uniform"], (seed,), (shape, low, high, dtype), out)


def real(x: Operand, *, out: Any = None) -> Tensor:
    """A copy of x, since no dtype is complex."""
    return apply(OPS["real"], (x,), (), out)


def reciprocal(x: Operand, *, out: Any = None) -> Tensor:
    """1 / x; integers give float64."""
    return apply(OPS["reciprocal"], (x,), (), out)


def relu(x: Operand, *, out: Any = None) -> Tensor:
    """max(x, 0); a NaN stays."""
    return apply(OPS["relu"], (x,), (), out)


def remainder(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a % b, with the sign of b."""
    return apply(OPS["remainder"], (a, b), (), out)


def roll(x: Operand, shift: Integers, axis: Integers | None = None, *, out: Any = None) -> Tensor:
    """x shifted along some axes, with what leaves one end coming in at the other. Without an axis, as one vector."""
    return apply(OPS["roll"], (x,), (shift, axis), out)


def round(x: Operand, decimals: int = 0, *, out: Any = None) -> Tensor:
    """The nearest whole number, or the nearest with this many decimals; a half goes to the even one."""
    if type(decimals) is int and decimals == 0:
        return apply(OPS["round"].plain, (x,), (), out)
    return apply(OPS["round"], (x,), (decimals,), out)


def rsqrt(x: Operand, *, out: Any = None) -> Tensor:
    """1 / sqrt(x)."""
    return apply(OPS["rsqrt"], (x,), (), out)


def scatter(
    x: Operand, indices: Operand, values: Operand, axis: int = -1, combine: str = "set", *, out: Any = None
) -> Tensor:
    """A copy of x with the values put at these indices along an axis, or combined with what is there, in order."""
    return apply(OPS["scatter"], (x, indices, values), (axis, combine), out)


def searchsorted(
    a: Operand, values: Operand, side: str = "left", sorter: Operand | None = None, *, out: Any = None
) -> Tensor:
    """Where each value would go in the sorted vector a, left or right of its equals. sorter is a's argsort."""
    return apply(OPS["searchsorted"], (a, values) if sorter is None else (a, values, sorter), (side,), out)


def sigmoid(x: Operand, *, out: Any = None) -> Tensor:
    """1 / (1 + exp(-x))."""
    return apply(OPS["sigmoid"], (x,), (), out)


def sign(x: Operand, *, out: Any = None) -> Tensor:
    """-1, 0 or 1; a NaN stays."""
    return apply(OPS["sign"], (x,), (), out)


def signbit(x: Operand, *, out: Any = None) -> Tensor:
    """Whether x has a minus sign, as -0.0 does."""
    return apply(OPS["signbit"], (x,), (), out)


def silu(x: Operand, *, out: Any = None) -> Tensor:
    """x * sigmoid(x)."""
    return apply(OPS["silu"], (x,), (), out)


def sin(x: Operand, *, out: Any = None) -> Tensor:
    """The sine, of radians."""
    return apply(OPS["sin"], (x,), (), out)


def sinh(x: Operand, *, out: Any = None) -> Tensor:
    """The hyperbolic sine."""
    return apply(OPS["sinh"], (x,), (), out)


def slice(
    x: Operand, axis: int = 0, start: int | None = None, stop: int | None = None, step: int | None = None
) -> Tensor:
    """x[start:stop:step] along an axis."""
    return apply(OPS["slice"], (x,), (axis, start, stop, step))


def sliding_window(x: Operand, window: int, axis: int = -1) -> Tensor:
    """Each run of this length along an axis, on a new last axis; it cannot be written."""
    return apply(OPS["sliding_window"], (x,), (window, axis))


def softmax(x: Operand, axis: int = -1, *, out: Any = None) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis."""
    return apply(OPS["softmax"], (x,), (axis,), out)


def sort(x: Operand, axis: int = -1, descending: bool = False, stable: bool = True, *, out: Any = None) -> Tensor:
    """x in order along an axis; NaN counts as largest."""
    return apply(OPS["sort"], (x,), (axis, descending, stable), out)


def sqrt(x: Operand, *, out: Any = None) -> Tensor:
    """The square root."""
    return apply(OPS["sqrt"], (x,), (), out)


def square(x: Operand, *, out: Any = None) -> Tensor:
    """x * x."""
    return apply(OPS["square"], (x,), (), out)


def squeeze(x: Operand, axis: Integers | None = None) -> Tensor:
    """x without these axes of size 1, or without all such."""
    return apply(OPS["squeeze"], (x,), (axis,))


def std(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, correction: float = 0.0, *, out: Any = None
) -> Tensor:
    """The standard deviation, which is the square root of var."""
    return apply(OPS["std"], (x,), (axis, keepdims, correction), out)


def subtract(a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a - b."""
    return apply(OPS["subtract"], (a, b), (), out)


def sum(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, dtype: DTypeLike | None = None, *, out: Any = None
) -> Tensor:
    """The sum; without a dtype, integers and bools give 64 bits."""
    if dtype is None:
        return apply(OPS["sum"].plain, (x,), (axis, keepdims), out)
    return apply(OPS["sum"], (x,), (axis, keepdims, dtype), out)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """x with two axes exchanged."""
    return apply(OPS["swapaxes"], (x,), (axis1, axis2))


def take_along_axis(x: Operand, indices: Operand, axis: int = -1, *, out: Any = None) -> Tensor:
    """For each line of x along an axis, its entries at that line's own indices."""
    return apply(OPS["take_along_axis"], (x, indices), (axis,), out)


def tan(x: Operand, *, out: Any = None) -> Tensor:
    """The tangent, of radians."""
    return apply(OPS["tan"], (x,), (), out)


def tanh(x: Operand, *, out: Any = None) -> Tensor:
    """The hyperbolic tangent."""
    return apply(OPS["tanh"], (x,), (), out)


def tensordot(a: Operand, b: Operand, axes: Integers | Sequence[Integers] = 2, *, out: Any = None) -> Tensor:
    """Sums of products over a's last axes and as many first ones of b, or over a pair of lists of axes."""
    return apply(OPS["tensordot"], (a, b), (axes,), out)


def tile(x: Operand, repetitions: Integers, *, out: Any = None) -> Tensor:
    """x laid side by side, so many times along each of the last axes."""
    return apply(OPS["tile"], (x,), (repetitions,), out)


def trace(x: Operand, offset: int = 0, dtype: DTypeLike | None = None, *, out: Any = None) -> Tensor:
    """The sum along a diagonal of the last two axes."""
    return apply(OPS["trace"], (x,), (offset, dtype), out)


def transpose(x: Operand, axes: Integers | None = None) -> Tensor:
    """x with its axes in another order; reversed by default."""
    return apply(OPS["transpose"], (x,), (axes,))


def tril(x: Operand, k: int = 0, *, out: Any = None) -> Tensor:
    """x with zeros above its k-th diagonal."""
    return apply(OPS["tril"], (x,), (k,), out)


def triu(x: Operand, k: int = 0, *, out: Any = None) -> Tensor:
    """x with zeros below its k-th diagonal."""
    return apply(OPS["triu"], (x,), (k,), out)


def trunc(x: Operand, *, out: Any = None) -> Tensor:
    """x without its fraction."""
    return apply(OPS["trunc"], (x,), (), out)


def unique_values(x: Operand, equal_nan: bool = False, *, out: Any = None) -> Tensor:
    """The distinct values of x, sorted. NaNs differ from each other unless equal_nan is set."""
    return apply(OPS["unique_values"], (x,), (equal_nan,), out)


def var(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, correction: float = 0.0, *, out: Any = None
) -> Tensor:
    """The variance: the sum of squared deviations over their count less correction. Integers give float64."""
    return apply(OPS["var"], (x,), (axis, keepdims, correction), out)


def vecdot(a: Operand, b: Operand, axis: int = -1, *, out: Any = None) -> Tensor:
    """The dot products of the vectors along an axis; the other axes broadcast."""
    return apply(OPS["vecdot"], (a, b), (axis,), out)


def vector_norm(
    x: Operand, axis: Integers | None = None, keepdims: bool = False, ord: float = 2, *, out: Any = None
) -> Tensor:
    """sum(abs(x) ** ord) ** (1 / ord). Infinite orders give the largest and the least, and 0 counts what is not 0."""
    return apply(OPS["vector_norm"], (x,), (axis, keepdims, ord), out)


def where(condition: Operand, a: Operand, b: Operand, *, out: Any = None) -> Tensor:
    """a where the condition holds, else b."""
    return apply(OPS["where"], (condition, a, b), (), out)
