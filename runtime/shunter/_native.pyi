"""The native module: see runtime/native/python/ for what each part is for."""

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from shunter._layout import Layout

KERNEL_VERSION: str

def cpuid(leaf: int, subleaf: int, /) -> Sequence[int]: ...
def xcr0() -> int: ...
def arm_capabilities() -> int: ...
def instruction_sets() -> list[tuple[str, int, int, int, int, int, tuple[str, ...]]]: ...
def replay(op: object, operands: tuple[object, ...], options: tuple[object, ...], weights: int, /) -> Any: ...
def lend(array: object, /) -> HostBuffer: ...
def take_capsule(capsule: object, /) -> Any: ...
def mark_copied(capsule: object, /) -> None: ...
def exporter(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: tuple[int, int],
    device: tuple[int, int],
    writable: bool,
    owner: object,
    /,
) -> Any: ...

class Clock:
    def __init__(self, counts_cycles: bool, /) -> None: ...
    def now(self) -> int: ...

class Tally:
    id: int
    calls: int
    ticks: int
    flops: float
    bytes: float
    latest: list[int]
    def __init__(self, id: int, /) -> None: ...
    def add(self, ticks: int, flops: float, size: float, /) -> None: ...

class Timeline:
    events: list[list[int]]
    def add(self, id: int, start: int, ticks: int, /) -> None: ...
    def clear(self) -> None: ...

class OverLimit(Exception): ...

class HostBuffer:
    holders: int
    def __buffer__(self, flags: int, /) -> memoryview: ...

class HostPool:
    limit: int
    used_bytes: int
    spare_bytes: int
    evictable_bytes: int
    def __init__(self, limit: int, /) -> None: ...
    def allocate(self, size: int, recycle: bool, /) -> HostBuffer: ...
    def close(self) -> None: ...

class WeakStorage:
    def get(self) -> Storage | None: ...

class Storage:
    size: int
    version: int
    shared: bool
    writable: bool
    reused: bool
    uses: int
    copies: dict[Any, Any] | None
    credit: dict[Any, float] | None
    host: HostBuffer | None
    def __init__(self, size: int, /) -> None: ...
    def weak(self) -> WeakStorage: ...
    def take_host(self) -> HostBuffer | None: ...
    def invalidate(self) -> None: ...
    def find_packed(self, key: Hashable, offset: int, /) -> HostBuffer | None: ...
    def take_packed(self) -> list[tuple[Any, int, HostBuffer]]: ...
    def keep_packed(self, key: Hashable, offset: int, pool: HostPool, packed: HostBuffer, /) -> None: ...

class Handle:
    _engine: Launcher
    _storage: Storage
    _layout: Layout
    _offset: int
    _backend: str | None
    _ticks: int
    def _assign(self, other: Handle, /) -> None: ...

class Program:
    scratch_bytes: int
    def __init__(self, instruction_set: str, words: Sequence[int], clock: Clock, releases_gil: bool, /) -> None: ...
    def run(
        self, regions: Sequence[tuple[HostBuffer, int]], scratch: HostBuffer, is_trial: bool, /
    ) -> tuple[int, int, int]: ...

class Activity:
    started: int
    running: int
    def begin(self) -> None: ...
    def end(self) -> None: ...
    def begin_trial(self) -> None: ...

activity: Activity

class Launch:
    row: Tally
    calls: int
    fastest: int
    review_calls: int
    review_at: int
    program: Program | None
    packing: Hashable | None
    def __init__(self, outputs: Sequence[tuple[Layout, int, str]], flops: float, size: float, /) -> None: ...

class Launcher:
    profiling: bool
    busy_ticks: int
    timeline: Timeline
    def __init__(
        self, tensor_type: type[Handle], selector: ContextVar[str], pool: HostPool, clock: Clock, /
    ) -> None: ...
    def remember(
        self,
        op: object,
        operands: tuple[Handle, ...],
        options: tuple[object, ...],
        reused: bool,
        launch: Launch,
        /,
    ) -> None: ...
    def forget(self) -> None: ...
    def record(self, launch: Launch, start: int, ticks: int, /) -> None: ...
    def wrap(self, storage: Storage, layout: Layout, offset: int, /) -> Handle: ...
    def placeholder(self, kind: type[Handle], layout: Layout, /) -> Any: ...
    def borrow(self, array: object, layout: Layout, /) -> Handle: ...

class KernelSequence:
    scratch_bytes: int
    def __init__(
        self,
        sources: list[tuple[int, int, Hashable | None]],
        outputs: Sequence[tuple[Layout, int, str]],
        arena_bytes: int,
        stages: Sequence[tuple[Launch, Sequence[tuple[int, int]]]],
        /,
    ) -> None: ...
    def run(self, launcher: Launcher, tensors: list[Handle], resolved: bool, /) -> Any: ...

def states_of(tensors: list[Handle], /) -> bytes: ...
