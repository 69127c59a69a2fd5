"""The SQLite file that says which files make up each tensor and pipeline. A commit here is what makes a write happen.

SQLite checks its structure but not its values, so each row ends in a checksum of the rest. It uses a rollback
journal, since a damaged write-ahead log would drop answered writes without a sign.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shunter.serving import private_files
from shunter_service.errors import DamagedError, DiskError, DiskFullError
from shunter_service.storage.folder import File
from shunter_service.storage.pieces import Piece, StoredTensor

_SCHEMA = """
BEGIN;
CREATE TABLE tensors (name TEXT PRIMARY KEY, version INTEGER, dtype TEXT, shape TEXT, seal TEXT);
CREATE TABLE pieces (
    file TEXT PRIMARY KEY, size INTEGER, checksum TEXT, tensor TEXT, version INTEGER, position INTEGER,
    start INTEGER, stop INTEGER, count INTEGER, seal TEXT
);
CREATE TABLE pipelines (name TEXT PRIMARY KEY, file TEXT, size INTEGER, checksum TEXT, seal TEXT);
CREATE TABLE trash (file TEXT PRIMARY KEY, seal TEXT);
COMMIT;
"""
# Optional, and made when it is first needed, so that opening a catalogue takes no room on the disk.
_INDICES_SCHEMA = "CREATE TABLE IF NOT EXISTS indices (file TEXT PRIMARY KEY, packed BLOB, seal TEXT)"
# After any other failure, such as that of an fsync, only the next start can tell whether the commit happened.
_SURELY_NOT_COMMITTED = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR_WRITE,
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
)


class InDoubtError(DiskError):
    """A commit that may have happened."""


@dataclass(frozen=True, slots=True)
class Contents:
    """`deleted` has the last version of each deleted tensor, so that If-Match never takes a new one for it."""

    tensors: dict[str, StoredTensor]
    pipelines: dict[str, File]
    deleted: dict[str, int]


class Catalogue:
    """For one thread at a time. Without a path, it is in memory."""

    def __init__(self, path: Path | None, *, may_create: bool) -> None:
        self._path = path or Path(":memory:")
        self._refusal: str | None = None
        if path and not (path.exists() and path.stat().st_size):
            if not may_create:
                raise self._damaged("it is missing or empty")
            open(path, "ab", opener=private_files.open_private).close()  # SQLite gives the journal the same mode.
        with self._explaining_damage():
            self._database = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        try:
            with self._explaining_damage():
                (verdict,) = self._database.execute("PRAGMA integrity_check(1)").fetchone()
                if verdict != "ok":
                    raise self._damaged(" ".join(verdict.split()))
                self._database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = FULL")
                if may_create and not self._database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    self._database.executescript(_SCHEMA)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._refusal = "the service is stopping"
        self._database.close()

    def read(self) -> Contents:
        with self._explaining_damage():
            packed = {row[0]: row[1] for row in self._rows("indices")} if self._has_indices() else {}
            pieces = defaultdict[str, list[Piece]](list)
            for id, size, checksum, name, version, position, start, stop, count in self._rows("pieces"):
                file = File(id, size, checksum)
                pieces[name].append(Piece(file, start, stop, count, (version, position), packed.get(id)))
            tensors, deleted = {}, {}
            for name, version, dtype, shape in self._rows("tensors"):
                if dtype is None:
                    deleted[name] = version
                else:
                    ordered = tuple(sorted(pieces[name], key=lambda piece: piece.order))
                    tensors[name] = StoredTensor(name, np.dtype(dtype), tuple(json.loads(shape)), version, ordered)
            pipelines = {name: File(*fields) for name, *fields in self._rows("pipelines")}
            return Contents(tensors, pipelines, deleted)

    def read_trash(self) -> set[str]:
        with self._explaining_damage():
            return {id for (id,) in self._rows("trash")}

    def serialize(self) -> bytes:
        return self._database.serialize()

    def _has_indices(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'indices'").fetchone())

    def _rows(self, table: str) -> Iterator[list[Any]]:
        for *fields, seal in self._database.execute(f"SELECT * FROM {table}"):
            if seal != _seal(fields):
                raise self._damaged(f"the entry {fields[0]!r:.140} in its table of {table} has a wrong checksum")
            yield fields

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._refusal:
            raise DiskError(self._refusal)
        try:
            self._database.execute("BEGIN IMMEDIATE")
            yield
            self._database.execute("COMMIT")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise DiskFullError(f"the disk of {self._path.parent} is full; nothing was changed") from None
            if error.sqlite_errorcode in _SURELY_NOT_COMMITTED:
                raise DiskError(f"cannot write to {self._path}: {error}; nothing was changed") from None
            self._refusal = f"a write to {self._path} failed ({error}), so none is taken until the service restarts"
            raise InDoubtError(f"{self._refusal}; this one may then prove to have been stored") from None
        finally:
            if self._database.in_transaction:
                with suppress(sqlite3.Error):
                    self._database.execute("ROLLBACK")

    def set_tensor(self, tensor: StoredTensor) -> None:
        self._set("tensors", tensor.name, tensor.version, tensor.dtype.name, json.dumps(tensor.shape))

    def delete_tensor(self, name: str, last_version: int) -> None:
        self._set("tensors", name, last_version, None, None)

    def add_pieces(self, name: str, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            file = piece.file
            self._set("pieces", file.id, file.size, file.checksum, name, *piece.order, *_extent(piece))
            if piece.packed_indices:
                self._database.execute(_INDICES_SCHEMA)
                self._set("indices", file.id, piece.packed_indices)

    def set_pipeline(self, name: str, file: File | None) -> None:
        if file:
            self._set("pipelines", name, file.id, file.size, file.checksum)
        else:
            self._database.execute("DELETE FROM pipelines WHERE name = ?", (name,))

    def add_to_trash(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._database.execute("DELETE FROM pieces WHERE file = ?", (id,))
            if self._has_indices():
                self._database.execute("DELETE FROM indices WHERE file = ?", (id,))
            self._set("trash", id)

    def forget_trash(self, ids: Iterable[str]) -> None:
        self._database.executemany("DELETE FROM trash WHERE file = ?", ((id,) for id in ids))

    def _set(self, table: str, *fields: object) -> None:
        self._database.execute(f"REPLACE INTO {table} VALUES ({'?, ' * len(fields)}?)", (*fields, _seal(fields)))

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (*_SURELY_NOT_COMMITTED, sqlite3.SQLITE_IOERR):
                raise DiskError(f"cannot open {self._path}: {error}") from None
            raise self._damaged(str(error)) from None

    def _damaged(self, why: str) -> DamagedError:
        return DamagedError(
            f"{self._path} is damaged: {why}; restore the folder from a backup, or choose another --data-dir"
        )


def catalogue_bytes(contents: Contents) -> bytes:
    """The file of a catalogue that has these contents. It is made in memory, so a full disk can be backed up."""
    with closing(Catalogue(None, may_create=True)) as catalogue:
        with catalogue.transaction():
            for name, tensor in contents.tensors.items():
                catalogue.set_tensor(tensor)
                catalogue.add_pieces(name, tensor.pieces)
            for name, version in contents.deleted.items():
                catalogue.delete_tensor(name, version)
            for name, file in contents.pipelines.items():
                catalogue.set_pipeline(name, file)
        return catalogue.serialize()


def _extent(piece: Piece) -> tuple[int, int, int]:
    return piece.start, piece.stop, piece.count


def _seal(fields: Sequence[object]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, default=repr).encode())
