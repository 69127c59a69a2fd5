import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import shunter


@pytest.fixture
def rt():
    with shunter.Runtime() as runtime:
        yield runtime


def test_making_tensors(rt):
    made = [rt.tensor([1.5]), rt.tensor([1]), rt.tensor(True), rt.tensor(np.ones(1)), rt.tensor(np.ones(1, ">u2"))]
    made += [
        rt.zeros(2),
        rt.ones((2, 1), "int8"),
        rt.full(2, 7),
        rt.arange(3),
        rt.randn(2),
        rt.tensor([0.1], "float64"),
    ]
    names = "float32 int64 bool float64 int32 float32 int8 int64 int64 float32 float64"
    assert [t.dtype.name for t in made] == names.split()
    assert {t.backend for t in made} == {None}
    assert made[-1].item() == 0.1
    assert_array_equal(rt.arange(100_000, dtype="float32").numpy(), np.arange(100_000, dtype=np.float32))
    assert_array_equal(rt.randn((300, 300), seed=3), np.random.default_rng(3).standard_normal((300, 300), np.float32))


@pytest.mark.parametrize(
    ("data", "dtype", "error"),
    [
        ([[1, 2], [3]], None, shunter.ShapeError),
        (["1"], None, shunter.DTypeError),
        ([1, None], None, shunter.DTypeError),
        ([1e300], None, shunter.DTypeError),
        ([2**70], None, shunter.DTypeError),
        ([300], "int8", shunter.DTypeError),
        (np.ones(2, complex), None, shunter.DTypeError),
        (np.array([2**63], np.uint64), None, shunter.DTypeError),
        ([1], "float8", shunter.DTypeError),
        (np.ones((1,) * 33), None, shunter.LimitError),
    ],
)
def test_what_cannot_be_a_tensor(rt, data, dtype, error):
    with pytest.raises(error):
        rt.tensor(data, dtype)


@pytest.mark.parametrize(("value", "dtype"), [(1e39, None), (100_000, "float16"), (-1e5, "float16"), (300, "int8")])
def test_full_refuses_a_value_that_does_not_fit(rt, value, dtype):
    with pytest.raises(shunter.DTypeError, match="does not fit"):
        rt.full(2, value, dtype)


def test_operators_and_methods(rt):
    array = np.array([[1, -2], [3, 4]], np.float32)
    t = rt.tensor(array)
    for expression in [
        lambda x: (x + 1) * 2 - 3 / x - (-x) ** 2 + abs(x) + 2**x,
        lambda x: array @ x + x @ array.T + x.T.reshape(4, 1).reshape((2, -1)),
        lambda x: (x > 1) | (x == -2) ^ (x <= 1) & (x != 3),
        lambda x: x.sum(0) + x.mean(axis=1, keepdims=True) + x.max() - np.min(x) + x.argmax().astype("float32"),
    ]:
        result = expression(t)
        assert isinstance(result, shunter.Tensor)
        np.testing.assert_allclose(result.numpy(), expression(array), rtol=1e-6, strict=True)
    assert (len(t), float(t[1, 0]), bool(t[0, 0] == 1), [row.tolist() for row in t]) == (2, 3.0, True, array.tolist())
    assert (t == None) is False  # noqa: E711
    with pytest.raises(shunter.ShapeError, match="single element"):
        bool(t)


def test_options_come_from_keywords_and_then_the_environment(monkeypatch):
    monkeypatch.setenv("SHUNTER_THREADS", "3")
    monkeypatch.setenv("SHUNTER_BACKEND", "cpu/scalar")
    monkeypatch.setenv("SHUNTER_PROFILING", "off")
    monkeypatch.setenv("SHUNTER_MEMORY_LIMIT", "1.5GiB")
    with shunter.Runtime(threads=5) as rt:
        cpu = rt.devices()["devices"][0]
        assert (cpu["threads"], cpu["memory_limit_bytes"], rt.profiling) == (5, 3 << 29, False)
        assert (rt.ones(2) + 1).backend == "cpu/scalar"
    monkeypatch.setenv("SHUNTER_THREADS", "many")
    with pytest.raises(shunter.ShunterError, match="SHUNTER_THREADS must be a whole number, not 'many'"):
        shunter.Runtime()


