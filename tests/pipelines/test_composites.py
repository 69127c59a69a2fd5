"""A composite op fuses, takes named sizes, and is one native call when it is eager."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shunter
from shunter._execution.plans import Plans
from tests.pipelines.plans import groups_of, whole


def test_it_fuses_with_its_neighbours_and_stays_one_step(rt):
    def function(x):
        return shunter.pad(
            shunter.var(shunter.clip(x * 2, -3, 4) + 1, 1, correction=1), (0, x.shape[1]), "constant", -1
        )

    compiled = rt.compile(function, {"x": {"shape": ["rows", "columns"]}})
    assert groups_of(compiled, whole(3, 4))[0] == "multiply+maximum+minimum+add"
    assert '"op": "var"' in compiled.to_json()
    loaded = rt.load_pipeline(compiled.to_json())
    for x in (whole(3, 4), whole(1, 2), whole(0, 5), whole(9, 70)):
        expected = np.pad((np.clip(x * 2, -3, 4) + 1).var(1, ddof=1), (0, x.shape[1]), constant_values=-1)
        assert_allclose(compiled(x).numpy(), expected, rtol=1e-5, strict=True)
        assert_allclose(loaded(x)["output"].numpy(), expected, rtol=1e-5, strict=True)


def test_new_sizes_widths_and_numbers_need_no_new_plan(monkeypatch):
    with shunter.Runtime(backend="cpu", tuning="off") as rt:
        shunter.clip(shunter.pad(rt.ones((2, 3)), (1, 2)), 0.5, 2)
        monkeypatch.setattr(Plans, "_new_plan", lambda *_: pytest.fail("it was planned again"))
        for n in range(30):
            x = whole(1 + n % 4, 1 + n)
            result = shunter.clip(shunter.pad(rt.tensor(x), (n, n % 3)), n / -8, n)
            assert_array_equal(result.numpy(), np.clip(np.pad(x, (n, n % 3)), n / -8, n), strict=True)


def test_strided_operands_are_not_taken_for_dense_ones(rt):
    x = whole(6, 6)
    for view in (x, x.T, x[::-1], x, x[:, ::2], x[:1].T):
        assert_allclose(shunter.var(rt.tensor(view, copy=False), 0).numpy(), view.var(0), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: shunter.var(x, 2), "^var: x is 2x3, which has no axis 2"),
        (lambda x: shunter.var(x, correction=-1), "^var: correction must be at least 0"),
        (lambda x: shunter.pad(x, (1, -1)), "^pad: x is 2x3, so pad_width"),
        (lambda x: shunter.pad(x, (1, 2, 3)), "^pad: x is 2x3, so pad_width"),
        (lambda x: shunter.pad(x, ((1,), (2,))), "^pad: pad_width must be"),
        (lambda x: shunter.pad(x.astype("int8"), 1, constant_values=0.5), "^pad: x is int8, which cannot hold"),
        (lambda x: shunter.clip(x, [1, 2]), "^clip: .* 2x3 .* a vector of 2"),
        (lambda x: shunter.broadcast_to(x, (3, 3)), "^broadcast_to: x is 2x3"),
        (lambda x: shunter.sliding_window(x, 4), "^sliding_window: x is 2x3, so window must be from 0 to 3"),
    ],
)
def test_an_error_names_the_op_that_was_called(rt, call, message):
    with pytest.raises(shunter.ShunterError, match=message):
        call(rt.ones((2, 3)))


def test_a_view_that_repeats_elements_is_not_written(rt):
    x = rt.arange(4)
    x.reshape(2, 2)[0] = x[:2]
    for view in (shunter.broadcast_to(x, (3, 4)), shunter.sliding_window(x, 2)):
        with pytest.raises(shunter.ArgumentError, match="twice"):
            view[0] = 9
        with pytest.raises(shunter.ArgumentError, match="twice"):
            view += 1
    assert x.tolist() == [0, 1, 2, 3]


def test_its_function_is_an_ordinary_one(rt):
    assert pickle.loads(pickle.dumps(shunter.var)) is shunter.var
    assert shunter.clip(rt.arange(4), max=2, out=(out := rt.zeros(4))) is out
    assert out.tolist() == [0, 1, 2, 2]
    assert "mean" in str(rt.explain("var", out))
