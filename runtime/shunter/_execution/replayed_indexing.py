"""The commonest indices with an array, as the ops that indexing.py would run, if those have their rules already.

Whatever else happens, a bad index included, is left to that module.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT16
from shunter._native import Handle, replay, replay_into
from shunter._ops import OPS
from shunter._ops.gathering import TAKE
from shunter._ops.writes import ASSIGN_AT

_SUM, _RESHAPE, _FIRST_NONZERO, _WHERE = (OPS[name].plain for name in ("sum", "reshape", "first_nonzero", "where"))
_NUMBER_TYPES = {"f": float, "i": int, "u": int, "b": bool}
_FEWEST_COUNTED, _VALUES_FOR_EACH_PLACE = 1 << 16, 64


def _kind_of(index: Any) -> str:
    """Of the dtype of an array that has axes; else nothing."""
    array = index._layout if isinstance(index, Handle) else index if type(index) is np.ndarray else None
    return array.dtype.kind if array is not None and array.shape else ""


def replay_pick(x: Handle, index: Any) -> Any:
    """x[indices], x[:, indices] or x[mask]; or None."""
    axis = 0
    if type(index) is tuple and index:
        *before, index = index
        if not all(type(part) is slice and part.start is part.stop is part.step is None for part in before):
            return None
        axis = len(before)
    kind = _kind_of(index)
    if kind in ("i", "u"):
        return replay(TAKE, (x, index), (axis, None), TAKE.size_options)
    if kind != "b" or axis:
        return None
    shape, picked = x._layout.shape, index.shape
    if shape[: len(picked)] != picked or (count := _replay_sum(index)) is None:
        return None
    places = replay(_FIRST_NONZERO, (index,), (count.item(),), _FIRST_NONZERO.size_options)
    merged = x
    if picked[1:]:
        merged = replay(_RESHAPE, (x,), ((index.size, *shape[len(picked) :]),), _RESHAPE.size_options)
    return None if places is None or merged is None else replay(TAKE, (merged, places), (0, None), TAKE.size_options)


def is_worth_rewriting(x: Handle, mask: Any, count: Callable[[Any], Any]) -> bool:
    """Whether x[mask] = number should write all of x anew, and not find the places. `count` may give None."""
    layout = x._layout
    # Others may be writing the rest of shared memory, and float16 goes through float32, which changes a NaN's bits.
    if x._storage.shared or layout.dtype == FLOAT16 or mask.shape != layout.shape:
        return False
    if layout.size < _FEWEST_COUNTED:
        return True
    marked = count(mask)
    return marked is not None and bool(_VALUES_FOR_EACH_PLACE * marked.item() > layout.size)


def _replay_sum(mask: Any) -> Any:
    return replay(_SUM, (mask,), (None, False), 0)


def replay_fill(x: Handle, index: Any, value: Any) -> bool:
    """x[mask] = number, or x[indices] = number. False if it has not been done."""
    layout, kind = x._layout, _kind_of(index)
    if type(value) is int and layout.dtype.kind == "f" and abs(value) < 2**53:
        value = float(value)
    if type(value) is not _NUMBER_TYPES[layout.dtype.kind]:
        return False
    if kind == "b":
        return is_worth_rewriting(x, index, _replay_sum) and replay_into(_WHERE, (index, value, x), (), x) is not None
    if kind not in ("i", "u") or not isinstance(index, Handle) or not x._storage.writable or layout.may_overlap:
        return False
    if index._storage is x._storage or index._storage.shared:
        return False
    shape = (index._layout.size, *[1] * (layout.rank - 1))
    places = replay(_RESHAPE, (index,), (shape,), _RESHAPE.size_options)
    return places is not None and replay(ASSIGN_AT, (x, places, value), (0, "set"), 0) is not None
