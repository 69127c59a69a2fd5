"""Rows that have been checked against the tensor that they are for."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from shunter.serving import ArgumentError, Array, Shape, ShapeError, Tables, TextTensor, checked_shape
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
    rows = Tables.as_rows(name, resident.shape, resident.dtype, given)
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
