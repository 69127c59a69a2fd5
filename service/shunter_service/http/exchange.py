"""One request's way through the service: what it shares with others, and its own headers and ticket."""

from collections import defaultdict
from collections.abc import Hashable
from operator import add
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope

from shunter import Runtime
from shunter.serving.calls import memory_limit
from shunter.serving.memory import HostMemory
from shunter_service.admission.control import Admission
from shunter_service.admission.scheduler import Scheduler
from shunter_service.admission.stopwatch import PHASES
from shunter_service.cluster import cluster_at
from shunter_service.http.sender import Sender
from shunter_service.monitoring.hardware import RequiredGpu
from shunter_service.monitoring.requests import RequestCounts
from shunter_service.monitoring.work import WorkTotals
from shunter_service.settings import Settings
from shunter_service.store import Store

_MOST_ROUTES = 1024  # Pipelines come and go, and each has a row.
_TOTALS = ("calls", "errors", *(f"{phase}_seconds" for phase in PHASES))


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
        self.admission = Admission(HostMemory(runtime), settings.max_queue, settings.timeout_seconds)
        self.repeats: dict[Hashable, Any] = {}  # see repeats.py
        self.scheduler = Scheduler(runtime, self.store, self.admission.queues)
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


class Exchange:
    """One request: its head, its sender, and its place in the service."""

    body_bytes = 0

    def __init__(self, service: Service, scope: Scope, receive: Receive, route: str) -> None:
        self.service, self.scope, self.route = service, scope, route
        self.headers: dict[bytes, bytes] = dict(reversed(scope["headers"]))
        self.ticket = ticket = service.admission.new_ticket()
        self.memory, self.stopwatch = ticket.memory, ticket.stopwatch
        self.sender = Sender(receive, ticket)
        scope["shunter.exchange"] = self  # for the log and the metrics, which take it out again

    def header(self, name: bytes) -> str:
        """Empty if it is absent."""
        return self.headers.get(name, b"").decode("latin-1")

    def query(self) -> list[tuple[str, str]]:
        text = self.scope["query_string"]
        return parse_qsl(text.decode("latin-1"), keep_blank_values=True) if text else []

    def close(self) -> None:
        self.service.admission.in_flight.discard(self.sender)
        self.ticket.close()
