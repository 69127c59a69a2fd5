"""Products of floats with constant weights of few bits, which stay that narrow. _ops/quantized.py has their form."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import FLOAT32, INT32, UINT8, Array, shape_text
from shunter._errors import ContentError, ShapeError
from shunter._onnx.operators.table import X, operator
from shunter._onnx.steps import NarrowMatrix, Steps, value_of
from shunter._ops.quantized import BLOCK, PANEL, Format, is_a_group
from shunter._ops.quantizing import in_panels, narrowest, with_zeros, write_quantized, write_terms

_ROUNDING_ALLOWED = 4  # MatMulNBits' accuracy_level


class _Weights(NamedTuple):
    form: Format
    parts: list[X]

    def times(self, ops: Steps, x: X, rounds: bool = False) -> Any:
        return ops.quantized_matmul(x, self.parts[0], *self.form, rounds, *self.parts[1:])


def _from_terms(ops: Steps, form: Format, terms: Callable[[slice], Array], scales: Array, zeros: Array) -> _Weights:
    """`scales` and `zeros` have a row for each of the matrix's, and a column for each group."""
    write_terms(terms, form, values := np.empty(form.shapes[0], INT32))
    padding = (0, 0), (0, form.shapes[1][1] - scales.shape[1])
    scales, zeros = (
        in_panels(np.pad(x, padding)) for x in (scales.astype(FLOAT32), zeros.astype(FLOAT32) - 2 ** (form.bits - 1))
    )
    if zeros.any():
        form, scales = form._replace(has_zeros=True), with_zeros(scales, zeros)
    return _Weights(form, [ops.constant(values), ops.constant(narrowest(np.ascontiguousarray(scales)))])


def _from_bfloat16(ops: Steps, matrix: Array) -> _Weights:
    form = Format(len(matrix), matrix.shape[1], 16, BLOCK)
    write_quantized(matrix, form, values := np.empty(form.shapes[0], INT32), threads=1)
    return _Weights(form, [ops.constant(values)])


def matmul_of_narrow(ops: Steps, a: X, b: X, transpose_b: bool) -> Any:
    """In float32; or None, unless b is a constant that the quantized form holds exactly."""
    if not (narrow := value_of(b).narrow) or a.dtype != b.dtype:
        return None
    if transpose_b not in narrow.converted:
        narrow.converted[transpose_b] = _converted(ops, narrow if transpose_b else narrow.transposed())
    weights = narrow.converted[transpose_b]
    return weights and weights.times(ops, a)


def _converted(ops: Steps, matrix: NarrowMatrix) -> _Weights | None:
    values, (rows, width) = matrix.values, matrix.values.shape
    if rows < PANEL or width < BLOCK:  # It would be mostly padding.
        return None
    if matrix.scales is None or matrix.zeros is None:
        return _from_bfloat16(ops, values)
    group = matrix.blocks[1] if matrix.blocks[1] < width else width + -width % BLOCK
    if not is_a_group(group) or 1 < matrix.blocks[0] < rows:
        return None
    is_signed, lowest, highest = values.dtype.kind == "i", int(values.min()), int(values.max())
    bits = 4 if (lowest >= -8 and highest < 8 if is_signed else highest < 16) else 8
    bias = is_signed * 2 ** (bits - 1)
    scales, zeros = (np.broadcast_to(x, (rows, -(-width // group))) for x in (matrix.scales, matrix.zeros))
    terms = lambda some: values[some].view(UINT8) + np.uint8(bias)  # noqa: E731
    return _from_terms(ops, Format(rows, width, bits, group), terms, scales, zeros.astype(INT32) + bias)


def _unpacked(packed: Array, bits: int) -> Array:
    """The first of each byte's terms is in its lowest bits."""
    terms = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return terms.reshape(len(packed), -1)


@operator("com.microsoft.MatMulNBits")
def matmul_nbits(
    ops: Steps,
    a: X,
    b: X,
    scale: X,
    zero: X | None = None,
    g_idx: X | None = None,
    bias: X | None = None,
    *,
    K: int = 0,
    N: int = 0,
    block_size: int = 0,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Any:
    if bits not in (2, 4, 8) or weight_prepacked or not is_a_group(block_size):
        raise ContentError(
            "it needs 2, 4 or 8 bits, blocks of 16 or a multiple of 32, and weights that are not prepacked"
        )
    if min(K, N) < 1:
        raise ContentError(f"K and N must be at least 1, and are {K} and {N}")
    if g_idx and not np.array_equal(_constant(ops, "g_idx", g_idx, (K,)), np.arange(K) // block_size):
        raise ContentError("its g_idx reorders the groups, which is not supported; quantize without act-order")
    if b.dtype != UINT8 or scale.dtype.kind != "f" or (zero and zero.dtype not in (UINT8, scale.dtype)):
        raise ContentError("B must be uint8, the scales floats, and the zero points like either")
    groups, form = -(-K // block_size), Format(N, K, max(4, bits), block_size)
    packed = _constant(ops, "B", b, (N, groups * block_size * bits // 8))
    if not zero:
        zeros = np.full((N, groups), 2 ** (bits - 1), UINT8)
    elif zero.dtype == UINT8:
        zeros = _unpacked(_constant(ops, "zero_points", zero, (N, -(-groups * bits // 8))), bits)[:, :groups]
    else:
        zeros = _constant(ops, "zero_points", zero, (N, groups))
    moved = np.uint8(2 ** (form.bits - 1) - 2 ** (bits - 1))  # to the middle of four bits
    terms = lambda some: _unpacked(packed[some], bits)[:, :K] + moved  # noqa: E731
    weights = _from_terms(ops, form, terms, _constant(ops, "scales", scale, (N, groups)), zeros.astype(FLOAT32) + moved)
    result = weights.times(ops, a, rounds=accuracy_level == _ROUNDING_ALLOWED)
    return (result + bias if bias else result).astype(a.dtype)


def _constant(ops: Steps, name: str, x: X, shape: tuple[int, ...]) -> Array:
    if (array := ops.known(x)) is None:
        raise ContentError(f"{name} must be a constant")
    if array.size != math.prod(shape) or (array.ndim > 1 and len(array) != shape[0]):
        raise ShapeError(f"{name} is {shape_text(array.shape)}, but K, N and block_size call for {shape_text(shape)}")
    return array.reshape(shape)
