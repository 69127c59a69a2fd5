"""NumPy's indexing: views for basic indices, copies for arrays of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._dtypes import Array, shape_text, widened_dtype
from shunter._errors import DTypeError, LimitError, OutOfRangeError, ShapeError, ShunterError
from shunter._execution.apply import dense_copy, is_scalar, refuse_unwritable
from shunter._execution.python_data import is_lender, refuse_masked, to_array
from shunter._execution.tensors import copy_in, view_of
from shunter._layout import Layout
from shunter._memory import storage_on
from shunter._memory.foreign import foreign_copy
from shunter._native import Handle
from shunter._ops.gathering import NO_INDEX, refuse_no_index
from shunter._ops.views import INDEX

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


def get_item(engine: Engine, x: Handle, index: Any) -> Handle:
    parts = _parts(index)
    if not _is_basic(parts):
        return _picked(engine, x, parts)
    if not x._layout.shape and is_scalar(x):
        x = dense_copy(engine, x)
    layout, offset = INDEX.view(x._layout, (parts,))
    engine.learn(INDEX, (x,), (index,))
    return view_of(x, layout, offset) if layout.shape or Ellipsis in parts else _element(engine, x, layout, offset)


def _element(engine: Engine, x: Handle, layout: Layout, offset: int) -> Handle:
    """It is copied, as NumPy does, so that `t[0], t[1] = t[1], t[0]` swaps."""
    host, start, size = engine.hardware.host, x._offset + offset, layout.nbytes
    buffer = host.allocate(size)
    memoryview(buffer)[:size] = memoryview(engine.memory.current(x._storage, host))[start : start + size]
    element = engine.wrap(storage_on(host, buffer, size), layout, 0)
    element._backend = x._backend
    return as_element(element)


def _picked(engine: Engine, x: Handle, parts: tuple[Any, ...]) -> Handle:
    with _translated(x):
        if _picked_size(x._layout, parts) * x._layout.dtype.itemsize > engine.hardware.host.pool.limit:
            raise LimitError(f"indexing {shape_text(x._layout.shape)} this way would pass memory_limit; pick fewer")
        _refuse_unfilled(parts)
        values = engine.memory.read(x)[parts]
        picked = copy_in(engine, np.asarray(values))
    return as_element(picked) if isinstance(values, np.generic) else picked


def as_element(x: Any) -> Handle:
    x._role = "element"
    return x  # type: ignore[no-any-return]


def set_item(engine: Engine, x: Handle, index: Any, value: Any) -> None:
    refuse_unwritable("indexing", x)
    refuse_masked(value)
    parts, whole = _parts(index), x
    if foreign_copy(x._storage) and _is_basic(parts):
        # Only what is written is written back, since its owner may be at work on the rest.
        x, parts = view_of(x, *INDEX.view(x._layout, (parts,))), (...,)
    if is_lender(value):
        value = to_array(value)
    elif isinstance(value, Handle):
        # A snapshot of x itself would make the write copy all of x, and not just the value.
        value = np.array(value) if value._storage is x._storage else np.asarray(value)
    with _translated(x):
        if not isinstance(value, np.ndarray):
            # Converted first, so that a bad number in a list leaves nothing half written.
            if np.asarray(value).dtype.kind not in "biuf" and type(value) is not int:
                raise TypeError(f"only numbers can go into a tensor, not {value!r:.80}")
            value = np.array(value, x._layout.dtype)
        widened_dtype(value.dtype)
        _refuse_unfilled(parts)
        with engine.memory.writing(x) as target:
            target[parts] = value
    if x is whole and _is_basic(parts):
        engine.learn(INDEX, (x,), (index,))


def _parts(index: Any) -> tuple[Any, ...]:
    def plain(part: Any) -> Any:
        if type(part) is int or type(part) is slice:
            return part
        if isinstance(part, np.integer):
            return operator.index(part)
        if isinstance(part, Handle) and not part._layout.shape and part._layout.dtype.kind == "i":
            return operator.index(np.asarray(part))  # such as argmax gives, where NumPy's gives an integer
        refuse_masked(part)
        if is_lender(part):  # or NumPy would take PyTorch's tensors of one element for integers
            return to_array(part)
        return np.asarray(part) if isinstance(part, Handle) else part

    return tuple(map(plain, index if isinstance(index, tuple) else (index,)))


def _refuse_unfilled(parts: tuple[Any, ...]) -> None:
    for part in parts:
        if isinstance(part, list | tuple | np.ndarray) or (type(part) is int and part == NO_INDEX):
            refuse_no_index(part)


def _is_basic(parts: tuple[Any, ...]) -> bool:
    return all(part is None or part is Ellipsis or type(part) in (int, slice) for part in parts)


def _picked_size(x: Layout, parts: tuple[Any, ...]) -> int:
    """How many elements the index picks, found without picking them."""
    arrays: list[Array] = []
    rest: list[Any] = []
    for part in parts:
        if isinstance(part, list | tuple | range | np.ndarray) and (array := np.asarray(part)).ndim:
            picks = array.nonzero() if array.dtype.kind == "b" else (array,)
            arrays += picks
            rest += [0] * len(picks)
        else:
            rest.append(part)
    try:
        count = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
        return count * int(np.broadcast_to(False, x.shape)[tuple(rest)].size)
    except (IndexError, ValueError):
        return 0  # the real indexing says what is wrong


@contextmanager
def _translated(x: Handle) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except ShunterError:
        raise
    except (IndexError, ValueError, TypeError, OverflowError) as error:
        kind = (
            OutOfRangeError
            if isinstance(error, IndexError)
            else ShapeError
            if isinstance(error, ValueError)
            else DTypeError
        )
        raise kind(f"indexing a tensor of {x._layout.dtype} that is {shape_text(x._layout.shape)}: {error}") from None
