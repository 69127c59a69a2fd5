"""The table of folds: the ways in which reductions, scans and scatters combine values."""

import math
from enum import Enum

import numpy as np

from shunter._dtypes import DType


class Fold(Enum):
    """`combine` is the elementwise op that joins two values. Native code numbers the folds in this order."""

    SUM = "add", 0, False
    SUM_OF_SQUARES = "add", 0, True
    MAX = "maximum", -math.inf, False
    MIN = "minimum", math.inf, False
    PRODUCT = "multiply", 1, False

    def __init__(self, combine: str, neutral: float, squares: bool) -> None:
        self.combine, self._neutral, self.squares = combine, neutral, squares

    @property
    def next_level(self) -> "Fold":
        """What folds this one's partial results."""
        return Fold.SUM if self.squares else self

    def neutral(self, dtype: DType) -> np.generic:
        """The fold of no values."""
        if dtype.kind == "f" or math.isfinite(self._neutral):
            value: np.generic = dtype.type(self._neutral)
            return value
        return worst_value(dtype, largest=self is Fold.MAX)


def worst_value(dtype: DType, largest: bool) -> np.generic:
    """The finite one that no other loses to."""
    if dtype.kind == "b":
        return np.bool_(not largest)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    worst: np.generic = dtype.type(limits.min if largest else limits.max)
    return worst
