"""What bytes come wrapped in: gzip, deflate, and text encodings."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from typing import Literal

from shunter._errors import FormatError, LimitError
from shunter._formats.arrays import PIECE_BYTES, check_size
from shunter._formats.safetensors import is_safetensors

MAX_DEFLATE_RATIO = 1032

_GZIP_MAGIC = b"\x1f\x8b"
_PACKED_PIECE_BYTES = 1 << 14
_CLAIMED_FROM_BYTES = 1 << 16


class MemoryFile(io.BytesIO):
    """A file to read over any buffer. A plain BytesIO would copy all but `bytes`."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def read(self, size: int | None = -1, /) -> bytes:
        piece = self._data[self._position :][: None if size is None or size < 0 else size]
        self._position += len(piece)
        return bytes(piece)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = max(0, (0, self._position, len(self._data))[whence] + offset)
        return self._position

    def tell(self) -> int:
        return self._position


class UnpackBudget:
    """The bytes that packed data may still unpack to. `claim` is told of them before they are held, and may refuse."""

    def __init__(self, max_bytes: int, claim: Callable[[int], None] = lambda size: None) -> None:
        self._bytes_left, self._claim = max_bytes, claim

    def take(self, what: str, size: int) -> None:
        check_size(what, size, self._bytes_left)
        self._claim(size)
        self._bytes_left -= size

    def without_gzip(self, data: memoryview) -> memoryview:
        """A file's bytes, unpacked if they begin as gzip does."""
        if _is_gzip(data):
            data = self.unpack(data, "gzip")
            if _is_gzip(data):
                raise FormatError("the file is gzipped twice; unpack it once")
        return data

    def unpack(self, data: memoryview, method: Literal["gzip", "deflate"]) -> memoryview:
        """Deflate is what HTTP calls so, which is zlib's format."""
        limit, claimed, unpacked = self._bytes_left, 0, bytearray()
        # The trailer gives a quick refusal, but it may lie, so the bytes are counted as well.
        if method == "gzip" and (size := int.from_bytes(data[-4:], "little")) <= len(data) * MAX_DEFLATE_RATIO:
            check_size("by its trailer, the gzip data", size, limit)
            self._claim(claimed := size)
        for piece in (_gunzip if method == "gzip" else _inflate)(data, min(PIECE_BYTES, limit + 1)):
            size = len(unpacked) + len(piece)
            if size > limit:
                raise LimitError(f"the {method} data unpacks to more than the limit of {limit:,} bytes")
            if size - claimed >= _CLAIMED_FROM_BYTES:
                self._claim(size - claimed)
                claimed = size
            unpacked += piece
        self._bytes_left -= len(unpacked)
        return memoryview(unpacked)


def _is_gzip(data: memoryview) -> bool:
    return data[:2] == _GZIP_MAGIC and not is_safetensors(bytes(data[:16]))


def _gunzip(data: memoryview, piece_bytes: int) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=MemoryFile(data), mode="rb") as file:
            while piece := file.read(piece_bytes):
                yield piece
    except (OSError, EOFError, zlib.error) as error:
        raise FormatError(f"the gzip data is damaged or cut short: {error}") from None


def _inflate(data: memoryview, piece_bytes: int) -> Iterator[bytes]:
    packed, stream = MemoryFile(data), zlib.decompressobj()
    try:
        while not stream.eof:
            source = stream.unconsumed_tail or packed.read(_PACKED_PIECE_BYTES)
            piece = stream.decompress(source, piece_bytes)
            if not (source or piece or stream.eof):
                raise FormatError("the deflate data is cut short")
            yield piece
    except zlib.error as error:
        raise FormatError(f"the deflate data is damaged: {error}") from None
    if stream.unused_data or packed.read(1):
        raise FormatError("other bytes follow the deflate data")


def to_utf8(data: memoryview, *, max_bytes: int) -> memoryview:
    """Text as UTF-8 without a byte-order mark. Code pages that extend ASCII pass for it: their numbers are the same."""
    encoding = json.detect_encoding(bytes(data[:4]))
    if encoding.startswith("utf-8"):
        return data[len(codecs.BOM_UTF8) :] if encoding == "utf-8-sig" else data
    pieces = (bytes(data[start : start + PIECE_BYTES]) for start in range(0, len(data), PIECE_BYTES))
    text = bytearray()
    for piece in codecs.iterdecode(pieces, encoding, "replace"):
        encoded = piece.encode()
        check_size("the decoded text", len(text) + len(encoded), max_bytes)
        text += encoded
    return memoryview(text)
