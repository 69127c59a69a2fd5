"""A GPU above its driver. An API gives a Driver, and nothing else has to know which API it is."""

import logging
import threading
import timeit
from _thread import LockType
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.gpu.pool import ALIGNMENT as ALIGNMENT
from shunter._backends.gpu.pool import SWEEPER, Allocation, Block, Kind, Pool, capacity_for
from shunter._backends.gpu.reports import settle
from shunter._backends.interface import (
    NO_BUDGET,
    Budget,
    Card,
    Completion,
    DeviceError,
    DeviceFullError,
    Finished,
    Link,
    SeparateDevice,
)
from shunter._backends.planning import round_up
from shunter._codegen import KernelSpec
from shunter._native import DeviceBuffer, DeviceKernel, DeviceQueue, FixedSteps, HostBuffer, HostPool, OverLimit

_log = logging.getLogger("shunter")
_Result = TypeVar("_Result")

BUFFERS, WORDS = 4, 32
# What a fused kernel has besides; see shaders/common/program.h.
MORE_BUFFERS, MORE_WORDS = 8, 88
_LINK_TEST_BYTES = 8 << 20
_PYTHON_SECONDS = 60e-6  # that a call costs more if it has to wait for an upload, since Python then issues it
_USUAL_LINK = Link(50e-6, 8e9)  # until a card is used, since measuring would start it
_MOST_LISTED = 256  # of the kernels that are set aside
_DRIVERS_SHARE = 64  # One part in so many of the memory is left free for its own needs, such as kernels' code.


@dataclass(frozen=True, slots=True)
class GpuInfo:
    name: str
    vendor: str
    kind: str  # discrete, integrated or software
    driver: str
    uuid: str  # the same through every API, in hex; empty if it cannot be told
    memory_bytes: int
    compute_units: int  # 0 if it cannot be told
    max_workgroup: int
    max_workgroup_count: int
    local_memory_bytes: int
    warp_size: int
    max_buffer_bytes: int
    max_binding_bytes: int
    features: tuple[str, ...]  # of fp16, fp64, int8 and tensor_cores
    longest_loop: int = 2**31  # iterations, of all of one thread's loops together


class Driver(ABC):
    """One device through one API. Its work runs in the order given, each piece seeing what the last one wrote.

    Its methods are called under one lock; but `recipe_of` and `build` under another, and `finish` under none.
    Any of them may raise DeviceError; or DeviceFullError, after which it can be called again. A completion raises
    only DeviceError. No error of the API's own may escape.
    """

    info: GpuInfo
    submitter: DeviceQueue  # which launches kernels, from any thread
    is_started_by_the_probe = True

    @abstractmethod
    def start(self) -> None:
        """Takes a context and a queue. It comes before all else but `info`, and only if the device is used."""

    def free_bytes(self) -> int | None:
        """What the driver says is left for this process, if it says."""
        return None

    @abstractmethod
    def allocate(self, size: int) -> Any: ...

    @abstractmethod
    def bindable(self, buffer: Any) -> DeviceBuffer | None: ...

    @abstractmethod
    def free(self, buffer: Any) -> None:
        """Nothing that is queued uses it."""

    @abstractmethod
    def write(self, buffer: Any, source: memoryview) -> Completion:
        """To the buffer's start. `source` is bytes, is not empty, and has been read when this returns."""

    @abstractmethod
    def read(self, buffer: Any, target: memoryview) -> Completion: ...

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        """All that the kernel's machine code depends on, besides the device and the driver's version."""
        raise NotImplementedError

    @abstractmethod
    def build(self, spec: KernelSpec, cache: KernelCache) -> DeviceKernel:
        """Called once for each spec. The cache is this device's and this driver's."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for kernels and copies."""

    def finish(self) -> None:
        """Waits for kernels."""
        self.submitter.finish()

    def sweep(self) -> None:  # noqa: B027 - most keep nothing
        """Now and then, it lets go of what it no longer needs."""


@dataclass(slots=True)
class Verdicts:
    """What checks/verdicts.py has found of a device's kernels, by their keys."""

    lock: LockType = field(default_factory=threading.Lock)
    faults: dict[Hashable, str] = field(default_factory=dict)  # empty for a kernel that is right
    lacked_memory: set[Hashable] = field(default_factory=set)


