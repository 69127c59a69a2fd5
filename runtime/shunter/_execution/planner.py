"""From a schedule to a plan for this machine: a device and a kernel for each node, and an order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shunter._backends.interface import HOST, Device, SeparateDevice
from shunter._dispatch.graph_placement import Buffers, Cost, NodeCosts, Placement, place, rehearse, shares
from shunter._errors import LimitError, ShunterError
from shunter._execution.binding import Binding, Site
from shunter._execution.sites import too_large
from shunter._execution.splitting import best_cut
from shunter._memory.copies import copies_of
from shunter._memory.foreign import guest_of
from shunter._native import Handle, Reuse
from shunter._ops.matmul import MATMUL
from shunter._scheduling import Node, Schedule
from shunter._scheduling.sharing import in_parts

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_WORTH_SHARING_SECONDS = 1e-3
_SHARING_MARGIN = 0.1  # the model knows nothing of devices that slow each other down
_SHARE_MULTIPLE = 16


@dataclass(frozen=True, slots=True)
class Task:
    """A node with all that it takes to run it."""

    node: Node
    selector: str
    site: Site
    binding: Binding
    seconds: float  # that the plan counted on

    @property
    def device(self) -> Device:
        return self.binding.field.device

    @property
    def is_native(self) -> bool:
        try:
            return self.binding.kernel.program is not None
        except LimitError as error:
            raise LimitError(f"{steps_text(self.node)}: {too_large(self.node.call, error)}") from None

    @property
    def gpu(self) -> Device | None:
        """Its device, if native code can launch it there."""
        return self.device if not self.is_native and self.binding.kernel.plan else None


@dataclass(frozen=True, slots=True)
class Arrangement:
    tasks: Sequence[Task]  # in the order in which to issue them
    seconds: float
    reason: str
    runs_until_moving: float = math.inf  # by then, leaving the weights where they are has cost as much as moving them


def steps_text(node: Node) -> str:
    numbers = ", ".join(map(str, node.steps if len(node.steps) < 5 else (node.steps[0], "...", node.steps[-1])))
    return f"step{'s' * (len(node.steps) > 1)} {numbers}" if numbers else "an output"


class Planner:
    """`tensors` are those of the buffers that no node fills, and `lasting` those of them that later runs will read."""

    def __init__(
        self, engine: Engine, schedule: Schedule, tensors: dict[int, Handle], lasting: set[int], selector: str
    ) -> None:
        self._engine, self._schedule, self._selector = engine, schedule, selector
        self._tensors, self._lasting = tensors, lasting
        self._guest = guest_of(x._storage for x in tensors.values())
        self._sites: dict[Node, Site] = {}

    def arrange(self, moves_weights: bool, waits_for_drivers: bool) -> Arrangement:
        """With `moves_weights`, the lasting tensors' uploads count for nothing."""
        nodes = self._schedule.nodes
        jobs = [self._job(node, waits_for_drivers) for node in nodes]
        devices = [next(iter(job.costs)) for job in jobs]
        if {device for job in jobs for device in job.costs} == {self._engine.hardware.host}:
            return self.all_on(self._engine.hardware.host, f"all on {HOST}")
        if all(len(job.costs) == 1 for job in jobs) or self._engine.dispatcher.follows_rule:
            placement = rehearse(jobs, devices, self._buffers(nodes, False))
            return self._arranged(nodes, placement, "as pinned, or by rule")
        moved = self._best(jobs, True)
        if moves_weights:
            return moved
        as_they_are = self._best(jobs, False)
        if (lost := as_they_are.seconds - moved.seconds) <= 0:
            return as_they_are
        chosen = [task.device for task in moved.tasks]
        moved_jobs = [self._job(task.node) for task in moved.tasks]
        price = rehearse(moved_jobs, chosen, self._buffers([task.node for task in moved.tasks], False)).seconds
        return replace(as_they_are, runs_until_moving=max(1.0, (price - moved.seconds) / lost))

    def all_on(self, device: Device, reason: str) -> Arrangement:
        nodes = self._schedule.nodes
        arrangement = self._arranged(nodes, Placement([device] * len(nodes), range(len(nodes)), 0.0), reason)
        return replace(arrangement, seconds=sum(task.seconds for task in arrangement.tasks))

    def _best(self, jobs: list[NodeCosts], moves_weights: bool) -> Arrangement:
        nodes = self._schedule.nodes
        buffers = self._buffers(nodes, moves_weights)
        best = place(jobs, buffers)
        shared_nodes, shared_jobs = self._shared(jobs)
        if len(shared_nodes) > len(nodes):
            shared = place(shared_jobs, self._buffers(shared_nodes, moves_weights))
            if shared.seconds < best.seconds * (1 - _SHARING_MARGIN):
                nodes, best = shared_nodes, shared
        return self._arranged(nodes, best, "placed by cost, with transfers")

    def _shared(self, jobs: list[NodeCosts]) -> tuple[list[Node], list[NodeCosts]]:
        """The schedule with each large matmul in parts, one for each device, in proportion to their speeds."""
        nodes, shared, host = [], [], self._engine.hardware.host
        unused = itertools.count(self._schedule.buffer_count)
        for node, job in zip(self._schedule.nodes, jobs, strict=True):
            large = node.call.core.op is MATMUL and min(c.seconds for c in job.costs.values()) > _WORTH_SHARING_SECONDS
            sizes: dict[Device, int] = {}
            if large and (cut := best_cut(node.call)):
                sizes = _whole_shares(
                    shares(job, node.call.outputs[0].nbytes), node.call.outputs[0].shape[cut.output_axis]
                )
            pieces: Sequence[Node] = ()
            if len(sizes) > 1:
                assert cut
                pieces = in_parts(node, cut, list(sizes.values()), unused)
            # A part has kernels of its own, which may be set aside.
            if not pieces or any(on not in self.site(part).bindings for part, on in zip(pieces, sizes, strict=False)):
                nodes.append(node)
                shared.append(job)
                continue
            *parts, concat = pieces
            nodes += pieces
            for part, device in zip(parts, sizes, strict=True):
                # The whole's measured speed says more than the estimate for a size that has not been tried.
                cost, share = job.costs[device], part.call.flops / node.call.flops
                on_host = cost.on_host if device is not host else cost.seconds * share
                shared.append(
                    replace(self._job(part), costs={device: Cost(max(on_host, cost.seconds * share), on_host)})
                )
            shared.append(self._job(concat))
        return nodes, shared

    def _job(self, node: Node, waits_for_drivers: bool = False) -> NodeCosts:
        costs: dict[Device, Cost] = {}
        for device, binding in self.site(node, waits_for_drivers).bindings.items():
            seconds = binding.expected_seconds(self._engine.clock)
            on_host = binding.choice.winner.backend.overhead_seconds if isinstance(device, SeparateDevice) else seconds
            if not (
                isinstance(device, SeparateDevice)
                and costs
                and node.call.bytes > self._engine.hardware.memory_limit_on(device)
            ):
                costs[device] = Cost(seconds, min(seconds, on_host))
        outputs = (node.target.buffer,) if node.target else node.outputs
        return NodeCosts(tuple(x.buffer for x in node.operands), outputs, costs, bool(node.target))

    def site(self, node: Node, waits_for_drivers: bool = False) -> Site:
        if node not in self._sites:
            call, selector = node.call, node.backend or self._selector
            written = self._tensors.get(node.target.buffer) if node.target else None
            if written is not None and written._storage.shared and not self._engine.is_on_host(selector):
                selector = HOST  # no copy of it on a card would stay current
            weights = self._tensors.get(node.inputs[call.op.weights].buffer) if call.op.weights >= 0 else None
            reuse = Reuse.FRESH if weights is None else weights._storage.reuse
            try:
                self._sites[node] = self._engine.sites.find_planned(
                    call, node.options, selector, reuse, self._guest, waits_for_drivers
                )
            except ShunterError as error:
                raise type(error)(f"{steps_text(node)}: {error}") from None
        return self._sites[node]

    def _buffers(self, nodes: Sequence[Node], moves_weights: bool) -> Buffers:
        hardware = self._engine.hardware
        sizes = {x.buffer: x.layout.nbytes for node in nodes for x in node.results}
        homes: dict[int, Sequence[Device]] = {}
        for buffer, tensor in self._tensors.items():
            storage = tensor._storage
            sizes[buffer] = storage.size
            homes[buffer] = [*[hardware.host] * storage.is_on_host, *(copy.device for copy in copies_of(storage))]
            if not homes[buffer] or (moves_weights and buffer in self._lasting and not storage.shared):
                homes[buffer] = [*hardware.devices, *hardware.guests.values()]
        return Buffers(hardware.host, sizes, homes, [x.buffer for x in self._schedule.outputs])

    def _arranged(self, nodes: Sequence[Node], placement: Placement, reason: str) -> Arrangement:
        tasks = []
        for number in placement.order:
            node, site = nodes[number], self.site(nodes[number])
            binding = site.bindings[placement.devices[number]]
            seconds = binding.expected_seconds(self._engine.clock)
            tasks.append(Task(node, node.backend or self._selector, site, binding, seconds))
        return Arrangement(tasks, placement.seconds, reason)


def _whole_shares(fractions: dict[Device, float], length: int) -> dict[Device, int]:
    ends = [round(end * length / _SHARE_MULTIPLE) * _SHARE_MULTIPLE for end in itertools.accumulate(fractions.values())]
    ends = [0, *(min(length, end) for end in ends[:-1]), length]
    return {
        device: end - start
        for device, (start, end) in zip(fractions, itertools.pairwise(ends), strict=True)
        if end > start
    }