@pytest.mark.parametrize(
    "option", [{"threads": 0}, {"tuning": "on"}, {"memory_limit": "lots"}, {"simd_width": -1}, {"profiling": "maybe"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(shunter.ShunterError, match=next(iter(option))):
        shunter.Runtime(**option)


def test_simd_width_caps_the_kernels():
    with shunter.Runtime(simd_width=64) as rt:
        assert [name for name in rt.backends() if name.startswith("cpu")] == ["cpu/scalar"]
        assert (rt.ones((90, 90)) @ rt.ones((90, 90))).backend == "cpu/scalar"
        with pytest.raises(shunter.BackendUnavailableError, match="simd_width is 64"), rt.use("cpu/blas"):
            pass


def test_a_pin_is_obeyed_or_refused_with_the_reason(rt):
    a = rt.ones((4, 4))
    with pytest.raises(shunter.BackendUnavailableError, match="did you mean 'cpu/scalar'"):
        shunter.Runtime(backend="cpu/scaler")
    with rt.use("cpu/blas"):
        assert (a @ a).backend == "cpu/blas"
        assert a.T.reshape(16).shape == (16,)
        with pytest.raises(shunter.BackendUnavailableError, match=r"softmax: cpu/blas .* only matmul"):
            shunter.softmax(a)
        with rt.use("auto"):
            assert shunter.softmax(a).backend != "cpu/blas"


def test_a_pin_belongs_to_its_thread_or_task(rt):
    a = rt.ones((64, 64))

    async def pinned(selector):
        with rt.use(selector):
            await asyncio.sleep(0)
            return (a @ a).backend

    async def both():
        return await asyncio.gather(pinned("cpu/scalar"), pinned("cpu/blas"))

    assert asyncio.run(both()) == ["cpu/scalar", "cpu/blas"]
    with rt.use("cpu/scalar"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (a @ a).backend).result() != "cpu/scalar"


def test_blas_obeys_threads_and_puts_the_count_back(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if "numpy" in pool["filepath"]}

    seen, matmul = [], np.matmul
    monkeypatch.setattr(
        np, "matmul", lambda *args, **keywords: (seen.append(blas_threads()), matmul(*args, **keywords))
    )
    with threadpoolctl.threadpool_limits(2), shunter.Runtime(threads=1, backend="cpu/blas", tuning="off") as rt:
        assert (rt.ones((8, 8)) @ rt.ones((8, 8)))[0, 0].item() == 8
        assert (seen, blas_threads()) == ([{1}], {2})


def test_deterministic_calls_give_the_same_bits():
    answers = set()
    for _ in range(2):
        with shunter.Runtime(deterministic=True) as rt:
            a, b = rt.randn((5, 700), seed=0), rt.randn((900, 700), seed=1)
            answers |= {shunter.softmax(a @ b.T).numpy().tobytes() for _ in range(4)}
            assert rt.profile()["tuning"]["trials"] == 0
    assert len(answers) == 1


def test_many_threads_share_a_runtime(rt):
    weights = rt.tensor(np.eye(150, dtype=np.float32))

    def work(seed):
        x = np.random.default_rng(seed).standard_normal((1 + seed % 40, 150), np.float32)
        return np.array_equal((x @ weights + 0).numpy(), x)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(400)))
    assert sum(row["calls"] for row in rt.profile()["ops"]) == 800


def test_tensors_of_two_runtimes_meet_on_the_first(rt):
    with shunter.Runtime(backend="cpu/scalar") as other:
        total = other.ones(3) + rt.ones(3)
    assert (total.tolist(), total.backend) == ([2, 2, 2], "cpu/scalar")
    with pytest.raises(shunter.ShunterError, match="closed"):
        total + total


def test_files_round_trip_and_what_is_skipped_is_reported(rt, tmp_path, caplog):
    t = rt.randn((3, 4), seed=0).T[::-1]
    shunter.save(tmp_path / "t.npy", t)
    shunter.save(tmp_path / "t.safetensors", {"t": t, "n": [1, 2]})
    assert_array_equal(np.load(tmp_path / "t.npy"), t.numpy())
    assert_array_equal(rt.load(tmp_path / "t.safetensors")["t"].numpy(), t.numpy())
    (tmp_path / "t.csv").write_text("x;y\n1,5;2\n")
    with caplog.at_level(logging.WARNING):
        assert rt.load(tmp_path / "t.csv", input_dtype="float32").tolist() == [[1.5, 2]]
    assert "header" in caplog.text