class GpuDevice(SeparateDevice):
    checks_kernels = True

    def __init__(self, device_id: str, driver: Driver, card: Card) -> None:
        self.id, self.kind, self.card = device_id, driver.info.kind, card
        self.driver, self.info = driver, driver.info
        card.devices.append(self)
        self.owner = device_id.partition(":")[0], self.info.vendor, self.info.name, self.info.driver  # in the cache
        self._lock, self._building = threading.RLock(), threading.Lock()
        self._is_started = False
        self._measured_links: tuple[Link, Link] | None = None
        self._set_aside: dict[str, str] = {}  # the reason for each kernel
        self._kernels: dict[KernelSpec, DeviceKernel] = {}
        self.pool = Pool(card)
        self.verdicts = Verdicts()

    def describe(self) -> dict[str, Any]:
        facts = asdict(self.info) | {"features": list(self.info.features)}
        facts |= {"memory_used_bytes": self.pool.held_bytes, "memory_spare_bytes": self.pool.spare_bytes}
        del facts["longest_loop"]
        facts["set_aside"] = [{"kernel": name, "reason": reason} for name, reason in list(self._set_aside.items())]
        for backend in self.backends:
            facts |= backend.describe()
        return facts | ({"state": "failed", "reason": self.failure} if self.failure else {"state": "ready"})

    def set_aside(self, kernel: str, reason: str) -> str:
        if self.stands_for:
            return self.stands_for.set_aside(kernel, reason)
        sentence = f"{self.id}'s kernel {kernel} is set aside, because {reason}"
        if kernel not in self._set_aside:
            _log.warning("%s", sentence)
            if len(self._set_aside) < _MOST_LISTED:
                self._set_aside[kernel] = reason
        return sentence

    def reinstate(self, kernel: str) -> None:
        self._set_aside.pop(kernel, None)

    def check_alive(self) -> None:
        if self.failure:
            raise DeviceError(self.failure)

    def responds(self) -> bool:
        """Whether bytes still get there and back. After an error, this tells a lost device from one bad call."""
        sent, back = bytes(range(64)), bytearray(64)
        try:
            with self.turn() as driver:
                driver.synchronize()
            with self.block_for_a_check(len(sent)) as block:
                self.upload(sent, block)
                self.download(block, back).wait()
        except DeviceError:
            return False
        except DeviceFullError:
            return True
        return back == sent

    def start(self) -> None:
        self.check_alive()
        if self._is_started:
            return
        with self._lock:
            if not self._is_started:
                try:
                    self.driver.start()
                except DeviceError as error:
                    raise DeviceError(f"it could not be opened: {error}") from None
                self._is_started = True
                if self.kind != "software" and not self.stands_for:
                    with suppress(DeviceFullError):
                        self._measured_links = self._measured_links or self._measure_links()

    @contextmanager
    def turn(self) -> Iterator[Driver]:
        """The driver, for one thread at a time."""
        self.start()
        with self._lock:
            yield self.driver

    def _with_room(self, method: Callable[..., _Result], *arguments: Any) -> _Result:
        """A driver needs memory of its own for any call. Spare buffers are given up for that, as is queued work's."""
        try:
            return method(*arguments)
        except DeviceFullError:
            with self.turn() as driver:
                driver.synchronize()
            self.trim()
            return method(*arguments)

    def allocate(self, size: int, recycle: bool = True, budget: Budget = NO_BUDGET) -> Block:
        self.check_alive()
        kind = capacity_for(size), None if self.kind == "discrete" else budget.host
        block = self.pool.reuse(kind) or self._new_block(size, kind, budget)
        if not recycle:
            block.keep_out_of_the_pool()
        return block

    def _new_block(self, size: int, kind: Kind, budget: Budget) -> Block:
        (capacity, host), limit = kind, budget.limit_on(self)
        with self.turn() as driver:
            if capacity > self.info.max_buffer_bytes:
                raise DeviceFullError(f"needs {size} bytes at once, and {self.id} allows {self.info.max_buffer_bytes}")
            self._free(self.pool.take_excess())
            try:
                reservation = self._claim(size, capacity, host, limit)
            except DeviceFullError:
                self.trim()
                reservation = self._claim(size, capacity, host, limit)
            buffer = self._with_room(driver.allocate, capacity)
            block = self.pool.add(Allocation(buffer, driver.bindable(buffer), capacity, kind, reservation))
        SWEEPER.watch(self)
        return block

    def _claim(self, size: int, capacity: int, host: HostPool | None, limit: int) -> HostBuffer | None:
        """Raises if the memory may not be taken. Gives its reservation, if it is the host's."""
        if self.card.used_bytes + capacity > limit:
            whose = "device_memory_limit allows" if limit < self.card.limit_bytes else "there is room for"
            used = f", of which {self.card.used_bytes} are in use" if capacity <= limit else ""
            raise DeviceFullError(f"needs {size} bytes on {self.id}, where {whose} {limit}{used}")
        # Past its budget, a driver may not fail, but move this or other programs' memory to the host.
        free = self.driver.free_bytes()
        if free is not None and capacity > free - self.info.memory_bytes // _DRIVERS_SHARE:
            raise DeviceFullError(f"needs {size} bytes, but the driver of {self.id} has only {free} left")
        try:
            return host.reserve(capacity) if host else None
        except OverLimit as error:
            raise DeviceFullError(f"{error} ({self.id} uses the host's memory)") from None

    @contextmanager
    def block_for_a_check(self, size: int) -> Iterator[Block]:
        """From the share of the card that the pool leaves free, so that no tensor has to make way."""
        with self.turn() as driver:
            buffer = self._with_room(driver.allocate, round_up(max(1, size), ALIGNMENT))
        try:
            yield Block.borrowed(buffer, driver.bindable(buffer))
        finally:
            with self.turn() as driver:
                driver.synchronize()
                driver.free(buffer)

    def trim(self) -> None:
        if self._is_started and not self.failure:
            with self.turn():
                self._free(self.pool.take_all())

    def sweep(self) -> None:
        with suppress(DeviceError, DeviceFullError), self.turn() as driver:  # Its next user is told of a failure.
            driver.sweep()
            self._free(self.pool.take_stale())

    def close(self) -> None:
        """Devices belong to the process, so they stay open for its other runtimes."""
        with suppress(DeviceError, DeviceFullError):
            self.trim()

    def _free(self, allocations: list[Allocation]) -> None:
        if allocations:
            self.driver.synchronize()
        for allocation in allocations:
            self.driver.free(allocation.buffer)

    def upload(self, source: Any, target: Block) -> Completion:
        view = memoryview(source)
        with self.turn() as driver:
            return self._with_room(driver.write, target.buffer, view) if view else Finished(0)

    def download(self, source: Block, target: Any) -> Completion:
        settle(source)
        view = memoryview(target)
        with self.turn() as driver:
            return self._with_room(driver.read, source.buffer, view) if view else Finished(0)

    def submit(self, steps: FixedSteps, slots: list[tuple[DeviceBuffer | None, int]]) -> Completion:
        self.start()
        return self._with_room(self.driver.submitter.submit, steps, slots)

    def finish(self) -> None:
        if self._is_started and not self.failure:
            self.driver.finish()

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        self.start()
        return self._with_room(self.driver.recipe_of, spec)

    def kernel(self, spec: KernelSpec, cache_dir: Path | None = None) -> DeviceKernel:
        """Compiling takes long, so other threads may use the device meanwhile."""
        self.start()
        if spec not in self._kernels:
            with self._building:
                if spec not in self._kernels:
                    self._kernels[spec] = self._with_room(self.driver.build, spec, KernelCache(cache_dir, self.owner))
        return self._kernels[spec]

    @property
    def links(self) -> tuple[Link, Link]:
        return self._measured_links or (_USUAL_LINK, _USUAL_LINK)

    def _measure_links(self) -> tuple[Link, Link]:
        """By the wall clock, since a caller waits for staging and for the driver as well as for the bus."""
        size = min(_LINK_TEST_BYTES, self.card.limit_bytes // 4)
        data = memoryview(bytearray(b"\1") * size)

        def seconds(move: Callable[[memoryview], Completion], part: memoryview) -> float:
            return min(timeit.repeat(lambda: move(part).wait(), number=1, repeat=4))

        def link(move: Callable[[memoryview], Completion]) -> Link:
            latency, whole = seconds(move, data[:64]), seconds(move, data)
            return Link(latency, size / max(whole - latency, whole / 10))

        with self.block_for_a_check(size) as block:
            up, down = link(lambda part: self.upload(part, block)), link(lambda part: self.download(block, part))
        return Link(up.latency_seconds + _PYTHON_SECONDS, up.bytes_per_second), down
