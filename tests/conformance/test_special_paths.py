"""Where the CPU leaves its general loops: for numbers, few channels, narrow values and long lines."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from tests.conformance.operands import DTYPES, LAYOUTS, as_operand, edge_values, values

FLOATS = ("float32", "float64")


@pytest.fixture
def backend(backend):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    return backend


def answers(backend, function, *args):
    for runtime in backend.runtimes:
        with backend.using(runtime):
            yield function(*as_operand(runtime, list(args))).numpy()


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "int64", "uint8"])
@pytest.mark.parametrize("op", ["subtract", "multiply", "divide", "minimum", "less", "equal", "bitwise_xor"])
def test_an_operand_that_is_one_number_for_each_row(backend, op, dtype):
    x, column = values((9, 141), dtype, "edge"), values((9, 1), dtype, "edge", seed=1)
    for a, b in ((x, column), (column, x), (x[0], column), (x, column[0, 0, ...])):
        backend.check(op, a, b)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("op", ["floor_divide", "remainder"])
def test_integers_over_one_number(backend, op, dtype):
    top = np.iinfo(dtype).max
    powers = 2 ** np.arange(1, top.bit_length(), 5)
    divisors = np.concatenate([edge_values(dtype), powers, powers + 1, powers - 1, [10, 1000, top // 3]])
    divisors = divisors.astype(dtype)[:, None]
    # A reciprocal is furthest off just under the largest multiple.
    last = top - top % np.maximum(divisors, 1)
    any_size = np.broadcast_to(values(140, dtype, "edge"), (len(divisors), 140))
    backend.check(op, np.hstack([any_size, last, last - 1, -last, -last - 1]), divisors)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_with_one_exponent_for_each_row(backend, dtype):
    exponents = np.array([2, 3, -1, 0.5, -0.5, 1.5, 0, 1, 7, -6, 40.25, 2**22 + 1, np.inf, np.nan], dtype)[:, None]
    backend.check("pow", values(300, dtype, "edge"), exponents)


def test_powers_that_floats_can_hold_are_exact(backend):
    if not backend.traits.plans_for_host:
        pytest.skip("a GPU's pow is its own")
    bases, exponents = np.float32([2, 3, 10, -5, 0.25, 16])[:, None], np.tile(np.arange(8, dtype=np.float32), 9)
    for result in answers(backend, shunter.pow, bases, exponents):
        assert_array_equal(result, np.float64(bases) ** exponents)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a, b, c: a * b + c,
        lambda xp, a, b, c: c + a * 0.1,
        lambda xp, a, b, c: a * 0.1 + 0.7,
        lambda xp, a, b, c: a * b - c,
        lambda xp, a, b, c: (product := a * b) + c - product,
        lambda xp, a, b, c: (a - b) * (a - b),
        lambda xp, a, b, c: xp.clip(a, b, c),
        lambda xp, a, b, c: xp.clip(a, -1, 2),
        lambda xp, a, b, c: xp.sign(a),
        lambda xp, a, b, c: xp.ceil(a),
        lambda xp, a, b, c: xp.trunc(a),
        lambda xp, a, b, c: abs(a) < b,
    ],
)
def test_a_run_of_ops_with_one_kernel_rounds_as_its_steps_do(backend, function, dtype):
    operands = [values(203, dtype, "non-finite", seed) for seed in range(3)]
    with np.errstate(all="ignore"):
        expected = function(np, *operands)

    def compiled(*tensors):
        return shunter.default_runtime().compile(lambda a, b, c: function(shunter, a, b, c))(*tensors)

    for result in answers(backend, compiled, *operands):
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_copies_between_pixels_and_planes(backend, dtype, channels):
    pixels = values((2100, channels), dtype)
    for x in (pixels.T, pixels.T.copy().T, np.broadcast_to(pixels[:, :1].copy(), pixels.shape), pixels.ravel()[::2]):
        backend.check("astype", x, dtype=dtype)


@pytest.mark.parametrize("op", ["sum", "mean", "max", "prod", "norm", "argmin"])
@pytest.mark.parametrize("channels", [1, 3, 4, 5])
def test_reductions_of_points(backend, op, channels):
    points = np.tanh(values((1500, channels), kind="non-finite")) / 64 + 1
    for axis in (0, 1):
        backend.check(op, points, axis=axis)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "float16", "float32"])
@pytest.mark.parametrize("op", ["sum", "max", "min", "norm"])
def test_long_rows_of_narrow_values(backend, op, dtype):
    for shape in backend.affordable([(3, 1001), (150_001,)]):
        backend.check(op, values(shape, dtype), axis=-1)
        backend.check(op, np.full(shape, edge_values(dtype)[-1 if dtype[0] != "f" else 6]), axis=-1)


def test_a_true_byte_that_is_not_1_counts_once(backend):
    mask = np.tile(np.uint8([0, 2, 255, 1, 128]), 300).view(bool)
    for function, expected in ((shunter.sum, 1200), (lambda x: shunter.astype(x, "float32").sum(), 1200)):
        assert all(result == expected for result in answers(backend, function, mask))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["max", "min", "argmax", "argmin"])
def test_extremes_with_a_nan_or_both_infinities_anywhere(backend, op, dtype):
    x = values((150, 150), dtype)
    for stray in (np.nan, np.inf):
        np.fill_diagonal(x, stray)
        np.fill_diagonal(x[:, ::-1], -stray)
        for axis in (0, 1):
            backend.check(op, x, axis=axis)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_the_first_best_of_lines_that_are_shared_or_lie_across(backend, op, dtype):
    for shape in backend.affordable([(70, 17), (2, 1100, 16), (2, 70_000)]):
        for kind, layout in (("tied", "dense"), ("non-finite", "dense"), ("usual", "stepped")):
            for axis in (None, *range(len(shape))):
                backend.check(op, LAYOUTS[layout](values(shape, dtype, kind)), axis=axis)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_lines_that_lie_across_memory(backend, op, dtype):
    x = 30 * values((2, 90, 70), dtype, "non-finite")
    x[0, :, 3] = x[1, 1:, 4] = -np.inf
    for axis in (0, 1):
        backend.check(op, x, axis=axis)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("largest", [True, False])
def test_a_large_topk_whose_sample_misleads(backend, dtype, largest):
    x = values((3, 1600), dtype, "edge")
    x[0, ::8], x[1, ::8] = x[0].max(), np.nanmin(x[1])
    x[2, np.arange(1600) % 8 > 0] = np.nan if dtype in FLOATS else 0
    backend.check("topk", x, k=300, largest=largest)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_in_lines_of_any_length(backend, dtype, side):
    wanted = values((3, 23), dtype, "edge")
    for length in (0, 1, 2, 7, 64, 301):
        line = np.sort(values(length, dtype, "edge", seed=1))
        for result in answers(backend, lambda a, b: shunter.searchsorted(a, b, side), line, wanted):
            assert_array_equal(result, np.searchsorted(line, wanted, side), strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_int64_becomes_the_nearest_float(backend, dtype):
    near = [sign * (2**bits + 2 ** (bits - 24)) + np.arange(-4, 4) for bits in (30, 50, 51, 54, 62) for sign in (1, -1)]
    x = np.concatenate([values(40, "int64") >> 13, *near, values(200, "int64", "edge")])
    for result in answers(backend, lambda x: shunter.astype(x, dtype), x):
        assert_array_equal(result, x.astype(dtype))


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_of_float64_without_nan(backend, descending):
    for (length,) in backend.affordable([(5,), (77,), (40_000,)]):
        x = np.nan_to_num(values(length, "float64", "edge"), posinf=np.inf, neginf=-np.inf) + 0
        backend.check("sort", x, descending=descending)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_many_integers_added_into_few_bins(backend, dtype):
    indices = values(40_001, "int64") % 14 - 7
    for given in (values(40_001, dtype), values(1, dtype)):
        backend.check("scatter", values(7, dtype), indices, given, combine="add")
    indices[20_000] = 7
    backend.check("scatter", values(7, dtype), indices, given, combine="add")
