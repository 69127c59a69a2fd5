import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shunter
from tests.conformance.operands import DTYPES, FLOATS, LAYOUTS, arrays, broadcastable_to, dtypes, sizes, values

ORDERS = list(itertools.product("CF", "CF"))


def check_in_each_order(backend, a, b):
    for a_order, b_order in ORDERS:
        backend.check("matmul", a.copy(a_order), b.copy(b_order))


@pytest.mark.parametrize("dtype", [*DTYPES, pytest.param(None, id="mixed")])
@given(data=st.data(), transpose_a=st.booleans(), transpose_b=st.booleans())
def test_any_shapes_strides_batches_and_transposes(backend, dtype, data, transpose_a, transpose_b):
    m, n, k = data.draw(st.permutations([data.draw(sizes), data.draw(sizes) % 66, data.draw(sizes) % 34]))
    batch = tuple(data.draw(st.lists(st.sampled_from([2, 3, 1, 2, 0]), max_size=2)))
    operands = []
    for matrix, transposed in (((m, k), transpose_a), ((k, n), transpose_b)):
        is_vector = data.draw(st.integers(0, 5)) == 5
        shape = (k,) if is_vector else data.draw(broadcastable_to(batch)) + (matrix[::-1] if transposed else matrix)
        operands.append(data.draw(arrays(shape, dtype)))
    result = None if dtype else data.draw(st.none() | dtypes)
    backend.check("matmul", *operands, transpose_a=transpose_a, transpose_b=transpose_b, dtype=result)


