"""A stand-in's driver as a card that `auto` uses, which has checked nothing yet and whose kernels can be spoiled."""

import os
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from shunter._backends.drivers import APIS, DRIVERS, Drivers, Found
from shunter._backends.gpu.device import GpuDevice
from shunter._backends.gpu.launch import StepWriter
from shunter._backends.interface import Card
from tests.cuda import shim
from tests.cuda.shim.machine import Machine
from tests.drivers import missing


class Borrowed:
    """A real device's driver, under another device."""

    def __init__(self, device, **facts):
        self._device, self.info = device, replace(device.info, **facts)

    def __getattr__(self, name):
        self._device.start()
        return getattr(self._device.driver, name)

    def start(self):
        self._device.start()

    def build(self, spec, cache):
        return self._device.kernel(spec, Path(os.devnull))  # the process compiles each only once


class FaultyDriver(Borrowed):
    """`spoil` is given each step's spec and the step, and gives what to launch instead. `planned` has the specs."""

    def __init__(self, device):
        super().__init__(device, kind="discrete")
        self.spoil, self.planned = lambda spec, step: step, []

    def see_steps(self, steps):
        self.planned += [step.spec for step in steps]
        return [spoiled for step in steps if (spoiled := self.spoil(step.spec, step))]


def _write(self, steps, write=StepWriter.write):
    driver = self._device.driver
    return write(self, driver.see_steps(steps) if hasattr(driver, "see_steps") else steps)


StepWriter.write = _write  # All steps come this way to native code, and only a test's driver has `see_steps`.


def real_device(api):
    if api == "cuda":
        return shim.open_shim(Machine()).found["cuda"].devices[0]
    DRIVERS.open(api)
    return DRIVERS.found[api].devices[0] if DRIVERS.found[api].devices else missing(api, "a device")


def runtime_over(real, **options):
    """Its rule sends every call to the card. Also gives the card's driver."""
    driver, drivers = FaultyDriver(real), Drivers()
    card = GpuDevice(real.id, driver, Card(1 << 30))
    card._measured_links = card.links
    card.backends = [type(real.backends[0])(card)]
    drivers.found = {api: Found() for api in APIS} | {real.id.partition(":")[0]: Found((card,))}
    drivers.might_have_gpu = True
    return shim.runtime_on(drivers, **{"tuning": "off", "gpu_threshold": 1, "cache_dir": os.devnull} | options), driver


@contextmanager
def relinked(driver, name, address, address_of):
    """Meanwhile native code calls the function at that address in place of the driver's."""
    driver.submitter.link({name: address}.get)
    try:
        yield
    finally:
        driver.submitter.link(address_of)


@contextmanager
def vulkan_replaced(driver, name, function):
    from shunter._backends.vulkan.api import ffi, lib, number_of
    from shunter._backends.vulkan.queue import address_of

    callback = ffi.callback(ffi.typeof(getattr(lib, name)), function)
    with relinked(driver, name, number_of(callback), address_of):
        yield


def set_aside(rt):
    """The kernels' names and reasons, on a device that has not failed."""
    report = rt.devices()["devices"][1]
    assert report["state"] == "ready"
    return {entry["kernel"]: entry["reason"] for entry in report["set_aside"]}
