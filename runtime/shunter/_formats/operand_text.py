"""The dtype that text takes as an op's operand, since it has none of its own."""

from collections.abc import Iterable

import numpy as np

from shunter._dtypes import FLOAT64, INT64, Array, DType
from shunter._formats.text_tensor import TextTensor

# Operands that pick values. They neither take nor give the dtype of the others.
_INDICES, _CONDITION = "indices", "condition"
SELECTING = (_INDICES, "mask", _CONDITION)


def float_met(dtypes: Iterable[DType | None]) -> DType | None:
    """What text becomes beside operands of these dtypes."""
    floats = [dtype for dtype in dtypes if dtype is not None and dtype.kind == "f"]
    return np.result_type(*floats) if floats else None


def parse_operand(name: str, text: TextTensor, met: DType | None, input_dtype: object, max_bytes: int) -> Array:
    if name == _INDICES or (name in SELECTING and text.all_integers):
        return text.to_array(None if text.all_booleans else INT64, max_bytes=max_bytes)
    if text.all_booleans:
        return text.to_array(max_bytes=max_bytes, input_dtype=None if name in SELECTING else input_dtype)
    if name == _CONDITION:
        met = FLOAT64  # so that a tiny value stays true
    return text.to_array(met, max_bytes=max_bytes, input_dtype=input_dtype)
