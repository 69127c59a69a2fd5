"""Rows that are changed in place, under packed forms and on devices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import shunter
from shunter._execution import rows as in_place
from shunter._layout import dense
from tests.pipelines.plans import variants_of, whole
from tests.simulated import Machine


def resident(rt, array):
    tensor, values = in_place.new_with_room(rt._engine, dense(array.dtype, array.shape))
    values[:] = array
    return tensor


def written(rt, tensor, expected, place, rows):
    places = np.arange(place, place + len(rows)) if isinstance(place, int) else np.array(place)
    expected = np.resize(expected, (max(len(expected), places.max() + 1), *expected.shape[1:]))
    expected[places] = rows
    if not in_place.has_room(tensor, len(expected)):
        tensor = in_place.copy_with_room(rt._engine, tensor, len(expected))
    return in_place.overwrite_rows(rt._engine, tensor, place, rows), expected


def forms_of(tensor):
    forms = tensor._storage.take_packed()
    for form, offset, packed in forms:
        tensor._storage.keep_packed(form, offset, tensor._engine.hardware.host.pool, packed)
    return [np.frombuffer(packed, np.int8).ctypes.data for _, _, packed in forms]


@given(
    st.sampled_from([(300, 270), (4100, 9), (31, 600)]),
    st.sampled_from(["float32", "float16", "float64", "int8"]),
    st.randoms(use_true_random=True),
)
def test_products_follow_the_rows(shape, dtype, random):
    with shunter.Runtime(tuning="frozen") as rt:
        tensor = resident(rt, expected := whole(*shape, dtype=dtype))
        for seed in range(6):
            count, length = random.randint(1, 20), len(expected)
            place = random.choice([length, random.randrange(length), random.sample(range(length), count)])
            tensor, expected = written(rt, tensor, expected, place, whole(count, shape[1], seed=seed, dtype=dtype))
            for b, wanted in ((tensor.T, expected.T), (tensor, expected), (tensor[1:].T, expected[1:].T))[
                : 1 + seed % 3
            ]:
                a = whole(20, b.shape[0], dtype="int8" if dtype == "int8" else "float32")
                for _ in range(2):
                    product = shunter.matmul(a, b, dtype="int32" if dtype == "int8" else None)
                    assert_array_equal(product.numpy(), a @ wanted.astype(np.float32))


@pytest.mark.parametrize(
    ("transposed", "place"), [(True, 5000), (True, [4000, 2, 17]), (False, 270), (False, [9, 1, 3])]
)
def test_a_packed_form_is_kept(transposed, place):
    with shunter.Runtime(tuning="frozen") as rt:
        tensor = resident(rt, expected := whole(5000, 64))

        def check():
            a = whole(20, 64 if transposed else len(expected))
            product = shunter.matmul(a, tensor, transpose_b=transposed)
            assert_array_equal(product.numpy(), a @ (expected.T if transposed else expected))

        check(), check(), rt.synchronize()
        (before,) = forms_of(tensor)
        tensor, expected = written(rt, tensor, expected, place, whole(3, 64, seed=1))
        assert forms_of(tensor) == [before]
        check()
        assert forms_of(tensor) == [before]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_sketch_follows_the_rows(dtype):
    with shunter.Runtime(tuning="frozen") as rt:
        tensor = resident(rt, expected := whole(40_000, 63, dtype=dtype))
        search, queries = rt.compile(lambda q, rows: shunter.topk(q @ rows.T, 5)), whole(3, 63, seed=1)

        def check():
            scores = queries @ expected.T.astype(np.float32)
            values, indices = search(queries, tensor)
            assert_array_equal(indices.numpy(), np.argsort(-np.nan_to_num(scores, nan=1e9), kind="stable")[:, :5])
            assert_array_equal(values.numpy(), np.take_along_axis(scores, indices.numpy(), 1))

        check(), check()
        assert "screened" in variants_of(search, queries, tensor)
        before = forms_of(tensor)
        for place, factors in ((40_000, [1, 2, 3]), ([9, 39_000, 2], [4, 0, np.nan]), (40_001, [-1, 0.5, 100])):
            rows = (queries * np.array(factors)[:, None]).astype(dtype)
            tensor, expected = written(rt, tensor, expected, place, rows)
            assert forms_of(tensor) == before
            check()


def check_only_the_rows_are_uploaded(rt, device, dtype):
    tensor = resident(rt, expected := whole(400, 7, dtype=dtype)).to(device)
    for place in (400, 5, [9, 2, 3]):
        rt.reset_profile()
        tensor, expected = written(rt, tensor, expected, place, rows := whole(3, 7, seed=1, dtype=dtype))
        with rt.use(device):
            assert_array_equal((-tensor).numpy(), -expected)
        rt.synchronize()
        assert [row["bytes"] for row in rt.profile()["transfers"] if row["source"] == "cpu"] == [rows.nbytes]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_copy_on_a_card_follows(lazy):
    machine = Machine()
    machine.add(lazy=lazy)
    check_only_the_rows_are_uploaded(machine.runtime(), "cuda:0", "float32")


def test_a_card_that_fails_loses_only_its_copy():
    machine = Machine()
    card = machine.add()
    rt = machine.runtime()
    tensor = resident(rt, whole(40, 4)).to_gpu()
    card.driver.lost = True
    tensor, expected = written(rt, tensor, whole(40, 4), 3, whole(2, 4, seed=1))
    assert tensor.location == {"cpu"}
    assert_array_equal((tensor + 0).numpy(), expected)


def test_a_snapshot_holds_a_tensor():
    with shunter.Runtime() as rt:
        tensor = resident(rt, whole(40, 4))
        assert not in_place.is_held(tensor)
        snapshot = tensor.numpy()
        assert in_place.is_held(tensor)
        written(rt, tensor, whole(40, 4), 0, whole(5, 4, seed=1))
        assert_array_equal(snapshot, whole(40, 4))
        assert not in_place.has_room(tensor.T, 4)
