"""NumPy's zip archive of named arrays."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import IO

from shunter._dtypes import Array
from shunter._errors import ArgumentError, FormatError, ShunterError
from shunter._formats.arrays import PIECE_BYTES, Bytes, allocate, check_size
from shunter._formats.headers import ArrayHeader
from shunter._formats.npy import PICKLE_REFUSAL, checked_npy_header, write_npy
from shunter._formats.packing import MAX_DEFLATE_RATIO, MemoryFile, UnpackBudget
from shunter._formats.threads import map_in_threads
from shunter._formats.zip_records import LOCAL_MAGIC, crc32, local_header, write_zip

ZIP_MAGICS = (LOCAL_MAGIC, b"PK\x05\x06")

# Other methods are refused, because zipfile cannot bound what one read of them unpacks.
_MAX_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: MAX_DEFLATE_RATIO}
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)
_ENCRYPTED = 1  # among an entry's flags
_ALIGNMENT = 64
_MOVED_FROM_BYTES = 1 << 16  # A smaller file's arrays are sooner copied.


def read_npz(data: memoryview, *, max_bytes: int, budget: UnpackBudget) -> dict[str, Array]:
    """Stored arrays are held once: if `data` is writable, each is moved back over its headers until it is aligned."""
    with _open_archive(MemoryFile(data)) as (archive, entries):
        packed = [entry for entry in entries if entry.compress_type != zipfile.ZIP_STORED]
        check_size("the unpacked npz file", sum(entry.file_size for entry in entries), max_bytes)
        budget.take("the unpacked npz file", sum(entry.file_size for entry in packed))
        members = {}
        for entry in entries:
            name = entry.filename.removesuffix(".npy")
            if name in members:
                raise FormatError(f"the npz file has two arrays named {name!r:.80}")
            members[name] = entry
        free = 0
        for entry in sorted(entries, key=attrgetter("header_offset")):
            if entry.header_offset < free:
                raise zipfile.BadZipFile("its arrays overlap, or begin before it")
            free = local_header(data, entry.header_offset).end + entry.compress_size
        is_shared_out = not packed and 1 < len(entries) <= len(data) // PIECE_BYTES
        arrays = (map_in_threads if is_shared_out else map)(partial(_read_member, data, archive), entries)
        return dict(zip(members, arrays, strict=True))


def _read_member(data: memoryview, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    if entry.compress_type != zipfile.ZIP_STORED:
        file = allocate("the rest of the npz file", entry.file_size, entry.file_size)
        with archive.open(entry) as member:
            for offset in range(0, len(file), PIECE_BYTES):
                file[offset : offset + PIECE_BYTES] = member.read(PIECE_BYTES)
        return _npy_header(file, entry).read(file)
    start = local_header(data, entry.header_offset).end
    file = data[start : start + entry.file_size]
    if crc32(file) != entry.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {entry.filename!r}")
    header = _npy_header(file, entry)
    if data.readonly or len(data) < _MOVED_FROM_BYTES:
        return header.read(file)
    in_archive = replace(header, data_offset=start + header.data_offset)
    return in_archive.read_in_place(data, entry.header_offset, _ALIGNMENT)[0]


def _npy_header(file: memoryview, entry: zipfile.ZipInfo) -> ArrayHeader:
    try:
        return checked_npy_header(file)
    except ShunterError as error:
        raise type(error)(f"{entry.filename!r:.80}: {error}") from None


@contextmanager
def open_only_member(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The npy file in an npz file that is too large to be held."""
    with _open_archive(file) as (archive, entries):
        if len(entries) != 1:
            raise ArgumentError(f"one tensor is wanted, but the file holds {len(entries)}")
        with archive.open(entries[0]) as member:
            yield member


def first_member_start(start: bytes) -> bytes:
    """The first bytes of the first npy file in an archive that begins so. None of them if there is no such file."""
    with suppress(struct.error, zlib.error):
        for found in re.finditer(LOCAL_MAGIC, start):
            method, name, offset = local_header(start, found.start())
            if name.endswith(b".npy") and b"__MACOSX/" not in name:
                if method == zipfile.ZIP_STORED:
                    return start[offset:]
                return zlib.decompressobj(-zlib.MAX_WBITS).decompress(start[offset:], len(start) * 16)
    return b""


@contextmanager
def _open_archive(file: IO[bytes]) -> Iterator[tuple[zipfile.ZipFile, list[zipfile.ZipInfo]]]:
    """With the entries of its arrays. Damage that is found while it is open becomes a FormatError."""
    try:
        size = file.seek(0, io.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            yield archive, _array_entries(archive, size)
    except ShunterError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"the npz file is damaged or cut short: {error!s:.200}") from None


def _array_entries(archive: zipfile.ZipFile, archive_bytes: int) -> list[zipfile.ZipInfo]:
    entries = [x for x in archive.infolist() if not x.filename.endswith("/") and "__MACOSX/" not in x.filename]
    if any(entry.filename.endswith(".pkl") for entry in entries):
        raise FormatError(f"the archive is a PyTorch checkpoint or the like; {PICKLE_REFUSAL}")
    for entry in entries:
        what = f"{entry.filename!r:.80} in the zip archive"
        if not entry.filename.endswith(".npy"):
            raise FormatError(f"{what} is not an npy file; unpack the archive, or save a spreadsheet as CSV")
        if entry.compress_type not in _MAX_RATIOS:
            raise FormatError(f"{what} is packed by a method other than deflate")
        if entry.file_size > min(entry.compress_size, archive_bytes) * _MAX_RATIOS[entry.compress_type]:
            raise FormatError(f"{what} claims {entry.file_size:,} bytes, more than the archive can hold")
        if entry.flag_bits & _ENCRYPTED:
            raise FormatError(f"{what} is encrypted")
    return entries


def write_npz(arrays: Mapping[str, Array]) -> Iterator[Bytes]:
    return write_zip({f"{name}.npy": partial(write_npy, array) for name, array in arrays.items()})
