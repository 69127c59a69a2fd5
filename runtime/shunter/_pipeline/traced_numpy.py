"""NumPy's functions in a trace, as our ops. Each entry takes NumPy's arguments, and gives what NumPy would."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import shunter
from shunter._dtypes import BOOL, FLOAT64, is_widened
from shunter._errors import ArgumentError, DTypeError
from shunter._execution.python_data import is_python_floats
from shunter._ops import OPS
from shunter._ops.base import float_dtype
from shunter._ops.composites.linalg import FACTORIZATIONS, only_eagerly
from shunter._pipeline.traced import Traced
from shunter._tensor.numpy_protocols import as_numpy_does

xp: Any = shunter


def _tensor(x: Any) -> Any:
    """NumPy reads Python's floats as float64."""
    return xp.asarray(x, FLOAT64 if is_python_floats(x) else None)


def _snapshot(x: Any) -> Any:
    """Eagerly, NumPy's view of a tensor does not see later writes to it. The plan drops a copy that is not needed."""
    return x if isinstance(x, Traced) and x._given else _tensor(x).copy()


def _at_least(rank: int, x: Any) -> Any:
    x = _tensor(x)
    return x[(None,) * (rank - x.ndim)]


def _like(make: Callable[..., Any]) -> Callable[..., Any]:
    def function(a: Any, dtype: Any = None, shape: Any = None) -> Any:
        return make(a.shape if shape is None else shape, dtype=a.dtype if dtype is None else dtype)

    return function


def _spread(name: str) -> Callable[..., Any]:
    def function(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: float = 0
    ) -> Any:
        return getattr(a, name)(axis, dtype, ddof=ddof or correction, keepdims=keepdims)

    return function


def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    wanted = True, return_index, return_inverse, return_counts
    if not any(wanted[1:]):
        return xp.unique_values(ar, equal_nan)
    return tuple(x for x, is_wanted in zip(xp.unique_all(ar, equal_nan), wanted, strict=True) if is_wanted)


def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) == 2 and all(type(x) in (bool, int, float) for x in choices):
        choices = tuple(map(_tensor, choices))
    return xp.where(condition, *choices) if choices else xp.nonzero(condition)


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    common = np.result_type(*(getattr(x, "dtype", x) for x in (start, stop)), 1.0)
    return xp.linspace(start, stop, num, endpoint, common if dtype is None else dtype)


def _reciprocal(x: Any) -> Any:
    if x.dtype.kind != "f":
        raise DTypeError(f"np.reciprocal of {x.dtype} would round down to an integer; write 1 / x")
    return xp.reciprocal(x)


def _floats(x: Any) -> Any:
    return x.astype(float_dtype(x.dtype), copy=False)


