"""Ops on tensors that are known while a model is read: constants, and small ones that hold named sizes.

Those of the second kind are arrays of objects. They are how a model's arithmetic on shapes becomes expressions.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, INT64, Array, DType
from shunter._sizes import Size, choose, equal, maximum, minimum, sizes_in

# They take an op's operands and then its options.
VIEWS: dict[str, Callable[..., Any]] = {
    "reshape": np.reshape,
    "permute_dims": np.transpose,
    "matrix_transpose": np.matrix_transpose,
    "expand_dims": np.expand_dims,
    "squeeze": np.squeeze,
    "moveaxis": np.moveaxis,
    "flip": np.flip,
    "index": lambda x, index: x[index],
    "slice": lambda x, axis, *bounds: np.moveaxis(np.moveaxis(x, axis, 0)[slice(*bounds)], 0, axis),
}
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_to": lambda x, shape: np.broadcast_to(x, shape).copy(),
    "take": lambda x, indices, axis, fill: np.take(x, indices, axis),
    "concat": lambda *given: np.concatenate(given[:-1], given[-1]),
    "pad": lambda x, widths, fill: np.pad(x, np.reshape(widths, (-1, 2)), constant_values=fill),
    "sum": lambda x, axis, keepdims: np.sum(x, axis, keepdims=keepdims),
    "prod": lambda x, axis, keepdims: np.prod(x, axis, keepdims=keepdims),
}
_OF_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "negative": operator.neg,
    "abs": lambda x: maximum(x, -x),
    "maximum": maximum,
    "minimum": minimum,
    "where": choose,
}
_CONDITIONS: dict[str, Callable[..., Any]] = {
    "equal": equal,
    "not_equal": lambda a, b: 1 - equal(a, b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": minimum,
    "bitwise_or": maximum,
    "bitwise_xor": lambda a, b: 1 - equal(a, b),
}
# Those that NumPy rounds as our kernels do.
_OF_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_OF_SIZES, *_CONDITIONS, "divide", "sqrt", "floor", "ceil")},
    **_MOVES,
    "round": np.rint,
    "astype": np.astype,
    "full": np.full,
    "arange": lambda stop, dtype: np.arange(stop, dtype=dtype),
}
FOLDED = {*VIEWS, *_OF_CONSTANTS}
MOST_SIZES = 256  # in one tensor


def folded(
    op: str, operands: Sequence[Any], dtypes: Sequence[DType], options: tuple[Any, ...]
) -> tuple[Array, DType] | None:
    """The result and its dtype. The operands are arrays and numbers, and `dtypes` are those of the arrays.

    None if it is left to a step. So is whatever is wrong, since a step says better what that is.
    """
    if next(sizes_in(options), None) is not None:
        return None
    has_sizes = any(isinstance(x, Size) or (isinstance(x, np.ndarray) and x.dtype == object) for x in operands)
    try:
        with np.errstate(all="ignore"):
            if has_sizes:
                return _with_sizes(op, operands, dtypes, options)
            result = np.asarray((VIEWS.get(op) or _OF_CONSTANTS[op])(*operands, *options))
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return None
    return result, result.dtype


def _with_sizes(
    op: str, operands: Sequence[Any], dtypes: Sequence[DType], options: tuple[Any, ...]
) -> tuple[Array, DType] | None:
    dtype = dtypes[0] if op == "take" else np.result_type(*dtypes) if dtypes else INT64
    if dtype.kind not in "ib" or any(isinstance(x, float) for x in operands):
        return None
    if move := VIEWS.get(op) or (dtype != BOOL and _MOVES.get(op)):
        result = move(*operands, *options)
    elif op == "astype" and options[0] == BOOL:
        result, dtype = _each(lambda x: 1 - equal(x, 0), operands), BOOL
    elif op == "astype" and options[0].kind == "i" and options[0].itemsize >= 4:
        result, dtype = operands[0], options[0]
    elif op in _OF_SIZES:
        result = _each(_OF_SIZES[op], operands)
    elif op in _CONDITIONS and (dtype == BOOL or not op.startswith("bitwise")):
        result, dtype = _each(_CONDITIONS[op], operands), BOOL
    else:
        return None
    return of_sizes(result, dtype), dtype


def _each(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return np.frompyfunc(function, len(operands), 1)(*(np.asarray(x, object) for x in operands))


def of_sizes(sizes: Any, dtype: DType) -> Array:
    """An array of objects only if a size in it is named."""
    array = np.asarray(sizes, object)
    return array if Size in map(type, array.flat) else array.astype(dtype)
