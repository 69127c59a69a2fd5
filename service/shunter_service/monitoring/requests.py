"""Gives each request an id, counts it and logs it. This runs for every request, so it does little."""

import itertools
import logging
import re
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import suppress
from json import loads
from json.encoder import encode_basestring_ascii as quoted
from operator import add
from time import perf_counter, time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shunter_service.admission.stopwatch import PHASES
from shunter_service.admission.ticket import REQUEST_IDS
from shunter_service.monitoring.log import Log, id_fields, timestamp

LATENCY_BOUNDS = (*(step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)), 100.0, 300.0)
MOST_NAMED_ROUTES = 100
NO_ROUTE = "other"
SCOPE_KEY = "shunter.exchange"

_SANE_ID = re.compile(rb"[A-Za-z0-9_.:/+=@-]{1,128}").fullmatch
# W3C Trace Context: version, trace id, parent id and flags. A later version may add fields, which are left out.
_TRACEPARENT = re.compile(
    rb"(?!ff|00.{53}-)([0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*|[ \t]*)"
).fullmatch
_PIPELINE_NAME = re.compile(r"(?<= /pipelines/)[^/{]+|(?<= /v2/models/)[^/{]+")
# What probes, scrapers and the dashboard keep asking for.
_POLLED = re.compile(
    r"/(health|ready|v2/health/(live|ready)|metrics|devices|tuning|profile|tensors|pipelines(/[^/]+/plan)?)"
).fullmatch
_MOST_PATH_CHARACTERS = 256
_MOST_ERROR_BYTES = 4096
_NO_ANSWER = 499
_MOST_ROUTES = 1024  # Pipelines come and go, and each has a row.
_TOTALS = ("calls", "errors", *(f"{phase}_seconds" for phase in PHASES))
_LEVEL_NAMES = {level: name.lower() for name, level in logging.getLevelNamesMapping().items() if name != "WARN"}


class RouteCounts:
    __slots__ = ("buckets", "phases", "seconds", "statuses")

    def __init__(self) -> None:
        self.statuses: dict[int, int] = {}
        self.buckets = [0] * (len(LATENCY_BOUNDS) + 1)
        self.seconds = 0.0
        self.phases: dict[str, float] = {}

    def copy(self) -> "RouteCounts":
        other = RouteCounts()
        other.statuses, other.buckets = dict(self.statuses), list(self.buckets)
        other.seconds, other.phases = self.seconds, dict(self.phases)
        return other


class RequestCounts:
    """Since the start. Only the event loop touches it."""

    def __init__(self) -> None:
        self.routes: dict[str, RouteCounts] = {}
        self.in_flight = 0
        self._named = 0

    def first_of(self, route: str) -> RouteCounts:
        """Users name pipelines, so only the first few get series of their own."""
        if _PIPELINE_NAME.search(route):
            if self._named < MOST_NAMED_ROUTES:
                self._named += 1
            else:
                route = _PIPELINE_NAME.sub("{name}", route)
        return self.routes.get(route) or self.routes.setdefault(route, RouteCounts())


class RequestTotals:
    """Calls and time for each route. Only the event loop touches it, and only known routes are added."""

    def __init__(self) -> None:
        self._routes: defaultdict[str, list[float]] = defaultdict(lambda: [0] * len(_TOTALS))

    def add(self, route: str, seconds: dict[str, float], failed: bool) -> None:
        totals = self._routes[route if route in self._routes or len(self._routes) < _MOST_ROUTES else "others"]
        totals[:] = map(add, totals, (1, failed, *seconds.values()))

    def report(self) -> list[dict[str, Any]]:
        return [
            {"route": route, **dict(zip(_TOTALS, self._routes[route], strict=True))} for route in sorted(self._routes)
        ]

    def reset(self) -> None:
        self._routes.clear()


