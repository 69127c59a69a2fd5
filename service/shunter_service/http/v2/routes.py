"""The /v2 routes."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Header, Path
from pydantic import NonNegativeInt

from shunter.serving import Layout, LimitError, __version__, check_text_size
from shunter_service.errors import BusyError, NotFoundError
from shunter_service.http.answers import Answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.decoding import DecodedCall, without_encoding
from shunter_service.http.exchange import Exchange
from shunter_service.http.negotiation import accepted_encoding
from shunter_service.http.options import CallOptions
from shunter_service.http.routing import (
    ANY_ADMITTED,
    ANY_PROBE,
    TAKES_PRECONDITIONS,
    Admitted,
    PipelineName,
    Probe,
    raw_body,
    responses,
)
from shunter_service.http.running import compute, schedule_run, with_timings
from shunter_service.http.v2 import messages, models
from shunter_service.http.v2.request import LENGTH_HEADER, InferenceRequest, read_request, wants_only_ready
from shunter_service.http.v2.response import BINARY_MEDIA_TYPE, inference_answer
from shunter_service.work import Computed

Handler = TypeVar("Handler", bound=Callable[..., Any])

_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}
_ANY_MODEL = ANY_ADMITTED | responses(404, 409)

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
inference_router = APIRouter(prefix="/v2", tags=router.tags)  # app.py calls its handler directly.


async def _declare_name(name: PipelineName) -> None:
    """`_model_name` reads it and the version, for handlers that are called directly too."""


async def _declare_version(version: Annotated[str, Path(json_schema_extra={"enum": [models.VERSION]})]) -> None:
    pass


async def _declare_length(
    length: Annotated[
        NonNegativeInt | None, Header(alias=LENGTH_HEADER, description="The bytes of JSON, if binary tensors follow.")
    ] = None,
) -> None:
    pass


def _of_model(declare: Callable[..., Any], ending: str, *needs: Any, **details: Any) -> Callable[[Handler], Handler]:
    """Declares a model's route both without and with a version."""

    def decorate(handler: Handler) -> Handler:
        plain = [Depends(_declare_name), *needs]
        declare(f"/models/{{name}}{ending}", dependencies=plain, **details)(handler)
        path, name = f"/models/{{name}}/versions/{{version}}{ending}", f"{handler.__name__}_by_version"
        declare(path, name=name, dependencies=[*plain, Depends(_declare_version)], **details)(handler)
        return handler

    return decorate


@router.get("", responses=ANY_ADMITTED)
async def server_metadata(exchange: Admitted) -> messages.ServerMetadata:
    """The server's name, version and extensions of the protocol."""
    extensions = ["binary_tensor_data", "model_configuration"]
    return messages.ServerMetadata(name="shunter", version=__version__, extensions=extensions)


@router.get("/health/live", responses=ANY_PROBE)
async def server_live(exchange: Probe) -> dict[str, bool]:
    """Whether the service is alive, or has lost a GPU that it requires. Needs no key."""
    if reason := exchange.service.why_not_alive():
        raise BusyError(reason)
    return {"live": True}


@router.get("/health/ready", responses=ANY_PROBE)
async def server_ready(exchange: Probe) -> dict[str, bool]:
    """Whether the service takes work. Needs no key."""
    _check_ready(exchange)
    return {"live": True, "ready": True}


@_of_model(router.get, "/ready", responses=ANY_PROBE | responses(404, 422))
async def model_ready(exchange: Probe) -> messages.ModelReadiness:
    """Whether the pipeline can be run. Needs no key."""
    _check_ready(exchange)
    name, snapshot = _model_name(exchange), exchange.service.store.snapshot
    # The store's own errors would name other pipelines and files to someone without the key.
    reason = await asyncio.to_thread(snapshot.why_not_ready, name) if name in snapshot.pipelines else "unknown"
    if reason:
        raise NotFoundError(f"no model {name!r:.140} is ready")
    return messages.ModelReadiness(name=name, ready=True)


@_of_model(router.get, "", response_model=messages.ModelMetadata, responses=_ANY_MODEL)
async def model_metadata(exchange: Admitted) -> dict[str, Any]:
    """The pipeline's inputs and outputs. A size that changes from call to call is -1."""
    name, snapshot = _model_name(exchange), exchange.service.store.snapshot
    return await exchange.ticket.in_worker(models.model_metadata, snapshot, name)


