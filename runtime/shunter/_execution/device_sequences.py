"""Nodes on one GPU as one native sequence. See native/python/device_sequence.h.

Each call is planned once more, on recorded sizes, so the sequence serves every call in its buckets that the planner
would have treated alike.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from shunter import _native
from shunter._backends.gpu.device import GpuDevice
from shunter._backends.gpu.launch import StepWriter
from shunter._backends.gpu.plan import Plan
from shunter._backends.gpu.tiled import TiledBackend
from shunter._backends.interface import DeviceError, DeviceFullError
from shunter._backends.planning import raise_fault
from shunter._errors import LimitError
from shunter._execution.binding import Binding, CannotReplayError
from shunter._execution.planner import steps_text
from shunter._execution.sequences import STRIDE, Variables
from shunter._execution.versions import from_one_version
from shunter._graph.builder import naming
from shunter._memory import changes, storage_on
from shunter._memory.copies import Demand, copy_on
from shunter._memory.foreign import hand_back
from shunter._native import Handle
from shunter._ops.base import Call
from shunter._ops.gathering import IndexedCall, ScatterCall
from shunter._scheduling import Node, Value
from shunter._scheduling.filling import Filler
from shunter._sizes.recording import Bounds, Recording, pinned

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_LONGEST_STRIDE = 2**48
_RUNS_AFTER_A_FAILURE = 32  # that go kernel by kernel, since a try that lacks memory evicts much for nothing


class Example(NamedTuple):
    """The call that a sequence is made in: its variables' values, and what the nodes take for granted about those."""

    variables: Variables = Variables()
    values: Mapping[str, int] = {}
    guards: Iterable[int] = ()
    is_exact: bool = True  # whether the sequence is only for these values


