"""Searches as people write them stay screened, give the answer of scoring every row, and say why if they do not."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from shunter import astype, maximum, sqrt, topk, where
from shunter._backends.cpu import simd
from shunter._dispatch.measurements import Measurement
from shunter._execution.fast_paths import fast_path_notes
from shunter._execution.trials import Trials
from shunter.linalg import norm
from tests.pipelines.plans import plan_of, variants_of

ROWS, WIDTH, K = 12_000, 48, 4


def whole(*shape, seed=0):
    """So that a product is the same in any order of summing."""
    return np.random.default_rng(seed).integers(-200, 201, shape).astype(np.float32)


def resident(rt):
    t = whole(ROWS, WIDTH)
    t[::97], t[5] = t[1], 0
    squares = (t * t).sum(1)
    arrays = {"t": t, "squares": squares, "norms": np.sqrt(squares), "bias": whole(ROWS, seed=2) * 100}
    return SimpleNamespace(
        tenants=rt.tensor(np.arange(ROWS) % 61), **{name: rt.tensor(x) for name, x in arrays.items()}
    )


@pytest.fixture(scope="module")
def rt():
    with shunter.Runtime(backend="cpu", tuning="frozen") as runtime:
        yield runtime


@pytest.fixture(scope="module")
def r(rt):
    return resident(rt)


def notes(pipeline, *inputs):
    linked, tensors = pipeline._prepare(inputs, {})
    tensors += linked.refs
    return "\n".join(fast_path_notes(linked.plans, linked.plans.find_placed(tensors, linked.sizes), tensors))


def distances(q, r):
    return shunter.sum(q * q, -1, keepdims=True) - 2 * (q @ r.t.T) + shunter.sum(r.t * r.t, -1)


FORMS = {
    "stored norms": lambda q, r: q @ r.t.T / r.norms,
    "both norms": lambda q, r: q @ r.t.T / maximum(norm(q, axis=-1, keepdims=True) * norm(r.t, axis=-1), 1e-8),
    "inverse norms": lambda q, r: (1 / (r.norms + 1e-6)) * (q @ r.t.T),
    "norms as a column": lambda q, r: q @ r.t.T / (norm(r.t, axis=1, keepdims=True).T + 1),
    "L2": lambda q, r: r.squares - 2 * q @ r.t.T,
    "L2 by einsum": lambda q, r: shunter.einsum("nd,nd->n", r.t, r.t) - 2 * shunter.einsum("...d,nd->...n", q, r.t),
    "distance": lambda q, r: -sqrt(maximum(distances(q, r), 0)),
    "power": lambda q, r: distances(q, r) ** 0.5,
    "square": lambda q, r: (q @ r.t.T) ** 2,
    "kernel": lambda q, r: shunter.exp(-distances(q, r) / 1e6),
    "logistic": lambda q, r: shunter.sigmoid(q @ r.t.T * -1e-6) + shunter.tanh(r.bias),
    "clip": lambda q, r: shunter.clip(q @ r.t.T / r.norms, -300, 300),
    "without NaN": lambda q, r: where(shunter.isnan(s := q @ r.t.T / r.norms), 0, s),
    "zero scale": lambda q, r: 0 * (q @ r.t.T) + r.bias,
    "tenant": lambda q, r: where(r.tenants == 7, q @ r.t.T / r.norms, -np.inf),
    "other tenants": lambda q, r: r.bias + where(r.tenants == 7, -1e30, q @ r.t.T),
    "table first": lambda q, r: (r.t @ q.T).T / r.norms,
    "a new axis": lambda q, r: (q @ r.t.T + r.bias)[None],
}


@pytest.mark.parametrize("shape", [(WIDTH,), (3, WIDTH)], ids=["vector", "matrix"])
@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_screened_and_gives_what_its_ops_give_one_by_one(rt, r, name, shape):
    q = rt.tensor(whole(*shape, seed=1))
    scores = FORMS[name](q, r)
    for largest in (True, False):
        search = rt.compile(lambda q, largest=largest: topk(FORMS[name](q, r), K, largest=largest))
        for _ in range(3):
            for got, wanted in zip(search(q), topk(scores, K, largest=largest), strict=True):
                assert_array_equal(got.numpy(), wanted.numpy(), strict=True)
            rt.synchronize()
        assert "screened" in variants_of(search, q), notes(search, q)
        assert "because" not in notes(search, q)


@pytest.mark.parametrize("view", [lambda s: s[:, 0], lambda s: s.reshape(-1), lambda s: s.T, lambda s: s.T[0]])
def test_a_view_of_one_querys_scores_with_a_mask(rt, r, view):
    def function(q):
        return topk(view(r.t @ q) * 2, K, mask=r.tenants < 30)

    search, q = rt.compile(function), rt.tensor(whole(WIDTH, 1, seed=1))
    for _ in range(3):
        for got, wanted in zip(search(q), function(q), strict=True):
            assert_array_equal(got.numpy(), wanted.numpy(), strict=True)
    assert "screened" in variants_of(search, q)


def test_a_screened_plan_shows_the_plain_kernel_and_that_its_time_depends_on_the_filter(rt, r):
    search, q = rt.compile(lambda q: topk(q @ r.t.T, K, mask=r.tenants < 30)), rt.tensor(whole(1, WIDTH, seed=1))
    for _ in range(3):
        search(q)
    kernel = plan_of(search, q)["actions"][-1]
    assert kernel["variant"].startswith("screened")
    own = [each["variant"] for each in kernel["alternatives"] if each["backend"] == kernel["backend"]]
    assert any("screened" not in variant for variant in own)
    assert "filter" in kernel["notes"][0]


def test_a_square_of_scores_needs_no_power(rt, r):
    """A power has no bounds where a score may be negative."""
    search = rt.compile(lambda q: topk((q @ r.t.T) ** 2, K))
    assert plan_of(search, whole(1, WIDTH))["actions"][-1]["group"] == "matmul+multiply+topk"


def test_a_table_that_is_normalized_in_the_pipeline(rt, r):
    search = rt.compile(lambda q: topk(q @ (r.t / maximum(norm(r.t, axis=1, keepdims=True), 1e-9)).T, K)[1])
    q, t = whole(2, WIDTH, seed=1), r.t.numpy().astype(float)
    scores = q @ t.T / np.maximum(np.linalg.norm(t, axis=1), 1e-9)
    for _ in range(3):
        assert_array_equal(search(q).numpy(), np.argsort(-scores, kind="stable")[:, :K])
    assert "screened" in variants_of(search, q)
    assert notes(search, q).endswith("computed from resident tensors alone, and kept until they change")


@pytest.mark.parametrize("queries", [1, 24])
def test_equal_rows_tie_under_a_narrow_filter(rt, queries):
    random = np.random.default_rng(0)
    t = rt.tensor(np.tile(random.standard_normal(100, np.float32), (9000, 1)))
    q, visible = random.standard_normal((queries, 100), np.float32), np.arange(9000) % 211 == 0
    visible[4000:4100] = True
    search = rt.compile(lambda q, visible: topk(q @ t.T, 30, mask=visible)[1])
    for _ in range(3):
        assert search(q, visible).tolist() == [np.flatnonzero(visible)[:30].tolist()] * queries


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, r: topk(shunter.softmax(q @ r.t.T), K), "softmax (step 2) stands between them"),
        (lambda q, r: (s := q @ r.t.T, topk(s, K)), "are an output too"),
        (lambda q, r: topk(s := q @ r.t.T, K)[0] / shunter.sum(s), "reads the scores too"),
        (lambda q, r: topk(q @ r.t.T / astype(r.norms, "float64"), K), "the scores become float64"),
        (lambda q, r: topk(astype(q, "float16") @ astype(r.t, "float16").T, K), "rounded to float16"),
        (lambda q, r: topk(q @ r.t.T, 2000), "k is above 1,024"),
        (lambda q, r: topk((q @ r.t.T)[:, 1:], K), "reads a slice or another view"),
        (lambda q, r: topk(shunter.sin(q @ r.t.T), K), "the scores go through sin"),
        (lambda q, r: topk(q @ r.t.T, 200), "the table is too small"),
        (lambda q, r: topk(astype(q, "float64") @ r.t.T, K), "computed in float64"),
        (lambda q, r: topk(q[:, ::2] @ r.t[:, ::2].T, K), "rows are not contiguous"),
        (lambda q, r: topk(q @ (r.t + q[0]).T, K), "its table is computed at every run"),
    ],
)
def test_the_notes_say_what_is_in_the_way(rt, r, function, reason):
    assert reason in notes(rt.compile(lambda q: function(q, r)), whole(2, WIDTH))


def test_the_notes_follow_the_tables_state():
    q, array = whole(1, WIDTH), whole(ROWS, WIDTH)

    def notes_after(calls, table=None, **options):
        with shunter.Runtime(backend="cpu", tuning="frozen", **options) as rt:
            t = rt.tensor(array) if table is None else table
            search = rt.compile(lambda q, t: topk(q @ t.T, K))
            for _ in range(calls):
                search(q, t)
            return notes(search, q, t)

    assert "has not been searched since it was written" in notes_after(0)
    assert notes_after(2) == ""
    assert "deterministic" in notes_after(2, deterministic=True)
    assert "others can write" in notes_after(2, array)
    assert "no room for the table's sketch" in notes_after(3, memory_limit=array.nbytes * 6 // 5)


def test_a_screened_variant_that_loses_its_trial_is_not_used(monkeypatch, tmp_path):
    def measure(self, contender):
        seconds = contender.estimate * (50 if contender.variant.is_screened else 1)
        return Measurement(seconds, contender.estimate, 1.0)

    monkeypatch.setattr(Trials, "measure", measure)
    monkeypatch.setattr(simd, "_WORTH_COMPARING", np.inf)
    with shunter.Runtime(backend="cpu", cache_dir=tmp_path) as rt:
        t, q = rt.tensor(whole(ROWS, WIDTH)), whole(40, WIDTH)
        search = rt.compile(lambda q: topk(q @ t.T, K))
        for _ in range(3):
            search(q)
            search.explain(q)
            rt._engine.tuner.finish()
        assert "because by its trial it is no faster than" in notes(search, q)
