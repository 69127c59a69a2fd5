"""`make test-gpu` and the GPU benchmarks, as far as they go without a card."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from benchmarks import gpu
from benchmarks.race import Race
from scripts import check_on_gpu
from scripts.check_on_gpu import ROOT, Outcome, Step, run
from tests.cuda import shim
from tests.cuda.shim.contenders import make_contender_on_the_shim
from tests.cuda.shim.machine import Machine

_WITHOUT_THE_SERVICE = """
import sys, pytest
absent = "fastapi pydantic starlette uvicorn platformdirs xxhash cpuinfo vulkan pyopencl"
sys.modules.update(dict.fromkeys(absent.split()))
import benchmarks.gpu
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def found():
    with shim.runtime_on(shim.open_shim(Machine())) as rt:
        return rt.devices()


def python(name, script):
    return Step(name, [sys.executable, "-c", script])


def test_without_a_card_it_fails_and_says_why(real_cupy, tmp_path):
    command = [sys.executable, check_on_gpu.__file__, f"--report={tmp_path / 'report.md'}"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert (done.returncode, "needs an NVIDIA card" in done.stderr) == (1, True), done.stderr


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(check_on_gpu, "NEEDED", ("numpy", "no_such_package"))
    assert "lacks no_such_package;" in check_on_gpu.obstacle()


def test_a_step_that_fails_hangs_or_has_no_tool_does_not_pass():
    soon, later = time.monotonic() + 0.2, time.monotonic() + 60
    outcomes = [
        run(python("hangs", "import time; time.sleep(60)"), soon),
        run(python("works", "print('all well')"), later),
        run(python("breaks", "raise SystemExit('the cause')"), later),
        run(Step("lacks", ["no-such-tool"]), later),
    ]
    assert [outcome.verdict for outcome in outcomes] == ["OUT OF TIME", "passed", "FAILED", "NOT RUN"]
    assert all(part in check_on_gpu.report(outcomes) for part in ("| breaks | FAILED |", "the cause", "no-such-tool"))


@pytest.mark.parametrize(("failing", "steps_run"), [(None, 9), ("Build", 1), ("Conformance", 9)])
def test_one_report_has_every_step_and_any_failure_fails_the_run(found, monkeypatch, tmp_path, failing, steps_run):
    commands = {}

    def pretend(step, deadline):
        commands[step.name] = step.command
        output = f"a driver's noise\n{json.dumps(found, indent=1)}\nmore" if step.name == "Devices" else ""
        return Outcome(step, "FAILED" if step.name == failing else "passed", 1, output)

    monkeypatch.setattr(check_on_gpu, "obstacle", lambda: None)
    monkeypatch.setattr(check_on_gpu, "run", pretend)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["", f"--report={tmp_path / 'report.md'}"])
    assert check_on_gpu.main() == bool(failing)
    assert (tmp_path / "report.md").read_text().count("\n## ") == len(commands) == steps_run
    assert failing == "Build" or f"--backends={','.join(shim.BACKENDS)}" in commands["Conformance"]


def test_its_tests_are_found_without_the_services_packages():
    commands = [step.command for step in check_on_gpu.checking_steps(shim.BACKENDS)]
    only_collect = ["--cuda-shim", "--collect-only", "--disable-plugin-autoload"]
    for arguments in {tuple(command[command.index("pytest") + 1 :]) for command in commands}:
        command = [sys.executable, "-c", _WITHOUT_THE_SERVICE, *arguments, *only_collect]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_benchmarks_run_on_the_shim(found, capsys):
    backends = gpu.gpu_backends(found["devices"])
    with closing(Race(1, 1, make_contender_on_the_shim)) as race:
        comparisons = [
            *gpu.compare_kernels(race, backends, 16),
            *gpu.compare_resident(race, ["cupy"], [16]),
            *gpu.compare_from_host(race, backends, [16]),
        ]
    assert [(x.case.group, x.name.split()[0], x.target) for x in comparisons] == [
        ("resident", "cuda:0/tiled", 0.75),
        ("resident", "cuda:0/cublas", None),
        ("resident", "auto", 0.95),
        ("from the host", "auto", 1 / 1.05),
    ]
    gpu.print_as_they_come(comparisons)
    assert [line.count("|") for line in capsys.readouterr().out.splitlines()] == [11] * 6


@pytest.mark.parametrize(("auto", "met"), [(1.04, True), (1.06, False)])
def test_auto_is_held_to_the_best_choice_and_a_hopeless_cpu_is_dropped(auto, met):
    times, raced = {"cpu/avx2": 4, "cpu/blas": 2, "cuda:0/tiled": 9, "cuda:0/cublas": 1}, []
    race = SimpleNamespace(run=lambda case, names: raced.append(names) or (times | {"auto": auto}, "cuda:0/cublas"))
    assert gpu.print_as_they_come(gpu.compare_from_host(race, list(times), [16, 32])) == met
    assert set(raced[0]) - set(raced[1]) == {"cpu/avx2"}
