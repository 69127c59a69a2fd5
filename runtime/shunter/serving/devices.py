"""The runtime's options, its devices as they are now, and what it has measured on them."""

from dataclasses import asdict, dataclass
from typing import Any

from shunter._backends.drivers import APIS
from shunter._options import Options
from shunter._runtime import Runtime


@dataclass(frozen=True, slots=True)
class DeviceState:
    id: str
    kind: str
    name: str
    is_up: bool
    used_bytes: int
    limit_bytes: int


def open_drivers_in_background(runtime: Runtime) -> None:
    runtime._engine.hardware.drivers.open_in_background()


def device_states(runtime: Runtime) -> list[DeviceState]:
    hardware, states = runtime._engine.hardware, []
    for device in hardware.devices:
        facts = device.describe()
        used, limit = facts["memory_used_bytes"], hardware.memory_limit_on(device)
        states.append(DeviceState(device.id, device.kind, facts["name"], facts["state"] == "ready", used, limit))
    return states


def opened_apis(runtime: Runtime) -> dict[str, bool]:
    """Whether each found a device."""
    found = runtime._engine.hardware.drivers.found
    return {api: bool(found[api].devices) for api in APIS if api in found}


def tuning_report(runtime: Runtime) -> dict[str, Any]:
    return runtime._tuning_report()


class Gpus:
    """The cards of a runtime. Only `unusable` waits for drivers to open."""

    def __init__(self, runtime: Runtime) -> None:
        self._hardware = runtime._engine.hardware

    def working(self) -> list[str]:
        return [device.id for device in self._hardware.gpus()]

    def lost(self) -> dict[str, str]:
        """The cause for each."""
        return {x.id: x.failure for x in self._hardware.others if x.failure and x.kind != "software"}

    def unusable(self) -> list[dict[str, str]]:
        """Each API or device that `auto` cannot use, with a reason and a fix."""
        self._hardware.drivers.open_all()
        entries = [asdict(entry) for entry in self._hardware.unavailable]
        for device in self._hardware.others:
            if device.failure:
                entries.append({"api": device.id, "reason": device.failure, "fix": "restart the service"})
            elif device.kind == "software":
                reason = "it is a software device, which runs only what is pinned to it"
                entries.append({"api": device.id, "reason": reason, "fix": "give the service a GPU and its driver"})
        return entries


def options_of(runtime: Runtime) -> Options:
    return runtime._engine.options
