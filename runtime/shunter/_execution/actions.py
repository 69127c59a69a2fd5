"""What a plan is made of. An action reads and fills numbered slots of tensors, and decides nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shunter import _native
from shunter._backends.in_flight import setting_aside
from shunter._backends.interface import Device, DeviceError, DeviceFullError
from shunter._backends.planning import raise_fault
from shunter._errors import DTypeError, LimitError, ShapeError
from shunter._execution.binding import CannotReplayError, ChooseAgainError
from shunter._execution.packer import have_packed
from shunter._execution.planner import Task, steps_text
from shunter._execution.tensors import view_of
from shunter._graph.builder import naming
from shunter._memory import storage_on
from shunter._memory.copies import copy_on
from shunter._memory.foreign import foreign_copy
from shunter._native import Handle
from shunter._scheduling import Node, Value

if TYPE_CHECKING:
    from shunter._execution.device_sequences import DeviceSequence
    from shunter._execution.engine import Engine

Slots = list[Any] | dict[int, Any]


@dataclass(eq=False)
class Action(ABC):
    device: Device
    reads: Sequence[int]
    fills: Sequence[int]
    scratch_bytes: int = 0
    frees: list[int] = field(default_factory=list)  # the slots that nothing reads after it

    @abstractmethod
    def run(self, engine: Engine, slots: Slots) -> None: ...

    def run_anywhere(self, engine: Engine, slots: Slots) -> None:
        """For a run that cannot begin again, after what this action was planned with has failed."""
        raise NotImplementedError


def seen_as(tensor: Handle, x: Value) -> Handle:
    return tensor if x.layout == tensor._layout and not x.offset else view_of(tensor, x.layout, x.offset)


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

    def run_anywhere(self, engine: Engine, slots: Slots) -> None:
        slots[self.fills[0]] = slots[self.reads[0]]


@dataclass(eq=False, kw_only=True)
class Launch(Action):
    """One kernel that is launched from Python."""

    task: Task

    def run(self, engine: Engine, slots: Slots) -> None:
        self._run(engine, slots, as_planned=True)

    def run_anywhere(self, engine: Engine, slots: Slots) -> None:
        self._run(engine, slots, as_planned=False)

    def _run(self, engine: Engine, slots: Slots, as_planned: bool) -> None:
        task, node, results = self.task, self.task.node, None
        operands = tuple(seen_as(slots[slot], x) for slot, x in zip(self.reads, node.operands, strict=True))
        try:
            with suppress(DeviceFullError):
                results = engine.launch(task.site, task.binding, operands, []) if as_planned else None
            # Not in the handler, whose traceback would keep the failed try's buffers.
            if results is None:
                results = engine.run(node.call.op, operands, node.options, task.selector)
        except (ShapeError, DTypeError, LimitError) as error:
            raise type(error)(f"{steps_text(node)}: {error}") from None
        for slot, result in zip(self.fills, results if isinstance(results, tuple) else (results,), strict=True):
            slots[slot] = result


@dataclass(eq=False, kw_only=True)
class Stretch(Action):
    """Native kernels back to back, in one call without the GIL."""

    tasks: Sequence[Task]
    sequence: _native.KernelSequence

    def run(self, engine: Engine, slots: Slots) -> None:
        tensors = [slots[slot] for slot in self.reads]
        results = run_sequence(engine, self.sequence, tensors, (), lambda stage: self.tasks[stage].node)
        for slot, result in zip(self.fills, results, strict=True):
            slots[slot] = result


@dataclass(eq=False, kw_only=True)
class DeviceStretch(Action):
    """Kernels back to back on one GPU, in one submission. `sources` and `results` are the buffers in its slots."""

    tasks: Sequence[Task]
    sequence: DeviceSequence
    sources: Sequence[int]
    results: Sequence[int]

    def run(self, engine: Engine, slots: Slots) -> None:
        try:
            results = self.sequence.run(engine, [slots[slot] for slot in self.reads], ())
        except CannotReplayError:
            results = None
        if results is None:  # Not in the handler, whose traceback would keep the failed try's buffers.
            self._run_one_by_one(engine, slots, as_planned=True)
            return
        for slot, result in zip(self.fills, results, strict=True):
            slots[slot] = result

    def run_anywhere(self, engine: Engine, slots: Slots) -> None:
        self._run_one_by_one(engine, slots, as_planned=False)

    def _run_one_by_one(self, engine: Engine, slots: Slots, as_planned: bool) -> None:
        tensors = {buffer: slots[slot] for buffer, slot in zip(self.sources, self.reads, strict=True)}
        launches = [
            Launch(self.device, [x.buffer for x in t.node.operands], t.node.outputs, task=t) for t in self.tasks
        ]
        last_readers = {buffer: launch for launch in launches for buffer in launch.reads}
        for buffer in last_readers.keys() - self.results:
            last_readers[buffer].frees.append(buffer)
        writes = any(task.node.target and task.node.target.buffer in tensors for task in self.tasks)
        run_actions(engine, launches, tensors, can_begin_again=not writes, as_planned=as_planned)
        for slot, buffer in zip(self.fills, self.results, strict=True):
            slots[slot] = tensors[buffer]


def run_actions(
    engine: Engine, actions: Sequence[Action], slots: Slots, can_begin_again: bool, as_planned: bool = True
) -> None:
    for action in actions:
        try:
            (action.run if as_planned else action.run_anywhere)(engine, slots)
        except ChooseAgainError:
            if can_begin_again:
                raise
            action.run_anywhere(engine, slots)
        if not can_begin_again:  # It writes, which must not go on after a bad index.
            engine.memory.raise_faults(slots[slot] for slot in action.fills)
        for slot in action.frees:
            slots[slot] = None


def run_sequence(
    engine: Engine,
    sequence: _native.KernelSequence,
    tensors: list[Handle],
    sizes: Sequence[int],
    node_at: Callable[[int], Node],
) -> list[Handle]:
    """Native code takes all of its tensors at one moment. What stands in its way is seen to, and it tries again."""
    has_waited = False
    while True:
        try:
            outcome = sequence.run(engine, tensors, sizes)
        except _native.OverLimit as error:
            if has_waited:
                raise LimitError(f"the pipeline {error}") from None
            engine.hardware.host.make_room()
            has_waited = True
            continue
        match outcome:
            case list():
                return outcome
            case ("elsewhere", first):
                tensors = [
                    x if x._storage.only_form and at != first else _on_host(engine, x) for at, x in enumerate(tensors)
                ]
            case ("unpacked", forms):
                have_packed(engine.packer, tensors, forms)
            case ("fault", stage, fault, value):
                node = node_at(stage)
                with naming(steps_text(node)):
                    raise_fault(node.call, fault, value)
            case _:
                raise AssertionError(f"a plan was run on sizes that it does not cover: {outcome}")


def _on_host(engine: Engine, x: Handle) -> Handle:
    host = engine.hardware.host
    buffer = engine.memory.current(x._storage, host)
    # No copy of memory that others can write stays current.
    return engine.wrap(storage_on(host, buffer, 0), x._layout, x._offset) if foreign_copy(x._storage) else x
