"""What the service runs on: the log says it once the drivers have opened, and the probes if a GPU is required."""

import logging
import threading
from dataclasses import asdict

from shunter import Runtime

_log = logging.getLogger("shunter")


class RequiredGpu:
    """For --require-gpu. A restart may bring back a card that was lost, but hardly one that was never found."""

    def __init__(self, runtime: Runtime) -> None:
        self._hardware = runtime._engine.hardware
        self._has_logged = False

    def why_missing(self) -> str | None:
        if self._hardware.gpus():
            return None
        return self.why_lost() or "no GPU is working, and --require-gpu asks for one; GET /devices says why"

    def why_lost(self) -> str | None:
        lost = [device for device in self._hardware.others if device.failure and device.kind != "software"]
        if not lost or self._hardware.gpus():
            return None
        causes = "; ".join(f"{device.id}: {device.failure}" for device in lost)
        reason = f"the GPU that --require-gpu asks for was lost ({causes}); restart the service"
        if not self._has_logged:
            self._has_logged = True
            _log.error("%s", reason)
        return reason


def log_hardware_in_background(runtime: Runtime) -> None:
    threading.Thread(target=_log_hardware, args=(runtime,), name="shunter-hardware", daemon=True).start()


def _log_hardware(runtime: Runtime) -> None:
    hardware = runtime._engine.hardware
    hardware.drivers.open_all()
    gpus = [device.id for device in hardware.gpus()]
    unavailable = [asdict(entry) for entry in hardware.unavailable]
    for device in hardware.others:
        if device.failure:
            unavailable.append({"api": device.id, "reason": device.failure, "fix": "restart the service"})
        elif device.kind == "software":
            reason = "it is a software device, which runs only what is pinned to it"
            unavailable.append({"api": device.id, "reason": reason, "fix": "give the service a GPU and its driver"})
    message = f"serving on the CPU and {', '.join(gpus)}" if gpus else "serving on the CPU alone"
    if (selector := runtime._engine.options.backend) != "auto":
        message = f"serving with ops pinned to {selector}"
    _log.info(message, extra={"fields": {"unavailable": unavailable}})
