"""Says in the log what the service runs on, once the drivers have opened."""

import logging
import threading
from dataclasses import asdict

from shunter import Runtime

_log = logging.getLogger("shunter")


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
    _log.info(message, extra={"fields": {"unavailable": unavailable}})
