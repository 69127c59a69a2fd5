"""`make test-gpu`, as far as it goes without a card."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from scripts import check_on_gpu
from scripts.check_on_gpu import BROKE, NOT_RUN, OUT_OF_TIME, PASSED, ROOT, WRONG, Outcome, Step, run
from tests.cuda import shim
from tests.cuda.shim.machine import Machine

_ON_A_BARE_HOST = """
import sys
absent = "fastapi pydantic starlette uvicorn platformdirs xxhash cpuinfo vulkan pyopencl huggingface_hub transformers"
sys.modules.update(dict.fromkeys(absent.split()))
"""
_WITH_A_SIMULATED_CARD = """
from shunter._backends.drivers import DRIVERS
from tests.simulated import Machine
machine = Machine()
machine.add(memory=1 << 22, wrong=lambda call: call.op.name == "{wrong_op}")
DRIVERS.found, DRIVERS.might_have_gpu = machine.found, True
"""
CONFORMANCE, *_, SANITIZED = check_on_gpu.testing_steps(shim.BACKENDS)


@pytest.fixture(scope="module")
def found():
    with shim.runtime_on(shim.open_shim(Machine())) as rt:
        return rt.devices()


def python(name, script, **more):
    return Step(name, [sys.executable, "-c", script], **more)


def later():
    return time.monotonic() + 120


@pytest.fixture
def main(found, monkeypatch, tmp_path, capsys):
    """Runs the program, with these verdicts and outputs of its steps. Gives its status, its output and the steps."""

    def pretended(verdicts=(), outputs=()):
        steps = {}
        outputs = {"Devices": f"a driver's noise\n{json.dumps(found, indent=1)}\nmore"} | dict(outputs)

        def pretend(step, deadline):
            steps[step.name] = step, deadline - time.monotonic()
            return Outcome(step, dict(verdicts).get(step.name, PASSED), 1, outputs.get(step.name, ""))

        with monkeypatch.context() as patch:
            patch.setattr(check_on_gpu, "obstacle", lambda: None)
            patch.setattr(check_on_gpu, "run", pretend)
            patch.setattr(os, "environ", dict(os.environ))
            patch.setattr(sys, "argv", ["", f"--report={tmp_path / 'report.md'}"])
            return check_on_gpu.main(), capsys.readouterr().out, steps

    return pretended


def test_without_a_card_it_fails_and_says_why(real_cupy, tmp_path):
    command = [sys.executable, check_on_gpu.__file__, f"--report={tmp_path / 'report.md'}"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert (done.returncode, "needs an NVIDIA card" in done.stderr) == (1, True), done.stderr


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(check_on_gpu, "NEEDED", ("numpy", "no_such_package"))
    assert "lacks no_such_package;" in check_on_gpu.obstacle()


def test_a_step_that_breaks_hangs_or_has_no_tool_does_not_pass():
    outcomes = [
        run(python("hangs", "import time; time.sleep(60)"), time.monotonic() + 0.2),
        run(python("is late", "print('all well')"), time.monotonic()),
        run(python("works", "print('all well')"), later()),
        run(python("breaks", "raise SystemExit('the cause')"), later()),
        run(Step("lacks a tool", ["no-such-tool"]), later()),
        run(python("lacks a package", "", needs=["no_such_package"]), later()),
    ]
    assert [outcome.verdict for outcome in outcomes] == [OUT_OF_TIME, OUT_OF_TIME, PASSED, BROKE, NOT_RUN, NOT_RUN]
    parts = ("| breaks | BROKE |", "the cause", "no-such-tool", "no_such_package")
    assert all(part in check_on_gpu.report(outcomes) for part in parts)


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ("pass", "pass", PASSED),
        ("pass", "assert 1 == 2", WRONG),
        ("pass", "time.sleep(60)", OUT_OF_TIME),
        ("assert 1 == 2", "time.sleep(60)", WRONG),
        ("assert 1 == 2", "os._exit(3)", WRONG),
    ],
)
def test_a_failed_test_counts_even_if_its_step_does_not_finish(tmp_path, first, second, verdict):
    file = tmp_path / "test_two.py"
    file.write_text(f"import os, time\ndef test_first(): {first}\ndef test_second(): {second}\n")
    pytest_command = CONFORMANCE.command[: CONFORMANCE.command.index("no:cacheprovider") + 1]
    step = replace(CONFORMANCE, command=[*pytest_command, "--disable-plugin-autoload", f"--rootdir={tmp_path}", file])
    assert run(step, time.monotonic() + 4 if "sleep" in second else later()).verdict == verdict


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("========= COMPUTE-SANITIZER\n....\n========= ERROR SUMMARY: 0 errors", PASSED),
        ("..========= Invalid __global__ write of size 4 bytes", WRONG),
        ("========= Error: Race reported between Write access at run+0x70", WRONG),
        ("========= Error: Device not supported. Please refer to the documentation\nFFFF", NOT_RUN),
    ],
)
def test_a_sanitizer_that_refuses_the_card_is_a_missing_tool(output, verdict):
    assert run(replace(SANITIZED, command=[sys.executable, "-c", f"print({output!r})"]), later()).verdict == verdict


@pytest.mark.parametrize(
    ("verdicts", "status", "steps_run", "conclusion"),
    [
        ({}, 0, 10, "Every step ran"),
        ({"Build": BROKE}, 1, 1, "FAILED: Shunter was not built"),
        ({"Conformance": WRONG}, 1, 10, "FAILED: there are wrong answers in: Conformance."),
        ({"Benchmarks": WRONG}, 1, 10, "FAILED: there are wrong answers in: Benchmarks."),
        ({"Conformance": OUT_OF_TIME, SANITIZED.name: NOT_RUN, "Benchmarks": BROKE}, 0, 10, "did not run to their end"),
    ],
)
def test_it_prints_every_step_and_fails_only_for_a_wrong_answer_or_no_build(
    main, tmp_path, verdicts, status, steps_run, conclusion
):
    returned, printed, steps = main(verdicts)
    written = (tmp_path / "report.md").read_text()
    assert (returned, len(steps), written.count("\n## ") - 1) == (status, steps_run, steps_run)
    assert (written in printed, conclusion in written.splitlines()[-1]) == (True, True)
    assert max(seconds for _, seconds in steps.values()) < 8 * 60 - 10
    assert steps_run == 1 or f"--backends={','.join(shim.BACKENDS)}" in steps["Conformance"][0].command


def test_a_card_that_shunter_does_not_show_is_reported(main):
    _, printed, steps = main(outputs={"Devices": "Segmentation fault"})
    assert (list(steps), "Shunter shows no card" in printed) == (["Build", "Devices"], True)


def test_what_matters_most_is_at_the_end(main):
    noise = "\n".join(["noise " * 100] * 1000)
    outputs = {"Conformance": noise, "Benchmarks": "the times", SANITIZED.name: "the race"}
    _, printed, _ = main({"Conformance": OUT_OF_TIME, SANITIZED.name: WRONG}, outputs)
    places = [printed.rindex(part) for part in ("noise", "the times", "the race", "## Summary")]
    assert places == sorted(places)


@pytest.mark.parametrize(("wrong_op", "verdict"), [("none", PASSED), ("softmax", WRONG)])
def test_the_listing_and_the_device_check_run_on_a_bare_host(main, wrong_op, verdict):
    _, _, steps = main()

    def on_a_bare_host(name):
        step, _ = steps[name]
        script = _ON_A_BARE_HOST + _WITH_A_SIMULATED_CARD.format(wrong_op=wrong_op) + step.command[-1]
        return run(replace(step, command=[*step.command[:-1], script]), later())

    assert check_on_gpu.card_backends(on_a_bare_host("Devices").output) == ["cuda:0/simulated"]
    check = on_a_bare_host("shunter devices --check")
    assert (check.verdict, " right, " in check.output) == (verdict, True), check.output


def test_the_benchmarks_model_is_built_on_a_bare_host():
    script = "import shunter, benchmarks.gpu, benchmarks.gpu_minilm as m; m.in_shunter(shunter.Runtime())([[1]], [[1]])"
    outcome = run(python("model", _ON_A_BARE_HOST + script), later())
    assert outcome.passed, outcome.output


def test_its_tests_are_found_on_a_bare_host():
    commands = [step.command for step in check_on_gpu.testing_steps(shim.BACKENDS)]
    only_collect = ["--cuda-shim", "--collect-only", "--disable-plugin-autoload"]
    script = f"{_ON_A_BARE_HOST}import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    for arguments in {tuple(command[command.index("pytest") + 1 :]) for command in commands}:
        done = subprocess.run([sys.executable, "-c", script, *arguments, *only_collect], cwd=ROOT, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
