"""A tensor on disk is a list of pieces, replayed in order. Each is a safetensors file with some of its rows.

A piece whose rows have all been overwritten by later ones is superseded, and damage to it loses nothing.
"""

import logging
import math
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from shunter.serving import Array, DType, Shape, write_safetensors
from shunter_service.errors import DamagedError
from shunter_service.storage.folder import File, Folder

MOST_PIECE_BYTES = 32 << 20
INDEX = np.dtype("<i8")

_log = logging.getLogger("shunter")
_ROWS_COMPARED_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    """`count` rows from `start` up to `stop`. If they leave gaps, the file begins with their rising indices.

    The catalogue may have those too, as `packed_indices`, to tell which rows a damaged file had.
    """

    file: File
    start: int
    stop: int
    count: int
    order: tuple[int, int] = (0, 0)  # the version that wrote it, and its position in that write
    packed_indices: bytes | None = None

    @property
    def has_gaps(self) -> bool:
        return self.count < self.stop - self.start

    def listed_indices(self) -> Array | None:
        """Those of a piece with gaps, if they are known without its file."""
        if self.packed_indices:
            return np.cumsum(np.frombuffer(zlib.decompress(self.packed_indices), INDEX))
        return np.array([self.start, self.stop - 1]) if self.count == 2 else None


def _pack_indices(indices: Array) -> bytes:
    return zlib.compress(np.diff(indices, prepend=0).astype(INDEX).tobytes(), 1)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: DType
    shape: Shape
    version: int = 0
    pieces: tuple[Piece, ...] = ()

    @property
    def length(self) -> int:
        """A scalar is stored as one row."""
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.length * self.row_bytes

    @property
    def rows_per_file(self) -> int:
        return max(1, MOST_PIECE_BYTES // max(1, self.row_bytes))


def write_pieces(folder: Folder, tensor: StoredTensor, rows: Array, place: int | Array) -> Iterator[Piece]:
    """`place` is the first row, or the rising index of each."""
    for at in range(0, len(rows) if rows.size else 0, tensor.rows_per_file):
        part = rows[at : at + tensor.rows_per_file]
        arrays, packed = {"rows": part}, None
        if isinstance(place, int):
            start, stop = place + at, place + at + len(part)
        else:
            indices = place[at : at + len(part)]
            start, stop = int(indices[0]), int(indices[-1]) + 1
            if len(part) < stop - start:
                arrays, packed = {"indices": indices, "rows": part}, _pack_indices(indices)
        file = folder.write(write_safetensors(arrays, {"tensor": tensor.name, "start": str(start)}))
        yield Piece(file, start, stop, len(part), packed_indices=packed)


class Reader:
    """One version of a tensor. Each file's checksum is tested when this reader first needs the file."""

    def __init__(self, folder: Folder, stored: StoredTensor) -> None:
        self.stored = stored
        self._folder = folder
        self._verified: set[str] = set()
        self._reported: set[str] = set()

    def read_rows(self, start: int, stop: int, out: Array | None = None) -> Array:
        """`out` must be contiguous."""
        stored = self.stored
        assert 0 <= start <= stop <= stored.length
        if out is None:
            out = np.empty((stop - start, *stored.shape[1:]), stored.dtype)
        for piece in stored.pieces:
            if piece.start >= stop or piece.stop <= start:
                continue
            with self.unless_superseded(piece, start, stop):
                if piece.has_gaps:
                    indices, rows = self.read_piece(piece, start, stop)
                    out[indices - start] = rows
                else:
                    first, end = max(start, piece.start), min(stop, piece.stop)
                    with self._folder.reading(piece.file, verify=piece.file.id not in self._verified) as stream:
                        offset = piece.file.size - (piece.stop - first) * stored.row_bytes
                        read_into(stream, offset, out[first - start : end - start])
                    self._verified.add(piece.file.id)
        return out

    @contextmanager
    def unless_superseded(self, piece: Piece, start: int, stop: int) -> Iterator[None]:
        """Lets damage to the piece through only if it costs a current row from `start` up to `stop`."""
        try:
            yield
        except DamagedError as error:
            if self.has_current_rows(piece, start, stop):
                raise
            if piece.file.id not in self._reported:
                self._reported.add(piece.file.id)
                _log.warning("%s; later writes to %s replaced the rows that were wanted of it", error, self.stored.name)

    def has_current_rows(self, piece: Piece, start: int, stop: int) -> bool:
        """Whether it may have a row from `start` up to `stop` that no later piece has. Its own file is not read."""
        later = self.stored.pieces[self.stored.pieces.index(piece) + 1 :]
        for rows in _possible_rows(piece, max(start, piece.start), min(stop, piece.stop)):
            for other in later:
                if rows.size and other.start <= rows[-1] and rows[0] < other.stop:
                    rows = self._not_in(other, rows)
            if rows.size:
                return True
        return False

    def _not_in(self, piece: Piece, rows: Array) -> Array:
        if not piece.has_gaps:
            return rows[(rows < piece.start) | (rows >= piece.stop)]
        indices = piece.listed_indices()
        if indices is None:
            try:
                indices, _ = self.read_piece(piece, int(rows[0]), int(rows[-1]) + 1)
            except DamagedError:
                return rows
        return np.setdiff1d(rows, indices, assume_unique=True)

    def read_piece(self, piece: Piece, start: int, stop: int) -> tuple[Array, Array]:
        """The indices and values of its rows from `start` up to `stop`."""
        stored = self.stored
        rows_at = piece.file.size - piece.count * stored.row_bytes
        with self._folder.reading(piece.file, verify=piece.file.id not in self._verified) as stream:

            def indices_between(first: int, end: int) -> Array:
                if not piece.has_gaps:
                    return np.arange(piece.start + first, piece.start + end, dtype=INDEX)
                offset = rows_at - (piece.count - first) * INDEX.itemsize
                return read_into(stream, offset, np.empty(end - first, INDEX))

            def position_of(row: int) -> int:
                return bisect_left(range(piece.count), row, key=lambda at: int(indices_between(at, at + 1)[0]))

            first = position_of(start) if start > piece.start else 0
            end = position_of(stop) if stop < piece.stop else piece.count
            indices, rows = indices_between(first, end), np.empty((end - first, *stored.shape[1:]), stored.dtype)
            read_into(stream, rows_at + first * stored.row_bytes, rows)
        self._verified.add(piece.file.id)
        return indices, rows


def _possible_rows(piece: Piece, start: int, stop: int) -> Iterator[Array]:
    """In rising blocks. A piece whose indices are not listed may have had any row."""
    indices = piece.listed_indices() if piece.has_gaps else None
    if indices is not None:
        yield indices[(start <= indices) & (indices < stop)]
        return
    for first in range(start, stop, _ROWS_COMPARED_AT_ONCE):
        yield np.arange(first, min(stop, first + _ROWS_COMPARED_AT_ONCE))


def read_into(stream: BinaryIO, offset: int, out: Array) -> Array:
    assert out.flags.c_contiguous
    stream.seek(offset)
    if stream.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:  # type: ignore[attr-defined]
        raise OSError("it ends early")
    return out
