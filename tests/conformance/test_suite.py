"""The suite itself: nothing is left out of it, and it can fail."""

import numpy as np
import pytest

from shunter._backends.drivers import DRIVERS
from shunter._ops import OPS
from tests.conformance.operands import values
from tests.conformance.reference import REFERENCES
from tests.conformance.subject import Subject
from tests.drivers import missing
from tests.vulkan import validation


def test_every_op_has_a_reference():
    assert REFERENCES.keys() == OPS.keys()


@pytest.mark.parametrize("api", ["vulkan", "opencl"])
def test_the_suite_has_a_device_of(api):
    DRIVERS.open(api)
    if not DRIVERS.found[api].devices:
        missing(api, f"a device {DRIVERS.found[api].unavailable}")
    if api == "vulkan" and not validation.is_on():
        missing(api, validation.LAYER)
    assert not any(device.failure for device in DRIVERS.found[api].devices)


@pytest.mark.parametrize(
    ("dtype", "right", "wrong"),
    [("float16", 0, 1e-3), ("float32", 1e-5, 1.2e-5), ("float64", 1e-13, 1.2e-13)],
)
def test_the_tolerances_are_the_promised_ones(dtype, right, wrong):
    expected = REFERENCES["exp"](np.zeros(1, dtype))
    assert expected.fault_in(np.array([1 + right], dtype)) is None
    for value in (1 + wrong, np.nan, np.inf):
        assert expected.fault_in(np.array([value], dtype))


def test_variants_are_forced_whatever_their_estimates(setups):
    scalar = Subject("cpu/scalar", setups)
    for m, n in ((3, 70), (70, 3)):
        for order in "CF":
            scalar.check("matmul", values((m, 70)).copy(order), values((70, n)).copy(order))
    methods = {"tiles", "packed", "direct", "stream", "dots", "stream-transposed", "dots-transposed"}
    run = {(name.split()[0], name.split()[-1]) for name in scalar.variants_run}
    assert run >= {(method, f"threads={threads}") for method in methods for threads in (1, 3, 5)}
