"""A tensor's values in a new, dense tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shunter._errors import BackendUnavailableError
from shunter._execution.learning import run_and_learn
from shunter._execution.recording import recorder
from shunter._execution.tensors import adopted
from shunter._native import Handle
from shunter._ops.elementwise import ASTYPE

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


def dense_copy(engine: Engine, x: Handle) -> Any:
    """A copy is not an op of the user's, so where the pinned backend has none, its device makes it."""
    options = (x._layout.dtype,)
    if trace := recorder.get():
        return trace.apply(ASTYPE, (x,), options)
    operands = (adopted(engine, x),)
    if (copy := engine.replay(ASTYPE, operands, options, 0)) is not None:
        return copy
    try:
        return run_and_learn(engine, ASTYPE, operands, options, operands)
    except BackendUnavailableError:
        device = engine.dispatcher.select(engine.selector.get())[0].device
        return engine.run(ASTYPE, operands, options, device.id)
