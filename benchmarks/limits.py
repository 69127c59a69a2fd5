"""The machine's limits, from small programs in C++."""

import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    flops_per_second: float  # of float32
    bytes_per_second: float


@contextmanager
def _compiled(source: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "program")
        flags = ["-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, Path(__file__).with_name(source), "-o", program], check=True)
        yield program


class Probe:
    """A host's speed wanders, so this takes turns with each case's contenders."""

    def __init__(self, threads: int) -> None:
        with _compiled("limits.cpp") as program:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen([program, str(threads)], stdin=pipe, stdout=pipe, bufsize=0)
        self._samples: list[list[float]] = []

    def sample(self) -> None:
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(b"\n")
        self._samples.append([float(word) for word in self._process.stdout.readline().split()])

    def best(self) -> Limits:
        """Of the samples since the last call."""
        return self._summary(max)

    def median(self) -> Limits:
        """Likewise, to go with a median of times."""
        return self._summary(statistics.median)

    def _summary(self, of: Callable[[Sequence[float]], float]) -> Limits:
        samples, self._samples = self._samples, []
        return Limits(*map(of, zip(*samples, strict=True)))

    def close(self) -> None:
        self._process.communicate()


def triple_loop_seconds(size: int) -> float:
    with _compiled("triple_loop.cpp") as program:
        return float(subprocess.check_output([program, str(size)]).split()[0])
