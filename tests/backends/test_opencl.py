from unittest.mock import patch

import pytest

from shunter._backends.drivers import DRIVERS
from tests.drivers import missing

_DEVICE_PROFILE = 0x102E


@pytest.fixture
def handle():
    DRIVERS.open("opencl")
    if not DRIVERS.found["opencl"].devices:
        missing("opencl", "a device")
    return DRIVERS.found["opencl"].devices[0].driver._context.devices[0]


def test_the_uuid_is_asked_of_the_driver(handle):
    """PoCL has no UUID, so another short fact stands in for it."""
    from shunter._backends import opencl

    with patch.object(opencl, "_DEVICE_UUID_KHR", _DEVICE_PROFILE):
        assert bytes.fromhex(opencl._uuid(handle)) == b"FULL_PROFILE\0\0\0\0"
    with patch.object(opencl, "_DEVICE_UUID_KHR", 0):
        assert opencl._uuid(handle) == ""
