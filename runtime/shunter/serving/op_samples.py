"""Arguments on which any op runs, for the API's examples, `tune` and `bench`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shunter._dtypes import INT32, Array, is_integer
from shunter._ops.base import REQUIRED, Op
from shunter._ops.numbers import is_bitwise

_NUMBERS = {"seed": 0, "min": 2, "max": 3, "repeats": 2, "start": 0, "stop": 1}
_OVER_IMAGES = ("conv", "conv_transpose", "max_pool", "avg_pool")
_BY_KIND = {"flag": False, "integer": 1, "integers": [1], "number": 0.5, "dtype": "float64"}


def sample_arguments(op: Op, size: int, matrix: Callable[[], Array]) -> dict[str, Any]:
    """Arguments by name. `matrix` gives positive numbers, `size` by `size`."""

    def operand(name: str) -> Any:
        if op.variadic:
            return [matrix(), matrix()]
        if name == "indices" or op.name == "bincount":
            backwards = np.arange(size)[::-1]
            return backwards.copy() if op.name in ("take", "bincount") else np.tile(backwards, (size, 1))
        if name in _NUMBERS and op.name != "searchsorted":
            return _NUMBERS[name]
        if name == "condition":
            return np.eye(size, dtype=bool)
        values = matrix()
        if op.name == "squeeze":
            return values[:1]
        if op.name in _OVER_IMAGES:  # one image, whose channels are the rows
            return values[None] if name == "x" else np.stack([values] * min(size, 3), -1)
        if op.name == "cross":
            return np.resize(values, (size, 3))
        if (op.name, name) == ("searchsorted", "a"):
            return np.sort(values, axis=None)
        return values.astype(INT32) if is_bitwise(op) and not is_integer(values.dtype) else values

    by_name = {"shape": [size * size], "k": min(size, 5), "count": size, "n_rows": size, "n": 2, "axis1": 0}
    by_name |= {"subscripts": "ij,jk->ik", "axes": [1, 0], "source": [0], "repetitions": [2]}
    options = {x.name: by_name.get(x.name, _BY_KIND.get(x.kind)) for x in op.options if x.default is REQUIRED}
    # These are optional, but without them the op would do nothing, or could not take a matrix.
    by_op: dict[str, dict[str, Any]] = {
        "arange": {"stop": size * size},
        "avg_pool": {"window": [min(size, 2)]},
        "max_pool": {"window": [min(size, 2)]},
        "broadcast_to": {"shape": [2, size, size]},
        "cumulative_prod": {"axis": 1},
        "cumulative_sum": {"axis": 1},
        "full": {"value": 0.5},
        "linspace": {"num": size * size},
    }
    operands = op.operands + (op.optional_operands if op.name == "clip" else ())
    return {name: operand(name) for name in operands} | options | by_op.get(op.name, {})
