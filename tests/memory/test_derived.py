"""What a pipeline computes from resident tensors alone is kept until they change."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shunter
from shunter._execution import derived
from shunter._execution.derived_rows import patch_rows
from shunter._execution.rows import copy_with_room
from shunter.linalg import norm
from tests.memory.test_versions import write_at_call
from tests.simulated import Machine

ROWS, WIDTH = 6000, 32


@pytest.fixture
def rt():
    with shunter.Runtime(backend="cpu", tuning="frozen") as runtime:
        yield runtime


@pytest.fixture
def computed(monkeypatch):
    """The shape of each value that a run has computed."""
    shapes, evaluate = [], derived.evaluate

    def counted(engine, recipe, *rest):
        shapes.append(recipe.result.layout.shape)
        return evaluate(engine, recipe, *rest)

    monkeypatch.setattr(derived, "evaluate", counted)
    return shapes


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def cosines(rt, t):
    return rt.compile(lambda q: q @ t.T / norm(t, axis=1))


def check(got, q, t):
    t = np.asarray(t, float)
    assert_allclose(got.numpy(), q @ t.T / np.linalg.norm(t, axis=1), atol=2e-5)


Q = normal(2, WIDTH, seed=1)


def test_norms_are_computed_once_for_all_pipelines_and_sizes(rt, computed):
    t = rt.tensor(normal(ROWS, WIDTH))
    for pipeline in (cosines(rt, t), cosines(rt, t)):
        for q in (Q, Q[:1], Q):
            check(pipeline(q), q, t.numpy())
    assert computed == [(ROWS,)]


def test_every_kind_of_write_is_seen(rt, computed):
    t = rt.tensor(normal(ROWS, WIDTH))
    pipeline, double = cosines(rt, t), rt.compile(lambda x: x.__imul__(2).shape)
    writes = [
        *[lambda: t.__setitem__(5, t[5] * 3)] * 3,  # The later ones do not come through Python.
        lambda: t.T.__setitem__((0, slice(None)), 4),
        lambda: t.__iadd__(1),
        lambda: double(t),
        lambda: t.__setitem__(..., normal(ROWS, WIDTH, seed=2)),
    ]
    pipeline(Q)
    for write in writes:
        write()
        for _ in range(2):
            check(pipeline(Q), Q, t.numpy())
    assert len(computed) == 1 + len(writes)


def test_memory_that_others_can_write_is_read_afresh(rt, computed):
    array = normal(ROWS, WIDTH)
    t = rt.tensor(array)
    pipeline = cosines(rt, t)
    pipeline(Q)
    shared = np.from_dlpack(t)
    pipeline(Q)
    shared[3] *= 5
    check(pipeline(Q), Q, shared)
    assert len(computed) == 1


def test_values_of_several_tensors_and_of_views_are_told_apart(rt, computed):
    t, means = rt.tensor(normal(2 * ROWS, WIDTH)), [rt.tensor(normal(WIDTH, seed=seed)) for seed in (2, 3)]
    cases = [(rows, mean) for rows in (t[:ROWS], t[ROWS:]) for mean in means]
    pipelines = [rt.compile(lambda q, rows=rows, mean=mean: q @ (rows - mean).T) for rows, mean in cases]
    for turn in range(3):
        for pipeline, (rows, mean) in zip(pipelines, cases, strict=True):
            assert_allclose(pipeline(Q).numpy(), Q @ (rows.numpy() - mean.numpy()).T, atol=1e-4)
        if turn == 1:
            means[0][0] = 9
    assert len(computed) == 4 + 2


def test_an_output_is_the_callers_own(rt):
    t = rt.tensor(normal(ROWS, WIDTH))
    pipeline = rt.compile(lambda q: (norms := norm(t, axis=1), q @ t.T / norms))
    pipeline(Q)[0][:] = 0
    check(pipeline(Q)[1], Q, t.numpy())


def test_random_numbers_follow_their_resident_seed(rt):
    seed, x = rt.tensor(np.array(1)), np.zeros((2, 50_000), np.float32)
    pipeline = rt.compile(lambda x: x + shunter.random_uniform(seed, (50_000,)))
    for value in (1, 1, 2):
        seed[...] = value
        assert_array_equal(pipeline(x).numpy()[1], shunter.random_uniform(value, (50_000,)).numpy())


@pytest.mark.parametrize("moment", ["evaluate", "keep"])
def test_a_write_during_a_run_gives_one_versions_answer(rt, monkeypatch, moment):
    t = rt.tensor(normal(ROWS, WIDTH))
    pipeline = cosines(rt, t)
    written = write_at_call(monkeypatch, derived, moment, 1, lambda: t.__setitem__(5, t[5] * 3))
    for _ in range(2):
        check(pipeline(Q), Q, t.numpy())
    assert written


def test_it_is_counted_evicted_and_freed_with_its_source(computed):
    array = normal(ROWS * 10, WIDTH)
    with shunter.Runtime(backend="cpu", tuning="off", memory_limit=array.nbytes * 5 // 2) as rt:
        pool, t = rt._engine.hardware.host.pool, rt.tensor(array)
        pipeline = rt.compile(lambda q, t=t: q @ (t * 2).T)
        expected, own = pipeline(Q[:1]).numpy().copy(), array.nbytes
        assert pool.used_bytes >= 2 * own
        assert pool.evictable_bytes >= own
        other = rt.tensor(array)
        assert pool.evictable_bytes == 0
        del other
        assert_allclose(pipeline(Q[:1]).numpy(), expected, atol=1e-4)
        assert len(computed) == 2
        del pipeline, t
        gc.collect()
        assert pool.used_bytes < own // 10


def searching(rt, steps, table):
    steps = [*steps, {"op": "topk", "x": "scores", "k": 3, "out": ["best", "index"]}]
    graph = {"version": 2, "inputs": {"q": {"shape": [-1, WIDTH]}}, "steps": steps, "outputs": ["best", "index"]}
    return rt.load_pipeline(graph, {"t": table})


T = {"ref": "t"}
PRODUCT = {"op": "matmul", "a": "q", "b": T, "transpose_b": True, "out": "products"}
BY_ROWS = {
    "norms": [
        PRODUCT,
        {"op": "norm", "x": T, "axis": 1, "out": "norms"},
        {"op": "divide", "a": "products", "b": "norms", "out": "scores"},
    ],
    "squares": [
        PRODUCT,
        {"op": "multiply", "a": T, "b": T, "out": "squares"},
        {"op": "sum", "x": "squares", "axis": 1, "out": "sums"},
        {"op": "sqrt", "x": "sums", "out": "norms"},
        {"op": "divide", "a": "products", "b": "norms", "out": "scores"},
    ],
    "table": [
        {"op": "norm", "x": T, "axis": 1, "keepdims": True, "out": "norms"},
        {"op": "divide", "a": T, "b": "norms", "out": "unit"},
        PRODUCT | {"b": "unit", "out": "scores"},
    ],
}
PATCHES = [(7, 1), ([9, 4000, 2], 3), (ROWS, 2), (ROWS + 1, 3)]


def patched(rt, t, expected, place, count):
    rows = Q[[0]] * np.arange(2, 2 + count, dtype=np.float32)[:, None] + normal(
        count, WIDTH, seed=len(expected) + count
    )
    places = np.arange(place, place + count) if isinstance(place, int) else place
    expected = np.resize(expected, (max(len(expected), max(places) + 1), WIDTH))
    expected[places] = rows
    return patch_rows(rt._engine, t, place, rows), expected


def check_best(pipeline, scores):
    best, index = pipeline(Q).values()
    assert_array_equal(index.numpy(), np.argsort(-scores)[:, :3])
    assert_allclose(best.numpy(), -np.sort(-scores)[:, :3], rtol=1e-5)


@pytest.mark.parametrize("name", BY_ROWS)
def test_a_patch_computes_only_its_rows(rt, computed, name):
    t = copy_with_room(rt._engine, rt.tensor(expected := normal(ROWS, WIDTH)), ROWS + 100)
    searching(rt, BY_ROWS[name], t)(Q)
    for patch in PATCHES:
        t, expected = patched(rt, t, expected, *patch)
        for _ in range(2):
            check_best(searching(rt, BY_ROWS[name], t), Q @ expected.T.astype(float) / np.linalg.norm(expected, axis=1))
    assert len(computed) == 1


@pytest.mark.parametrize("op", ["mean", "flip", "cumulative_sum"])
def test_a_patch_makes_stale_what_mixes_rows(rt, computed, op):
    steps = [
        {"op": op, "x": T, "axis": 0, "out": "mixed"},
        {"op": "subtract", "a": T, "b": "mixed", "out": "moved"},
        PRODUCT | {"b": "moved", "out": "scores"},
    ]
    t = copy_with_room(rt._engine, rt.tensor(expected := normal(ROWS, WIDTH)), ROWS + 100)
    searching(rt, steps, t)(Q)
    for patch in PATCHES:
        t, expected = patched(rt, t, expected, *patch)
        exact = expected.astype(float)
        check_best(searching(rt, steps, t), Q @ (exact - getattr(np, op)(exact, axis=0)).T)
    assert len(computed) == 1 + len(PATCHES)


def test_a_plan_on_two_devices_keeps_them_too(computed):
    machine = Machine()
    machine.add()
    steps = [step | {"backend": backend} for step, backend in zip(BY_ROWS["norms"], ["cpu", "gpu", "gpu"], strict=True)]
    with machine.runtime(tuning="frozen") as rt:
        t = rt.tensor(normal(ROWS, WIDTH))
        pipeline = searching(rt, steps, t)
        for row in (3, 4):
            t[row] = Q[0] * 2 + row * Q[1]
            for _ in range(3):
                check_best(pipeline, Q @ t.numpy().T.astype(float) / np.linalg.norm(t.numpy(), axis=1))
    assert len(computed) == 2
