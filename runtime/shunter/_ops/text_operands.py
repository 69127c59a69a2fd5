"""Text among an op's operands. It has no dtype of its own, so it takes one that loses nothing on the way."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, is_integer, is_wide_integer, parse_dtype
from shunter._errors import DTypeError
from shunter._formats import TextTensor
from shunter._formats.operand_text import SELECTING, float_met, parse_operand
from shunter._ops.base import Op
from shunter._ops.elementwise import Astype, Comparison
from shunter._ops.gathering import SCATTER
from shunter._ops.numbers import is_bitwise


def parse_text_operands(
    op: Op,
    keywords: Mapping[str, Any],
    dtype_of: Callable[[Any], DType | None],
    input_dtype: object,
    max_bytes: int,
    integer_lists: DType = INT64,
) -> dict[str, Any]:
    """The op's arguments, with arrays or Python numbers in place of text. `dtype_of` is asked about the others.

    `integer_lists` is what a list of integers becomes in arithmetic with a tensor of 32-bit or 64-bit integers.
    """
    names = [name for name in op.operands + op.optional_operands if keywords.get(name) is not None]
    operands = {name: keywords[name] if op.variadic else [keywords[name]] for name in names}
    dtypes, untyped, apart = [], [], SELECTING + op.integer_operands
    for x in (x for name in names if name not in apart for x in operands[name]):
        if (dtype := _own_dtype(x) if isinstance(x, TextTensor) else dtype_of(x)) is not None:
            dtypes.append(dtype)
        elif isinstance(x, TextTensor):
            untyped.append(x)
    for_integers, for_reals = _dtypes_for_text(op, dtypes, untyped, _dtype_option(keywords), integer_lists)
    numbers_are_weak = input_dtype is None and _numbers_are_weak(op, dtypes, untyped)

    def dtype_of_parsed(x: Any) -> DType | None:
        return x.dtype if isinstance(x, np.ndarray) else None if isinstance(x, int | float) else dtype_of(x)

    parsed = dict(keywords)
    for name, items in operands.items():
        values = []
        for x in items:
            if isinstance(x, TextTensor) and x.is_number and numbers_are_weak and name not in apart:
                x = x.to_number()
            elif isinstance(x, TextTensor):
                met = for_integers if x.all_integers else for_reals
                if op is SCATTER and name == "values" and "x" in operands:
                    target = dtype_of_parsed(parsed["x"])
                    met = met if target is None else (target,)
                is_a_line = name in op.vector_operands and x.is_csv and 1 in x.shape
                x = parse_operand(
                    name if name in SELECTING or name not in apart else "indices", x, met, input_dtype, max_bytes
                )
                x = x.reshape(-1) if is_a_line else x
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
) -> tuple[tuple[DType, ...], tuple[DType, ...]]:
    """The dtypes to try for text of only integers, and for other text. With none, it is left to the text's format."""
    if op.numbers_in is not None:  # float64, in which a tiny value also stays true
        return (FLOAT64,), (FLOAT64,)
    has_wide_integers = any(map(is_wide_integer, beside))
    if floats := float_met(beside):
        if has_wide_integers:
            floats = (FLOAT64,)
        elif result is not None and result.kind == "f":
            floats = (np.result_type(*floats, result),)
        return floats, floats
    # Beside uint64, numbers may be too large for int64.
    unsigned = (UINT64,) if UINT64 in (*beside, result) else ()
    if is_bitwise(op):
        return unsigned or (INT64,), (FLOAT64,)
    if isinstance(op, Comparison) or (result is not None and is_integer(result)):
        return (INT64, *unsigned), (FLOAT64,)
    if has_wide_integers:
        return (integer_lists, *unsigned), (FLOAT64,)
    is_converted = result is not None and (result == FLOAT64 or (isinstance(op, Astype) and result != FLOAT32))
    if is_converted or any(text.default_dtype == FLOAT64 for text in texts):  # as CSV's is
        return (FLOAT64,), (FLOAT64,)
    return (), ()
