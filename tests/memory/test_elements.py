"""Swaps and updates in place do what they do to NumPy's arrays."""

import copy
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter


@pytest.fixture(scope="module")
def rt():
    with shunter.Runtime(tuning="off") as runtime:
        yield runtime


PROGRAMS = [
    "v[0], v[1] = v[1], v[0]",
    "m[0, 1], m[1, 0] = m[1, 0], m[0, 1]",
    "m[0][1], m[1][0] = m[1][0], m[0][1]",
    "i = v.argmin(); v[0], v[i] = v[i], v[0]",
    "v[0], v[1], v[2] = list(v)[::-1]",
    "random.Random(1).shuffle(v)",
    "r = v[0]; v[0] = 9",
    "r = v[0]; v *= 2",
    "r = v[0]; r += 1",
    "r = v[0]; r += 1; old = r; r += 1; r = old",
    "r = v[0]; r += v",
    "r = keep[0]; r &= False",
    "r = v[0]; row = r.reshape(1); row += 1",
    "r = v[0]; row = r[None]; row += 1",
    "r = v[0, ...]; r += 1",
    "v[0] += 5; m[1, 1] *= 2; m[0] -= 1",
    "r = m[m[:, 0].argmax()]; r += 1",
    "head = keep[:2]; head &= False",
    "head = keep[1:]; head |= True",
    "r = keep; keep ^= v > 1",
    "keep[::2] ^= True",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_as_in_numpy(rt, program):
    values = {
        "v": np.float32([3, 1, 2]),
        "m": np.int64([[1, 2], [3, 4]]),
        "keep": np.array([True, True, False]),
        "r": np.int8(0),
    }
    ours = {name: rt.tensor(x) for name, x in values.items()}
    for variables in (ours, values):
        exec(program, {"random": random}, variables)
    for name in ("v", "m", "keep", "r"):
        assert_array_equal(ours[name].numpy(), values[name], strict=True, err_msg=name)


def test_an_element_cannot_be_written(rt):
    t = rt.zeros(3)
    with pytest.raises(shunter.ArgumentError, match=r"t\[i:i\+1\]"):
        shunter.sum(rt.ones(4), out=t[0])
    with pytest.raises(shunter.ArgumentError, match=r"t\[i:i\+1\]"):
        t[0][...] = 1
    with pytest.raises(shunter.ArgumentError, match=r"t\[i:i\+1\]"):
        rt.compile(lambda x: shunter.sum(x, out=(x * 2)[0]))(t)
    shunter.sum(rt.ones(4), keepdims=True, out=t[1:2])
    assert t.tolist() == [0, 4, 0]


def test_a_mask_is_updated_only_by_masks_that_fit(rt):
    keep = rt.ones(2, "bool")
    with pytest.raises(shunter.DTypeError, match="not defined for bool and float32"):
        keep &= rt.zeros(2)
    with pytest.raises(shunter.ShapeError):
        keep &= rt.zeros((2, 2), "bool")
    assert keep.tolist() == [True, True]


def test_an_element_can_be_read_after_its_runtime_is_closed():
    with shunter.Runtime() as runtime:
        t = runtime.tensor([[1, 2], [3, 4]])[::-1].T
    assert [x.item() for x in t[0]] == [3, 1]


def _running_totals(v):
    total, totals = 0, []
    for element in v:
        total += element
        totals.append(total)
    return totals


def _bounds(v):
    low = high = v.sum()
    low -= 1
    high /= 2
    view = (kept := v.max()).reshape(1)
    view += 1
    return low, high, kept, view


@pytest.mark.parametrize("function", [_running_totals, _bounds])
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_result_without_axes_does_not_change(rt, function, how):
    values = np.array([1, 2, 3])
    results = (function if how == "eager" else rt.compile(function))(rt.tensor(values))
    assert [x.tolist() for x in results] == [x.tolist() for x in function(values)]


def test_a_compiled_function_gives_such_results_too(rt):
    first = second = copy.copy(rt.compile(lambda x: x[0])(rt.tensor([1.0, 2.0])))
    first += 1
    assert (first.item(), second.item()) == (2, 1)


def test_a_tensor_that_was_made_without_axes_is_written_in_place(rt):
    computed = rt.tensor([1.0, 2.0]) * 0
    for total in (
        rt.tensor(0.0),
        rt.zeros(()),
        shunter.full((), 0.0),
        rt.tensor(0).astype("float32"),
        computed[0, ...],
    ):
        alias = total
        total += 1
        total += 1
        assert alias.item() == 2
    assert computed.tolist() == [2, 0]
