"""Python's numbers keep their digits, and arguments that would be misread are refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shunter as s

torch = pytest.importorskip("torch")
TIMES = np.array([1700000001])
ROWS = np.array([[1, 2], [3, 5]], np.float32)


@pytest.fixture(scope="module")
def rt():
    with s.Runtime(tuning="off") as runtime:
        yield runtime


WIDE = [
    (lambda x: s.less(TIMES, x), [1700000001.5], [True]),
    (lambda x: s.less(TIMES.astype("i4"), x), [1700000001.5], [True]),
    (lambda x: s.equal(np.int8([100]), x), [100.000001], [False]),
    (lambda x: s.less(1700000001, x), [1700000001.5], [True]),
    (lambda x: s.less(1700000001, x), 1700000001.5, True),
    (lambda x: s.subtract(x, TIMES), [1700000001.5], [0.5]),
    (lambda x: s.add(TIMES * 0, x[0]), [1700000001.5], [1700000001.5]),
    (lambda x: s.add(np.zeros(1), x[0][1:]), [[7.0, 0.1]], [0.1]),
    (lambda x: s.add(x, [1]), (0.1,), [1.1]),
    (lambda x: s.add(x, np.uint8([1])), [0.1], [1.1]),
    (lambda x: s.add(x, np.array([1], ">f8")), [0.1], [1.1]),
    (lambda x: s.add(x, torch.ones(1, dtype=torch.float64)), [0.1], [1.1]),
    (lambda x: s.multiply(x, [1]), [1e300], [1e300]),
    (lambda x: s.astype(x, "float64"), [0.1], [0.1]),
    (lambda x: s.astype(x, "int64"), [16777217.0], [16777217]),
    (lambda x: s.astype(x, "bool"), [1e-50], [True]),
    (lambda x: s.astype(x, "float16"), [2049.00001], np.float16([2050])),
    (lambda x: s.matmul(x, [[1.0]], dtype="float64"), [[0.1]], [[0.1]]),
    (lambda x: s.matmul(x, np.int32([[1]])), [[0.1]], [[0.1]]),
    (lambda x: s.concat([TIMES, x]), [0.1], [1700000001, 0.1]),
    (lambda x: s.where([True], x, TIMES), [0.1], [0.1]),
    (lambda x: s.where(x, 1, 0), [1e-50], [1]),
    (lambda x: s.layer_norm(np.float32([1, -1]), x, np.zeros(2), eps=0), 0.1, [0.1, -0.1]),
    (lambda x: s.rms_norm(np.int32([1, -1]), x, eps=0), [0.1, 0.1], [0.1, -0.1]),
    (lambda x: s.attention(np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1)), x), -1e300, [[1.0]]),
]


@pytest.mark.parametrize(("function", "data", "expected"), WIDE)
def test_no_float_passes_through_float32_to_a_wider_type(rt, function, data, expected):
    inner = rt.compile(function)
    ways = [function(data), rt.compile(lambda: function(data))(), inner(data), rt.compile(lambda: inner(data))()]
    for result in ways:
        assert_array_equal(result.numpy(), np.asarray(expected), strict=True)


def test_nor_on_its_way_to_out(rt):
    for out in (rt.zeros(1, "float64"), np.zeros(1), torch.zeros(1, dtype=torch.float64)):
        assert s.add([0.1], 0.2, out=out).tolist() == [0.1 + 0.2]
        assert s.where([True], 0.1, 0.2, out=out).tolist() == [0.1]
    assert s.sqrt(2.0, out=rt.zeros((), "float64")).item() == 2**0.5


def test_elsewhere_floats_are_float32(rt):
    results = [s.add([0.1], 1), s.take([0.1], [0]), s.where([1], [0.1], 0.2), rt.tensor([1], "int8") + [0.1]]  # noqa: RUF005
    assert [x.dtype for x in results] == [np.float32] * 4
    assert (rt.tensor([0.1]) == [0.1]).item()
    narrow, wide = rt.compile(lambda x: (s.relu(x), s.astype(x, "float64")))([0.1])
    assert (narrow.dtype, wide.tolist()) == (np.float32, [0.1])
    plain = rt.compile(lambda x: x * 2)
    assert plain([0.1]).dtype == np.float32
    assert "float64" not in plain.to_json()


MASKED = np.ma.masked_equal([1.0, -9999, 3], -9999)


@pytest.mark.parametrize(
    "use",
    [
        lambda rt, tmp: s.mean(MASKED),
        lambda rt, tmp: rt.ones(3) + MASKED,
        lambda rt, tmp: s.sum([MASKED, MASKED]),
        lambda rt, tmp: rt.tensor(MASKED),
        lambda rt, tmp: rt.tensor(MASKED, copy=False),
        lambda rt, tmp: rt.from_dlpack(MASKED),
        lambda rt, tmp: rt.ones(3).__setitem__(..., MASKED),
        lambda rt, tmp: rt.ones(3)[MASKED < 2],
        lambda rt, tmp: (rt.ones(3) > 0) & (MASKED < 2),
        lambda rt, tmp: s.relu(rt.ones(3), out=MASKED.copy()),
        lambda rt, tmp: rt.compile(lambda x: x.mean())(MASKED),
        lambda rt, tmp: rt.compile(lambda x: x + MASKED)(rt.ones(3)),
        lambda rt, tmp: s.save(tmp / "x.npy", MASKED),
    ],
)
def test_masked_values_never_count(rt, tmp_path, use):
    with pytest.raises(s.ArgumentError, match="masked"):
        use(rt, tmp_path)


def test_an_array_in_which_nothing_is_masked_is_an_array():
    assert s.mean(np.ma.masked_equal([1.0, 3], -9999)).item() == 2


@pytest.mark.parametrize("norm", [s.layer_norm, s.rms_norm])
@pytest.mark.parametrize("shape", [2, (2,), [2], torch.Size([2]), (2, 2), (np.int64(2),)])
def test_pytorchs_normalized_shape_is_no_weight(rt, norm, shape):
    for function in (lambda x: norm(x, shape), rt.compile(lambda x: norm(x, shape))):
        with pytest.raises(s.ArgumentError, match="normalized_shape"):
            function(ROWS)
    for weight in (2.0, 3, (2.0,), [2, 3]):
        assert_allclose(norm(ROWS, weight).numpy(), norm(ROWS).numpy() * weight, rtol=1e-6)


def test_numpys_separate_sizes_are_no_seed(rt):
    with pytest.raises(s.ArgumentError, match=r"randn\(\(2, 3\)\).*seed=3"):
        rt.randn(2, 3)
    expected = np.random.default_rng(3).standard_normal(2, np.float32).tolist()
    assert rt.randn(2, seed=3).tolist() == rt.randn((2,), 3).tolist() == expected


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64", "float16", "float64"])
def test_a_reduction_gives_the_dtype_that_is_asked_for(rt, name, dtype):
    values = np.array([[100, 20, 3], [0, 0, 0]], np.int32)
    expected = getattr(values, name)(1, dtype=dtype)
    assert_array_equal(getattr(rt.tensor(values), name)(1, dtype=dtype).numpy(), expected, strict=True)
    assert_array_equal(getattr(np, name)(rt.tensor(values), 1, dtype=dtype).numpy(), expected, strict=True)
