"""For each op that is made of others, and each view of axes: what NumPy says, and some calls to try."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

import shunter
from tests.conformance import images
from tests.conformance.expected import (
    MATMUL_BOUND,
    NO_INDEX,
    Elementwise,
    Expected,
    RefusedError,
    closely,
    exactly,
    wide,
)


def _of_floats(function):
    """Even near 0 these are held to the relative bound."""
    return Elementwise(1, function, like=np.exp, atol=0)


def _exact(function, arity=1):
    return Elementwise(arity, function, in_own_dtype=True)


SCALAR_COMPOSITES = {
    **{name: _of_floats(getattr(np, name)) for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "log10")},
    **{name: _of_floats(getattr(np, name)) for name in ("asinh", "acosh", "atanh")},
    **{name: _exact(getattr(np, name)) for name in ("ceil", "trunc", "sign", "signbit", "isnan", "isinf", "isfinite")},
    **{name: _exact(getattr(np, name), 2) for name in ("logical_and", "logical_or", "logical_xor")},
    **dict.fromkeys(("positive", "real", "conj"), _exact(np.array)),
    "imag": _exact(np.zeros_like),
    "logical_not": _exact(np.logical_not),
    "bitwise_invert": _exact(np.invert),
    "square": Elementwise(1, np.square),
    "reciprocal": Elementwise(1, lambda x: 1 / x),
    "rsqrt": _of_floats(lambda x: 1 / np.sqrt(x)),
    "logaddexp": Elementwise(2, np.logaddexp, signed_zeros=False),
    # Of two zeros, NumPy's float16 gives the first, and the standard the second.
    "nextafter": _exact(lambda a, b: np.where(a == b, np.copysign(np.nextafter(a, b), b), np.nextafter(a, b)), 2),
}


class Composite(NamedTuple):
    """`cases` gives the arguments of some calls, from two matrices of one shape and dtype. A dict is the keywords."""

    reference: Callable
    cases: Callable

    def calls(self, x, y):
        return [(args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {}) for args in self.cases(x, y)]


def _as_numpy(function, cases, signed_zeros=True):
    def reference(*args, **keywords):
        results = function(*args, **keywords)
        each = partial(Expected, signed_zeros=signed_zeros)
        return tuple(map(each, results)) if isinstance(results, tuple) else each(results)

    return Composite(reference, cases)


def _in_float64(function, dtype_like):
    return lambda x, *args: closely(function(wide(x), *args), dtype_like(np.ones(1, x.dtype)).dtype)


def _sums_of_products(function, cases):
    """Within matmul's bound. `function` takes a list of the tensors."""

    def reference(tensors, *options):
        dtype = np.result_type(*tensors)
        if dtype.kind != "f":
            return Expected(np.asarray(function(tensors, *options)).astype(dtype))
        sizes = function([np.abs(wide(x)) for x in tensors], *options)
        return Expected(function(list(map(wide, tensors)), *options), dtype, MATMUL_BOUND * sizes)

    return Composite(reference, cases)


def _of_two(function, cases):
    listed = _sums_of_products(lambda pair, *options: function(*pair, *options), cases).reference
    return Composite(lambda a, b, *options: listed([a, b], *options), cases)


def small(x):
    """Whole numbers from 0 to 2, whose sums and products are exact in every dtype."""
    return (np.abs(np.nan_to_num(wide(x), posinf=1, neginf=2)) % 3).astype(int).astype(x.dtype.name)


def _numbers(x):
    return x.astype("int8") if x.dtype == bool else x


def _with_three(x):
    return np.resize(small(_numbers(x)), (len(x), 3))


def _square(x):
    return small(x[: min(*x.shape, 4), : min(*x.shape, 4)])


def _counts(x):
    return small(x).astype("int64").ravel()


def _variance(function):
    def reference(x, axis=None, keepdims=False, correction=0):
        return function(x, axis, ddof=correction, keepdims=keepdims)

    return Composite(
        _in_float64(reference, function), lambda x, y: [(x,), (x, 0, True), (y, (1, 0), False, 1), (y, 1, False, 0.5)]
    )


def _of_truth(function):
    return _as_numpy(
        lambda x, axis=None, keepdims=False: np.asarray(function(x, axis=axis, keepdims=keepdims)),
        lambda x, y: [(x,), (small(x), 0), (small(y), (-1,), True), (x[:0], 0), (x[:0], 1)],
    )


def _unique(*wanted):
    def function(x, equal_nan=False):
        found = np.unique(x, True, True, True, equal_nan=equal_nan)
        return tuple(found[at] for at in wanted) if wanted[1:] else found[0]

    return _as_numpy(function, lambda x, y: [(x,), (small(y),), (x, True), (x[:0],), (x[0, 0, ...],)], False)


