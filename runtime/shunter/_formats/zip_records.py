"""The parts of the zip format for which zipfile will not do.

It does not tell where a member's bytes lie. It lists or writes a small archive in more time than a small op takes, and
writes a large one with a slow CRC.
"""

import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from shunter._formats.arrays import Bytes

LOCAL_MAGIC, _END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"

# What both records of a member have: the version needed, flags, method, time, date, CRC, the packed and unpacked sizes,
# and the lengths of the name and of the extra field.
_MEMBER = struct.Struct("<5H3I2H")
_IN_DIRECTORY = struct.Struct("<10xH4xI4xI3H8xI")  # method, CRC, size, the lengths of three texts, and offset
_END = struct.Struct("<4s8x2IH")  # magic, the directory's size and offset, and the length of a comment
_VERSION, _UTF8_NAME, _FIRST_DAY = 45, 0x800, 0x21
# A number that is too large for its field has these in its place, and goes in a zip64 record.
_NO_SIZE, _NO_COUNT = 0xFFFFFFFF, 0xFFFF
_ZIP64_FROM = 1 << 31  # Some readers take sizes to be signed.


class LocalHeader(NamedTuple):
    """What stands before a member's bytes."""

    method: int
    name: bytes
    end: int


def local_header(archive: Bytes, offset: int) -> LocalHeader:
    if archive[offset : offset + 4] != LOCAL_MAGIC:
        raise zipfile.BadZipFile("Bad magic number for file header")
    _, _, method, *_, name_bytes, extra_bytes = _MEMBER.unpack_from(archive, offset + 4)
    name = offset + 4 + _MEMBER.size
    return LocalHeader(method, bytes(archive[name : name + name_bytes]), name + name_bytes + extra_bytes)


class StoredMember(NamedTuple):
    name: str
    data: memoryview
    crc: int
    records: bytes  # all that describes it, but its time and its CRC


def stored_members(archive: memoryview) -> Iterator[StoredMember]:
    """Of an archive with no packed member, no comment and nothing before it. It checks less than zipfile does."""
    end = len(archive) - _END.size
    magic, size, at, comment_bytes = _END.unpack_from(archive, end)
    if magic != _END_MAGIC or comment_bytes or at + size != end:
        raise zipfile.BadZipFile("it does not end with its directory")
    while at < end:
        method, crc, size, name_bytes, extra_bytes, comment_bytes, offset = _IN_DIRECTORY.unpack_from(archive, at)
        if method != zipfile.ZIP_STORED:
            raise zipfile.BadZipFile("it has a packed member")
        texts, start = at + _IN_DIRECTORY.size, local_header(archive, offset).end
        following = texts + name_bytes + extra_bytes + comment_bytes
        records = archive[at : at + 12], archive[at + 20 : following], archive[offset + 26 : start], archive[end:]
        name = str(archive[texts : texts + name_bytes], "latin-1")
        yield StoredMember(name, archive[start : start + size], crc, b"".join(records))
        at = following


def write_zip(files: Mapping[str, Callable[[], Iterable[Bytes]]]) -> Iterator[Bytes]:
    """Stores the files. Each is asked for twice, since its size and CRC come before it."""
    directory, offset = bytearray(), 0
    for name, pieces in files.items():
        size = checksum = 0
        for piece in pieces():
            size, checksum = size + len(piece), crc32(piece, checksum)
        is_large = max(size, offset) >= _ZIP64_FROM
        fields, tail = _member(name, checksum, size, (size, size) if is_large else ())
        yield (header := LOCAL_MAGIC + fields + tail)
        yield from pieces()
        fields, tail = _member(name, checksum, size, (size, size, offset) if is_large else ())
        place = struct.pack("<10xI", _NO_SIZE if is_large else offset)
        directory += struct.pack("<4sH", b"PK\x01\x02", _VERSION) + fields + place + tail
        offset += len(header) + size
    yield directory + _end_records(len(files), len(directory), offset)


def _member(name: str, checksum: int, size: int, zip64: tuple[int, ...]) -> tuple[bytes, bytes]:
    """The fields of `_MEMBER`; and the name with the extra field, which holds the numbers of `zip64`."""
    encoded, extra = name.encode(), b""
    if zip64:
        size, extra = _NO_SIZE, struct.pack(f"<2H{len(zip64)}Q", 1, 8 * len(zip64), *zip64)
    stored = _VERSION, _UTF8_NAME, zipfile.ZIP_STORED, 0, _FIRST_DAY
    return _MEMBER.pack(*stored, checksum, size, size, len(encoded), len(extra)), encoded + extra


def _end_records(count: int, size: int, offset: int) -> bytes:
    """Of a directory that has `size` bytes from `offset` on."""
    zip64 = b""
    if count >= _NO_COUNT or size + offset >= _ZIP64_FROM:
        zip64 = struct.pack("<4sQ2H8x4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, count, count, size, offset)
        zip64 += struct.pack("<4s4xQI", b"PK\x06\x07", offset + size, 1)
        count, size, offset = _NO_COUNT, _NO_SIZE, _NO_SIZE
    return zip64 + struct.pack("<4s4x2H2I2x", _END_MAGIC, count, count, size, offset)


def crc32(data: Bytes, so_far: int = 0) -> int:
    from zlib_ng import zlib_ng  # Only npz needs it, and `make test-gpu` runs on hosts that lack it.

    return zlib_ng.crc32(data, so_far)
