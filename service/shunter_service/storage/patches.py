"""Rows that have been checked against the tensor that they are for."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from shunter import ArgumentError, DTypeError, ShapeError
from shunter._dtypes import Array, DType, Shape, is_integer, shape_text
from shunter._formats import TextTensor
from shunter._formats.arrays import checked_shape
from shunter_service.storage.snapshot import Resident


@dataclass(frozen=True, slots=True)
class Patch:
    """`place` is the first row, or each of them. `length` is the tensor's afterwards."""

    resident: Resident
    rows: Array
    place: int | Sequence[int]
    length: int

    @property
    def first_row(self) -> int:
        return self.place if isinstance(self.place, int) else next(iter(self.place), 0)

    @property
    def shape(self) -> Shape:
        return self.length, *self.rows.shape[1:]

    @property
    def tensor_bytes(self) -> int:
        return self.length * prod(self.rows.shape[1:]) * self.rows.itemsize


def checked_patch(
    resident: Resident, given: Array | TextTensor, place: int | Sequence[int] | None, input_dtype: object, limit: int
) -> Patch:
    name, length = resident.name, resident.row_count()
    if isinstance(given, TextTensor):
        given = given.to_array(resident.dtype, max_bytes=limit, input_dtype=input_dtype)
    rows = _as_rows(resident, given)
    if place is None:
        place = length
    if isinstance(place, int):
        if place > length:
            raise ShapeError(f"{name} has {length} rows, so writing from row {place} would leave a gap")
        length = max(length, place + len(rows))
        checked_shape(name, (length, *rows.shape[1:]))
    elif len(place) != len(rows):
        raise ShapeError(f"rows names {len(place)} rows of {name}, but {len(rows)} were sent")
    elif outside := [row for row in place if not 0 <= row < length]:
        raise ShapeError(f"{name} has {length} rows, so it has no row {outside[0]}; use row to append")
    elif len(set(place)) < len(place):
        raise ArgumentError("rows names one row twice")
    return Patch(resident, np.ascontiguousarray(rows), place, length)


def _as_rows(resident: Resident, rows: Array) -> Array:
    name, shape, dtype = resident.name, resident.shape, resident.dtype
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
