"""Ops that are one function over others, and the views that repeat elements."""

import warnings

import numpy as np
import pytest

import shunter
from tests.conformance.operands import DTYPES, LAYOUTS, as_operand, values
from tests.conformance.reference import COMPOSITES, REFERENCES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", COMPOSITES)
def test_a_composite_at_several_sizes_and_strides(backend, op, dtype):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    layouts = list(LAYOUTS.values())
    shapes = [(5, 7), (1, 1), (33, 130), (2, 1), (1, 9)] if backend.name.startswith("cpu") else [(5, 7)]
    for number, shape in enumerate(shapes):
        kind, laid_out = ("usual", "non-finite", "tied")[number % 3], layouts[(number + len(dtype)) % len(layouts)]
        arrays = [values(shape, dtype, kind, seed) for seed in (0, 1)]
        if op == "var" and dtype.endswith("int64") and kind != "tied":
            # Sums of wider ones round in float64, and then a repeated value has no variance of 0, in NumPy either.
            arrays = [x >> 24 for x in arrays]
        x, y = map(laid_out, arrays)
        for args in COMPOSITES[op].cases(x, y):
            with warnings.catch_warnings(action="ignore"), backend.using(backend.runtime):
                expected = REFERENCES[op](*args)
                for _ in range(2):  # the second does not come through Python
                    result = getattr(shunter, op)(*as_operand(backend.runtime, list(args)))
                    assert not expected.fault_in(result.numpy()), args
                    assert result.backend == backend.name


def test_views_that_repeat_feed_any_kernel(backend):
    x = values((3, 40), "float32", "tied")
    backend.check("broadcast_to", x[:, :1], (2, 3, 5))
    backend.check("sliding_window", x, 2, axis=0)
    if backend.has_every_op:
        weights, windows = values(5, "float32", "tied"), np.lib.stride_tricks.sliding_window_view(x, 5, -1)
        with backend.using(backend.runtime):
            convolved = shunter.sliding_window(x, 5) @ weights
            pooled = backend.runtime.compile(lambda x: shunter.sliding_window(x + 1, 5)[:, ::2].max(-1))(x)
        np.testing.assert_array_equal(convolved.numpy(), windows @ weights)
        np.testing.assert_array_equal(pooled.numpy(), windows[:, ::2].max(-1) + 1)
