"""Searches that a first pass over a sketch could get wrong. Every sum is exact, so all variants agree to the bit."""

import numpy as np
import pytest

import shunter
from tests.conformance.reference import REFERENCES


def check_search(backend, queries, rows, count, mask=None, largest=True):
    def function(queries, rows, *mask):
        return shunter.topk(queries @ rows.T, count, largest=largest, mask=mask[0] if mask else None)

    with np.errstate(all="ignore"):
        scores = (queries.astype(np.float64) @ rows.astype(np.float64).T).astype(np.float32)
    expected = (x.values for x in REFERENCES["topk"](scores, count, largest=largest, mask=mask))
    backend.check_group("matmul+topk", function, (queries, rows, *[mask] * (mask is not None)), *expected)
    if backend.traits.plans_for_host:
        assert any(name.startswith("screened") for name in backend.variants_run)


def numbers(shape, most, seed=0):
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(np.float32)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_rows_of_different_scales(backend, dtype, largest):
    for m, n, k, count in backend.affordable_products([(1, 2500, 33, 10), (8, 700, 16, 3), (200, 130, 17, 1)]):
        rows = numbers((n, k), 100, seed=1)
        if dtype != "int8":
            rows = (rows * 9 + 1) * 2 ** numbers((n, 1), 2)
        check_search(backend, numbers((m, k), 90), rows.astype(dtype), count, largest=largest)


def test_a_winner_whose_every_term_is_rounded_down_beats_rows_that_are_rounded_up(backend):
    rows = np.full((900, 32), 4 + 33 / 64, np.float32)  # whose sketches have 5
    rows[:, 0], rows[:, -1] = 127, -1 - 31 / 64
    rows[700, 1:] = 4 + 31 / 64  # whose sketch has 4, and is 25 behind
    rows[700, -1] = -1 + 31 / 64
    assert (rows[700].sum() - rows[0].sum()) == pytest.approx(1 / 32)
    check_search(backend, np.ones((1, 32), np.float32), rows, 2)


def test_a_query_whose_small_terms_vanish_from_its_sketch(backend):
    queries = np.ones((2, 20), np.float32)
    queries[:, 0] = 2**20
    rows = numbers((600, 20), 127)
    rows[:, 0] = 0
    check_search(backend, queries, rows, 5)


def test_rows_that_all_tie_or_nearly(backend):
    rows = np.tile(numbers((1, 24), 2000), (6000, 1))
    rows[[3, 2500, 5999], 0] += 1
    queries = np.abs(numbers((3, 24), 9, seed=1)) + 1
    queries[1] = 0
    check_search(backend, queries, rows, 4)


@pytest.mark.parametrize("largest", [True, False])
def test_values_that_no_sketch_holds(backend, largest):
    rows, queries = numbers((800, 18), 50), np.abs(numbers((5, 18), 9, seed=1)) + 1
    rows[[7, 300, 799], [0, 5, 17]] = np.nan, np.inf, -np.inf
    rows[20:24] *= 2.0**70
    rows[400:] *= 2.0**-60
    rows[500] = 0
    queries[1, 2], queries[2, 3] = np.nan, np.inf
    queries[3] *= 2.0**-58
    check_search(backend, queries, rows, 6, largest=largest)
    check_search(backend, queries * 2.0**55, rows[400:], 6, largest=largest)


def test_masks_that_leave_few_rows_or_none(backend):
    mask = np.random.default_rng(0).random((4, 3000)) < np.array([[0.5], [0.01], [0.001], [0]])
    check_search(backend, numbers((4, 16), 90), numbers((3000, 16), 900, seed=1), 8, mask)


def check_scores(backend, scores, queries, rows, *others, count=5, largest=True):
    """`scores(ops, product, *others)` uses only ops that NumPy rounds as we do."""

    def function(queries, rows, *others):
        return shunter.topk(scores(shunter, queries @ rows.T, *others), count, largest=largest)

    with np.errstate(all="ignore"):
        product = (queries.astype(np.float64) @ rows.astype(np.float64).T).astype(np.float32)
        expected = [x.values for x in REFERENCES["topk"](scores(np, product, *others), count, largest=largest)]
    backend.variants_run.clear()
    backend.check_group(None, function, (queries, rows, *others), *expected)
    if backend.traits.plans_for_host:
        assert any(name.startswith("screened") for name in backend.variants_run)


