"""`make test-gpu`: builds Shunter, checks and times it on a real card, and prints one report. It downloads nothing.

It fails for a wrong answer, or if nothing could be built. Whatever else goes amiss is only reported.
"""

import argparse
import importlib.util
import json
import os
import re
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
NEEDED = ("pip", "scikit_build_core", "nanobind", "numpy", "threadpoolctl", "cupy")
PASSED, WRONG, BROKE, OUT_OF_TIME, NOT_RUN = "passed", "WRONG", "BROKE", "OUT OF TIME", "NOT RUN"
_LISTING_SECONDS, _DEVICE_CHECK_SECONDS = 45, 70
_BENCHMARKS_SHARE = 0.5  # of the time that is left by then. The tests get the rest
_LAST_CASE_SECONDS = 15  # that the benchmarks keep back for the case in hand
_GRACE_SECONDS = 5  # in which a step that is interrupted may say what it has found
_LINES_OF_A_FAILURE, _LONGEST_LINE = 40, 240
_PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_FOR_TESTS = ("pytest", "hypothesis", "scipy")
# An error of the API fails a test anyway, unless it is a library's own probe of the driver.
_SANITIZER = (
    "compute-sanitizer",
    "--error-exitcode=9",
    "--target-processes=application-only",
    "--report-api-errors=no",
)
# A wrong answer is told by the output, since a step that crashes later or runs out of time has no status that says so.
_SAYS_WRONG = r"\bWRONG\b"
_FAILED_TEST = r"^FAILED |^[.sxXE]*F[.sxXEF]*( +\[ *\d+%\])?$"
_SANITIZER_FINDING = r"========= (Invalid |Error: Race |Barrier error)"
_SANITIZER_REFUSAL = r"========= .*Device not supported"
_COUNT_CARDS = "import cupy; assert cupy.cuda.runtime.getDeviceCount(), 'CUDA shows no device'"
LIST_DEVICES = "import json, shunter; print(json.dumps(shunter.Runtime().devices(), indent=1))"
# What `shunter devices --check` runs. The command itself needs packages that a bare host lacks.
CHECK_DEVICES = """
import shunter
from shunter.serving.device_check.report import check_devices
check_devices(shunter.Runtime(tuning="frozen"), f"shunter {shunter.__version__}", None, print)
"""


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    wrong_answer: str | None = None  # a pattern for its output
    needs: Sequence[str] = ()  # packages
    is_shown_whole: bool = False


@dataclass(frozen=True)
class Outcome:
    step: Step
    verdict: str
    seconds: float
    output: str

    @property
    def passed(self) -> bool:
        return self.verdict == PASSED


def run(step: Step, deadline: float) -> Outcome:
    start = time.monotonic()
    if not shutil.which(step.command[0]):
        return Outcome(step, NOT_RUN, 0, f"{step.command[0]} is not on the PATH")
    if missing := _missing(step.needs):
        return Outcome(step, NOT_RUN, 0, missing)
    if start >= deadline:
        return Outcome(step, OUT_OF_TIME, 0, "no time was left to start it")
    verdict, output = _run_until(step.command, deadline)
    if re.search(_SANITIZER_REFUSAL, output):
        verdict = NOT_RUN  # and every test under it has failed
    elif step.wrong_answer and re.search(step.wrong_answer, output, re.MULTILINE):
        verdict = WRONG
    seconds = time.monotonic() - start
    print(f"{step.name}: {verdict}, in {seconds:.0f} s", file=sys.stderr, flush=True)
    return Outcome(step, verdict, seconds, output)


def _run_until(command: Sequence[str], deadline: float) -> tuple[str, str]:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            verdict = BROKE if process.wait(max(0, deadline - time.monotonic())) else PASSED
        except subprocess.TimeoutExpired:
            verdict = OUT_OF_TIME
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(_GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):  # with its workers, which would keep the card busy
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return verdict, log.read().strip()


def _missing(packages: Sequence[str]) -> str | None:
    names = [name for name in packages if not importlib.util.find_spec(name)]
    return f"{sys.executable} lacks {', '.join(names)}" if names else None


def obstacle() -> str | None:
    """Why there is no point in building."""
    if missing := _missing(NEEDED):
        return f"{missing}; install what is missing, or give PYTHON=path"
    verdict, output = _run_until([sys.executable, "-c", _COUNT_CARDS], time.monotonic() + 60)
    if verdict != PASSED:
        reason = (output or verdict).splitlines()[-1]
        return f"it needs an NVIDIA card, and CuPy finds none ({reason}); without one, use `make test-shim`"
    return None


def build_step() -> Step:
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    places = ["--upgrade", f"--target={_BUILD / 'site'}", f"--config-settings=build-dir={_BUILD}/{{wheel_tag}}"]
    return Step("Build", [sys.executable, "-m", "pip", "install", *offline, *places, "."])


