"""What each op should give, by NumPy and SciPy in float64, and how closely. A new op needs one row."""

import math
from functools import partial

import numpy as np
from scipy import special

import shunter
from shunter._errors import OutOfRangeError
from tests.conformance.composite_table import AXIS_VIEWS, COMPOSITES, SCALAR_COMPOSITES
from tests.conformance.expected import (
    FLOAT64_FACTOR,
    LAYER_ATOL,
    MATMUL_BOUND,
    NO_INDEX,
    SUM_BOUND,
    Elementwise,
    Expected,
    RefusedError,
    closely,
    exactly,
    wide,
)


def _where(condition, a, b):
    """NumPy's lets an integer wrap, which its other functions refuse."""
    result = np.where(condition, a, b)
    limits = np.iinfo(result.dtype) if result.dtype.kind in "iu" else None
    if limits and any(type(x) is int and not limits.min <= x <= limits.max for x in (a, b)):
        raise RefusedError(shunter.DTypeError)
    return exactly(result)


def _relu(x):
    return np.maximum(x, np.zeros_like(x))


def _gelu(x, approximate="none"):
    if approximate == "none":
        return ELEMENTWISE["gelu"](x)
    # (1 + tanh u) / 2 is expit(2u), which does not cancel.
    return Elementwise(1, lambda x: x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), np.exp)(x)


ELEMENTWISE = {
    "add": Elementwise(2, np.add),
    "subtract": Elementwise(2, np.subtract),
    "multiply": Elementwise(2, np.multiply),
    "divide": Elementwise(2, np.divide),
    "pow": Elementwise(2, np.float_power, like=np.power),
    # Which of two zeros NumPy picks depends on the processor.
    "maximum": Elementwise(2, np.maximum, signed_zeros=False),
    "minimum": Elementwise(2, np.minimum, signed_zeros=False),
    "relu": Elementwise(1, _relu, signed_zeros=False),
    "floor_divide": Elementwise(2, np.floor_divide, in_own_dtype=True),
    "remainder": Elementwise(2, np.remainder, in_own_dtype=True),
    "copysign": Elementwise(2, np.copysign),
    "atan2": Elementwise(2, np.arctan2),
    "bitwise_and": Elementwise(2, np.bitwise_and),
    "bitwise_or": Elementwise(2, np.bitwise_or),
    "bitwise_xor": Elementwise(2, np.bitwise_xor),
    "bitwise_left_shift": Elementwise(2, np.left_shift),
    "bitwise_right_shift": Elementwise(2, np.right_shift),
    "equal": Elementwise(2, np.equal),
    "not_equal": Elementwise(2, np.not_equal),
    "less": Elementwise(2, np.less),
    "less_equal": Elementwise(2, np.less_equal),
    "greater": Elementwise(2, np.greater),
    "greater_equal": Elementwise(2, np.greater_equal),
    "negative": Elementwise(1, np.negative),
    "abs": Elementwise(1, np.abs),
    "sqrt": Elementwise(1, np.sqrt),
    "exp": Elementwise(1, np.exp),
    "log": Elementwise(1, np.log),
    "log2": Elementwise(1, np.log2, atol=0),
    "hypot": Elementwise(2, np.hypot, atol=0),
    "expm1": Elementwise(1, np.expm1, atol=0),
    "log1p": Elementwise(1, np.log1p, atol=0),
    "sin": Elementwise(1, np.sin),
    "cos": Elementwise(1, np.cos),
    "floor": Elementwise(1, np.floor, in_own_dtype=True),
    "round": Elementwise(1, lambda x: np.rint(x) if x.dtype.kind == "f" else x, in_own_dtype=True),
    "tanh": Elementwise(1, np.tanh),
    "erf": Elementwise(1, special.erf, like=np.exp),
    "sigmoid": Elementwise(1, special.expit, like=np.exp),
    "silu": Elementwise(1, lambda x: x * special.expit(x), like=np.exp),
    "gelu": Elementwise(1, lambda x: x * special.ndtr(x), like=np.exp),
}


