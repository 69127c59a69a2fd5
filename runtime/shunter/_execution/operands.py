"""Arrays, lists and numbers become tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._dtypes import is_widened, supported_dtype
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._execution.python_data import (
    PYTHON_DATA,
    detached,
    dtypes_named,
    escapes_widening,
    is_lender,
    tensor_dtypes,
    to_array,
    with_lists_read,
)
from shunter._execution.tensors import adopted, as_it_is, copy_in, from_array
from shunter._layout import strided
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS, number_array, number_dtypes

if TYPE_CHECKING:
    from shunter._execution.engine import Engine
    from shunter._execution.sites import Operands


def shared_with(engine: Engine, lender: Any) -> Handle:
    from shunter._execution.exchange import from_dlpack

    return from_dlpack(engine, detached(lender))


def as_lent(engine: Engine, lender: Any) -> Handle:
    """In its own dtype: its own memory if kernels can read that, and else a copy."""
    try:
        return shared_with(engine, lender)
    except (DTypeError, ArgumentError):
        return copy_in(engine, to_array(lender))


def from_lender(engine: Engine, lender: Any) -> Handle:
    """It is widened as NumPy's arrays are."""
    lent = as_lent(engine, lender)
    if not is_widened(lent._layout.dtype):
        return lent
    values = engine.memory.read(lent)
    return copy_in(engine, values, supported_dtype(values))


def to_operands(
    engine: Engine, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...] = (), out: Any = None
) -> Operands:
    """Arrays are read in place. Python numbers take their dtype from the other operands, as in NumPy 2."""
    operands = list(arguments)
    has_numbers = has_lists = False
    named = dtypes_named(op, tensor_dtypes(arguments), options)
    try:
        for position, argument in enumerate(arguments):
            if type(argument) in NUMBERS:
                has_numbers = True
            elif isinstance(argument, Handle) and argument._engine is engine:
                pass
            elif isinstance(argument, PYTHON_DATA):
                has_lists = True
            elif escapes_widening(type(argument), named):
                operands[position] = as_it_is(engine, to_array(argument))
            else:
                operands[position] = _from_data(engine, argument)
        if has_lists or (has_numbers and out is not None):
            for position, x in enumerate(with_lists_read(op, operands, options, out)):
                operands[position] = as_it_is(engine, x) if isinstance(x, np.ndarray) else x
    except (ArgumentError, DTypeError, ShapeError) as error:
        raise type(error)(f"{op.name}: {error}") from None
    if has_numbers:
        types: list[Any] = [x._layout.dtype if isinstance(x, Handle) else type(x) for x in operands]
        dtypes = number_dtypes(op, *types)
        for position, number in enumerate(operands):
            if not isinstance(number, Handle):
                array = number_array(op, number, dtypes[position])
                operands[position] = engine.borrow(array, strided(array.dtype, (), ()))
    return tuple(operands)


def _from_data(engine: Engine, data: Any) -> Handle:
    if type(data) is not np.ndarray:
        if is_lender(data):
            return from_lender(engine, data)
        if isinstance(data, Handle):
            return adopted(engine, data) if data._storage.shared else as_it_is(engine, to_array(data))
        data = to_array(data)
    return from_array(engine, data)
