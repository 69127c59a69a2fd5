"""One runtime's devices, and what a selector means among them."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from shunter._backends.cpu.device import CpuDevice
from shunter._backends.drivers import APIS, DRIVERS, Drivers
from shunter._backends.interface import (
    Backend,
    Device,
    DeviceError,
    DeviceFullError,
    SeparateDevice,
    Unavailable,
    failed,
)
from shunter._errors import BackendUnavailableError, suggest
from shunter._options import Options


class Hardware:
    def __init__(self, host: CpuDevice, drivers: Drivers = DRIVERS) -> None:
        self.host = host
        self.drivers = drivers
        host.trim_gpus = partial(_trim_those_in_host_memory, drivers)
        self.guests: dict[int, SeparateDevice] = {}  # by their foreign context, the most recently used last

    @property
    def others(self) -> list[SeparateDevice]:
        """Those that are open by now."""
        found = self.drivers.found
        return [device for api in APIS if api in found for device in found[api].devices]

    @property
    def devices(self) -> list[Device]:
        return [self.host, *self.others]

    @property
    def unavailable(self) -> list[Unavailable]:
        found = self.drivers.found
        return [entry for api in APIS if api in found for entry in found[api].unavailable]

    def memory_limit_on(self, device: Device) -> int:
        return self.host.budget.limit_on(device) if isinstance(device, SeparateDevice) else self.host.pool.limit

    def gpus(self) -> list[SeparateDevice]:
        """The real, working cards that are open by now, each through one API."""
        working = [device for device in self.others if device.kind != "software" and not device.failure]
        return [device for device in working if device is next(one for one in working if one.card is device.card)]

    def pinned(self, selector: str) -> list[Backend]:
        """What a selector other than auto allows. It waits for drivers, and raises if there are none."""
        device_id, slash, family = selector.partition("/")
        api = device_id.partition(":")[0]
        if selector == "gpu":
            self.drivers.open_all()
            if gpus := self.gpus():
                return backends_of(gpus)
        elif api in APIS:
            self.drivers.open(api)
        for device in self.devices:
            if device.id in (device_id, f"{device_id}:0"):
                if isinstance(device, SeparateDevice) and device.failure:
                    raise failed(device)
                name = f"{device.id}/{family}"
                if backends := [backend for backend in device.backends if not slash or backend.name == name]:
                    return backends
                if reason := device.why_not(name):
                    raise BackendUnavailableError(f"{name} is not available: {reason}; use auto or {device.id}")
        reasons = [
            f"{entry.api}: {entry.reason} ({entry.fix})" for entry in self.unavailable if api in ("gpu", entry.api)
        ]
        if selector == "gpu":
            reasons += [
                f"{device.id}: {device.failure or 'it is software, so pin it by name'}" for device in self.others
            ]
        if reasons:
            raise BackendUnavailableError(f"{selector:.80} is not available; {'; '.join(reasons)}")
        known = [
            "auto",
            "gpu",
            *APIS,
            *(device.id for device in self.devices),
            *(b.name for b in backends_of(self.devices)),
        ]
        raise BackendUnavailableError(
            f"there is no backend or device {selector!r:.80}; {suggest(selector, set(known))}"
        )


def _trim_those_in_host_memory(drivers: Drivers) -> None:
    for device in (device for found in drivers.found.values() for device in found.devices if device.kind != "discrete"):
        with suppress(DeviceError, DeviceFullError):
            device.trim()


def find_hardware(options: Options) -> Hardware:
    return Hardware(CpuDevice(options))


def backends_of(devices: Iterable[Device]) -> list[Backend]:
    return [backend for device in devices for backend in device.backends]
