"""Arguments on which any op runs, for the API's examples, `tune` and `bench`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shunter._dtypes import Array
from shunter._ops.base import REQUIRED, Op


def sample_arguments(op: Op, size: int, matrix: Callable[[], Array]) -> dict[str, Any]:
    """The required arguments by name. `matrix` gives positive floats, `size` by `size`."""

    def operand(name: str) -> Any:
        if op.variadic:
            return [matrix(), matrix()]
        if name == "indices":
            return np.arange(size)[::-1].copy()
        return np.eye(size, dtype=bool) if name == "condition" else matrix()

    by_name = {"shape": [size * size], "stop": size * size, "k": min(size, 5)}
    if op.name == "broadcast_to":
        by_name["shape"] = [2, size, size]
    by_kind = {"flag": False, "integer": 1, "integers": [1], "number": 0.5, "dtype": "float64"}
    return {name: operand(name) for name in op.operands} | {
        option.name: by_name.get(option.name) or by_kind[option.kind]
        for option in op.options
        if option.default is REQUIRED
    }
