"""POST /tensor/{op} and POST /pipelines/{name}/run. direct.py calls their handlers directly."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, Field, NonNegativeInt

from shunter.serving import Array, Tensor
from shunter_service.http.answers import Answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.decoding import Decoder, decode_run
from shunter_service.http.exchange import Exchange
from shunter_service.http.json_models import DTypeName, JsonObject, Numbers, ResidentInfo, TensorJson
from shunter_service.http.op_routes import run_op
from shunter_service.http.options import CallOptions
from shunter_service.http.routing import (
    ANY_ADMITTED,
    TAKES_PRECONDITIONS,
    TENSOR_FILES,
    Admitted,
    PipelineName,
    raw_body,
    responses,
)
from shunter_service.http.running import Encoder, compute, schedule_run


class RunBody(CallOptions):
    inputs: dict[str, TensorJson] = Field(default={})
    sizes: dict[str, NonNegativeInt] = Field(default={}, description="Sets sizes that the pipeline declares.")


class CallAnswer(BaseModel):
    backend: str
    cycles: int
    seconds: float
    stored: list[ResidentInfo] = []
    decision: JsonObject = {}
    notes: list[str] = []


class OpAnswer(CallAnswer):
    shape: list[int]
    dtype: DTypeName


class RunAnswer(CallAnswer):
    outputs: dict[str, Numbers] = Field(default={})
    shapes: dict[str, list[int]]
    dtypes: dict[str, DTypeName]


async def _declare_options(options: Annotated[CallOptions, Query()]) -> None:
    """The decoder reads them, since they may be in the body too."""


async def declare_pipeline(name: PipelineName) -> None:
    """A handler that is called directly finds it in the scope."""


router = APIRouter(
    dependencies=[Depends(_declare_options), TAKES_PRECONDITIONS],
    responses=ANY_ADMITTED | responses(400, 404, 406, 409, 412, 507, also=TENSOR_FILES),
)


router.post("/tensor/{op}", response_model=OpAnswer, openapi_extra=raw_body(CallOptions, {}, TENSOR_FILES))(run_op)


@router.post(
    "/pipelines/{name}/run",
    tags=["Pipelines"],
    dependencies=[Depends(declare_pipeline)],
    response_model=RunAnswer,
    openapi_extra=raw_body(
        RunBody, {"inputs": {"x": [[1, 2], [3, 4]]}}, ["multipart/form-data", *TENSOR_FILES], required=False
    ),
)
async def run_pipeline(exchange: Admitted) -> Answer:
    """Runs the pipeline on inputs by name, with the resident tensors as they are now."""
    name = exchange.scope["path_params"]["name"]
    exchange.service.store.snapshot.find_pipeline(name)
    exchange.route = f"POST /pipelines/{name}/run"
    return await compute(exchange, _decode, exchange, name, await receive_body(exchange))


def _decode(exchange: Exchange, name: str, body: Body) -> None:
    decoder = Decoder(exchange, body)
    decoded = decode_run(decoder, decoder.snapshot.find_pipeline(name).graph)
    encoder = Encoder(exchange, decoded.options, decoder.notes, _describe, within="outputs")
    schedule_run(exchange, name, decoded, encoder.encode, encoder.answer_bytes)


def _describe(results: Mapping[str, Tensor | Array]) -> dict[str, Any]:
    return {
        "shapes": {name: tensor.shape for name, tensor in results.items()},
        "dtypes": {name: tensor.dtype.name for name, tensor in results.items()},
    }
