"""Text among an op's operands. It has no dtype of its own, so it takes one that loses nothing on the way."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, parse_dtype
from shunter._errors import DTypeError
from shunter._formats import TextTensor
from shunter._formats.operand_text import SELECTING, float_met, parse_operand
from shunter._ops.base import Op
from shunter._ops.elementwise import Astype, Comparison


def parse_text_operands(
    op: Op,
    keywords: Mapping[str, Any],
    dtype_of: Callable[[Any], DType | None],
    input_dtype: object,
    max_bytes: int,
    integer_lists: DType = INT64,
) -> dict[str, Any]:
    """The op's arguments, with arrays or Python numbers in place of text. `dtype_of` is asked about the others.

    `integer_lists` is what a list of integers becomes in arithmetic with an int32 or int64 tensor.
    """
    names = [name for name in op.operands + op.optional_operands if keywords.get(name) is not None]
    operands = {name: keywords[name] if op.variadic else [keywords[name]] for name in names}
    dtypes, untyped = [], []
    for x in (x for name in names if name not in SELECTING for x in operands[name]):
        if (dtype := _own_dtype(x) if isinstance(x, TextTensor) else dtype_of(x)) is not None:
            dtypes.append(dtype)
        elif isinstance(x, TextTensor):
            untyped.append(x)
    for_integers, for_reals = _dtypes_for_text(op, dtypes, untyped, _dtype_option(keywords), integer_lists)
    numbers_are_weak = input_dtype is None and _numbers_are_weak(op, dtypes, untyped)

    parsed = dict(keywords)
    for name, items in operands.items():
        values = []
        for x in items:
            if isinstance(x, TextTensor) and x.is_number and numbers_are_weak and name not in SELECTING:
                x = x.to_number()
            elif isinstance(x, TextTensor):
                x = parse_operand(name, x, for_integers if x.all_integers else for_reals, input_dtype, max_bytes)
                max_bytes -= x.nbytes
            values.append(x)
        parsed[name] = values if op.variadic else values[0]
    return parsed


def _numbers_are_weak(op: Op, beside: Sequence[DType], texts: Sequence[TextTensor]) -> bool:
    """Beside nothing but lists, a number is read as they are, which refuses an integer that would be rounded."""
    if beside:
        return True
    return all(text.is_number for text in texts) and not isinstance(op, Comparison)


def _own_dtype(text: TextTensor) -> DType | None:
    return BOOL if text.declared_dtype is None and text.all_booleans else text.declared_dtype


def _dtype_option(keywords: Mapping[str, Any]) -> DType | None:
    if keywords.get("dtype") is not None:
        with suppress(DTypeError):  # which the op itself reports
            return parse_dtype(keywords["dtype"])
    return None


def _dtypes_for_text(
    op: Op, beside: Sequence[DType], texts: Sequence[TextTensor], result: DType | None, integer_lists: DType
) -> tuple[DType | None, DType | None]:
    """For text of only integers, and for other text. None leaves it to the text's format."""
    has_wide_integers = any(dtype.kind == "i" and dtype.itemsize >= 4 for dtype in beside)
    if (floats := float_met(beside)) is not None:
        if has_wide_integers:
            floats = FLOAT64
        elif result is not None and result.kind == "f":
            floats = np.promote_types(floats, result)
        return floats, floats
    if isinstance(op, Comparison) or (result is not None and result.kind == "i"):
        return INT64, FLOAT64
    if has_wide_integers:
        return integer_lists, FLOAT64
    is_converted = result is not None and (result == FLOAT64 or (isinstance(op, Astype) and result != FLOAT32))
    if is_converted or any(text.default_dtype == FLOAT64 for text in texts):  # as CSV's is
        return FLOAT64, FLOAT64
    return None, None
