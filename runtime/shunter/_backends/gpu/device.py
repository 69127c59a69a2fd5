"""A GPU above its driver. An API gives a Driver, and nothing else has to know which API it is."""

import threading
import timeit
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.interface import Card, Completion, DeviceError, DeviceFullError, Finished, Link, SeparateDevice
from shunter._backends.planning import round_up
from shunter._codegen import KernelSpec

# Every buffer's size, and every window's start, is a multiple of this: the strictest that Vulkan may ask for.
ALIGNMENT = 256
BUFFERS, WORDS = 4, 32
# What a fused kernel has besides; see shaders/common/program.h.
MORE_BUFFERS, MORE_WORDS = 8, 88
_LINK_TEST_BYTES = 8 << 20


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
    Any of them may raise DeviceError, and `allocate` DeviceFullError; no error of the API's own may escape.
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


class GpuDevice(SeparateDevice):
    def __init__(self, device_id: str, driver: Driver, card: Card) -> None:
        self.id, self.kind, self.card = device_id, driver.info.kind, card
        self.driver, self.info = driver, driver.info
        card.devices.append(self)
        self._lock = threading.RLock()
        self._kernels: dict[KernelSpec, Any] = {}
        self._returned: deque[_Returned] = deque()
        self._spares: dict[int, list[Any]] = {}
        self._held_bytes = 0  # on loan or spare

    def describe(self) -> dict[str, Any]:
        spare = sum(capacity * len(buffers) for capacity, buffers in list(self._spares.items()))
        used = self._held_bytes - spare - sum(capacity for _, capacity, _ in list(self._returned))
        facts = asdict(self.info) | {"features": list(self.info.features), "memory_used_bytes": used}
        del facts["longest_loop"]
        for backend in self.backends:
            facts |= backend.describe()
        return facts | ({"state": "failed", "reason": self.failure} if self.failure else {"state": "ready"})

    @contextmanager
    def turn(self) -> Iterator[Driver]:
        """The driver, for one thread at a time."""
        if self.failure:
            raise DeviceError(self.failure)
        with self._lock:
            yield self.driver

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
            try:
                buffer = driver.allocate(capacity)
            except DeviceFullError:  # other processes use the card too
                self.trim()
                buffer = driver.allocate(capacity)
            self._account(capacity)
            return Block(buffer, size, capacity, recycle, self._returned)

    def trim(self) -> None:
        if not self.failure:
            with self.turn():
                self._take_back()
                spares, self._spares = self._spares, {}
                self._free([(buffer, capacity) for capacity, buffers in spares.items() for buffer in buffers])

    def close(self) -> None:
        """Devices belong to the process, so they stay open for its other runtimes."""
        with suppress(DeviceError):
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
        with self.turn() as driver:
            return driver.write(target.buffer, view) if (view := memoryview(source)) else Finished(0)

    def download(self, source: Block, target: Any) -> Completion:
        with self.turn() as driver:
            return driver.read(source.buffer, view) if (view := memoryview(target)) else Finished(0)

    def kernel(self, spec: KernelSpec, cache_dir: Path | None = None) -> Any:
        with self.turn() as driver:
            if spec not in self._kernels:
                owner = self.id.partition(":")[0], self.info.vendor, self.info.name, self.info.driver
                self._kernels[spec] = driver.build(spec, KernelCache(cache_dir, owner))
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
