"""Convolution and pooling: every kind of window, and channels around each tile's and block's edge."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shunter
from tests.conformance import images
from tests.conformance.operands import LAYOUTS, as_operand, values


@pytest.fixture(autouse=True)
def _with_every_op(backend):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")


def check(backend, op, *args, **options):
    """On each runtime, and again on tensors, whose weights are then packed."""
    with np.errstate(all="ignore"):
        expected = getattr(images, op)(*args, **options)
    for runtime in backend.runtimes:
        tensors = [runtime.tensor(x, x.dtype) if isinstance(x, np.ndarray) else x for x in args]
        with backend.using(runtime):
            arrays = as_operand(runtime, list(args))
            for given_args in (arrays, tensors, tensors) if backend.traits.plans_for_host else (arrays,):
                result = getattr(shunter, op)(*given_args, **options)
                assert not (fault := expected.fault_in(result.numpy())), f"{fault}, for {options}"
                assert result.backend == backend.name


@st.composite
def windows(draw, most_taps=4):
    """An image's shape, a window that fits it, and the options that place that."""
    rank = draw(st.integers(1, 3))

    def for_each_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    taps, dilation = for_each_axis(1, most_taps if rank < 3 else 2), for_each_axis(1, 2)
    spans = [(count - 1) * gap + 1 for count, gap in zip(taps, dilation, strict=True)]
    borders = [(draw(st.integers(0, span // 2)), draw(st.integers(0, span // 2))) for span in spans]
    image = tuple(span + more for span, more in zip(spans, for_each_axis(0, 40 // rank**2), strict=True))
    padding = draw(st.sampled_from([borders, borders, 0, "same", "same_lower"]))
    return image, taps, {"stride": for_each_axis(1, 3), "padding": padding, "dilation": dilation}


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "int64"])
@pytest.mark.parametrize("groups", ["one", "some", "depthwise", "multiplied"])
@given(placed=windows(), data=st.data())
def test_any_convolution(backend, dtype, groups, placed, data):
    (image, taps, options), few = placed, st.integers(1, 20)
    count, channels, filters = {
        "one": lambda: (1, data.draw(few), data.draw(few)),
        "some": lambda: (data.draw(st.integers(2, 3)), data.draw(st.integers(2, 5)), data.draw(st.integers(1, 9))),
        "depthwise": lambda: (data.draw(st.integers(2, 41)), 1, 1),
        "multiplied": lambda: (data.draw(st.integers(2, 5)), 1, 2),
    }[groups]()
    laid_out = LAYOUTS[data.draw(st.sampled_from(sorted(LAYOUTS)))]
    x = laid_out(values((data.draw(st.integers(1, 2)), count * channels, *image), dtype))
    bias = values(count * filters, dtype, seed=2) if data.draw(st.booleans()) else None
    wider = {"dtype": "int32"} if dtype == "int8" and data.draw(st.booleans()) else {}
    check(
        backend,
        "conv",
        x,
        values((count * filters, channels, *taps), dtype, seed=1),
        bias,
        groups=count,
        **options,
        **wider,
    )


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    ("shape", "filters", "taps"),
    [((2, 37, 9, 8), 33, (3, 3)), ((1, 300, 5, 7), 17, (1, 3)), ((1, 3, 30, 41), 40, (7, 7)), ((1, 150, 60), 70, (9,))],
)
def test_blocks_that_begin_inside_a_tap(backend, shape, filters, taps, dtype):
    x, weight = values(shape, dtype), values((filters, shape[1], *taps), dtype, seed=1)
    wider = {"dtype": "int32"} if dtype == "int8" else {}
    check(backend, "conv", x, weight, padding=1, **wider)
    check(backend, "conv", x, np.flip(weight, 2).copy("F"), stride=2, **wider)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_what_follows_a_convolution_runs_with_it(backend, groups):
    x, weight, bias = (values(shape, "float32", "tied", 1) for shape in ((2, 6, 9, 7), (6, 6 // groups, 3, 3), (6,)))
    with backend.using(backend.runtime):
        block = backend.runtime.compile(
            lambda x: shunter.relu(shunter.conv(x, weight, bias, padding=1, groups=groups) + x)
        )
        result, plan = block(x), block.explain(x)
    assert " convolve+add+add+relu " in plan
    assert "in 1 kernel," in plan
    np.testing.assert_array_equal(
        result.numpy(), np.maximum(images.conv(x, weight, bias, 1, 1, 1, groups).values + x, 0)
    )


@pytest.mark.parametrize("groups", [1, 2])
@given(placed=windows(), data=st.data())
def test_any_transposed_convolution(backend, groups, placed, data):
    image, taps, options = placed
    options["padding"] = 0 if isinstance(options["padding"], str) else options["padding"]
    options["output_padding"] = tuple(data.draw(st.integers(0, step - 1)) for step in options["stride"])
    x, weight = values((2, 3 * groups, *image), "float32"), values((3 * groups, 2, *taps), "float32", seed=1)
    check(backend, "conv_transpose", x, weight, values(2 * groups, "float32", seed=2), groups=groups, **options)


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 2, 1), (2, 3, 1), (3, 1, 2), (4, 3, 2), (3, 4, 2)])
def test_a_transposed_convolution_spreads_nan_and_infinity_only_through_its_taps(backend, taps, stride, dilation):
    x, weight = values((1, 2, 9, 8), "float32"), np.ones((2, 3, taps, taps), "float32")
    x[0, 0, 1, 2], x[0, 1, 7, 6] = np.nan, np.inf
    check(backend, "conv_transpose", x, weight, stride=stride, dilation=dilation)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint64"])
@given(placed=windows(), channels=st.integers(1, 41), ceil_mode=st.booleans())
def test_any_max_pool(backend, dtype, placed, channels, ceil_mode):
    image, taps, options = placed
    check(backend, "max_pool", values((2, channels, *image), dtype, "non-finite"), taps, ceil_mode=ceil_mode, **options)


@pytest.mark.parametrize("count_include_pad", [False, True])
@given(placed=windows(), channels=st.integers(1, 41), ceil_mode=st.booleans())
def test_any_avg_pool(backend, count_include_pad, placed, channels, ceil_mode):
    image, taps, options = placed
    x = values((2, channels, *image), "float32", "tied")
    check(backend, "avg_pool", x, taps, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **options)


def test_nothing_to_sum_or_no_images(backend):
    check(backend, "conv", np.ones((2, 0, 5), "f"), np.ones((3, 0, 2), "f"), np.arange(3, dtype="f"))
    with backend.using(backend.runtime):
        assert shunter.conv(np.ones((0, 2, 5), "f"), np.ones((3, 2, 2), "f")).shape == (0, 3, 4)
        assert shunter.max_pool(np.ones((0, 2, 5), "f"), 2).shape == (0, 2, 2)
