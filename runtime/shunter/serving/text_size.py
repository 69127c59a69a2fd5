"""How long results would be as text, which is known before any are computed."""

from collections.abc import Iterable
from itertools import accumulate
from operator import mul

import numpy as np

from shunter._dtypes import BOOL, DTYPES, FLOAT16, FLOAT32, FLOAT64, Array, is_integer, shape_text
from shunter._errors import LimitError
from shunter._formats import MEDIA_TYPES, Format
from shunter._layout import Layout

_TEXT = ("json", "csv", "tsv")
_MOST_TEXT_BYTES = 2 << 30
# With its comma.
_LONGEST_NUMBER = {BOOL: 6, FLOAT16: 12, FLOAT32: 16, FLOAT64: 25} | {
    dtype: len(f"{np.iinfo(dtype).min or np.iinfo(dtype).max},") for dtype in filter(is_integer, DTYPES)
}


def check_text_size(results: Iterable[Layout | Array], format: Format, memory_limit: int, *, flat: bool = False) -> int:
    """The most bytes of text that they take, as nested lists or `flat`. They are refused if that passes the limit."""
    if format not in _TEXT:
        return 0
    size, limit = 0, min(memory_limit, _MOST_TEXT_BYTES)
    for result in results:
        lists = 0 if flat else sum(accumulate(result.shape[:-1], mul))
        size += result.size * _LONGEST_NUMBER[result.dtype] + 3 * lists
        if size > limit:
            raise LimitError(
                f"the result is {shape_text(result.shape)}, which as text may need {size:,} bytes, and the limit is "
                f"{limit:,}; accept {MEDIA_TYPES['npz']} or another binary format"
            )
    return size
