"""Writes in place, which reach a buffer that an earlier group filled. Each function also runs on NumPy's arrays."""

import numpy as np
import pytest

from tests.conformance.operands import values
from tests.export.programs import BASELINE, answers, build, declared

slow = pytest.mark.slow


def parts(x, at):
    h = x * 2
    h[1] = x[0]
    h[::-2, 3] = 7
    h[2:, :2] = at[:2]
    return [h]


def overlapping(x, at):
    h = x + 1
    h[1:] += h[:-1]
    h[...] = h[::-1]
    return [h]


def by_indices(x, at):
    h, counts = x - 1, at * 0
    h[at] = x[:3]
    h[:, at] += 5
    counts[1:] = x[0, :2]
    return [h, counts]


def between_reads(x, at):
    h = x * 3
    before = h + 1
    h[0] = 0
    return [before * h, h.T, h[1:]]


def under_an_earlier_view(x, at):
    """Its room in the arena must not go to the values in between."""
    h = x + 2
    rows = h[1:3]
    other = (x * x).max(0) + (x + x).max(0)
    h[1] = other
    return [rows * 2, other]


def into_a_product(x, at):
    h = x @ x.T
    h[at, 0] = -1
    return [h @ x]


FUNCTIONS = (parts, overlapping, by_indices, between_reads, under_an_earlier_view, into_a_product)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("c", {"isa": "portable", "flags": ["-O2"]}),
        ("rust", {"isa": "portable"}),
        pytest.param("elf", {"isa": BASELINE, "mode": "runtime"}, marks=slow),
        pytest.param("elf", {"isa": BASELINE, "mode": "hybrid"}, marks=slow),
    ],
    ids=str,
)
def test_writes_give_what_numpy_gives(rt, tmp_path, target, options):
    inputs = [values((5, 20), "float32", "tied"), np.array([4, -5, 2])]

    def together(x, at):
        return [result for function in FUNCTIONS for result in function(x, at)]

    expected = together(*inputs)
    command = build(rt.compile(together, inputs=declared(inputs)), tmp_path, target, **options)
    for got, wanted in zip(answers(command, inputs, [(x.dtype, x.shape) for x in expected]), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
