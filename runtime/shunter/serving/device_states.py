"""The devices as they are now, without waiting for a driver."""

from dataclasses import dataclass

from shunter._backends.drivers import APIS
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
