"""`make serve` installs the extras for the GPUs that it finds."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DRIVER_13 = "| NVIDIA-SMI 580.65   Driver Version: 580.65   CUDA Version: 13.0 |"
DRIVER_12 = "| NVIDIA-SMI 535.1    Driver Version: 535.1    CUDA Version: 12.2 |"


@pytest.mark.parametrize(
    ("banner", "capabilities", "files", "extras"),
    [
        ("", "", ["etc/OpenCL/vendors/pocl.icd"], []),
        (DRIVER_13, "7.5\n12.0", [], ["cuda13", "vulkan"]),
        (DRIVER_13, "9.0\n7.0", [], ["cuda12", "vulkan"]),
        (DRIVER_13, "6.1", [], ["cuda12", "vulkan"]),
        (DRIVER_12, "9.0", [], ["cuda12", "vulkan"]),
        ("", "", ["dev/dri/renderD128", "etc/OpenCL/vendors/amd.icd"], ["vulkan", "opencl"]),
    ],
)
def test_extras_follow_the_cards(tmp_path, banner, capabilities, files, extras):
    nvidia_smi = f"#!/bin/sh\nif [ $# = 0 ]; then echo '{banner}'; else echo '{capabilities}'; fi\n"
    for name in [*files, "nvidia-smi"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(nvidia_smi)
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert (
        subprocess.check_output([ROOT / "scripts/gpu-extras.sh", tmp_path], env=environment, text=True).split()
        == extras
    )
    assert (
        set(extras) <= tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    )
