import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conformance.operands import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    around,
    arrays,
    axes_of,
    broadcastable_to,
    edge_values,
    shapes,
    values,
)
from tests.conformance.reference import REDUCTIONS, SOFTMAXES

# Long products of these values would leave the range; test_scans_and_sorts.py has others.
REDUCING = [op for op in REDUCTIONS if op != "prod"]
ALONG_AXIS = [*REDUCING, *SOFTMAXES]


@pytest.mark.parametrize("op", REDUCING)
@given(data=st.data(), keepdims=st.booleans())
def test_reductions_of_any_shape_strides_and_axes(backend, op, data, keepdims):
    shape = data.draw(shapes())
    axes = st.none() | axes_of(shape) if shape else st.none()
    if shape and not op.startswith("arg"):
        axes |= st.lists(axes_of(shape), unique_by=lambda axis: axis % len(shape)).map(tuple)
    backend.check(op, data.draw(arrays(shape)), axis=data.draw(axes), keepdims=keepdims)


@pytest.mark.parametrize("op", SOFTMAXES)
@given(data=st.data())
def test_softmax_of_any_shape_strides_and_axis(backend, op, data):
    shape = data.draw(shapes(min_rank=1))
    backend.check(op, data.draw(arrays(shape)), axis=data.draw(axes_of(shape)))


@pytest.mark.parametrize("op", ALONG_AXIS)
def test_every_dtype_along_and_across_memory(backend, op):
    for dtype in DTYPES:
        for axis in (0, 1):
            backend.check(op, values((67, 37), dtype), axis=axis)
            backend.check(op, values((9, 21), dtype, "tied"), axis=axis)
            backend.check(op, values((0, 3), dtype), axis=axis)


@pytest.mark.parametrize("op", ALONG_AXIS)
def test_lengths_around_vectors_and_chunks(backend, op):
    lengths = [*range(1, 18), *around(32, 64, 256, 1024, 2048, 4096), 8193, 70_001]
    for shape in backend.affordable((3, length) for length in lengths):
        backend.check(op, values(shape), axis=1)
    for shape in backend.affordable([(63, 17), (64, 1025), (65, 257), (4097, 19), (257, 5)]):
        backend.check(op, values(shape), axis=0)
        backend.check(op, values(shape, "float64"), axis=1)


@pytest.mark.parametrize("op", ["sum", "max", "argmin", "softmax"])
def test_layouts_across_several_blocks(backend, op):
    for arrange in LAYOUTS.values():
        for axis in range(3):
            backend.check(op, arrange(values((5, 70, 33))), axis=axis)


@pytest.mark.parametrize("op", ["max", "min", "argmax", "argmin"])
def test_extremes_of_edge_values(backend, op):
    for dtype in DTYPES:
        backend.check(op, values((40, 5), dtype, "edge"), axis=1)
        backend.check(op, np.repeat(edge_values(dtype)[:, None], 35, axis=1), axis=1)


