import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conformance.operands import DTYPES, LAYOUTS, around, arrays, axes_of, edge_values, shapes, sizes, values
from tests.conformance.reference import NO_INDEX


@given(data=st.data(), index_dtype=st.sampled_from(["int64", "int32"]), layout=st.sampled_from(list(LAYOUTS)))
def test_take_of_any_shape_strides_and_axis(backend, data, index_dtype, layout):
    shape = data.draw(shapes(min_rank=1))
    axis = data.draw(axes_of(shape))
    length = max(1, shape[axis])
    indices = values(data.draw(st.lists(st.integers(0, 5), max_size=2)), index_dtype) % (2 * length) - length
    backend.check("take", data.draw(arrays(shape)), LAYOUTS[layout](np.asarray(indices)), axis=axis)


@pytest.mark.parametrize("dtype", DTYPES)
def test_take_of_many_rows_and_elements(backend, dtype):
    indices = values(3000, "int8") % 50
    for shape, axis in (((50,), 0), ((50, 17), 0), ((3, 50), 1)):
        backend.check("take", values(shape, dtype, "edge"), indices, axis=axis)


@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**63), 2**63 - 1, NO_INDEX - 1, NO_INDEX + 1, -NO_INDEX])
def test_an_index_out_of_range_is_an_error(backend, index):
    for shape in ((5,), (5, 3), (5, 0)):
        backend.check("take", values(shape), np.array([0] * 5000 + [index]))
        backend.check("take", values(shape), np.array([NO_INDEX, index]), fill=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_index_gives_the_fill(backend, dtype):
    indices = np.array([[NO_INDEX, -1, 0], [2, NO_INDEX, NO_INDEX]])
    for fill in edge_values(dtype):
        backend.check("take", values(5, dtype), indices, fill=fill.item())
    for shape, axis in (((5, 17), 0), ((3, 5, 2), 1), ((5, 0), 0)):
        backend.check("take", values(shape, dtype), np.tile(indices, 300).astype("int32"), axis=axis, fill=1)
    for shape, axis in (((0,), 0), ((0, 3), 0), ((2, 0, 3), 1)):
        backend.check("take", values(shape, dtype), np.full(4, NO_INDEX), axis=axis, fill=1)
        backend.check("take", values(shape, dtype), indices, axis=axis, fill=1)


def test_no_index_without_a_fill_is_an_error(backend):
    for shape in ((5,), (5, 3), (5, 0), (0, 3), (2**31 + 1, 0)):
        for dtype in ("int32", "int64"):
            backend.check("take", np.zeros(shape, "int8"), np.array([NO_INDEX], dtype))


@given(data=st.data(), count=st.integers(1, 4))
def test_concat_of_any_shapes_strides_and_dtypes(backend, data, count):
    shape = list(data.draw(shapes(min_rank=1)))
    axis = data.draw(axes_of(shape))
    tensors = []
    for _ in range(count):
        shape[axis] = data.draw(sizes) % 18
        tensors.append(data.draw(arrays(tuple(shape))))
    backend.check("concat", tensors, axis=axis)


@pytest.mark.parametrize("dtype", DTYPES)
def test_concat_at_unaligned_offsets(backend, dtype):
    for axis in (0, 1):
        shapes_along = [(3, length) if axis else (length, 3) for length in (1, 9001, 0, 130)]
        backend.check("concat", [values(shape, dtype, "edge") for shape in shapes_along], axis=axis)


@pytest.mark.parametrize("dtype", DTYPES)
def test_full(backend, dtype):
    for value in edge_values(dtype):
        backend.check("full", shape=(3, 7), value=value.item(), dtype=dtype)
    for shape in backend.affordable([(), (0, 3), (2049,), (131, 257)]):
        backend.check("full", shape=shape, value=1, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arange(backend, dtype):
    for stop in backend.affordable([-1, 0, 1, 2, *around(128, 2048), 70_001]):
        backend.check("arange", stop=stop, dtype=dtype)


@given(data=st.data())
def test_reshape(backend, data):
    shape = data.draw(shapes())
    factors = data.draw(st.permutations(shape))
    cut = data.draw(st.integers(0, len(shape)))
    x = data.draw(arrays(shape))
    backend.check("reshape", x, shape=(math.prod(factors[:cut]), 1, *factors[cut:]))
    backend.check("reshape", x, shape=-1)


@given(data=st.data())
def test_transpose(backend, data):
    shape = data.draw(shapes())
    backend.check("transpose", data.draw(arrays(shape)), axes=data.draw(st.none() | st.permutations(range(len(shape)))))


@given(data=st.data(), ends=st.tuples(*[st.none() | st.integers(-40, 40)] * 2), step=st.sampled_from([None, 2, -1, -3]))
def test_slice(backend, data, ends, step):
    shape = data.draw(shapes(min_rank=1))
    x, axis = data.draw(arrays(shape)), data.draw(axes_of(shape))
    backend.check("slice", x, axis=axis, start=ends[0], stop=ends[1], step=step)


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_in_every_dtype(backend, dtype):
    x = values((6, 35), dtype, "edge")
    backend.check("reshape", x.T, shape=(10, -1))
    backend.check("transpose", x)
    backend.check("slice", x, axis=1, start=30, step=-4)
