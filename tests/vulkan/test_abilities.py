"""lavapipe shuffles among eight threads and converts float16 in software. Here it stands in for devices that differ."""

from unittest.mock import patch

import numpy as np
import pytest

from shunter._backends.gpu.device import GpuDevice
from shunter._backends.interface import Card
from shunter._backends.vulkan import open_drivers
from shunter._backends.vulkan.abilities import Abilities
from tests.conformance.operands import values
from tests.conformance.test_layers import qkv, unit
from tests.vulkan.test_limits import subject_on


@pytest.fixture(scope="module", params=[Abilities(1, False), Abilities(4, True)], ids=str)
def subject(request, device):
    (driver,) = (x for x in open_drivers() if getattr(x, "info", None) == device.info)
    with patch("shunter._backends.vulkan.physical.PhysicalDevice.abilities", lambda self: request.param):
        yield from subject_on(GpuDevice(device.id, driver, Card(1 << 30)), {})


def test_what_lavapipe_itself_has(device):
    from shunter._backends.vulkan.instance import Instance
    from shunter._backends.vulkan.physical import PhysicalDevice

    instance = Instance()
    (physical,) = (
        x for x in (PhysicalDevice(instance, h) for h in instance.physical_devices()) if "llvmpipe" in x.name
    )
    assert physical.abilities().subgroup == device.info.warp_size > 1


def test_lanes_are_joined(subject):
    for axis in (0, 1):
        subject.check("sum", values((20, 1100), "float32"), axis=axis)
        subject.check("max", values((20, 70), "int64"), axis=axis)
    subject.check("matmul", unit((2, 300)), unit((300, 40)))
    subject.check("matmul", unit((2, 300)), unit((40, 300)).T)
    subject.check("attention", *qkv((), 3, 70, 16))


def test_halves_are_converted(subject):
    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16)
    subject.check("astype", np.stack([halves, -halves]), dtype="float32")
    subject.check("astype", np.stack([halves, -halves]).astype("float32"), dtype="float16")
