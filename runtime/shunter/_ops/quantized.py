"""A matrix at 16, 8 or 4 bits, as ordinary tensors, and the ops that read it. Every backend reads the same form.

Rows come in panels of 16, side by side, so that a vector's lanes or a GPU's threads read neighbouring words.

    values   int32 [panels, words, 16]. A word has 32 / bits neighbouring terms of a row, the first in its lowest bits.
    scales   float16 or float32 [panels, groups, 16]

At 16 bits a term is a bfloat16, and there are no scales. Otherwise it is unsigned, and stands for
(term - 2 ** (bits - 1)) * scale. Zeros fill up the last panel, and each row to whole groups and blocks of 32.
With `has_zeros`, each row of scales is followed by one of zero points, which are taken off before scaling too.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import FLOAT16, FLOAT32, INT32, INT64, Array, Shape, is_integer, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import Call, Cut, Op, Option, Specimen, Workload, call_type
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._ops.movement import parse_fill
from shunter._sizes import assume, equal

PANEL, BLOCK = 16, 32  # as in native/kernels/table.h
_LARGEST_SIZE = 2**40


def is_a_group(terms: int) -> bool:
    return terms in (8, 16) or (terms % BLOCK == 0 and 0 < terms < _LARGEST_SIZE)


class Format(NamedTuple):
    rows: int
    width: int
    bits: int
    group: int
    has_zeros: bool = False

    def checked(self, doing: str) -> "Format":
        if self.bits not in (16, 8, 4):
            raise ArgumentError(f"{doing}: bits must be 16, 8 or 4, not {self.bits}")
        if not is_a_group(self.group):
            raise ArgumentError(f"{doing}: group must be 8, 16 or a multiple of 32, not {self.group}")
        if self.has_zeros and self.bits == 16:
            raise ArgumentError(f"{doing}: at 16 bits there are no zero points")
        if not (0 <= self.rows < _LARGEST_SIZE and 0 <= self.width < _LARGEST_SIZE):
            raise ShapeError(f"{doing}: no matrix is {shape_text(self[:2])}")
        return self

    @property
    def padded_width(self) -> int:
        step = max(self.group, BLOCK) if self.bits < 16 else BLOCK
        return -(-self.width // step) * step

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Of the values, and of the scales if there are any."""
        panels, width = -(-self.rows // PANEL), self.padded_width
        values = panels, width * self.bits // 32, PANEL
        return (values, (panels, width // self.group * (1 + self.has_zeros), PANEL)) if self.bits < 16 else (values,)

    def require(self, doing: str, parts: tuple[Layout, ...]) -> None:
        shapes = self.checked(doing).shapes
        sizes = zip((size for x in parts for size in x.shape), sum(shapes, ()), strict=True)
        if [x.rank for x in parts] != [3] * len(shapes) or not all(assume(equal(*pair)) for pair in sizes):
            raise ShapeError(
                f"{doing}: at {self.bits} bits, a matrix of {shape_text(self[:2])} is held as "
                f"{' and '.join(map(shape_text, shapes))}, not as {' and '.join(shape_text(x.shape) for x in parts)}"
            )
        if parts[0].dtype != INT32 or any(x.dtype not in (FLOAT16, FLOAT32) for x in parts[1:]):
            raise DTypeError(f"{doing}: values must be int32, and scales float16 or float32")


_FORMAT = (*map(Option.integer, Format._fields[:-1]), Option.flag("has_zeros", False))


def floats_of(ops: Ops, form: Format, words: Placeholder, scales: Placeholder | None = None) -> Any:
    """The rows whose words and scales lie along the last axis."""
    shifts, outer = ops.arange(32 // form.bits).astype(INT32) * form.bits, words.shape[:-1]
    terms = (words[..., None] >> shifts) & (2**form.bits - 1)
    if scales is None:
        floats = ops.bitwise_left_shift(terms, 16).as_float_bits()
    else:
        whole = (terms - 2 ** (form.bits - 1)).astype(FLOAT32)
        whole = ops.reshape(whole, (*outer, form.padded_width // form.group, form.group))
        scales = scales[..., None].astype(FLOAT32)
        floats = (whole - scales[..., 1::2, :]) * scales[..., ::2, :] if form.has_zeros else whole * scales
    return ops.reshape(floats, (*outer, form.padded_width))[..., : form.width]


@call_type
class QuantizedCall(Call):
    form: Format
    rounds: bool

    @property
    def rows(self) -> int:
        return math.prod(self.inputs[0].shape[:-1])


class QuantizedMatmul(Op):
    """x is converted to float32. With `rounds`, a kernel may round x, as docs/reference/quantized.md says."""

    operands = ("x", "values")
    optional_operands = ("scales",)
    options = (*_FORMAT, Option.flag("rounds", False))

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> QuantizedCall:
        x, form = inputs[0], Format(*options[:-1])
        form.require(self.name, inputs[1:])
        if not x.rank or not assume(equal(x.shape[-1], form.width)):
            raise ShapeError(
                f"matmul: a is {shape_text(x.shape)} and b is {shape_text(form[:2])} (transposed); "
                f"the last size of a must be {form.width}"
            )
        output = dense(FLOAT32, (*x.shape[:-1], form.rows))
        return QuantizedCall(self, inputs, (output,), FLOAT32, 2 * output.size * form.width, form, options[-1])

    def cuts(self, call: Call) -> Iterator[Cut]:
        return (Cut(axis, (axis, None, None)[: len(call.inputs)]) for axis in range(call.inputs[0].rank - 1))

    def workload(self, call: QuantizedCall) -> Workload:
        form = call.form
        layout = f"{form.bits} bits in groups of {min(form.group, BLOCK)}" + " with zero points" * form.has_zeros
        return Workload(layout + ", rounded" if call.rounds else layout, (call.rows, form.rows, form.width))

    def specimen(self, call: QuantizedCall, extents: Shape) -> Specimen:
        form = call.form._replace(rows=extents[1], width=extents[2], group=min(call.form.group, BLOCK))
        shapes = (extents[0], form.width), *form.shapes
        inputs = tuple(dense(x.dtype, shape) for x, shape in zip(call.inputs, shapes, strict=True))
        return Specimen(inputs, (*form, call.rounds), by_rows=1, patterns=_specimen_patterns(form.bits))


def _specimen_patterns(bits: int) -> tuple[Array, Array]:
    """An x that rounding leaves as it is, and positive weights."""
    generator = np.random.default_rng(0)
    words = generator.integers(0, 2**32, 1021, np.uint32)
    words = words & 0x007F007F | 0x3F003F00 if bits == 16 else words | (0x81818181 if bits == 8 else 0x99999999)
    return generator.integers(0, 2, 1021), words.view(INT32)


@composite(*_FORMAT, Option("fill", "number", parse_fill, None), integer_operands=("indices",))
def quantized_take(
    ops: Ops,
    indices: Placeholder,
    values: Placeholder,
    rows: int,
    width: int,
    bits: int,
    group: int,
    has_zeros: bool,
    fill: float | None,
    scales: Placeholder | None = None,
) -> Any:
    """The rows of a quantized matrix that the indices name, in float32."""
    form, parts = Format(rows, width, bits, group, has_zeros), [values] if scales is None else [values, scales]
    form.require("take", tuple(x.value.layout for x in parts))
    # This checks the indices as any take would, and finds the places to fill.
    stand_in = ops.broadcast_to(ops.full((), False), (rows, width))
    is_unfilled = ops.take(stand_in, indices, 0, None if fill is None else True)
    if not rows or not is_integer(indices.dtype):
        return ops.full(is_unfilled.shape, fill or 0, FLOAT32)
    row = (indices.astype(INT64) % rows)[..., None]

    def taken(x: Placeholder) -> Any:
        length = x.shape[1]
        return ops.take(
            x.flattened(), (ops.floor_divide(row, PANEL) * length + ops.arange(length)) * PANEL + row % PANEL
        )

    floats = floats_of(ops, form, *map(taken, parts))
    return floats if fill is None else ops.where(is_unfilled, ops.full((), fill, FLOAT32), floats)


QUANTIZED_MATMUL = QuantizedMatmul("quantized_matmul", "x @ w.T in float32, for a quantized matrix w.")
