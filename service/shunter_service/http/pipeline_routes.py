"""The routes of stored pipelines. Their docstrings are their summaries in the API's docs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from shunter import ArgumentError, FormatError
from shunter._formats import MEDIA_TYPES
from shunter._formats.arrays import element_bytes
from shunter._graph.types import TensorType
from shunter._onnx import is_onnx
from shunter.serving.pipelines import StoredPipeline
from shunter_service.http.answers import Answer, accepted_format, json_answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.conditional import conditional_answer
from shunter_service.http.decoding import Decoder
from shunter_service.http.exchange import Exchange
from shunter_service.preconditions import Preconditions, read_preconditions
from shunter_service.storage.snapshot import describe_not_loaded
from shunter_service.store import Snapshot, checked_name


async def list_pipelines(exchange: Exchange) -> Answer:
    """Each pipeline's inputs and outputs, its steps, the resident tensors that it uses, and its own weights' bytes."""
    return await exchange.ticket.in_worker(_list, exchange)


async def put_pipeline(exchange: Exchange) -> Answer:
    """Checks and stores a pipeline: an ONNX model, a saved file, or JSON, whose refs name resident tensors."""
    name = checked_name(exchange.scope["path_params"]["name"], "a pipeline")
    preconditions = read_preconditions(exchange.scope["headers"])
    check = partial(exchange.service.store.check_pipeline, name, preconditions)  # and again, as it is written
    body = await receive_body(exchange, streams_binary=True, recycle=False, check=check)
    return await exchange.ticket.in_worker(_put, exchange, name, body, preconditions)


async def get_pipeline(exchange: Exchange) -> Answer:
    """The pipeline's JSON; or, if Accept names safetensors, a saved file with every tensor that it uses."""
    return await exchange.ticket.in_worker(_get, exchange)


async def delete_pipeline(exchange: Exchange) -> Answer:
    """Forgets the pipeline and its own weights. Runs that have begun finish first."""
    name = exchange.scope["path_params"]["name"]
    await exchange.ticket.in_worker(
        exchange.service.store.delete_pipeline, name, read_preconditions(exchange.scope["headers"])
    )
    return json_answer({"deleted": name})


def _list(exchange: Exchange) -> Answer:
    snapshot = exchange.service.store.snapshot
    snapshot.check_loaded()
    listed = [_describe(snapshot, name) for name in sorted(snapshot.pipelines)]
    fields = {"pipelines": listed} | describe_not_loaded(snapshot.pipelines_not_loaded)
    return conditional_answer(exchange, "the list of pipelines", (), partial(json_answer, fields))


def _describe(snapshot: Snapshot, name: str) -> dict[str, Any]:
    pipeline, reason = snapshot.pipelines[name], snapshot.why_not_ready(name)
    graph = pipeline.graph
    return {
        "name": name,
        "inputs": _types(graph.inputs),
        **({"sizes": graph.sizes} if graph.sizes else {}),
        "outputs": list(graph.outputs),
        "output_types": {} if reason else _types(snapshot.fitted(name).outputs),
        "steps": graph.step_count,
        "refs": snapshot.refs_of(name),
        "pipelines": pipeline.inner,
        "bytes": pipeline.weight_bytes,
        "state": "unavailable" if reason else "ready",
        "reason": reason,
    }


def _types(types: Mapping[str, TensorType]) -> dict[str, Any]:
    return {name: {"dtype": x.dtype.name, "shape": x.shape_in_json()} for name, x in types.items()}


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
    snapshot = exchange.service.store.snapshot
    snapshot = replace(snapshot, pipelines={**snapshot.pipelines, name: pipeline})  # even if it is gone again
    notes = [reason for user in sorted(snapshot.users_of([name])) if (reason := snapshot.why_not_ready(user))]
    answer = json_answer(_describe(snapshot, name) | ({"notes": notes} if notes else {}))
    answer.add_header("etag", tag)
    return answer


def _get(exchange: Exchange) -> Answer:
    name = exchange.scope["path_params"]["name"]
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
