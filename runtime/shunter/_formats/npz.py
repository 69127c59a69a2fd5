"""NumPy's zip archive of named arrays."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

from shunter._dtypes import Array
from shunter._errors import FormatError, ShunterError
from shunter._formats.arrays import PIECE_BYTES, Bytes, allocate, check_size
from shunter._formats.npy import PICKLE_REFUSAL, read_npy, write_npy
from shunter._formats.packing import MAX_DEFLATE_RATIO

ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")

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


def read_npz(file: IO[bytes], *, max_bytes: int) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    try:
        size = file.seek(0, io.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            members = _array_members(archive, size)
            check_size("the unpacked npz file", sum(member.file_size for member in members), max_bytes)
            for member in members:
                name = member.filename.removesuffix(".npy")
                if name in arrays:
                    raise FormatError(f"the npz file has two arrays named {name!r:.80}")
                arrays[name] = _read_member(archive, member, max_bytes)
                max_bytes -= arrays[name].nbytes
    except ShunterError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"the npz file is damaged or cut short: {error!s:.200}") from None
    return arrays


def _array_members(archive: zipfile.ZipFile, archive_bytes: int) -> list[zipfile.ZipInfo]:
    members = [m for m in archive.infolist() if not m.filename.endswith("/") and "__MACOSX/" not in m.filename]
    if any(member.filename.endswith(".pkl") for member in members):
        raise FormatError(f"the archive is a PyTorch checkpoint or the like; {PICKLE_REFUSAL}")
    for member in members:
        what = f"{member.filename!r:.80} in the zip archive"
        if not member.filename.endswith(".npy"):
            raise FormatError(f"{what} is not an npy file; unpack the archive, or save a spreadsheet as CSV")
        if member.compress_type not in _MAX_RATIOS:
            raise FormatError(f"{what} is packed by a method other than deflate")
        if member.file_size > min(member.compress_size, archive_bytes) * _MAX_RATIOS[member.compress_type]:
            raise FormatError(f"{what} claims {member.file_size:,} bytes, more than the archive can hold")
    return members


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, max_bytes: int) -> Array:
    # Members lie at any offset, so even stored ones need this one copy to be aligned.
    data = allocate("the rest of the npz file", member.file_size, max_bytes)
    with archive.open(member) as file:
        for start in range(0, len(data), PIECE_BYTES):
            data[start : start + PIECE_BYTES] = file.read(PIECE_BYTES)
    try:
        return read_npy(data, max_bytes=max_bytes)
    except ShunterError as error:
        raise type(error)(f"{member.filename!r:.80}: {error}") from None


class _Outbox(io.RawIOBase):
    """A file that cannot seek, which makes zipfile write front to back."""

    def __init__(self) -> None:
        self._pieces: list[Bytes] = []

    def write(self, piece: Any, /) -> int:
        self._pieces.append(piece)
        return len(piece)

    def drain(self) -> list[Bytes]:
        pieces, self._pieces = self._pieces, []
        return pieces


def write_npz(arrays: Mapping[str, Array]) -> Iterator[Bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(outbox, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                for piece in write_npy(array):
                    member.write(piece)
                    yield from outbox.drain()
    yield from outbox.drain()
