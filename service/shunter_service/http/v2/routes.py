"""The /v2 routes. Their docstrings are their summaries in the API's docs."""

import json
from functools import partial

from shunter import LimitError, __version__
from shunter._formats import MEDIA_TYPES
from shunter._layout import Layout, dense
from shunter_service.errors import BusyError, NotFoundError
from shunter_service.http.answers import Answer, check_text_size, json_answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.decoding import DecodedCall, without_encoding
from shunter_service.http.exchange import Exchange
from shunter_service.http.options import CallOptions
from shunter_service.http.running import compute, schedule_run
from shunter_service.http.v2 import models
from shunter_service.http.v2.request import LENGTH_HEADER, InferenceRequest, read_request, wants_only_ready
from shunter_service.http.v2.response import accepted_encoding, inference_answer
from shunter_service.store import Snapshot
from shunter_service.work import Computed

_EXTENSIONS = ("binary_tensor_data", "model_configuration")


async def server_metadata(exchange: Exchange) -> Answer:
    """The server's name, version and extensions of the protocol."""
    return json_answer({"name": "shunter", "version": __version__, "extensions": _EXTENSIONS})


async def server_live(exchange: Exchange) -> Answer:
    """Whether the service is alive, or has lost a GPU that it requires. Needs no key."""
    if reason := exchange.service.why_not_alive():
        raise BusyError(reason)
    return json_answer({"live": True})


async def server_ready(exchange: Exchange) -> Answer:
    """Whether the service takes work. Needs no key."""
    _check_ready(exchange)
    return json_answer({"live": True, "ready": True})


async def model_ready(exchange: Exchange) -> Answer:
    """Whether the pipeline can be run. Needs no key."""
    _check_ready(exchange)
    name, snapshot = _model_name(exchange), exchange.service.store.snapshot
    # The store's own errors would name other pipelines and files to someone without the key.
    if name not in snapshot.pipelines or models.why_not_ready(snapshot, name):
        raise NotFoundError(f"no model {name!r:.140} is ready")
    return json_answer({"name": name, "ready": True})


async def model_metadata(exchange: Exchange) -> Answer:
    """The pipeline's inputs and outputs. A size that changes from call to call is -1."""
    name, snapshot = _model_name(exchange), exchange.service.store.snapshot
    return await exchange.ticket.in_worker(lambda: json_answer(models.model_metadata(snapshot, name)))


async def model_config(exchange: Exchange) -> Answer:
    """The same, as a Triton model configuration."""
    name, snapshot = _model_name(exchange), exchange.service.store.snapshot
    return await exchange.ticket.in_worker(lambda: json_answer(models.model_config(snapshot, name)))


async def repository_index(exchange: Exchange) -> Answer:
    """Every stored pipeline, and whether it is ready."""
    body = await receive_body(exchange)
    return await exchange.ticket.in_worker(_index, exchange.service.store.snapshot, body)


async def infer(exchange: Exchange) -> Answer:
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


def _index(snapshot: Snapshot, body: Body) -> Answer:
    listed = models.index(snapshot, only_ready=wants_only_ready(body.data))
    return Answer([json.dumps(listed).encode()], MEDIA_TYPES["json"])


def _decode(exchange: Exchange, name: str, body: Body) -> None:
    graph = exchange.service.store.snapshot.find_pipeline(name).graph
    data = without_encoding(exchange, body.data, body.limit)
    request = read_request(data, exchange.header(LENGTH_HEADER.encode()) or None, graph, exchange.memory.claim)
    encoding = accepted_encoding(exchange.header(b"accept-encoding"))
    decoded = DecodedCall(request.inputs, CallOptions(backend=request.backend))
    answer_bytes = partial(_answer_bytes, request, encoding is not None, exchange.service.memory_limit)
    schedule_run(exchange, name, decoded, partial(_encode, name, request, encoding), answer_bytes)


def _answer_bytes(
    request: InferenceRequest, is_packed: bool, limit: int, results: tuple[str, ...], layouts: tuple[Layout, ...]
) -> int:
    outputs = dict(zip(results, layouts, strict=True))
    if not outputs.keys() >= request.outputs.keys():
        raise BusyError("the model was replaced by one with other outputs while the request waited")
    as_text = [dense(x.dtype, (x.size,)) for name, x in outputs.items() if request.outputs.get(name) is False]
    try:
        text_bytes = check_text_size(as_text, "json", limit)
    except LimitError as error:
        raise LimitError(f"{str(error).rpartition('; ')[0]}; ask for the output with binary_data") from None
    binary_bytes = sum(x.nbytes for name, x in outputs.items() if request.outputs.get(name))
    return text_bytes + is_packed * (text_bytes + binary_bytes)


def _encode(name: str, request: InferenceRequest, encoding: str | None, computed: Computed) -> Answer:
    fields = {"model_name": name, "model_version": models.VERSION, "parameters": {"backend": computed.backend}}
    with_id = fields if request.id is None else fields | {"id": request.id}
    return inference_answer(with_id, computed.arrays, request.outputs, encoding)
