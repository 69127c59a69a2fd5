"""One client's connection: uvicorn's HTTP/1.1, with upgrades declined and with bounds on what a client may hold."""

import asyncio
import json
import socket
import struct
from collections.abc import Sized
from http import HTTPStatus
from itertools import chain
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from shunter_service.admission.control import Admission

_MOST_HEADER_BYTES = 1 << 16  # of the URL, and of the headers together
_HEADER_PUNCTUATION = len(": \r\n")
_MOST_DISCARDED_BYTES = 4 << 20
_SILENT_SECONDS = 15.0
_SLOWEST_BYTES_A_SECOND = 1 << 16  # of a download
_TCP_INFO = struct.Struct("120x Q 16x I")  # tcpi_bytes_acked and tcpi_notsent_bytes, in Linux's struct tcp_info
_TOO_LONG = (
    f"a request's URL may have {_MOST_HEADER_BYTES:,} bytes, and so may its headers, a chunk's extensions and its "
    "trailers; send data in the body"
)


def silence_limit(timeout_seconds: float) -> float:
    """A little under the limit that users are told, since timers fire late."""
    return 0.95 * min(_SILENT_SECONDS, timeout_seconds)


class _HeadersTooLongError(Exception):
    """Stops the parser from within one of its callbacks."""


class _Flow(FlowControl):
    """Reads nothing while pipelined requests wait, or a client could queue them faster than they are answered."""

    def __init__(self, transport: asyncio.Transport, waiting_requests: Sized) -> None:
        super().__init__(transport)
        self._waiting_requests = waiting_requests

    def resume_reading(self) -> None:
        if self.read_paused and not self._waiting_requests:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """The methods that start with `on_` are called by the parser, apart from `on_response_complete`.

    uvicorn's `cycle` is the latest request to have been read. With pipelining, `_current` may be an earlier one.
    """

    def __init__(self, admission: Admission, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._admission = admission
        self._silence_limit = silence_limit(admission.timeout_seconds)
        self._waiting_since = self.loop.time()  # This is before the TLS handshake, so that counts too.
        self._current: RequestResponseCycle | None = None
        self._is_in_body = self._is_refused = False
        self._bytes_without_progress = self._delivered_bytes = 0
        self.url = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self._timer = self.loop.call_at(self._waiting_since + self._silence_limit, self._close_if_silent)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._abandon_request()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._bytes_without_progress += len(data)
        if self._is_refused:
            if self._bytes_without_progress > _MOST_DISCARDED_BYTES:
                self.transport.abort()
            return
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _HeadersTooLongError):
                self._refuse(431, "limit", _TOO_LONG)
            else:
                self._refuse(400, "format", "the request is not valid HTTP/1.1")
            return
        # The parser keeps a line to itself until it ends, and this is the only sign of one that does not.
        if self._bytes_without_progress > _MOST_HEADER_BYTES + len(self.url):
            self._refuse(431, "limit", _TOO_LONG)

    def _parse(self, data: bytes | memoryview) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
            self._decline_upgrade()

    def _decline_upgrade(self) -> None:
        """The parser takes all that follows an offer's headers for the new protocol, the body too.

        So a new parser reads the same headers without the offer, and then goes on from there.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":  # an upgrade whatever its headers are
            raise httptools.HttpParserInvalidMethodError
        lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
        lines += [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has
        self.parser.feed_data(b"\r\n".join(lines) + b"\r\n\r\n")

    def on_url(self, url: bytes) -> None:
        self.url += url
        if len(self.url) >= _MOST_HEADER_BYTES:
            raise _HeadersTooLongError

    def on_headers_complete(self) -> None:
        headers = self.headers
        if sum(map(len, chain(*headers)), _HEADER_PUNCTUATION * len(headers)) > _MOST_HEADER_BYTES:
            raise _HeadersTooLongError
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self.headers = []  # Trailers must not join the request's headers.
        self._is_in_body, self._bytes_without_progress = True, 0
        if not self.pipeline:
            self._current = self.cycle

    def on_body(self, body: bytes) -> None:
        """A piece that finds none waiting is handed on as it is. uvicorn would copy it into a bytearray, and out."""
        self._bytes_without_progress, cycle = 0, self.cycle
        if not cycle.body:
            cycle.body = b""  # type: ignore[assignment]
        elif isinstance(cycle.body, bytes):
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:  # It is not after an offer to upgrade.
            self._is_in_body, self._bytes_without_progress = False, 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        """Starts no keep-alive timer, as uvicorn would for each request: the connection's own timer covers that."""
        self._waiting_since = self.loop.time()
        self._current = None
        if self.transport.is_closing():
            return
        if self.pipeline:
            self._current = self.pipeline[-1][0]
            super().on_response_complete()
        self.flow.resume_reading()

    def pause_writing(self) -> None:
        self._waiting_since = self.loop.time()
        self._delivered_bytes, _ = self._sending_progress()
        super().pause_writing()

    def _sending_progress(self) -> tuple[int, int]:
        """The bytes that the client has received, and those that wait in the kernel."""
        connection = self.transport.get_extra_info("socket")
        try:
            return _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
        except (AttributeError, OSError, struct.error):  # It has just been closed, or the kernel does not say.
            return 0, 0

    def _download_is_moving(self) -> bool:
        """The kernel is asked, because it holds megabytes, and takes no more until many of them have gone."""
        before = self._delivered_bytes
        self._delivered_bytes, unsent_bytes = self._sending_progress()
        return unsent_bytes > 0 and self._delivered_bytes - before >= _SLOWEST_BYTES_A_SECOND * self._silence_limit

    def _close_if_silent(self) -> None:
        """A request that is being served has limits of its own. All other waiting is for the client."""
        now = self.loop.time()
        if self._current and not self.flow.write_paused and not self.transport.is_closing():
            self._waiting_since = now
        if now < (deadline := self._waiting_since + self._silence_limit):
            self._timer = self.loop.call_at(deadline, self._close_if_silent)
        elif self._download_is_moving():
            self._timer = self.loop.call_later(self._silence_limit, self._close_if_silent)
        else:
            if self._current:
                self._admission.dropped += 1
            self._abandon_request()
            self.transport.abort()  # `close` would wait for the client to read what is left.

    def _abandon_request(self) -> None:
        if self._current:
            self._current.disconnected = True
            self._current.message_event.set()
            self._current = None

    def _refuse(self, status: int, code: str, message: str) -> None:
        """Ends the connection, since there is no telling where its next request starts."""
        self.logger.warning(message, extra={"fields": {"status": status, "client": self.client and self.client[0]}})
        self._is_refused, self._bytes_without_progress = True, 0
        if self._current and not self._is_in_body:
            self.cycle.keep_alive = False  # The sound requests before this one get their answers.
        elif self._is_in_body and (self.pipeline or self.cycle.response_started):
            self._abandon_request()
            self.transport.close()  # An answer here would be taken for another request's.
        else:
            self._abandon_request()
            self._send_refusal(status, json.dumps({"error": message, "code": code}).encode() + b"\n")

    def _send_refusal(self, status: int, body: bytes) -> None:
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        # Closing with bytes unread would reset the connection, and a client that is still sending would see only that.
        self.flow.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()
