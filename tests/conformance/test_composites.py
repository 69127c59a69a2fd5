"""Ops that are one function over others, and the views that repeat elements."""

import inspect
import warnings

import numpy as np
import pytest

import shunter
from tests.conformance.composite_table import AXIS_VIEWS, COMPOSITES, EXTENDED, SCALAR_COMPOSITES, function_of
from tests.conformance.operands import DTYPES, FLOATS, LAYOUTS, as_operand, edge_values, values
from tests.conformance.reference import RefusedError

TABLE = COMPOSITES | EXTENDED


def check(backend, op, reference, args, keywords):
    with warnings.catch_warnings(action="ignore"), backend.using(backend.runtime):
        try:
            expected = reference(*args, **keywords)
        except RefusedError as refused:
            with pytest.raises(refused.error, match=f"^{op}: "):
                function_of(op)(*as_operand(backend.runtime, list(args)), **keywords)
            return
        keywords = {name: as_operand(backend.runtime, x) for name, x in keywords.items()}
        for _ in range(2):  # the second does not come through Python
            results = function_of(op)(*as_operand(backend.runtime, list(args)), **keywords)
            pairs = zip(results, expected, strict=True) if isinstance(expected, tuple) else [(results, expected)]
            for result, wanted in pairs:
                assert not (fault := wanted.fault_in(result.numpy())), f"{fault}, for {args} and {keywords}"
                assert op in AXIS_VIEWS or result.backend == backend.name
        # A result may lie in memory in another order than `out` does.
        if not isinstance(results, tuple) and "out" in inspect.signature(function_of(op)).parameters:
            out = backend.runtime.zeros(results.shape, results.dtype)
            function_of(op)(*as_operand(backend.runtime, list(args)), **keywords, out=out)
            assert not (fault := expected.fault_in(out.numpy())), f"{fault} in out, for {args} and {keywords}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", TABLE)
def test_a_composite_at_several_sizes_and_strides(backend, op, dtype):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    layouts = list(LAYOUTS.values())
    shapes = [(5, 7), (1, 1), (33, 130), (2, 1), (1, 9)] if backend.name.startswith("cpu") else [(5, 7)]
    for number, shape in enumerate(shapes if dtype in ("float32", "int32") else shapes[:3:2]):
        kind, laid_out = ("usual", "non-finite", "tied")[number % 3], layouts[(number + len(dtype)) % len(layouts)]
        arrays = [values(shape, dtype, kind, seed) for seed in (0, 1)]
        if op in ("var", "std") and dtype.endswith("int64") and kind != "tied":
            # Sums of wider ones round in float64, and then a repeated value has no variance of 0, in NumPy either.
            arrays = [x >> 24 for x in arrays]
        for args, keywords in TABLE[op].calls(*map(laid_out, arrays)):
            check(backend, op, TABLE[op].reference, args, keywords)


def scalar_arguments(op, dtype):
    """The edges of the dtype; and for floats, values of every size, and those near 1 and near where sinh overflows."""
    x = edges = edge_values(dtype)
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        near_one, top = 1 + np.geomspace(float(limits.eps), 9, 40), np.log(float(limits.max))
        sizes = [
            *np.exp(np.linspace(np.log(float(limits.tiny)) + 2, top - 1, 200)),
            *near_one,
            *1 / near_one,
            top + 0.6,
        ]
        x = np.concatenate([edges, sizes, np.negative(sizes), np.linspace(-7, 7, 57)]).astype(dtype)
    return (x,) if SCALAR_COMPOSITES[op].arity == 1 else (x[:, None], edges)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", SCALAR_COMPOSITES)
def test_a_scalar_composite_over_its_whole_range(backend, op, dtype):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    check(backend, op, SCALAR_COMPOSITES[op], scalar_arguments(op, dtype), {})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_answers_are_exact(backend, dtype):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    limits = np.finfo(dtype)
    twos, tens = (
        np.arange(limits.minexp, limits.maxexp),
        np.arange(-37, 38) if dtype == "float32" else np.arange(-307, 308),
    )
    with backend.using(backend.runtime):
        assert shunter.log2((2.0**twos).astype(dtype)).tolist() == twos.tolist()
        assert shunter.log10(np.array([float(f"1e{n}") for n in tens], dtype)).tolist() == tens.tolist()
        assert shunter.hypot(np.array([3, 5, 20], dtype), np.array([4, 12, 21], dtype)).tolist() == [5, 13, 29]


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
