"""Inputs that other runtimes have got wrong."""

import numpy as np
import pytest

import shunter
from tests.conformance.operands import FLOATS, values


def floats(*numbers):
    return np.array(numbers, np.float32)


def test_softmax_of_large_values(backend):
    for x in (floats(1000, 1001), floats(-1001, -1000)):
        backend.check_value([0.26894, 0.73106], "softmax", x)


@pytest.mark.parametrize("length", [127, 128, 4097])
def test_softmax_of_only_minus_infinity_is_nan(backend, length):
    backend.check_value(np.nan, "softmax", np.full(length, -np.inf, np.float32))


def test_softmax_of_a_long_masked_row(backend):
    backend.check_value([0] * 4096 + [1], "softmax", floats(*[-np.inf] * 4096, 0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_stays_in_each_lane_and_in_the_tail(backend, dtype):
    clean = values((83, 83), dtype)
    x = np.where(np.eye(83, dtype=bool), np.nan, clean)
    backend.check("relu", x)
    for op in ("maximum", "minimum"):
        backend.check(op, x, clean.T)
        backend.check(op, clean.T, x)
    for axis in (0, 1):
        for op in ("max", "min"):
            backend.check_value(np.nan, op, x, axis=axis)
            backend.check_value(np.arange(83), f"arg{op}", x, axis=axis)


def test_ones_squared(backend):
    for n, _, _ in backend.affordable_products((n, n, n) for n in (63, 64, 65, 200)):
        backend.check_value(n, "matmul", np.ones((n, n), np.float32), np.ones((n, n), np.float32))


def test_float16_products_accumulate_in_float32(backend):
    backend.check_value(0, "matmul", np.array([256, 256, -256, -256], np.float16), np.full(4, 256, np.float16))
    backend.check_value(4096, "matmul", np.ones(4096, np.float16), np.ones(4096, np.float16))


def test_float32_products_keep_all_their_bits(backend):
    identity = np.eye(64, dtype=np.float32)
    backend.check_value(1024.5 * identity, "matmul", 1024.5 * identity, identity)


def test_gelu_and_tanh_far_from_zero(backend):
    for approximate in ("none", "tanh"):
        backend.check_value([0, 0, 21, 1e4], "gelu", floats(-1e4, -14, 21, 1e4), approximate=approximate)
    backend.check_value([-1, 1], "tanh", floats(-100, 100))


def test_int32_products_do_not_pass_through_float32(backend):
    x = np.array([[4097]], np.int32)
    backend.check_value(16785409, "matmul", x, x)
    backend.check_value(16785409, "multiply", x, x)


@pytest.mark.parametrize("op", ["add", "matmul"])
def test_an_operand_that_is_also_out(backend, op):
    x = values((40, 40), kind="tied")
    tensor = backend.runtime.tensor(x)
    with backend.runtime.use(backend.name):
        if backend.traits.has(op, {"float32"}, {"float32"}):
            getattr(shunter, op)(tensor, tensor.T, out=tensor)
            x = getattr(np, op)(x, x.T)
        else:
            with pytest.raises(shunter.BackendUnavailableError):
                getattr(shunter, op)(tensor, tensor.T, out=tensor)
    np.testing.assert_array_equal(tensor.numpy(), x)


def test_a_write_is_seen_by_the_next_product(backend):
    dtype = "float32" if backend.traits.has("matmul", {"float32"}, {"float32"}) else "float16"
    a, b = values((20, 100), dtype, kind="tied"), values((100, 100), dtype, kind="tied", seed=1)
    weights = backend.runtime.tensor(b)
    with backend.runtime.use(backend.name):
        for value in (5, 7):
            for _ in range(3):
                np.testing.assert_array_equal(shunter.matmul(a, weights).numpy(), a @ b)
            weights[99, 99] = b[99, 99] = value


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    length = 2**31 + 70
    x = np.zeros(length, np.int8)
    x[-2] = 7
    with shunter.Runtime(tuning="off") as runtime:
        tensor = runtime.tensor(x, copy=False)
        assert shunter.argmax(tensor).item() == length - 2
        assert shunter.topk(tensor, 2)[1].numpy().tolist() == [length - 2, 0]
        assert shunter.take(tensor, [length - 2, -1]).numpy().tolist() == [7, 0]
        assert shunter.matmul(tensor.reshape((-1, 2)), np.ones(2, np.int8)).numpy()[-2:].tolist() == [0, 7]
        raised = tensor + 1
        assert raised.numpy()[-3:].tolist() == [1, 8, 1]
        assert shunter.sum(raised).item() == length + 7
