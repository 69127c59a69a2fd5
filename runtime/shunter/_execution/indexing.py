"""NumPy's indexing as ops, so that it runs where the data is, and in a trace as it does eagerly.

Integers and slices make a view. Arrays and masks then become one array of places along one axis of that view.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shunter._backends.interface import HOST
from shunter._dtypes import FLOAT64, UINT64, shape_text
from shunter._errors import BackendUnavailableError, DTypeError, LimitError, OutOfRangeError, ShapeError
from shunter._execution.apply import apply_on, is_scalar, refuse_unwritable, write
from shunter._execution.copying import dense_copy
from shunter._execution.indices import WHOLE, ParsedIndex, Pick, dtype_of, parse_index
from shunter._execution.operands import from_lender
from shunter._execution.python_data import is_lender, is_python_data, refuse_masked, to_array
from shunter._execution.recording import recorder
from shunter._execution.replayed_indexing import is_worth_rewriting
from shunter._execution.tensors import as_it_is, view_of
from shunter._memory import changes, storage_on
from shunter._memory.foreign import foreign_copy
from shunter._native import Handle
from shunter._ops import OPS
from shunter._ops.base import scalar_array
from shunter._ops.composites.manipulation import flat_index
from shunter._ops.numbers import NUMBERS
from shunter._ops.views import INDEX, place_on_axis
from shunter._ops.writes import ASSIGN, ASSIGN_AT

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


def get_item(engine: Engine, x: Any, index: Any) -> Any:
    parsed = parse_index(engine, x, index)
    if parsed.picks:
        result = _with_any_backend(engine, _picked, x, parsed)
        return result if result.ndim or parsed.has_ellipsis else as_element(result)
    view = _view(engine, x, parsed)
    if not recorder.get():
        engine.learn(INDEX, (x,), (index,))
    return view if view.ndim or parsed.has_ellipsis else as_element(_copy_of_element(engine, view))


def set_item(engine: Engine, x: Any, index: Any, value: Any) -> None:
    refuse_unwritable("indexing", x)
    parsed, value = parse_index(engine, x, index), _as_value(engine, x, value)
    if parsed.picks:
        _with_any_backend(engine, _put, x, parsed, value)
        return
    view = _view(engine, x, parsed, for_writing=True)
    write(engine, ASSIGN, (view, _with_rank(value, view.ndim)), ())
    if not recorder.get():
        engine.learn(INDEX, (x,), (index,))


def as_element(x: Any) -> Any:
    x._role = "element"
    return x


def _apply(engine: Engine, op: str, operands: tuple[Any, ...], *options: Any) -> Any:
    return apply_on(engine, OPS[op].plain, operands, options)


def _view(engine: Engine, x: Any, parsed: ParsedIndex, for_writing: bool = False) -> Any:
    """A scalar is a value, so what is read from it is a copy."""
    if not for_writing and is_scalar(x):
        x = dense_copy(engine, x)
    if parsed.picks and all(part is Ellipsis or part is WHOLE for part in parsed.basic):
        return x
    if trace := recorder.get():
        return trace.view(x, parsed.basic)
    view = engine.replay(INDEX, (x,), (parsed.basic,), INDEX.size_options)
    if view is None:
        view = view_of(x, *INDEX.view(x._layout, INDEX.settle((parsed.basic,))))
        engine.learn(INDEX, (x,), (parsed.basic,))
    view._role = "array"
    return view


def _copy_of_element(engine: Engine, view: Any) -> Any:
    """It is copied, as NumPy does, so that `t[0], t[1] = t[1], t[0]` swaps."""
    if recorder.get() or not (view._storage.host or foreign_copy(view._storage)):
        return dense_copy(engine, view)
    host, start, size = engine.hardware.host, view._offset, view._layout.nbytes
    buffer = host.allocate(size)
    memoryview(buffer)[:size] = memoryview(engine.memory.current(view._storage, host))[start : start + size]
    element = engine.wrap(storage_on(host, buffer, size), view._layout, 0)
    element._backend = view._backend
    return element


def _with_any_backend(engine: Engine, work: Callable[..., Any], x: Any, parsed: ParsedIndex, *rest: Any) -> Any:
    """Indexing is not an op of the user's, so where the pinned backend lacks what it takes, the CPU does it."""
    try:
        try:
            return work(engine, x, parsed, *rest)
        except BackendUnavailableError:
            token = engine.selector.set(HOST)
            try:
                return work(engine, x, parsed, *rest)
            finally:
                engine.selector.reset(token)
    except OutOfRangeError:
        # The kernel knows only the axis that it was given.
        for pick in (pick for pick in parsed.picks if not (recorder.get() or pick.is_mask) and pick.array.size):
            values = np.asarray(pick.array)
            for index in (values.min(), values.max()):
                place_on_axis(int(index), pick.first_in_tensor, x.shape[pick.first_in_tensor])
        raise


class _Places(NamedTuple):
    """`part` has the picked axes side by side, from `axis` on, and `merged` has them as one."""

    part: Any
    merged: Any
    axis: int
    indices: Any


