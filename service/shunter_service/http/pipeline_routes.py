"""The routes of stored pipelines."""

from collections.abc import Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field, NonNegativeInt

from shunter.serving import MEDIA_TYPES, ArgumentError, FormatError, StoredPipeline, TensorType, element_bytes, is_onnx
from shunter_service.http.answers import Answer, json_answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.conditional import conditional_answer
from shunter_service.http.decoding import Decoder
from shunter_service.http.exchange import Exchange
from shunter_service.http.json_models import Deleted, DTypeName, JsonObject, NotLoaded, StoredName
from shunter_service.http.negotiation import accepted_format
from shunter_service.http.routing import ANY_ADMITTED, TAKES_PRECONDITIONS, Admitted, PipelineName, raw_body, responses
from shunter_service.preconditions import Preconditions, read_preconditions
from shunter_service.storage.snapshot import describe_not_loaded
from shunter_service.store import Snapshot, checked_name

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
    out: StoredName | list[StoredName] | dict[str, StoredName] | None = None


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
    sizes: dict[str, int] = {}
    outputs: list[str]
    output_types: dict[str, JsonObject]
    steps: int
    refs: list[StoredName]
    pipelines: list[StoredName]
    bytes: int
    state: Literal["ready", "unavailable"]
    reason: str
    notes: list[str] = []


class PipelineList(BaseModel):
    pipelines: list[PipelineInfo]
    not_loaded: list[NotLoaded] = []


router = APIRouter(tags=["Pipelines"], dependencies=[TAKES_PRECONDITIONS], responses=ANY_ADMITTED)


@router.get("/pipelines", response_model=PipelineList, responses=responses(304, 412))
async def list_pipelines(exchange: Admitted) -> Answer:
    """Each pipeline's inputs and outputs, what it uses, its own weights' bytes, and whether it can run."""
    return await exchange.ticket.in_worker(_list, exchange)


@router.put(
    "/pipelines/{name}",
    response_model=PipelineInfo,
    responses=responses(400, 404, 409, 412, 507),
    openapi_extra=raw_body(PipelineJson, _EXAMPLE, _SAVED),
)
async def put_pipeline(exchange: Admitted, name: PipelineName) -> Answer:
    """Checks and stores a pipeline: an ONNX model, a saved file, or JSON, whose refs name resident tensors."""
    checked_name(name, "a pipeline")
    preconditions = read_preconditions(exchange.scope["headers"])
    check = partial(exchange.service.store.check_pipeline, name, preconditions)  # and again, as it is written
    body = await receive_body(exchange, streams_binary=True, recycle=False, check=check)
    return await exchange.ticket.in_worker(_put, exchange, name, body, preconditions)


@router.get(
    "/pipelines/{name}",
    response_model=JsonObject,
    responses=responses(304, 404, 406, 409, 412, also=_SAVED),
)
async def get_pipeline(exchange: Admitted, name: PipelineName) -> Answer:
    """The pipeline's JSON; or, if Accept names safetensors, a saved file with all that it uses."""
    return await exchange.ticket.in_worker(_get, exchange, name)


@router.delete("/pipelines/{name}", response_model=Deleted, responses=responses(404, 409, 412, 507))
async def delete_pipeline(exchange: Admitted, name: PipelineName) -> Answer:
    """Forgets the pipeline and its own weights. Runs that have begun finish first."""
    preconditions = read_preconditions(exchange.scope["headers"])
    await exchange.ticket.in_worker(exchange.service.store.delete_pipeline, name, preconditions)
    return json_answer({"deleted": name})


@router.get("/pipelines/{name}/plan", response_model=JsonObject, responses=responses(304, 404, 409, 412))
async def get_plan(exchange: Admitted, name: PipelineName) -> Answer:
    """Its kernels, their devices and their times, for the sizes of its latest run. Nothing is run."""
    return await exchange.ticket.in_worker(_plan, exchange, name)


def _plan(exchange: Exchange, name: str) -> Answer:
    """It has no tag, since its times change."""
    plan = exchange.service.warmer.plan(name)
    return conditional_answer(exchange, f"the plan of {name!r}", (), partial(json_answer, plan))


def _list(exchange: Exchange) -> Answer:
    snapshot = exchange.service.store.snapshot
    snapshot.check_loaded()
    listed = [_describe(snapshot, name) for name in sorted(snapshot.pipelines)]
    fields = {"pipelines": listed} | describe_not_loaded(snapshot.pipelines_not_loaded)
    return conditional_answer(exchange, "the list of pipelines", (), partial(json_answer, fields))


