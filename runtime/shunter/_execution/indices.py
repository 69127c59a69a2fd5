"""An index as users write it, sorted into what makes a view and what picks from it."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shunter._dtypes import BOOL, INT64, is_integer, shape_text
from shunter._errors import ArgumentError, OutOfRangeError, ShapeError
from shunter._execution.operands import from_lender
from shunter._execution.python_data import is_lender, refuse_masked
from shunter._execution.recording import recorder
from shunter._native import Handle

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

WHOLE = slice(None)


class Pick(NamedTuple):
    """An array of indices or a mask. It has the axes from `first` on, in the view and in the tensor."""

    array: Any
    first: int
    first_in_tensor: int

    @property
    def is_mask(self) -> bool:
        return bool(dtype_of(self.array) == BOOL)

    @property
    def axes(self) -> range:
        return range(self.first, self.first + (self.array.ndim if self.is_mask else 1))


class ParsedIndex(NamedTuple):
    basic: tuple[Any, ...]  # the view's index, with whole slices where the picks are
    picks: list[Pick]
    is_together: bool  # whether nothing stands between the picks and integers; if not, their axes come first
    has_ellipsis: bool


def is_an_integer(part: Any) -> bool:
    """A tensor without axes counts as one, as argmax gives such where NumPy's gives an integer."""
    return isinstance(part, Handle) and not part._layout.rank and is_integer(part._layout.dtype)


def is_basic(part: Any) -> bool:
    """Whether it is a part of an index that gives a view."""
    if isinstance(part, Handle | np.ndarray | bool | np.bool_) or is_lender(part):
        return False
    return part is None or part is Ellipsis or isinstance(part, slice) or hasattr(type(part), "__index__")


def dtype_of(x: Any) -> Any:
    return x._layout.dtype if isinstance(x, Handle) else x.dtype


def parse_index(engine: Engine, x: Any, index: Any) -> ParsedIndex:
    parts = [_plain(engine, part) for part in (index if isinstance(index, tuple) else (index,))]
    is_array = [isinstance(part, Handle | np.ndarray) for part in parts]
    counts = [
        part.ndim if array and dtype_of(part) == BOOL else int(part is not None and part is not Ellipsis)
        for part, array in zip(parts, is_array, strict=True)
    ]
    ellipses, unnamed = sum(part is Ellipsis for part in parts), x.ndim - sum(counts)
    if unnamed < 0 or ellipses > 1:
        raise OutOfRangeError(f"the tensor is {shape_text(x.shape)}, and is given too many indices")
    basic, picks, chosen, in_view, in_tensor = list[Any](), [], [], 0, 0
    for position, (part, array, count) in enumerate(zip(parts, is_array, counts, strict=True)):
        count = unnamed if part is Ellipsis else count
        if array:
            # True or False makes a new axis, and is a mask of it.
            picks.append(Pick(part if count else part.reshape(1), in_view, in_tensor))
            basic += [WHOLE] * count or [None]
        else:
            basic.append(part)
        is_a_number = not (array or part is None or part is Ellipsis or isinstance(part, slice))
        chosen += [position] * (array or is_a_number)
        in_view += 0 if is_a_number else count if part is Ellipsis else max(1, count)
        in_tensor += count
    return ParsedIndex(tuple(basic), picks, not chosen or chosen[-1] - chosen[0] < len(chosen), bool(ellipses))


def _plain(engine: Engine, part: Any) -> Any:
    trace = recorder.get()
    if isinstance(part, slice):
        return slice(*(x.item() if is_an_integer(x) else x for x in (part.start, part.stop, part.step)))
    if is_basic(part):
        return part if part is None or part is Ellipsis or (trace and trace.is_a_size(part)) else operator.index(part)
    if is_an_integer(part) and not trace:
        return part.item()
    refuse_masked(part)
    if is_lender(part):  # or PyTorch's tensors of one element would be taken for integers
        part = trace.as_input(part) if trace else from_lender(engine, part)
    elif not isinstance(part, Handle):
        if trace and isinstance(part, list):
            trace.read_once.append(part)
        part = _index_array(part)
    if dtype_of(part).kind not in "biu":
        raise OutOfRangeError(
            f"an index takes integers, slices, None, ... and arrays of integers or bools, not {part!r:.80}"
        )
    return part


def _index_array(part: Any) -> Any:
    try:
        array = np.asarray(part)
    except ArgumentError as error:
        raise ArgumentError(f"an index's list cannot hold this, so join its items with concat: {error}") from None
    except ValueError:
        raise ShapeError(f"the lists of the index {part!r:.80} are ragged") from None
    return array if array.size or isinstance(part, np.ndarray) else array.astype(INT64)