@_of_model(router.get, "/config", response_model=messages.ModelConfig, responses=_ANY_MODEL)
async def model_config(exchange: Admitted) -> dict[str, Any]:
    """The pipeline's inputs and outputs, as a Triton model configuration."""
    name, snapshot = _model_name(exchange), exchange.service.store.snapshot
    return await exchange.ticket.in_worker(models.model_config, snapshot, name)


@router.post(
    "/repository/index",
    response_model=list[messages.IndexEntry],
    responses=ANY_ADMITTED | responses(400),
    # FastAPI would read it before admission, with no limit on a stall, and only under JSON's Content-Type.
    openapi_extra=raw_body(messages.IndexBody, {"ready": True}, required=False),
)
async def repository_index(exchange: Admitted) -> list[dict[str, str]]:
    """Every stored pipeline, and whether it is ready."""
    body, snapshot = await receive_body(exchange), exchange.service.store.snapshot
    return await exchange.ticket.in_worker(lambda: models.index(snapshot, only_ready=wants_only_ready(body.data)))


@_of_model(
    inference_router.post,
    "/infer",
    TAKES_PRECONDITIONS,
    Depends(_declare_length),
    response_model=messages.InferenceAnswer,
    responses=_ANY_MODEL | responses(400, 406, 412, also=[BINARY_MEDIA_TYPE]),
    openapi_extra=raw_body(messages.InferenceBody, _EXAMPLE, [BINARY_MEDIA_TYPE]),
)
async def infer(exchange: Admitted) -> Answer:
    """Runs the pipeline. Binary tensors follow the JSON, whose length is in Inference-Header-Content-Length."""
    name = _model_name(exchange)
    exchange.service.store.snapshot.find_pipeline(name)
    exchange.route = f"POST /v2/models/{name}/infer"
    return await compute(exchange, _decode, exchange, name, await receive_body(exchange))


def _check_ready(exchange: Exchange) -> None:
    if reason := exchange.service.why_not_ready():
        raise BusyError(reason)


def _model_name(exchange: Exchange) -> str:
    place: dict[str, str] = exchange.scope["path_params"]
    if (version := place.get("version", models.VERSION)) != models.VERSION:
        raise NotFoundError(f"there is no version {version!r:.40}; every model has only version {models.VERSION}")
    return place["name"]


def _decode(exchange: Exchange, name: str, body: Body) -> None:
    graph = exchange.service.store.snapshot.find_pipeline(name).graph
    data = without_encoding(exchange, body.data, body.limit)
    request = read_request(data, exchange.header(LENGTH_HEADER.encode()) or None, graph, exchange.memory.claim)
    encoding = accepted_encoding(exchange.header(b"accept-encoding"))
    decoded = DecodedCall(request.inputs, CallOptions(backend=request.backend))
    answer_bytes = partial(_answer_bytes, request, encoding is not None, exchange.service.memory_limit)
    schedule_run(exchange, name, decoded, partial(_encode, exchange, name, request, encoding), answer_bytes)


def _answer_bytes(
    request: InferenceRequest, is_packed: bool, limit: int, results: tuple[str, ...], layouts: tuple[Layout, ...]
) -> int:
    outputs = dict(zip(results, layouts, strict=True))
    if not outputs.keys() >= request.outputs.keys():
        raise BusyError("the model was replaced by one with other outputs while the request waited")
    as_text = [x for name, x in outputs.items() if request.outputs.get(name) is False]
    try:
        text_bytes = check_text_size(as_text, "json", limit, flat=True)
    except LimitError as error:
        raise LimitError(f"{str(error).rpartition('; ')[0]}; ask for the output with binary_data") from None
    binary_bytes = sum(x.nbytes for name, x in outputs.items() if request.outputs.get(name))
    return text_bytes + is_packed * (text_bytes + binary_bytes)


def _encode(
    exchange: Exchange, name: str, request: InferenceRequest, encoding: str | None, computed: Computed
) -> Answer:
    fields = {"model_name": name, "model_version": models.VERSION, "parameters": {"backend": computed.backend}}
    with_id = fields if request.id is None else fields | {"id": request.id}
    answer = inference_answer(with_id, computed.arrays, request.outputs, encoding)
    return with_timings(exchange, answer, computed.backend, vary=b"Accept-Encoding")
