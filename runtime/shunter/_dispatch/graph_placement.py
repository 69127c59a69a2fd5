"""Which device runs each call of a graph, and in what order they are issued.

One thread issues all the work. It computes the host's calls itself and waits for copies, but only queues a card's
calls, so a card works while the host does. A few placements are played through on that model, and the best is kept.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shunter._backends.interface import Card, Device, SeparateDevice
from shunter._dispatch.dispatcher import SWITCH_MARGIN

_LEAST_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class Cost:
    seconds: float
    on_host: float  # the part of it that the issuing thread is busy for


@dataclass(frozen=True, slots=True)
class NodeCosts:
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    costs: Mapping[Device, Cost]  # of the devices that may run it, the preferred first
    writes: bool = False  # whether its output is one of its inputs


@dataclass(frozen=True, slots=True)
class Buffers:
    host: Device
    sizes: Mapping[int, int]
    homes: Mapping[int, Sequence[Device]]  # where those that no job fills are current
    results: Sequence[int]  # which end on the host


@dataclass(frozen=True, slots=True)
class Placement:
    devices: Sequence[Device]  # for each job
    order: Sequence[int]
    seconds: float


class _Rehearsal:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.now = 0.0
        self._free_at: defaultdict[Card, float] = defaultdict(float)
        self._homes = {buffer: list(devices) for buffer, devices in buffers.homes.items()}

    def fetched(self, inputs: Sequence[int], device: Device) -> float:
        """When the host would be done bringing these to the device."""
        now = self.now
        for buffer in dict.fromkeys(inputs):
            homes, size = self._homes[buffer], self._buffers.sizes[buffer]
            if device in homes:
                continue
            if self._buffers.host not in homes and isinstance(source := homes[0], SeparateDevice):
                now = max(now, self._free_at[source.card]) + source.links[1].seconds_for(size)
            if isinstance(device, SeparateDevice):
                now += device.links[0].seconds_for(size)
        return now

    def times(self, job: NodeCosts, device: Device) -> tuple[float, float]:
        """When the host could go on, and when the job would be done."""
        cost = job.costs[device]
        issued = self.fetched(job.inputs, device) + cost.on_host
        if not isinstance(device, SeparateDevice):
            return issued, issued
        return issued, max(issued, self._free_at[device.card]) + cost.seconds - cost.on_host

    def issue(self, job: NodeCosts, device: Device) -> None:
        self.now, done = self.times(job, device)
        if isinstance(device, SeparateDevice):
            self._free_at[device.card] = done
        for buffer in job.inputs:
            if device not in self._homes[buffer]:
                self._homes[buffer] += [self._buffers.host, device]
        self._homes |= {buffer: [device] for buffer in job.outputs}


def rehearse(jobs: Sequence[NodeCosts], devices: Sequence[Device], buffers: Buffers) -> Placement:
    order, rehearsal = _issue_order(jobs, devices), _Rehearsal(buffers)
    for number in order:
        rehearsal.issue(jobs[number], devices[number])
    return Placement(devices, order, rehearsal.fetched(buffers.results, buffers.host))


def _issue_order(jobs: Sequence[NodeCosts], devices: Sequence[Device]) -> list[int]:
    """Cards are given their work first. What has to wait for a card comes last, after all that need not."""
    if any(job.writes for job in jobs):
        return list(range(len(jobs)))
    makers = {buffer: number for number, job in enumerate(jobs) for buffer in job.outputs}
    needs = [{makers[buffer] for buffer in job.inputs if buffer in makers} for job in jobs]
    followers = defaultdict(list)
    for number, needed in enumerate(needs):
        for maker in needed:
            followers[maker].append(number)
    ranks = []
    for number, device in enumerate(devices):
        waits = any(isinstance(devices[m], SeparateDevice) and devices[m] is not device for m in needs[number])
        ranks.append((waits, not isinstance(device, SeparateDevice), number))
    ready = sorted(rank for rank, needed in zip(ranks, needs, strict=True) if not needed)
    order = []
    while ready:
        order.append(number := heapq.heappop(ready)[-1])
        for follower in followers[number]:
            needs[follower].remove(number)
            if not needs[follower]:
                heapq.heappush(ready, ranks[follower])
    return order


def place(jobs: Sequence[NodeCosts], buffers: Buffers) -> Placement:
    """All on one device, which a chain needs to repay its first upload; or each job where it would end soonest."""
    devices = dict.fromkeys(device for job in jobs for device in job.costs)
    choices = [[device if device in job.costs else next(iter(job.costs)) for job in jobs] for device in devices]
    best, *others = (rehearse(jobs, choice, buffers) for choice in (*choices, _soonest(jobs, buffers)))
    for other in others:
        if other.seconds < best.seconds * (1 - SWITCH_MARGIN):
            best = other
    return best


def _soonest(jobs: Sequence[NodeCosts], buffers: Buffers) -> list[Device]:
    rehearsal, results, chosen = _Rehearsal(buffers), set(buffers.results), []
    host_free_at = last_queued_at = 0.0
    issued_at: dict[int, float] = {}

    def start_of(job: NodeCosts, device: Device) -> float:
        """Cards will be given their work first, so it waits only for the host's jobs whose results it reads."""
        earliest = host_free_at if device is buffers.host else last_queued_at
        return max([earliest, *(issued_at.get(buffer, 0.0) for buffer in job.inputs)])

    def ends_at(job: NodeCosts, device: Device) -> float:
        rehearsal.now = start_of(job, device)
        way_back = (buffers.sizes[buffer] for buffer in job.outputs if buffer in results)
        links = device.links[1:] if isinstance(device, SeparateDevice) else ()
        return rehearsal.times(job, device)[1] + sum(link.seconds_for(size) for size in way_back for link in links)

    for job in jobs:
        chosen.append(device := min((ends_at(job, each), rank, each) for rank, each in enumerate(job.costs))[-1])
        rehearsal.now = start = start_of(job, device)
        rehearsal.issue(job, device)
        issued_at |= dict.fromkeys(job.outputs, rehearsal.now)
        if device is buffers.host:
            host_free_at = rehearsal.now
        else:
            host_free_at, last_queued_at = host_free_at + rehearsal.now - start, rehearsal.now
    return chosen


def shares(job: NodeCosts, result_bytes: int) -> dict[Device, float]:
    """Parts of one job that its devices would finish together. A device that would get very little gets none."""
    speeds = {
        device: 1
        / (cost.seconds + (device.links[1].seconds_for(result_bytes) if isinstance(device, SeparateDevice) else 0))
        for device, cost in job.costs.items()
    }
    speeds = {device: speed for device, speed in speeds.items() if speed >= _LEAST_SHARE * sum(speeds.values())}
    return {device: speed / sum(speeds.values()) for device, speed in speeds.items()}
