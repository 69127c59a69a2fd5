"""Arrays, lists and numbers become tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._dtypes import Array, DType, shape_text, supported_dtype, widened_dtype
from shunter._errors import ArgumentError, DTypeError, LimitError, ShapeError
from shunter._execution.python_data import PYTHON_DATA, detached, is_lender, to_array, with_lists_read
from shunter._layout import Layout, dense, strided
from shunter._memory import as_array, storage_on
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS, number_array, number_dtypes

if TYPE_CHECKING:
    from shunter._execution.engine import Engine
    from shunter._execution.sites import Operands


def new_tensor(engine: Engine, layout: Layout) -> tuple[Handle, Array]:
    """A tensor in the pool, and an array through which to fill it before anyone else sees it."""
    engine.check_open()
    host = engine.hardware.host
    try:
        buffer = host.allocate(layout.nbytes)
    except LimitError as error:
        raise LimitError(f"a tensor of {layout.dtype} that is {shape_text(layout.shape)} {error}") from None
    return engine.wrap(storage_on(host, buffer, layout.nbytes), layout, 0), as_array(buffer, layout)


def copy_in(engine: Engine, array: Array, dtype: DType | None = None) -> Handle:
    natural = supported_dtype(array) if dtype is None else widened_dtype(array.dtype)
    tensor, values = new_tensor(engine, dense(natural if dtype is None else dtype, array.shape))
    with np.errstate(all="ignore"):
        np.copyto(values, array, casting="unsafe")
    return tensor


def shared_with(engine: Engine, lender: Any) -> Handle:
    from shunter._execution.exchange import from_dlpack

    return from_dlpack(engine, detached(lender))


def from_lender(engine: Engine, lender: Any) -> Handle:
    """Its own memory if kernels can read that, and else a copy."""
    try:
        return shared_with(engine, lender)
    except (DTypeError, ArgumentError):
        return copy_in(engine, to_array(lender))


def adopted(engine: Engine, tensor: Handle) -> Handle:
    """A view of this engine's over a tensor of any."""
    return tensor if tensor._engine is engine else engine.wrap(tensor._storage, tensor._layout, tensor._offset)


def to_operands(
    engine: Engine, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...] = (), out: Any = None
) -> Operands:
    """Arrays are read in place. Python numbers take their dtype from the other operands, as in NumPy 2."""
    operands = list(arguments)
    has_numbers = has_lists = False
    try:
        for position, argument in enumerate(arguments):
            if type(argument) in NUMBERS:
                has_numbers = True
            elif isinstance(argument, Handle) and argument._engine is engine:
                pass
            elif isinstance(argument, PYTHON_DATA):
                has_lists = True
            else:
                operands[position] = _from_data(engine, argument)
        if has_lists or (has_numbers and out is not None):
            for position, x in enumerate(with_lists_read(op, operands, options, out)):
                operands[position] = _from_data(engine, x) if isinstance(x, np.ndarray | np.generic) else x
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
        if isinstance(data, Handle) and data._storage.shared:
            return adopted(engine, data)
        data = to_array(data)
    tensor = engine.share(data)
    return copy_in(engine, data) if tensor is None else tensor
