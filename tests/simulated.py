"""Devices of set speed, latency and memory, under the real pool, storage and dispatcher.

Time is virtual: `Machine.seconds` goes on as the host computes, uploads and waits for a device's queue.
"""

from collections import deque
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

import shunter
from shunter import _native
from shunter._backends.cpu.device import CpuDevice
from shunter._backends.drivers import APIS, Drivers, Found
from shunter._backends.gpu.device import Driver, GpuDevice, GpuInfo
from shunter._backends.hardware import Hardware
from shunter._backends.interface import Backend, Card, DeviceError, Finished, Kernel, Link, Variant
from shunter._execution import engine
from shunter._options import Options
from shunter._profiling.clock import system_clock


@dataclass(frozen=True)
class Speed:
    latency: float
    flops: float
    bandwidth: float

    def seconds(self, call):
        return self.latency + call.flops / self.flops + call.bytes / self.bandwidth


HOST_SPEED = Speed(1e-6, 200e9, 30e9)
GPU_SPEED = Speed(10e-6, 10e12, 500e9)
LINK = Link(10e-6, 12e9)


class Machine(Drivers):
    """Without `computes`, values are not worked out or moved, and only the time is right."""

    def __init__(self, computes=True):
        super().__init__()
        self.computes, self.seconds, self.might_have_gpu = computes, 0.0, True
        self.found = {api: Found() for api in APIS}
        self.real = CpuDevice(Options(threads=1))
        self.kernels = self.real.backends[-2]

    def add(self, api="cuda", memory=1 << 32, kind="discrete", card=None, speed=GPU_SPEED, guess=1, **facts):
        driver = _Driver(self, kind, memory, **facts)
        device = GpuDevice(f"{api}:{len(self.found[api].devices)}", driver, card or Card(memory))
        device._measured_links = LINK, LINK
        device.backends = [_Backend(self, device, speed, guess)]
        self.found = {**self.found, api: Found((*self.found[api].devices, device))}
        return device

    def runtime(self, **options):
        def find_hardware(options):
            host = CpuDevice(options)
            host.backends = [_Backend(self, host, HOST_SPEED, 1)]
            return Hardware(host, self)

        with patch.object(engine, "find_hardware", find_hardware):
            return shunter.Runtime(**{"tuning": "frozen"} | options)


class _Driver(Driver):
    """With `lazy`, queued work is done only when somebody waits for it, and the host goes on meanwhile.

    The kernels of the calls that `idle` holds for write nothing, and those that `wrong` holds for spoil their results.
    """

    def __init__(self, machine, kind, memory, lazy=False, features=("fp64",), version="1", idle=None, wrong=None):
        self.info = GpuInfo(
            "simulated", "none", kind, version, "", memory, 8, 256, 2**16, 2**15, 32, memory, memory, features
        )
        self.machine, self.lazy, self.lost, self.queue = machine, lazy, False, deque()
        self.idle, self.wrong, self.launched = idle, wrong, []
        self.pool, self.free_at = _native.HostPool(1 << 40), 0.0

    def queued(self, seconds, work, holds_the_host=False):
        self.check()
        self.free_at = max(self.free_at, self.machine.seconds) + seconds
        self.machine.seconds += seconds * holds_the_host
        completion = _Completion(self, seconds, work if self.machine.computes else lambda: None)
        self.queue.append(completion)
        if not self.lazy:
            completion.wait()
        return completion

    def check(self):
        if self.lost:
            raise DeviceError("the device fell off the bus")

    def start(self):
        self.check()

    def bindable(self, buffer):
        return None

    def allocate(self, size):
        self.check()
        return self.pool.allocate(size, True)

    def free(self, buffer):
        assert not self.queue, "freed while work was queued"

    def write(self, buffer, source):
        data = bytes(source) if self.machine.computes else b""
        return self.queued(
            LINK.seconds_for(len(source)), lambda: memoryview(buffer).__setitem__(slice(len(data)), data), True
        )

    def read(self, buffer, target):
        return self.queued(
            LINK.seconds_for(len(target)), lambda: target.__setitem__(slice(None), memoryview(buffer)[: len(target)])
        )

    def synchronize(self):
        if self.queue:
            self.queue[-1].wait()

    finish = synchronize

    def build(self, spec):
        raise AssertionError("simulated backends have kernels of their own")


class _Completion:
    def __init__(self, driver, seconds, work):
        self.driver, self.seconds, self.work = driver, seconds, work
        self.ends_at = driver.free_at

    def done(self):
        self.driver.check()
        return self.work is None

    def wait(self):
        while not self.done():
            first = self.driver.queue.popleft()
            work, first.work = first.work, None
            work()
        self.driver.machine.seconds = max(self.driver.machine.seconds, self.ends_at)
        return system_clock().ticks(self.seconds)


class _Backend(Backend):
    def __init__(self, machine, device, speed, guess):
        self.name, self.device, self.driver = f"{device.id}/simulated", device, "1"
        self.machine, self.speed, self.guess = machine, speed, guess

    def refusal(self, call):
        lacks = self.device.id != "cpu" and call.dtype == "float64" and "fp64" not in self.device.info.features
        return "the device has no float64" if lacks else None

    def variants(self, call, reused):
        return [Variant("plain")]

    def estimate(self, call, variant):
        return self.guess * self.speed.seconds(call)

    def compile(self, call, variant):
        # Like a card's kernels, the scalar ones never round a quantized product's rows.
        kernels = self.machine.real.reference if call.core.op.name == "quantized_matmul" else self.machine.kernels
        return _Kernel(self, call, kernels.compile(call, kernels.variants(call, False)[0]))

    def builds(self, call, variant, kernel):
        return super().builds(call, variant, kernel) if self.machine.computes else []


class _Kernel(Kernel):
    def __init__(self, backend, call, inner):
        self.backend, self.call, self.seconds, self.inner = backend, call, backend.speed.seconds(call), inner

    def launch(self, regions, scratch, is_trial=False):
        device, machine = self.backend.device, self.backend.machine
        if device.id != "cpu":
            regions = [(block.buffer, offset) for block, offset in regions]

        def work():
            self.inner.launch(regions, machine.real.allocate(self.inner.scratch_bytes))

        def work_on_the_card():
            driver, last = device.driver, self.call.outputs[-1]
            driver.launched.append(self.call)
            if not (driver.idle and driver.idle(self.call)):
                work()
            if driver.wrong and driver.wrong(self.call):
                values = np.ndarray(last.size, last.dtype, *regions[-1])[1::2]
                values[:] = ~values if last.dtype == bool else values + 1

        if device.id != "cpu":
            return device.driver.queued(self.seconds, work_on_the_card)
        machine.seconds += self.seconds
        if machine.computes:
            work()
        return Finished(system_clock().ticks(self.seconds))


def transfers(rt):
    """Calls for each (source, target)."""
    rt.synchronize()
    return {(row["source"], row["target"]): row["calls"] for row in rt.profile()["transfers"]}
