"""The packed form of a matmul's right operand: blocks of `depth` rows, each as panels of `width` columns.

int8 panels have two or four rows side by side. A sketch is panels of each column's whole units, and then those units.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shunter._backends.planning import divide_up, round_up
from shunter._dtypes import DTYPES, FLOAT32, INT8, Array, DType

_LARGEST_SKETCHED = 2.0**50  # as in kernels/table.h


class PanelForm(NamedTuple):
    """As in native/planning/planner.h. The first five describe the matrix that was packed. Dtypes go by number."""

    source_dtype: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    held_dtype: int
    terms: int  # rows side by side
    bias: int  # added to each, modulo 256
    width: int
    depth: int
    room: int  # for columns; a large form has some to spare
    is_sketch: int
    taps: int = 1  # The rows come in this many runs, as a convolution's weights have them.
    tap_stride: int = 0

    @property
    def size(self) -> int:
        return self._panel_bytes + self.is_sketch * self.room * FLOAT32.itemsize

    @property
    def _held(self) -> DType:
        return DTYPES[self.held_dtype]

    @property
    def _panel_bytes(self) -> int:
        return round_up(self.rows, self.terms) * self.room * self._held.itemsize

    def holds_all_of(self, size: int) -> bool:
        """Whether `unpack` can restore a storage of this size from it: whether each element is in it once."""
        step, axes = DTYPES[self.source_dtype].itemsize, zip(self._source_strides, self._source_shape, strict=True)
        for stride, length in sorted(axis for axis in axes if axis[1] > 1):
            step = step * length if stride == step else 0
        return step == size and not self.is_sketch and np.can_cast(DTYPES[self.source_dtype], self._held)

    @property
    def _source_shape(self) -> tuple[int, int, int]:
        return self.taps, self.rows // self.taps, self.columns

    @property
    def _source_strides(self) -> tuple[int, int, int]:
        return self.tap_stride, self.row_stride, self.column_stride

    def unpack(self, packed: Any, original: Any) -> None:
        """Fills the buffer that it was made from."""
        target = np.ndarray(self._source_shape, DTYPES[self.source_dtype], original, 0, self._source_strides)
        for first, block in self._blocks(packed):
            rows = block.transpose(1, 3, 0, 2).reshape(-1, self.room)[: self.rows - first, : self.columns]
            if self.bias:
                rows = rows - np.uint8(self.bias).view(INT8)
            target[np.divmod(np.arange(first, first + len(rows)), target.shape[1])] = rows

    def overwrite(self, packed: Any, length: int, places: Array, rows: Array) -> "PanelForm | None":
        """For a dense matrix of `length` rows that was given these. None if this is no form of it that can follow."""
        if self.taps > 1:
            return None
        row, item = rows.shape[1], rows.itemsize
        new_length = max(length, int(places.max()) + 1)
        dtype = DTYPES.index(rows.dtype)
        if self[:5] == (dtype, length, row, row * item, item) and new_length == length and not self.is_sketch:
            self._put_rows(packed, places, rows)
            return self
        grown = self._replace(columns=new_length)
        if self[:5] != (dtype, row, length, item, row * item) or new_length > self.room:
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
        padded = np.zeros((len(lines), round_up(lines.shape[1], size)), self._held)
        padded[:, : lines.shape[1]] = lines
        if self.bias:
            padded += np.uint8(self.bias).view(INT8)
        return padded.reshape(len(lines), -1, size)

    def _blocks(self, packed: Any) -> Iterator[tuple[int, Array]]:
        """Each with its first row, by panel, step, column and side."""
        room, dtype, sides = self.room, self._held, self.terms
        elements = np.frombuffer(packed, dtype, self._panel_bytes // dtype.itemsize)
        for first in range(0, self.rows, self.depth):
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
