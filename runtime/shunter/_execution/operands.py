"""Arrays, lists and numbers become tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._dtypes import (
    DTYPES,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    shape_text,
    supported_dtype,
    widened_dtype,
)
from shunter._errors import ArgumentError, DTypeError, LimitError, ShapeError
from shunter._layout import Layout, dense, strided
from shunter._memory import as_array, storage_on
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS, number_array, number_dtypes

if TYPE_CHECKING:
    from shunter._execution.engine import Engine
    from shunter._execution.sites import Operands

_OURS = (Handle, np.ndarray, np.generic, int, float, list, tuple)
_OWN_DTYPES = {dtype: dtype for dtype in DTYPES}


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


def share(engine: Engine, array: Array) -> Handle | None:
    """A tensor over the array's own memory; None if kernels cannot read that."""
    dtype = _OWN_DTYPES.get(array.dtype)
    if dtype is None or not array.flags.aligned:
        return None
    return engine.borrow(array, strided(dtype, array.shape, array.strides))


def is_lender(data: object) -> bool:
    """Whether it is another library's array, such as PyTorch's or CuPy's."""
    if isinstance(data, _OURS):
        return False
    return hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__")


def shared_with(engine: Engine, lender: Any) -> Handle:
    from shunter._execution.exchange import from_dlpack

    return from_dlpack(engine, _detached(lender))


def from_lender(engine: Engine, lender: Any) -> Handle:
    """Its own memory if kernels can read that, and else a copy."""
    try:
        return shared_with(engine, lender)
    except (DTypeError, ArgumentError):
        return copy_in(engine, to_array(lender))


def _detached(lender: Any) -> Any:
    """PyTorch lends nothing that has a gradient."""
    return lender.detach() if getattr(lender, "requires_grad", False) else lender


def is_negated(lender: Any) -> bool:
    """PyTorch may keep a minus sign beside the memory, as for `z.conj().imag`, and DLPack drops it."""
    return hasattr(lender, "is_neg") and bool(lender.is_neg())


def _on_the_host(lender: Any) -> Array:
    lender = _detached(lender.resolve_neg() if is_negated(lender) else lender)
    try:
        if hasattr(lender, "cpu"):  # PyTorch's, whose bfloat16 NumPy lacks
            return np.asarray((lender.float() if "bfloat16" in str(lender.dtype) else lender).cpu())
        return np.asarray(lender) if hasattr(lender, "__array_interface__") else np.from_dlpack(lender, device="cpu")
    except (BufferError, RuntimeError, TypeError, AttributeError) as error:
        raise DTypeError(f"the {type(lender).__name__} cannot be read as an array: {error}") from None


def adopted(engine: Engine, tensor: Handle) -> Handle:
    """A view of this engine's over a tensor of any."""
    return tensor if tensor._engine is engine else engine.wrap(tensor._storage, tensor._layout, tensor._offset)


def to_array(data: Any, dtype: DType | None = None, floats: DType = FLOAT32) -> Array:
    """Arrays keep their dtype. Python numbers take `dtype`, or else `floats`, int64 or bool."""
    if is_lender(data):
        return _on_the_host(data)
    if isinstance(data, np.ndarray | np.generic) or not isinstance(data, (*NUMBERS, list, tuple, range)):
        return np.asarray(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"the lists are ragged, or nested too deeply: {error}") from None
    if array.dtype.kind not in "biuf" and not (array.dtype.kind == "O" and all(type(x) in NUMBERS for x in array.flat)):
        raise DTypeError(f"only numbers can go into a tensor, not {data!r:.80}")
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if dtype is None and (isinstance(first, np.ndarray | np.generic | Handle) or array.dtype.kind in "biu"):
        return array
    dtype = dtype or (floats if array.dtype.kind == "f" else INT64)
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype) if dtype.kind == "f" else np.asarray(data, dtype)
    except (OverflowError, FloatingPointError, ValueError):
        raise DTypeError(f"a number in {data!r:.80} does not fit {dtype}; give a wider dtype") from None


def to_operands(engine: Engine, op: Op, arguments: tuple[Any, ...]) -> Operands:
    """Arrays are read in place. Python numbers take their dtype from the other operands, as in NumPy 2."""
    operands = list(arguments)
    has_numbers = False
    for position, argument in enumerate(arguments):
        if type(argument) in NUMBERS:
            has_numbers = True
        elif not isinstance(argument, Handle) or argument._engine is not engine:
            operands[position] = _from_data(engine, op, argument, arguments)
    if has_numbers:
        types: list[Any] = [x._layout.dtype if isinstance(x, Handle) else type(x) for x in operands]
        dtypes = number_dtypes(op, *types)
        for position, number in enumerate(operands):
            if not isinstance(number, Handle):
                array = number_array(op, number, dtypes[position])
                operands[position] = engine.borrow(array, strided(array.dtype, (), ()))
    return tuple(operands)


def array_beside(data: Any, operands: Iterable[Any]) -> Array:
    """A list of floats must not cost a float64 operand its digits."""
    precise = any(getattr(other, "dtype", None) is FLOAT64 for other in operands)
    return to_array(data, floats=FLOAT64 if precise else FLOAT32)


def _from_data(engine: Engine, op: Op, data: Any, beside: tuple[Any, ...]) -> Handle:
    try:
        if type(data) is not np.ndarray:
            if is_lender(data):
                return from_lender(engine, data)
            if isinstance(data, Handle) and data._storage.shared:
                return adopted(engine, data)
            data = array_beside(data, beside)
        tensor = share(engine, data)
        return copy_in(engine, data) if tensor is None else tensor
    except (DTypeError, ShapeError) as error:
        raise type(error)(f"{op.name}: {error}") from None