class _Request:
    """What is known of one request. It is its own entry in the log, so it must hold nothing large by then."""

    __slots__ = ("client", "error", "ids", "level", "method", "path", "phases", "seconds", "send", "status", "when")
    client: tuple[str, int] | None
    error: bytes
    ids: tuple[bytes, bytes]  # its own, and its traceparent
    level: int
    method: str
    path: str
    phases: dict[str, float]
    seconds: float
    send: Send
    status: int
    when: float

    def pass_on(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), (b"x-request-id", self.ids[0])]
        elif self.status >= 400 and len(body := message.get("body", b"")) <= _MOST_ERROR_BYTES:
            self.error = bytes(body)
        return self.send(message)

    def line(self, log: Log) -> str:
        text = (
            f'{{"time": "{timestamp(self.when)}", "level": "{_LEVEL_NAMES[self.level]}", "message": "request", '
            f'"request_id": "{log.without_secret(self.ids[0].decode())}", "method": {quoted(self.method)}, '
            f'"path": {quoted(self.path)}, "status": {self.status}, "seconds": {self.seconds:.6f}'
        )
        if traceparent := self.ids[1]:
            for name, value in id_fields(b"", traceparent).items():
                text += f', "{name}": "{log.without_secret(value)}"'
        for phase, seconds in self.phases.items():
            if seconds:
                text += f', "{phase}_seconds": {seconds:.6f}'
        if self.client:
            text += f', "client": {quoted(self.client[0])}'
        if self.error:
            with suppress(ValueError, LookupError, TypeError):
                error = loads(self.error)
                text += f', "code": {quoted(error["code"])}'
                if self.status >= 500:  # The others' messages may quote users' data.
                    text += f', "error": {quoted(log.without_secret(error["error"]))}'
        return text + "}\n"


class Observed:
    """Wraps the whole app. That leaves an Exchange in the scope, with the route's name and its timings."""

    def __init__(self, app: ASGIApp, counts: RequestCounts, log: Log) -> None:
        self._app, self._counts, self._log = app, counts, log
        self._id_pattern = secrets.token_hex(6).encode() + b"-%x"
        self._numbers = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = perf_counter()
        request = _Request()
        request.send, request.status, request.error = send, _NO_ANSWER, b""
        own_id, traceparent = b"", None
        for name, value in scope["headers"]:
            if name == b"x-request-id" and not own_id and _SANE_ID(value):
                own_id = value
            elif name == b"traceparent":  # Of two, neither counts.
                traceparent = found[1] if traceparent is None and (found := _TRACEPARENT(value)) else b""
        request.ids = (own_id or self._id_pattern % next(self._numbers), traceparent or b"")
        REQUEST_IDS.set(request.ids)
        self._counts.in_flight += 1
        try:
            await self._app(scope, receive, request.pass_on)
        except Exception:
            request.status = 500
            raise
        finally:
            self._counts.in_flight -= 1
            del request.send
            self._record(request, scope, perf_counter() - start)

    def _record(self, request: _Request, scope: Scope, seconds: float) -> None:
        status, exchange = request.status, scope.pop(SCOPE_KEY)
        route, phases = exchange.route, {} if exchange.route == NO_ROUTE else exchange.stopwatch.seconds
        counts = self._counts.routes.get(route) or self._counts.first_of(route)
        counts.statuses[status] = counts.statuses.get(status, 0) + 1
        counts.buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        counts.seconds += seconds
        totals = counts.phases
        for phase, spent in phases.items():
            totals[phase] = totals.get(phase, 0.0) + spent

        path, log = scope["path"], self._log
        if status < 500:
            routine = scope["method"] in ("GET", "HEAD") and status < 400 and _POLLED(path)
            level = logging.DEBUG if routine else logging.INFO
        else:
            level = logging.WARNING if status in (503, 504) else logging.ERROR
        if level >= log.level:
            request.when, request.level, request.seconds, request.phases = time(), level, seconds, phases
            request.method, request.client = scope["method"], scope.get("client")
            request.path = log.without_secret(path)[:_MOST_PATH_CHARACTERS]
            log.enqueue(request)  # A LogRecord would cost a small request more than all of this does.
