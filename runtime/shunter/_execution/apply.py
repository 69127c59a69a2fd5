"""From an op and its arguments as users give them to its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, cast

import numpy as np

from shunter._backends.interface import HOST, DeviceFullError
from shunter._dtypes import shape_text
from shunter._errors import ArgumentError, BackendUnavailableError, ShapeError
from shunter._execution.copying import dense_copy
from shunter._execution.learning import run_and_learn
from shunter._execution.operands import shared_with, to_operands
from shunter._execution.placing import device_among, on_device, unplaced
from shunter._execution.python_data import is_lender, is_masked_array
from shunter._execution.quantized import Quantized, on_parts
from shunter._execution.recording import recorder
from shunter._execution.tensors import adopted, view_of
from shunter._layout import Layout
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.composite import Composite
from shunter._ops.elementwise import ASTYPE, Astype
from shunter._ops.numbers import NUMBERS, number_dtypes
from shunter._ops.views import View
from shunter._ops.writes import ASSIGN

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

# An "element" was picked by an index, and a "result" without axes was given by an op. All else is an "array".
Role: TypeAlias = Literal["array", "element", "result"]
_Result = TypeVar("_Result", bound=Handle)


def engine_of(arguments: tuple[Any, ...], otherwise: Callable[[], Engine]) -> Engine:
    for argument in arguments:
        if isinstance(argument, Handle):
            return cast("Engine", argument._engine)
    if trace := recorder.get():
        return trace.engine
    quantized = next((x for x in arguments if isinstance(x, Quantized)), None)
    return otherwise() if quantized is None else cast("Engine", quantized._parts[0]._engine)


def apply_on(engine: Engine, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...], out: Any = None) -> Any:
    """A tensor, or a tuple of them. `out` is where the caller will put it, which may ask for more digits."""
    if trace := recorder.get():
        return trace.apply(*on_parts(engine, op, arguments, options), out)
    if out is None and (result := engine.replay(op, arguments, options, op.size_options)) is not None:
        return result
    if (on_tensors := on_parts(engine, op, arguments, options))[0] is not op:
        return apply_on(engine, *on_tensors, out)
    if device := device_among(op.name, arguments):
        return on_device(engine, device, lambda: apply_on(engine, op, tuple(map(unplaced, arguments)), options, out))
    operands = to_operands(engine, op, arguments, options, out)
    is_converted = out is not None or any(not isinstance(x, Handle) and type(x) not in NUMBERS for x in arguments)
    if is_converted and (result := engine.replay(op, operands, options, op.size_options)) is not None:
        return result
    as_next_time = _as_next_time(op, arguments, operands) if out is None else operands
    if isinstance(op, Composite):
        from shunter._execution.composites import run_composite  # with the planner, which other ops do without

        return run_composite(engine, op, operands, as_next_time, options)
    if not isinstance(op, View):
        return run_and_learn(engine, op, operands, options, as_next_time)
    result = _view(engine, op, operands[0], op.settle(options))
    engine.learn(op, as_next_time, options)
    return result


def _as_next_time(op: Op, arguments: tuple[Any, ...], operands: tuple[Handle, ...]) -> tuple[Any, ...]:
    """The operands, with numbers as they were given if this call can be a model for calls with any such numbers.

    It cannot if a number took an unusual dtype: beside a list, or as a bound that is out of an integer's range.
    """
    is_number = [type(x) in NUMBERS for x in arguments]
    if not any(is_number) or not all(type(x) in NUMBERS or isinstance(x, Handle | np.ndarray) for x in arguments):
        return operands
    given = tuple(x if kept else tensor for x, tensor, kept in zip(arguments, operands, is_number, strict=True))
    types: list[Any] = [x._layout.dtype if isinstance(x, Handle) else type(x) for x in given]
    pairs = zip(operands, number_dtypes(op, *types), is_number, strict=True)
    return given if all(x._layout.dtype == usual for x, usual, kept in pairs if kept) else operands


def _view(engine: Engine, op: View, x: Handle, options: tuple[Any, ...]) -> Handle:
    if not x._layout.shape and is_scalar(x):
        x = cast(Handle, dense_copy(engine, x))
        if (seen := op.view(x._layout, options)) and not seen[0].shape:
            return x
    while (seen := op.view(x._layout, options)) is None:
        x = dense_copy(engine, x)
    return view_of(x, *seen)


def write(engine: Engine, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> None:
    """Applies an op that changes its first argument, a tensor."""
    if trace := recorder.get():
        trace.writes.write(op, arguments, options)
        return
    target = adopted(engine, arguments[0])
    if not target._storage.writable:
        raise ArgumentError("this tensor shares read-only memory; make a copy with rt.tensor before writing")
    given = (x if type(x) in NUMBERS else to_operands(engine, ASTYPE, (x,))[0] for x in arguments[1:])
    arguments = (target, *(dense_copy(engine, x) if _may_share_memory(engine, x, target) else x for x in given))
    try:
        apply_on(engine, op, arguments, options)
    except (BackendUnavailableError, DeviceFullError):  # A write is not an op of the user's, so no pin refuses it.
        engine.run(op, to_operands(engine, op, arguments, options), options, HOST)


def _may_share_memory(engine: Engine, x: Any, target: Handle) -> bool:
    if not isinstance(x, Handle):
        return False
    own, other = x._storage, target._storage
    if own is other or not (own.shared and other.shared):
        return own is other
    return not (own.host and other.host) or np.may_share_memory(engine.memory.read(x), engine.memory.read(target))


def write_out(op: Op, result: Any, out: Any) -> Any:
    """Puts a finished result into `out`, so an operand that is also `out` has been read whole by then."""
    if isinstance(result, tuple):
        if not isinstance(out, tuple) or len(out) != len(result):
            raise ArgumentError(f"{op.name}: out must be a tuple of {' and '.join(op.results)}")
        pairs = list(zip(result, out, strict=True))
    else:
        pairs = [(result, out)]
    for _, target in pairs:
        refuse_unwritable(op.name, target)
    if trace := recorder.get():
        for source, target in pairs:
            trace.writes.overwrite(op, source, target)
        return out
    pairs = [(source, shared_with(source._engine, x) if is_lender(x) else x) for source, x in pairs]
    for source, target in pairs:
        _check_out(op, source._layout, target)
    for source, target in pairs:
        _write(source, target)
    return out


def role_of(x: Any) -> Role:
    """What a tensor is to NumPy. Ops do not stop to note it on their results, so those are known by their backend."""
    is_result = isinstance(x, Handle) and not x._layout.shape and x._backend is not None
    return getattr(x, "_role", "result" if is_result else "array")


def keeps_array(op: Op, arguments: tuple[Any, ...]) -> bool:
    """NumPy's `full` gives an array even without axes, and so does `astype` of one."""
    return not arguments or (isinstance(op, Astype) and role_of(arguments[0]) == "array")


