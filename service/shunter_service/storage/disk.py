"""Tensors and pipelines on disk, as arrays and files. Its caller keeps to one writer of a name at a time."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from shunter.serving import Array, Bytes, DType, Shape, ShapeError, allocate
from shunter_service.errors import DiskError, DiskFullError, NotFoundError
from shunter_service.storage.catalogue import Catalogue, Contents, InDoubtError
from shunter_service.storage.compaction import Compactor
from shunter_service.storage.folder import File, Folder
from shunter_service.storage.pieces import INDEX, Piece, Reader, StoredTensor, read_into, write_pieces

_log = logging.getLogger("shunter")


class Draft:
    """The new pieces of one tensor: all that it will have, or those of a patch."""

    def __init__(self, folder: Folder, tensor: StoredTensor, *, is_patch: bool) -> None:
        self.tensor, self.is_patch = tensor, is_patch
        self.rows_per_file = tensor.rows_per_file
        self.pieces: list[Piece] = []
        self.appended = 0
        self._folder = folder

    def append(self, rows: Array) -> None:
        self.write(rows, self.appended)
        self.appended += len(rows)

    def write(self, rows: Array, place: int | Array) -> None:
        assert (rows.dtype, rows.shape[1:]) == (self.tensor.dtype, self.tensor.shape[1:])
        for piece in write_pieces(self._folder, self.tensor, rows, place):
            self.pieces.append(piece)  # One at a time, so that a failure leaves none unknown.


class Change:
    """Writes that happen together at `commit`, or not at all. Their files are written before that, under no lock."""

    def __init__(self, disk: "Disk") -> None:
        self.tensors: dict[str, Draft | None] = {}
        self.pipelines: dict[str, File | None] = {}
        self.keeps_files = False
        self._disk = disk

    def new_tensor(self, name: str, dtype: DType, shape: Shape) -> Draft:
        draft = self.tensors[name] = Draft(self._disk.folder, StoredTensor(name, dtype, shape), is_patch=False)
        return draft

    def put(self, name: str, array: Array) -> None:
        self.new_tensor(name, array.dtype, array.shape).append(np.atleast_1d(array))

    def patch(self, name: str, rows: Array, place: int | Sequence[int]) -> None:
        """`place` is the first row, which leaves no gap; or distinct rows that the tensor has."""
        old = self._disk.tensors[name]
        length = max(old.length, place + len(rows)) if isinstance(place, int) else old.length
        tensor = StoredTensor(name, old.dtype, (length, *old.shape[1:]))
        draft = self.tensors[name] = Draft(self._disk.folder, tensor, is_patch=True)
        if isinstance(place, int):
            draft.write(rows, place)
        else:
            indices = np.asarray(place, INDEX)
            order = np.argsort(indices)
            for start in range(0, len(order), draft.rows_per_file):
                part = order[start : start + draft.rows_per_file]
                draft.write(rows[part], indices[part])

    def delete(self, name: str) -> None:
        self.tensors[name] = None

    def put_pipeline(self, name: str, content: Iterable[Bytes]) -> None:
        self.pipelines[name] = self._disk.folder.write(content)

    def delete_pipeline(self, name: str) -> None:
        self.pipelines[name] = None

    def commit(self) -> dict[str, StoredTensor]:
        return self._disk.commit(self)

    def file_ids(self) -> list[str]:
        ids = [piece.file.id for draft in self.tensors.values() if draft for piece in draft.pieces]
        return ids + [file.id for file in self.pipelines.values() if file]


class Disk:
    def __init__(self, path: Path) -> None:
        with ExitStack() as undo:
            try:
                self.folder = Folder(path)
                undo.callback(self.folder.close)
                self._catalogue = Catalogue(self.folder.catalogue_path, may_create=not self.folder.has_files())
                undo.callback(self._catalogue.close)
                contents = self._catalogue.read()
                # These two are replaced at each commit, and never changed.
                self.tensors, self.pipelines = contents.tensors, contents.pipelines
                self._deleted = contents.deleted
                self._trash = self._catalogue.read_trash()  # files that no longer belong to anything
                self._removed: list[str] = []  # and those of them that are gone, which the next commit records
                strays = self.folder.recover({file.id for file in self._files()} | self._trash)
            except OSError as error:
                raise DiskError(f"cannot use {error.filename or path} for --data-dir: {error.strerror}") from None
            undo.pop_all()
        if strays:
            _log.warning("the catalogue does not list %d files, which are left alone: %s", len(strays), strays[0])
        self._committing = threading.Lock()
        self._listing = threading.Lock()  # never held while the disk is waited for
        self._held: dict[object, Sequence[File]] = {}  # by who is reading them
        self._empty_trash()
        self.folder.hold_reserve()
        self.compactor = Compactor(self)

    def close(self) -> None:
        self.folder.stop()
        self.compactor.close()
        with self._committing:
            self._catalogue.close()
        self.folder.close()

    def usage(self) -> tuple[int, int]:
        """The number of files in use, and their bytes."""
        with self._listing:
            files = self._files()
        return len(files), sum(file.size for file in files)

    def _files(self) -> list[File]:
        return [*(piece.file for tensor in self.tensors.values() for piece in tensor.pieces), *self.pipelines.values()]

    @contextmanager
    def open(self, name: str) -> Iterator[Reader]:
        """The tensor's present version, whose files stay meanwhile."""
        with self._listing:
            if name not in self.tensors:
                raise NotFoundError(f"there is no resident tensor {name!r}")
            reader = Reader(self.folder, self.tensors[name])
            self._held[reader] = [piece.file for piece in reader.stored.pieces]
        try:
            yield reader
        finally:
            self._release(reader)

    @contextmanager
    def hold_all(self) -> Iterator[Contents]:
        """Everything as of the latest commit, whose files stay meanwhile."""
        holder = object()
        with self._listing:
            contents = Contents(self.tensors, self.pipelines, dict(self._deleted))
            self._held[holder] = self._files()
        try:
            yield contents
        finally:
            self._release(holder)

    def _release(self, holder: object) -> None:
        with self._listing:
            del self._held[holder]
        self._empty_trash()

    def read_pipeline(self, name: str, max_bytes: int) -> memoryview:
        file = self.pipelines[name]
        data = allocate("its file", file.size, max_bytes)
        with self.folder.reading(file, verify=True) as stream:
            read_into(stream, 0, np.frombuffer(data, np.uint8))
        return data

    @contextmanager
    def change(self) -> Iterator[Change]:
        change = Change(self)
        try:
            yield change
        finally:
            if not change.keeps_files:
                self.folder.remove(change.file_ids())
            elif not all(draft and draft.is_patch for draft in change.tensors.values()) or change.pipelines:
                self._empty_trash()
                self.folder.hold_reserve()

    def commit(self, change: Change) -> dict[str, StoredTensor]:
        for name, draft in change.tensors.items():
            if draft and not draft.is_patch and draft.appended != draft.tensor.length:
                raise ShapeError(f"{name} should have {draft.tensor.length} rows, but {draft.appended} came")
        if change.file_ids():
            self.folder.sync()
        with self._committing:
            try:
                written = self._record(change)
            except DiskFullError:
                if any(change.tensors.values()) or any(change.pipelines.values()):
                    raise
                self.folder.release_reserve()
                written = self._record(change)
        for name, draft in change.tensors.items():
            if draft and draft.is_patch:
                self.compactor.note_patch(written[name], sum(piece.file.size for piece in draft.pieces))
        return written

    def _record(self, change: Change) -> dict[str, StoredTensor]:
        catalogue, written, deleted = self._catalogue, dict[str, StoredTensor](), dict[str, int]()
        trash = [self.pipelines[name].id for name in change.pipelines if name in self.pipelines]
        with self._transaction(change, trash):
            for name, draft in change.tensors.items():
                old = self.tensors.get(name)
                kept = self.tensors[name].pieces if draft and draft.is_patch else ()
                trash += [piece.file.id for piece in old.pieces] if old and not kept else []
                if draft:
                    version = (old.version if old else self._deleted.get(name, 0)) + 1
                    pieces = tuple(replace(piece, order=(version, at)) for at, piece in enumerate(draft.pieces))
                    written[name] = replace(draft.tensor, version=version, pieces=kept + pieces)
                    catalogue.set_tensor(written[name])
                    catalogue.add_pieces(name, pieces)
                elif old:
                    deleted[name] = old.version
                    catalogue.delete_tensor(name, old.version)
            for name, file in change.pipelines.items():
                catalogue.set_pipeline(name, file)
        with self._listing:
            self.tensors = {n: x for n, x in self.tensors.items() if change.tensors.get(n, x)} | written
            self.pipelines = {n: file for n, file in (self.pipelines | change.pipelines).items() if file}
            self._deleted.update(deleted)
            for name in written:
                self._deleted.pop(name, None)
            self._trash.update(trash)
        return written

    def replace_pieces(
        self, tensor: StoredTensor, run: tuple[Piece, ...], parts: Iterable[tuple[Array, int | Array]]
    ) -> None:
        """Puts these rows, which say the same, in the place of a run of pieces; unless the tensor was replaced."""
        with self.change() as change:
            draft = change.new_tensor(tensor.name, tensor.dtype, tensor.shape)
            for rows, place in parts:
                draft.write(rows, place)
            self.folder.sync()
            # Several new pieces come only from all of a version, so no later piece shares their order.
            version, position = run[-1].order
            pieces = tuple(replace(piece, order=(version, position + at)) for at, piece in enumerate(draft.pieces))
            first, trash = tensor.pieces.index(run[0]), [piece.file.id for piece in run]
            with self._committing:
                now = self.tensors.get(tensor.name)
                if now is None or now.pieces[first : first + len(run)] != run:
                    return
                with self._transaction(change, trash):
                    self._catalogue.add_pieces(tensor.name, pieces)
                now = replace(now, pieces=now.pieces[:first] + pieces + now.pieces[first + len(run) :])
                with self._listing:
                    self.tensors = self.tensors | {tensor.name: now}
                    self._trash.update(trash)

    @contextmanager
    def _transaction(self, change: Change, trash: list[str]) -> Iterator[None]:
        removed = self._removed[:]
        try:
            with self._catalogue.transaction():
                self._catalogue.forget_trash(removed)
                yield
                self._catalogue.add_to_trash(trash)
        except InDoubtError as error:
            change.keeps_files = True
            _log.error("%s", error)
            raise
        change.keeps_files = True
        self.folder.confirm(change.file_ids())
        with self._listing:
            del self._removed[: len(removed)]

    def _empty_trash(self) -> None:
        with self._listing:
            if not self._trash:
                return
            unread = self._trash - {file.id for files in self._held.values() for file in files}
            self._trash -= unread
        removed = self.folder.remove(unread)
        with self._listing:
            self._removed += removed
