"""take_along_axis, scatter, first_nonzero and pad."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter._errors import OutOfRangeError
from tests.conformance.operands import DTYPES, LAYOUTS, arrays, axes_of, shapes, values
from tests.conformance.reference import NO_INDEX

COMBINES = ("set", "add", "multiply", "maximum", "minimum")


def indices_for(shape, length, seed=0):
    return np.asarray(values(shape, "int64", seed=seed) % (2 * max(1, length)) - length)


def draw_places(data):
    """A shape, an axis, indices, and the shape of the places that they name."""
    shape = data.draw(shapes(min_rank=1))
    axis = data.draw(axes_of(shape))
    places = list(shape)
    places[axis] = data.draw(st.sampled_from([3, 1, 0, 9]))
    own = [size if at == axis % len(shape) or data.draw(st.booleans()) else 1 for at, size in enumerate(places)]
    indices = indices_for(own, shape[axis]).astype(data.draw(st.sampled_from(["int64", "int32"])))
    return shape, axis, LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](indices), tuple(places)


@given(data=st.data())
def test_take_along_axis_of_any_shape_strides_and_axis(backend, data):
    shape, axis, indices, _ = draw_places(data)
    backend.check("take_along_axis", data.draw(arrays(shape)), indices, axis=axis)


@given(data=st.data(), combine=st.sampled_from(COMBINES), is_a_row=st.booleans())
def test_scatter_of_any_shape_strides_and_axis(backend, data, combine, is_a_row):
    shape, axis, indices, places = draw_places(data)
    x = data.draw(arrays(shape))
    given = data.draw(arrays(places[-1:] if is_a_row else places, x.dtype.name))
    backend.check("scatter", x, indices, given, axis=axis, combine=combine)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gathers_and_scatters_of_elements_and_rows(backend, dtype):
    for shape, own, axis in (((50,), (3000,), 0), ((50, 70), (90, 1), 0), ((70, 50), (70, 33), 1), ((1, 9), (4, 2), 1)):
        x, indices = values(shape, dtype), indices_for(own, shape[axis])
        backend.check("take_along_axis", x, indices, axis=axis)
        if shape[0] > 1:
            given = values(np.take_along_axis(x, indices, axis).shape, dtype, seed=1)
            for combine in COMBINES:  # repeated indices, whose order shows
                factors = np.sign(given) if combine == "multiply" and dtype.startswith("float") else given
                backend.check("scatter", x, indices, factors, axis=axis, combine=combine)


def test_scatter_converts_its_values(backend):
    indices = indices_for(40, 9)
    backend.check("scatter", values(9), indices, values(40, "float64"), combine="add")
    backend.check("scatter", values(9, "int8"), indices, values(40, "int64"), combine="maximum")
    backend.check("scatter", values(9, "int8"), indices, values(40))


def test_long_scatters(backend):
    for length, count in backend.affordable_products([(7, 70_001), (70_001, 50), (1000, 1000)]):
        backend.check("scatter", values(length), indices_for(count, length), values(count), combine="add")


@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**63), 2**63 - 1, NO_INDEX, np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_an_error(backend, index):
    indices = np.zeros((1, 5000), np.asarray(index).dtype)
    indices[0, 4321] = index
    backend.check("take", values((3, 5)), indices[0], axis=1)
    backend.check("take_along_axis", values((3, 5)), indices)
    backend.check("scatter", values((3, 5)), indices, values(()))


@given(data=st.data(), count=st.sampled_from([5, 0, 1, 300]))
def test_first_nonzero_of_any_shape_and_strides(backend, data, count):
    backend.check("first_nonzero", data.draw(arrays(data.draw(shapes()))), count=count)


@pytest.mark.parametrize("dtype", DTYPES)
def test_first_nonzero_of_long_vectors(backend, dtype):
    for length in backend.affordable([63, 4097, 300_001]):
        x = values(length, dtype, "tied")
        for count in (np.count_nonzero(x), length // 9, length + 1):
            backend.check("first_nonzero", x, count=int(count))


@given(data=st.data())
def test_pad_of_any_shape_and_strides(backend, data):
    shape = data.draw(shapes(min_rank=1))
    widths = [(data.draw(st.integers(0, 3)), data.draw(st.integers(0, 2))) for _ in shape]
    backend.check(
        "pad", data.draw(arrays(shape)), pad_width=tuple(widths), constant_values=data.draw(st.integers(0, 1))
    )


@pytest.mark.parametrize("layout", ["dense", "fortran", "reversed", "stepped", "padded"])
def test_writes_in_place_to_any_strides(backend, layout):
    if not backend.traits.plans_for_host or "-" in backend.name:
        pytest.skip("NumPy's memory is written only by this process's own CPU kernels")
    for shape, dtype in (((5, 3), "int8"), ((70, 131), "float32"), ((40, 2100), "float64")):
        x, expected = LAYOUTS[layout](values(shape, dtype)), values(shape, dtype)
        rows, given = indices_for(33, shape[0]), values((33, shape[1]), dtype, seed=1)
        with backend.using(backend.runtime):
            tensor = backend.runtime.tensor(x, copy=False)
            for value in (given[0], given[:1, :1], values((shape[0], 1), "int8"), values(shape, dtype).copy("F")):
                tensor[...] = expected[...] = value
                np.testing.assert_array_equal(x, expected)
            tensor[rows] = expected[rows] = given
            np.testing.assert_array_equal(x, expected)
            rows[-1] = shape[0]
            with pytest.raises(OutOfRangeError):
                tensor[backend.runtime.tensor(rows)] = given[::-1]
        np.testing.assert_array_equal(x, expected)


def test_a_scatter_into_a_long_vector(backend):
    for length in backend.affordable([70_001]):
        backend.check("scatter", values(length), indices_for(500, length), values(500), combine="maximum")
