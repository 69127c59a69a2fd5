"""The routes of resident tensors."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query
from pydantic import BaseModel, RootModel

from shunter.serving import (
    ArgumentError,
    Array,
    FormatError,
    JsonValue,
    Operand,
    ResidentRef,
    Tensor,
    TextTensor,
    check_text_size,
    parse_input_dtype,
    parse_integers,
)
from shunter_service.cluster.upload import ShardedUpload
from shunter_service.http.answers import Answer, file_answer, json_answer
from shunter_service.http.body import Body, BodyStream, receive_body
from shunter_service.http.conditional import conditional_answer
from shunter_service.http.decoding import Content, Decoder
from shunter_service.http.exchange import Exchange
from shunter_service.http.json_models import Deleted, FlatTensor, NotLoaded, ResidentInfo, TensorJson
from shunter_service.http.negotiation import accepted_format
from shunter_service.http.options import PatchOptions, ReadingOptions, RowOptions, by_name, validate
from shunter_service.http.routing import (
    ANY_ADMITTED,
    TAKES_PRECONDITIONS,
    TENSOR_FILES,
    Admitted,
    TensorName,
    raw_body,
    responses,
)
from shunter_service.preconditions import Preconditions, entity_tag, read_preconditions
from shunter_service.storage.snapshot import describe_not_loaded
from shunter_service.store import Store, checked_name

router = APIRouter(
    tags=["Resident tensors"], dependencies=[TAKES_PRECONDITIONS], responses=ANY_ADMITTED | responses(412)
)
_ANY_WRITE = responses(400, 404, 409, 507)


class TensorsByName(RootModel[dict[str, TensorJson]]):
    pass


class TensorList(BaseModel):
    tensors: list[ResidentInfo]
    not_loaded: list[NotLoaded] = []
    notes: list[str] = []


@router.get("/tensors", response_model=TensorList, responses=responses(304))
async def list_tensors(exchange: Admitted) -> Answer:
    """Each resident tensor's shape, dtype, bytes, version and location."""
    return await exchange.ticket.in_worker(_list, exchange)


@router.put(
    "/tensors/{name}",
    response_model=ResidentInfo,
    responses=_ANY_WRITE,
    openapi_extra=raw_body(TensorJson, [[1, 2], [3, 4]], TENSOR_FILES),
)
async def put_tensor(exchange: Admitted, name: TensorName, options: Annotated[ReadingOptions, Query()]) -> Answer:
    """Makes the body, one tensor in any format, resident under this name."""
    checked_name(name)
    exchange.service.store.snapshot.check_loaded()
    stream = BodyStream(exchange.sender)
    if cluster := exchange.service.cluster:
        upload = ShardedUpload(cluster, exchange.service.store, exchange.ticket, name, _preconditions(exchange))
        if resident := await upload.put(stream, parse_input_dtype(options.input_dtype)):
            exchange.stopwatch.lap("compute")
            return _with_version(json_answer(resident.describe()), resident.version)
    check = partial(_check_early, exchange, name)
    body = await receive_body(exchange, stream, streams_binary=True, spare=True, check=check)
    return await exchange.ticket.in_worker(_put, exchange, name, body)


@router.get("/tensors/{name}", response_model=FlatTensor, responses=responses(304, 404, 406, 409, also=TENSOR_FILES))
async def get_tensor(exchange: Admitted, name: TensorName, options: Annotated[RowOptions, Query()]) -> Answer:
    """The tensor or some of its rows, in the format that Accept names. The ETag is its version."""
    return await exchange.ticket.in_worker(_get, exchange, name, options)


@router.delete("/tensors/{name}", response_model=Deleted, responses=responses(404, 409, 507))
async def delete_tensor(exchange: Admitted, name: TensorName) -> Answer:
    """Forgets the tensor. Requests that are using it finish first."""
    if query := exchange.query():
        raise ArgumentError(f"{query[0][0]!r:.80} is an unknown field; DELETE takes none, and removes the whole tensor")
    await exchange.ticket.in_worker(exchange.service.store.delete, name, _preconditions(exchange))
    return json_answer({"deleted": name})


@router.patch(
    "/tensors/{name}",
    response_model=ResidentInfo,
    responses=_ANY_WRITE,
    openapi_extra=raw_body(TensorJson, [[5, 6]], TENSOR_FILES),
)
async def patch_tensor(exchange: Admitted, name: TensorName, options: Annotated[PatchOptions, Query()]) -> Answer:
    """Overwrites or appends rows. If-Match names the version that the change is meant for."""
    exchange.service.store.snapshot.find(name)
    body = await receive_body(exchange, check=partial(_check_early, exchange, name))
    return await exchange.ticket.in_worker(_patch, exchange, name, body)


@router.patch(
    "/tensors",
    response_model=TensorList,
    responses=_ANY_WRITE,
    openapi_extra=raw_body(TensorsByName, {"docs": [[7, 8]]}, TENSOR_FILES),
)
async def patch_tensors(exchange: Admitted, options: Annotated[PatchOptions, Query()]) -> Answer:
    """Overwrites or appends rows of several tensors by name, all or none."""
    return await exchange.ticket.in_worker(_patch, exchange, None, await receive_body(exchange))


def _preconditions(exchange: Exchange) -> Preconditions | None:
    return read_preconditions(exchange.scope["headers"])


