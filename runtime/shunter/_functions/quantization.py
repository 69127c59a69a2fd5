"""A quantized matrix, as users hold it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn, cast

import numpy as np

from shunter._dtypes import FLOAT32, INT32, Array, DType, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._execution.python_data import to_array
from shunter._execution.quantized import USES, Quantized, misused
from shunter._execution.recording import recorder
from shunter._execution.tensors import copy_in, new_tensor
from shunter._functions.calling import Operand, apply, engine_for
from shunter._layout import dense
from shunter._native import Handle
from shunter._ops.matmul import MATMUL
from shunter._ops.quantized import BLOCK, QUANTIZED_MATMUL, Format, quantized_take
from shunter._ops.quantizing import write_quantized
from shunter._options import parse_integer
from shunter._tensor import Tensor

__all__ = ["QuantizedMatrix", "quantize"]
_BAND_TERMS = 1 << 18


def quantize(w: Operand, bits: int = 8, group: int = 32) -> QuantizedMatrix:
    """A read-only stand-in for a matrix: 8 or 4 bits in groups along its last axis, or bfloat16 at 16."""
    if isinstance(w, Handle) and recorder.get():
        raise ArgumentError("quantize: reads the matrix's values, so call it before the function is traced")
    engine, matrix = engine_for(w), to_array(w)
    if matrix.dtype.kind not in "biuf":
        raise DTypeError(f"quantize: w must hold real numbers, not {matrix.dtype}")
    if matrix.ndim != 2:
        raise ShapeError(f"quantize: w is {shape_text(matrix.shape)}, and must be a matrix; reshape it")
    form = Format(len(matrix), matrix.shape[1], _integer("bits", bits), _integer("group", group)).checked("quantize")
    form = form._replace(group=min(form.group, max(BLOCK, form.width + -form.width % BLOCK)))
    values, array = new_tensor(engine, dense(INT32, form.shapes[0]), recycle=False)
    scales = write_quantized(matrix, form, array, engine.hardware.host.threads)
    return QuantizedMatrix(form, (values,) if scales is None else (values, copy_in(engine, scales, recycle=False)))


def _integer(name: str, value: object) -> int:
    try:
        return parse_integer(value)
    except ValueError as error:
        raise ArgumentError(f"quantize: {name} {error}, not {value!r:.80}") from None


class QuantizedMatrix(Quantized):
    """Made by `quantize`. It stands for a matrix of float32."""

    __array_ufunc__ = None  # so that `array @ q.T` comes here

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self._form[:2]
        return (width, rows) if self._is_transposed else (rows, width)

    @property
    def dtype(self) -> DType:
        return FLOAT32

    @property
    def nbytes(self) -> int:
        return sum(x._layout.nbytes for x in self._parts)

    @property
    def bits(self) -> int:
        return self._form.bits

    @property
    def group(self) -> int:
        return self._form.group

    @property
    def T(self) -> QuantizedMatrix:
        return replace(self, _is_transposed=not self._is_transposed)

    def dequantize(self) -> Tensor:
        """The float32 matrix that it stands for."""
        rows, width = self._form[:2]
        step = max(1, _BAND_TERMS // max(1, width))
        if rows <= step or recorder.get():
            matrix = self._rows(0, rows)
        else:  # in bands, since unpacking takes several times the memory of its result
            matrix = cast(Tensor, new_tensor(engine_for(self), dense(FLOAT32, (rows, width)))[0])
            for first in range(0, rows, step):
                matrix[first : first + step] = self._rows(first, min(rows, first + step))
        return matrix.T if self._is_transposed else matrix

    def _rows(self, first: int, last: int) -> Tensor:
        return apply(quantized_take, (np.arange(first, last), *self._parts), (*self._form, None))

    def __getitem__(self, index: object) -> NoReturn:
        raise misused("index")

    def __rmatmul__(self, x: Operand) -> Tensor:
        if self._is_transposed and type(x) is Tensor and x._engine is self._parts[0]._engine:  # the usual case, sooner
            return apply(QUANTIZED_MATMUL, (x, *self._parts), (*self._form, True))
        return apply(MATMUL, (x, self), (False, False, None))

    def __matmul__(self, x: object) -> NoReturn:
        raise misused("matmul")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise DTypeError(f"a quantized matrix is no array; {USES}")

    def __repr__(self) -> str:
        group = f", group={self.group}" if self.bits < 16 else ""
        return f"QuantizedMatrix(shape={self.shape}, bits={self.bits}{group})"
