import os

import pytest

import shunter
from tests.cuda import shim
from tests.cuda.shim.machine import Machine
from tests.drivers import missing


@pytest.fixture(scope="module", params=["cuda", "vulkan", "opencl"])
def device(request):
    """What `devices()` says of an API's first device."""
    return _first_device(request.param)


@pytest.fixture(params=["cuda on the shim", "vulkan", "opencl"])
def gpu_runtime(request):
    """Pinned to our own kernels. It keeps none on disk, since PoCL compiles again to give one."""
    options = {"tuning": "frozen", "cache_dir": os.devnull}
    if request.param == "cuda on the shim":
        runtime = shim.runtime_on(shim.open_shim(Machine()), backend="cuda:0/tiled", **options)
    else:
        runtime = shunter.Runtime(backend=f"{_first_device(request.param)['id']}/tiled", **options)
    with runtime:
        yield runtime


def _first_device(api):
    with shunter.Runtime() as rt:
        report = rt.devices()
    for device in report["devices"]:
        if device["id"] == f"{api}:0":
            return device
    if api == "cuda":
        pytest.skip("CUDA has no software device; tests/cuda runs it on a shim")
    return missing(api, f"a device {[entry for entry in report['unavailable'] if entry['api'] == api]}")
