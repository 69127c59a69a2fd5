"""What NumPy's functions do when they are given a tensor: they read a snapshot, or in a trace they run as ours."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from shunter._errors import ArgumentError
from shunter._execution.apply import apply_on
from shunter._execution.recording import recorder
from shunter._native import Handle
from shunter._ops import OPS

_OPERATORS = "matmul add subtract multiply divide pow equal not_equal less less_equal greater greater_equal"
_UFUNC_OPS = {getattr(np, name): OPS[name] for name in _OPERATORS.split()}
# These would call the tensor's method, and so give a tensor, as np.sum does. Users count on an array.
_CALL_A_METHOD = """
    all any argsort around clip cumprod cumsum imag nonzero prod real repeat reshape round searchsorted squeeze std
    swapaxes take var
""".split()  # noqa: SIM905
_PLAIN = np.empty(0)


def call_ufunc(tensor: Any, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if method == "__call__" and ufunc in _UFUNC_OPS and not keywords:
        op = _UFUNC_OPS[ufunc]
        return apply_on(tensor._engine, op, *op.bind(inputs, {}))
    if any(isinstance(x, Handle) for x in (*keywords.get("out", ()), *inputs[: method == "at"])):
        raise ArgumentError(f"np.{ufunc.__name__} cannot write to a tensor; use shunter's ops with out=")
    if trace := recorder.get():
        return trace.call_numpy(ufunc if method == "__call__" else getattr(ufunc, method), inputs, keywords)
    return getattr(ufunc, method)(*_snapshots(inputs), **{name: _snapshots(x) for name, x in keywords.items()})


def call_function(
    function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], keywords: Mapping[str, Any]
) -> Any:
    if trace := recorder.get():
        return trace.call_numpy(function, args, keywords)
    has_others = not all(issubclass(kind, Handle | np.ndarray) for kind in types)  # such as Dask's, which then lead
    if has_others or function.__name__ in _CALL_A_METHOD:
        return function(*_snapshots(args), **{name: _snapshots(x) for name, x in keywords.items()})
    return as_numpy_does(function, args, keywords)


def as_numpy_does(function: Callable[..., Any], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """NumPy's own code, which asks no argument again."""
    return _PLAIN.__array_function__(function, (np.ndarray,), args, dict(keywords))


def _snapshots(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_snapshots, x))
    return np.asarray(x) if isinstance(x, Handle) else x
