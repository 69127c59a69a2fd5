"""What a plan is made of. An action reads and fills numbered slots of tensors, and decides nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from shunter import _native
from shunter._backends.in_flight import setting_aside
from shunter._backends.interface import Device, DeviceError, DeviceFullError, Packing
from shunter._backends.planning import raise_fault
from shunter._errors import DTypeError, LimitError, ShapeError
from shunter._execution.apply import view_of
from shunter._execution.binding import ChooseAgainError
from shunter._execution.planner import Task, steps_text
from shunter._execution.versions import from_one_version
from shunter._memory import storage_on
from shunter._memory.copies import copy_on
from shunter._native import Handle
from shunter._scheduling import Value

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

Slots = list[Any]


@dataclass(eq=False)
class Action(ABC):
    device: Device
    reads: Sequence[int]
    fills: Sequence[int]
    scratch_bytes: int = 0
    frees: list[int] = field(default_factory=list)  # the slots that nothing reads after it

    @abstractmethod
    def run(self, engine: Engine, slots: Slots) -> None: ...


def seen_as(tensor: Handle, x: Value) -> Handle:
    return tensor if x.layout is tensor._layout and not x.offset else view_of(tensor, x.layout, x.offset)


@dataclass(eq=False, kw_only=True)
class Transfer(Action):
    """Makes a tensor current on a device. It fills a slot of its own, since no copy of shared memory stays current."""

    size: int
    source: Device

    def run(self, engine: Engine, slots: Slots) -> None:
        tensor = slots[self.fills[0]] = slots[self.reads[0]]
        try:
            with setting_aside(self.device):
                buffer = engine.memory.current(tensor._storage, self.device)
        except DeviceError:
            raise ChooseAgainError from None
        except DeviceFullError:
            return  # the launch that needs it meets the same, and is split or moved
        if tensor._storage.shared and not copy_on(tensor._storage, self.device):
            storage = storage_on(self.device, buffer, tensor._storage.size)
            slots[self.fills[0]] = engine.wrap(storage, tensor._layout, tensor._offset)


@dataclass(eq=False, kw_only=True)
class Launch(Action):
    """One kernel that is launched from Python, as a card's are."""

    task: Task

    def run(self, engine: Engine, slots: Slots) -> None:
        task, node = self.task, self.task.node
        operands = tuple(seen_as(slots[slot], x) for slot, x in zip(self.reads, node.inputs, strict=True))
        try:
            try:
                results = engine.launch(task.site, task.binding, operands, [])
            except DeviceFullError:
                results = None
            # Not in the handler, whose traceback would keep the failed try's buffers.
            results = results or engine.run(node.call.op, operands, node.options, task.selector)
        except (ShapeError, DTypeError, LimitError) as error:
            raise type(error)(f"{steps_text(node)}: {error}") from None
        for slot, result in zip(self.fills, results if isinstance(results, tuple) else (results,), strict=True):
            slots[slot] = result


@dataclass(eq=False, kw_only=True)
class Stretch(Action):
    """Native kernels back to back, in one call without the GIL."""

    tasks: Sequence[Task]
    sequence: _native.KernelSequence
    sources: Sequence[tuple[int, Value, Packing | None]]  # each with its position in `reads`

    def run(self, engine: Engine, slots: Slots) -> None:
        tensors = [slots[slot] for slot in self.reads]
        try:
            outcome = self.sequence.run(engine, tensors, False)
            if outcome is None:
                sources = from_one_version(engine.memory, tensors, partial(self._resolve, engine))
                outcome = self.sequence.run(engine, sources, True)
        except _native.OverLimit as error:
            raise LimitError(f"the pipeline {error}") from None
        if isinstance(outcome, tuple):
            node = self.tasks[outcome[0]].node
            try:
                raise_fault(node.call, *outcome[1:])
            except (ShapeError, DTypeError) as error:
                raise type(error)(f"{steps_text(node)}: {error}") from None
        for slot, result in zip(self.fills, outcome, strict=True):
            slots[slot] = result

    def _resolve(self, engine: Engine, tensors: Sequence[Handle]) -> list[Handle]:
        return [_resolved(engine, tensors[at], x, packing) for at, x, packing in self.sources]


def _resolved(engine: Engine, tensor: Handle, x: Value, packing: Packing | None) -> Handle:
    """A tensor of our own over its host copy or its packed form, which no write on another thread can take away."""
    host = engine.hardware.host
    if not packing:
        return engine.wrap(storage_on(host, engine.memory.current(tensor._storage, host), 0), x.layout, tensor._offset)
    return engine.wrap(storage_on(host, engine.packed(seen_as(tensor, x), packing), 0), x.layout, 0)
