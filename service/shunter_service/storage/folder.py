"""The data folder: its lock, its format version, and its immutable files.

A file is `.pending` until the catalogue lists it. So one that a crash left over is known by its name, and a
catalogue that has lost entries never makes a good file look like waste.
"""

import errno
import fcntl
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

from shunter.serving import PIECE_BYTES, Bytes, ShunterError, private_files
from shunter_service.errors import BusyError, DamagedError, DiskError, DiskFullError

FORMAT = 1
MARKER_TEXT = f"{FORMAT}\n".encode()

_OUR_ENTRY = re.compile(r"shunter-(format|files|reserve|api-key)|shunter\.sqlite(-journal)?")
_OUR_FILE = re.compile(r"([0-9a-f]{32})\.(safetensors|pending)")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RESERVE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class File:
    id: str
    size: int
    checksum: str


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.catalogue_path = path / "shunter.sqlite"
        self.files_path = path / "shunter-files"
        self.marker_path = path / "shunter-format"
        self._reserve_path = path / "shunter-reserve"
        self._stopping = False
        private_files.create_folder(path)
        self._lock = os.open(path, os.O_RDONLY)
        try:
            self._take()
        except BaseException:
            self.close()
            raise

    def _take(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShunterError(f"another server is using {self.path}; stop it, or choose another --data-dir") from None
        marker = self.marker_path
        text = marker.read_bytes().strip() if marker.exists() else b""
        if not text and not any(map(os.path.lexists, (self.catalogue_path, self.files_path, self._reserve_path))):
            _write_durably(marker, "wb", [MARKER_TEXT])
            _sync_folder(self.path)
        elif not re.fullmatch(rb"[1-9]\d{0,8}", text):
            raise DamagedError(f"{marker} is missing or damaged; restore it, or choose another --data-dir")
        elif int(text) > FORMAT:
            raise ShunterError(
                f"{self.path} is in format {int(text)}, and this release reads format {FORMAT}; "
                "upgrade Shunter, or choose another --data-dir"
            )
        if not self.files_path.exists():
            private_files.create_folder(self.files_path)
            _sync_folder(self.path)
            with suppress(OSError):  # The parent need not be readable.
                _sync_folder(self.path.resolve().parent)
        # At every start, since a restore or a volume's mounting may have opened them to others.
        private_files.protect_folder(self.path, _OUR_ENTRY)
        for name in filter(_OUR_FILE.fullmatch, os.listdir(self.files_path)):
            private_files.make_private(self.files_path / name)

    def stop(self) -> None:
        """Makes long reads and writes end at their next file."""
        self._stopping = True

    def close(self) -> None:
        os.close(self._lock)

    def path_of(self, id: str) -> Path:
        return self.files_path / f"{id}.safetensors"

    def _pending_path(self, id: str) -> Path:
        return self.files_path / f"{id}.pending"

    def _listing(self) -> list[tuple[str, bool]]:
        """Each of our files' ids, and whether it is pending."""
        found = map(_OUR_FILE.fullmatch, os.listdir(self.files_path))
        return [(match[1], match[2] == "pending") for match in found if match]

    def has_files(self) -> bool:
        return bool(self._listing())

    def recover(self, listed: Collection[str]) -> list[Path]:
        """Finishes what a crash interrupted. Gives the files that nothing accounts for, which stay."""
        strays = []
        for id, is_pending in self._listing():
            if is_pending:
                self.confirm([id]) if id in listed else self.remove([id])
            elif id not in listed:
                strays.append(self.path_of(id))
        return sorted(strays)

    def write(self, content: Iterable[Bytes]) -> File:
        self._check_running()
        id = secrets.token_hex(16)
        try:
            with self.explaining_failure():
                return File(id, *_write_durably(self._pending_path(id), "xb", content))
        except BaseException:
            self.remove([id])
            raise

    def sync(self) -> None:
        with self.explaining_failure():
            _sync_folder(self.files_path)

    def confirm(self, ids: Iterable[str]) -> None:
        for id in ids:
            with suppress(OSError):  # It can be read under either name, and the next start tries again.
                self._pending_path(id).rename(self.path_of(id))

    def remove(self, ids: Iterable[str]) -> list[str]:
        """Gives those that are gone."""
        removed = []
        for id in ids:
            with suppress(OSError):
                self.path_of(id).unlink(missing_ok=True)
                self._pending_path(id).unlink(missing_ok=True)
                removed.append(id)
        return removed

    @contextmanager
    def reading(self, file: File, *, verify: bool) -> Iterator[BinaryIO]:
        with self._opened(file) as stream:
            if (size := os.fstat(stream.fileno()).st_size) != file.size:
                raise DamagedError(f"{stream.name} is damaged: it has {size:,} bytes, and should have {file.size:,}")
            if verify and _checksum(stream) != file.checksum:
                raise DamagedError(f"{stream.name} is damaged: its checksum is wrong")
            stream.seek(0)
            yield stream

    def size_of(self, file: File) -> int | None:
        """What it has, whatever it should have. None if it is missing."""
        with self._explaining_damage(file), suppress(FileNotFoundError):
            return self._present_path(file).stat().st_size
        return None

    def copy(
        self, file: File, size: int, block_bytes: int, on_damage: Callable[[DamagedError], None]
    ) -> Iterator[bytes]:
        """That many of its bytes, sound or not. After the last, a wrong checksum goes to `on_damage`."""
        digest = xxhash.xxh3_128()
        with self._opened(file) as stream:
            for start in range(0, size, block_bytes):
                wanted = min(block_bytes, size - start)
                if len(block := stream.read(wanted)) < wanted:
                    raise OSError("it ends early")
                digest.update(block)
                yield block
        if digest.hexdigest() != file.checksum:
            on_damage(DamagedError(f"{stream.name} is damaged: its checksum is wrong"))

    def _present_path(self, file: File) -> Path:
        path, pending = self.path_of(file.id), self._pending_path(file.id)
        return pending if not path.exists() and pending.exists() else path

    @contextmanager
    def _opened(self, file: File) -> Iterator[BinaryIO]:
        self._check_running()
        with self._explaining_damage(file), self._present_path(file).open("rb") as stream:
            yield stream

    @contextmanager
    def _explaining_damage(self, file: File) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DamagedError(f"{self.path_of(file.id)} cannot be read: {error.strerror or error}") from None

    def hold_reserve(self) -> None:
        """Deleting writes to the catalogue, so a little space is kept for that."""
        with suppress(OSError), open(self._reserve_path, "ab", opener=private_files.open_private) as reserve:
            reserve.write(os.urandom(max(0, _RESERVE_BYTES - reserve.tell())))

    def release_reserve(self) -> None:
        with suppress(OSError):
            self._reserve_path.unlink()

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _FULL:
                raise DiskFullError(f"the disk of {self.path} is full; nothing was changed") from None
            raise DiskError(f"cannot write to {self.path}: {error.strerror}; nothing was changed") from None

    def _check_running(self) -> None:
        if self._stopping:
            raise BusyError("the service is stopping")


def _write_durably(path: Path, mode: str, content: Iterable[Bytes]) -> tuple[int, str]:
    """Gives the file's size and checksum."""
    digest = xxhash.xxh3_128()
    with open(path, mode, opener=private_files.open_private) as stream:
        for block in content:
            digest.update(block)
            stream.write(block)
        stream.flush()
        os.fsync(stream.fileno())
        return stream.tell(), digest.hexdigest()


def _checksum(stream: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    while block := stream.read(PIECE_BYTES):
        digest.update(block)
    return digest.hexdigest()


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
