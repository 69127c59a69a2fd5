import pytest

import shunter


@pytest.fixture
def rt():
    with shunter.Runtime(backend="cpu", tuning="off") as runtime:
        yield runtime
