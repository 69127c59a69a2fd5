import pytest

import shunter


@pytest.fixture
def rt():
    with shunter.Runtime(tuning="frozen") as runtime:
        yield runtime
