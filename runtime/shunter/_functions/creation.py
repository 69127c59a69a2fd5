"""Functions that make tensors, or convert them. Each takes the device that the result is to be on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np

from shunter._dtypes import FLOAT32, FLOAT64, MAX_RANK, Array, DType, own_dtype, parse_dtype
from shunter._errors import ArgumentError, ShapeError
from shunter._execution.apply import apply_on, is_scalar, with_role
from shunter._execution.operands import as_lent, shared_with
from shunter._execution.placing import device_id, on_device, unplaced
from shunter._execution.python_data import PYTHON_DATA, is_lender, is_python_data, to_array, with_all_digits
from shunter._execution.recording import recorder
from shunter._execution.tensors import as_it_is, copy_in
from shunter._functions.calling import DTypeLike, Integers, Operand, apply, as_tensor, engine_for
from shunter._ops import OPS
from shunter._ops.base import Op
from shunter._ops.composites.creation import linspace_dtype, one_value, ramp, range_options, range_terms
from shunter._ops.elementwise import ASTYPE
from shunter._ops.movement import ARANGE, FULL
from shunter._ops.numbers import NUMBERS
from shunter._runtime import default_runtime
from shunter._tensor import Tensor

__all__ = [
    "arange",
    "asarray",
    "astype",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def _made(op: Op, operands: tuple[Any, ...], options: tuple[Any, ...], device: str | None) -> Tensor:
    if device is None:
        return apply(op, operands, options)
    engine = engine_for(*operands)
    return on_device(engine, device_id(engine, device), lambda: apply(op, tuple(map(unplaced, operands)), options))


def asarray(
    obj: Operand, dtype: DTypeLike | None = None, *, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor of `obj`. An array keeps its dtype, and its memory is shared unless a copy is needed or asked for."""
    dtype = None if dtype is None else parse_dtype(dtype)
    x, is_a_copy = _as_tensor(obj, dtype)
    is_moved = device is not None and device_id(x._engine, device) != x._device
    needs_a_copy = dtype not in (None, x._layout.dtype) or is_moved
    if copy is False and (is_a_copy or needs_a_copy):
        raise ArgumentError("asarray: this has to be converted or moved, which copy=False forbids; leave it out")
    if needs_a_copy or (not is_a_copy and (copy or is_scalar(x))):
        x = _made(ASTYPE, (x,), (x._layout.dtype if dtype is None else dtype,), device)
        x._role = "array"
    return x


def _as_tensor(obj: Any, dtype: DType | None) -> tuple[Tensor, bool]:
    """It has the dtype only if it is a copy anyway, which the second result tells."""
    trace = recorder.get()
    if type(obj) is np.ndarray and not trace and (shared := default_runtime()._engine.share(obj, True)) is not None:
        return cast(Tensor, shared), False
    engine = engine_for(obj)
    if isinstance(obj, Tensor):
        return trace.as_array(obj, dtype) if trace else obj, False
    if trace and trace.is_a_size(obj):
        return full((), obj, dtype), True
    if isinstance(obj, list | tuple) and _holds(
        obj, lambda x: isinstance(x, Tensor) or bool(trace and trace.is_a_size(x))
    ):
        are_numbers = (type(x) in NUMBERS or (trace and trace.is_a_size(x)) for x in obj)
        parts = (
            x if is_one and dtype is None else asarray(x, dtype) for x, is_one in zip(obj, are_numbers, strict=True)
        )
        return apply(OPS["stack"], tuple(parts), (0,)), True
    if is_lender(obj):
        lent = trace.as_input(obj) if trace else as_lent(engine, obj)
        return cast(Tensor, lent), not (trace or lent._storage.shared)
    is_typed = isinstance(obj, np.generic) or not isinstance(obj, PYTHON_DATA)
    array = _exactly(obj) if dtype is None and is_python_data(obj) else to_array(obj, None if is_typed else dtype)
    is_shared = is_typed and not isinstance(obj, np.generic)
    own = as_it_is(engine, array) if is_shared else copy_in(engine, array)
    if trace and not is_shared:  # It is a step, so that each call gets one of its own.
        trace.read_once += [obj] if isinstance(obj, list) else []
        own = apply(ASTYPE, (own,), (own_dtype(array.dtype),))
        own._role = "array"
    elif trace and not own._storage.shared:
        trace.follow(obj, own)
    if trace and is_shared:
        trace.writes.note_new(own)
    return cast(Tensor, own), not (is_shared and own._storage.shared)


def _exactly(numbers: Any) -> Array:
    """In the default dtype, or else in uint64 or float64 if only that has room for them."""
    array = with_all_digits(numbers)
    with suppress(FloatingPointError), np.errstate(over="raise"):
        return array.astype(FLOAT32) if array.dtype == FLOAT64 else array
    return array


