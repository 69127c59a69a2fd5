"""Declares the handlers of pipeline_routes.py and report_routes.py, until those have routers of their own."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, NonNegativeInt
from starlette.responses import PlainTextResponse

from shunter._formats import MEDIA_TYPES
from shunter_service.http import pipeline_routes, report_routes
from shunter_service.http.answers import Answer
from shunter_service.http.json_models import Deleted, DTypeName, JsonObject, NotLoaded, StoredName
from shunter_service.http.options import ProfileOptions
from shunter_service.http.routing import (
    ANY_ADMITTED,
    ANY_PROBE,
    NEEDS_KEY,
    TAKES_PRECONDITIONS,
    Admitted,
    PipelineName,
    Probe,
    raw_body,
    responses,
)

# For pipeline_routes.py:

_SAVED = [MEDIA_TYPES["safetensors"]]
_EXAMPLE = {
    "version": 2,
    "inputs": {"x": {"dtype": "float32", "shape": [-1, 2]}},
    "steps": [
        {"op": "matmul", "a": "x", "b": [[1, 0, -1], [0, 1, 1]], "out": "scores"},
        {"op": "softmax", "x": "scores", "out": "probabilities"},
    ],
    "outputs": ["probabilities"],
}


class InputJson(BaseModel):
    dtype: DTypeName = "float32"
    shape: list[int | str]


class StepJson(BaseModel, extra="allow"):
    """It has its op's own arguments too. A string names an input or an earlier out."""

    op: str | None = None
    pipeline: Annotated[StoredName | None, Field(description="A stored pipeline to run, in place of an op.")] = None
    out: StoredName | list[StoredName] | None = None


class PipelineJson(BaseModel):
    version: Annotated[int, Field(ge=1, le=2)]
    inputs: dict[str, InputJson] = {}
    sizes: dict[str, NonNegativeInt] = {}
    requires: list[str] = []
    steps: list[StepJson]
    outputs: StoredName | list[StoredName]


class PipelineInfo(BaseModel):
    name: StoredName
    inputs: dict[str, JsonObject]
    outputs: list[StoredName]
    steps: int
    refs: list[StoredName]
    bytes: int


class PipelineList(BaseModel):
    pipelines: list[PipelineInfo]
    not_loaded: list[NotLoaded] = []


pipelines = APIRouter(tags=["Pipelines"], dependencies=[TAKES_PRECONDITIONS], responses=ANY_ADMITTED | responses(412))


@pipelines.put(
    "/pipelines/{name}",
    response_model=PipelineInfo,
    responses=responses(400, 404, 409, 507),
    openapi_extra=raw_body(PipelineJson, _EXAMPLE, _SAVED),
)
async def put_pipeline(exchange: Admitted, name: PipelineName) -> Answer:
    return await pipeline_routes.put_pipeline(exchange)


@pipelines.get("/pipelines/{name}", response_model=JsonObject, responses=responses(304, 404, 406, 409, also=_SAVED))
async def get_pipeline(exchange: Admitted, name: PipelineName) -> Answer:
    return await pipeline_routes.get_pipeline(exchange)


@pipelines.delete("/pipelines/{name}", response_model=Deleted, responses=responses(404, 409, 507))
async def delete_pipeline(exchange: Admitted, name: PipelineName) -> Answer:
    return await pipeline_routes.delete_pipeline(exchange)


@pipelines.get("/pipelines", response_model=PipelineList, responses=responses(304))
async def list_pipelines(exchange: Admitted) -> Answer:
    return await pipeline_routes.list_pipelines(exchange)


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
