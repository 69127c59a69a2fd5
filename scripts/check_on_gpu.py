"""`make test-gpu`: builds Shunter, checks it on a real card and writes one report. It downloads nothing."""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_BUILD = ROOT / "build" / "gpu"
# By the name that is imported. The service's packages are not among them, nor platformdirs, given a cache folder.
NEEDED = ("pip", "scikit_build_core", "nanobind", "numpy", "scipy", "threadpoolctl", "cupy", "pytest", "hypothesis")
_CUDA_BACKENDS = ("cuda:0/tiled", "cuda:0/wmma", "cuda:0/cublas")
_BENCHMARKS_SHARE = 0.35  # of the budget, which the steps before them may not use
_LINES_OF_A_FAILURE = 80
_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
# An error of the API fails a test anyway, unless it is a library's own probe of the driver.
_SANITIZER = (
    "compute-sanitizer",
    "--error-exitcode=9",
    "--target-processes=application-only",
    "--report-api-errors=no",
)
_COUNT_CARDS = "import cupy; assert cupy.cuda.runtime.getDeviceCount(), 'CUDA shows no device'"
_LIST_DEVICES = f"""
import json, shunter
runtime = shunter.Runtime()
print(json.dumps(runtime.devices(), indent=1))
assert set(runtime.backends()) >= set({_CUDA_BACKENDS}), "a CUDA backend is missing; see `unavailable`"
"""


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    is_shown_whole: bool = False


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float
    output: str

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


def run(step: Step, deadline: float) -> Outcome:
    start = time.monotonic()
    if not shutil.which(step.command[0]):
        return Outcome(step, "NOT RUN", 0, f"{step.command[0]} is not on the PATH")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            step.command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(max(0, deadline - start)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):  # with its workers, which would keep the card busy
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return Outcome(step, verdict, time.monotonic() - start, log.read().strip())


def obstacle() -> str | None:
    """Why there is no point in building."""
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        return f"{sys.executable} lacks {', '.join(missing)}; install what is missing, or give PYTHON=path"
    count = run(Step("count", [sys.executable, "-c", _COUNT_CARDS]), time.monotonic() + 60)
    if not count.passed:
        reason = (count.output or count.verdict).splitlines()[-1]
        return f"it needs an NVIDIA card, and CuPy finds none ({reason}); without one, use `make test-shim`"
    return None


def build_step() -> Step:
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    places = ["--upgrade", f"--target={_BUILD / 'site'}", f"--config-settings=build-dir={_BUILD}/{{wheel_tag}}"]
    return Step("Build", [sys.executable, "-m", "pip", "install", *offline, *places, "."])


def checking_steps(backends: Sequence[str]) -> list[Step]:
    """Nothing here is timed, so they can share the card."""
    workers = ["-n", str(min(8, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    on_any_device = ["tests/backends/test_op_table.py", "tests/backends/test_real_devices.py"]
    known_cases = "tests/conformance/test_known_cases.py"

    def sanitized(tool: str, what: str, *tests: str) -> Step:
        return Step(f"compute-sanitizer's {tool}, on {what}", [*_SANITIZER, f"--tool={tool}", *_PYTEST, *tests])

    return [
        Step("Conformance", [*_PYTEST, *workers, "tests/conformance", f"--backends={','.join(backends)}"]),
        Step("The op table, transfers, threads and trials", [*_PYTEST, *on_any_device, "-k", "cuda"]),
        sanitized("memcheck", "a sample of the suite", "tests/conformance", "--backends=cuda:0/*", "--sample=12"),
        *(
            sanitized(tool, "the known cases", known_cases, "--backends=cuda:0/tiled,cuda:0/wmma")
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
    ]


def card_backends(listing: str) -> list[str]:
    """On the first card of each API. Drivers may print around the JSON."""
    found, _ = json.JSONDecoder().raw_decode(listing, listing.index('{\n "devices"'))
    cards = [x for x in found["devices"] if x["kind"] in ("discrete", "integrated") and x["id"].endswith(":0")]
    return [name for card in cards for name in card["backends"]]


def run_all(deadline: float, budget: float) -> list[Outcome]:
    checks_deadline = deadline - _BENCHMARKS_SHARE * budget
    build = run(build_step(), checks_deadline)
    if not build.passed:
        return [build]
    devices = run(Step("Devices", [sys.executable, "-c", _LIST_DEVICES], is_shown_whole=True), checks_deadline)
    try:
        steps = checking_steps(card_backends(devices.output))
    except ValueError:  # it failed before the listing
        return [build, devices]
    with ThreadPoolExecutor(len(steps)) as pool:
        checks = list(pool.map(lambda step: run(step, checks_deadline), steps))
    benchmarks = Step("Benchmarks", [sys.executable, "-m", "benchmarks.gpu"], is_shown_whole=True)
    return [build, devices, *checks, run(benchmarks, deadline)]


def summary(outcomes: Sequence[Outcome]) -> str:
    rows = [f"| {x.step.name} | {x.verdict} | {x.seconds:.0f} |" for x in outcomes]
    return "\n".join(["| Step | Verdict | Seconds |", "| --- | --- | --- |", *rows])


def report(outcomes: Sequence[Outcome]) -> str:
    def section(outcome: Outcome) -> str:
        lines = outcome.output.splitlines()
        shown = lines if outcome.step.is_shown_whole else lines[-(3 if outcome.passed else _LINES_OF_A_FAILURE) :]
        return "\n".join([f"## {outcome.step.name}: {outcome.verdict}", "", "```", *shown, "```"])

    return "\n\n".join(["# Shunter on a GPU", summary(outcomes), *map(section, outcomes)]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=...")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--budget", type=float, default=470, help="in seconds; what runs past it is stopped, and fails")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.budget
    if reason := obstacle():
        print(f"test-gpu cannot run: {reason}.", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory() as cache:
        paths = filter(None, [str(_BUILD / "site"), os.environ.get("PYTHONPATH")])
        os.environ.update(PYTHONPATH=os.pathsep.join(paths), SHUNTER_CACHE_DIR=cache)
        outcomes = run_all(deadline, arguments.budget)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    arguments.report.write_text(report(outcomes))
    print(f"{summary(outcomes)}\n\nThe report is {arguments.report}.")
    return int(not all(outcome.passed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
