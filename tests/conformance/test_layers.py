"""Attention and the norms. Their bound is absolute, so inputs are of unit scale."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shunter
from tests.conformance.operands import DTYPES, FLOATS, LAYOUTS, NON_FINITE, around, broadcastable_to, shapes

NORMS = ("layer_norm", "rms_norm")
_layouts = st.sampled_from(list(LAYOUTS.values()))
_lengths = st.sampled_from([3, 1, 2, 5, 0, *around(8, 16), 33, 49, 70, 131])
_causal = st.sampled_from([False, True, "lower_right"])
_widths = st.sampled_from([4, 1, 3, 8, 16, 0, 17, 32, 41])


def unit(shape, dtype="float32", seed=0):
    normal = np.random.default_rng(seed).standard_normal(shape)
    return np.asarray(normal > 0 if dtype == "bool" else abs(normal) if np.dtype(dtype).kind == "u" else normal, dtype)


def qkv(batch, queries, keys, width, value_width=None, dtype="float32"):
    sizes = [(queries, width), (keys, width), (keys, width if value_width is None else value_width)]
    return [unit((*batch, *size), dtype, seed) for seed, size in enumerate(sizes)]


def mask_of(shape, dtype="bool", seed=3):
    shown = np.asarray(np.random.default_rng(seed).random(shape) < 0.7)
    return shown if dtype == "bool" else np.where(shown, unit(shape, dtype, seed), -np.inf).astype(dtype)


@given(data=st.data(), dtype=st.sampled_from(FLOATS), causal=_causal, scale=st.sampled_from([None, 0.2, -0.1, 0]))
def test_attention_of_any_shapes_strides_and_mask(backend, data, dtype, causal, scale):
    batch = data.draw(st.sampled_from([(), (3,), (2, 3), (2, 1, 2), (0,)]))
    queries, keys, width, value_width = (data.draw(sizes) for sizes in (_lengths, _lengths, _widths, _widths))
    q, k, v = (
        data.draw(_layouts)(unit((*data.draw(broadcastable_to(batch)), *size), dtype, seed))
        for seed, size in enumerate([(queries, width), (keys, width), (keys, value_width)])
    )
    scores = (*np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v))), queries, keys)
    mask = None
    if kind := data.draw(st.sampled_from(["bool", dtype, None])):
        mask = data.draw(_layouts)(mask_of(data.draw(broadcastable_to(scores)), kind))
    backend.check("attention", q, k, v, mask, causal, scale)


@pytest.mark.parametrize("causal", [False, True, "lower_right"])
def test_attention_around_tiles_and_blocks(backend, causal):
    sizes = [(1, 1), (1, 700), (2, 257), (7, 129), (17, 128), (48, 13), (65, 65), (97, 300), (290, 270), (300, 20)]
    for queries, keys, _ in backend.affordable_products((*size, 40) for size in sizes):
        backend.check("attention", *qkv((), queries, keys, 16, 24), causal=causal)
    backend.check("attention", *qkv((), 20, 40, 300, 130), causal=causal)


def test_attention_of_no_width_and_of_very_wide_values(backend):
    q, k, v = qkv((), 3, 100, 1, 2)
    backend.check("attention", q[:, :0], k[:, :0], v)
    backend.check("attention", *qkv((2,), 3, 40, 4, 300), mask_of(40))


def test_attention_of_every_dtype(backend):
    for dtype in DTYPES:
        backend.check("attention", *qkv((2,), 9, 21, 5, dtype=dtype))
        backend.check(
            "attention", *qkv((2,), 9, 21, 5), mask_of((9, 21), dtype) if "i" not in dtype else unit(21, dtype)
        )
    q, k, v = qkv((), 9, 21, 5)
    backend.check("attention", q.astype("float16"), k, v.astype("float64"))
    backend.check("attention", q, k, v, np.broadcast_to(mask_of(21, "float64"), (9, 21)))


def test_attention_on_heads_that_are_views_with_padding_masks(backend):
    q, k, v = (unit((3, 50, 4, 32), seed=seed).transpose(0, 2, 1, 3) for seed in range(3))
    padding = np.arange(50) < np.array([50, 7, 0]).reshape(3, 1, 1, 1)
    backend.check("attention", q, k, v, padding)
    backend.check("attention", q, k, v, padding[..., ::-1], causal=True)
    backend.check("attention", q, k, v, np.where(padding, 0, np.finfo("float32").min).astype("float32"))


def test_attention_of_heads_that_share_their_keys(backend):
    q, (_, k, v) = unit((2, 5, 1, 16)), qkv((2, 1), 1, 300, 16)
    for mask in (None, mask_of((5, 1, 300)), mask_of((2, 1, 1, 300))):
        backend.check("attention", q, k, v, mask)
    backend.check("attention", q, k, v, causal=True)


@pytest.mark.parametrize("causal", [False, True, "lower_right"])
@pytest.mark.parametrize("queries", [1, 11])
def test_neighbouring_heads_share_their_keys(backend, queries, causal):
    q, (_, k, v) = unit((2, queries, 6, 16)).swapaxes(1, 2), qkv((2, 3), 1, 40, 16)
    for mask in (None, mask_of((6, queries, 40)), mask_of((2, 1, 1, 40))):
        backend.check("attention", q, k, v, mask, causal)
    backend.check("attention", q, k[0, :2], v[0, :1], causal=causal)
    backend.check("attention", q[0], k, v[0, 0], causal=causal)


@pytest.mark.parametrize("width", [64, 20])
@pytest.mark.parametrize("length", [1, 7, 193, 700])
def test_a_query_against_a_view_of_a_float16_cache(backend, length, width):
    cache = unit((4, 701, width), "float16")
    cache[:, length:] = np.nan
    for shape in ((6, 1, width), (2, 1, width), (6, 2, width)):
        backend.check("attention", unit(shape), cache[:2, :length], cache[2:, :length], causal="lower_right")


def test_causal_attention_may_end_at_the_lower_right(backend):
    zeros, v = np.zeros((3, 1), "float32"), np.array([[2], [4], [9]], "float32")
    backend.check_value([[3], [5]], "attention", zeros[:2], zeros, v, causal="lower_right")
    backend.check_value([[0], [2], [3]], "attention", zeros, zeros[:2], v[:2], causal="lower_right")


def test_attention_with_masks_that_hide_whole_blocks(backend):
    query, key = np.ogrid[:70, :420]
    for queries in (3, 70):
        for mask in (abs(6 * query - key) < 30, key > 290, (key < 5) | (key > 400), query % 3 > 0):
            backend.check("attention", *qkv((), queries, 420, 8), mask[:queries])


def test_a_wholly_masked_row_gives_zeros(backend):
    zeros, v = np.zeros((2, 1), "float32"), np.array([[2], [4]], "float32")
    mask = np.array([[True, True], [False, False]])
    backend.check_value([[3], [0]], "attention", zeros, zeros, v, mask)
    backend.check_value([[3], [0]], "attention", zeros, zeros, v, np.where(mask, 0, -np.inf).astype("float32"))
    backend.check_value([[0], [0]], "attention", zeros, zeros[:0], v[:0])


def test_causal_attention_starts_at_the_top_left(backend):
    zeros, v = np.zeros((3, 1), "float32"), np.array([[2], [4], [9]], "float32")
    backend.check_value([[2], [3]], "attention", zeros[:2], zeros, v, causal=True)
    backend.check_value([[2], [3], [3]], "attention", zeros, zeros[:2], v[:2], causal=True)


def test_large_scores_do_not_overflow(backend):
    one, v = np.ones((1, 1), "float32"), np.array([[0], [1]], "float32")
    for low in (1000, -1001):
        backend.check_value([[0.73106]], "attention", one, v + low, v)
    rising = np.arange(600, dtype="float32")[:, None]
    backend.check("attention", np.array([[1], [-1]], "float32"), rising, unit((600, 3)))


@pytest.mark.parametrize("queries", [2, 40])
def test_what_a_hidden_key_holds_changes_no_bit(backend, queries):
    q, k, v = qkv((), queries, 150, 8)
    hidden = np.arange(150) % 7 == 3
    cases = [
        ({"mask": ~hidden}, hidden),
        ({"mask": mask_of((queries, 150)) & ~hidden}, hidden),
        ({"mask": np.where(hidden, -np.inf, 0).astype("float32")}, hidden),
        ({"causal": True}, np.arange(150) >= queries // 2),
    ]
    for options, keys in cases:
        bad_k, bad_v = (np.where(keys[:, None], np.resize(NON_FINITE, x.shape), x).astype(x.dtype) for x in (k, v))
        backend.check("attention", q, k, bad_v, **options)
        backend.check("attention", q, bad_k, bad_v, **options)
        if not backend.traits.has("attention", {"float32"}, {"float32"}):
            continue  # the refusal has been checked
        with backend.runtime.use(backend.name):
            clean, dirty = (
                shunter.attention(backend.runtime.tensor(q), *pair, **options).numpy()[: queries // 2]
                for pair in ((k, v), (bad_k, bad_v))
            )
        assert clean.tobytes() == dirty.tobytes()


def test_attention_passes_on_what_is_seen_and_not_finite(backend):
    for position in range(3):
        for value in NON_FINITE:
            operands = qkv((), 18, 20, 4)
            operands[position][5, 1] = value
            backend.check("attention", *operands)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_attention_over_many_keys_does_not_drift(backend, dtype):
    keys = min(300_000, backend.traits.most_elements // 8)
    k, v = unit((keys, 1), dtype), np.full((keys, 1), 1.1, dtype)
    backend.check_value([[1.1], [1.1]], "attention", np.array([[0], [1]], dtype), k, v)


@pytest.mark.parametrize("op", NORMS)
@given(data=st.data(), dtype=st.sampled_from(FLOATS), eps=st.sampled_from([1e-5, 1e-12, 0.5]))
def test_norms_of_any_shape_and_strides(backend, op, data, dtype, eps):
    shape = data.draw(shapes(min_rank=1))
    vectors = {
        name: data.draw(_layouts)(unit(data.draw(st.sampled_from([shape[-1:], (1, shape[-1]), ()])), dtype, seed))
        for seed, name in enumerate(("weight", "bias") if op == "layer_norm" else ("weight",), 1)
        if data.draw(st.booleans())
    }
    backend.check(op, data.draw(_layouts)(unit(shape, dtype)), **vectors, eps=eps)


@pytest.mark.parametrize("op", NORMS)
def test_norms_of_every_dtype_and_length(backend, op):
    for dtype in DTYPES:
        backend.check(op, unit((5, 37), dtype))
    backend.check(op, unit((5, 37), "float16"), unit(37, "float32"))
    backend.check(op, unit((5, 37), "float64"), 0.1)
    for shape in backend.affordable([*((6, n) for n in (1, 2, *around(8, 32, 1024))), (700, 19), (2, 200_001)]):
        backend.check(op, unit(shape), unit(shape[-1], seed=1))


def test_layer_norm_tells_a_bias_from_a_weight(backend):
    x, vector = np.array([1, 3], "float32"), np.array([2, 5], "float32")
    backend.check_value([-2, 5], "layer_norm", x, weight=vector, eps=0)
    backend.check_value([1, 6], "layer_norm", x, bias=vector, eps=0)
    backend.check_value([0, 10], "layer_norm", x, vector, vector, 0)


@pytest.mark.parametrize(("dtype", "means"), [("float32", [0.9, 3, 1e4, -1e7]), ("float64", [0.9, 3, 1e8, -1e15])])
def test_no_variance_is_lost_to_a_large_mean(backend, dtype, means):
    for length in (3, 385, 20_001):
        x = (unit((4, length), "float64") + np.array(means)[:, None]).astype(dtype)
        backend.check("layer_norm", x)
        backend.check_value(np.zeros(x.shape), "layer_norm", np.repeat(x[:, :1], length, axis=1), eps=1e-12)


@pytest.mark.parametrize("op", NORMS)
def test_norms_of_rows_that_are_huge_or_not_finite(backend, op):
    x = unit((7, 45))
    x[0], x[1], x[2] = x[0] * 1e20, x[1] * 5e37, 3e30
    x[3:6, 40] = NON_FINITE
    backend.check(op, x)
    backend.check(op, (200 * unit((2, 300))).astype("float16"))
