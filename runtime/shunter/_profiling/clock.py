"""The cycle counter, calibrated against the monotonic clock."""

import time
from functools import cache

from shunter import _native
from shunter._detect.cpu import Cpu, detect_cpu
from shunter._detect.limits import ROOT, read_text

# Each end is read to within about 100 ns, so this gives the rate to a few parts in 100,000.
_CALIBRATION_SECONDS = 0.004


def choose_source(cpu: Cpu, kernel_clock: str) -> str:
    if "neon" in cpu.features:
        return "cntvct"
    # Hypervisors often hide the invariant bit of a counter that the kernel has checked and trusts.
    # A kernel that fell back to a slow timer has found the counter wanting, whatever the bit says.
    if kernel_clock == "tsc" or ("invariant_tsc" in cpu.features and kernel_clock not in ("hpet", "acpi_pm")):
        return "rdtsc"
    return "monotonic"


class Clock:
    def __init__(self, source: str) -> None:
        self.source = source
        self.native = _native.Clock(source != "monotonic")
        self.now = self.native.now
        self.hz = 10**9 if source == "monotonic" else self._calibrate()

    def _calibrate(self) -> int:
        start_ticks, start_nanoseconds = self._paired_reading()
        time.sleep(_CALIBRATION_SECONDS)
        ticks, nanoseconds = self._paired_reading()
        return round((ticks - start_ticks) * 1e9 / (nanoseconds - start_nanoseconds))

    def seconds(self, ticks: float) -> float:
        return ticks / self.hz

    def ticks(self, seconds: float) -> int:
        return round(seconds * self.hz)

    def _paired_reading(self) -> tuple[int, int]:
        """Ticks and nanoseconds at one moment: the try that was least interrupted."""
        tries = [(time.monotonic_ns(), self.now(), time.monotonic_ns()) for _ in range(9)]
        before, ticks, after = min(tries, key=lambda reading: reading[2] - reading[0])
        return ticks, (before + after) // 2


@cache
def system_clock() -> Clock:
    kernel_clock = read_text(ROOT / "sys/devices/system/clocksource/clocksource0/current_clocksource")
    return Clock(choose_source(detect_cpu(), kernel_clock))
