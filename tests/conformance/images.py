"""Convolution and pooling in NumPy, one tap at a time. tests/models/test_images.py holds these to PyTorch."""

import itertools

import numpy as np

from tests.conformance.expected import MATMUL_BOUND, Expected, closely, wide


def _each(value, rank):
    return np.broadcast_to(value, rank)


def _placing(image, taps, stride, padding, dilation):
    stride, dilation = _each(stride, len(taps)), _each(dilation, len(taps))
    spans = (np.array(taps) - 1) * dilation + 1
    if isinstance(padding, str):
        totals = np.maximum(0, (-(-np.array(image) // stride) - 1) * stride + spans - image) * (padding != "valid")
        borders = np.stack([totals // 2, totals - totals // 2], 1)[:, :: -1 if padding == "same_lower" else 1]
    else:
        borders = np.broadcast_to(
            np.reshape(padding, (np.size(padding) // max(1, np.ndim(padding)), -1)), (len(taps), 2)
        )
    return stride, dilation, spans, borders


def _taps(x, taps, stride, padding, dilation, fill, ceil_mode=False, beyond=None):
    """Each tap, with what every window has there. `beyond` is the fill past the padding, where ceil_mode reaches."""
    image = np.array(x.shape[2:])
    stride, dilation, spans, borders = _placing(image, taps, stride, padding, dilation)
    room = image + borders.sum(1) - spans
    counts = (-(-room // stride) if ceil_mode else room // stride) + 1
    if ceil_mode:
        counts -= ((counts - 1) * stride >= image + borders[:, 0]) & (room % stride > 0)
    x = np.pad(x, [(0, 0), (0, 0), *borders], constant_values=np.array(fill, x.dtype))
    x = np.pad(
        x,
        [(0, 0), (0, 0), *((0, step) for step in stride)],
        constant_values=np.array(fill if beyond is None else beyond, x.dtype),
    )
    for tap in itertools.product(*map(range, taps)):
        parts = (
            slice(at * gap, at * gap + (n - 1) * step + 1, step)
            for at, gap, n, step in zip(tap, dilation, counts, stride, strict=True)
        )
        yield tap, x[(..., *parts)]


def _within_matmuls_bound(function, x, weight, bias, dtype):
    dtype = np.dtype(dtype or np.result_type(x, weight))
    dtype = dtype if bias is None else np.result_type(dtype, bias)

    def computed(convert):
        result = function(convert(x), convert(weight))
        return result if bias is None else result + convert(bias).reshape(-1, *[1] * (weight.ndim - 2))

    if dtype.kind != "f":
        return Expected(computed(lambda each: each.astype(np.int64)).astype(dtype))
    # With a bias, float16 is rounded twice.
    share = 1e-3 if dtype == np.float16 and bias is not None else MATMUL_BOUND
    return Expected(computed(wide), dtype, share * computed(lambda each: np.abs(wide(each))))


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, dtype=None):
    def function(x, weight):
        total = 0
        for tap, seen in _taps(x, weight.shape[2:], stride, padding, dilation, 0):
            matrices = weight[(..., *tap)].reshape(groups, len(weight) // groups, -1 if weight.size else 0)
            seen = seen.reshape(len(x), groups, weight.shape[1], *seen.shape[2:])
            total = total + np.einsum("ngc...,gfc->ngf...", seen, matrices)
        return total.reshape(len(x), len(weight), *total.shape[3:])

    return _within_matmuls_bound(function, x, weight, bias, dtype)


def conv_transpose(x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    def function(x, weight):
        image, filters = np.array(x.shape[2:]), groups * weight.shape[1]
        steps, gaps, spans, borders = _placing(image, weight.shape[2:], stride, padding, dilation)
        full = np.zeros((len(x), filters, *((image - 1) * steps + spans + output_padding)), x.dtype)
        for tap in itertools.product(*map(range, weight.shape[2:])):
            matrices = weight[(..., *tap)].reshape(groups, -1, weight.shape[1])
            terms = np.einsum("ngc...,gcf->ngf...", x.reshape(len(x), groups, -1, *image), matrices)
            parts = (
                slice(at * gap, at * gap + (n - 1) * step + 1, step)
                for at, gap, n, step in zip(tap, gaps, image, steps, strict=True)
            )
            full[(..., *parts)] += terms.reshape(len(x), filters, *image)
        return full[
            (..., *(slice(before, size - after) for (before, after), size in zip(borders, full.shape[2:], strict=True)))
        ]

    return _within_matmuls_bound(function, x, weight, bias, None)


def _pooled(x, window, stride, *rest):
    taps = _each(window, x.ndim - 2)
    return np.stack([seen for _, seen in _taps(x, taps, taps if stride is None else stride, *rest)])


def max_pool(x, window, stride=None, padding=0, dilation=1, ceil_mode=False):
    least = -np.inf if x.dtype.kind == "f" else False if x.dtype == bool else np.iinfo(x.dtype).min
    return Expected(_pooled(x, window, stride, padding, dilation, least, ceil_mode).max(0))


def avg_pool(x, window, stride=None, padding=0, dilation=1, ceil_mode=False, count_include_pad=True):
    sums = _pooled(wide(x), window, stride, padding, dilation, 0, ceil_mode).sum(0)
    counts = _pooled(np.ones(x.shape), window, stride, padding, dilation, count_include_pad, ceil_mode, 0).sum(0)
    return closely(sums / counts, np.ones(1, x.dtype).mean().dtype)
