"""A GPU above its driver. An API gives a Driver, and nothing else has to know which API it is."""

import logging
import threading
import timeit
from _thread import LockType
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.interface import (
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

_log = logging.getLogger("shunter")
_Result = TypeVar("_Result")

# Every buffer's size, and every window's start, is a multiple of this: the strictest that Vulkan may ask for.
ALIGNMENT = 256
BUFFERS, WORDS = 4, 32
# What a fused kernel has besides; see shaders/common/program.h.
MORE_BUFFERS, MORE_WORDS = 8, 88
_LINK_TEST_BYTES = 8 << 20
_MOST_LISTED = 256  # of the kernels that are set aside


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


class Window(NamedTuple):
    """The part of a buffer that a kernel may touch."""

    buffer: Any
    offset: int
    size: int


class Dispatch(NamedTuple):
    """One launch of `groups` workgroups, in a row."""

    kernel: Any
    groups: int
    windows: Sequence[Window]  # BUFFERS, and for a fused kernel MORE_BUFFERS
    words: list[int]  # WORDS int32s, and for a fused kernel MORE_WORDS


class Driver(ABC):
    """One device through one API. Its work runs in the order given, each piece seeing what the last one wrote.

    Its methods are called under one lock, but completions are asked from any thread without it.
    Any of them may raise DeviceError; or DeviceFullError, after which it can be called again. A completion raises
    only DeviceError. No error of the API's own may escape.
    """

    info: GpuInfo

    @abstractmethod
    def allocate(self, size: int) -> Any: ...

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
    def build(self, spec: KernelSpec, cache: KernelCache) -> Any:
        """Called once for each spec. The cache is this device's and this driver's."""

    @abstractmethod
    def submit(self, dispatches: Sequence[Dispatch]) -> Completion:
        """Queues one or more, and does not wait."""

    @abstractmethod
    def synchronize(self) -> None: ...


class Block:
    """A buffer on loan from a device's pool. Queued work may still use it when it returns, but is ahead in line."""

    __slots__ = ("_recycle", "_returned", "buffer", "capacity", "size")

    def __init__(self, buffer: Any, size: int, capacity: int, recycle: bool, returned: "deque[_Returned]") -> None:
        self.buffer, self.size, self.capacity = buffer, size, capacity
        self._recycle, self._returned = recycle, returned

    @classmethod
    def borrowed(cls, buffer: Any, size: int) -> "Block":
        """Over memory that is no pool's."""
        return cls(buffer, size, 0, False, deque(maxlen=0))

    def keep_out_of_the_pool(self) -> None:
        self._recycle = False

    def __del__(self) -> None:
        # The collector can run this anywhere, so it takes no lock and calls no driver.
        self._returned.append((self.buffer, self.capacity, self._recycle))


_Returned = tuple[Any, int, bool]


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
        self._lock = threading.RLock()
        self._set_aside: dict[str, str] = {}  # the reason for each kernel
        self._kernels: dict[KernelSpec, Any] = {}
        self._returned: deque[_Returned] = deque()
        self._spares: dict[int, list[Any]] = {}
        self.verdicts = Verdicts()
        self._held_bytes = 0  # on loan or spare

    def describe(self) -> dict[str, Any]:
        spare = sum(capacity * len(buffers) for capacity, buffers in list(self._spares.items()))
        used = self._held_bytes - spare - sum(capacity for _, capacity, _ in list(self._returned))
        facts = asdict(self.info) | {"features": list(self.info.features), "memory_used_bytes": used}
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

    @contextmanager
    def turn(self) -> Iterator[Driver]:
        """The driver, for one thread at a time."""
        self.check_alive()
        with self._lock:
            yield self.driver

    def _ask_driver(self, method: Callable[..., _Result], *arguments: Any) -> _Result:
        """A driver needs memory of its own for any call. Spare buffers are given up for that, as is queued work's."""
        with self.turn() as driver:
            try:
                return method(*arguments)
            except DeviceFullError:
                driver.synchronize()
                self.trim()
                return method(*arguments)

    def allocate(self, size: int, recycle: bool = True) -> Block:
        capacity = round_up(max(1, size), max(ALIGNMENT, 1 << size.bit_length() >> 5))
        with self.turn() as driver:
            self._take_back()
            if spares := self._spares.get(capacity):
                return Block(spares.pop(), size, capacity, recycle, self._returned)
            if capacity > self.info.max_buffer_bytes:
                raise DeviceFullError(f"needs {size} bytes at once, and {self.id} allows {self.info.max_buffer_bytes}")
            if self.card.used_bytes + capacity > self.card.limit_bytes:
                self.trim()
            if self.card.used_bytes + capacity > self.card.limit_bytes:
                in_use = f"{self.card.used_bytes} of the {self.card.limit_bytes} of {self.id} are in use"
                raise DeviceFullError(f"needs {size} bytes, but {in_use}")
            buffer = self._ask_driver(driver.allocate, capacity)  # other processes use the card too
            self._account(capacity)
            return Block(buffer, size, capacity, recycle, self._returned)

    @contextmanager
    def block_for_a_check(self, size: int) -> Iterator[Block]:
        """From the share of the card that the pool leaves free, so that no tensor has to make way."""
        buffer = self._ask_driver(self.driver.allocate, round_up(max(1, size), ALIGNMENT))
        try:
            yield Block.borrowed(buffer, size)
        finally:
            with self.turn() as driver:
                driver.synchronize()
                driver.free(buffer)

    def trim(self) -> None:
        if not self.failure:
            with self.turn():
                self._take_back()
                spares, self._spares = self._spares, {}
                self._free([(buffer, capacity) for capacity, buffers in spares.items() for buffer in buffers])

    def close(self) -> None:
        """Devices belong to the process, so they stay open for its other runtimes."""
        with suppress(DeviceError, DeviceFullError):
            self.trim()

    def _take_back(self) -> None:
        unwanted = []
        while self._returned:
            buffer, capacity, recycle = self._returned.popleft()
            if recycle:
                self._spares.setdefault(capacity, []).append(buffer)
            else:
                unwanted.append((buffer, capacity))
        self._free(unwanted)

    def _free(self, buffers: list[tuple[Any, int]]) -> None:
        if buffers:
            self.driver.synchronize()
        for buffer, capacity in buffers:
            self.driver.free(buffer)
            self._account(-capacity)

    def _account(self, size: int) -> None:
        self._held_bytes += size
        self.card.used_bytes += size

    def upload(self, source: Any, target: Block) -> Completion:
        view = memoryview(source)
        return self._ask_driver(self.driver.write, target.buffer, view) if view else Finished(0)

    def download(self, source: Block, target: Any) -> Completion:
        view = memoryview(target)
        return self._ask_driver(self.driver.read, source.buffer, view) if view else Finished(0)

    def submit(self, dispatches: Sequence[Dispatch]) -> Completion:
        return self._ask_driver(self.driver.submit, dispatches)

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        return self._ask_driver(self.driver.recipe_of, spec)

    def kernel(self, spec: KernelSpec, cache_dir: Path | None = None) -> Any:
        with self.turn() as driver:
            if spec not in self._kernels:
                self._kernels[spec] = self._ask_driver(driver.build, spec, KernelCache(cache_dir, self.owner))
            return self._kernels[spec]

    @property
    def links(self) -> tuple[Link, Link]:
        return self._measured_links

    @cached_property
    def _measured_links(self) -> tuple[Link, Link]:
        """By the wall clock, since a caller waits for staging and for the driver as well as for the bus."""
        size = min(_LINK_TEST_BYTES, self.card.limit_bytes // 4)
        block, data = self.allocate(size, recycle=False), memoryview(bytearray(b"\1") * size)

        def seconds(move: Callable[[memoryview], Completion], part: memoryview) -> float:
            return min(timeit.repeat(lambda: move(part).wait(), number=1, repeat=4))

        def link(move: Callable[[memoryview], Completion]) -> Link:
            latency, whole = seconds(move, data[:64]), seconds(move, data)
            return Link(latency, size / max(whole - latency, whole / 10))

        return link(lambda part: self.upload(part, block)), link(lambda part: self.download(block, part))