class DeviceSequence:
    """Each node has the binding of its call in the example.

    `sources` are the buffers that the caller gives, in order, and `scalars` those of them that have no axes.
    """

    def __init__(
        self,
        engine: Engine,
        nodes: Sequence[tuple[Node, Binding]],
        sources: Sequence[int],
        scalars: Container[int],
        results: Sequence[Value],
        example: Example,
        demand: Demand | None = None,
    ) -> None:
        self.device = cast(GpuDevice, nodes[0][1].field.device)
        self._bindings = list(dict.fromkeys(binding for _, binding in nodes))
        self._writes = any(node.target and node.target.buffer in sources for node, _ in nodes)
        self._pause = 0
        self._cache_dir, self._is_loaded = engine.options.cache_dir, False
        recording = Recording(example.values, _exactly if example.is_exact else _bucket)
        self._writer = StepWriter(self.device, recording.register)
        are_met = all(map(recording.fill, example.guards))  # which is recorded

        def registers(sizes: Iterable[int]) -> list[int]:
            return recording.registers(recording.fill(tuple(sizes)))

        made = [x for node, _ in nodes for x in node.results]
        slots = {buffer: slot for slot, buffer in enumerate([*sources, *(x.buffer for x in made)])}

        def place(x: Value) -> tuple[int, int]:
            return slots[x.buffer], recording.register(recording.fill(x.offset))

        takes_number = [buffer in scalars for buffer in sources]
        known: dict[Hashable, tuple[int, Container[int]]] = {}
        calls: list[tuple[Any, ...]] = []
        stages, weights = [], set()
        for node, binding in nodes:
            if (key := (node.signature, binding)) not in known:
                call = recording.fill(node.call)
                plan = binding.kernel.plan if call is node.call else _recorded_plan(call, binding)
                known[key] = len(calls), plan.takes_numbers
                calls.append(self._call(engine, recording, call, plan, binding))
            number, by_value = known[key]
            for position, x in enumerate(node.places):
                if slots[x.buffer] < len(sources) and position not in by_value:
                    takes_number[slots[x.buffer]] = False
            if node.call.op.weights >= 0:
                weights.add(slots[node.inputs[node.call.op.weights].buffer])
            indices = length = -1
            if isinstance(node.call, IndexedCall):
                slot = slots[node.inputs[-2 if isinstance(node.call, ScatterCall) else 1].buffer]
                if slot < len(sources):
                    indices, (length,) = slot, registers([node.call.indexed_shape[node.call.axis]])
            stages.append((number, list(map(place, node.places)), indices, length))

        views = [(place(x), x.layout.dtype, registers(x.layout.shape), registers(x.layout.strides)) for x in results]
        buffer_bytes = registers(x.layout.nbytes for x in made)
        guards = [*recording.guards, recording.register(are_met)]
        self.native = _native.DeviceSequence(
            self.device,
            partial(_raise_fault, [node for node, _ in nodes], example.variables.names),
            demand,
            recording.ranges,
            recording.formulas.instructions,
            guards,
            example.variables.positions,
            [slot for slot in weights if slot < len(sources)],
            takes_number,
            buffer_bytes,
            calls,
            stages,
            views,
        )

    def _call(self, engine: Engine, recording: Recording, call: Call, plan: Plan, binding: Binding) -> tuple[Any, ...]:
        has_scratch = any(x.slot == len(plan.operands) for step in plan.steps for x in step.places)
        scratch = recording.register(plan.scratch_bytes) if has_scratch else -1
        shapes = (size for x in call.inputs or call.outputs for size in (x.rank, *x.shape))
        return (
            self._writer.write(plan.steps),
            [scratch, *recording.registers((call.flops, call.bytes))],
            plan.reports,
            recording.registers(shapes),
            binding.launch,
            engine.profiler.kind(call.label, binding.choice.winner.backend.name, call.dtype.name),
            f"as for a call of about this size, {binding.choice.reason}",
        )

    def load(self) -> bool:
        """Whether it can run. Its kernels have to be found right first."""
        if not self._is_loaded and all(binding.kernel.is_ready for binding in self._bindings):
            with suppress(DeviceError, DeviceFullError):
                kernels = self._writer.kernels(self._cache_dir)
                self.device.start()
                self.native.load(self.device.driver.submitter, kernels)
                self._is_loaded = True
        return self._is_loaded

    def run(self, engine: Engine, tensors: list[Handle], sizes: Sequence[int]) -> list[Handle]:
        """Or CannotReplayError, and then nothing has changed."""
        if self._pause:
            self._pause -= 1
            raise CannotReplayError
        if not (self._is_loaded or self.load()):
            raise CannotReplayError
        outcome = self.native.run(engine, tensors, sizes)
        if type(outcome) is list:
            return outcome
        run = partial(self._run_after_moving, engine, sizes)
        with suppress(CannotReplayError):
            if outcome[0] != "driver" and not self._writes:
                return from_one_version(engine.memory, tensors, run)
            if outcome[0] != "driver":
                with changes:
                    return run(tensors)
        self._pause = _RUNS_AFTER_A_FAILURE
        raise CannotReplayError

    def _run_after_moving(self, engine: Engine, sizes: Sequence[int], tensors: Sequence[Handle]) -> list[Handle]:
        device, memory = self.device, engine.memory
        if sum({id(x._storage): x._storage.size for x in tensors}.values()) > engine.hardware.memory_limit_on(device):
            raise CannotReplayError
        moment = memory.hold((x._storage for x in tensors), device)

        def moved(x: Handle) -> Handle:
            block, storage = memory.current(x._storage, device, moment), x._storage
            if copy_on(storage, device) and not storage.shared:
                return x
            return engine.wrap(storage_on(device, block, storage.size), x._layout, x._offset)

        try:
            outcome = self.native.run(engine, list(map(moved, tensors)), sizes)
            hand_back((x._storage for x in tensors), device)
        except (DeviceError, LimitError):
            raise CannotReplayError from None
        if type(outcome) is not list:
            raise CannotReplayError
        return outcome


def _exactly(name: str, value: int) -> Bounds:
    return value, value


def _bucket(name: str, value: int) -> Bounds:
    if name.startswith(STRIDE):
        return (value, value) if not value else (1, _LONGEST_STRIDE) if value > 0 else (-_LONGEST_STRIDE, -1)
    high = 1 << (value - 1).bit_length()
    return (high // 2 + 1, high) if value > 0 else (value, value)


def _recorded_plan(call: Call, binding: Binding) -> Plan:
    backend, checked = cast(TiledBackend, binding.choice.winner.backend), cast(Plan, binding.kernel.plan)
    plan = backend.plan_of(call, binding.choice.winner.variant)
    if plan.uses.keys() <= checked.uses.keys():
        return plan
    pinned(call)  # Only the builds of the example's own plan have been checked.
    return checked


def _raise_fault(
    nodes: Sequence[Node], names: Sequence[str], sizes: Sequence[int], stage: int, fault: int, value: int
) -> None:
    node = Filler(dict(zip(names, sizes, strict=True))).node(nodes[stage])
    if not node.steps:  # an eager op
        raise_fault(node.call, fault, value)
    with naming(steps_text(node)):
        raise_fault(node.call, fault, value)