def _check_early(exchange: Exchange, name: str) -> None:
    """Preconditions come after faults of the URL, and before the body. The store checks them again as it writes."""
    if preconditions := _preconditions(exchange):
        exchange.service.store.check_tensors([name], preconditions)


def _list(exchange: Exchange) -> Answer:
    snapshot = exchange.service.store.snapshot
    snapshot.check_loaded()
    listed = [snapshot.residents[name].describe() for name in sorted(snapshot.residents)]
    fields = {"tensors": listed} | describe_not_loaded(snapshot.not_loaded)
    return conditional_answer(exchange, "the list of tensors", (), partial(json_answer, fields))


def _put(exchange: Exchange, name: str, body: Body) -> Answer:
    service = exchange.service
    decoder = Decoder(exchange, body)
    options = validate(ReadingOptions, by_name(decoder.fields))
    given = _only_tensor(decoder, options)
    value = _values(service.store, {name: given})[name]
    if isinstance(value, TextTensor):
        value = value.to_array(max_bytes=service.memory_limit, input_dtype=options.input_dtype)
    # Only a binary file can have a dtype that nobody asked for.
    named = parse_input_dtype(options.input_dtype) if isinstance(given, np.ndarray) else value.dtype
    tensor = body.to_tensor(service.runtime, value, named)
    exchange.stopwatch.lap("decode")
    (resident,) = service.store.put({name: tensor}, _preconditions(exchange))
    exchange.stopwatch.lap("compute")
    return _with_version(json_answer(resident.describe() | _notes(decoder)), resident.version)


def _get(exchange: Exchange, name: str, options: RowOptions) -> Answer:
    array, version = exchange.service.store.read_rows(name, options.row, options.count)
    format = accepted_format(exchange.header(b"accept"))
    check_text_size([array], format, exchange.service.memory_limit, flat=True)

    def encode() -> Answer:
        if format == "json":
            return json_answer({"shape": array.shape, "dtype": array.dtype.name}, {"data": array.reshape(-1)})
        return file_answer({name: array}, format)

    answer = conditional_answer(exchange, f"the resident tensor {name!r}", [entity_tag(version)], encode)
    exchange.stopwatch.lap("encode")
    return answer


def _patch(exchange: Exchange, name: str | None, body: Body) -> Answer:
    """Of one tensor, or with no name, of those that the body names."""
    decoder = Decoder(exchange, body)
    options = validate(PatchOptions, by_name(decoder.fields))
    given = {name: _only_tensor(decoder, options)} if name else _named_tensors(decoder, options)
    changes = _values(exchange.service.store, given)
    exchange.stopwatch.lap("decode")
    patched = exchange.service.store.patch(changes, _place(options), options.input_dtype, _preconditions(exchange))
    exchange.stopwatch.lap("compute")
    reports = [resident.describe() | {"row": row} for resident, row in patched]
    if name:
        return _with_version(json_answer(reports[0] | _notes(decoder)), patched[0][0].version)
    return json_answer({"tensors": reports} | _notes(decoder))


def _only_tensor(decoder: Decoder, options: ReadingOptions) -> Operand | ResidentRef:
    if not decoder.uploads:
        raise FormatError("the body holds no tensor; send JSON, CSV, npy, npz or safetensors")
    if len(decoder.uploads) > 1:
        raise ArgumentError(f"the body must be one tensor, not {len(decoder.uploads)} files")
    return decoder.to_argument(decoder.read(decoder.uploads[0], options.csv()))


def _named_tensors(decoder: Decoder, options: ReadingOptions) -> dict[str, Operand | ResidentRef]:
    pairs: list[tuple[str, Content]] = []
    for upload in decoder.uploads:
        content = decoder.read(upload, options.csv())
        if upload.name is not None:
            pairs.append((upload.name, content))
        elif isinstance(content, dict):
            pairs += content.items()
        elif isinstance(content, JsonValue) and content.kind == "object":
            pairs += content.fields().items()
    if not pairs:
        raise ArgumentError("the body must hold rows by tensor name: a JSON object, a form, npz or safetensors")
    return {name: decoder.to_argument(content) for name, content in by_name(pairs).items()}


def _values(store: Store, given: dict[str, Operand | ResidentRef]) -> dict[str, Array | TextTensor]:
    """Refs are read as of one moment."""
    with store.reading([x.name for x in given.values() if isinstance(x, ResidentRef)]) as snapshot:
        operands = {key: snapshot.gathered(x.name) if isinstance(x, ResidentRef) else x for key, x in given.items()}
        return {key: x.numpy() if isinstance(x, Tensor) else x for key, x in operands.items()}


def _place(options: PatchOptions) -> int | tuple[int, ...] | None:
    if options.rows is None:
        return options.row
    if options.row is not None:
        raise ArgumentError("give row or rows, not both")
    try:
        return parse_integers(options.rows)
    except ValueError as error:
        raise ArgumentError(f"rows {error}, not {options.rows!r:.80}") from None


def _notes(decoder: Decoder) -> dict[str, Any]:
    return {"notes": decoder.notes} if decoder.notes else {}


def _with_version(answer: Answer, version: int) -> Answer:
    answer.add_header("etag", entity_tag(version))
    return answer
