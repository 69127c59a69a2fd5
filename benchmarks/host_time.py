"""What a call on a GPU costs the host. The card is as large as an H100, and its driver does nothing."""

import ctypes
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import shunter
from benchmarks.models.files import model_file
from benchmarks.report import table
from shunter._backends.drivers import APIS, Drivers, Found
from shunter._backends.gpu.device import Driver, GpuDevice, GpuInfo
from shunter._backends.gpu.tiled import TiledBackend
from shunter._backends.interface import Card, Finished, Link
from shunter._native import CudaQueue, DeviceBuffer, DeviceKernel
from shunter._profiling.clock import system_clock

_MEMORY = 80 << 30
_EAGER_TARGET, _PIPELINE_TARGET, _KERNEL_TARGET = 15.0, 30.0, 1.0  # microseconds
_ROUNDS, _CALLS = 15, 256


class IdleDriver(Driver):
    info = GpuInfo(
        "idle", "none", "discrete", "1", "", _MEMORY, 132, 1024, 2**31 - 1, 48 << 10, 32, _MEMORY, _MEMORY, ("fp64",)
    )

    def start(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_suffix(".cpp"), Path(folder, "driver.so")
            subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
            address = ctypes.cast(ctypes.CDLL(built).do_nothing, ctypes.c_void_p).value
        self.submitter = CudaQueue(print, system_clock().hz, 1, 1)
        self.submitter.link(lambda name: address)

    def allocate(self, size: int) -> DeviceBuffer:
        return DeviceBuffer(1 << 40)

    def bindable(self, buffer: DeviceBuffer) -> DeviceBuffer:
        return buffer

    def build(self, spec: Any, cache: Any) -> DeviceKernel:
        return DeviceKernel(1, spec.group_size, spec.source.fused)

    def write(self, buffer: Any, source: memoryview) -> Finished:
        return Finished(1)

    def _nothing(self, *arguments: Any) -> None:
        pass

    read, free, synchronize = write, _nothing, _nothing


def idle_runtime(**options: Any) -> shunter.Runtime:
    device, drivers = GpuDevice("cuda:0", IdleDriver(), Card(_MEMORY * 9 // 10)), Drivers()
    device.backends, device.checks_kernels = [TiledBackend(device)], False  # No check could pass.
    device._measured_links = Link(10e-6, 25e9), Link(10e-6, 25e9)
    drivers.found, drivers.might_have_gpu = dict.fromkeys(APIS, Found()) | {"cuda": Found((device,))}, True
    runtime = shunter.Runtime(tuning="frozen", **options)
    runtime._engine.hardware.drivers = drivers
    return runtime


class Row(NamedTuple):
    name: str
    kernels: int | None  # None for an eager op
    repeated: float
    new_sizes: float
    planned: float  # the share of the calls at new sizes that took a millisecond, as only planning does


def _repeated(call: Callable[..., Any], inputs: Sequence[Any]) -> float:
    """The mean of a round, so that timed calls and reviews count; and the median of the rounds."""
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            call(*inputs)
        rounds.append((time.perf_counter() - start) / _CALLS)
    return 1e6 * statistics.median(rounds)


def _at_new_sizes(call: Callable[..., Any], inputs: Sequence[Sequence[Any]]) -> tuple[float, float]:
    """Each size is met once. The mean of the calls that were not planned for, and the share of those that were."""
    times = []
    for each in inputs:
        start = time.perf_counter()
        call(*each)
        times.append(time.perf_counter() - start)
    quick = [seconds for seconds in times if seconds < 1e-3]
    return 1e6 * statistics.mean(quick or times), 1 - len(quick) / len(times)


def _row(name: str, call: Any, inputs: Sequence[Sequence[Any]]) -> Row:
    repeated = _repeated(call, inputs[0])
    kernels = int(call.explain(*inputs[0]).split(" in ")[1].split()[0]) if isinstance(call, shunter.Pipeline) else None
    return Row(name, kernels, repeated, *_at_new_sizes(call, inputs[1:]))


def _rows(rt: shunter.Runtime) -> Iterator[Row]:
    random = np.random.default_rng(0)
    whole, weights = (rt.zeros(shape).to("cuda") for shape in ((4096, 384), (384, 384)))
    matrices = [(whole[:rows],) for rows in random.permutation(range(1025, 4097))[:1000].tolist()]
    eager = {
        "`x + x`": lambda x: x + x,
        "`x * 2.0`": lambda x: x * 2.0,
        "`x @ w`": lambda x: x @ weights,
        "`softmax`": shunter.softmax,
        "`sum`": shunter.sum,
        "`topk`": lambda x: shunter.topk(x, 10),
    }
    for name, call in eager.items():
        yield _row(name, call, matrices)

    def layers(x: Any) -> Any:
        for _ in range(6):
            x = shunter.softmax(shunter.layer_norm(shunter.gelu(x @ weights) + x))
        return x

    declared = {"x": {"dtype": "float32", "shape": ["rows", 384]}}
    yield _row("One fused group", rt.compile(lambda x: shunter.relu(x * 2 + 1), inputs=declared), matrices)
    yield _row("Six layers", rt.compile(layers, inputs=declared), matrices)
    shapes = random.permutation(list(itertools.product(range(1, 9), range(8, 129))))
    sentences = [(ids := np.ones(shape, np.int64), np.ones_like(ids), np.zeros_like(ids)) for shape in shapes]
    yield _row("MiniLM from ONNX, with ids from the host", rt.load_pipeline(model_file("minilm")), sentences)


def measure_host_time() -> str:
    with idle_runtime() as rt, rt.use("cuda"):
        rows = list(_rows(rt))
    header = ("Call", "Kernels", "Repeated, µs", "At new sizes, µs", "New sizes that were planned for", "Target, µs")
    return table(
        header,
        [
            [name, f"{kernels or ''}", f"{repeated:.1f}", f"{new:.1f}", f"{planned:.1%}", f"{_target(kernels):.0f}"]
            for name, kernels, repeated, new, planned in rows
        ],
    )


def _target(kernels: int | None) -> float:
    return _EAGER_TARGET if kernels is None else _PIPELINE_TARGET + kernels * _KERNEL_TARGET
