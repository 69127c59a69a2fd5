"""The native module: see runtime/native/python/ for what each part is for."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from enum import IntEnum
from typing import Any

import numpy as np

KERNEL_VERSION: str
DTYPES: tuple[np.dtype[Any], ...]
FORMULA_FUNCTIONS: list[str]
STOP_TOKEN: ContextVar[StopToken]
PROBLEM_KINDS: list[str]
PROBLEM_OPTIONS: list[str]
CALL_SECONDS: float

def cpuid(leaf: int, subleaf: int, /) -> Sequence[int]: ...
def xcr0() -> int: ...
def arm_capabilities() -> int: ...
def instruction_sets() -> list[tuple[str, int, int, int, int, int]]: ...
def opcode_of(kernel: str, /) -> int: ...
def elementwise_kernels() -> dict[str, list[str]]:
    """The dtypes that each has."""

def fold_kernels() -> list[tuple[str, str, list[str], list[str]]]:
    """Each fold's name, the kernel that combines two values, and the dtypes of its reductions and of its scans."""

def make_operator(
    op: object, options: tuple[object, ...], is_reflected: bool, otherwise: Callable[[Any, Any], Any], /
) -> Callable[[Any, Any], Any]: ...
def make_operator_in_place(
    op: object, options: tuple[object, ...], otherwise: Callable[[Any, Any], Any], /
) -> Callable[[Any, Any], Any]: ...
def make_apply(otherwise: Callable[[Any, Any, Any, Any], Any], /) -> Callable[..., Any]: ...
def set_default_finder(find: Callable[[], Launcher | None], /) -> None: ...
def replay(op: object, operands: tuple[object, ...], options: tuple[object, ...], size_options: int, /) -> Any: ...
def replay_into(op: object, operands: tuple[object, ...], options: tuple[object, ...], out: object, /) -> Any: ...
def snapshot(x: Handle, /) -> np.ndarray[Any, Any] | None: ...
def joined(tensors: tuple[object, ...], axis: int, is_new_axis: bool, /) -> Handle | None: ...
def get_item(op: object, x: Handle, index: object) -> Any: ...
def set_item(op: object, assign: object, x: Handle, index: object, value: object) -> bool: ...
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

class Layout:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    nbytes: int
    rank: int
    is_dense: bool
    may_overlap: bool
    def __init__(self, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int], /) -> None: ...

class StopToken:
    is_set: bool
    def set(self) -> None: ...

class Arena:
    size: int
    def take(self, size: int, /) -> int: ...
    def give_back(self, start: int, size: int, /) -> None: ...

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
    def reserve(self, size: int, /) -> HostBuffer: ...
    def allocate(self, size: int, recycle: bool, /) -> HostBuffer: ...
    def close(self) -> None: ...

class Reuse(IntEnum):
    FRESH = 0
    REUSED = 1
    OWNED = 2

class WeakStorage:
    def get(self) -> Storage | None: ...

class Storage:
    size: int
    version: int
    shared: bool
    writable: bool
    is_owned: bool
    never_packs: bool
    reuse: Reuse
    is_on_host: bool
    only_form: tuple[tuple[int, ...], HostBuffer] | None
    uses: int
    copies: dict[Any, Any] | None
    credit: dict[Any, float] | None
    derived: Any
    host: HostBuffer | None
    def __init__(self, size: int, /) -> None: ...
    def weak(self) -> WeakStorage: ...
    def take_host(self) -> HostBuffer | None: ...
    def let_evict(self, pool: HostPool, /) -> None: ...
    def invalidate(self) -> None: ...
    def find_packed(self, key: Sequence[int], offset: int, /) -> HostBuffer | None: ...
    def keep_only(self, key: Sequence[int], packed: HostBuffer, /) -> None: ...
    def take_packed(self) -> list[tuple[tuple[int, ...], int, HostBuffer]]: ...
    def keep_packed(self, key: Sequence[int], offset: int, pool: HostPool, packed: HostBuffer, /) -> None: ...

class Handle:
    _engine: Launcher
    _storage: Storage
    _layout: Layout
    _offset: int
    _backend: str | None
    _ticks: int
    _device: str | None
    def _assign(self, other: Handle, /) -> None: ...

class Problem:
    def __init__(self, words: Sequence[int], /) -> None: ...
    def screening_obstacle(self) -> str:
        """Of a search: why it cannot be screened, or nothing."""

