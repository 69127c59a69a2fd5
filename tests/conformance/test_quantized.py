"""Products with quantized matrices and rows taken from them, against the format as NumPy reads it."""

import numpy as np
import pytest

import shunter
from shunter._functions.calling import as_tensor
from tests.conformance.operands import DTYPES, LAYOUTS, NON_FINITE, around
from tests.conformance.quantized import bound_of, matrix_in, weights, with_zero_points
from tests.conformance.test_layers import unit

BITS = 16, 8, 4


@pytest.fixture(autouse=True)
def _only_with_every_op(backend):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")


def check_product(backend, x, q, is_whole=False):
    """Rounding leaves whole numbers as they are, or nearly, if each block of them reaches 127."""
    w = matrix_in(q)
    with np.errstate(all="ignore"):
        wanted, bound = x.astype("float32").astype("float64") @ w.T, bound_of(x, q, 2**-15 if is_whole else None)
    for way, result in backend.answers(lambda x: shunter.matmul(as_tensor(x), q, transpose_b=True), (x,)):
        assert (result.backend, result.dtype, result.shape) == (backend.name, "float32", wanted.shape)
        got, is_finite = result.numpy(), np.isfinite(wanted)
        np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite], way)
        assert (abs(got[is_finite] - wanted[is_finite]) <= bound[is_finite]).all(), f"{x.shape} by {q}, {way}"


def whole_numbers(*shape):
    x = np.random.default_rng(0).integers(-127, 128, shape).astype("float32")
    x[..., ::32] = 127
    return x


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 9, 19])
def test_around_the_edges_of_tiles(backend, bits, rows):
    # Each number of panels that a tile takes at once, and widths around a word, a block and a running sum.
    sizes = zip([1, *around(16, 48), 32, 113, 209], [257, 1, 7, 31, 32, 33, 255, 256, 97, 64], strict=True)
    for columns, width in sizes:
        check_product(backend, whole_numbers(rows, width), shunter.quantize(weights(columns, width), bits), True)


@pytest.mark.parametrize("bits", BITS)
def test_in_many_blocks(backend, bits):
    sizes = [(1, 1100, 200), (2, 40, 3000), (17, 100, 600), (49, 70, 300), (400, 20, 40), (130, 300, 530)]
    for rows, columns, width in backend.affordable_products(sizes):
        check_product(backend, unit((rows, width)), shunter.quantize(weights(columns, width), bits))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("group", [8, 16, 64, 96, 4096])
def test_other_groups_and_wide_scales(backend, bits, group):
    for rows, factor in ((1, 1), (3, 1e-12), (18, 1e12)):
        q = shunter.quantize(factor * weights(70, 300), bits, group)
        assert q._parts[1].dtype == ("float16" if factor == 1 else "float32")
        check_product(backend, whole_numbers(rows, 300), q, True)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("rows", [1, 6])
def test_the_largest_terms_do_not_saturate_and_long_sums_do_not_drift(backend, bits, rows):
    w = np.repeat(np.float32([[1], [-1], [0.1]]), 16_384, 1)
    w[:2, ::32] *= -1.0
    for value in (127, -127, 0.1):
        check_product(backend, np.full((rows, 16_384), value, "float32"), shunter.quantize(w, bits), True)


@pytest.mark.parametrize("bits", BITS)
def test_x_of_any_dtype_layout_and_rank(backend, bits):
    q = shunter.quantize(weights(20, 64), bits)
    for dtype in DTYPES:
        check_product(backend, unit((2, 64), dtype), q)
    for layout in LAYOUTS.values():
        check_product(backend, layout(unit((2, 3, 64))), q)
    for shape in ((64,), (0, 64)):
        check_product(backend, unit(shape), q)
    check_product(backend, unit((3, 0)), shunter.quantize(weights(5, 0), bits))
    check_product(backend, unit((3, 5)), shunter.quantize(weights(0, 5), bits))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("rows", [1, 18])
def test_x_that_cannot_be_rounded(backend, bits, rows):
    q = shunter.quantize(weights(20, 70), bits)
    for value in NON_FINITE:
        (x := unit((rows, 70)))[-1, 40] = value
        check_product(backend, x, q)
    for factor in (1e34, 1e-30, 0):
        check_product(backend, unit((rows, 70)) * np.float32(factor), q)


@pytest.mark.parametrize(("bits", "group"), [(8, 32), (8, 96), (4, 16), (4, 32)])
@pytest.mark.parametrize("rows", [1, 3, 18])
def test_zero_points(backend, bits, group, rows):
    q, x = with_zero_points(shunter.quantize(weights(70, 300), bits, group)), whole_numbers(rows, 300)
    check_product(backend, x, q, True)
    x[-1, 290] = np.inf
    check_product(backend, x, q, True)


@pytest.mark.parametrize("rows", [1, 18])
def test_sixteen_bits_hold_what_is_not_finite(backend, rows):
    (w := weights(20, 33))[[0, 7, 19], [32, 0, 5]] = NON_FINITE
    check_product(backend, unit((rows, 33)), shunter.quantize(w, 16))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("rows", [1, 19])
def test_elementwise_ops_join_the_product(backend, bits, rows):
    q, x, bias, other = shunter.quantize(weights(150, 64), bits), unit((rows, 64)), unit(150), unit((rows, 150))

    def layer(x, bias, other):
        return shunter.relu(x @ q.T + bias) - other

    wanted = np.maximum(x @ matrix_in(q).T + bias, 0) - other
    for runtime in backend.runtimes:
        with backend.using(runtime):
            result = (pipeline := runtime.compile(layer))(x, bias, other)
            assert " quantized_matmul+add+relu+subtract " in pipeline.explain(x, bias, other)
        assert (abs(result.numpy() - wanted) <= bound_of(x, q) + 1e-6).all()


@pytest.mark.parametrize("bits", BITS)
def test_taken_rows_are_exact(backend, bits):
    for rows, width, group in ((37, 45, 16), (16, 64, 32)):
        q = shunter.quantize(weights(rows, width), bits, group)
        w, indices = matrix_in(q).astype("float32"), np.array([[0, rows - 1, -1], [-rows, 15, 3]])
        with backend.using(backend.runtime):
            taken = shunter.take(q, backend.runtime.tensor(indices))
            filled = shunter.take(q, backend.runtime.tensor([1, shunter.NO_INDEX]), fill=-2)
            with pytest.raises(IndexError, match=f"take: .*index {rows} is out of range"):
                shunter.take(q, backend.runtime.tensor([rows])).numpy()
        assert taken.backend == backend.name
        np.testing.assert_array_equal(taken.numpy(), w[indices], strict=True)
        np.testing.assert_array_equal(filled.numpy(), [w[1], np.full(width, -2)])


def test_a_bad_index_is_found_among_other_ops(backend):
    q = shunter.quantize(weights(37, 45))
    with backend.using(backend.runtime), pytest.raises(IndexError, match="index 40 is out of range"):
        backend.runtime.compile(lambda ids: shunter.softmax(shunter.take(q, ids)).sum())(np.array([40])).numpy()
