import subprocess
import sys
from pathlib import Path


def test_scikit_learn_and_scipy_take_and_return_tensors_and_agree_with_numpy():
    command = [sys.executable, "-W", "error::UserWarning", Path(__file__).with_name("libraries.py"), "auto", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "zscore float32 cpu" in done.stdout
