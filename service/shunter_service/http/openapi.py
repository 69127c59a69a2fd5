"""The OpenAPI document, made from the table of routes and the definitions of the ops."""

import json
from itertools import count
from typing import Any

import numpy as np
from pydantic import BaseModel

from shunter import __version__
from shunter._formats import MEDIA_TYPES
from shunter._ops import FAMILIES
from shunter._ops.base import REQUIRED, Op, Option
from shunter.serving.calls import operand_names, ops_text
from shunter_service.http.access import HEALTH_PATH
from shunter_service.http.options import CallOptions
from shunter_service.http.routes import OP_PATH, PIPELINE_PATH, ROUTES, RUN_PATH, Route
from shunter_service.http.schemas import (
    DTYPE,
    FILE,
    INTEGER,
    INTEGERS,
    NUMBER,
    OBJECT,
    SCHEMAS,
    STORED_NAME,
    STRING,
    Schema,
    by_name,
    list_of,
    object_of,
    record,
    ref,
)
from shunter_service.http.v2 import schemas as v2
from shunter_service.samples import sample_arguments

_FILES = {media_type: {"schema": FILE} for format, media_type in MEDIA_TYPES.items() if format != "json"}
_OPTION_KINDS: dict[str, Schema] = {
    "flag": {"type": "boolean"},
    "integer": INTEGER,
    "integers": {"anyOf": [INTEGER, INTEGERS]},
    "number": {"type": "number"},
    "dtype": DTYPE,
    "word": STRING,
}
_COST = {"backend": STRING, "cycles": INTEGER, "seconds": NUMBER}
_SOMETIMES = {"stored": list_of(ref("Resident")), "decision": OBJECT, "notes": list_of(STRING)}
_NOT_LOADED = list_of(record({"name": STORED_NAME, "error": STRING}))
_PRECONDITIONS: list[Schema] = [
    {"name": name, "in": "header", "description": "ETags, or *.", "schema": STRING}
    for name in ("If-Match", "If-None-Match")
]
_TAGS = {"tensors": "Resident tensors", "pipelines": "Pipelines", "v2": "Open Inference Protocol"}

# By handler: the JSON that it answers with, and its other media types.
_ANSWERS: dict[str, Schema] = {
    **dict.fromkeys(("health", "ready", "reset_profile"), record({"status": STRING})),
    **dict.fromkeys(("put_tensor", "patch_tensor"), ref("Resident")),
    **dict.fromkeys(("delete_tensor", "delete_pipeline"), record({"deleted": STORED_NAME})),
    "get_tensor": record({"shape": INTEGERS, "dtype": DTYPE, "data": ref("Values")}),
    "list_tensors": record({"tensors": list_of(ref("Resident"))}, not_loaded=_NOT_LOADED),
    "patch_tensors": record({"tensors": list_of(ref("Resident"))}, notes=list_of(STRING)),
    "put_pipeline": ref("StoredPipeline"),
    "get_pipeline": OBJECT | {"description": "The pipeline, as it was sent."},
    "list_pipelines": record({"pipelines": list_of(ref("StoredPipeline"))}, not_loaded=_NOT_LOADED),
    "run_pipeline": record(
        {"shapes": by_name(INTEGERS), "dtypes": by_name(DTYPE)} | _COST, outputs=by_name(ref("Values")), **_SOMETIMES
    ),
    "get_profile": {
        "anyOf": [
            record(
                {"clock": OBJECT, "tuning": OBJECT} | dict.fromkeys(("ops", "transfers", "requests"), list_of(OBJECT))
            ),
            record({"traceEvents": list_of(OBJECT)}),
        ]
    },
    "devices": record({"devices": list_of(OBJECT), "unavailable": list_of(OBJECT)}, workers=list_of(OBJECT)),
    "tuning": record({"mode": STRING}),
    **v2.ANSWERS,
}
_TEXT = {"text/plain": {"schema": STRING}}
_OTHER_ANSWERS = {
    "get_tensor": _FILES,
    "get_snapshot": {"application/x-tar": {"schema": FILE}},
    "run_pipeline": _FILES,
    "get_pipeline": {MEDIA_TYPES["safetensors"]: {"schema": FILE}},
    "get_profile": _TEXT,
    "metrics": _TEXT,
    "infer": v2.BINARY,
}
_REFUSALS = {
    400: "The body cannot be read.",
    401: "The key is missing or wrong.",
    403: "There is no key, and the request is from another origin or for an unknown host name.",
    404: "A name is unknown.",
    406: "Accept names no format that is written.",
    409: "A pipeline uses the tensor; or what is named is stored, but could not be loaded or is damaged.",
    412: "If-Match or If-None-Match does not hold. Nothing was changed.",
    413: "A size or memory limit would be passed.",
    422: "The request is readable but wrong.",
    431: "The URL or the headers are too long.",
    503: "The service is full, loading or stopping, or lacks a GPU that it requires. Nothing was changed.",
    504: "The timeout has passed, or would.",
    507: "The disk did not take the write. Nothing was changed.",
}


