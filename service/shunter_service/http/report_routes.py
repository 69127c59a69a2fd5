"""The routes that tell how the service is doing. Their docstrings are their summaries in the API's docs."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse

from shunter.serving import tuning_report, tuning_text
from shunter_service.http.answers import Answer, json_answer, refusal
from shunter_service.http.json_models import JsonObject
from shunter_service.http.options import RouteOptions
from shunter_service.http.routing import ANY_ADMITTED, ANY_PROBE, NEEDS_KEY, Admitted, Probe, responses
from shunter_service.monitoring.metrics import MEDIA_TYPE, Scrape
from shunter_service.monitoring.profile_text import requests_text

router, probes = APIRouter(tags=["Reports"]), APIRouter(tags=["Reports"])

_JSON_OR_TEXT = ANY_ADMITTED | responses(also=["text/plain"])
_AllRows = Annotated[bool, Field(description="With format=text, every row in place of one screen.")]


class TuningOptions(RouteOptions):
    format: Annotated[Literal["json", "text"], Field(description="text gives a table.")] = "json"
    all: _AllRows = False


class ProfileOptions(RouteOptions):
    format: Annotated[
        Literal["json", "text", "trace"], Field(description="text gives tables, and trace opens in Perfetto.")
    ] = "json"
    all: _AllRows = False


class ServiceStatus(BaseModel):
    status: str


class DeviceList(BaseModel):
    devices: list[JsonObject]
    unavailable: list[JsonObject]
    workers: list[JsonObject] = []


@probes.get("/health", response_model=ServiceStatus, responses=ANY_PROBE)
async def health(exchange: Probe) -> Answer:
    """Whether the service is alive, or has lost a GPU that it requires. Needs no key."""
    reason = exchange.service.why_not_alive()
    return refusal(503, "busy", reason) if reason else json_answer({"status": "ok"})


@probes.get("/ready", response_model=ServiceStatus, responses=ANY_PROBE)
async def ready(exchange: Probe) -> Answer:
    """Whether the service takes work. Needs no key."""
    reason = exchange.service.why_not_ready()
    return refusal(503, "busy", reason) if reason else json_answer({"status": "ready"})


@router.get("/devices", response_model=DeviceList, responses=ANY_ADMITTED)
async def devices(exchange: Admitted) -> Answer:
    """The devices that were found, and why others were not."""
    runtime, cluster = exchange.service.runtime, exchange.service.cluster
    return await exchange.ticket.in_worker(
        lambda: json_answer(runtime.devices() | ({"workers": cluster.describe_workers()} if cluster else {}))
    )


@router.get("/tuning", response_model=JsonObject, responses=_JSON_OR_TEXT)
async def tuning(exchange: Admitted, options: Annotated[TuningOptions, Query()]) -> Answer:
    """What has been measured, and which backend wins."""

    def answer() -> Answer:
        report = tuning_report(exchange.service.runtime)
        return json_answer(report) if options.format == "json" else _text_answer(tuning_text(report, options.all))

    return await exchange.ticket.in_worker(answer)


@router.get("/metrics", response_class=PlainTextResponse, dependencies=[NEEDS_KEY], responses=responses(401, 403, 431))
async def metrics(exchange: Probe) -> Answer:
    """Metrics in Prometheus's text format."""
    # Not through the queue, since they matter most when it is full.
    return Answer([await asyncio.to_thread(Scrape.of(exchange.service).render)], MEDIA_TYPE)


@router.get("/profile", response_model=JsonObject, responses=_JSON_OR_TEXT)
async def get_profile(exchange: Admitted, options: Annotated[ProfileOptions, Query()]) -> Answer:
    """Where the time goes: each route's phases, and each kernel's time, reason and share of the machine's limit."""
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


@router.delete("/profile", response_model=ServiceStatus, responses=ANY_ADMITTED)
async def reset_profile(exchange: Admitted) -> Answer:
    """Starts the profile afresh."""
    await exchange.ticket.in_worker(exchange.service.work_totals.reset_profile)
    if cluster := exchange.service.cluster:
        await exchange.ticket.in_worker(cluster.reset_profiles)
    exchange.service.totals.reset()
    return json_answer({"status": "reset"})


def _text_answer(text: str) -> Answer:
    return Answer([f"{text}\n".encode()], "text/plain")
