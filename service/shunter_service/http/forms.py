"""Splits a body into its form fields and files, without reading the files."""

import logging
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl

import numpy as np
from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from shunter.serving import FormatError, LimitError, check_size, format_named

_MOST_PARTS = 1024
_MOST_FIELD_BYTES = 1 << 16
_PIECE_BYTES = 1 << 18
_ALIGNMENT = 32
# curl calls any body a form, so only one that looks like a form is taken for one.
_URLENCODED = re.compile(rb"(?!sep=)[A-Za-z_]\w*=[!-~]*")
_ONE_LINE = re.compile(rb"(?![ \t]*[\[{]|\x1f)[^\r\n]*+")  # And neither JSON nor gzip.
_FORM_TYPE = "application/x-www-form-urlencoded"

JOINED_LINES = "the body is one line; curl -d joins a file's lines, so send a file with --data-binary"

# It logs each malformed body, of which the client is told already.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


@dataclass(frozen=True, slots=True)
class Upload:
    """`name` is None for a file that is the whole body. `hint` is a file name or media type."""

    name: str | None
    data: memoryview
    hint: str | None
    filename: str = ""

    def may_have_lost_lines(self, user_agent: str) -> bool:
        """Whether it is what `curl -d @file` makes of a file, with its own Content-Type or with another."""
        by_curl = self.hint == _FORM_TYPE or (self.name is None and user_agent.startswith("curl/"))
        return by_curl and _ONE_LINE.fullmatch(self.data) is not None


def split_body(content_type: str, data: memoryview) -> tuple[list[tuple[str, str]], list[Upload]]:
    """A form's files are moved within `data`, so that they are aligned and held once."""
    if not data:
        return [], []
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "multipart/form-data":
        return _split_multipart(content_type, data)
    if media_type == _FORM_TYPE and len(data) <= _MOST_FIELD_BYTES and _URLENCODED.fullmatch(data):
        return parse_qsl(str(data, "ascii"), keep_blank_values=True), []
    return [], [Upload(None, data, media_type)]


@dataclass(slots=True)
class _Part:
    headers: dict[bytes, bytes]
    start: int
    end: int


class _Parts:
    """Collects what the parser finds. Contents are written over the part of the body that it has passed."""

    def __init__(self, body: memoryview) -> None:
        self._body, self._end = body, 0
        self._address = np.frombuffer(body, np.uint8).ctypes.data
        self.found: list[_Part] = []
        self.complete = False
        self._name = self._value = b""

    def begin(self) -> None:
        if len(self.found) == _MOST_PARTS:
            raise LimitError(f"the form has more than {_MOST_PARTS:,} parts")
        self.found.append(_Part({}, self._end, self._end))

    def add_name(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def add_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def end_header(self) -> None:
        self.found[-1].headers[self._name.lower()] = self._value
        self._name = self._value = b""

    def begin_content(self) -> None:
        part = self.found[-1]
        if sum(map(len, (*part.headers, *part.headers.values()))) >= _ALIGNMENT:  # so it cannot overtake the parser
            part.start = part.end = self._end = self._end + -(self._address + self._end) % _ALIGNMENT

    def add_content(self, data: bytes, start: int, end: int) -> None:
        self._body[self._end : self._end + end - start] = memoryview(data)[start:end]
        self.found[-1].end = self._end = self._end + end - start

    def end(self) -> None:
        self.complete = True


def _split_multipart(content_type: str, data: memoryview) -> tuple[list[tuple[str, str]], list[Upload]]:
    parts = _Parts(data)
    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise ValueError("Content-Type names no boundary")
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": parts.begin,
                "on_header_field": parts.add_name,
                "on_header_value": parts.add_value,
                "on_header_end": parts.end_header,
                "on_headers_finished": parts.begin_content,
                "on_part_data": parts.add_content,
                "on_end": parts.end,
            },
        )
        for start in range(0, len(data), _PIECE_BYTES):
            parser.write(bytes(data[start : start + _PIECE_BYTES]))
        if not parts.complete:
            raise ValueError("it ends before its last boundary")
    except ValueError as error:
        raise FormatError(f"the multipart body cannot be read: {error!s:.200}") from None

    fields, uploads = [], []
    for part in parts.found:
        headers, content = part.headers, data[part.start : part.end]
        disposition = parse_options_header(headers.get(b"content-disposition"))[1]
        name, filename = (disposition.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        if b"filename" in disposition:
            media_type = headers.get(b"content-type", b"").decode("latin-1")
            uploads.append(Upload(name, content, filename if format_named(filename) else media_type, filename))
        else:
            check_size(f"the form field {name!r:.80}, which is not sent as a file,", len(content), _MOST_FIELD_BYTES)
            fields.append((name, str(content, errors="replace")))
    return fields, uploads
