import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from tests.pipelines.plans import whole


def test_conversions(rt):
    values = whole(3, 2)
    tensor = rt.tensor(values)
    assert_array_equal(np.asarray(tensor), values, strict=True)
    assert_array_equal(np.concatenate([tensor, tensor]), np.tile(values, (2, 1)))
    assert (len(tensor), float(tensor[1, 1]), f"{tensor[1, 1]:.2f}") == (3, values[1, 1], f"{values[1, 1]:.2f}")
    assert repr(rt.tensor([1.5, 2])) == "Tensor([1.5, 2. ], shape=(2,), dtype=float32)"
    assert (round(rt.tensor(2.75)), round(rt.tensor(2.75), 1)) == (3, 2.8)
    assert len(repr(rt.zeros((2000, 2000)))) < 500
    with pytest.raises(TypeError):
        len(tensor[0, 0])
    product = values.T @ tensor
    assert isinstance(product, shunter.Tensor)
    assert_array_equal(product.numpy(), values.T @ values)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, *(lambda x, n=n: pickle.loads(pickle.dumps(x, n)) for n in (2, 5))]
)
def test_a_copy_or_a_pickle_has_the_values_and_is_apart(rt, duplicate):
    values = whole(4, 3, dtype="float16")
    tensor = rt.tensor(values)[::-2].T
    twin = duplicate(tensor)
    assert_array_equal(twin.numpy(), values[::-2].T, strict=True)
    twin[0] = 9
    assert_array_equal(tensor.numpy(), values[::-2].T)


def test_a_pickle_of_version_1_opens():
    tensor = pickle.loads(Path(__file__).with_name("tensor-v1.pickle").read_bytes())
    assert_array_equal((tensor + 0).numpy(), np.array([[1, 2, 3]], np.int32), strict=True)
