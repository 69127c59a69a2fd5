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