def testing_steps(backends: Sequence[str]) -> list[Step]:
    """Nothing here is timed, so they can share the card."""
    workers = ["-n", str(min(8, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    on_any_device = ["tests/backends/test_op_table.py", "tests/backends/test_real_devices.py"]
    known_cases = "tests/conformance/test_known_cases.py"

    def tested(name: str, *arguments: str) -> Step:
        return Step(name, [*_PYTEST, *arguments], _FAILED_TEST, _FOR_TESTS)

    def sanitized(tool: str, what: str, *arguments: str) -> Step:
        command = [*_SANITIZER, f"--tool={tool}", *_PYTEST, *arguments]
        return Step(f"{tool}, on {what}", command, f"{_FAILED_TEST}|{_SANITIZER_FINDING}", _FOR_TESTS)

    return [
        tested("Conformance", *workers, "tests/conformance", f"--backends={','.join(backends)}"),
        tested("The op table, transfers, threads and trials", *on_any_device, "-k", "cuda"),
        sanitized("memcheck", "a sample of the suite", "tests/conformance", "--backends=cuda:0/*", "--sample=12"),
        *(
            sanitized(tool, "the known cases", known_cases, "--backends=cuda:0/tiled,cuda:0/wmma")
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
    ]


def card_backends(listing: str) -> list[str]:
    """On the first card of each API. Drivers may print around the JSON."""
    try:
        found, _ = json.JSONDecoder().raw_decode(listing, listing.index('{\n "devices"'))
    except ValueError:
        return []
    cards = [x for x in found["devices"] if x["kind"] in ("discrete", "integrated") and x["id"].endswith(":0")]
    return [name for card in cards for name in card["backends"]]


def run_all(deadline: float) -> list[Outcome]:
    """In the order of the report, which ends with what matters most. The steps that are timed have the card alone."""

    def within(seconds: float) -> float:
        return min(deadline, time.monotonic() + seconds)

    build = run(build_step(), deadline)
    if not build.passed:
        return [build]
    devices = run(Step("Devices", [sys.executable, "-c", LIST_DEVICES]), within(_LISTING_SECONDS))
    if not (backends := card_backends(devices.output)):
        verdict = BROKE if devices.passed else devices.verdict
        return [build, Outcome(devices.step, verdict, devices.seconds, f"{devices.output}\nShunter shows no card.")]
    check_step = Step("shunter devices --check", [sys.executable, "-c", CHECK_DEVICES], _SAYS_WRONG, (), True)
    check = run(check_step, within(_DEVICE_CHECK_SECONDS))
    seconds = _BENCHMARKS_SHARE * (deadline - time.monotonic())
    command = [sys.executable, "-m", "benchmarks.gpu", f"--seconds={seconds - _LAST_CASE_SECONDS:.0f}"]
    benchmarks = run(Step("Benchmarks", command, _SAYS_WRONG, ("scipy",), True), within(seconds))
    steps = testing_steps(backends)
    with ThreadPoolExecutor(len(steps)) as pool:
        tests = list(pool.map(lambda step: run(step, deadline), steps))
    return [build, devices, *tests, check, benchmarks]


def has_failed(outcomes: Sequence[Outcome]) -> bool:
    return not outcomes[0].passed or any(outcome.verdict == WRONG for outcome in outcomes)


def _conclusion(outcomes: Sequence[Outcome]) -> str:
    if not outcomes[0].passed:
        return "FAILED: Shunter was not built."
    if wrong := [outcome.step.name for outcome in outcomes if outcome.verdict == WRONG]:
        return f"FAILED: there are wrong answers in: {'; '.join(wrong)}."
    if unfinished := [outcome.step.name for outcome in outcomes if not outcome.passed]:
        return f"No wrong answer was seen, but these did not run to their end: {'; '.join(unfinished)}."
    return "Every step ran, and every answer was right."


def report(outcomes: Sequence[Outcome]) -> str:
    """A terminal may keep only the end of it, so wrong answers and the summary come last."""

    def section(outcome: Outcome) -> str:
        lines = outcome.output.splitlines()
        if not outcome.step.is_shown_whole:
            count = 3 if outcome.passed else _LINES_OF_A_FAILURE
            lines = [line[:_LONGEST_LINE] for line in lines[-count:]]
        return "\n".join([f"## {outcome.step.name}: {outcome.verdict}", "", "```", *lines, "```"])

    sections = map(section, sorted(outcomes, key=lambda outcome: outcome.verdict == WRONG))
    rows = [f"| {x.step.name} | {x.verdict} | {x.seconds:.0f} |" for x in outcomes]
    summary = "\n".join(["## Summary", "", "| Step | Verdict | Seconds |", "| --- | --- | --- |", *rows])
    return "\n\n".join(["# Shunter on a GPU", *sections, summary, _conclusion(outcomes)]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=...")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--budget", type=float, default=460, help="in seconds; what runs past it is stopped")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.budget
    if reason := obstacle():
        print(f"test-gpu cannot run: {reason}.", file=sys.stderr)
        return 1
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        paths = filter(None, [str(_BUILD / "site"), os.environ.get("PYTHONPATH")])
        os.environ.update(PYTHONPATH=os.pathsep.join(paths), SHUNTER_CACHE_DIR=cache)
        outcomes = run_all(deadline)
    text = report(outcomes)
    print(text, flush=True)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    arguments.report.write_text(text)
    print(f"This report is in {arguments.report}.")
    return int(has_failed(outcomes))


if __name__ == "__main__":
    sys.exit(main())
