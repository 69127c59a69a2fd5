import pytest

import shunter


@pytest.fixture(scope="session")
def rt():
    with shunter.Runtime(backend="cpu", tuning="off", threads=2) as runtime:
        yield runtime
