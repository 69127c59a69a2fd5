import pytest

import shunter


@pytest.fixture
def rt():
    with shunter.Runtime(tuning="frozen", backend="cpu") as runtime:
        yield runtime
