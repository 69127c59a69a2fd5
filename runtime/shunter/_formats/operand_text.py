"""The dtype that text takes as an op's operand, since it has none of its own."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from shunter._dtypes import FLOAT64, INT64, UINT64, Array, DType
from shunter._errors import DTypeError
from shunter._formats.text_tensor import TextTensor

# Operands that pick values. They neither take nor give the dtype of the others.
_INDICES, _CONDITION, _SEED = "indices", "condition", "seed"
SELECTING = (_INDICES, "mask", _CONDITION, _SEED)


def float_met(dtypes: Iterable[DType]) -> tuple[DType, ...]:
    """What text becomes beside operands of these dtypes, if any is a float."""
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    return (np.result_type(*floats),) if floats else ()


def parse_operand(name: str, text: TextTensor, met: Sequence[DType], input_dtype: object, max_bytes: int) -> Array:
    """`met` has the dtypes that suit the other operands, of which the first that holds the text is taken."""
    if name == _SEED and text.all_integers:
        seed = _in_the_first_of((INT64, UINT64), text, None, max_bytes)
        return seed.reshape(()) if text.is_csv and seed.size == 1 else seed
    if name == _INDICES or (name in SELECTING and text.all_integers):
        return text.to_array(None if text.all_booleans else INT64, max_bytes=max_bytes)
    if text.all_booleans:
        return text.to_array(max_bytes=max_bytes, input_dtype=None if name in SELECTING else input_dtype)
    if name == _CONDITION:
        met = (FLOAT64,)  # so that a tiny value stays true
    return _in_the_first_of(met, text, input_dtype, max_bytes)


def _in_the_first_of(dtypes: Sequence[DType], text: TextTensor, input_dtype: object, max_bytes: int) -> Array:
    """Without any, it is left to the text's format."""
    for dtype in dtypes[:-1]:
        with suppress(DTypeError):
            return text.to_array(dtype, max_bytes=max_bytes, input_dtype=input_dtype)
    return text.to_array(dtypes[-1] if dtypes else None, max_bytes=max_bytes, input_dtype=input_dtype)