def _like(function, *options):
    return _as_numpy(function, lambda x, y: [(x, *options), (x[0], *options, "int8")])


def _arange(start=None, stop=None, step=1, dtype=None):
    start, stop = (0, start) if stop is None else (start or 0, stop)
    values = np.arange(start, stop, step)
    if dtype == "bool" and len(values) > 2:
        raise RefusedError(shunter.DTypeError)
    dtype = dtype or ("float32" if values.dtype.kind == "f" else "int64")
    return closely(values, dtype) if values.dtype.kind == "f" else exactly(values.astype(dtype))


def _linspace(start, stop, num=50, endpoint=True, dtype="float32"):
    values = np.linspace(wide(start), wide(stop), num, endpoint)
    return closely(values, dtype) if np.dtype(dtype).kind == "f" else Expected(np.floor(values).astype(dtype))


def _vector_norm(x, axis=None, keepdims=False, ord=2):
    return np.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


def _matrix_norm(x, keepdims=False, ord="fro"):
    return np.linalg.matrix_norm(x, keepdims=keepdims, ord=ord)


def _splitmix64(state):
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def _random_bits(seed, shape):
    values = np.fromiter(_splitmix64(next(_splitmix64(int(seed)))), np.uint64, math.prod(shape))
    return values.reshape(shape)


def _random_uniform(seed, shape, low=0, high=1, dtype="float32"):
    digits = np.finfo(dtype).nmant + 1
    return closely((_random_bits(seed, shape) >> 64 - digits) / 2**digits * (high - low) + low, dtype)


def _random_categorical(seed, logits, count=None):
    """For logits whose weights are exact: the largest, or minus infinity."""
    bounds = np.cumsum((logits == logits.max(-1, keepdims=True)) & (logits > -np.inf), -1) * 2**32
    bits = _random_bits(seed, (*logits.shape[:-1], count or 1))
    draws = bits / 2**64 * bounds[..., -1:]
    places = np.where(bounds[..., -1:], (bounds[..., None, :] <= draws[..., None]).sum(-1), NO_INDEX)
    return Expected(places if count else places[..., 0])


def _sure_logits(x):
    return np.where(small(x), 3, -np.inf).astype(x.dtype.name if x.dtype.kind == "f" else "float32")


