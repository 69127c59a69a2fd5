import gc
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from numpy.testing import assert_array_equal

import shunter


@pytest.fixture(scope="module")
def rt():
    with shunter.Runtime(tuning="off") as runtime:
        yield runtime


def counting(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def test_a_snapshot_is_read_only_free_and_unchanging(rt):
    t = rt.tensor(counting(3, 4))
    snapshot = t.numpy()
    assert np.shares_memory(snapshot, np.asarray(t))
    with pytest.raises(ValueError, match="WRITEABLE"):
        snapshot.flags.writeable = True
    t[0] = -1
    t += 1
    assert_array_equal(snapshot, counting(3, 4))
    assert t[0, 0].item() == 0
    np.array(t)[:] = 7
    assert t[0, 0].item() == 0


def test_a_write_that_nobody_would_see_is_in_place(rt):
    t = rt.zeros((4, 4))
    address = t.numpy().ctypes.data
    t[1] = t[2] + 1
    t[0] = t[1]
    assert t.numpy().ctypes.data == address
    assert t.sum().item() == 8


def test_a_snapshot_outlives_its_tensor_and_runtime():
    with shunter.Runtime() as runtime:
        snapshot = (runtime.ones(1 << 20) * 3).numpy()
    del runtime
    gc.collect()
    assert (snapshot == 3).all()


@given(st.data())
def test_basic_indices_give_numpys_views(rt, data):
    array = counting(*data.draw(array_shapes(min_dims=0, min_side=0, max_dims=4)))
    index = data.draw(basic_indices(array.shape, allow_newaxis=True))
    t = rt.tensor(array)
    view = t[index]
    assert_array_equal(view.numpy(), array[index], strict=True)
    if isinstance(array[index], np.generic):  # one element is a value of its own
        view = t[*np.index_exp[index], ...]
    view[...] = array[index] = -5
    assert_array_equal(t.numpy(), array)


@pytest.mark.parametrize(
    "index",
    [
        [2, 0, -1],
        (slice(None), [1, 1]),
        ([0, 1], slice(None), [2, 3]),
        counting(3, 4, 5) % 3 == 0,
        (1, np.array([3, 0])),
        [],
        True,
    ],
    ids=repr,
)
def test_arrays_as_indices(rt, index):
    array = counting(3, 4, 5)
    t = rt.tensor(array)
    assert_array_equal(t[index].numpy(), array[index], strict=True)
    t[index] = array[index] = 9
    assert_array_equal(t.numpy(), array)


def test_tensors_as_indices(rt):
    t = rt.tensor([3.0, 1.0, 2.0])
    assert t[(t > 1) & ~(t > 2)].tolist() == [2]
    assert t[shunter.topk(t, 2)[1]].tolist() == [3, 2]
    assert t[t.argmin()].item() == 1


@pytest.mark.parametrize(
    ("index", "value", "error"),
    [
        (3, 0, shunter.ShapeError),
        ([0, 7], 0, shunter.ShapeError),
        (0, [1, 2, 3], shunter.ShapeError),
        (0, [1, 1000], shunter.DTypeError),
        (0, "1", shunter.DTypeError),
        (0, None, shunter.DTypeError),
        ((0, 0, 0), 1, IndexError),
    ],
)
def test_a_bad_write_changes_nothing(rt, index, value, error):
    t = rt.zeros((3, 2), "int8")
    with pytest.raises(error):
        t[index] = value
    assert not t.numpy().any()


def test_out_may_be_an_operand_a_view_or_an_array(rt):
    array = counting(40, 40) % 7
    t = rt.tensor(array)
    row = t[1]
    assert shunter.matmul(t, t, out=t) is t
    assert_array_equal(row.numpy(), (array @ array)[1])
    t = rt.tensor(array)
    shunter.add(t[:-1], t[1:], out=t[1:])
    assert_array_equal(t.numpy(), np.vstack([array[:1], array[:-1] + array[1:]]))
    shunter.negative(rt.tensor(array), out=t.T)
    assert_array_equal(t.numpy(), -array.T)
    out = np.zeros((40, 40))
    assert shunter.relu(array, out=out) is out
    assert_array_equal(out, array)


def test_a_wrong_out_is_refused(rt):
    t = rt.ones(3)
    with pytest.raises(shunter.ShapeError, match=r"add.*out is a vector of 4"):
        shunter.add(t, t, out=rt.ones(4))
    with pytest.raises(shunter.DTypeError, match="cannot go into int32"):
        shunter.add(t, t, out=rt.ones(3, "int32"))


def test_shared_memory_is_read_afresh_and_never_packed(rt):
    weights = np.ones((128, 128), np.float32)
    shared, x = rt.tensor(weights, copy=False), rt.ones((32, 128))
    before = shared.numpy()
    for value in range(1, 5):
        weights[:] = value
        assert ((x @ shared).numpy() == 128 * value).all()
    shared[0] = 0
    assert not weights[0].any()
    assert (before == 1).all()
    with pytest.raises(shunter.DTypeError, match="copy=False"):
        rt.tensor(np.ones(3, np.uint8), copy=False)
    with pytest.raises(shunter.ShunterError, match="read-only"):
        rt.tensor(before, copy=False)[0] = 1


def test_writers_of_different_rows_lose_nothing(rt):
    t = rt.zeros((4, 50_000))

    def count_up(row):
        for step in range(1, 41):
            t[row] = step
            seen = (t + 0).numpy()
            torn.extend(r for r in range(4) if seen[r].min() != seen[r].max())

    torn, threads = [], [threading.Thread(target=count_up, args=(row,)) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not torn
    assert (t.numpy() == 40).all()
