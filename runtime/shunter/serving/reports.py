"""What a runtime has measured and what it runs on, for the service's reports."""

from dataclasses import asdict
from typing import Any

from shunter import Runtime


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


def default_selector(runtime: Runtime) -> str:
    """Its `backend` option."""
    return runtime._engine.options.backend