def _holds(items: list[Any] | tuple[Any, ...], is_one: Callable[[Any], bool], depth: int = 0) -> bool:
    if depth > MAX_RANK:
        raise ShapeError(f"asarray: the lists are nested more than {MAX_RANK} deep")
    kinds = set(map(type, items))
    if kinds <= {bool, int, float}:
        return False
    return any(_holds(x, is_one, depth + 1) if isinstance(x, list | tuple) else is_one(x) for x in items)


def from_dlpack(x: Any, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Shares the memory of another library's array, in its own dtype."""
    engine, trace = engine_for(x), recorder.get()
    shared = x if isinstance(x, Tensor) else cast(Tensor, shared_with(engine, x))
    if trace and shared is not x:
        trace.writes.note_new(shared)
    elif device is not None and shared is not x and (place := device_id(engine, device)) in shared.location:
        shared._device = place
    return asarray(shared, device=device, copy=copy)


def astype(x: Operand, dtype: DTypeLike, *, copy: bool = True, device: str | None = None, out: Any = None) -> Tensor:
    """A copy of x in another dtype. With copy=False, a tensor that has it already is returned itself."""
    if out is not None:
        return apply(ASTYPE, (x,), (dtype,), out)
    if not copy and isinstance(x, Tensor) and device in (None, x.device):
        return x.astype(dtype, copy=False)
    return with_role(ASTYPE, (x,), _made(ASTYPE, (x,), (dtype,), device))


def full(
    shape: Integers,
    fill_value: float | None = None,
    dtype: DTypeLike | None = None,
    *,
    value: float | None = None,
    device: str | None = None,
) -> Tensor:
    """A tensor of one value."""
    given: Any = one_value(value, fill_value)
    if not isinstance(given, Tensor):
        return with_role(FULL, (), _made(FULL, (), (shape, given, dtype), device))
    return asarray(apply(OPS["broadcast_to"], (given,), (shape,)), dtype, device=device, copy=True)


def zeros(shape: Integers, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """A tensor of zeros; float32 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Integers, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """A tensor of ones; float32 by default."""
    return full(shape, 1.0, dtype, device=device)


def empty(shape: Integers, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """Zeros, since memory that is used again would show earlier tensors' values."""
    return zeros(shape, dtype, device=device)


def full_like(x: Operand, fill_value: float, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """A tensor of one value, with the shape of x, and by default its dtype and device."""
    like = x if isinstance(x, Tensor) else as_tensor(x)
    engine, layout = like._engine, like._layout
    dtype = layout.dtype if dtype is None else dtype
    if device is None and not like._device and (shape := layout.shape):
        known: Tensor | None = engine.replay(FULL, (), (shape, fill_value, dtype), FULL.size_options)
        if known is not None:
            return known
    if isinstance(fill_value, Tensor):
        return full(like.shape, fill_value, dtype, device=device or like._device)
    place = like._device if device is None else device_id(engine, device)
    result = on_device(engine, place, lambda: apply_on(engine, FULL, (), (like.shape, fill_value, dtype)))
    return cast(Tensor, with_role(FULL, (), result))


def zeros_like(x: Operand, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """Zeros, with the shape of x, and by default its dtype and device."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Operand, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """Ones, with the shape of x, and by default its dtype and device."""
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Operand, dtype: DTypeLike | None = None, *, device: str | None = None) -> Tensor:
    """As zeros_like."""
    return zeros_like(x, dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, k: int = 0, dtype: DTypeLike | None = None, *, device: str | None = None
) -> Tensor:
    """A matrix with ones on its k-th diagonal, and zeros elsewhere; square and float32 by default."""
    return _made(OPS["eye"], (), (n_rows, n_cols, k, dtype), device)


def arange(
    start: float | None = None,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """start, start + step, ... up to but not including stop. One number is the stop. Integers give int64."""
    op, options = OPS["arange"], range_options(start, stop, step, dtype)
    if options[0] is None and type(options[1]) is type(step) is int and step == 1:
        return _made(ARANGE, (), (options[1], dtype), device)
    if recorder.get():
        return apply(op, (), options)
    first, step, terms_dtype, length, dtype = range_terms(*op.settle(options))
    terms = (as_it_is(engine_for(), np.array(x, terms_dtype)) for x in (first, step))
    return _made(ramp, tuple(terms), (length, dtype), device)


def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """num evenly spaced values from start to stop; float32 by default, or float64 if one of those is."""
    return _made(OPS["linspace"], (start, stop), (num, endpoint, linspace_dtype((start, stop), dtype)), device)