def with_odd_values(x, seed):
    x, random = x.copy(), np.random.default_rng(seed)
    x.flat[random.choice(x.size, 5, replace=False)] = 0, -0.0, np.inf, -np.inf, np.nan
    return x


# Each takes the product, a number for each row of the table, and one for each query.
SCORES = {
    "cosine": lambda ops, s, row, query: s / (row * query),
    "scaled": lambda ops, s, row, query: query * s * row + row,
    "clipped": lambda ops, s, row, query: ops.minimum(ops.maximum(s / row, -9), 9) * query,
    "clipped product": lambda ops, s, row, query: ops.minimum(ops.maximum(s * row, -9), 9),
    "distance": lambda ops, s, row, query: -ops.sqrt(row * query - s / 4 + query),
    "similarity": lambda ops, s, row, query: 1 / (query + ops.maximum(row - s, 0)),
    "hidden": lambda ops, s, row, query: ops.where(row < query, s, -np.inf) * query,
    "filled": lambda ops, s, row, query: ops.where(row > query, 0, s) - row,
    "threshold": lambda ops, s, row, query: ops.where((s > row) & (s <= 9000), s, query),
    "without NaN": lambda ops, s, row, query: ops.where(s / row != s / row, -np.inf, s / row),
    "twice": lambda ops, s, row, query: ops.abs(s) * (s - row) + s / query - ops.floor(s / 7),
}


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("name", SCORES)
def test_ops_between_the_product_and_topk(backend, name, largest):
    if not backend.traits.plans_for_host:
        pytest.skip("only the CPU screens, and GPUs may round a quotient otherwise")
    rows, queries = numbers((1100, 17), 200, seed=1), numbers((7, 17), 30)
    rows[::50] = rows[3]
    rows[[5, 700]], queries[0, 1:] = 0, 0
    rows[[9, 800], 0] = 0  # so that a product is zero, inside its bounds
    of_rows, of_queries = numbers((1100,), 400, seed=2), with_odd_values(numbers((7, 1), 90, seed=3), 0)
    check_scores(backend, SCORES[name], queries, rows, np.abs(of_rows) + 1, np.abs(of_queries), largest=largest)
    of_rows = with_odd_values(of_rows, 1)
    of_rows[[5, 9, 800]] = 0, 0, np.inf
    check_scores(backend, SCORES[name], queries, rows, of_rows, of_queries, largest=largest)


@pytest.mark.parametrize(("queries", "share"), [(1, 0), (1, 0.03), (20, 0.002), (20, 0.03), (3, 0.6)])
def test_filters_of_any_width(backend, queries, share):
    if not backend.traits.plans_for_host:
        pytest.skip("only the CPU skips rows")
    random, rows = np.random.default_rng(0), numbers((2100, 16), 200, seed=1)
    rows[::7], rows[[4, 2000], 3] = rows[1], np.nan
    q, bias = numbers((queries, 16), 30), numbers((2100,), 999, seed=2)
    for mask in (random.random(2100) < share, random.random((queries, 2100)) < share):
        check_search(backend, q, rows, 6, mask)
        check_scores(backend, lambda ops, s, mask: ops.where(mask, s, -np.inf), q, rows, mask)
        check_scores(backend, lambda ops, s, mask: ops.where(mask, -9000, s), q, rows, ~mask, largest=False)
        check_scores(backend, lambda ops, s, mask, bias: ops.where(mask, 7, s) + bias, q, rows, ~mask, bias)


def test_a_filtered_cosine_search_follows_its_resident_table(backend):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    rt, random = backend.runtime, np.random.default_rng(0)
    rows, queries = random.standard_normal((1500, 32), np.float32), random.standard_normal((2, 32), np.float32)
    table, tenants = rt.tensor(rows), np.arange(1500) % 3

    @rt.compile
    def search(q, visible):
        return shunter.topk(shunter.where(visible, q @ table.T / shunter.norm(table, axis=1), -np.inf), 4)

    for factor in (1, 50):
        table[7] = rows[7] = factor * queries[0]
        scores = queries.astype(np.float64) @ rows.T / np.linalg.norm(rows, axis=1)
        scores[:, tenants != 1] = -np.inf
        for _ in range(3):
            with backend.using(rt):
                values, indices = search(queries, tenants == 1)
            assert values.backend == backend.name
            np.testing.assert_array_equal(indices.numpy(), np.argsort(-scores)[:, :4])
            np.testing.assert_allclose(values.numpy(), -np.sort(-scores)[:, :4], rtol=1e-5)
