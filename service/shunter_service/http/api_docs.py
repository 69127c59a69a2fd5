"""Adds to FastAPI's OpenAPI document what it cannot know: a path for each op, with that op's own body and answer."""

import json
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from shunter.serving import FAMILIES, REQUIRED, Op, Option, operand_names, ops_text, sample_arguments
from shunter_service.http.json_models import DTYPE_SCHEMA, ErrorAnswer
from shunter_service.http.routing import FILE

Json: TypeAlias = dict[str, Any]

_OPTION_KINDS: dict[str, Json] = {
    "flag": {"type": "boolean"},
    "integer": {"type": "integer"},
    "integers": {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}}]},
    "number": {"type": "number"},
    "dtype": DTYPE_SCHEMA,
    "word": {"type": "string"},
}
_JSON = "application/json"


def completed(generated: Json, needs_key: bool) -> Json:
    document: Json = json.loads(json.dumps(generated))
    paths, schemas = document["paths"], document["components"]["schemas"]
    schemas["ErrorAnswer"] = ErrorAnswer.model_json_schema()
    operations = [operation for methods in paths.values() for operation in methods.values()]
    for operation in operations:
        for parameter in operation.setdefault("parameters", []):
            _suit_swagger_ui(parameter)
        if body := operation.get("requestBody"):
            schemas.update(body["content"][_JSON]["schema"].pop("$defs", {}))
        if not needs_key:
            operation.pop("security", None)

    any_op = paths.pop("/tensor/{op}")["post"]
    op_paths = {
        f"/tensor/{op.name}": {"post": _op_operation(any_op, schemas["OpAnswer"], op) | {"tags": [family]}}
        for family, ops in FAMILIES.items()
        for op in ops
    }
    # The other routes come early in /docs, so that the many ops do not hide them.
    first, *others = ({"name": name, "description": ops_text(ops, 8)} for name, ops in FAMILIES.items())
    tags = dict.fromkeys(tag for operation in operations for tag in operation.get("tags", ()))
    return document | {"paths": op_paths | paths, "tags": [first, *({"name": tag} for tag in tags), *others]}


def _suit_swagger_ui(parameter: Json) -> None:
    """It would send a default along with the body's own value, and a URL has no null."""
    schema = parameter["schema"]
    schema.pop("default", None)
    if choices := [choice for choice in schema.pop("anyOf", ()) if choice != {"type": "null"}]:
        schema.update(choices[0] if len(choices) == 1 else {"anyOf": choices})
    if examples := schema.pop("examples", None):
        parameter["example"] = examples[0]


def _op_operation(any_op: Json, any_answer: Json, op: Op) -> Json:
    def operands(schema: Json) -> Json:
        return dict.fromkeys(operand_names(op), {"type": "array", "items": schema} if op.variadic else schema)

    content, done = any_op["requestBody"]["content"], any_op["responses"]["200"]
    required = [*op.operands, *(option.name for option in op.options if option.default is REQUIRED)]
    tensor, numbers = ({"$ref": f"#/components/schemas/{name}"} for name in ("TensorJson", "Numbers"))
    example = _example(op)

    fields = operands(tensor) | {x.name: _in_json(x) for x in op.options} | content[_JSON]["schema"]["properties"]
    json_body = {"type": "object", "properties": fields, "required": required, "additionalProperties": False}
    fields = operands(FILE) | {x.name: _in_form(x, example) for x in op.options}
    form = {"type": "object", "properties": fields, "required": required}
    bodies = {_JSON: {"schema": json_body, "example": example}, "multipart/form-data": {"schema": form}}
    files = {media_type: body for media_type, body in content.items() if media_type != _JSON and op.operands}
    answer = any_answer | {"properties": dict.fromkeys(op.results, numbers) | any_answer["properties"]}
    return any_op | {
        "operationId": op.name,
        "summary": op.summary,
        "requestBody": {"content": bodies | files},
        "responses": any_op["responses"] | {"200": done | {"content": done["content"] | {_JSON: {"schema": answer}}}},
    }


def _schema_of(option: Option) -> Json:
    plain = _OPTION_KINDS[option.kind]
    return {"anyOf": [plain, {"type": "string", "enum": list(option.words)}]} if option.words else plain


def _in_json(option: Option) -> Json:
    return _schema_of(option) | ({} if option.default in (REQUIRED, None) else {"default": option.default})


def _in_form(option: Option, example: Json) -> Json:
    """Swagger UI makes up a value for a field without an example, and sends it. An empty one leaves the default."""
    if option.default is REQUIRED:
        value = example[option.name]
        return _schema_of(option) | {"examples": [",".join(map(str, value)) if isinstance(value, list) else value]}
    default = {} if option.default is None else {"description": f"By default {json.dumps(option.default)}."}
    return _schema_of(option) | default | {"examples": [""]}


def _example(op: Op) -> Any:
    starts = count(1, 4)
    arguments = sample_arguments(op, 2, lambda: np.arange(4).reshape(2, 2) + next(starts))
    return json.loads(json.dumps(arguments, default=np.ndarray.tolist))
