"""Prometheus's view of the service. Everything is counted elsewhere in plain numbers, and read here at a scrape."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from prometheus_client import PROCESS_COLLECTOR, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from shunter.serving import Runtime, __version__, device_states, opened_apis
from shunter_service.admission.control import Admission
from shunter_service.monitoring.log import dropped_lines
from shunter_service.monitoring.requests import LATENCY_BOUNDS, RequestCounts, RouteCounts
from shunter_service.monitoring.work import WorkTotals
from shunter_service.store import Store

MEDIA_TYPE = "text/plain; version=0.0.4"

_OP, _ENDS = ("op", "backend"), ("source", "target")
_WORK = {
    ("ops", "calls"): ("op_calls", "Kernels run for users.", _OP),
    ("ops", "seconds"): ("op_seconds", "Time in those kernels.", _OP),
    ("ops", "bytes"): ("op_bytes", "Bytes that those kernels read and wrote.", _OP),
    ("transfers", "calls"): ("transfers", "Copies between devices.", _ENDS),
    ("transfers", "seconds"): ("transfer_seconds", "Time in those copies.", _ENDS),
    ("transfers", "bytes"): ("transfer_bytes", "Bytes in those copies.", _ENDS),
    ("tuning", "trials"): ("tuning_trials", "The tuner's trials.", ()),
    ("tuning", "seconds"): ("tuning_seconds", "Time in those trials.", ()),
}
_Samples = Iterable[tuple[Sequence[str], float]]


class Monitored(Protocol):
    """What a scrape reads of the service."""

    runtime: Runtime
    store: Store
    admission: Admission
    requests: RequestCounts
    work_totals: WorkTotals

    def why_not_ready(self) -> str | None: ...


@dataclass(frozen=True, slots=True, eq=False)
class Scrape:
    """A collector for one scrape. Make it on the event loop, and render it off the loop."""

    service: Monitored
    routes: Mapping[str, RouteCounts]
    in_flight: int
    admission: Mapping[str, int]

    @classmethod
    def of(cls, service: Monitored) -> "Scrape":
        requests = service.requests
        routes = {route: counts.copy() for route, counts in requests.routes.items()}
        others_in_flight = requests.in_flight - 1
        return cls(service, routes, others_in_flight, service.admission.report())

    def render(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        registry.register(PROCESS_COLLECTOR)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield _gauge("build_info", "The version, as a label.", [((__version__,), 1)], "version")
        yield _counter("log_lines_dropped", "Log lines that stderr did not take.", [((), dropped_lines())])
        yield from self._requests()
        yield from self._admission()
        yield from self._work()
        yield from self._residents()
        yield from self._devices()

    def _requests(self) -> Iterator[Metric]:
        routes = sorted(self.routes.items())
        statuses = [((route, str(status)), n) for route, counts in routes for status, n in counts.statuses.items()]
        yield _counter("requests", "Requests that have ended.", statuses, "route", "status")
        yield _gauge("requests_in_flight", "Requests that have begun and not ended.", [((), self.in_flight)])
        phases = [((route, phase), spent) for route, counts in routes for phase, spent in counts.phases.items()]
        yield _counter("request_phase_seconds", "Time in each phase of requests.", phases, "route", "phase")
        latency = HistogramMetricFamily(
            "shunter_request_duration_seconds", "From a request's headers to its answer's end.", labels=["route"]
        )
        bounds = [*(f"{bound:g}" for bound in LATENCY_BOUNDS), "+Inf"]
        for route, counts in routes:
            latency.add_metric([route], list(zip(bounds, accumulate(counts.buckets), strict=True)), counts.seconds)
        yield latency

    def _admission(self) -> Iterator[Metric]:
        def the(name: str) -> _Samples:
            return [((), self.admission[name])]

        reasons = [((reason,), self.admission[reason]) for reason in ("refused", "timed_out", "dropped")]
        yield _gauge("ready", "Whether /ready would answer 200.", [((), self.service.why_not_ready() is None)])
        yield _gauge("queue_depth", "Requests that wait for memory, a thread or their turn.", the("queued"))
        yield _gauge("queue_limit", "The most that may wait.", [((), self.service.admission.queues.max_queue)])
        yield _gauge("claimed_bytes", "Memory set aside for the requests in flight.", the("claimed_bytes"))
        yield _counter("requests_shed", "Requests that were given up, by reason.", reasons, "reason")
        yield _counter("batches", "Runs that served several requests at once.", the("batches"))
        yield _counter("batched_requests", "The requests that they served.", the("batched_requests"))

    def _work(self) -> Iterator[Metric]:
        totals = sorted(self.service.work_totals.read().items())
        for kind, (name, meaning, labels) in _WORK.items():
            yield _counter(name, meaning, [(key[2], total) for key, total in totals if key[:2] == kind], *labels)

    def _residents(self) -> Iterator[Metric]:
        snapshot = self.service.store.snapshot
        held = {"cpu": 0}
        for resident in snapshot.residents.values():
            facts = resident.describe()
            for device in facts["location"] if "shards" not in facts else ["cluster"]:
                held[device] = held.get(device, 0) + facts["bytes"]
        sizes = [((device,), size) for device, size in held.items()]
        yield _gauge("resident_tensors", "Resident tensors.", [((), len(snapshot.residents))])
        yield _gauge("resident_bytes", "Bytes of resident tensors that are current on a device.", sizes, "device")
        not_loaded = len(snapshot.not_loaded) + len(snapshot.pipelines_not_loaded)
        yield _gauge("not_loaded", "Stored tensors and pipelines that could not be loaded.", [((), not_loaded)])
        yield _gauge("store_bytes", "Bytes of the store's files.", [((), self.service.store.disk.usage()[1])])
        yield _gauge("pipelines", "Stored pipelines.", [((), len(snapshot.pipelines))])

    def _devices(self) -> Iterator[Metric]:
        """Those that are open by now: a scrape waits for no driver."""
        devices = device_states(self.service.runtime)
        up = [((x.id, x.kind, x.name), x.is_up) for x in devices]
        used, limits = [((x.id,), x.used_bytes) for x in devices], [((x.id,), x.limit_bytes) for x in devices]
        apis = [((api,), has_device) for api, has_device in opened_apis(self.service.runtime).items()]
        yield _gauge("device_up", "Whether a device works.", up, "device", "kind", "name")
        yield _gauge("api_available", "Whether a GPU API found a device.", apis, "api")
        yield _gauge("memory_used_bytes", "Memory that the runtime holds on a device.", used, "device")
        yield _gauge("memory_limit_bytes", "The most that it may hold there.", limits, "device")


def _counter(name: str, meaning: str, samples: _Samples, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"shunter_{name}", meaning, labels=labels), samples)


def _gauge(name: str, meaning: str, samples: _Samples, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"shunter_{name}", meaning, labels=labels), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: _Samples) -> Metric:
    for values, value in samples:
        family.add_metric(values, float(value))
    return family
