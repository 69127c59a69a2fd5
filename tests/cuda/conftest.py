import importlib.util

import pytest

from tests.drivers import missing


@pytest.fixture(scope="session")
def real_cupy():
    if not importlib.util.find_spec("cupy"):
        missing("cuda", "CuPy")
    return importlib.import_module("cupy")
