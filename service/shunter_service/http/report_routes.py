"""The routes that tell how the service is doing. Their docstrings are their summaries in the API's docs."""

import asyncio
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from shunter._dispatch.report import tuning_text
from shunter.serving.reports import tuning_report
from shunter_service.http.answers import Answer, json_answer, refusal
from shunter_service.http.exchange import Exchange
from shunter_service.http.options import by_name, validate
from shunter_service.monitoring.metrics import MEDIA_TYPE, Scrape
from shunter_service.monitoring.profile_text import requests_text

_AllRows = Annotated[bool, Field(description="With format=text, every row in place of one screen.")]


class TuningOptions(BaseModel):
    format: Annotated[Literal["json", "text"], Field(description="text gives a table.")] = "json"
    all: _AllRows = False


class ProfileOptions(BaseModel):
    format: Annotated[
        Literal["json", "text", "trace"], Field(description="text gives tables, and trace opens in Perfetto.")
    ] = "json"
    all: _AllRows = False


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
    options = validate(TuningOptions, by_name(exchange.query()))

    def answer() -> Answer:
        report = tuning_report(exchange.service.runtime)
        return json_answer(report) if options.format == "json" else _text_answer(tuning_text(report, options.all))

    return await exchange.ticket.in_worker(answer)


async def metrics(exchange: Exchange) -> Answer:
    """Metrics in Prometheus's text format."""
    # Not through the queue, since they matter most when it is full.
    return Answer([await asyncio.to_thread(Scrape.of(exchange.service).render)], MEDIA_TYPE)


async def get_profile(exchange: Exchange) -> Answer:
    """Where the time goes: each route's phases, and each kernel's time, reason and share of the machine's limit."""
    options = validate(ProfileOptions, by_name(exchange.query()))
    runtime, cluster, requests = exchange.service.runtime, exchange.service.cluster, exchange.service.totals.report()

    def answer() -> Answer:
        if options.format == "trace":
            return json_answer(runtime.profile("trace"))
        workers = cluster.profiles() if cluster else []
        if options.format == "text":
            kernels = runtime.profile("text", all_rows=options.all)
            return _text_answer(f"{requests_text(requests, workers, options.all)}\n\n{kernels}")
        runtime.measure_limits()
        return json_answer(runtime.profile() | {"requests": requests} | ({"workers": workers} if cluster else {}))

    return await exchange.ticket.in_worker(answer)


async def reset_profile(exchange: Exchange) -> Answer:
    """Starts the profile afresh."""
    await exchange.ticket.in_worker(exchange.service.work_totals.reset_profile)
    if cluster := exchange.service.cluster:
        await exchange.ticket.in_worker(cluster.reset_profiles)
    exchange.service.totals.reset()
    return json_answer({"status": "reset"})


def _text_answer(text: str) -> Answer:
    return Answer([f"{text}\n".encode()], "text/plain")