_VIEWS = {
    "expand_dims": _as_numpy(np.expand_dims, lambda x, y: [(x, 1), (x, (-1, 0))]),
    "squeeze": _as_numpy(np.squeeze, lambda x, y: [(x[:1], 0), (x[:1, None, :1], (-1, 1))]),
    "flip": _as_numpy(np.flip, lambda x, y: [(x,), (x, -1), (x[:0], (0, 1))]),
    "permute_dims": _as_numpy(np.permute_dims, lambda x, y: [(x[None], (2, 0, 1))]),
    "moveaxis": _as_numpy(np.moveaxis, lambda x, y: [(x[None], 0, -1), (x[:, None], (0, 1), (2, 0))]),
    "swapaxes": _as_numpy(np.swapaxes, lambda x, y: [(x[None], 0, -1)]),
    "matrix_transpose": _as_numpy(np.matrix_transpose, lambda x, y: [(x[None],)]),
    "diagonal": _as_numpy(
        lambda x, offset=0, axis1=-2, axis2=-1: np.diagonal(x, offset, axis1, axis2),
        lambda x, y: [(x,), (x[None], 2), (x, -3), (x[:, None], 1, 2, 0), (x, 500)],
    ),
}
AXIS_VIEWS = list(_VIEWS)
COMPOSITES = {
    **_VIEWS,
    "clip": Composite(
        lambda x, low=None, high=None: Expected(np.clip(x, low, high) if high is not None else np.maximum(x, low)),
        lambda x, y: [(x, y[:1], y[:, :1]), (x, y), (x, None, True), (x, -1.5, 2)],
    ),
    "logsumexp": Composite(
        _in_float64(lambda x, axis=None, keepdims=False: special.logsumexp(x, axis, keepdims=keepdims), np.exp),
        lambda x, y: [(x,), (x, 0), (y, -1, True)],
    ),
    "var": _variance(np.var),
    "std": _variance(np.std),
    "all": _of_truth(np.all),
    "any": _of_truth(np.any),
    "count_nonzero": _of_truth(np.count_nonzero),
    "cumsum": _as_numpy(np.cumsum, lambda x, y: [(small(x[:9]),), (small(y), 0, "float32")]),
    "cumprod": _as_numpy(np.cumprod, lambda x, y: [(small(x[:3, :4]),), (small(y[:9]), 0, "int32")]),
    "diff": _as_numpy(
        lambda x, n=1, axis=-1, **ends: np.diff(x, n, axis, **ends),
        lambda x, y: [(x,), (small(x), 2, 0), (x, 1, 0, {"prepend": y[0, 0, ...], "append": y[:2]})],
    ),
    "searchsorted": _as_numpy(
        np.searchsorted,
        lambda x, y: [
            (np.sort(x, None), y),
            (np.sort(x, None), x, "right"),
            (small(x[0]), small(y), "left", np.argsort(small(x[0]))),
            (x[0, :0], y),
        ],
    ),
    "isin": _as_numpy(
        lambda a, b, invert=False: np.isin(a, b, invert=invert), lambda x, y: [(x, x[:2]), (x, y, True), (x, y[:0])]
    ),
    "nonzero": _as_numpy(
        lambda x: np.stack(np.nonzero(x)), lambda x, y: [(small(x),), (x[0],), (small(y)[:, None],), (x[:0],)]
    ),
    "unique_values": _unique(0),
    "unique_counts": _unique(0, 3),
    "unique_inverse": _unique(0, 2),
    "unique_all": _unique(0, 1, 2, 3),
    "bincount": _as_numpy(
        np.bincount, lambda x, y: [(_counts(x),), (_counts(x), small(y).ravel(), 5), (_counts(x)[:0], None, 2)]
    ),
    "stack": _as_numpy(np.stack, lambda x, y: [([x, y],), ([x, y, x], -1)]),
    "roll": _as_numpy(
        np.roll, lambda x, y: [(x, 3), (x, -200, 1), (x, (1, -2), (0, 1)), (x, 1, (0, 1)), (x[:0], 1, 0)]
    ),
    "tile": _as_numpy(np.tile, lambda x, y: [(x, (2, 3)), (x, 2), (x[0], (2, 1, 1)), (x, (0, 1))]),
    "repeat": _as_numpy(
        np.repeat, lambda x, y: [(x, 2), (x, 3, 0), (x, _counts(y[0]), 1), (x, _counts(y)), (x, np.array([2]), -1)]
    ),
    "tril": _as_numpy(np.tril, lambda x, y: [(x,), (x[None], -2), (x, 1)]),
    "triu": _as_numpy(np.triu, lambda x, y: [(x,), (x[None], -2), (x, 1)]),
    "pad": _as_numpy(
        lambda x, pad_width, mode="constant", **more: np.pad(x, pad_width, mode, **more),
        lambda x, y: [(x, 1), *((x, ((0, 2), (23, 1)), mode) for mode in ("edge", "reflect", "symmetric", "wrap"))],
    ),
    "einsum": _sums_of_products(
        lambda tensors, subscripts: np.einsum(subscripts, *tensors),
        lambda x, y: [
            ([x, y], "ij,kj->ki"),
            ([x, y], "...j,...j"),
            ([x[0], y[:, 0]], "j,i"),
            ([_square(x)], "ii"),
            ([small(x), small(y[:1])], "ij,ik->j"),
            ([small(x[:4, :5]), small(y[:4, :5]), small(x[:4, :5])[None]], "ij,kj,...kl->l...i"),
            ([small(x)[:, None], small(y)[:, :, None]], "bij,bjk->bik"),
        ],
    ),
    "tensordot": _of_two(
        np.tensordot, lambda x, y: [(x, y), (x, y.T, 1), (x[0], y[:2], 0), (x[None], y, ((2,), (-1,)))]
    ),
    "vecdot": _of_two(
        lambda a, b, axis=-1: np.vecdot(a, b, axis=axis), lambda x, y: [(x, y), (x, y[0]), (x, y[:, :1], -2)]
    ),
    "outer": _of_two(np.outer, lambda x, y: [(x[0], y[:, 0])]),
    "cross": _as_numpy(
        lambda a, b, axis=-1: np.linalg.cross(a, b, axis=axis),
        lambda x, y: [(_with_three(x), _with_three(y)[0]), (_with_three(x).T, _with_three(y).T, 0)],
        signed_zeros=False,
    ),
    "trace": _as_numpy(
        lambda x, offset=0, dtype=None: np.linalg.trace(x, offset=offset, dtype=dtype),
        lambda x, y: [(small(x),), (small(y)[None], 1, "float32")],
    ),
    "matrix_power": _as_numpy(
        np.linalg.matrix_power, lambda x, y: [(_square(x), 3), (_square(y)[None], 0), (_square(x), 1)]
    ),
    "vector_norm": Composite(
        _in_float64(_vector_norm, np.linalg.norm),
        lambda x, y: [(x, -1, False, 3), (x,), *((x, 0, True, order) for order in (0, 1, -1.5, np.inf, -np.inf))],
    ),
    "matrix_norm": Composite(
        _in_float64(_matrix_norm, np.linalg.norm),
        lambda x, y: [(x,), *((x[None], True, order) for order in (1, -1, np.inf, -np.inf))],
    ),
    "full": _as_numpy(
        lambda shape, value, dtype: np.full(shape, value, dtype), lambda x, y: [(x.shape, 1, x.dtype.name)]
    ),
    "zeros": _as_numpy(lambda shape, dtype="f": np.zeros(shape, dtype), lambda x, y: [(x.shape, x.dtype.name), (3,)]),
    "ones": _as_numpy(lambda shape, dtype="f": np.ones(shape, dtype), lambda x, y: [(x.shape, x.dtype.name), (3,)]),
    "full_like": _like(np.full_like, 1),
    "zeros_like": _like(np.zeros_like),
    "ones_like": _like(np.ones_like),
    "eye": _as_numpy(
        lambda rows, columns=None, k=0, dtype="f": np.eye(rows, columns, k, dtype),
        lambda x, y: [(*x.shape, -1, x.dtype.name), (3,)],
    ),
    "arange": Composite(
        _arange,
        lambda x, y: [(2, {"dtype": x.dtype.name}), (3, 3 + x.size), (x.size, -2, -3), (0.5, 4, 0.25), (4, 1)],
    ),
    "linspace": Composite(
        _linspace,
        lambda x, y: [(-1, 0.1, 7), (small(x[0]), 9, 4, False, "float64"), (0, 10, 1), (-3, 4, 5, True, "int32")],
    ),
    "conv": Composite(
        images.conv,
        lambda x, y: [
            (_numbers(x)[None], np.stack([_numbers(y[:3]).T[: len(x)]] * 2)[:, :1].repeat(len(x), 1), {"padding": 1}),
            (_numbers(x)[None, None], _numbers(y[:2, :3])[None, None], _numbers(y[0, :1]), 2, "same"),
        ],
    ),
    "conv_transpose": Composite(
        images.conv_transpose, lambda x, y: [(small(_numbers(x))[None], small(_numbers(y))[:, None, :3], {"stride": 2})]
    ),
    "max_pool": Composite(images.max_pool, lambda x, y: [(x[None, None], 3, 2, 1), (y[None], 1)]),
    "avg_pool": Composite(images.avg_pool, lambda x, y: [(small(x)[None, None], 3, 2, 1), (small(y)[None], 1)]),
    "random_bits": _as_numpy(_random_bits, lambda x, y: [(np.array(x.size), x.shape), (np.array(-1), (3,))]),
    "random_uniform": Composite(
        _random_uniform,
        lambda x, y: [(np.array(x.size), x.shape), (7, (9,), 2, 5, "float64"), (7, (9,), 0, 1, "float16")],
    ),
    "random_categorical": Composite(
        _random_categorical, lambda x, y: [(3, _sure_logits(x)), (np.array(4), _sure_logits(y), 6)]
    ),
}
# Calls of primitives with the options that a composite adds to them.
EXTENDED = {
    "sum": _as_numpy(np.sum, lambda x, y: [(small(x), 0, {"dtype": "float32"}), (small(y), {"dtype": "int8"})]),
    "prod": _as_numpy(np.prod, lambda x, y: [(small(x[:9]), 0, {"dtype": "float32"})]),
    "cumulative_sum": _as_numpy(
        np.cumulative_sum, lambda x, y: [(small(x), {"axis": 1, "dtype": "int32", "include_initial": True})]
    ),
    "cumulative_prod": _as_numpy(np.cumulative_prod, lambda x, y: [(small(x[0, :9]), {"include_initial": True})]),
    "concat": _as_numpy(np.concatenate, lambda x, y: [([x, y[0]], None)]),
    "take": _as_numpy(np.take, lambda x, y: [(x, np.array([[0, -1]]), None)]),
    "round": Composite(
        lambda x, decimals: closely(np.round(wide(x), decimals), x.dtype),
        lambda x, y: [((wide(small(_numbers(x))) * 16.37).astype(_numbers(x).dtype), decimals) for decimals in (1, -1)],
    ),
}
# The sizes of their results depend on values.
CUTTING = ("nonzero", "unique_values", "unique_counts", "unique_inverse", "unique_all", "bincount", "repeat")


def function_of(op):
    """One that takes a list where the op does."""
    if op == "einsum":
        return lambda tensors, subscripts: shunter.einsum(subscripts, *tensors)
    if op == "nonzero":
        return lambda x: shunter.stack(shunter.nonzero(x))
    return getattr(shunter, op, None) or getattr(shunter.linalg, op)