@pytest.mark.parametrize("first", DTYPES)
def test_every_pair_of_dtypes_and_every_result_dtype(backend, first):
    for second in DTYPES:
        backend.check("matmul", values((7, 19), first), values((19, 21), second, seed=1))
        backend.check("matmul", values((7, 19), first), values((19, 21), first, seed=1), dtype=second)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_every_remainder_of_a_register_tile(backend, dtype):
    for n in range(1, 67):
        m, k = 1 + n % 19, 1 + n % 37
        order = ORDERS[n % 4]
        backend.check("matmul", values((m, k), dtype).copy(order[0]), values((k, n), dtype, seed=1).copy(order[1]))
    for m in range(1, 19):
        backend.check("matmul", values((m, 9), dtype), values((9, 97 + m), dtype, seed=1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_around_blocks(backend, dtype):
    few_rows = [(1, 1025, 33), (2, 67, 257), (16, 130, 65), (3, 5, 4100), (2, 500, 9), (4, 300, 9)]
    few_columns = [(1025, 1, 33), (131, 3, 255)]
    general = [(17, 49, 513), (97, 65, 256), (25, 530, 70), *([(129, 260, 1025)] if dtype in FLOATS[1:] else [])]
    for m, n, k in backend.affordable_products(few_rows + few_columns + general):
        check_in_each_order(backend, values((m, k), dtype), values((k, n), dtype, seed=1))


def test_float32_against_float16_weights(backend):
    """Large enough to be packed, with rows on both sides of where a block is converted once."""
    sizes = [(1, 257, 67), (2, 130, 259), (3, 49, 131), (7, 95, 70), (47, 65, 260), (48, 33, 300), (100, 81, 64)]
    for m, n, k in backend.affordable_products(sizes):
        check_in_each_order(backend, values((m, k)), values((k, n), "float16", seed=1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_batches_across_several_blocks(backend, layout):
    arrange = LAYOUTS[layout]
    for _, m, n, k in backend.affordable_products([(3, 2, 70, 300), (3, 70, 2, 300), (3, 19, 53, 270)]):
        backend.check("matmul", arrange(values((3, m, k))), arrange(values((k, n), seed=1)))
        backend.check("matmul", arrange(values((m, k))), arrange(values((3, k, n), seed=1)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("data", ["random", "constant"])
def test_the_longest_promised_sum(backend, dtype, data):
    k = 16_384
    for m, n, _ in backend.affordable_products((m, n, k) for m, n in [(1, 1), (1, 20), (20, 1), (3, 17), (33, 34)]):
        if data == "random":
            check_in_each_order(backend, values((m, k), dtype), values((k, n), dtype, seed=1))
        else:
            # Equal terms round the same way each time. How far that goes depends on the term, so rows differ.
            terms = np.linspace(0.1, 1.9, m, dtype=dtype)[:, None], np.linspace(1, 1.7, n, dtype=dtype)
            check_in_each_order(backend, np.broadcast_to(terms[0], (m, k)), np.broadcast_to(terms[1], (k, n)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_stay_in_their_rows_and_columns(backend, dtype):
    for m, n, k in [(2, 37, 21), (37, 2, 21), (19, 67, 70)]:
        a, b = values((m, k), dtype), values((k, n), dtype, seed=1)
        a[-1, -1], a[0, 0], b[0, 0], b[-1, -1] = np.inf, 0, -np.inf, np.nan
        check_in_each_order(backend, a, b)


def test_int8_into_int32_is_exact(backend):
    a, b = np.full((3, 2049), -127, np.int8), np.full((2049, 18), 127, np.int8)
    backend.check_value(-127 * 127 * 2049, "matmul", a, b, dtype="int32")


def test_int8_at_its_extremes_over_an_odd_depth_of_several_blocks(backend):
    for m, n, k in backend.affordable_products([(13, 21, 2051), (50, 70, 33)]):
        a, b = (np.random.default_rng(0).choice(np.int8([-128, -127, 127]), shape) for shape in ((m, k), (k, n)))
        a[0] = b[:, 0] = -128
        for a_order, b_order in ORDERS:
            backend.check("matmul", a.copy(a_order), b.copy(b_order), dtype="int32")


@pytest.mark.parametrize("stray", [None, 65, -65, 127, -128])
def test_int8_against_7_bit_weights_at_their_extremes(backend, stray):
    """AVX2 has a faster way for these, which one larger value would saturate."""
    for m, n, k in backend.affordable_products([(13, 21, 2051), (50, 70, 33), (9, 40, 6), (20, 16, 1)]):
        random = np.random.default_rng(0)
        a, b = random.choice(np.int8([-128, 127]), (m, k)), random.choice(np.int8([-64, 1, 64]), (k, n))
        a[0], a[1], b[:, 0], b[:, -1] = -128, 127, -64, 64
        if stray:
            b[-2 if k > 1 else 0, -1] = stray
        backend.check("matmul", a, b, dtype="int32")


@pytest.mark.parametrize("size", [31, 32, 63, 64])
def test_int8_against_small_weights_whose_16_bit_sums_are_full(backend, size):
    """With AVX2, eight or four of them add up to just under or just over what a run of steps may hold."""
    for m, n, k in backend.affordable_products([(13, 37, 1043), (25, 16, 30)]):
        random = np.random.default_rng(0)
        a, b = random.choice(np.int8([-128, 127]), (m, k)), random.integers(-9, 10, (k, n), np.int8)
        a[0], a[1] = -128, 127
        b[:, 0], b[:16, 1], b[-2:, -1] = -size, size, (127, -128)
        backend.check("matmul", a, b, dtype="int32")
        b[:, 0], b[16:24, 2] = 1, -size
        backend.check("matmul", a.copy("F"), b, dtype="int32")


def test_packed_weights_whose_columns_are_a_power_of_two(backend):
    """No panel's width need divide the room that is left for appending."""
    backend.check("matmul", values((7, 3)), values((3, 4096), seed=1))


def test_bool_products_do_not_wrap_to_false(backend):
    backend.check_value(True, "matmul", np.ones((2, 256), bool), np.ones((256, 2), bool))


def test_an_empty_batch_reads_no_weights(backend):
    backend.check("matmul", values((0, 20, 100)), values((0, 100, 100)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mask_that_is_sparse_in_places(backend, dtype):
    """Its blocks of k are one-hot, dense, empty, and one-hot beside values that are not finite."""
    mask = np.arange(19)[:, None] == values(1000, "uint8") % 17
    mask[:, 300:400], mask[:, 500:750] = values((19, 100), "bool"), False
    b = values((1000, 37), dtype)
    b[900, 3], b[901, 5] = np.inf, np.nan
    if backend.name.startswith("cpu/"):
        check_in_each_order(backend, mask, b)
        backend.check("matmul", np.eye(20, dtype=bool)[values(5000, "uint8") % 20], b[:20])
        # One large term, and thousands that each would just round away beside it.
        terms = np.repeat(np.array([1] + [0.9 * np.finfo(dtype).eps / 2] * 16383, dtype)[:, None], 16, 1)
        backend.check("matmul", np.arange(16)[:, None] == np.zeros(16384), terms)
    else:
        backend.check("matmul", mask[:, 850:950], b[850:950])


def test_a_long_sparse_mask_with_a_group_after_it(backend):
    mask, b = values(1003, "uint8")[:, None] % 16 == np.arange(16), values((1003, 21), "float32", "tied")
    expected = (mask.T @ b) * 2 + b[0]
    backend.check_group("matmul+multiply+add", lambda mask, b: (mask.T @ b) * 2 + b[0], (mask, b), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "float16"])
def test_batches_of_small_matrices(backend, dtype):
    """Each height of a tile, with rows on both sides of one and two vectors."""
    for m, n, k in [(1, 1, 3), (2, 2, 2), (3, 3, 3), (4, 1, 4), (5, 7, 6), (6, 9, 1), (7, 17, 5), (13, 32, 9)]:
        a, b = values((21, m, k), dtype), values((21, k, n), dtype, seed=1)
        backend.check("matmul", a, b)
        backend.check("matmul", a.mT.copy().mT, b.mT.copy().mT)
    backend.check("matmul", values((3, 1, 2, 32), dtype), values((4, 32, 1), dtype, seed=1))
    backend.check("matmul", values((1925, 3), dtype), values((3, 3), dtype, seed=1).T)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_small_results_of_long_sums(backend, dtype):
    """k is divided into parts, with a rest."""
    for m, n, k in backend.affordable_products([(1, 1, 20_011), (3, 3, 4099), (2, 5, 4500), (18, 19, 4101)]):
        check_in_each_order(backend, values((m, k), dtype), values((k, n), dtype, seed=1))
    backend.check("matmul", values((2, 3, 601), dtype), values((2, 601, 4), dtype, seed=1))


@pytest.mark.parametrize("n", [5, 21, 43])
def test_a_bias_a_residual_and_relu_that_tiles_apply(backend, n):
    """Whole numbers, so that every order of the sums is exact. k takes two blocks."""
    random = np.random.default_rng(0)
    a, b, bias, other = (random.integers(-3, 4, x).astype("float32") for x in [(25, 300), (300, n), n, (25, n)])
    other[3, -1] = np.nan
    operands, product = (a, b, bias, other), a @ b
    backend.check_group(
        "matmul+add+add+relu",
        lambda a, b, bias, other: shunter.relu(other + (a @ b + bias)),
        operands,
        np.maximum(product + bias + other, 0),
    )
    backend.check_group(
        "matmul+add+add+multiply",
        lambda a, b, bias, other: (a @ b + other + bias) * other,
        operands,
        (product + other + bias) * other,
    )
    backend.check_group(
        "matmul+add+relu+multiply",
        lambda a, b, bias: shunter.relu(x := a @ b + bias) * x,
        operands[:3],
        np.maximum(product + bias, 0) * (product + bias),
    )


def test_small_products_with_a_group_after_them(backend):
    a, b = values((9, 3, 4), "float32", "tied"), values((9, 4, 2), "float32", "tied")
    backend.check_group("matmul+add", lambda a, b: a @ b + b[0, 0], (a, b), a @ b + b[0, 0])
