"""One request's way through the service: what it shares with others, and its own headers and ticket."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from operator import add
from typing import Any
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.types import Receive, Scope

from shunter import Runtime
from shunter_service.admission.control import Admission
from shunter_service.admission.scheduler import Scheduler
from shunter_service.admission.ticket import PHASES, Ticket
from shunter_service.calls import memory_limit
from shunter_service.cluster import cluster_at
from shunter_service.monitoring.hardware import RequiredGpu
from shunter_service.monitoring.requests import RequestCounts
from shunter_service.monitoring.work import WorkTotals
from shunter_service.settings import Settings
from shunter_service.store import Store

_MOST_ROUTES = 1024  # Pipelines come and go, and each has a row.
_TOTALS = ("calls", "errors", *(f"{phase}_seconds" for phase in PHASES))
_SERVER_TIMING = ", ".join(f"{phase};dur=%.3f" for phase in PHASES).encode()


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


class Service:
    """What all requests share."""

    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.settings = settings
        self.runtime = runtime
        self._required_gpu = RequiredGpu(runtime) if settings.require_gpu else None
        self.memory_limit = memory_limit(runtime)
        self.max_body = min(settings.max_body, self.memory_limit)
        self.cluster = cluster_at(settings.cluster, runtime, settings.data_dir) if settings.cluster else None
        self.store = Store(runtime, settings.data_dir, self.cluster)
        self.totals = RequestTotals()
        self.requests = RequestCounts()
        self.work_totals = WorkTotals(runtime)
        self.admission = Admission(runtime._engine.hardware.host, settings.max_queue, settings.timeout_seconds)
        self.repeats: dict[Hashable, Any] = {}  # see repeats.py
        self.scheduler = Scheduler(runtime, self.store, self.admission)
        if self.cluster:
            self.scheduler.preparer = self.cluster.preparer
            self.cluster.start_tending(self.store)

    def why_not_alive(self) -> str | None:
        return self._required_gpu.why_lost() if self._required_gpu else None

    def why_not_ready(self) -> str | None:
        if self.admission.draining:
            return "the service is shutting down"
        if not self.store.loaded.is_set():
            return "the resident tensors and pipelines are still being loaded"
        if self._required_gpu and (reason := self._required_gpu.why_missing()):
            return reason
        return self.cluster.why_not_ready(self.store) if self.cluster else None


class Exchange(Ticket):
    body_bytes = 0

    def __init__(self, service: Service, scope: Scope, receive: Receive, route: str) -> None:
        super().__init__(service.admission, receive)
        self.service = service
        self.scope = scope
        self.route = route
        self.headers: dict[bytes, bytes] = dict(reversed(scope["headers"]))
        scope["shunter.exchange"] = self  # for the log and the metrics, which take it out again

    @cached_property
    def request(self) -> Request:
        return Request(self.scope, self._receive)

    def header(self, name: bytes) -> str:
        """Empty if it is absent."""
        return self.headers.get(name, b"").decode("latin-1")

    def query(self) -> list[tuple[str, str]]:
        text = self.scope["query_string"]
        return parse_qsl(text.decode("latin-1"), keep_blank_values=True) if text else []

    def server_timing(self) -> bytes:
        queue, decode, compute, encode = self.seconds.values()
        return _SERVER_TIMING % (queue * 1000, decode * 1000, compute * 1000, encode * 1000)
