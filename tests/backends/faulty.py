"""A stand-in's driver as a card that `auto` uses, which has checked nothing yet and whose kernels can be spoiled."""

import os
from dataclasses import replace
from pathlib import Path

from shunter._backends.drivers import APIS, DRIVERS, Drivers, Found
from shunter._backends.gpu.device import GpuDevice
from shunter._backends.interface import Card
from tests.cuda import shim
from tests.cuda.shim.machine import Machine
from tests.drivers import missing


class FaultyDriver:
    """`spoil` is given each launch's spec and the launch, and gives what to launch instead."""

    def __init__(self, device):
        self._device, self.info = device, replace(device.info, kind="discrete")
        self.spoil = lambda spec, dispatch: dispatch
        self.launched, self._specs = [], {}

    def __getattr__(self, name):
        return getattr(self._device.driver, name)

    def build(self, spec, cache):
        kernel = self._device.kernel(spec, Path(os.devnull))  # the process compiles each only once
        self._specs[id(kernel)] = spec
        return kernel

    def submit(self, dispatches):
        specs = [self._specs.get(id(dispatch.kernel)) for dispatch in dispatches]
        self.launched += specs
        kept = [spoiled for pair in zip(specs, dispatches, strict=True) if (spoiled := self.spoil(*pair))]
        return self._device.driver.submit(kept) if kept else _Nothing()


class _Nothing:
    def done(self):
        return True

    def wait(self):
        return 1


def real_device(api):
    if api == "cuda":
        return shim.open_shim(Machine()).found["cuda"].devices[0]
    DRIVERS.open(api)
    return DRIVERS.found[api].devices[0] if DRIVERS.found[api].devices else missing(api, "a device")


def runtime_over(real, **options):
    """Its rule sends every call to the card. Also gives the card's driver."""
    driver, drivers = FaultyDriver(real), Drivers()
    card = GpuDevice(real.id, driver, Card(1 << 30))
    card.backends = [type(real.backends[0])(card)]
    drivers.found = {api: Found() for api in APIS} | {real.id.partition(":")[0]: Found((card,))}
    drivers.might_have_gpu = True
    return shim.runtime_on(drivers, **{"tuning": "off", "gpu_threshold": 1, "cache_dir": os.devnull} | options), driver


def set_aside(rt):
    """The kernels' names and reasons, on a device that has not failed."""
    report = rt.devices()["devices"][1]
    assert report["state"] == "ready"
    return {entry["kernel"]: entry["reason"] for entry in report["set_aside"]}
