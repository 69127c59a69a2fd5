"""Where one request's time goes."""

from time import perf_counter

PHASES = ("queue", "decode", "compute", "encode")
_SERVER_TIMING = ", ".join(f"{phase};dur=%.3f" for phase in PHASES).encode()


class Stopwatch:
    __slots__ = ("_lap_start", "seconds", "started")

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._lap_start = self.started = perf_counter()

    def start_lap(self) -> None:
        """The time since the last lap belongs to no phase."""
        self._lap_start = perf_counter()

    def lap(self, phase: str) -> None:
        """Counts the time since the last lap as this phase."""
        now = perf_counter()
        self.seconds[phase] += now - self._lap_start
        self._lap_start = now

    def server_timing(self) -> bytes:
        queue, decode, compute, encode = self.seconds.values()
        return _SERVER_TIMING % (queue * 1000, decode * 1000, compute * 1000, encode * 1000)
