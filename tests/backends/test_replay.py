"""Native code repeats calls on a GPU, at new sizes too, and gives what the CPU gives."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shunter
from shunter._execution import device_rules, plan
from shunter._execution.engine import Engine
from shunter._execution.plans import Plans
from tests.cuda import shim
from tests.cuda.shim.machine import Machine
from tests.pipelines.plans import whole
from tests.simulated import transfers

FLOATS = {"dtype": "float32", "shape": ["n", 20]}
LENGTHS = (19, 27, 21, 30, 23)  # of one bucket


@pytest.fixture(autouse=True)
def no_reviews():
    """Python looks at a choice again after a while, which on a slow stand-in is at once."""
    with (
        patch.multiple(device_rules, REVIEW_SECONDS=1e4, REVIEW_SECONDS_WHILE_TUNING=1e4),
        patch.multiple(plan, REVIEW_SECONDS=1e4, REVIEW_SECONDS_WHILE_TUNING=1e4),
    ):
        yield


@pytest.fixture
def machine():
    return Machine()


@pytest.fixture
def rt(machine):
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:0/tiled", cache_dir=os.devnull) as runtime:
        yield runtime


@contextmanager
def without_python():
    """Meanwhile no kernel is launched from Python, and nothing is planned."""
    with (
        patch.object(Engine, "launch", side_effect=AssertionError("launched from Python")),
        patch.object(Plans, "_new_plan", side_effect=AssertionError("planned again")),
    ):
        yield


def resident(rt, array):
    return rt.tensor(array).to(rt._engine.selector.get())


def arrays_of(result):
    return [x.numpy() for x in (result if isinstance(result, tuple) else (result,))]


CALLS = {
    "add": lambda x: x + x,
    "broadcast": lambda x: x - x[0],
    "strided": lambda x: x[::-1, ::2] * x[:, 1::2],
    "numbers": lambda x: shunter.where(x > 1, 2.5, -x) * 3,
    "cast": lambda x: x.astype("int8"),
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean(0),
    "argmax": lambda x: x.argmax(0),
    "topk": lambda x: shunter.topk(x, 3, 0),
    "softmax": lambda x: shunter.softmax(x, 0),
    "norm": lambda x: shunter.layer_norm(x),
    "scan": lambda x: shunter.cumulative_sum(x, 0),
    "concat": lambda x: shunter.concat([x, x * 2]),
    "take": lambda x: shunter.take(x, x.argmax(0)),
    "matmul": lambda x: x @ x.T,
    "matvec": lambda x: x[0] @ x.T,
    "attention": lambda x: shunter.attention(x, x, x, causal=True),
    "search": lambda x: shunter.topk(x[:2] @ x.T, 4),
    "composite": lambda x: shunter.logsumexp(x, 0),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_new_sizes_are_right_and_need_no_python(rt, name, is_compiled):
    call = rt.compile(CALLS[name], inputs={"x": FLOATS}) if is_compiled else CALLS[name]
    # The first round meets each way in which the planner treats these sizes.
    for n in LENGTHS * 3:
        call(resident(rt, whole(n, 20)))
    for n in (25, 29):
        x = resident(rt, whole(n, 20) / 4)
        with without_python():
            results = call(x)
        with rt.use("cpu"):
            expected = CALLS[name](x)
        for got, wanted in zip(arrays_of(results), arrays_of(expected), strict=True):
            assert_allclose(got, wanted, rtol=2e-5, atol=2e-5, strict=True)


def model(rt):
    table, weights = resident(rt, whole(50, 20) / 4), resident(rt, whole(20, 20) / 8)

    def layers(ids):
        x = shunter.take(table, ids)
        return shunter.softmax(shunter.layer_norm(shunter.relu(x @ weights + 1) + x) @ x.T), x.sum(0)

    return layers, rt.compile(layers, inputs={"ids": {"dtype": "int64", "shape": ["n"]}})


def test_a_pipeline_is_right_at_every_size_on_each_api(gpu_runtime):
    layers, pipeline = model(gpu_runtime)
    for n in (*range(17, 33), 0, 1, 2, 40):
        ids = np.arange(n) * 7 % 50
        with gpu_runtime.use("cpu"):
            expected = layers(ids)
        for got, wanted in zip(arrays_of(pipeline(ids)), arrays_of(expected), strict=True):
            assert_allclose(got, wanted, atol=1e-5, strict=True)


def test_a_pipeline_is_one_submission_with_its_small_inputs(rt, machine):
    _, pipeline = model(rt)
    for _ in range(3):
        pipeline(np.arange(20))
    rt.synchronize()
    submissions, machine.kernels_run = machine.submissions, []
    with without_python():
        results = pipeline(np.arange(24))
    assert (machine.submissions - submissions, machine.kernels_run) == (1, [])  # and nothing was waited for
    assert results[0].numpy().shape == (24, 24)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", "float16", "float32", "float64"])
def test_numbers_are_arguments(gpu_runtime, dtype):
    values = np.arange(40).astype(dtype)
    x = gpu_runtime.from_dlpack(values.copy()).copy().to(gpu_runtime._engine.selector.get())
    before = transfers(gpu_runtime)
    largest = {"b": True, "f": 1000.5}.get(values.dtype.kind) or int(np.iinfo(dtype).max)
    numbers = [type(largest)(number) for number in (1, 0, largest, 1)]
    results = [(shunter.maximum(x, number), shunter.where(x > x[3], number, x)) for number in numbers]
    assert transfers(gpu_runtime) == before
    for number, (larger, chosen) in zip(numbers, results, strict=True):
        assert_array_equal(larger.numpy(), np.maximum(values, number), strict=True)
        assert_array_equal(chosen.numpy(), np.where(values > values[3], number, values), strict=True)


@pytest.mark.parametrize(("dtype", "outside"), [("int8", 300), ("uint8", -1), ("int32", 2**31), ("int64", 2**63)])
@pytest.mark.parametrize("compare", [np.less, np.equal, np.greater_equal])
def test_a_number_out_of_range_is_no_model_for_later_comparisons(gpu_runtime, dtype, outside, compare):
    values = np.array([0, 1, 2, 5, 100], dtype)
    x, ours = gpu_runtime.tensor(values, dtype), getattr(shunter, compare.__name__)
    for number in (outside, outside, outside, 5, 5, 5, outside, 2, 100):
        assert_array_equal(ours(x, number).numpy(), compare(values, number), strict=True)
        assert_array_equal(ours(number, x).numpy(), compare(number, values), strict=True)


def warm_take(rt):
    x, good = resident(rt, whole(9, 4)), -resident(rt, np.array([-1, -2]))
    for _ in range(3):
        shunter.take(x, good) + 1
    return x, -resident(rt, np.array([-1, -9]))


def test_a_bad_index_on_the_card_stalls_nothing_and_is_the_readers_error(rt, machine):
    x, bad = warm_take(rt)
    rt.synchronize()
    machine.kernels_run = []
    result = shunter.take(x, bad) + 1
    assert machine.kernels_run == []
    for read in (result.numpy, result.numpy, result.sum, result[1:].tolist, result.__dlpack__):
        with pytest.raises(shunter.ShapeError, match="x is 9x4, and index 9 is out of range"):
            read()
    assert_array_equal((x + 1).numpy(), whole(9, 4) + 1)


def test_a_bad_index_is_reported_on_each_api_and_reaches_no_other_tensor(gpu_runtime):
    x, bad = warm_take(gpu_runtime)
    target = resident(gpu_runtime, np.zeros((3, 4), np.float32))
    for _ in range(3):
        target[:2] = x[:2] * 0
    result = shunter.take(x, bad)
    with pytest.raises(shunter.ShapeError, match="index 9"):
        target[:2] = result
    with pytest.raises(shunter.ShapeError, match="index 9"):
        shunter.take(x, bad, out=(whole_target := resident(gpu_runtime, np.zeros((2, 4), np.float32))))
    assert_array_equal(whole_target.numpy(), 0)
    with gpu_runtime.use("cpu"), pytest.raises(shunter.ShapeError, match="index 9"):
        result + 1
    assert_array_equal(target.numpy(), 0)


def test_a_bad_index_from_the_host_is_the_calls_error(rt):
    _, pipeline = model(rt)
    for _ in range(3):
        pipeline(np.arange(20))
    with without_python(), pytest.raises(shunter.ShapeError, match=r"step 0.*x is 50x20, and index 50 is"):
        pipeline(np.arange(30, 51))


def test_a_pipeline_writes_nothing_after_a_bad_index(gpu_runtime):
    table, cache = resident(gpu_runtime, whole(9, 4)), resident(gpu_runtime, np.zeros((8, 4), np.float32))

    def step(ids, at):
        cache[at : at + 1] = shunter.take(table, ids + 1)
        return cache[: at + 1].sum(0)

    pipeline = gpu_runtime.compile(step, inputs={"ids": {"dtype": "int64", "shape": [1]}}, sizes={"at": 0})
    for at in range(7):
        assert_array_equal(pipeline(np.array([at]), at=at).numpy(), whole(9, 4)[1 : at + 2].sum(0))
    with pytest.raises(shunter.ShapeError, match="index 9"):
        pipeline(np.array([8]), at=7)
    assert_array_equal(cache.numpy(), [*whole(9, 4)[1:8], [0] * 4])


def test_a_result_with_a_bad_index_is_not_evicted_into_a_right_looking_one(machine):
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:0/tiled", device_memory_limit=20_000) as rt:
        x, bad = warm_take(rt)
        result = shunter.take(x, bad)
        others = [resident(rt, np.ones(1000, np.float32)) for _ in range(8)]
        assert (x.location, others[0].location) == ({"cpu"}, {"cpu"})
        with pytest.raises(shunter.ShapeError, match="index 9"):
            result.numpy()


def test_a_loop_that_never_reads_carries_few_reports(rt):
    order = -resident(rt, -np.roll(np.arange(5), 1))
    x = order
    for _ in range(199):
        x = shunter.take(x, order)
    assert 0 < len(x._storage.copies[rt._engine.hardware.others[0]].buffer.reports) <= 64
    assert x.tolist() == list(range(5))


def test_most_calls_are_not_timed_and_all_are_counted(rt, machine):
    x = resident(rt, whole(100))
    for count in range(200):
        x + x
        if count < 5:
            rt.synchronize()
    rt.synchronize()
    (row,) = rt.profile()["ops"]
    timed = [event for event in rt.profile("trace")["traceEvents"] if event["name"] == "add"]
    assert (row["calls"], row["bytes"], row["seconds"]) == (200, 200 * 1200, pytest.approx(200e-6, rel=0.05))
    assert 5 < len(timed) < 12


def test_new_sizes_have_rows_of_their_own(rt):
    for n in LENGTHS * 2:
        -resident(rt, whole(n))
    rt.synchronize()
    assert {row["shapes"][0][0]: row["calls"] for row in rt.profile()["ops"]} == dict.fromkeys(LENGTHS, 2)


def test_a_stretch_whose_arena_does_not_fit_runs_kernel_by_kernel(machine):
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:0/tiled", device_memory_limit=12_000) as rt:

        def layers(x):
            return shunter.softmax(shunter.softmax(x) @ x.T).sum(0)

        x = whole(50, 20)
        with rt.use("cpu"):
            expected = layers(rt.tensor(x)).numpy()
        pipeline = rt.compile(layers)
        for _ in range(2):
            assert_allclose(pipeline(x).numpy(), expected, atol=1e-5)


def test_threads_share_a_queue(gpu_runtime):
    def count(start):
        x = resident(gpu_runtime, np.full(33 + start, start, np.float32))
        for _ in range(100):
            x = x + 1.0
        return np.unique(x.numpy()).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == [[100 + start] for start in range(8)]