def _pairwise_sum(x, axis, keepdims):
    """NumPy sums pairwise only along memory, and a running sum would itself miss float64's bound."""
    axes = list(range(x.ndim)) if axis is None else [axis] if isinstance(axis, int) else list(axis)
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    kept = moved.shape[: x.ndim - len(axes)]
    total = np.ascontiguousarray(moved).reshape(*kept, math.prod(moved.shape[len(kept) :])).sum(-1)
    return np.expand_dims(total, axes) if keepdims else total


def _sum(x, axis=None, keepdims=False):
    if x.dtype.kind != "f":
        return Expected(np.sum(x, axis, keepdims=keepdims))
    total, magnitude = (_pairwise_sum(terms, axis, keepdims) for terms in (wide(x), np.abs(wide(x))))
    return Expected(total, x.dtype, SUM_BOUND * magnitude)


def _long(x):
    return np.asarray(x).astype(np.longdouble)


def _product_bound(values, terms, dtype):
    """Each factor rounds once, and a result may be subnormal. Expected tightens float64's bound by its own factor."""
    limits = np.finfo(np.promote_types(dtype, "float32"))
    bound = terms * float(limits.eps) * np.abs(values) + float(limits.tiny)
    return bound / (FLOAT64_FACTOR if dtype.itemsize == 8 else 1)


