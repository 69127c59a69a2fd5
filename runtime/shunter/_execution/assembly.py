"""From tasks in order to a flat list of actions, with transfers, lifetimes and the reuse of buffers settled."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from shunter._backends.interface import Device
from shunter._execution.actions import Action, DeviceStretch, Launch, Stretch, Transfer, run_actions, seen_as
from shunter._execution.planner import Task
from shunter._execution.sequences import Variables, write_sequence
from shunter._execution.versions import from_one_version
from shunter._memory import changes
from shunter._memory.copies import copies_of
from shunter._native import Handle
from shunter._scheduling import Value

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


@dataclass(frozen=True, slots=True)
class Assembly:
    """The first slots are the given tensors, in their order."""

    actions: Sequence[Action]
    slot_count: int
    outputs: Sequence[tuple[int, Value]]
    peak_bytes: dict[str, int]  # on each device, beyond the given tensors that are there already
    writes: bool  # whether it changes one of the given tensors

    def run(self, engine: Engine, tensors: Sequence[Handle], rest: list[Any]) -> list[Handle]:
        """`tensors` are the caller's, and `rest` the other slots: constants, and None for those yet to be filled."""
        if self.writes:  # It cannot be run a second time, so other writes wait for it.
            with changes:
                return self._run(engine, rest, tensors)
        if len(self.actions) == 1:  # which takes all of its inputs from one version
            return self._run(engine, rest, tensors)
        return from_one_version(engine.memory, tensors, partial(self._run, engine, rest))

    def _run(self, engine: Engine, rest: list[Any], tensors: Sequence[Handle]) -> list[Handle]:
        slots = [*tensors, *rest]
        run_actions(engine, self.actions, slots, can_begin_again=not self.writes)
        return [seen_as(slots[slot], x) for slot, x in self.outputs]


def assemble(engine: Engine, tasks: Sequence[Task], tensors: dict[int, Handle], outputs: Sequence[Value]) -> Assembly:
    assembler = _Assembler(engine, tasks, tensors, outputs)
    host = engine.hardware.host
    for device, run in itertools.groupby(tasks, lambda x: host if x.is_native and not x.node.target else x.gpu):
        if device:
            assembler.add_stretches(list(run), device)
        else:
            assembler.add_launches(list(run))
    return assembler.finish(outputs)


