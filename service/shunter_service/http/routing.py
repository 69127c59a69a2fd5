"""What routes are declared with. A route's docstring is its description in the API's docs."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

from fastapi import Depends, Header, Path, Request
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from shunter.serving import MEDIA_TYPES
from shunter_service.http.exchange import Exchange
from shunter_service.http.json_models import NAME_SCHEMA
from shunter_service.http.options import by_name
from shunter_service.monitoring.requests import SCOPE_KEY

Responses: TypeAlias = dict[int | str, dict[str, Any]]

FILE = {"type": "string", "format": "binary"}
TENSOR_FILES = [media_type for format, media_type in MEDIA_TYPES.items() if format != "json"]
_MEANINGS = {
    304: "If-None-Match names the present ETag.",
    400: "The body cannot be read.",
    401: "The key is missing or wrong.",
    403: "A read key may not do this; or there is no key, and the request is from another origin or for another host.",
    404: "A name is unknown.",
    406: "Accept or Accept-Encoding allows nothing that is written.",
    409: "What is named is in use, could not be loaded, or no longer fits its resident tensors.",
    412: "If-Match or If-None-Match does not hold. Nothing was changed.",
    413: "A size or memory limit would be passed.",
    422: "The request is readable but wrong.",
    431: "The URL or the headers are too long.",
    503: "The service is full, loading or stopping, or lacks a GPU that it requires. Nothing was changed.",
    504: "The timeout has passed, or would.",
    507: "The disk did not take the write. Nothing was changed.",
}
# Not as a `model`, which FastAPI would file under the media type of the route's 200.
_ERROR = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorAnswer"}}}
_RETRY_AFTER = {"Retry-After": {"description": "In seconds.", "required": True, "schema": {"type": "integer"}}}

# This only declares the key. access.py checks it before routing, so that no route can be left open by mistake.
NEEDS_KEY = Depends(HTTPBearer(scheme_name="key", auto_error=False))


async def _unqueued(request: Request) -> Exchange:
    exchange: Exchange = request.scope[SCOPE_KEY]
    method = "GET" if request.method == "HEAD" else request.method
    exchange.route = f"{method} {request.scope['route'].path}"
    return exchange


async def _admitted(request: Request, _key: Annotated[object, NEEDS_KEY]) -> Exchange:
    exchange = await _unqueued(request)
    exchange.admit()
    by_name(exchange.query())  # Of a parameter that is given twice, FastAPI would take the last.
    return exchange


async def _declare_preconditions(
    if_match: Annotated[str, Header(alias="If-Match", description="ETags, or *.")] = "",
    if_none_match: Annotated[str, Header(alias="If-None-Match", description="ETags, or *.")] = "",
) -> None:
    """`read_preconditions` reads them, since several lines of one name make one list."""


Admitted = Annotated[Exchange, Depends(_admitted)]
Probe = Annotated[Exchange, Depends(_unqueued)]  # is answered even when the service is full or stopping
TAKES_PRECONDITIONS = Depends(_declare_preconditions)
# The store checks names, and says what is wrong with one.
TensorName = Annotated[str, Path(examples=["docs"], json_schema_extra=NAME_SCHEMA)]
PipelineName = Annotated[str, Path(examples=["classify"], json_schema_extra=NAME_SCHEMA)]


def responses(*statuses: int, also: Iterable[str] = ()) -> Responses:
    """A route's statuses beside 200, and `also` the media types of a 200 beside JSON."""
    described: Responses = {200: {"content": _files(also)}} if also else {}
    for status in statuses:
        described[status] = {"description": _MEANINGS[status]}
        if status >= 400:
            described[status]["content"] = _ERROR
        if status == 503:
            described[status]["headers"] = _RETRY_AFTER
    return described


ANY_ADMITTED = responses(401, 403, 413, 422, 431, 503, 504)
ANY_PROBE = responses(431, 503)


def raw_body(model: type[BaseModel], example: object, also: Iterable[str] = (), required: bool = True) -> Any:
    """As `openapi_extra`, describes a body that the route reads by itself, within the limits and off the event loop."""
    schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
    content = {MEDIA_TYPES["json"]: {"schema": schema, "example": example}, **_files(also)}
    return {"requestBody": {"required": required, "content": content}}


def _files(media_types: Iterable[str]) -> dict[str, Any]:
    schemas = {
        "text/plain": {"type": "string"},
        "multipart/form-data": {"type": "object", "additionalProperties": FILE},
    }
    return {media_type: {"schema": schemas.get(media_type, FILE)} for media_type in media_types}