class Variant:
    method: str
    transposed: bool
    depth: int
    columns: int
    threads: int
    packs: bool
    def __init__(self, method: str, transposed: bool, depth: int = 0, columns: int = 0, threads: int = 0) -> None: ...

class Planner:
    def __init__(self, **target: str | int) -> None: ...
    def seconds(self, vector_ops: float, moved_bytes: float, threads: int, /) -> float: ...
    def variants(self, problem: Problem, reuse: Reuse, margin: float, /) -> list[Variant]: ...
    def estimate(self, problem: Problem, variant: Variant, /) -> float: ...
    def plan(self, problem: Problem, variant: Variant, /) -> tuple[int, ...]: ...
    def packed_form(self, problem: Problem, variant: Variant, /) -> tuple[int, ...]: ...
    def plan_packing(self, form: Sequence[int], /) -> tuple[int, ...]: ...

class Program:
    is_stoppable: bool
    scratch_bytes: int
    def __init__(
        self, instruction_set: str, words: Sequence[int], clock: Clock, seconds: float, threads: int, /
    ) -> None: ...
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
    seconds: float
    row: Tally
    calls: int
    fastest: int
    review_calls: int
    review_at: int
    def __init__(self, backend: str, flops: float, size: float, /) -> None: ...
    def set_kernel(self, program: Program | None, packing: Sequence[int] | None) -> None: ...

class BucketChoice:
    def __init__(
        self, backend: int, variant: Variant | None, correction: float, python_from_seconds: float, reason: str
    ) -> None: ...

class Family:
    def __init__(
        self,
        backends: Sequence[tuple[Planner, str, object]],
        may_pack: bool,
        python_from_elements: int,
        otherwise: BucketChoice,
        /,
    ) -> None: ...

class ProfileRows:
    def tally(self, kind: object, shapes: Sequence[Sequence[int]], reason: str, /) -> Tally: ...
    def list(self) -> Sequence[tuple[tuple[str, str, str], Sequence[tuple[int, ...]], str, Tally]]: ...
    def clear(self) -> None: ...

class Launches:
    rows: ProfileRows
    timeline: Timeline
    def __init__(self, clock: Clock, most_profile_rows: int, /) -> None: ...
    def adopt(
        self, family: Family, words: Sequence[int], reuse: Reuse, launch: Launch, choice: BucketChoice, /
    ) -> None: ...
    def times_of(self, words: Sequence[int], /) -> list[tuple[str, bool, int]]: ...
    def doubt(self) -> None: ...
    def clear(self) -> None: ...

class Launcher:
    profiling: bool
    times_every_op: bool
    most_packed_at_once: int
    busy_ticks: int
    reviewed_at_busy_ticks: int
    def __init__(
        self,
        tensor_type: type[Handle],
        selector: ContextVar[str],
        write_lock: object,
        pool: HostPool,
        clock: Clock,
        busy_ticks_between_reviews: int,
        launches: Launches,
        /,
    ) -> None: ...
    def replay(self, op: object, operands: tuple[Any, ...], options: tuple[Any, ...], size_options: int, /) -> Any: ...
    def lacks_rule(self, op: object, operands: tuple[Any, ...], options: tuple[Any, ...], sizes: int, /) -> bool: ...
    def add_rule(
        self,
        op: object,
        operands: tuple[Any, ...],
        options: tuple[Any, ...],
        size_options: int,
        sequence: KernelSequence | None,
        dtypes: list[np.dtype[Any]],
        constants: Sequence[int] = (),
        review_at: int = ...,
    ) -> None: ...
    def learn_on_device(
        self,
        op: object,
        operands: tuple[Any, ...],
        options: tuple[Any, ...],
        size_options: int,
        choice: object,
        review_at: int,
        sequence: DeviceSequence | None = None,
        depends_on_residence: bool = False,
        dtypes: list[Any] = ...,
        constants: Sequence[int] = (),
    ) -> bool: ...
    def forget_rules(self) -> None: ...
    def record(self, launch: Launch, start: int, ticks: int, /) -> None: ...
    def wrap(self, storage: Storage, layout: Layout, offset: int, /) -> Handle: ...
    def placeholder(self, kind: type[Handle], layout: Layout, /) -> Any: ...
    def borrow(self, array: object, layout: Layout, /) -> Handle: ...
    def share(self, array: np.ndarray[Any, Any], keeps_dtype: bool = False) -> Handle | None: ...