_SAME_ARGUMENTS = """
    cumulative_sum cumulative_prod meshgrid unique_all unique_counts unique_inverse unique_values astype
""".split()  # noqa: SIM905
_SAME_IN_LINALG = "cross matmul matrix_norm matrix_power outer tensordot trace vecdot vector_norm".split()  # noqa: SIM905
_ENTRIES: dict[Any, Callable[..., Any]] = {
    **{ufunc: getattr(xp, name) for name in OPS if isinstance(ufunc := getattr(np, name, None), np.ufunc)},
    **{getattr(np, name): getattr(xp, name) for name in _SAME_ARGUMENTS},
    **{getattr(np.linalg, name): getattr(xp.linalg, name) for name in _SAME_IN_LINALG},
    np.fabs: lambda x: xp.abs(_floats(x)),
    np.rint: lambda x: xp.round(_floats(x)),
    np.reciprocal: _reciprocal,
    np.divmod: lambda a, b: (xp.floor_divide(a, b), xp.remainder(a, b)),
    np.add.reduce: lambda a, axis=0, dtype=None, keepdims=False: xp.sum(a, axis, keepdims, dtype),
    np.multiply.reduce: lambda a, axis=0, dtype=None, keepdims=False: xp.prod(a, axis, keepdims, dtype),
    np.maximum.reduce: lambda a, axis=0, keepdims=False: xp.max(a, axis, keepdims),
    np.minimum.reduce: lambda a, axis=0, keepdims=False: xp.min(a, axis, keepdims),
    np.add.accumulate: lambda a, axis=0, dtype=None: xp.cumulative_sum(a, axis, dtype),
    np.argsort: lambda a, axis=-1, kind=None, *, stable=None: a.argsort(axis),
    np.bincount: lambda x, weights=None, minlength=0: xp.bincount(x, weights, minlength),
    np.broadcast_arrays: lambda *args: xp.broadcast_arrays(*map(_snapshot, args)),
    np.broadcast_to: lambda array, shape: xp.broadcast_to(_snapshot(array), shape),
    np.clip: lambda a, a_min=None, a_max=None, *, min=None, max=None: xp.clip(
        _tensor(a), min if a_min is None else a_min, max if a_max is None else a_max
    ),
    np.concatenate: lambda arrays, axis=0: xp.concat(list(map(_tensor, arrays)), axis),
    np.copy: lambda a: a.copy(),
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: xp.count_nonzero(a, axis, keepdims),
    np.cross: lambda a, b, *, axis=-1: xp.cross(a, b, axis),
    np.diagonal: lambda a, offset=0, axis1=0, axis2=1: _snapshot(a).diagonal(offset, axis1, axis2),
    np.diff: lambda a, n=1, axis=-1, prepend=None, append=None: (
        xp.diff(a, n, axis, *(x if x is None else _tensor(x) for x in (prepend, append))) if n else _snapshot(a)
    ),
    np.dot: lambda a, b: _tensor(a).dot(_tensor(b)),
    np.einsum: lambda subscripts, *operands, optimize=False: xp.einsum(subscripts, *map(_tensor, operands)),
    np.empty_like: _like(xp.empty),
    np.expand_dims: lambda a, axis: xp.expand_dims(_snapshot(a), axis),
    np.flatnonzero: lambda a: xp.nonzero(a.ravel())[0],
    np.full_like: lambda a, fill_value, dtype=None, *, shape=None: _like(partial(xp.full, value=fill_value))(
        a, dtype, shape
    ),
    np.hstack: lambda tup: xp.concat(parts := [_at_least(1, x) for x in tup], int(parts[0].ndim > 1)),
    np.isin: lambda element, test_elements, assume_unique=False, invert=False: xp.isin(
        _tensor(element), _tensor(test_elements), invert
    ),
    np.linalg.diagonal: lambda x, *, offset=0: xp.linalg.diagonal(_snapshot(x), offset),
    np.linalg.matrix_transpose: lambda x: _snapshot(x).mT,
    np.linalg.norm: xp.linalg.norm,
    np.linspace: _linspace,
    np.matrix_transpose: lambda x: _snapshot(x).mT,
    np.ones_like: _like(xp.ones),
    np.outer: lambda a, b: xp.outer(_tensor(a), _tensor(b)),
    np.pad: lambda array, pad_width, mode="constant", *, constant_values=0: xp.pad(
        array, pad_width, mode, constant_values
    ),
    np.ravel: lambda a: _snapshot(a).ravel(),
    np.real: _snapshot,
    np.reshape: lambda a, shape, *, copy=None: xp.reshape(_snapshot(a), shape, copy=copy),
    np.roll: lambda a, shift, axis=None: xp.roll(a, shift, axis),
    np.round: lambda a, decimals=0: (_floats(a) if a.dtype == BOOL else a).round(decimals),
    np.searchsorted: lambda a, v, side="left", sorter=None: xp.searchsorted(_tensor(a), _tensor(v), side, sorter),
    np.sort: lambda a, axis=-1, kind=None, *, stable=None: xp.sort(a.ravel()) if axis is None else xp.sort(a, axis),
    np.squeeze: lambda a, axis=None: _snapshot(a).squeeze(axis),
    np.stack: lambda arrays, axis=0: xp.stack(list(map(_tensor, arrays)), axis),
    np.std: _spread("std"),
    np.swapaxes: lambda a, axis1, axis2: _snapshot(a).swapaxes(axis1, axis2),
    np.take_along_axis: lambda arr, indices, axis=-1: (
        xp.take(_tensor(arr), indices, None) if axis is None else xp.take_along_axis(arr, indices, axis)
    ),
    np.tensordot: lambda a, b, axes=2: xp.tensordot(_tensor(a), _tensor(b), axes),
    np.tile: lambda A, reps: xp.tile(A, reps),
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: a.trace(offset, axis1, axis2, dtype),
    np.tril: lambda m, k=0: xp.tril(m, k),
    np.triu: lambda m, k=0: xp.triu(m, k),
    np.unique: _unique,
    np.unstack: lambda x, *, axis=0: xp.unstack(_snapshot(x), axis),
    np.var: _spread("var"),
    np.vstack: lambda tup: xp.concat([_at_least(2, x) for x in tup]),
    np.where: _where,
    np.zeros_like: _like(xp.zeros),
}
_ENTRIES[np.around] = _ENTRIES[np.round]
# NumPy's own code for these only calls a method, or asks about the shape.
_BY_METHODS = """
    all amax amin any argmax argmin cumprod cumsum flip imag iscomplexobj isrealobj max mean min moveaxis ndim
    nonzero prod repeat result_type rollaxis shape size sum take transpose
""".split()  # noqa: SIM905


def call_numpy(trace: Any, function: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    name, owner = function.__name__, getattr(function, "__self__", None)
    name = f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name
    args, keywords = _as_numpy_sees(trace, args), {key: _as_numpy_sees(trace, x) for key, x in keywords.items()}
    if name in _BY_METHODS and function is getattr(np, name):
        if unknown := keywords.keys() & {"initial", "where"}:
            raise ArgumentError(
                f"np.{name} runs as an op in a trace, and then has no {unknown.pop()}; use shunter.where"
            )
        return as_numpy_does(function, args, keywords)
    if name in FACTORIZATIONS and function is getattr(np.linalg, name):
        raise only_eagerly(f"np.linalg.{name}")
    if not (entry := _ENTRIES.get(function)):
        raise ArgumentError(
            f"np.{name} would read a tensor while a function is traced, and Shunter has no op to record in its place; "
            "call it outside the function, or write it with shunter's ops"
        )
    keywords = {key: x for key, x in keywords.items() if not (key in ("out", "dtype") and x is None)}
    try:
        inspect.signature(entry).bind(*args, **keywords)
    except TypeError as error:
        raise ArgumentError(f"np.{name} runs as an op in a trace, and then takes fewer arguments: {error}") from None
    return entry(*args, **keywords)


def _as_numpy_sees(trace: Any, x: Any) -> Any:
    """It widens no integers, and reads a list of floats as float64."""
    if isinstance(x, Traced):
        return trace.in_dtype(x, FLOAT64) if x._list else trace.as_array(x, None)
    if isinstance(x, np.ndarray) and is_widened(x.dtype):
        return xp.asarray(x)
    if type(x) is list and is_python_floats(x):
        return _tensor(x)
    return type(x)(map(partial(_as_numpy_sees, trace), x)) if type(x) in (list, tuple) else x
