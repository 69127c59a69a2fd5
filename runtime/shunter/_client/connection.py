"""Requests over httpx: tried again while the service is full, and refusals raised as the runtime's errors."""

import json
import random
import ssl
import time
from collections.abc import Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import cast

import httpx

from shunter._client.bodies import Payload
from shunter._errors import (
    ArgumentError,
    BackendUnavailableError,
    DTypeError,
    FormatError,
    LimitError,
    ShapeError,
    ShunterError,
)

_ERRORS = {
    kind.code: kind
    for kind in (ArgumentError, BackendUnavailableError, DTypeError, FormatError, LimitError, ShapeError)
}
_CONNECT_SECONDS = 10
_FIRST_WAIT_SECONDS = 0.1
_MOST_WAITED_SECONDS = 60
_JOINED_BYTES = 1 << 16


class ServiceError(ShunterError):
    """What only a service can fail with. `code` is the service's, or `connection`."""

    def __init__(self, message: str, code: str = "connection") -> None:
        super().__init__(message)
        self.code = code  # type: ignore[misc]


class Connection:
    def __init__(
        self, url: str, api_key: str | None, timeout: float | None, retries: int, tls: ssl.SSLContext | None
    ) -> None:
        try:
            base = httpx.URL(url if "://" in str(url) else f"http://{url}")
        except httpx.InvalidURL as error:
            raise ArgumentError(f"{url!r:.200} is not a URL: {error}") from None
        if base.scheme not in ("http", "https") or not base.host:
            raise ArgumentError(f"the URL must be like http://localhost:8000, not {url!r:.200}")
        key = (api_key or "").strip()
        if not key.isprintable():
            raise ArgumentError("api_key has a character that cannot go in a header")
        self._retries = retries
        self._http = httpx.Client(
            base_url=base,
            headers={b"authorization": f"Bearer {key}".encode()} if key else None,
            timeout=httpx.Timeout(timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)),
            verify=tls or True,
            # A proxy from the environment would reach its own loopback.
            mounts=dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]")),
        )

    def ask(self, method: str, path: str, payload: Payload, accept: str) -> tuple[bytearray, Mapping[str, str]]:
        """The body and headers of a good answer."""
        answer, body = self._send(method, path, payload, accept)
        seconds_left: float = _MOST_WAITED_SECONDS
        for attempt in range(self._retries):
            if answer.status_code != 503 or (wait := _seconds_to_wait(answer, attempt)) > seconds_left:
                break
            time.sleep(wait)
            seconds_left -= wait
            answer, body = self._send(method, path, payload, accept)
        if not (answer.is_success and answer.headers.get("content-type", "").startswith(accept)):
            raise _error_in(answer, body)
        return body, answer.headers

    def close(self) -> None:
        self._http.close()

    def _send(self, method: str, path: str, payload: Payload, accept: str) -> tuple[httpx.Response, bytearray]:
        if self._http.is_closed:
            raise ShunterError("the client is closed")
        size = sum(map(len, payload.pieces))
        headers = {"accept": accept}
        if size:
            headers |= {"content-type": payload.media_type, "content-length": str(size)}
        content = b"".join(payload.pieces) if size <= _JOINED_BYTES else cast(Iterable[bytes], payload.pieces)
        body = bytearray()  # so that the arrays in it can be written to
        try:
            with self._http.stream(method, path, params=payload.query, content=content, headers=headers) as answer:
                for piece in answer.iter_bytes():
                    body += piece
        except (httpx.HTTPError, ssl.SSLError) as error:
            place = self._http.base_url.netloc.decode()
            raise ServiceError(f"no answer from {place}: {str(error) or type(error).__name__}") from error
        return answer, body


def _seconds_to_wait(answer: httpx.Response, attempt: int) -> float:
    asked = answer.headers.get("retry-after", "")
    try:
        seconds = float(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
    except ValueError:
        seconds = _FIRST_WAIT_SECONDS * 2**attempt
    # Clients that were refused together must not come back together.
    return max(seconds, 0) * random.SystemRandom().uniform(1, 1.25)


def _error_in(answer: httpx.Response, body: bytearray) -> ShunterError:
    try:
        refusal = json.loads(body)
        message, code = str(refusal["error"]), str(refusal["code"])
    except (ValueError, KeyError, TypeError):
        start = body[:200].decode(errors="replace")
        return ServiceError(f"the answer is not Shunter's: {answer.status_code} {answer.reason_phrase}, {start!r}")
    return _ERRORS[code](message) if code in _ERRORS else ServiceError(message, code)
