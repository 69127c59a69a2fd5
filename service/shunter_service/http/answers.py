"""What goes back: tensors in a format, and errors."""

import asyncio
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shunter.serving import (
    MEDIA_TYPES,
    Array,
    Bytes,
    ContentError,
    Format,
    FormatError,
    LimitError,
    NoNumbersError,
    ShunterError,
    write,
)
from shunter_service.errors import (
    BusyError,
    ClientGoneError,
    DiskError,
    InUseError,
    NotAcceptableError,
    NotFoundError,
    NotLoadedError,
    TimeLimitError,
    VersionError,
)

Arrays: TypeAlias = Mapping[str, "Array | Arrays"]

_log = logging.getLogger("shunter")

_BY_NAME = ("npz", "safetensors")
_MOST_HEADER_BYTES = 4096
_BYTES_IN_A_WRITE = 1 << 19  # unless one piece has more


class UnauthorizedError(ShunterError):
    code = "unauthorized"


class ForbiddenError(ShunterError):
    code = "forbidden"


# The first that fits. Any other error of ours is a request that is readable but wrong.
_STATUSES = (
    (NoNumbersError, 400),
    (ContentError, 422),
    (FormatError, 400),
    (UnauthorizedError, 401),
    (ForbiddenError, 403),
    (NotFoundError, 404),
    (NotAcceptableError, 406),
    (InUseError, 409),
    (NotLoadedError, 409),
    (VersionError, 412),
    (LimitError, 413),
    (ClientGoneError, 499),
    (BusyError, 503),
    (TimeLimitError, 504),
    (DiskError, 507),
)
_ERROR_HEADERS = {
    401: ("www-authenticate", "Bearer"),
    503: ("retry-after", "1"),
    # Another format may be acceptable, be short enough, or hold the results.
    **dict.fromkeys((406, 413, 422), ("vary", "Accept, Accept-Encoding")),
}


class Answer(Response):
    """A body in pieces, which may be views of a tensor, so that a large one is never copied whole."""

    def __init__(self, pieces: Iterable[Bytes], media_type: str, status_code: int = 200) -> None:
        self._pieces = list(pieces)
        size = sum(map(len, self._pieces))
        # Response's own constructor takes longer than a small matmul.
        self.status_code, self.media_type, self.background = status_code, media_type, None
        content_type = f"{media_type}; charset=utf-8" if _needs_charset(media_type) else media_type
        self.raw_headers = [(b"content-length", b"%d" % size), (b"content-type", content_type.encode())]

    def add_header(self, name: str, value: str) -> None:
        self.raw_headers.append((name.encode(), value.encode()))

    def add_json_header(self, name: str, value: object) -> None:
        """For what a file has no place for. JSON's escapes keep users' text from breaking the header."""
        self.add_header(name, json.dumps(value))

    def add_decision(self, decision: Mapping[str, Any]) -> None:
        """Clients and proxies refuse long headers, so a long plan goes without its alternatives, or its actions."""
        if len(json.dumps(decision)) > _MOST_HEADER_BYTES and "actions" in decision:
            decision = {**decision, "actions": [_without(action, "alternatives") for action in decision["actions"]]}
        is_long = len(json.dumps(decision)) > _MOST_HEADER_BYTES
        self.add_json_header("shunter-decision", _without(decision, "actions") if is_long else decision)

    def add_notes(self, notes: Sequence[str]) -> None:
        sizes = accumulate(len(json.dumps(note)) + 2 for note in notes)
        kept = [note for note, size in zip(notes, sizes, strict=True) if size < _MOST_HEADER_BYTES]
        self.add_json_header("shunter-notes", kept + [f"and {len(notes) - len(kept)} more"] * (len(kept) < len(notes)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        # Copies, or a connection that is never read would keep the whole tensor.
        # Headers go with their data, since each write costs a turn of the loop and wakes the client.
        unsent: list[Bytes] = []
        size = 0
        for piece in self._pieces:
            if unsent and size + len(piece) > _BYTES_IN_A_WRITE:
                await send({"type": "http.response.body", "body": b"".join(unsent), "more_body": True})
                await asyncio.sleep(0)  # `send` gives others no turn while the client keeps up.
                unsent, size = [], 0
            unsent.append(piece)
            size += len(piece)
        await send({"type": "http.response.body", "body": b"".join(unsent)})


def _needs_charset(media_type: str) -> bool:
    return media_type.startswith("text/") and "charset=" not in media_type


def json_answer(fields: Mapping[str, Any], arrays: Arrays | None = None, *, status_code: int = 200) -> Answer:
    """An object of the arrays, as nested lists, and then the fields, of which there is at least one."""
    start = [*_open_object(arrays), b", "] if arrays else [b"{"]
    return Answer([*start, f"{json.dumps(fields)[1:]}\n".encode()], MEDIA_TYPES["json"], status_code)


def _open_object(arrays: Arrays) -> Iterator[Bytes]:
    for position, (name, value) in enumerate(arrays.items()):
        yield f'{", " if position else "{"}"{name}": '.encode()
        if isinstance(value, np.ndarray):
            yield from write(value, "json")
        else:
            yield from [*_open_object(value), b"}"]


def file_answer(arrays: Mapping[str, Array], format: Format) -> Answer:
    try:
        return Answer(write(arrays if format in _BY_NAME else next(iter(arrays.values())), format), MEDIA_TYPES[format])
    except FormatError as error:
        raise ContentError(str(error)) from None


def error_answer(error: Exception) -> Answer:
    if isinstance(error, MemoryError) and not isinstance(error, ShunterError):
        error = LimitError("this machine has no memory left for the request")
    if isinstance(error, ShunterError):
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 422)
        return refusal(status, error.code, str(error))
    _log.error("a request failed", exc_info=error)
    return internal_error()


def internal_error() -> Answer:
    return refusal(500, "internal", "the service failed; its log says why")


def refusal(status_code: int, code: str, message: str) -> Answer:
    answer = json_answer({"error": message, "code": code}, status_code=status_code)
    if header := _ERROR_HEADERS.get(status_code):
        answer.add_header(*header)
    return answer


def _without(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
