"""A list argument becomes a tensor, and its items stay Python numbers."""

import numpy as np
import pytest

import shunter
from tests.pipelines.test_python_state import X, same


@pytest.mark.parametrize(
    ("function", "x", "first", "second"),
    [
        (lambda t, w: t > w[0] + 60, [1700000030], [1699999990.0, 1.0], [1699999960.0, 1.0]),
        (lambda d, w: d * (1 - w[-1]), np.ones(1), [0.9, 0.999], [0.9, 0.1]),
        (lambda d, w: d * sum(w), np.ones(1), [0.1, 2.0], [0.1, 3.0]),
        (lambda d, w: d * (w[1][0] / 3) + w[0], np.ones(1), [[0.1], [0.7]], [[0.2], [0.3]]),
        (lambda d, w: d * max(w[1:]), np.ones(1), [9.0, 0.1, 0.2], [9.0, 0.4, 0.2]),
        (lambda x, w: x * w[0], X, [2], [3]),
    ],
)
@pytest.mark.parametrize("is_inner", [False, True])
def test_the_items_of_a_list_argument_are_python_numbers(rt, function, x, first, second, is_inner):
    inner = rt.compile(function)
    compiled, x = rt.compile(lambda x, w: inner(x, w)) if is_inner else inner, rt.tensor(x)
    for numbers in (first, second):
        same(compiled(x, numbers), function(x, numbers))
        same(rt.compile(lambda x, w=numbers: inner(x, w))(x), function(x, numbers))


@pytest.mark.parametrize("join", [lambda ids: [0] + ids, lambda ids: ids[1:] + [0]])  # noqa: RUF005
def test_a_list_argument_is_not_added_to_a_list_that_python_would_join(rt, join):
    with pytest.raises(shunter.ArgumentError, match="use concat or add"):
        rt.compile(lambda x, ids: shunter.take(x, join(ids)))(X, [1, 2])


def test_a_list_that_only_ops_read_is_traced_once(rt):
    log = []
    compiled = rt.compile(lambda x, w: log.append(1) or x * w[1:])
    for numbers in ([0.0, 1.0, 2.0, 3.0], [0.0, 4.0, 5.0, 6.0]):
        same(compiled(X, numbers), X * np.float32(numbers[1:]))
    assert len(log) == 1


def test_a_graph_that_holds_a_lists_items_is_not_saved(rt, tmp_path):
    compiled = rt.compile(lambda x, w: x * w[0])
    compiled(X, [2.0, 1.0])
    with pytest.raises(shunter.ArgumentError, match="items of the list w"):
        compiled.save(tmp_path / "scaled.safetensors")
    compiled(X, rt.tensor([2.0, 1.0]))
    compiled.save(tmp_path / "scaled.safetensors")
    same(rt.load_pipeline(tmp_path / "scaled.safetensors")(X, [7.0, 1.0])["output"], X * 7)
