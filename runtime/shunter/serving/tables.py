"""Tensors whose rows are overwritten and appended in place, as a store's are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from shunter._dtypes import Array, DType, Shape, is_integer, shape_text
from shunter._errors import DTypeError, ShapeError
from shunter._execution import rows as in_place
from shunter._execution.derived_rows import patch_rows
from shunter._execution.tensors import copy_in
from shunter._layout import dense
from shunter._runtime import Runtime
from shunter._tensor import Tensor


class Tables:
    def __init__(self, runtime: Runtime) -> None:
        self._engine = runtime._engine

    def new(self, dtype: DType, shape: Shape, with_room: bool) -> tuple[Tensor, Array]:
        """And its values, to be filled. The room is for a few more rows."""
        layout = dense(dtype, shape)
        return cast(
            tuple[Tensor, Array], in_place.new_with_room(self._engine, layout, None if with_room else layout.nbytes)
        )

    def unshared(self, tensors: Mapping[str, Tensor], others: Iterable[Tensor]) -> dict[str, Tensor]:
        """Each, or a copy if its memory is another's too, so that writing to one changes no other."""
        taken, own = {x._storage for x in others}, {}
        for name, x in tensors.items():
            own[name] = cast(Tensor, copy_in(self._engine, x.numpy())) if x._storage in taken else x
            taken.add(x._storage)
        return own

    def has_room(self, x: Tensor, length: int) -> bool:
        return in_place.has_room(x, length)

    def copy_with_room(self, x: Tensor, length: int) -> Tensor:
        return cast(Tensor, in_place.copy_with_room(self._engine, x, length))

    def overwrite(self, x: Tensor, place: int | Sequence[int], values: Array) -> Tensor:
        """Gives `x` with its new length. Nothing may read it meanwhile."""
        return cast(Tensor, patch_rows(self._engine, x, place, values))

    @staticmethod
    def is_held(x: Tensor) -> bool:
        """Whether an array or a running op has its memory."""
        return in_place.is_held(x)

    @staticmethod
    def as_rows(name: str, shape: Shape, dtype: DType, rows: Array) -> Array:
        """As rows of the table with this name, shape and dtype, which must hold their values exactly."""
        if rows.shape == shape[1:]:
            rows = rows[np.newaxis]
        elif len(shape) == 1 and rows.shape[1:] == (1,):  # CSV holds a vector as a column.
            rows = rows[:, 0]
        if rows.ndim != len(shape) or rows.shape[1:] != shape[1:]:
            raise ShapeError(f"{name} is {shape_text(shape)}, so {shape_text(rows.shape)} cannot be rows of it")
        if rows.dtype == dtype:
            return rows
        with np.errstate(all="ignore"):
            converted = rows.astype(dtype)
            is_in_range = _in_range(rows, dtype) and _in_range(converted, rows.dtype)
            if not (is_in_range and np.array_equal(converted.astype(rows.dtype), rows, equal_nan=True)):
                raise DTypeError(f"{name} is {dtype}, which would change these {rows.dtype} values; send {dtype}")
        return converted


def _in_range(values: Array, dtype: DType) -> bool:
    """Others could come back from `dtype` unchanged, as -1 does from uint8, although it cannot hold them."""
    if not (values.size and is_integer(dtype)):
        return True
    return bool(np.iinfo(dtype).min <= values.min().item() and values.max().item() <= np.iinfo(dtype).max)
