"""Arguments on which any op runs, for the API's examples, `tune` and `bench`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shunter._dtypes import INT32, Array, is_integer
from shunter._ops.along_axis import Scan
from shunter._ops.base import REQUIRED, Op
from shunter._ops.numbers import is_bitwise


def sample_arguments(op: Op, size: int, matrix: Callable[[], Array]) -> dict[str, Any]:
    """Arguments by name. `matrix` gives positive numbers, `size` by `size`."""

    def operand(name: str) -> Any:
        if op.variadic:
            return [matrix(), matrix()]
        if name == "indices":
            backwards = np.arange(size)[::-1]
            return backwards.copy() if op.name == "take" else np.tile(backwards, (size, 1))
        if name in ("seed", "min", "max"):
            return {"seed": 0, "min": 2, "max": 3}[name]
        if name == "condition":
            return np.eye(size, dtype=bool)
        values = matrix()
        return values.astype(INT32) if is_bitwise(op) and not is_integer(values.dtype) else values

    by_name = {"shape": [size * size], "stop": size * size, "k": min(size, 5), "count": size}
    if op.name == "broadcast_to":
        by_name["shape"] = [2, size, size]
    by_kind = {"flag": False, "integer": 1, "integers": [1], "number": 0.5, "dtype": "float64"}
    # These are optional, but clip would do nothing without them, and a scan of a matrix needs its axis.
    operands = op.operands + (op.optional_operands if op.name == "clip" else ())
    return {name: operand(name) for name in operands} | {
        option.name: by_name.get(option.name) or by_kind[option.kind]
        for option in op.options
        if option.default is REQUIRED or isinstance(op, Scan)
    }
