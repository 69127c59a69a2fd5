"""What the images rely on, as far as it can be tried without building one. docker/check.sh tries the rest."""

import platform
import subprocess
import sys

import pytest

import shunter
from docker import check_kernels


def test_the_kernel_check_runs_every_set_that_this_processor_can(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["check_kernels.py", ""])
    check_kernels.main()
    verdicts = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    with shunter.Runtime() as rt:
        ours = {name for name in rt.backends() if name.startswith("cpu/")} - {"cpu/blas"}
    assert {name for name, verdict in verdicts.items() if verdict == "right"} == ours


def test_the_kernel_check_fails_for_a_missing_set_and_for_a_wrong_answer(monkeypatch):
    absent = "cpu/neon" if platform.machine() == "x86_64" else "cpu/avx2"
    with shunter.Runtime() as rt:
        with pytest.raises(SystemExit, match=f"{absent} is not installed"):
            check_kernels.check(rt, absent)
        monkeypatch.setattr(shunter, "exp", shunter.expm1)
        with pytest.raises(SystemExit, match="cpu/scalar: exp is wrong"):
            check_kernels.check(rt, "cpu/scalar")


def test_a_plot_without_matplotlib_names_the_extra(tmp_path):
    without = "import sys; sys.modules['matplotlib'] = None; from shunter_service.cli import main; main()"
    command = [sys.executable, "-c", without, "bench", "--op", "add", "--size", "8", "--plot", "plot.png"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "shunter[plot]" in done.stderr
    assert "Traceback" not in done.stderr
