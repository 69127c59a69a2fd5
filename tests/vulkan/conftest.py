import pytest

import shunter
from shunter._backends.drivers import DRIVERS
from tests.drivers import missing
from tests.vulkan import validation


@pytest.fixture(scope="session")
def device():
    """lavapipe, whose limits these tests know."""
    DRIVERS.open("vulkan")
    found = DRIVERS.found["vulkan"]
    lavapipes = [device for device in found.devices if "llvmpipe" in device.info.name]
    if not lavapipes:
        missing("vulkan", f"lavapipe {found.unavailable}")
    if not validation.is_on():
        missing("vulkan", validation.LAYER)
    return lavapipes[0]


@pytest.fixture
def rt(device):
    with shunter.Runtime(backend=device.id, tuning="frozen") as runtime:
        yield runtime