class KernelSequence:
    def __init__(
        self,
        instructions: Sequence[tuple[int, int, int]],
        guards: Sequence[int],
        source_count: int,
        varying: Sequence[int],
        buffer_bytes: Sequence[int],
        kernels: Sequence[tuple[Family, Sequence[int], int, int]],
        stages: Sequence[tuple[int, Sequence[tuple[int, int]]]],
        results: Sequence[tuple[tuple[int, int], np.dtype[Any], Sequence[int], Sequence[int]]],
        /,
    ) -> None: ...
    def covers(self, launcher: Launcher, tensors: list[Handle], sizes: Sequence[int], /) -> bool: ...
    def forecast(
        self, launcher: Launcher, tensors: list[Any], sizes: Sequence[int], /
    ) -> tuple[list[Layout], int, dict[str, float]]: ...
    def run(self, launcher: Launcher, tensors: list[Handle], sizes: Sequence[int], /) -> Any: ...

MOST_WRITTEN_BYTES: int
MOST_LAPS: int
LONGEST_SUBMISSION_MICROSECONDS: int

class DeviceBuffer:
    handle: int
    used: int
    written: int
    def __init__(self, handle: int, start: int = 0) -> None: ...

class DeviceKernel:
    def __init__(self, handle: int, threads: int, is_fused: bool, /) -> None: ...
    @staticmethod
    def of_cublas(handle: int, /) -> DeviceKernel: ...

class FixedSteps:
    def __init__(self, registers: Sequence[int], kernels: Sequence[DeviceKernel], steps: Sequence[Any], /) -> None: ...

class QueuedWork:
    def done(self) -> bool: ...
    def wait(self) -> int: ...

class DeviceQueue:
    def link(self, address_of: Callable[[str], int | None], /) -> None: ...
    def submit(self, steps: FixedSteps, slots: list[tuple[DeviceBuffer | None, int]], /) -> QueuedWork: ...
    def write(self, target: DeviceBuffer, data: bytes, /) -> QueuedWork: ...
    def finish(self) -> None: ...
    def close_to_others(self) -> None: ...

class CudaQueue(DeviceQueue):
    def __init__(
        self, raise_error: Callable[[str | None, int], None], hz: float, context: int, stream: int, /
    ) -> None: ...
    def order(self, stream: int, submission: int, /) -> None: ...
    def has_finished(self, submission: int, /) -> bool: ...

class OpenclQueue(DeviceQueue):
    def __init__(
        self, raise_error: Callable[[str | None, int], None], hz: float, context: int, queue: int, /
    ) -> None: ...

class VulkanQueue(DeviceQueue):
    def __init__(
        self,
        raise_error: Callable[[str | None, int], None],
        hz: float,
        handles: Sequence[int],
        layouts: Sequence[tuple[int, int]],
        timestamps: tuple[int, float],
        new_batch: Callable[[bool], list[int] | None],
        new_sets: Callable[[bool, int], list[int]],
        /,
    ) -> None: ...
    def copy(
        self, source: DeviceBuffer, start: int, target: DeviceBuffer, to: int, size: int, is_for_host: bool, /
    ) -> QueuedWork: ...

class DeviceSequence:
    def __init__(
        self,
        device: object,
        word_fault: Callable[..., None],
        demand: object,
        ranges: Sequence[tuple[int, int, int]],
        instructions: Sequence[tuple[int, int, int]],
        guards: Sequence[int],
        varying: Sequence[int],
        weights: Sequence[int],
        takes_number: Sequence[bool],
        buffer_bytes: Sequence[int],
        calls: Sequence[Any],
        stages: Sequence[Any],
        results: Sequence[Any],
        /,
    ) -> None: ...
    def load(self, queue: DeviceQueue, kernels: Sequence[DeviceKernel], /) -> None: ...
    def covers(self, tensors: list[Handle], sizes: Sequence[int], /) -> bool: ...
    def forecast(self, tensors: Sequence[Handle | None], sizes: Sequence[int], /) -> tuple[list[Layout], int]: ...
    def run(self, launcher: Launcher, tensors: list[Handle], sizes: Sequence[int], /) -> Any: ...

def quantize(matrix: Any, values: Any, scales: Any, bits: int, group: int, /) -> None: ...
def plan_key(
    tensors: list[Handle], varying: Sequence[int], counts_reuse: bool, sizes: Sequence[int] | None, /
) -> bytes: ...
