"""Compiles kernels for an AMD card with Mesa's RADV, on its null device. The driver reads its settings once, so this
runs as a process of its own."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.drivers import missing

_NO_DRIVER = 77


def statistics_of(specs):
    """For each, the compiler's figures by name, such as "Spilled VGPRs"."""
    settings = {"RADV_FORCE_FAMILY": "navi21", "RADV_DEBUG": "shaderstats,nocache", "VK_INSTANCE_LAYERS": ""}
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps(specs),
        capture_output=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        check=False,
    )
    if done.returncode == _NO_DRIVER:
        missing("vulkan", "Mesa's RADV")
    assert done.returncode == 0, (done.returncode, done.stderr.decode()[-500:])
    _, *reports = done.stderr.decode().split("*** SHADER STATS ***")
    assert len(reports) == len(specs)
    return [{name: int(x) for name, x in re.findall(r"^([\w -]+): (\d+)$", each, re.MULTILINE)} for each in reports]


def _compile(specs):
    try:
        from shunter._backends.vulkan.instance import Instance
        from shunter._backends.vulkan.layouts import Layouts
        from shunter._backends.vulkan.physical import PhysicalDevice
        from shunter._backends.vulkan.pipelines import Pipelines
    except (ImportError, OSError):
        sys.exit(_NO_DRIVER)
    instance = Instance()
    devices = [PhysicalDevice(instance, handle) for handle in instance.physical_devices()]
    physical = next((device for device in devices if "navi21" in device.name.lower()), None)
    if not physical:
        sys.exit(_NO_DRIVER)
    device = physical.open()
    # The null device has no memory, and nothing is launched.
    pipelines = Pipelines(physical, device, Layouts(device, SimpleNamespace(allocate_uniform=lambda size: object())))
    for spec in specs:
        pipelines.build(spec, SimpleNamespace(load=lambda recipe: None, store=lambda recipe, code: None))


if __name__ == "__main__":
    _compile(pickle.load(sys.stdin.buffer))
