"""Keeps a patched tensor's files few and small, in a thread of its own and from the files alone.

Small neighbours are merged only if that doubles the largest, so a row is copied a logarithmic number of times. A
tensor is rewritten only once its files are twice its size, which the patches that made them so have paid for.
"""

from __future__ import annotations

import logging
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from shunter.serving import Array, ShunterError
from shunter_service.errors import BusyError, DiskFullError, NotFoundError
from shunter_service.storage.folder import Folder
from shunter_service.storage.pieces import INDEX, MOST_PIECE_BYTES, Piece, Reader, StoredTensor

_log = logging.getLogger("shunter")

_FEWEST_MERGED = 8
_FILE_OVERHEAD_BYTES = 4096
_ALLOWED_WASTE_BYTES = 1 << 20
_RETRY_SECONDS = 60


class Compactable(Protocol):
    """What it needs of the disk."""

    @property
    def folder(self) -> Folder: ...
    @property
    def tensors(self) -> Mapping[str, StoredTensor]: ...
    def open(self, name: str) -> AbstractContextManager[Reader]: ...
    def replace_pieces(
        self, tensor: StoredTensor, run: tuple[Piece, ...], parts: Iterable[tuple[Array, int | Array]]
    ) -> None: ...


class Compactor:
    def __init__(self, disk: Compactable) -> None:
        self._disk = disk
        self._changed = threading.Condition()
        self._due = dict.fromkeys(disk.tensors)
        self._retry_at: dict[str, float] = {}
        self._is_working = self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="shunter-compactor", daemon=True)
        self._thread.start()

    def note_patch(self, tensor: StoredTensor, written_bytes: int) -> None:
        if tensor.version % _FEWEST_MERGED == 0 or written_bytes * 2 * _FEWEST_MERGED >= tensor.nbytes:
            with self._changed:
                self._due[tensor.name] = None
                self._changed.notify_all()

    def wait(self) -> None:
        """Until there is nothing left to do."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or not (self._due or self._is_working))

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due or self._is_closed)
                if self._is_closed:
                    return
                name, self._is_working = next(iter(self._due)), True
                del self._due[name]
            again = self._try_step(name)
            with self._changed:
                if again:
                    self._due[name] = None
                self._is_working = False
                self._changed.notify_all()

    def _try_step(self, name: str) -> bool:
        try:
            with self._disk.open(name) as reader:
                return self._step(reader)
        except (NotFoundError, BusyError):  # deleted, or stopping
            return False
        except Exception as error:
            self._retry_at[name] = time.monotonic() + _RETRY_SECONDS
            _log.error("cannot compact %s: %s", name, error, exc_info=not isinstance(error, ShunterError))
            return False

    def _step(self, reader: Reader) -> bool:
        """Whether it found something to do."""
        tensor = reader.stored
        if time.monotonic() < self._retry_at.get(tensor.name, 0):
            return False
        self._retry_at.pop(tensor.name, None)
        is_wasteful = _disk_bytes(tensor) > 2 * tensor.nbytes + _ALLOWED_WASTE_BYTES
        # Filling the disk would make other writes fail.
        if is_wasteful and shutil.disk_usage(self._disk.folder.path).free > tensor.nbytes + _ALLOWED_WASTE_BYTES:
            self._disk.replace_pieces(tensor, tensor.pieces, _all_rows(reader))
        elif run := _run_to_merge(tensor):
            self._disk.replace_pieces(tensor, run, _merged(reader, run))
        elif is_wasteful:
            raise DiskFullError(f"that needs {tensor.nbytes:,} free bytes in {self._disk.folder.path}")
        else:
            return False
        return True


def _disk_bytes(tensor: StoredTensor) -> int:
    return sum(piece.file.size + _FILE_OVERHEAD_BYTES for piece in tensor.pieces)


def _all_rows(reader: Reader) -> Iterator[tuple[Array, int]]:
    length, step = reader.stored.length, reader.stored.rows_per_file
    return ((reader.read_rows(start, min(start + step, length)), start) for start in range(0, length, step))


def _run_to_merge(tensor: StoredTensor) -> tuple[Piece, ...]:
    row_bytes = tensor.row_bytes + INDEX.itemsize
    weights = [piece.count * row_bytes + _FILE_OVERHEAD_BYTES for piece in tensor.pieces]
    for first in range(len(weights)):
        total = largest = end = 0
        for last in range(first, len(weights)):
            total, largest = total + weights[last], max(largest, weights[last])
            if total > MOST_PIECE_BYTES:
                break
            if last - first + 1 >= _FEWEST_MERGED and total >= 2 * largest:
                end = last + 1
        if end:
            return tensor.pieces[first:end]
    return ()


def _merged(reader: Reader, run: tuple[Piece, ...]) -> list[tuple[Array, Array]]:
    """Their rows and indices as one part; or none, if they are all damaged and superseded."""
    parts = []
    for piece in run:
        with reader.unless_superseded(piece, piece.start, piece.stop):
            parts.append(reader.read_piece(piece, piece.start, piece.stop))
    if not parts:
        return []
    indices = np.sort(np.concatenate([indices for indices, _ in parts]))
    indices = indices[np.diff(indices, prepend=-1) > 0]
    merged = np.empty((len(indices), *reader.stored.shape[1:]), reader.stored.dtype)
    for own_indices, rows in parts:
        merged[np.searchsorted(indices, own_indices)] = rows
    return [(merged, indices)]