class _Assembler:
    def __init__(
        self, engine: Engine, tasks: Sequence[Task], tensors: dict[int, Handle], outputs: Sequence[Value]
    ) -> None:
        self._engine, self._tensors = engine, tensors
        self._host = engine.hardware.host
        self._actions: list[Action] = []
        self._slots = {buffer: slot for slot, buffer in enumerate(tensors)}
        self._given = list(tensors)
        self._buffer_in = list(tensors)  # for each slot
        self._sizes = {buffer: tensor._storage.size for buffer, tensor in tensors.items()}
        # The slot through which each device sees a buffer.
        self._homes = {buffer: self._first_homes(buffer) for buffer in tensors}
        self._writes = False
        self._reads_left = Counter(x.buffer for x in (*outputs, *(x for task in tasks for x in task.node.operands)))

    def _new_slot(self, buffer: int) -> int:
        self._buffer_in.append(buffer)
        return len(self._buffer_in) - 1

    def _filled(self, x: Value, device: Device) -> int:
        slot = self._slots[x.buffer] = self._new_slot(x.buffer)
        self._sizes[x.buffer], self._homes[x.buffer] = x.layout.nbytes, {device: slot}
        return slot

    def _slot_on(self, buffer: int, device: Device) -> int:
        homes, size = self._homes[buffer], self._sizes[buffer]
        if device not in homes:
            source = next(iter(homes)) if device is self._host else self._host
            read = self._slot_on(buffer, source)
            homes[device] = self._new_slot(buffer)
            self._actions.append(Transfer(device, [read], [homes[device]], size=size, source=source))
        return homes[device]

    def _written(self, buffer: int, device: Device) -> int:
        """Its copies are stale afterwards, and so may be those of any memory that others own."""
        if buffer in self._tensors:
            self._writes = True
            shared = (each for each, x in self._tensors.items() if x._storage.shared)
            self._homes |= {each: self._first_homes(each) for each in shared}
        self._homes[buffer] = {device: self._slots[buffer]}
        return self._slots[buffer]

    def _first_homes(self, buffer: int) -> dict[Device, int]:
        storage, host = self._tensors[buffer]._storage, self._host
        devices = [*[host] * storage.is_on_host, *(copy.device for copy in copies_of(storage))]
        return dict.fromkeys(devices or [host], self._slots[buffer])

    def add_launches(self, tasks: list[Task]) -> None:
        for task in tasks:
            reads = [self._slot_on(x.buffer, task.device) for x in task.node.inputs]
            self._reads_left.subtract(x.buffer for x in task.node.operands)
            fills = [self._filled(x, task.device) for x in task.node.results]
            if target := task.node.target:
                reads.insert(0, self._written(target.buffer, task.device))
            self._actions.append(Launch(task.device, reads, fills, task.binding.kernel.scratch_bytes, task=task))

    def add_stretches(self, tasks: list[Task], device: Device) -> None:
        """A stretch ends where a task has to wait for another device, so that those before it do not."""
        add = self._add_stretch if device is self._host else self._add_device_stretch
        start, made = 0, set[int]()
        for position, task in enumerate(tasks):
            missing = {
                x.buffer for x in task.node.inputs if x.buffer not in made and device not in self._homes[x.buffer]
            }
            # What the caller gives on the host is there from the start.
            awaited = {x for x in missing if x not in self._tensors or self._host not in self._homes[x]}
            if awaited and position > start:
                add(tasks[start:position])
                start = position
            made |= {*task.node.outputs, *awaited}
        add(tasks[start:])

    def _boundary_of(self, tasks: list[Task]) -> tuple[list[int], list[Value]]:
        """The buffers that a stretch is given, and the results that are needed after it."""
        self._reads_left.subtract(x.buffer for task in tasks for x in task.node.operands)
        made = {x.buffer: x for task in tasks for x in task.node.results}
        sources = dict.fromkeys(x.buffer for task in tasks for x in task.node.operands if x.buffer not in made)
        return list(sources), [x for buffer, x in made.items() if self._reads_left[buffer]]

    def _add_device_stretch(self, tasks: list[Task]) -> None:
        from shunter._execution.device_sequences import DeviceSequence, Example

        device, (sources, leaving) = tasks[0].device, self._boundary_of(tasks)
        nodes = [(task.node, task.binding) for task in tasks]
        sequence = DeviceSequence(self._engine, nodes, sources, (), leaving, Example())
        _, arena_bytes = sequence.native.forecast([None] * len(sources), ())
        targets = {task.node.target.buffer for task in tasks if task.node.target}
        reads = [self._slots[buffer] if buffer in targets else self._slot_on(buffer, device) for buffer in sources]
        for buffer in targets.intersection(sources):
            self._written(buffer, device)
        fills, results = [self._filled(x, device) for x in leaving], [x.buffer for x in leaving]
        stretch = DeviceStretch(
            device, reads, fills, arena_bytes, tasks=tasks, sequence=sequence, sources=sources, results=results
        )
        self._actions.append(stretch)

    def _add_stretch(self, tasks: list[Task]) -> None:
        sources, leaving = self._boundary_of(tasks)
        families = [self._engine.families.find(task.node.call, task.selector, planned=True) for task in tasks]
        nodes = [(task.node, family) for task, family in zip(tasks, families, strict=True) if family]
        sequence = write_sequence(nodes, sources, leaving, Variables())
        _, peak, _ = sequence.forecast(self._engine, list(map(self._tensors.get, sources)), ())
        scratch = peak - sum(x.layout.nbytes for x in leaving)
        reads = [self._slot_on(buffer, self._host) for buffer in sources]
        fills = [self._filled(x, self._host) for x in leaving]
        self._actions.append(Stretch(self._host, reads, fills, scratch, tasks=tasks, sequence=sequence))

    def finish(self, outputs: Sequence[Value]) -> Assembly:
        results = [(self._slots[x.buffer], x) for x in outputs]
        last_use = {slot: action for action in self._actions for slot in (*action.fills, *action.reads)}
        for slot, _ in results:
            del last_use[slot]
        for slot, action in last_use.items():
            action.frees.append(slot)
        return Assembly(self._actions, len(self._buffer_in), results, self._peak_bytes(), self._writes)

    def _peak_bytes(self) -> dict[str, int]:
        """A buffer's copies last until its last slot is freed; those of a given tensor outlast the run."""
        slots_left = Counter([*self._buffer_in, *self._given])
        held, peak = Counter[str](), Counter[str]()
        for action in self._actions:
            for slot in action.fills:
                held[action.device.id] += self._sizes[self._buffer_in[slot]]
            peak |= held + Counter({action.device.id: action.scratch_bytes})
            for buffer in map(self._buffer_in.__getitem__, action.frees):
                slots_left[buffer] -= 1
                if not slots_left[buffer]:
                    held.subtract({device.id: self._sizes[buffer] for device in self._homes[buffer]})
        return dict(peak)
