import importlib
import importlib.util

import pytest

import shunter
from tests.drivers import missing


@pytest.fixture
def rt():
    with shunter.Runtime(tuning="frozen") as runtime:
        yield runtime


@pytest.fixture(scope="session")
def torch():
    if not importlib.util.find_spec("torch"):
        missing("torch", "PyTorch")
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def cl():
    with shunter.Runtime() as runtime:
        if "opencl:0/tiled" not in runtime.backends():
            missing("opencl", "a device")
    return importlib.import_module("pyopencl")
