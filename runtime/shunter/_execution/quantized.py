"""Turns an op on a quantized matrix into one on the tensors that hold it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shunter._dtypes import FLOAT32
from shunter._errors import ArgumentError
from shunter._execution.recording import recorder
from shunter._execution.tensors import adopted
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.matmul import MATMUL
from shunter._ops.quantized import QUANTIZED_MATMUL, Format, quantized_take

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

USES = "it works in x @ q.T, matmul(x, q, transpose_b=True) and take(q, indices), in float32; else use q.dequantize()"
Applied = tuple[Op, tuple[Any, ...], tuple[Any, ...]]


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    _form: Format
    _parts: tuple[Handle, ...]  # the values, and the scales if there are any
    _is_transposed: bool = False


def on_parts(engine: Engine, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Applied:
    """The op, arguments and options that do the same with tensors alone."""
    q = next((x for x in arguments if isinstance(x, Quantized)), None)
    if q is None:
        return op, arguments, options
    # A trace knows a tensor by its identity, and adopts it itself.
    parts = q._parts if recorder.get() else tuple(adopted(engine, x) for x in q._parts)
    if op is MATMUL and q is not arguments[0]:
        transpose_a, transpose_b, dtype = op.settle(options)
        if transpose_a or not (dtype is None or dtype == FLOAT32):
            raise ArgumentError(f"matmul: a quantized matrix takes no transpose_a, and no dtype but float32; {USES}")
        if transpose_b != q._is_transposed:
            return QUANTIZED_MATMUL, (arguments[0], *parts), (*q._form, True)
    if op.name == "take" and q is arguments[0] and not q._is_transposed:
        axis, fill = op.settle(options)
        if axis in (0, -2):
            return quantized_take, (arguments[1], *parts), (*q._form, fill)
    raise misused(op.name)


def misused(op: str) -> ArgumentError:
    return ArgumentError(f"{op}: cannot read a quantized matrix in this way; {USES}")
