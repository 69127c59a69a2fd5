"""Changing and appending a tensor's rows at a cost in proportion to them, in its packed forms and on devices too.

Unlike other writes, this changes buffers that a running op might read, so its caller keeps ops away meanwhile.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, cast

import numpy as np

from shunter._backends.cpu.panels import PanelForm
from shunter._backends.in_flight import setting_aside
from shunter._backends.interface import DeviceError
from shunter._dtypes import INT8, Array
from shunter._errors import LimitError, ShunterError
from shunter._execution.device_copy import copy_on_device
from shunter._execution.tensors import copy_in, new_tensor
from shunter._layout import Layout, dense
from shunter._memory import as_array
from shunter._memory.copies import DeviceCopy, copies_of
from shunter._native import Handle

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_SECONDS_FOR_A_RUN = 100e-6  # of adjacent rows, each of which is a launch
_RUNS_ALWAYS_WORTH_IT = 4


def with_spare(size: int) -> int:
    return size + size // 16


def new_with_room(engine: Engine, layout: Layout, size: int | None = None) -> tuple[Handle, Array]:
    """As `new_tensor`, in `size` bytes or with the usual spare, unless memory is too short for that."""
    try:
        whole, room = new_tensor(engine, dense(INT8, (size or with_spare(layout.nbytes),)))
    except LimitError:
        return new_tensor(engine, layout)
    return engine.wrap(whole._storage, layout, 0), as_array(room, layout)


def copy_with_room(engine: Engine, x: Handle, length: int) -> Handle:
    """A dense copy with room for `length` rows; for more if it is growing, since it will likely go on."""
    layout, needed = dense(x._layout.dtype, x._layout.shape), _with_length(x._layout, length)
    grown, values = new_with_room(engine, needed, needed.nbytes * 5 // 4 if length > layout.shape[0] else None)
    values[: layout.shape[0]] = engine.memory.read(x)
    return engine.wrap(grown._storage, layout, 0)


def has_room(x: Handle, length: int) -> bool:
    is_own_and_dense = x._layout.strides == dense(x._layout.dtype, x._layout.shape).strides and not x._storage.shared
    return is_own_and_dense and x._offset + _with_length(x._layout, length).nbytes <= x._storage.size


def is_held(x: Handle) -> bool:
    """Whether a snapshot or a running op has its host buffer."""
    cast("Engine", x._engine).packer.finish()
    buffer = x._storage.host
    return buffer is not None and buffer.holders > 2  # beside the storage and this look at it


def overwrite_rows(engine: Engine, x: Handle, place: int | Sequence[int], rows: Array) -> Handle:
    """Gives `x` with its new length. `place` is the first row, or each of them; `rows` have its dtype."""
    if not len(rows):
        return x
    if not rows.size and isinstance(place, int):  # Empty rows may be too many to number.
        return engine.wrap(x._storage, _with_length(x._layout, max(x._layout.shape[0], place + len(rows))), x._offset)
    places = np.arange(place, place + len(rows)) if isinstance(place, int) else np.asarray(place, np.int64)
    engine.packer.finish()
    storage, length = x._storage, x._layout.shape[0]
    grown = engine.wrap(storage, _with_length(x._layout, max(length, int(places.max()) + 1)), x._offset)
    forms, copies, uses, credit = storage.take_packed(), copies_of(storage), storage.uses, storage.credit
    with engine.memory.writing(grown) as values:
        values[slice(place, place + len(rows)) if isinstance(place, int) else places] = rows
    storage.uses, storage.credit = uses, credit
    if not rows.size:
        return grown

    matrix = np.ascontiguousarray(rows).reshape(len(rows), -1)
    for form, offset, packed in forms:
        if offset == x._offset and (patched := PanelForm(*form).overwrite(packed, length, places, matrix)):
            storage.keep_packed(patched, offset, engine.hardware.host.pool, packed)
    for copy in copies:
        # A copy that cannot follow is stale, as after any other write.
        with suppress(DeviceError, ShunterError), setting_aside(copy.device):
            _overwrite_on_device(engine, x, copy, places, matrix)
    return grown


def _overwrite_on_device(engine: Engine, x: Handle, copy: DeviceCopy, places: Array, matrix: Array) -> None:
    device, memory = copy.device, engine.memory
    starts = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist()]
    if (len(starts) - _RUNS_ALWAYS_WORTH_IT) * _SECONDS_FOR_A_RUN > device.links[0].seconds_for(x._storage.size):
        return
    source, row_bytes = memory.current(copy_in(engine, matrix)._storage, device), matrix[0].nbytes
    for start, end in zip(starts, [*starts[1:], len(places)], strict=True):
        target = copy.buffer, x._offset + int(places[start]) * row_bytes
        size = (end - start) * row_bytes
        completion = copy_on_device(device, (source, start * row_bytes), target, size, engine.options.cache_dir)
        engine.in_flight.add(device, completion, lambda *_: None)
    DeviceCopy(x._storage, device, copy.buffer)


def _with_length(layout: Layout, length: int) -> Layout:
    return dense(layout.dtype, (length, *layout.shape[1:]))
