"""Tensors that the user has put on a device. Their ops run there, and the results are on it too."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from shunter._errors import ArgumentError
from shunter._execution.recording import recorder
from shunter._native import Handle

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

AUTO = "auto"
_Result = TypeVar("_Result")


def device_id(engine: Engine, device: object) -> str | None:
    """None for auto."""
    if not isinstance(device, str):
        raise ArgumentError(f"device must be auto or an id such as cpu or cuda:0, not {device!r:.80}")
    return None if device == AUTO else sys.intern(engine.hardware.pinned(device)[0].device.id)


def device_among(op: str, operands: Iterable[Any]) -> str | None:
    devices = sorted({x._device for x in operands if isinstance(x, Handle) and x._device})
    if devices[1:]:
        raise ArgumentError(f"{op}: its operands are on {' and '.join(devices)}; bring them together with to_device")
    return devices[0] if devices else None


def unplaced(x: Any) -> Any:
    """A view for which the device is chosen as usual."""
    if not (isinstance(x, Handle) and x._device):
        return x
    view: Any = x._engine.wrap(x._storage, x._layout, x._offset)
    view._backend = x._backend
    if role := getattr(x, "_role", None):
        view._role = role
    return view


def on_device(engine: Engine, device: str | None, work: Callable[[], _Result]) -> _Result:
    """`work` gives new tensors. A pin wins over the device, and in a trace the plan decides."""
    if not device or recorder.get():
        return work()
    token = engine.selector.set(device if engine.selector.get() == AUTO else engine.selector.get())
    try:
        result = work()
    finally:
        engine.selector.reset(token)
    for x in result if isinstance(result, tuple) else (result,):
        if isinstance(x, Handle):
            x._device = device
    return result