def openapi_document(needs_key: bool) -> Schema:
    paths = {f"/tensor/{op.name}": {"post": _op_operation(op, tag)} for tag, ops in FAMILIES.items() for op in ops}
    for path, methods in ROUTES.items():
        if path != OP_PATH:
            paths[path] = {method.lower(): _operation(method, path, route) for method, route in methods.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shunter", "version": __version__, "summary": "Tensor ops on the fastest backend."},
        "tags": _tags(),
        "paths": paths,
        "components": {
            "schemas": SCHEMAS | v2.SCHEMAS,
            "responses": {f"Refused{status}": _refusal(status) for status in _REFUSALS},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if needs_key else [],
    }


def _tags() -> list[Schema]:
    """In the order of /docs. The other routes come early, so that the many ops do not hide them."""
    first, *others = ({"name": name, "description": ops_text(ops, 8)} for name, ops in FAMILIES.items())
    return [first, *({"name": name} for name in (*_TAGS.values(), "Reports")), *others]


def _refusal(status: int) -> Schema:
    response: Schema = {"description": _REFUSALS[status], "content": {"application/json": {"schema": ref("Error")}}}
    if status == 503:
        response["headers"] = {"Retry-After": {"description": "In seconds.", "required": True, "schema": INTEGER}}
    return response


def _refusals(method: str, path: str) -> Schema:
    """Those that the route can give. Ops and runs write too, with `store`."""
    if HEALTH_PATH.fullmatch(path):
        statuses = [404] * ("{name}" in path) + [503]
    else:
        statuses = [401, 403, 413, 422, 503, 504]
        statuses += [404, 409] * ("{" in path or method == "PATCH") + [400] * (method in ("POST", "PUT", "PATCH"))
        if path.startswith(("/tensor", "/pipelines")):
            statuses += [406] * ("{" in path and method in ("GET", "POST")) + [507] * (method != "GET")
        statuses += [412] * _takes_preconditions(path) + [409] * (path == "/snapshot")
    return {str(status): {"$ref": f"#/components/responses/Refused{status}"} for status in sorted([*statuses, 431])}


def _takes_preconditions(path: str) -> bool:
    return path.startswith(("/tensor", "/pipelines", "/snapshot")) or path.endswith("/infer")


def _schema_of(option: Option) -> Schema:
    plain = _OPTION_KINDS[option.kind]
    return {"anyOf": [plain, {"type": "string", "enum": list(option.words)}]} if option.words else plain


def _op_operation(op: Op, family: str) -> Schema:
    def operands(schema: Schema) -> Schema:
        return dict.fromkeys(operand_names(op), {"type": "array", "items": schema} if op.variadic else schema)

    options = {
        option.name: _schema_of(option) | ({} if option.default in (REQUIRED, None) else {"default": option.default})
        for option in op.options
    }
    required = [*op.operands, *(option.name for option in op.options if option.default is REQUIRED)]
    fields = operands(ref("Tensor")) | options | CallOptions.model_json_schema()["properties"]
    always = {"shape": INTEGERS, "dtype": DTYPE} | _COST
    answer = object_of(dict.fromkeys(op.results, ref("Values")) | always | _SOMETIMES, list(always))
    body = {
        "application/json": {
            "schema": object_of(fields, required) | {"additionalProperties": False},
            "example": _example(op),
        },
        "multipart/form-data": {"schema": object_of(operands(FILE) | options, required)},
    }
    return {
        "operationId": op.name,
        "tags": [family],
        "summary": op.summary,
        "parameters": _query_parameters(CallOptions) + _PRECONDITIONS,
        "requestBody": {"content": body | (_FILES if op.operands else {})},
        "responses": {
            "200": {"description": "The result.", "content": {"application/json": {"schema": answer}, **_FILES}},
            **_refusals("POST", OP_PATH),
        },
    }


def _example(op: Op) -> Any:
    starts = count(1, 4)
    arguments = sample_arguments(op, 2, lambda: np.arange(4).reshape(2, 2) + next(starts))
    return json.loads(json.dumps(arguments, default=np.ndarray.tolist))


def _operation(method: str, path: str, route: Route) -> Schema:
    name, tag = route.handler.__name__, _TAGS.get(path.split("/")[1], "Reports")
    formats = {"application/json": {"schema": _ANSWERS[name]}} if name in _ANSWERS else {}
    done = {"description": "Done.", "content": formats | _OTHER_ANSWERS.get(name, {})}
    parameters = _query_parameters(route.options) if route.options else []
    responses = {"200": done, **_refusals(method, path)}
    if _takes_preconditions(path):
        parameters += _PRECONDITIONS
        if method == "GET":
            responses["304"] = {"description": "If-None-Match names the present ETag."}
    if name == "infer":
        parameters.append(v2.LENGTH_PARAMETER)
    if "{version}" in path:
        parameters.append(v2.VERSION_PARAMETER)
    if "{name}" in path:
        example = "docs" if path.startswith("/tensors") else "classify"
        parameters.append({"name": "name", "in": "path", "required": True, "schema": STORED_NAME, "example": example})
    operation: Schema = {
        "operationId": f"{name}_by_version" if "{version}" in path else name,
        "tags": [tag],
        "summary": route.handler.__doc__,
        "parameters": parameters,
        "responses": responses,
    }
    if route.example is not None:
        schema, files = v2.BODIES.get(name) or _body_schemas(path)
        content = {"application/json": {"schema": schema, "example": route.example}, **files}
        operation["requestBody"] = {"required": method != "POST" or name == "infer", "content": content}
    if HEALTH_PATH.fullmatch(path):
        operation["security"] = []
    return operation


def _body_schemas(path: str) -> tuple[Schema, Schema]:
    """That of a JSON body, and the other media types with theirs."""
    tensors = by_name(ref("Tensor"))
    if path == PIPELINE_PATH:
        return ref("Pipeline"), {MEDIA_TYPES["safetensors"]: {"schema": FILE}}
    if path == RUN_PATH:
        sizes = by_name({"type": "integer", "minimum": 0}) | {"description": "Sets sizes that the pipeline declares."}
        fields = {"inputs": tensors, "sizes": sizes} | CallOptions.model_json_schema()["properties"]
        return object_of(fields, []), {"multipart/form-data": {"schema": by_name(FILE)}, **_FILES}
    return ref("Tensor") if "{name}" in path else tensors, _FILES


def _query_parameters(model: type[BaseModel]) -> list[Schema]:
    return [
        {"name": name, "in": "query", "description": schema["description"], "schema": _query_schema(schema)}
        for name, schema in model.model_json_schema()["properties"].items()
    ]


def _query_schema(schema: Schema) -> Schema:
    # A query has no null, and Swagger UI would send a default along with the body's own value.
    if "anyOf" not in schema:
        return {key: schema[key] for key in ("type", "enum") if key in schema}
    choices: list[Schema] = [choice for choice in schema["anyOf"] if choice != {"type": "null"}]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}
