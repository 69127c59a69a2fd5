"""A pipeline reads the arrays that it holds as the eager function would, or refuses."""

import numpy as np
import pytest

import shunter

X = np.array([1, 2, 3], np.float32)


def running_sums(x, m, given):
    sums = []
    for k in range(3):
        m[k] = 1
        sums.append((x * given(m)).sum())
    return sums


@pytest.mark.parametrize("inputs", [None, {"x": {"shape": [3]}}])
@pytest.mark.parametrize(
    "given", [lambda m: m, lambda m: m[:], lambda m: m[::-1][::-1], lambda m: np.broadcast_to(m, 3)]
)
def test_an_array_that_is_written_after_its_use_is_refused(rt, given, inputs):
    with pytest.raises(shunter.ArgumentError, match=r"written after.*m\.copy\(\)"):
        rt.compile(lambda x: running_sums(x, np.zeros(3, np.float32), given), inputs)(X)


def test_so_is_one_that_is_put_back_an_index_and_a_shared_tensor(rt):
    def one_hot(x):
        m, picked = np.zeros(3, np.float32), []
        for k in range(3):
            m[k] = 1
            picked.append(x * m)
            m[k] = 0
        return picked

    def indexed(x):
        index = np.array([0])
        first = x[index]
        index += 1
        return first, x[index]

    m = np.zeros(3, np.float32)
    shared = rt.tensor(m, copy=False)
    for function in (one_hot, indexed, lambda x: running_sums(x, m, lambda _: shared)):
        with pytest.raises(shunter.ArgumentError, match="written after"):
            rt.compile(function)(X)


@pytest.mark.parametrize("way", ["copy", "tensor", "uint8", "list"])
def test_a_copy_keeps_the_values_of_its_moment(rt, way):
    def function(x):
        m = [0, 0, 0] if way == "list" else np.zeros(3, np.uint8 if way == "uint8" else np.float32)
        return running_sums(x, m, {"copy": np.copy, "tensor": rt.tensor}.get(way, lambda m: m))

    f = rt.compile(function)
    for _ in range(2):
        assert [x.item() for x in f(X)] == [1, 3, 6]


@pytest.mark.parametrize("dtype", ["uint8", ">f4", "float32"])
def test_a_later_write_to_an_array_that_had_to_be_copied_is_seen(rt, dtype):
    m = np.ones(3, dtype)
    declared = rt.compile(lambda x: x * m, inputs={"x": {"shape": [3]}})
    steps = [{"op": "multiply", "a": "x", "b": {"ref": "m"}, "out": "y"}]
    loaded = rt.load_pipeline(
        {"version": 1, "inputs": {"x": {"shape": [3]}}, "steps": steps, "outputs": ["y"]}, {"m": m}
    )
    chain = rt.pipeline().multiply(X, m)
    pipelines = [
        declared,
        rt.compile(lambda x: x * m[:]),
        rt.compile(lambda x: x * rt.tensor(m)),
        rt.compile(lambda x: declared(x)),
        lambda x: loaded(x=x)["y"],
        lambda x: chain.execute(),
        lambda x: rt.load_pipeline(declared.to_json())(x=x)["output"],
    ]
    for m[1] in (1, 5, 5, 7):
        assert [f(X).tolist() for f in pipelines] == [(X * m).tolist()] * len(pipelines)


def test_a_mask_that_is_set_later_is_refused(rt):
    m = np.ma.array(X.copy())
    f = rt.compile(lambda x: x * m)
    assert f(X).tolist() == [1, 4, 9]
    m[0] = np.ma.masked
    with pytest.raises(shunter.ArgumentError, match="filled"):
        f(X)


def test_a_later_write_to_a_pandas_column_is_seen(rt):
    column = pytest.importorskip("pandas").Series([1.0, 1.0, 1.0])
    f = rt.compile(lambda x: shunter.multiply(x, column))
    for column[1] in (1.0, 5.0):
        assert f(X).tolist() == (X * column).tolist()


def test_an_op_on_another_runtimes_tensors_is_a_step_even_when_it_is_warm(rt):
    with shunter.Runtime(tuning="off") as other:
        w = other.ones(3)
        for _ in range(3):
            w * w
        f = rt.compile(lambda x: x + w * w)
        for w[0] in (1, 5):
            assert f(X).tolist() == (X + w.numpy() ** 2).tolist()