def _describe(snapshot: Snapshot, name: str) -> dict[str, Any]:
    pipeline, reason = snapshot.pipelines[name], snapshot.why_not_ready(name)
    graph = pipeline.graph
    named = {*graph.sizes, *(size for x in graph.inputs.values() for size in x.shape_in_json())}
    return {
        "name": name,
        "inputs": _types(graph.inputs, named),
        **({"sizes": graph.sizes} if graph.sizes else {}),
        "outputs": list(graph.outputs),
        "output_types": {} if reason else _types(snapshot.fitted(name).outputs, named),
        "steps": graph.step_count,
        "refs": snapshot.refs_of(name),
        "pipelines": pipeline.inner,
        "bytes": pipeline.weight_bytes,
        "state": "unavailable" if reason else "ready",
        "reason": reason,
    }


def _types(types: Mapping[str, TensorType], named: Container[object]) -> dict[str, Any]:
    """A size that is neither a number nor one that the user has `named` is -1."""

    def shape(x: TensorType) -> list[int | str]:
        return [size if size in named else fixed for size, fixed in zip(x.shape_in_json(), x.fixed_shape, strict=True)]

    return {name: {"dtype": x.dtype.name, "shape": shape(x)} for name, x in types.items()}


def _read(exchange: Exchange, name: str, decoder: Decoder) -> StoredPipeline:
    if decoder.fields:
        raise ArgumentError(f"{decoder.fields[0][0]!r:.80} is an unknown field; a pipeline is sent as one file, alone")
    if not decoder.uploads:
        raise FormatError("the body holds no pipeline; send an ONNX model, its JSON, or the file that it saved")
    runtime, uploads = exchange.service.runtime, decoder.uploads
    if len(uploads) == 1:
        uploads = [replace(uploads[0], data=decoder.without_gzip(uploads[0].data))]
    # External data may begin with any bytes, so a name counts for more.
    models = [x for x in uploads if x.filename.lower().endswith(".onnx")] or [x for x in uploads if is_onnx(x.data)]
    if len(models) == 1:
        beside = {name: x.data for x in uploads for name in (x.name, x.filename) if name and x is not models[0]}
        return StoredPipeline.from_onnx(runtime, models[0].data, beside)
    if len(uploads) > 1:
        raise ArgumentError(
            f"the body must be one pipeline, or a model with its external data, not {len(uploads)} files"
        )
    document = decoder.read_document(replace(uploads[0], hint=MEDIA_TYPES["json"]), None)
    snapshot = exchange.service.store.snapshot
    return StoredPipeline.read(runtime, document, snapshot.find, partial(snapshot.as_step, name))


def _put(exchange: Exchange, name: str, body: Body, preconditions: Preconditions | None) -> Answer:
    pipeline = _read(exchange, name, Decoder(exchange, body))
    exchange.stopwatch.lap("decode")
    tag = exchange.service.store.put_pipeline(name, pipeline, preconditions)
    exchange.stopwatch.lap("compute")
    snapshot = exchange.service.store.snapshot.with_pipeline(name, pipeline)  # even if it is gone again
    notes = [
        f"{user} cannot run: {why}" for user in snapshot.depending_on(name) if (why := snapshot.why_not_ready(user))
    ]
    answer = json_answer(_describe(snapshot, name) | ({"notes": notes} if notes else {}))
    answer.add_header("etag", tag)
    return answer


def _get(exchange: Exchange, name: str) -> Answer:
    format = accepted_format(exchange.header(b"accept"), among=("json", "safetensors"))
    with exchange.service.store.reading(pipeline=name) as snapshot:
        pipeline, is_json = snapshot.find_pipeline(name), format == "json"
        pieces = (
            element_bytes(pipeline.source.numpy())
            if is_json
            else snapshot.fitted(name).link(snapshot.gathered).saved_pieces()
        )
        json_tag, saved_tag = snapshot.pipeline_tags(name)
    tags = [json_tag, saved_tag] if is_json else [saved_tag, json_tag]
    answer = conditional_answer(exchange, f"the pipeline {name!r}", tags, partial(Answer, pieces, MEDIA_TYPES[format]))
    exchange.stopwatch.lap("encode")
    return answer