@pytest.mark.parametrize("op", ["sum", "mean", "norm"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_sums_do_not_drift(backend, op, dtype):
    for shape in backend.affordable([(2**15 + 1, 1), (2**21 + 5, 1), (2**14 + 1, 16), (2**18, 3)]):
        for x in (np.full(shape, 0.1, dtype), np.abs(values(shape, dtype))):
            backend.check(op, x, axis=0)


def test_float16_sums_accumulate_in_float32(backend):
    backend.check_value(5000, "sum", np.ones(5000, np.float16))
    backend.check_value(60000, "mean", np.full((5000, 20), 60000, np.float16), axis=0)


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_a_norm_survives_squares_that_float32_cannot_hold(backend, scale):
    backend.check("norm", values(100) * np.float32(scale))


@pytest.mark.parametrize("op", SOFTMAXES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_wide_long_and_masked_rows(backend, op, dtype):
    for length in backend.affordable([7, 100, 9000]):
        x = values((9, length), dtype)
        x[0] *= 40
        x[1] += 10_000
        x[2, : length // 2 + 1] = x[3, 1:] = x[4] = -np.inf
        x[5, -1], x[6, 0], x[7, 1::2] = np.nan, np.inf, np.finfo(dtype).min
        x[8, :-1], x[8, -1] = -np.inf, np.nan
        backend.check(op, x)
    for length in backend.affordable([50_000, 2**20 + 1]):
        x = np.full(length, -2.3, dtype)
        x[length // 3] = 0
        backend.check(op, x)


@given(data=st.data(), largest=st.booleans())
def test_topk_of_any_shape_strides_and_mask(backend, data, largest):
    shape = data.draw(shapes(min_rank=1))
    axis = data.draw(axes_of(shape))
    mask = data.draw(st.none() | broadcastable_to(shape).flatmap(lambda each: arrays(each, "bool")))
    k = data.draw(st.integers(0, shape[axis] + 1))
    backend.check("topk", data.draw(arrays(shape)), k=k, axis=axis, largest=largest, mask=mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_with_ties_masks_and_nan(backend, dtype, largest):
    mask = values((4, 70), "bool", seed=1)
    mask[0], mask[1, 3:] = False, False
    for kind in ("tied", "edge"):
        for k in (1, 5, 70):
            backend.check("topk", values((4, 70), dtype, kind), k=k, largest=largest)
            backend.check("topk", values((4, 70), dtype, kind), k=k + 1, largest=largest, mask=mask)


@pytest.mark.parametrize("dtype", DTYPES)
def test_picking_from_long_lines_of_every_dtype(backend, dtype):
    mask = values((2, 8300), "bool", seed=1)
    mask[1, 9:] = False
    for kind in ("tied", "edge"):
        x = values((2, 8300), dtype, kind)
        backend.check("topk", x, k=40, mask=mask)
        backend.check("topk", x, k=40, largest=False, mask=mask)
        backend.check("argmax", x, axis=1)
        backend.check("argmin", x, axis=1)


@pytest.mark.parametrize("period", [1, 4, 256, 1024])
def test_topk_whose_best_are_evenly_spaced(backend, period):
    """So that few threads, or few blocks, hold all of them."""
    for length in backend.affordable([8000, 40_003]):
        x = values(length)
        x[3::period][-150:] += 100
        for k in (3, 150, 256):
            backend.check("topk", x, k=k)


@pytest.mark.parametrize("op", ["sum", "mean", "argmax", "log_softmax", "topk"])
def test_long_lines_in_every_layout(backend, op):
    for arrange in LAYOUTS.values():
        backend.check(op, arrange(values((3, 8301))), axis=1, **{"k": 5} if op == "topk" else {})


def test_topk_of_many_lines(backend):
    for shape in backend.affordable([(70, 300), (70, 2100)]):
        backend.check("topk", values(shape, kind="tied"), k=10)
        backend.check("topk", values(shape[::-1]), k=64, axis=0)


@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_the_first_of_equals_and_of_nans_in_a_long_line(backend, op):
    x = np.zeros((5, 20_001), np.float32)
    x[0, 1::2] = -0.0
    x[1, [12_345, 17_000]], x[1, [12_346, 20_000]] = 1e-45, -1e-45
    x[2, [9000, 9001, 19_000]], x[2, :2] = np.nan, (np.inf, -np.inf)
    x[3], x[4] = -np.inf, np.inf
    backend.check(op, x, axis=1)


@pytest.mark.parametrize("kind", ["usual", "tied", "non-finite", "rising"])
def test_topk_of_long_rows(backend, kind):
    for shape in backend.affordable([(1, 4097), (7, 1025), (2, 70_001)]):
        x = np.sort(values(shape)) if kind == "rising" else values(shape, kind=kind)
        for k in (1, 10, 1000):
            backend.check("topk", x, k=k, largest=k != 10)
        backend.check("topk", x, k=10, mask=np.arange(shape[1]) % 9000 == 1000)
        backend.check("argmax", x)
