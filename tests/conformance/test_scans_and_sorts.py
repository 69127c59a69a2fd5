import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shunter
from tests.conformance.operands import DTYPES, around, arrays, axes_of, shapes, values
from tests.conformance.reference import SCANS, SORTS


def factors(shape, dtype="float32", kind="usual", seed=0):
    """Floats lie near 1 in size, so that no running product leaves the range."""
    x = values(shape, dtype, kind, seed)
    if x.dtype.kind != "f":
        return x
    near_one = np.sign(x) * np.exp(values(shape, "float64", seed=seed + 1) / 200)
    return np.where(np.isfinite(x), near_one, x).astype(dtype)


@pytest.mark.parametrize("op", ["prod", *SCANS])
@given(data=st.data())
def test_products_and_scans_of_any_shape_strides_and_axis(backend, op, data):
    shape = data.draw(shapes(min_rank=1))
    x = data.draw(arrays(shape, make=factors))
    backend.check(op, x, axis=data.draw(axes_of(shape)))
    if op == "prod":
        backend.check(op, x, keepdims=True)


@pytest.mark.parametrize("op", ["prod", *SCANS])
def test_products_and_scans_in_every_dtype_and_length(backend, op):
    for dtype in DTYPES:
        for axis in (0, 1):
            backend.check(op, factors((67, 37), dtype), axis=axis)
            backend.check(op, factors((0, 3), dtype), axis=axis)
    for shape in backend.affordable([*((3, n) for n in (1, 2, *around(8, 16, 256, 4096))), (1, 70_001), (4097, 19)]):
        backend.check(op, factors(shape), axis=int(shape[0] < 4))


@pytest.mark.parametrize("op", ["prod", "cumulative_prod"])
@pytest.mark.parametrize(("dtype", "large"), [("float32", 2.0**100), ("float64", 2.0**900)])
def test_a_product_whose_running_value_stays_in_range(backend, op, dtype, large):
    x = np.tile(np.array([large, 1 / large], dtype), (20, 501))
    backend.check(op, x, axis=1)
    backend.check(op, x.T.copy(), axis=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_of_factors_of_every_size(backend, dtype):
    limits = np.finfo(dtype)
    for reach in (15, 17, 127, limits.maxexp - 2):
        exponents = values((17, 300), "int32") % reach
        x = np.ldexp(factors((17, 600), dtype), np.stack([exponents, -exponents], -1).reshape(17, 600))
        x[1, :3] = limits.smallest_subnormal, limits.max, 2.0**30
        x[2, 7], x[3, 7], x[4, 7], x[5, 7:9], x[6, :2], x[7, :2] = 0, -np.inf, np.nan, (0, np.inf), limits.max, 1e-30
        backend.check("prod", x, axis=1)
        backend.check("prod", x.T.copy(), axis=0)
    backend.check("prod", factors((9, 20, 70), dtype), axis=(0, 2))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_running_sums_do_not_drift(backend, dtype):
    for shape in backend.affordable([(2**15 + 1, 1), (2**20, 1), (2**14 + 1, 16)]):
        backend.check("cumulative_sum", np.full(shape, 0.1, dtype), axis=0)


@pytest.mark.parametrize("op", SORTS)
@given(data=st.data(), descending=st.booleans())
def test_sorts_of_any_shape_strides_and_axis(backend, op, data, descending):
    shape = data.draw(shapes(min_rank=1))
    backend.check(op, data.draw(arrays(shape)), axis=data.draw(axes_of(shape)), descending=descending)


@pytest.mark.parametrize("op", SORTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_sorts_with_ties_and_edge_values(backend, op, dtype):
    for number, shape in enumerate(backend.affordable([(9, 7), (4, 70), (2, 1025), (1, 20_001)])):
        for kind in ("edge", "tied" if number % 2 else "usual"):
            backend.check(op, values(shape, dtype, kind), descending=(kind == "edge") == (number < 2))


@pytest.mark.parametrize("op", SORTS)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_sorts_of_lengths_around_networks_and_parts(backend, op, dtype):
    for length in backend.affordable([1, *around(4, 16, 32, 64, 128, 192, 384, 2048, 6144), 2**18 + 1]):
        backend.check(op, values((2 if length < 2**18 else 1, length), dtype), descending=length % 3 == 0)


@pytest.mark.parametrize("length", [50, 9000])
def test_argsort_of_values_that_differ_only_in_their_last_bits(backend, length):
    small = values(length, "int64") % 3000 - 1500
    for x in (small, small.astype("uint64"), 1 + small * 2.0**-52, np.where(small % 7, small, small << 50)):
        backend.check("argsort", x)
        backend.check("argsort", x, descending=True)
        backend.check("topk", x, k=length // 5 + 30)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_keeps_the_order_of_zeros(backend, dtype, descending):
    x = values(5000, dtype, "edge")
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    with backend.using(backend.runtime):
        got = shunter.sort(x, descending=descending).numpy()
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(x[x == 0]))


def test_topk_of_many_where_a_sample_misleads(backend):
    x = values(8192)
    for bias in (100, -100):
        backend.check("topk", np.where(np.arange(8192) % 8, x, x + bias), k=2000)
    backend.check("topk", x, k=2000, mask=x < 1)
    backend.check("topk", x[:0], k=40, mask=x[:0] < 1)
