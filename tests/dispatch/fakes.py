"""A CPU whose backends report set speeds, so that what the tuner should find is known."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

import shunter
from shunter._backends.cpu.device import CpuDevice
from shunter._backends.hardware import Hardware
from shunter._backends.interface import Backend, Finished, Kernel, Variant
from shunter._dispatch import tuner
from shunter._execution import engine, trials
from shunter._profiling.clock import system_clock

GUESS = 1e-4


class FakeBackend(Backend):
    """Computes with the scalar kernels. It is guessed to take `guess` times GUESS, and takes `real` times."""

    def __init__(self, name, guess, real, wrong=False, driver="1", settings=()):
        self.name, self.guess, self.real, self.wrong, self.driver = f"cpu/{name}", guess, real, wrong, driver
        self.settings, self.trials = settings, []

    def variants(self, call, reused):
        return [Variant("plain", self.settings)]

    def estimate(self, call, variant):
        return self.guess * GUESS

    def compile(self, call, variant):
        reference = self.device.reference
        return _FakeKernel(self, call, reference.compile(call, reference.variants(call, False)[0]))


class _FakeKernel(Kernel):
    def __init__(self, backend, call, inner):
        self.backend, self.call, self.inner, self.scratch_bytes = backend, call, inner, inner.scratch_bytes

    def launch(self, regions, scratch, is_trial=False):
        self.inner.launch(regions, scratch)
        if is_trial:
            self.backend.trials.append(self.call)
        if self.backend.wrong:
            np.frombuffer(regions[-1][0], np.float32)[-1] *= 1.01
        return Finished(system_clock().ticks(self.backend.real * GUESS))


def fake_runtime(*backends, **options):
    def find_hardware(options):
        host = CpuDevice(replace(options, simd_width=0))
        host.backends = backends
        for backend in backends:
            backend.device = host
        return Hardware(host)

    with patch.object(engine, "find_hardware", find_hardware):
        return shunter.Runtime(**options)


def only_when_told(monkeypatch):
    """No trial runs in the background or on a caller's thread, and none is spoiled by the machine's other load."""
    monkeypatch.setattr(tuner, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr(tuner, "BUSY_SHARE", 0)
    monkeypatch.setattr(trials, "_LEAST_CPU_SHARE", 0)
