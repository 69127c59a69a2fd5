"""Measures what bounds each device, for the profile: its rate of multiply-adds, and of reading memory."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from shunter._backends.compiling import compile_for_use
from shunter._backends.hardware import Hardware
from shunter._backends.in_flight import setting_aside
from shunter._backends.interface import Backend, Device, DeviceError, KernelError, SeparateDevice, Variant
from shunter._dtypes import FLOAT32, FLOAT64, DType
from shunter._errors import LimitError
from shunter._layout import dense
from shunter._memory import as_bytes
from shunter._native import Reuse, activity
from shunter._ops.base import Call
from shunter._ops.matmul import MATMUL
from shunter._options import Options
from shunter._profiling.clock import system_clock
from shunter._profiling.roofline import Limits

_log = logging.getLogger("shunter")

_FIRST_PAUSE_SECONDS = 10.0
_FEWEST_SAMPLES = 4
_SAMPLING_SECONDS = 0.015
_LONG_SAMPLE_SECONDS = 0.002
_LEAST_CPU_SHARE = 0.8  # with less, the thread was pushed off its core
_SIDES = (192, 384, 768, 1536, 3072, 6144)  # multiples of every tile's rows and columns
_ROW_LENGTH = 1000  # not a power of two, whose rows would meet in the same cache sets
_FEWEST_BYTES, _MOST_BYTES = 64 << 20, 256 << 20
_FILLER = 0x3C  # as every byte, it makes a small normal number of either float


class LimitProbe:
    """Other load only ever lowers a rate. So it measures again at doubling intervals, and keeps the best."""

    def __init__(self, options: Options, hardware: Hardware) -> None:
        self._options, self._hardware = options, hardware
        self.known: dict[str, Limits] = {}
        self._due: dict[tuple[str, bool], tuple[float, float]] = {}  # when, and the pause after that
        self._turn = threading.Lock()

    def measure(self, kinds: Iterable[tuple[str, str, str]]) -> None:
        """For the devices of these kinds of call, each an op, a backend and a dtype."""
        used = {(backend.partition("/")[0], dtype == FLOAT64.name) for _, backend, dtype in kinds}
        if not self._turn.acquire(blocking=False):
            return  # Two at once would lower each other's rates.
        try:
            for device in self._hardware.devices:
                needs_float64 = (device.id, True) in used
                due_at, pause = self._due.get((device.id, needs_float64), (0.0, _FIRST_PAUSE_SECONDS))
                is_used = needs_float64 or (device.id, False) in used
                if is_used and device.kind != "software" and time.monotonic() >= due_at:
                    self._due[device.id, needs_float64] = time.monotonic() + pause, 2 * pause
                    self._measure(device, [FLOAT32, FLOAT64] if needs_float64 else [FLOAT32])
        finally:
            self._turn.release()

    def _measure(self, device: Device, dtypes: list[DType]) -> None:
        if isinstance(device, SeparateDevice) and device.failure:
            return
        activity.begin()  # so that the tuner's trials give way
        try:
            calls, was_busy = activity.started, activity.running > 1
            wall, cpu = time.perf_counter(), time.thread_time()
            with setting_aside(device):
                bandwidth = self._bandwidth(device)
                flops = {dtype.name: self._peak(device, dtype) for dtype in dtypes}
            cpu_share = (time.thread_time() - cpu) / (time.perf_counter() - wall)
            lost_its_core = device is self._hardware.host and cpu_share < _LEAST_CPU_SHARE
            found = Limits(flops, bandwidth, was_busy or lost_its_core or activity.started != calls)
            self.known = self.known | {device.id: found.merged(self.known.get(device.id))}
        except (LimitError, KernelError, DeviceError) as error:
            _log.debug("the limits of %s were not measured: %s", device.id, error)
        finally:
            activity.end()

    def _peak(self, device: Device, dtype: DType) -> float:
        """A large product comes closest to the peak, and a small one is likelier to go undisturbed."""
        calls = []
        for side in _SIDES:
            calls.append(_product(dtype, side, side, side, transposed=False))
            if _likeliest(device, calls[-1])[0] >= _LONG_SAMPLE_SECONDS:
                break
        return max(call.flops / self._seconds(device, call) for call in calls[-2:])

    def _bandwidth(self, device: Device) -> float:
        """Of a vector times a matrix that no cache holds."""
        size = min(max(4 * self._hardware.host.cpu.caches.l3, _FEWEST_BYTES), _MOST_BYTES)
        if isinstance(device, SeparateDevice):
            size = _MOST_BYTES
        call = _product(FLOAT32, 1, size // (_ROW_LENGTH * FLOAT32.itemsize), _ROW_LENGTH, transposed=True)
        return call.bytes / self._seconds(device, call)

    def _seconds(self, device: Device, call: Call) -> float:
        _, backend, variant = _likeliest(device, call)
        kernel = compile_for_use(backend, call, variant, self._options.cache_dir)
        kernel.prepare()
        regions = [(self._allocate(device, layout.nbytes), 0) for layout in call.inputs + call.outputs]
        scratch = self._allocate(device, kernel.scratch_bytes)
        samples: list[int] = []
        end = time.perf_counter() + _SAMPLING_SECONDS
        while len(samples) < _FEWEST_SAMPLES or time.perf_counter() < end:
            samples.append(kernel.launch(regions, scratch).wait())
        return system_clock().seconds(max(1, min(samples)))

    def _allocate(self, device: Device, size: int) -> Any:
        host = self._hardware.host
        # With twice the room, it neither evicts anything nor takes what a user's call will need.
        if isinstance(device, SeparateDevice):
            if device.card.used_bytes + 2 * size > self._hardware.memory_limit_on(device):
                raise LimitError("there is no room")
            return device.allocate(size, False, host.budget)
        if not host.has_room(2 * size):
            raise LimitError("there is no room")
        buffer = host.allocate(size, recycle=False)
        as_bytes(buffer).fill(_FILLER)  # pages that were never written are all one page
        return buffer


def _product(dtype: DType, m: int, n: int, k: int, transposed: bool) -> Call:
    operands = dense(dtype, (m, k)), dense(dtype, (n, k) if transposed else (k, n))
    return MATMUL.describe(operands, MATMUL.settle((False, transposed, None)))


def _likeliest(device: Device, call: Call) -> tuple[float, Backend, Variant]:
    """The variant with the best estimate, of the backends that leave no threads spinning."""
    best: tuple[float, Backend, Variant] | None = None
    for backend in device.backends:
        if backend.suits_pipelines and not backend.refusal(call):
            for variant in backend.variants(call, Reuse.FRESH):
                if (seconds := backend.estimate(call, variant)) <= (best[0] if best else math.inf):
                    best = seconds, backend, variant
    if not best:
        raise KernelError(f"it has no matmul in {call.dtype}")
    return best
