"""Calls that take a quicker way once they have been seen give what the first one does, which is what NumPy's gives."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter


@pytest.fixture(scope="module")
def rt():
    with shunter.Runtime(tuning="off", backend="cpu") as runtime:
        yield runtime


def operands(side, dtype):
    generator = np.random.default_rng(side)
    x, y = (generator.integers(0, 9, (side, side)).astype(dtype) for _ in "xy")
    return {"x": x, "y": y, "mask": x > y, "rows": x[0] > 3, "picks": generator.integers(-side, side, 7)}


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8"])
@pytest.mark.parametrize(
    "statement",
    [
        *("x += y", "x *= 3", "x -= x", "x += x.T", "x += x[0]", "x[1:] += x[:-1]", "x[2] *= y[1]", "x[:, 1] += 1"),
        *("xp.add(x, y, out=y)", "xp.maximum(y, x[::-1], out=x)", "xp.less(x, y, out=mask)", "xp.less(x, y, out=x)"),
        *("x[...] = 2", "x[...] = y.T", "x[1:] = y[0]", "x[1:] = x[:-1]", "x[:] = mask", "x[None] = y[:, :1]"),
        *("x[mask] = 1", "x[rows] = 1", "mask[mask] = False", "x[picks] = 5", "x.T[picks] = 5", "x.T[mask] = True"),
        *("y = x[mask]", "y = x.T[mask]", "y = x[rows]", "y = x[:, rows]", "y = x[picks]", "y = x[:, picks]"),
        *("y = x[1:, picks]", "y = x[:, :1, None].squeeze()", "y = xp.zeros_like(x)", "y = xp.full_like(x[0], 7)"),
    ],
)
def test_as_numpy_does(rt, statement, dtype):
    for side in (9, 9, 9, 200, 200):
        expected = operands(side, dtype)
        tensors = {name: rt.tensor(x, x.dtype) for name, x in expected.items()}
        exec(statement, {"xp": np}, expected)
        exec(statement, {"xp": shunter}, tensors)
        for name, x in expected.items():
            assert_array_equal(tensors[name].numpy(), x, f"{name} of side {side}", strict=True)


@pytest.mark.parametrize("statement", ["x += 1", "x[mask] = 1", "x[...] = 1", "x[picks] = 1"])
def test_a_write_in_place_reaches_views_and_shared_memory_but_no_snapshot(rt, statement):
    for _ in range(3):
        given = operands(200, "float32")
        before, expected = given["x"].copy(), given | {"x": given["x"].copy()}
        exec(statement, {}, expected)
        for copy in (True, False):
            tensors = {name: rt.tensor(x, copy=copy) for name, x in given.items()}
            view, snapshot = tensors["x"].T, tensors["x"].numpy()
            exec(statement, {}, tensors)
            assert_array_equal(view.numpy(), expected["x"].T)
            assert_array_equal(snapshot, before)
        assert_array_equal(given["x"], expected["x"])
        given["x"].flags.writeable = False
        with pytest.raises(shunter.ArgumentError, match=r"writable|read-only"):
            exec(statement, {}, tensors | {"x": rt.tensor(given["x"], copy=False)})


def test_a_mask_writes_only_its_places_in_shared_memory(rt):
    array, is_done = np.zeros(400_000, np.float32), threading.Event()
    x, mask = rt.tensor(array, copy=False), rt.tensor(np.arange(array.size) < 100_000)

    def write():
        while not is_done.is_set():
            x[mask] = 7.0

    writer = threading.Thread(target=write)
    writer.start()
    for _ in range(300):
        array[100_000:] += 1
    is_done.set()
    writer.join()
    assert_array_equal(array[100_000:], 300)


def test_a_mask_leaves_the_bits_of_other_places(rt):
    for _ in range(3):
        x = rt.tensor(np.uint16([0x7C01, 0x7D00, 0]).view(np.float16))
        x[rt.tensor([False, False, True])] = 1.0
        assert x.numpy().view(np.uint16).tolist() == [0x7C01, 0x7D00, 0x3C00]


@pytest.mark.parametrize("step", [20, 1000])
def test_a_mask_needs_no_room_for_a_second_tensor(step):
    mask = np.arange(1_000_000) % step == 0
    with shunter.Runtime(tuning="off", backend="cpu", memory_limit="13MiB") as rt:
        x = rt.zeros(mask.shape, "float64")
        for value in (1.0, 2.0):
            x[mask] = value
            assert_array_equal(x.numpy(), mask * value)


def test_packed_weights_follow_a_write_in_place(rt):
    x, weights = rt.ones((4, 64)), rt.ones((64, 64))
    for count in range(1, 5):
        for _ in range(3):
            assert_array_equal((x @ weights).numpy(), np.full((4, 64), 64 * count))
        weights += 1


def test_a_call_that_fails_changes_nothing(rt):
    x, good = rt.tensor([2, 3, 4], "int32"), rt.tensor([1, 1, 1], "int32")
    for _ in range(3):
        x **= good
        x[good] = 3
        x[x > 9] = 0
        assert x[good].tolist() == [3, 3, 3]
    with pytest.raises(shunter.ShunterError, match="negative"):
        x **= rt.tensor([2, 2, -1], "int32")
    with pytest.raises(IndexError, match="index 3"):
        x[rt.tensor([0, 1, 3], "int32")] = 0
    with pytest.raises(IndexError, match="index 3"):
        x[rt.tensor([0, 1, 3], "int32")]
    with pytest.raises(shunter.DTypeError):
        x[x > 0] = 2**40
    with pytest.raises(shunter.DTypeError):
        x += 0.5
    assert x.tolist() == [2, 3, 4]


def test_a_reader_sees_no_half_of_a_write_in_place(rt):
    x, is_done = rt.zeros((300_000,)), threading.Event()

    def write():
        for _ in range(300):
            x.__iadd__(1)
        is_done.set()

    writer = threading.Thread(target=write)
    writer.start()
    while not is_done.is_set():
        assert x.std().item() < 0.01
        assert np.ptp(x.numpy()) == 0
    writer.join()
    assert x.min().item() == 300


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_many_small_tensors_are_joined(rt, axis):
    arrays = [np.arange(24, dtype=np.float32).reshape(2, 3, 4) + at for at in range(40)]
    ragged = [np.take(x, range(at % 3), axis) for at, x in enumerate(arrays)]
    mixed = [*arrays, arrays[0].astype(np.float64)]
    for name, parts in (("stack", arrays), ("concat", arrays), ("concat", ragged), ("concat", mixed)):
        tensors = list(map(rt.tensor, parts))
        for given in (tensors, [*tensors[:-1], rt.tensor(parts[-1].T.copy()).T]):
            result = getattr(shunter, name)(given, axis=axis)
            assert_array_equal(result.numpy(), getattr(np, name)(parts, axis=axis), strict=True)
            assert result.backend.startswith("cpu/")
    with pytest.raises(shunter.ShapeError, match="tensor 1"):
        shunter.stack(list(map(rt.tensor, ragged)), axis)
    with pytest.raises(shunter.ShapeError, match="axis"):
        shunter.concat(list(map(rt.tensor, arrays)), 3)
