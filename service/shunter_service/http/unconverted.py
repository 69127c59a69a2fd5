"""Declares the handlers of report_routes.py, until it has a router of its own."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

from shunter_service.http import report_routes
from shunter_service.http.answers import Answer
from shunter_service.http.json_models import JsonObject
from shunter_service.http.options import ProfileOptions
from shunter_service.http.routing import (
    ANY_ADMITTED,
    ANY_PROBE,
    NEEDS_KEY,
    Admitted,
    Probe,
    responses,
)

# For report_routes.py:


class ServiceStatus(BaseModel):
    status: str


class DeviceList(BaseModel):
    devices: list[JsonObject]
    unavailable: list[JsonObject]
    workers: list[JsonObject] = []


reports = APIRouter(tags=["Reports"])


@reports.get("/health", response_model=ServiceStatus, responses=ANY_PROBE)
async def health(exchange: Probe) -> Answer:
    return await report_routes.health(exchange)


@reports.get("/ready", response_model=ServiceStatus, responses=ANY_PROBE)
async def ready(exchange: Probe) -> Answer:
    return await report_routes.ready(exchange)


@reports.get("/profile", response_model=JsonObject, responses=ANY_ADMITTED | responses(also=["text/plain"]))
async def get_profile(exchange: Admitted, options: Annotated[ProfileOptions, Query()]) -> Answer:
    return await report_routes.get_profile(exchange)


@reports.delete("/profile", response_model=ServiceStatus, responses=ANY_ADMITTED)
async def reset_profile(exchange: Admitted) -> Answer:
    return await report_routes.reset_profile(exchange)


@reports.get("/devices", response_model=DeviceList, responses=ANY_ADMITTED)
async def devices(exchange: Admitted) -> Answer:
    return await report_routes.devices(exchange)


@reports.get("/metrics", response_class=PlainTextResponse, dependencies=[NEEDS_KEY], responses=responses(401, 403, 431))
async def metrics(exchange: Probe) -> Answer:
    return await report_routes.metrics(exchange)


@reports.get("/tuning", response_model=JsonObject, responses=ANY_ADMITTED | responses(also=["text/plain"]))
async def tuning(exchange: Admitted) -> Answer:
    return await report_routes.tuning(exchange)