def _places(engine: Engine, view: Any, parsed: ParsedIndex) -> _Places:
    picks, shape = parsed.picks, view.shape
    axis = picks[0].first if parsed.is_together else 0
    if len(picks) > 1 and not recorder.get():  # in the order of memory, they merge without a copy more often
        picks = sorted(picks, key=lambda pick: -abs(view._layout.strides[pick.first]))
    indices, sizes = 0, [math.prod(shape[each] for each in pick.axes) for pick in picks]
    for pick, size in zip(picks, sizes, strict=True):
        own = _mask_places(engine, view, pick) if pick.is_mask else pick.array
        try:
            indices = apply_on(engine, flat_index, (own, indices), (size,)) if len(picks) > 1 else own
        except OutOfRangeError:
            raise
        except ShapeError:
            shapes = " and ".join(shape_text(each.array.shape) for each in parsed.picks)
            raise OutOfRangeError(f"the arrays of an index must broadcast together, but are {shapes}") from None
    picked = [each for pick in picks for each in pick.axes]
    others = [each for each in range(view.ndim) if each not in picked]
    order = (*others[:axis], *picked, *others[axis:])
    part = view if order == tuple(range(view.ndim)) else _apply(engine, "transpose", (view,), order)
    if len(picked) == 1:
        return _Places(part, part, axis, indices)
    lengths = [shape[each] for each in others]
    return _Places(
        part, _apply(engine, "reshape", (part,), (*lengths[:axis], math.prod(sizes), *lengths[axis:])), axis, indices
    )


def _require_fitting(view: Any, mask: Pick) -> None:
    trace, wanted = recorder.get(), view.shape[mask.first : mask.first + mask.array.ndim]
    if 0 in (size for size in mask.array.shape if type(size) is int):  # An empty axis of a mask fits any.
        wanted = tuple(
            0 if type(own) is int and not own else size for own, size in zip(mask.array.shape, wanted, strict=True)
        )
    if not (trace.require_shape(mask.array, wanted) if trace else mask.array.shape == wanted):
        raise OutOfRangeError(
            f"the mask is {shape_text(mask.array.shape)}, but the axes that it picks from are {shape_text(wanted)}"
        )


def _mask_places(engine: Engine, view: Any, mask: Pick) -> Any:
    """In a trace, the plan is cut where they are counted."""
    _require_fitting(view, mask)
    return _apply(engine, "first_nonzero", (mask.array,), _apply(engine, "sum", (mask.array,), None, False).item())


def _picked(engine: Engine, x: Any, parsed: ParsedIndex) -> Any:
    places = _places(engine, _view(engine, x, parsed), parsed)
    result = _apply(engine, "take", (places.merged, places.indices), places.axis, None)
    result._role = "array"
    return result


def _fill_by_where(engine: Engine, view: Any, pick: Pick, value: Any) -> bool:
    """False if the mask's places are the better way. In a trace they are not, since counting them takes a cut."""
    trace = recorder.get()
    if not trace and not is_worth_rewriting(view, pick.array, lambda x: _apply(engine, "sum", (x,), None, False)):
        return False
    _require_fitting(view, pick)
    mask = pick.array.reshape(*pick.array.shape, *[1] * (view.ndim - pick.axes.stop))
    try:
        filled = _apply(engine, "where", (mask, value, view))
    except LimitError:
        if trace:
            raise
        return False
    write(engine, ASSIGN, (view, filled), ())
    return True


def _put(engine: Engine, x: Any, parsed: ParsedIndex, value: Any) -> None:
    view, (first, *others) = _view(engine, x, parsed, for_writing=True), parsed.picks
    is_one_value = isinstance(value, NUMBERS) or not value.ndim
    if not isinstance(value, NUMBERS) and not (isinstance(value, Handle) and dtype_of(value) == dtype_of(x)):
        value = _apply(engine, "astype", (value,), dtype_of(x))
    # Where all of the view is read and then written back, no other write may come between.
    with nullcontext() if recorder.get() else changes:
        if first.is_mask and is_one_value and not others and _fill_by_where(engine, view, first, value):
            return
        part, merged, axis, indices = _places(engine, view, parsed)
        before, after, count = merged.shape[:axis], merged.shape[axis + 1 :], math.prod(indices.shape)
        if not is_one_value:
            shape = (*before, *indices.shape, *after)
            value = _broadcast(engine, _with_rank(value, len(shape)), shape).reshape(*before, count, *after)
        indices = _apply(engine, "reshape", (indices,), (*[1] * len(before), count, *[1] * len(after)))
        write(engine, ASSIGN_AT, (merged, indices, value), (axis, "set"))
        if merged is not part and (recorder.get() or merged._storage is not part._storage):
            write(engine, ASSIGN, (part, merged.reshape(part.shape)), ())


def _broadcast(engine: Engine, value: Any, shape: tuple[Any, ...]) -> Any:
    try:
        return _apply(engine, "broadcast_to", (value,), shape)
    except ShapeError:
        raise ShapeError(
            f"indexing: the value is {shape_text(value.shape)}, and does not broadcast to {shape_text(shape)}"
        ) from None


def _with_rank(value: Any, rank: int) -> Any:
    """A value may have more axes than its places, if those in front have size 1."""
    extra = getattr(value, "ndim", 0) - rank
    return value.reshape(value.shape[extra:]) if extra > 0 and all(size == 1 for size in value.shape[:extra]) else value


def _as_value(engine: Engine, x: Any, value: Any) -> Any:
    """A tensor, an array or a number."""
    trace, dtype = recorder.get(), dtype_of(x)
    refuse_masked(value)
    if isinstance(value, Handle):
        return trace.in_dtype(value, dtype) if trace else value
    if trace and trace.is_a_size(value):
        return _apply(engine, "full", (), (), value, dtype)
    if is_lender(value):
        return trace.as_input(value) if trace else from_lender(engine, value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if type(value) in NUMBERS:
        return scalar_array("indexing", value, dtype).item()
    if isinstance(value, list | tuple | range):
        if trace and is_python_data(value):
            trace.read_once.append(value)
        with np.errstate(over="ignore"):
            value = to_array(value, FLOAT64 if dtype.kind == "f" else dtype)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise DTypeError(f"indexing: only numbers can go into a tensor, not {value!r:.80}")
    return as_it_is(engine, value) if not trace or value.dtype == UINT64 else value  # widening could not hold those
