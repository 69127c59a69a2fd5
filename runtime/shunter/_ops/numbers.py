"""Python numbers among an op's operands. They take their dtype from the others, as in NumPy 2."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT64, INT64, Array, DType, is_integer
from shunter._layout import Layout, dense
from shunter._ops.base import Op, fitting, scalar_array
from shunter._ops.elementwise import Comparison
from shunter._sizes import Size

NUMBERS = (bool, int, float)


@lru_cache(maxsize=4096, typed=True)  # typed, because the dtype float64 equals the type float
def number_dtypes(op: Op, *types: Any) -> tuple[DType, ...]:
    """`types` has each operand's dtype, or a number's type."""
    return op.operand_dtypes(types)


def number_array(op: Op, number: float, dtype: DType) -> Array:
    if isinstance(op, Comparison) and is_integer(dtype) and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        number, dtype = math.inf if number > 0 else -math.inf, FLOAT64
    return scalar_array(op.name, number, dtype)


def is_number(x: object) -> bool:
    """A size that an op is given as an operand counts as a Python int."""
    return isinstance(x, (*NUMBERS, Size))


def is_bitwise(op: Op) -> bool:
    """Such an op takes no floats, so its operands cannot meet in one."""
    return op.name.startswith("bitwise_")


def number_type(x: object) -> type:
    return int if isinstance(x, Size) else type(x)


def number_dtype(op: Op, number: float, dtype: DType) -> DType:
    """What it is held in, given the dtype that `number_dtypes` found for it."""
    if not isinstance(number, Size):
        return number_array(op, number, dtype).dtype
    if isinstance(op, Comparison) and is_integer(dtype):
        return INT64
    fitting(op.name, number, dtype)
    return dtype


def operand_layouts(op: Op, operands: Sequence[Any]) -> tuple[Layout, ...]:
    """From layouts and numbers."""
    types = [number_type(x) if is_number(x) else x.dtype for x in operands]
    return tuple(
        dense(number_dtype(op, x, number_dtypes(op, *types)[at]), ()) if is_number(x) else x
        for at, x in enumerate(operands)
    )