def with_role(op: Op, arguments: tuple[Any, ...], result: _Result) -> _Result:
    if not result._layout.shape and keeps_array(op, arguments):
        cast(Any, result)._role = "array"
    return result


def is_scalar(x: Any) -> bool:
    """Like a NumPy scalar, `+=` does not change it, and nor does a write to its view."""
    return role_of(x) != "array"


def refuse_unwritable(doing: str, target: Any) -> None:
    if isinstance(target, Handle) and target._layout.may_overlap:
        raise ArgumentError(f"{doing}: this view shows some elements twice, so it cannot be written; write to a copy")
    if role_of(target) == "element":
        raise ArgumentError(
            f"{doing}: t[i] is a value of its own, so a write to it would not reach t; use the view t[i:i+1]"
        )


def _check_out(op: Op, result: Layout, out: Any) -> None:
    if is_masked_array(out) and np.ma.is_masked(out):
        raise ArgumentError(f"{op.name}: out is masked, which would hide part of the result; give a plain array")
    if not (out._storage.writable if isinstance(out, Handle) else isinstance(out, np.ndarray) and out.flags.writeable):
        raise ArgumentError(f"{op.name}: out must be a writable tensor or array")
    if out.shape != result.shape:
        raise ShapeError(f"{op.name}: the result is {shape_text(result.shape)}, but out is {shape_text(out.shape)}")
    op.require_result_dtype(result.dtype, out.dtype)


def _write(result: Handle, out: Any) -> None:
    memory = cast("Engine", result._engine).memory
    memory.raise_faults([result])  # before `out` loses its values
    with np.errstate(all="ignore"):
        if not isinstance(out, Handle):
            np.copyto(out, memory.read(result))
            return
        layout, storage = out._layout, out._storage
        are_whole = all(x._layout.nbytes == x._storage.size and x._layout.is_dense for x in (result, out))
        if are_whole and not storage.shared and layout.dtype == result._layout.dtype and out._engine is result._engine:
            memory.move(result._storage, storage)
        elif not memory.copy_within_device(result, out):
            write(cast("Engine", out._engine), ASSIGN, (out, result), ())
    if not layout.shape:
        cast(Any, out)._role = role_of(out)  # before it gets a backend, as a result has
    out._backend = result._backend
