"""What a backend gives: a device with its memory, variants of each call, and kernels.

Work on one device is queued and runs in order, so a download waits for the kernel that writes its source.
A queue keeps the buffers that it was given alive until it is done with them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from shunter._errors import BackendUnavailableError, LimitError
from shunter._native import HostBuffer, HostPool, Program, Reuse
from shunter._ops.base import Call

if TYPE_CHECKING:
    from pathlib import Path

HOST = "cpu"
# A device's own kind of buffer, and an offset into it in bytes. Or None and a number's bits; see Kernel.takes_numbers.
Region = tuple[Any, int]
# How bytes got to or from memory that others own.
Route = Literal["in place", "device copy", "mapped", "svm", "direct", "staged"]


class Completion(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> int:
        """How long the work itself took, in ticks of the host's clock."""


@dataclass(frozen=True, slots=True)
class Finished:
    """The completion of work that was not queued."""

    ticks: int

    def done(self) -> bool:
        return True

    def wait(self) -> int:
        return self.ticks


@dataclass(frozen=True, slots=True)
class Link:
    """The cost of moving bytes one way between a device and the host."""

    latency_seconds: float
    bytes_per_second: float

    def seconds_for(self, size: int) -> float:
        return self.latency_seconds + size / self.bytes_per_second


class Device(ABC):
    id: str
    kind: str  # cpu, discrete, integrated or software
    backends: Sequence[Backend]
    checks_kernels = False  # whether each has to be found right before its first answer is used

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Its entry in `Runtime.devices`, less the id, kind and backends."""

    @abstractmethod
    def allocate(self, size: int, recycle: bool = True) -> Any:
        """A buffer, freed with its last reference; without `recycle` it is not kept for reuse. Or LimitError."""

    @abstractmethod
    def close(self) -> None: ...

    def why_not(self, backend: str) -> str | None:
        """Why a backend that such a device might have is missing here."""
        return None


class DeviceError(Exception):
    """The driver failed or the device is lost. The device is set aside."""


class KernelError(BackendUnavailableError):
    """One kernel is wrong, or cannot be built or launched. It is set aside, and its device goes on."""


class DeviceFullError(LimitError):
    """A device's own memory ran out."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Card:
    """One piece of hardware, through however many APIs it is seen: one memory budget, and one queue estimate."""

    limit_bytes: int
    used_bytes: int = 0
    busy_until: float = 0.0  # on the monotonic clock
    devices: list[SeparateDevice] = field(default_factory=list)
    copies: set[Any] = field(default_factory=set)  # weak references to the tensors' copies on it, of all runtimes


@dataclass(frozen=True, slots=True)
class Budget:
    """What one runtime may take of devices' memory."""

    device_bytes: int | None = None  # on each card
    host: HostPool | None = None  # which counts the memory of a device that has none of its own

    def limit_on(self, device: SeparateDevice) -> int:
        return min(device.card.limit_bytes, self.device_bytes or device.card.limit_bytes)


NO_BUDGET = Budget()


class SeparateDevice(Device):
    """A device with memory of its own. `allocate` raises DeviceFullError; anything may raise DeviceError."""

    card: Card
    failure: str | None = None
    stands_for: SeparateDevice | None = None  # if it is a guest: that device's hardware, in somebody else's context

    @abstractmethod
    def start(self) -> None:
        """Opens it, as its first use would."""

    @abstractmethod
    def allocate(self, size: int, recycle: bool = True, budget: Budget = NO_BUDGET) -> Any: ...

    @abstractmethod
    def finish(self) -> None:
        """Waits for the kernels that are queued."""

    @property
    @abstractmethod
    def links(self) -> tuple[Link, Link]:
        """To the device, and from it."""

    @abstractmethod
    def upload(self, source: HostBuffer, target: Any) -> Completion:
        """`source` has been read when this returns."""

    @abstractmethod
    def download(self, source: Any, target: HostBuffer | bytearray) -> Completion:
        """`target` is filled once the completion has been waited for."""

    @abstractmethod
    def trim(self) -> None:
        """Gives back the memory that it keeps for reuse."""

    @abstractmethod
    def set_aside(self, kernel: str, reason: str) -> str:
        """Logs that this kernel is not used, and lists it in `describe`. Gives the sentence that says so."""


