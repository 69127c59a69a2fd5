import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
