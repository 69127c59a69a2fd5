"""The format of a quantized matrix and the bound on its products, as the docs state them."""

import numpy as np

import shunter


def weights(rows, width, seed=5):
    """Rows of different sizes, so that a scale from the wrong one shows."""
    generator = np.random.default_rng(seed)
    return (generator.standard_normal((rows, width)) * generator.uniform(0.1, 2, (rows, 1))).astype("float32")


def with_zero_points(q):
    """As an ONNX model may have them."""
    values, scales = q._parts
    both = np.repeat(scales.numpy(), 2, 1)
    both[:, 1::2] = np.random.default_rng(0).integers(-(2 ** (q.bits - 1)), 2 ** (q.bits - 1), scales.shape)
    return shunter.QuantizedMatrix(q._form._replace(has_zeros=True), (values, shunter.asarray(both)))


def matrix_in(q):
    """In float64."""
    values, *scales = (x.numpy().transpose(0, 2, 1).reshape(16 * len(x), x.shape[1]).copy() for x in q._parts)
    if q.bits == 16:
        matrix = (values.view("uint16").astype("uint32") << 16).view("float32")
    else:
        terms = values.view("uint8")
        if q.bits == 4:
            terms = np.dstack([terms % 16, terms // 16]).reshape(len(terms), 2 * terms.shape[1])
        scales, zeros = (scales[0][:, ::2], scales[0][:, 1::2]) if q._form.has_zeros else (scales[0], 0 * scales[0])
        matrix = (terms - 2.0 ** (q.bits - 1) - np.repeat(zeros, q.group, 1)) * np.repeat(scales, q.group, 1)
    return matrix[: q.shape[0], : q.shape[1]].astype("float64")


def bound_of(x, q, rounding=None):
    """`rounding` is by how much of its block's largest a value of x may move."""
    x, width = abs(x.astype("float64")), x.shape[-1]
    moves = np.zeros_like(x)
    for first in range(0, width if q.bits < 16 else 0, 32):
        moves[..., first : first + 32] = x[..., first : first + 32].max(-1, keepdims=True) * (rounding or 1 / 254)
    return (2e-5 * x + moves) @ abs(matrix_in(q)).T