def failed(device: SeparateDevice) -> BackendUnavailableError:
    return BackendUnavailableError(f"{device.id} is set aside: {device.failure}; use auto or another device")


@dataclass(frozen=True, slots=True)
class Unavailable:
    """Why an API, or one of its devices, cannot be used."""

    api: str
    reason: str
    fix: str


@dataclass(frozen=True, slots=True)
class Variant:
    """One way in which a backend can run a call. It must also fit every smaller call of the same workload."""

    method: str
    settings: tuple[tuple[str, int], ...] = ()
    packs: bool = False  # whether it keeps a packed form of the weights

    def __getitem__(self, setting: str) -> int:
        return dict(self.settings)[setting]

    @property
    def is_screened(self) -> bool:
        """Whether it is a search's first pass over a sketch, which a bare matmul cannot have."""
        return self.method == "screened"

    @property
    def name(self) -> str:
        return " ".join([self.method, *(f"{setting}={value}" for setting, value in self.settings)])


@dataclass(frozen=True, slots=True)
class Packing:
    """A form of the weights that is made once for each version of them. `kernel` takes them, and writes it."""

    key: tuple[int, ...]
    size: int
    kernel: Kernel
    beside: bool = False  # whether it is one more input, and does not stand in for the weights

    def place(self, weights: int, input_count: int) -> int:
        """Among the kernel's inputs."""
        return input_count if self.beside else weights


class Kernel(ABC):
    scratch_bytes = 0
    packing: Packing | None = None
    program: Program | None = None  # if it is a native plan, repeated calls need not come through Python
    plan: Any = None  # on a GPU, its Plan, with which native code can repeat the call
    takes_numbers: Container[int] = ()  # the inputs that it can be given by value, if they have no axes
    is_ready = True  # if not, `prepare` has work to do, which the first launch would otherwise do

    def prepare(self, evict: Callable[[], bool] | None = None) -> None:  # noqa: B027 - most have nothing to do
        """Builds and checks it, or raises KernelError. `evict` frees more of the device's memory, if it can."""

    @abstractmethod
    def launch(self, regions: Sequence[Region], scratch: Any, is_trial: bool = False) -> Completion:
        """`regions` are the inputs and then the outputs."""


class Backend(ABC):
    name: str
    device: Device
    driver: str  # all that its speed depends on; timings are cached under it
    rule_rank = 0  # when nothing is measured, a device's highest is taken
    overhead_seconds = 0.0  # of a call, beyond what its completion reports
    linger_seconds = 0.0  # how long its threads keep the CPU busy after a call
    suits_pipelines = True  # if not, a pipeline uses it only when it is pinned

    def describe(self) -> dict[str, Any]:
        """What it adds to its device's entry in `Runtime.devices`."""
        return {}

    def refusal(self, call: Call) -> str | None:
        """Why it cannot run this call."""
        return None

    @abstractmethod
    def variants(self, call: Call, reuse: Reuse) -> Sequence[Variant]:
        """Those worth comparing. `reuse` says whether the weights may be packed, or have to be."""

    @abstractmethod
    def estimate(self, call: Call, variant: Variant) -> float:
        """Seconds, by a model. Measurements correct it."""

    @abstractmethod
    def compile(self, call: Call, variant: Variant) -> Kernel: ...

    def compile_cached(self, call: Call, variant: Variant, cache_dir: Path | None) -> Kernel:
        """As `compile`. A backend that makes machine code keeps it in the folder, or with None in the user's."""
        return self.compile(call, variant)

    def builds(self, call: Call, variant: Variant, kernel: Kernel) -> Sequence[Any] | None:
        """On a GPU, each Build that is checked before `kernel` is believed. With None, it is checked as a whole."""
        return None
