"""What the service runs on: the log says it once the drivers have opened, and the probes if a GPU is required."""

import logging
import threading

from shunter.serving import Gpus, Runtime, options_of

_log = logging.getLogger("shunter")


class RequiredGpu:
    """For --require-gpu. A restart may bring back a card that was lost, but hardly one that was never found."""

    def __init__(self, runtime: Runtime) -> None:
        self._gpus = Gpus(runtime)
        self._has_logged = False

    def why_missing(self) -> str | None:
        if self._gpus.working():
            return None
        return self.why_lost() or "no GPU is working, and --require-gpu asks for one; GET /devices says why"

    def why_lost(self) -> str | None:
        lost = self._gpus.lost()
        if not lost or self._gpus.working():
            return None
        causes = "; ".join(f"{device}: {cause}" for device, cause in lost.items())
        reason = f"the GPU that --require-gpu asks for was lost ({causes}); restart the service"
        if not self._has_logged:
            self._has_logged = True
            _log.error("%s", reason)
        return reason


def log_hardware_in_background(runtime: Runtime) -> None:
    threading.Thread(target=_log_hardware, args=(runtime,), name="shunter-hardware", daemon=True).start()


def _log_hardware(runtime: Runtime) -> None:
    gpus = Gpus(runtime)
    unavailable, working = gpus.unusable(), gpus.working()
    message = f"serving on the CPU and {', '.join(working)}" if working else "serving on the CPU alone"
    if (selector := options_of(runtime).backend) != "auto":
        message = f"serving with ops pinned to {selector}"
    _log.info(message, extra={"fields": {"unavailable": unavailable}})
