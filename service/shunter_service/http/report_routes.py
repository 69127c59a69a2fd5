"""The routes that tell how the service is doing. Their docstrings are their summaries in the API's docs."""

import asyncio
from typing import Any

from shunter._profiling.profiler import profile_text
from shunter._table import duration_text, text_table
from shunter_service.admission.stopwatch import PHASES
from shunter_service.http.answers import Answer, json_answer, refusal
from shunter_service.http.exchange import Exchange
from shunter_service.http.options import ProfileOptions, by_name, validate
from shunter_service.monitoring.metrics import MEDIA_TYPE, Scrape


async def health(exchange: Exchange) -> Answer:
    """Whether the service is alive, or has lost a GPU that it requires. Needs no key."""
    reason = exchange.service.why_not_alive()
    return refusal(503, "busy", reason) if reason else json_answer({"status": "ok"})


async def ready(exchange: Exchange) -> Answer:
    """Whether the service takes work. Needs no key."""
    reason = exchange.service.why_not_ready()
    return refusal(503, "busy", reason) if reason else json_answer({"status": "ready"})


async def devices(exchange: Exchange) -> Answer:
    """The devices that were found, and why others were not."""
    runtime, cluster = exchange.service.runtime, exchange.service.cluster
    return await exchange.ticket.in_worker(
        lambda: json_answer(runtime.devices() | ({"workers": cluster.describe_workers()} if cluster else {}))
    )


async def tuning(exchange: Exchange) -> Answer:
    """What has been measured, and which backend wins."""
    return await exchange.ticket.in_worker(lambda: json_answer(exchange.service.runtime._tuning_report()))


async def metrics(exchange: Exchange) -> Answer:
    """Metrics in Prometheus's text format."""
    # Not through the queue, since they matter most when it is full.
    return Answer([await asyncio.to_thread(Scrape.of(exchange.service).render)], MEDIA_TYPE)


async def get_profile(exchange: Exchange) -> Answer:
    """Cycles, seconds, bytes and GFLOPS for each op and backend, and the time in each phase for each route."""
    options = validate(ProfileOptions, by_name(exchange.query()))
    requests = exchange.service.totals.report()

    def answer() -> Answer:
        if options.format == "trace":
            return json_answer(exchange.service.runtime.profile("trace"))
        report = exchange.service.runtime.profile()
        if options.format == "json":
            workers = {"workers": cluster.profiles()} if (cluster := exchange.service.cluster) else {}
            return json_answer(report | {"requests": requests} | workers)
        return Answer([f"{profile_text(report)}\n\n{_requests_text(requests)}\n".encode()], "text/plain")

    return await exchange.ticket.in_worker(answer)


async def reset_profile(exchange: Exchange) -> Answer:
    """Starts the profile afresh."""
    await exchange.ticket.in_worker(exchange.service.work_totals.reset_profile)
    if cluster := exchange.service.cluster:
        await exchange.ticket.in_worker(cluster.reset_profiles)
    exchange.service.totals.reset()
    return json_answer({"status": "reset"})


def _requests_text(requests: list[dict[str, Any]]) -> str:
    header = ("route", "calls", "errors", *PHASES)
    rows = [
        (row["route"], f"{row['calls']:,}", f"{row['errors']:,}", *(duration_text(row[f"{p}_seconds"]) for p in PHASES))
        for row in requests
    ]
    return text_table(header, rows, numeric=range(1, len(header)))
