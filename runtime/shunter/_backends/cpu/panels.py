"""The packed form of a matmul's right operand: blocks of `depth` rows, each as panels of `width` columns.

int8 panels have two or four rows side by side. A sketch is panels of each column's whole units, and then those units.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shunter._backends.planning import divide_up, round_up
from shunter._dtypes import FLOAT32, INT8, Array, DType, Shape

_LARGEST_SKETCHED = 2.0**50  # as in kernels/table.h


def column_room(columns: int, width: int) -> int:
    """A large form has up to an eighth more room, so that columns can be appended without moving its blocks."""
    return round_up(round_up(columns, (1 << columns.bit_length()) // 16 if columns >= 4096 else 1), width)


class Held(NamedTuple):
    """What panels hold."""

    dtype: DType
    terms: int = 1  # rows side by side
    bias: int = 0  # added to each, modulo 256


SKETCHED = Held(INT8, 2)


class PanelForm(NamedTuple):
    """The first three describe the matrix that was packed."""

    source_dtype: DType
    shape: Shape
    strides: Shape
    held: Held
    width: int
    depth: int
    is_sketch: bool = False

    @property
    def room(self) -> int:
        return column_room(self.shape[1], self.width)

    @property
    def size(self) -> int:
        return self._panel_bytes + self.is_sketch * self.room * FLOAT32.itemsize

    @property
    def _panel_bytes(self) -> int:
        return round_up(self.shape[0], self.held.terms) * self.room * self.held.dtype.itemsize

    def overwrite(self, packed: Any, length: int, places: Array, rows: Array) -> "PanelForm | None":
        """For a dense matrix of `length` rows that was given these. None if this is no form of it that can follow."""
        row, item = rows.shape[1], rows.itemsize
        new_length = max(length, int(places.max()) + 1)
        if self[:3] == (rows.dtype, (length, row), (row * item, item)) and new_length == length and not self.is_sketch:
            self._put_rows(packed, places, rows)
            return self
        grown = self._replace(shape=(row, new_length))
        if self[:3] != (rows.dtype, (row, length), (item, row * item)) or grown.size != self.size:
            return None
        for _, block in self._blocks(packed):
            block[divide_up(length, self.width) : divide_up(new_length, self.width)] = 0
        if self.is_sketch:
            rows, units = _sketched(rows)
            np.frombuffer(packed, FLOAT32, self.room, self._panel_bytes)[places] = units
        self._put_columns(packed, places, rows)
        return grown

    def _put_rows(self, packed: Any, places: Array, rows: Array) -> None:
        panels = self._in_groups(rows, self.width)
        for first, block in self._blocks(packed):
            inside = (first <= places) & (places < first + self.depth)
            steps, sides = np.divmod(places[inside] - first, block.shape[-1])
            block[: panels.shape[1], steps, :, sides] = panels[inside]

    def _put_columns(self, packed: Any, places: Array, columns: Array) -> None:
        for first, block in self._blocks(packed):
            steps = self._in_groups(columns[:, first : first + self.depth], block.shape[-1])
            block[places // self.width, :, places % self.width] = steps

    def _in_groups(self, lines: Array, size: int) -> Array:
        """Filled up with zeros."""
        padded = np.zeros((len(lines), round_up(lines.shape[1], size)), self.held.dtype)
        padded[:, : lines.shape[1]] = lines
        if self.held.bias:
            padded += np.uint8(self.held.bias).view(INT8)
        return padded.reshape(len(lines), -1, size)

    def _blocks(self, packed: Any) -> Iterator[tuple[int, Array]]:
        """Each with its first row, by panel, step, column and side."""
        room, (dtype, sides, _) = self.room, self.held
        elements = np.frombuffer(packed, dtype, self._panel_bytes // dtype.itemsize)
        for first in range(0, self.shape[0], self.depth):
            block = elements[first * room : (first + self.depth) * room]
            yield first, block.reshape(room // self.width, -1, self.width, sides)


def _sketched(rows: Array) -> tuple[Array, Array]:
    """Each row in whole units, and its unit, as in kernels/bytes.h."""
    rows = rows.astype(FLOAT32)
    largest = np.abs(rows).max(axis=1)
    fits = largest <= _LARGEST_SKETCHED
    units = np.where(fits, np.maximum(largest / 127, 1 / _LARGEST_SKETCHED), np.inf)
    with np.errstate(under="ignore"):
        return np.rint(np.where(fits[:, None], rows, 0) / units[:, None]), units
