"""One moment of the data folder as a tar stream, which unpacks to a data folder.

Files are immutable and are held for as long as the stream lasts, so it needs no lock, and opens one at a time.

Readers of tar take a stream that ends between two members for a whole one. So every chunk but the last ends inside a
member, and the format's marker comes last: without it, no server opens what was unpacked.
"""

import os
import tarfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shunter.serving import Bytes, private_files
from shunter_service.errors import DamagedError
from shunter_service.storage.catalogue import Contents, catalogue_bytes
from shunter_service.storage.folder import MARKER_TEXT, File, Folder
from shunter_service.storage.pieces import Reader
from shunter_service.storage.snapshot import Snapshot

_CHUNK_BYTES = 1 << 18
_END = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True, slots=True)
class _Member:
    """`blocks` is None for a folder."""

    path: Path
    size: int = 0
    blocks: Callable[[], Iterable[Bytes]] | None = None


class Archive:
    """Damage that costs a loaded tensor or pipeline a current byte is an error, since a restore would lose what the
    service still has. Other files are copied as they are, so a restore has the same things not loaded.
    """

    def __init__(self, folder: Folder, contents: Contents, loaded: Snapshot) -> None:
        self._folder, self._time = folder, int(time.time())
        self._members = [_Member(folder.files_path)]
        for name, tensor in contents.tensors.items():
            reader = Reader(folder, tensor)
            for piece in tensor.pieces:
                is_needed = partial(reader.has_current_rows, piece, piece.start, piece.stop)
                self._add(piece.file, f"the resident tensor {name!r}", is_needed if name in loaded.residents else None)
        for name, file in contents.pipelines.items():
            self._add(file, f"the pipeline {name!r}", (lambda: True) if name in loaded.pipelines else None)
        for path, data in ((folder.catalogue_path, catalogue_bytes(contents)), (folder.marker_path, MARKER_TEXT)):
            self._members.append(_Member(path, len(data), partial(_blocks_of, data)))
        self.size = sum(len(self._header(x)) + x.size + len(_padding(x)) for x in self._members) + len(_END)

    def chunks(self) -> Generator[bytes, None, None]:
        chunk = bytearray()
        for member in self._members:
            chunk += self._header(member)
            for block in member.blocks() if member.blocks else ():
                # A file's last block stays here until its checksum has been found right.
                if len(chunk) >= _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
                chunk += block
            chunk += _padding(member)
        yield bytes(chunk + _END)

    def _add(self, file: File, owner: str, is_needed: Callable[[], bool] | None) -> None:
        def on_damage(error: DamagedError) -> None:
            if is_needed and is_needed():
                raise DamagedError(f"{owner} cannot be backed up, since {error}; PUT it again, or DELETE it")

        size = self._folder.size_of(file)
        if size != file.size:
            found = "is missing" if size is None else f"has {size:,} bytes, and should have {file.size:,}"
            on_damage(DamagedError(f"{self._folder.path_of(file.id)} {found}"))
        if size is not None:
            blocks = partial(self._folder.copy, file, size, _CHUNK_BYTES, on_damage)
            self._members.append(_Member(self._folder.path_of(file.id), size, blocks))

    def _header(self, member: _Member) -> bytes:
        header = tarfile.TarInfo(member.path.relative_to(self._folder.path).as_posix())
        header.type, header.mode = (
            (tarfile.REGTYPE, private_files.FILE_MODE)
            if member.blocks
            else (tarfile.DIRTYPE, private_files.FOLDER_MODE)
        )
        header.size, header.mtime = member.size, self._time
        header.uid, header.gid = os.geteuid(), os.getegid()  # so that the service can read what root unpacks
        return header.tobuf()


def _blocks_of(data: bytes) -> Iterator[bytes]:
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))


def _padding(member: _Member) -> bytes:
    return bytes(-member.size % tarfile.BLOCKSIZE)
