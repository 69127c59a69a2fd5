"""One request's way through the service: what it shares with others, and its own headers and ticket."""

from collections.abc import Hashable
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope

from shunter.serving import HostMemory, Runtime, memory_limit
from shunter_service.admission.control import Admission
from shunter_service.admission.scheduler import Scheduler
from shunter_service.cluster import cluster_at
from shunter_service.http.answers import ForbiddenError
from shunter_service.http.sender import Sender
from shunter_service.monitoring.hardware import RequiredGpu
from shunter_service.monitoring.requests import NO_ROUTE, SCOPE_KEY, RequestCounts, RequestTotals
from shunter_service.monitoring.work import WorkTotals
from shunter_service.settings import Settings
from shunter_service.store import Store
from shunter_service.warming import Warmer

_LISTS = (b"accept", b"accept-encoding")  # which may be spread over several lines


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
        self.warmer = Warmer(runtime, self.store, self.scheduler.preparer)

    def why_not_alive(self) -> str | None:
        return self._required_gpu.why_lost() if self._required_gpu else None

    def why_not_ready(self) -> str | None:
        if self.admission.draining:
            return "the service is shutting down"
        if not self.store.loaded.is_set():
            return "the resident tensors and pipelines are still being loaded"
        if not self.warmer.done.is_set():
            return "the pipelines are still being warmed"
        if self._required_gpu and (reason := self._required_gpu.why_missing()):
            return reason
        return self.cluster.why_not_ready(self.store) if self.cluster else None


class Exchange:
    """One request: its head, its sender, and its place in the service."""

    body_bytes = 0
    route = NO_ROUTE
    status = 200
    has_read_key = _has_asked_in = False

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service, self.scope, lines = service, scope, scope["headers"]
        self.headers: dict[bytes, bytes] = dict(reversed(lines))
        if len(self.headers) < len(lines):
            self.headers |= {listed: b",".join(value for name, value in lines if name == listed) for listed in _LISTS}
        self.ticket = ticket = service.admission.new_ticket()
        self.memory, self.stopwatch = ticket.memory, ticket.stopwatch
        self.sender = Sender(receive, ticket)
        scope[SCOPE_KEY] = self  # for FastAPI's routes, and then the log and the metrics, which take it out again

    def header(self, name: bytes) -> str:
        """Empty if it is absent."""
        return self.headers.get(name, b"").decode("latin-1")

    def query(self) -> list[tuple[str, str]]:
        text = self.scope["query_string"]
        return parse_qsl(text.decode("latin-1"), keep_blank_values=True) if text else []

    def refuse_read_key(self, action: str) -> None:
        if self.has_read_key:
            raise ForbiddenError(f"a read key may not {action}; that needs a key from --api-key")

    def admit(self) -> None:
        self._has_asked_in = True
        self.service.admission.enter(self.sender)

    def close(self) -> None:
        service = self.service
        service.admission.in_flight.discard(self.sender)
        self.ticket.close()
        if self._has_asked_in and self.scope["path"] != "/profile":
            if failed := self.status >= 400:
                service.admission.count_failure(self.status)
            if service.runtime.profiling:
                service.totals.add(self.route, self.stopwatch.seconds, failed)