def _prod(x, axis=None, keepdims=False):
    if x.dtype.kind != "f":
        return Expected(np.prod(x, axis, keepdims=keepdims))
    values = wide(np.prod(_long(x), axis, keepdims=keepdims))
    return Expected(values, x.dtype, _product_bound(values, x.size // max(1, values.size), x.dtype))


def _cumulative_sum(x, axis=None):
    if x.dtype.kind != "f":
        return Expected(np.cumsum(x, axis))
    return Expected(wide(np.cumsum(_long(x), axis)), x.dtype, SUM_BOUND * np.cumsum(np.abs(wide(x)), axis))


def _cumulative_prod(x, axis=None):
    if x.dtype.kind != "f":
        return Expected(np.cumprod(x, axis))
    values = wide(np.cumprod(_long(x), axis))
    return Expected(values, x.dtype, _product_bound(values, np.cumsum(np.ones(x.shape), axis), x.dtype))


def _argsort(x, axis=-1, descending=False):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN ranks above every number
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def _near_one(x, axis, keepdims):
    """In float64, with each line over a power of two, so that no sum or square leaves the range; and the exponents."""
    x = wide(x)
    exponents = np.frexp(np.max(np.abs(x), axis, keepdims=True, initial=0, where=np.isfinite(x)))[1]
    return np.ldexp(x, -exponents), exponents if keepdims else np.squeeze(exponents, axis)


def _mean(x, axis=None, keepdims=False):
    y, exponents = _near_one(x, axis, keepdims)
    total, magnitude = (_pairwise_sum(terms, axis, keepdims) for terms in (y, np.abs(y)))
    count = np.float64(x.size // max(1, total.size))
    mean, magnitude = np.ldexp(total / count, exponents), np.ldexp(magnitude / count, exponents)
    return Expected(mean, np.mean(np.ones(1, x.dtype)).dtype, SUM_BOUND * magnitude)


def _norm(x, axis=None, keepdims=False):
    y, exponents = _near_one(x, axis, keepdims)
    values = np.ldexp(np.sqrt(_pairwise_sum(y**2, axis, keepdims)), exponents)
    return Expected(values, np.linalg.norm(np.ones(1, x.dtype)).dtype, SUM_BOUND * values)


def _selection(function, x, axis=None, keepdims=False):
    try:
        return Expected(function(x, axis, keepdims=keepdims))
    except ValueError:
        raise RefusedError(shunter.ShapeError) from None


def _softmax(logarithm, x, axis=-1):
    shifted = wide(x) - np.max(wide(x), axis, keepdims=True, initial=-np.inf)
    total = _pairwise_sum(np.exp(shifted), axis, keepdims=True)
    return closely(shifted - np.log(total) if logarithm else np.exp(shifted) / total, np.exp(x.dtype.type(0)).dtype)


def _topk(x, k, axis=-1, largest=True, mask=None):
    if k > x.shape[axis] and mask is None:
        raise RefusedError(shunter.ShapeError)
    rows = np.moveaxis(x, axis, -1)
    shown = np.moveaxis(np.broadcast_to(True if mask is None else mask, x.shape), axis, -1)
    if x.dtype == bool:
        worst = not largest
    else:
        limits = np.finfo(x.dtype.name) if x.dtype.kind == "f" else np.iinfo(x.dtype.name)
        worst = limits.min if largest else limits.max
    values, indices = np.full((*rows.shape[:-1], k), worst, x.dtype), np.full((*rows.shape[:-1], k), NO_INDEX)
    for row in np.ndindex(rows.shape[:-1]):
        places = np.flatnonzero(shown[row])
        ranks = np.unique(rows[row][places], return_inverse=True)[1]  # NaN ranks above every number
        best = places[np.argsort(-ranks if largest else ranks, kind="stable")[:k]]
        values[row][: best.size], indices[row][: best.size] = rows[row][best], best
    return exactly(np.moveaxis(values, -1, axis)), Expected(np.moveaxis(indices, -1, axis))


def _blocked_product(a, b):
    """In blocks of k, for the reason that sums are pairwise."""
    rows_of_b = (lambda part: b[part]) if b.ndim == 1 else (lambda part: b[..., part, :])
    parts = [slice(start, start + 128) for start in range(0, max(1, a.shape[-1]), 128)]
    return sum(a[..., part] @ rows_of_b(part) for part in parts)


def _matmul(a, b, transpose_a=False, transpose_b=False, dtype=None):
    a, b = (x.mT if transposed and x.ndim > 1 else x for x, transposed in ((a, transpose_a), (b, transpose_b)))
    natural = np.result_type(a, b)
    dtype = natural if dtype is None else np.dtype(dtype)
    if not np.can_cast(natural, dtype, "same_kind"):
        raise RefusedError(shunter.DTypeError)
    if dtype.kind != "f":
        return Expected(np.asarray(a.astype(np.int64) @ b.astype(np.int64)).astype(dtype))
    a, b = wide(a), wide(b)
    return Expected(_blocked_product(a, b), dtype, MATMUL_BOUND * (np.abs(a) @ np.abs(b)))


def _float_result(*operands):
    return np.exp(np.result_type(*operands).type(0)).dtype


def _row_mean(x):
    return _pairwise_sum(x, -1, keepdims=True) / np.float64(x.shape[-1])


def _normalized(x, centred, weight, bias, eps):
    y, exponents = _near_one(x, -1, keepdims=True)
    if centred:
        y = y - _row_mean(y)
        y -= _row_mean(y)  # what rounding the first mean left, which a float64 result would notice
    floor = np.maximum(np.ldexp(math.sqrt(eps), -exponents), min(eps, 1e-300))  # an eps that is not 0 stays so
    y = y / np.hypot(np.sqrt(_row_mean(y * y)), floor)
    y = y * (1 if weight is None else wide(weight).ravel()) + (0 if bias is None else wide(bias).ravel())
    return Expected(y, _float_result(*(each for each in (x, weight, bias) if each is not None)), LAYER_ATOL)


def _attention(q, k, v, mask=None, causal=False, scale=None):
    if mask is not None and mask.dtype.kind in "iu":
        raise RefusedError(shunter.DTypeError)
    if q.ndim > 2:  # Each head of k and v serves so many neighbours among q's.
        k, v = (
            np.repeat(x, q.shape[-3] // x.shape[-3], -3) if x.ndim > 2 and 1 < x.shape[-3] < q.shape[-3] else x
            for x in (k, v)
        )
    scores = wide(q) @ wide(k).mT * (1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)
    shown = np.ones(scores.shape[-2:], bool)
    if causal:
        shown = np.triu(shown)[::-1, ::-1] if causal == "lower_right" else np.tril(shown)
    if mask is not None:
        shown = shown & (mask if mask.dtype == bool else mask != -np.inf)
        scores = scores + (0 if mask.dtype == bool else mask)
    scores = np.where(shown, scores, -np.inf)
    weights = np.exp(scores - np.max(scores, -1, keepdims=True, initial=np.finfo(np.float64).min))
    total = _pairwise_sum(weights, -1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    if np.isfinite(v).all():
        values = _blocked_product(weights, wide(v))
    else:
        values = np.where(shown[..., None], weights[..., None] * wide(v)[..., None, :, :], 0).sum(-2)
    return Expected(values, _float_result(q, k, v), LAYER_ATOL)


def _take(x, indices, axis=0, fill=None):
    filled = (indices == NO_INDEX) & (fill is not None)
    _require_in_range(np.asarray(indices)[~filled], x.shape[axis])
    if filled.any():
        # One more entry holds the fill.
        length, shape = x.shape[axis], list(x.shape)
        shape[axis] = 1
        x = np.concatenate([x, np.full(shape, fill, x.dtype)], axis)
        indices = np.where(filled, length, np.where(indices < 0, indices + length, indices))
    return exactly(x[(slice(None),) * (axis % x.ndim) + (indices,)])


def _require_in_range(indices, length):
    if any(not -length <= index < length or index == NO_INDEX for index in np.unique(indices).tolist()):
        raise RefusedError(OutOfRangeError)


def _places(x, indices, axis):
    """An index of x with an array for each axis. Indices that reach no element are not checked."""
    places = list(np.indices(x.shape, sparse=True))
    places[axis] = indices
    places = np.broadcast_arrays(*places)
    _require_in_range(places[axis], x.shape[axis])
    return tuple(place.astype(np.int64) for place in places)


def _scatter(x, indices, values, axis=-1, combine="set"):
    if not np.can_cast(values.dtype, x.dtype, "same_kind"):
        raise RefusedError(shunter.DTypeError)
    result, places = x.astype(x.dtype.name, order="C"), _places(x, indices, axis)
    values = np.broadcast_to(values.astype(result.dtype), places[0].shape)
    if combine == "set":
        for place in np.ndindex(values.shape):
            result[tuple(each[place] for each in places)] = values[place]
        return exactly(result)
    getattr(np, combine).at(result, tuple(each.ravel() for each in places), values.ravel())
    return Expected(result)


def _first_nonzero(x, count):
    return Expected(np.concatenate([np.flatnonzero(x), np.full(count, NO_INDEX)])[:count])


def _slice(x, axis=0, start=None, stop=None, step=None):
    return exactly(x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)])


REDUCTIONS = {
    "sum": _sum,
    "prod": _prod,
    "mean": _mean,
    "norm": _norm,
    "max": partial(_selection, np.max),
    "min": partial(_selection, np.min),
    "argmax": partial(_selection, np.argmax),
    "argmin": partial(_selection, np.argmin),
}
SCANS = {"cumulative_sum": _cumulative_sum, "cumulative_prod": _cumulative_prod}
SORTS = {
    "sort": lambda x, axis=-1, descending=False: Expected(np.take_along_axis(x, _argsort(x, axis, descending), axis)),
    "argsort": lambda x, axis=-1, descending=False: Expected(_argsort(x, axis, descending)),
}
SOFTMAXES = {"softmax": partial(_softmax, False), "log_softmax": partial(_softmax, True)}
VIEWS = {
    "reshape": lambda x, shape: exactly(x.reshape(shape)),
    "transpose": lambda x, axes=None: exactly(x.transpose(axes)),
    "slice": _slice,
    "broadcast_to": lambda x, shape: exactly(np.broadcast_to(x, shape)),
    "sliding_window": lambda x, window, axis=-1: exactly(np.lib.stride_tricks.sliding_window_view(x, window, axis)),
    **{name: COMPOSITES[name].reference for name in AXIS_VIEWS},
}


REFERENCES = {
    **ELEMENTWISE,
    **REDUCTIONS,
    **SCANS,
    **SORTS,
    **SOFTMAXES,
    **VIEWS,
    **SCALAR_COMPOSITES,
    **{name: each.reference for name, each in COMPOSITES.items()},
    "gelu": _gelu,
    "where": _where,
    "astype": lambda x, dtype: exactly(x.astype(dtype)),
    "matmul": _matmul,
    "layer_norm": lambda x, weight=None, bias=None, eps=1e-5: _normalized(x, True, weight, bias, eps),
    "rms_norm": lambda x, weight=None, eps=1e-5: _normalized(x, False, weight, None, eps),
    "attention": _attention,
    "topk": _topk,
    "take": _take,
    "take_along_axis": lambda x, indices, axis=-1: exactly(x[_places(x, indices, axis)]),
    "scatter": _scatter,
    "first_nonzero": _first_nonzero,
    "concat": lambda tensors, axis=0: exactly(np.concatenate(tensors, axis)),
}
