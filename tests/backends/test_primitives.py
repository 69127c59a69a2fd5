"""On each GPU API: what the conformance suite cannot see of writes in place, and of our own arithmetic."""

import numpy as np
import pytest

import shunter
from tests.conformance.operands import values


def test_writes_in_place_follow_the_strides_of_their_target(gpu_runtime):
    array, indices, given = values((6, 8), "int16"), np.array([2, -1, 2]), values((3, 4), "int16", seed=1)
    x = gpu_runtime.tensor(array, "int16") + 0
    for target, rows in ((array, given), (x, gpu_runtime.tensor(given, "int16"))):
        target[::-2, 1::2] = rows[0]
        target[::-1, ::2][indices] = rows
    assert "cpu" not in x.location
    np.testing.assert_array_equal(x.numpy(), array, strict=True)


def test_a_write_with_a_bad_index_changes_nothing(gpu_runtime):
    x, indices = gpu_runtime.zeros(9) + 1, np.arange(700) % 9
    indices[-1] = 9
    with pytest.raises(IndexError, match="index 9 is out of range"):
        x[gpu_runtime.tensor(indices)] = 2
    np.testing.assert_array_equal(x.numpy(), np.ones(9))


def test_a_program_knows_the_sign_of_a_widened_integer(gpu_runtime):
    """lavapipe 22 miscompiles one way of asking for it."""
    a, b = np.int32([-7, 7, -(2**31), 0, -3]), np.int64([2, -2, -1, 5, 2**40])
    result = gpu_runtime.compile(lambda a, b: abs(a.astype("int64")) + shunter.relu(a.astype("int64")) + a // b)(a, b)
    np.testing.assert_array_equal(result.numpy(), np.abs(a.astype("int64")) + np.maximum(a, 0) + a // b)
    with pytest.raises(shunter.DTypeError, match="negative powers"):
        gpu_runtime.compile(lambda a, b: b**a + 1)(a, b).numpy()


@pytest.mark.parametrize(("dtype", "bits"), [("float32", "int32"), ("float64", "int64")])
def test_remainders_are_exact_however_far_apart_the_sizes_are(gpu_runtime, dtype, bits):
    a, b = (values(4000, bits, seed=seed).view(dtype) for seed in (0, 1))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(shunter.remainder(gpu_runtime.tensor(a), b).numpy(), a % b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sines_keep_their_digits_near_their_zeros(gpu_runtime, dtype):
    x = (np.pi / 2 * np.concatenate([np.arange(1, 500), 3.0 ** np.arange(70)])).astype(dtype)
    for op in ("sin", "cos"):
        got, wanted = getattr(shunter, op)(gpu_runtime.tensor(x)).numpy(), getattr(np, op)(x.astype(float))
        np.testing.assert_allclose(got, wanted, rtol=5 * np.finfo(dtype).eps)


def test_a_float16_nan_keeps_its_sign(gpu_runtime):
    values = np.array([0x7E00, 0xFE00, 0xBC00], np.uint16).view(np.float16)
    x = gpu_runtime.tensor(values)
    for moved in (x, x[::-1].copy()[::-1], shunter.take(x, [0, 1, 2])):
        assert shunter.signbit(moved).tolist() == [False, True, True]
