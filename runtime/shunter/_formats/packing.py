"""What bytes come wrapped in: gzip, deflate, and text encodings."""

import codecs
import gzip
import io
import json
import zlib

from shunter._errors import FormatError, LimitError
from shunter._formats.arrays import PIECE_BYTES, Bytes, check_size

GZIP_MAGIC = b"\x1f\x8b"
MAX_DEFLATE_RATIO = 1032

_PACKED_PIECE_BYTES = 1 << 14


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


def gunzip(data: Bytes, *, max_bytes: int) -> memoryview:
    """Unpacks gzip. `read` does this by itself; this is for a body with a Content-Encoding."""
    packed = memoryview(data)
    # The trailer gives a quick refusal, but it may lie, so the bytes are counted as well.
    claimed = int.from_bytes(packed[-4:], "little")
    if claimed <= len(packed) * MAX_DEFLATE_RATIO:
        check_size("by its trailer, the gzip data", claimed, max_bytes)
    unpacked = bytearray()
    try:
        with gzip.GzipFile(fileobj=MemoryFile(packed), mode="rb") as file:
            while piece := file.read(min(PIECE_BYTES, max_bytes + 1)):
                if len(unpacked) + len(piece) > max_bytes:
                    raise LimitError(f"the gzip data unpacks to more than the limit of {max_bytes:,} bytes")
                unpacked += piece
    except (OSError, EOFError, zlib.error) as error:
        raise FormatError(f"the gzip data is damaged or cut short: {error}") from None
    return memoryview(unpacked)


def inflate(data: Bytes, *, max_bytes: int) -> memoryview:
    """Unpacks what HTTP calls deflate, which is zlib's format."""
    packed, unpacked, stream = MemoryFile(memoryview(data)), bytearray(), zlib.decompressobj()
    try:
        while not stream.eof:
            source = stream.unconsumed_tail or packed.read(_PACKED_PIECE_BYTES)
            piece = stream.decompress(source, min(PIECE_BYTES, max_bytes + 1))
            if not (source or piece or stream.eof):
                raise FormatError("the deflate data is cut short")
            if len(unpacked) + len(piece) > max_bytes:
                raise LimitError(f"the deflate data unpacks to more than the limit of {max_bytes:,} bytes")
            unpacked += piece
    except zlib.error as error:
        raise FormatError(f"the deflate data is damaged: {error}") from None
    if stream.unused_data or packed.read(1):
        raise FormatError("other bytes follow the deflate data")
    return memoryview(unpacked)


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
