"""Fused groups are cut to fit a device's limits."""

import numpy as np
import pytest

import shunter
from tests.conformance.test_groups import best, whole
from tests.vulkan.test_limits import LIMITS, subject_on


@pytest.fixture(scope="module")
def limited(device):
    """With small tiles alone, and loops so short that k is cut."""
    limits = {name: value for limit in LIMITS.values() for name, value in limit.items()}
    yield from subject_on(device, limits | {"longest_loop": 8192})


@pytest.fixture(scope="module")
def without_float64(device):
    yield from subject_on(device, {"features": ()})


def test_elementwise_ops_that_count(limited):
    def function(a, b):
        return (a - b.T) * shunter.arange(70 * 130, dtype="float32").reshape((70, 130))

    a, b = whole((70, 130)), whole((130, 70), seed=1)
    expected = (a - b.T) * np.arange(70 * 130, dtype="f4").reshape(70, 130)
    limited.check_group("subtract+multiply", function, (a, b), expected)


def test_more_axes_than_a_kernel_has(limited):
    a, b = whole((2, 3, 4, 5, 3, 2)), whole((2, 3, 5, 4, 3, 2), seed=1).T
    limited.check_group("multiply+subtract", lambda a, b: a * b - a, (a, b), a * b - a)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_fold(limited, axis):
    a, b = whole((70, 130)), whole(130, seed=1)
    limited.check_group("multiply+sum", lambda a, b: shunter.sum(a * b, axis), (a, b), np.sum(a * b, axis))


def test_an_epilogue_waits_for_the_last_part_of_k(limited):
    a, b, bias = whole((40, 200)), whole((200, 130), seed=1), whole((40, 130), seed=2)
    expected = np.maximum(a @ b + bias, 0)
    limited.check_group("matmul+add+relu", lambda a, b, bias: shunter.relu(a @ b + bias), (a, b, bias), expected)


@pytest.mark.parametrize("k", [3, 90])
def test_a_search(limited, k):
    rows, queries = whole((900, 5)), whole((5, 11), seed=1)
    expected = best(rows @ queries, k, axis=0)
    limited.check_group("matmul+topk", lambda a, b: shunter.topk(a @ b, k, axis=0), (rows, queries), *expected)


def test_float64_inside_a_program_is_refused_by_a_device_without_it(without_float64):
    runtime = without_float64.runtime
    with without_float64.using(runtime), pytest.raises(shunter.BackendUnavailableError, match="no float64"):
        runtime.compile(lambda a: a / 3 > 1)(np.arange(5))
