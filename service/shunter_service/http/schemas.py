"""The JSON Schemas that the OpenAPI document is made of."""

from typing import Any, TypeAlias

from shunter._dtypes import DTYPES
from shunter._graph.control import CONTROL
from shunter._graph.json_form import READABLE_VERSIONS
from shunter._ops import INNER_OPS, OPS
from shunter_service.store import NAME

Schema: TypeAlias = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def object_of(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required}


def record(always: Schema, **sometimes: Schema) -> Schema:
    return object_of(always | sometimes, list(always))


def list_of(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


def by_name(schema: Schema) -> Schema:
    return {"type": "object", "additionalProperties": schema}


STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}
INTEGERS: Schema = {"type": "array", "items": INTEGER}
DTYPE: Schema = {"type": "string", "enum": [dtype.name for dtype in DTYPES]}
STORED_NAME: Schema = {"type": "string", "pattern": f"^{NAME.pattern}$"}
_NAMES: Schema = {"type": "array", "items": STORED_NAME}
FILE: Schema = {"type": "string", "format": "binary"}
SCHEMAS: dict[str, Schema] = {
    "Values": {
        "description": "A number, or nested lists of them.",
        "anyOf": [
            {"type": ["number", "boolean"]},
            {"enum": ["NaN", "Infinity", "-Infinity"]},
            {"type": "array", "items": ref("Values")},
        ],
    },
    "Tensor": {
        "description": "Nested lists, flat row-major data with a shape, or a resident tensor.",
        "anyOf": [
            ref("Values"),
            object_of({"shape": INTEGERS, "dtype": DTYPE, "data": ref("Values")}, ["data"]),
            object_of({"ref": STORED_NAME}, ["ref"]),
        ],
    },
    "Pipeline": object_of(
        {
            "version": {"enum": list(READABLE_VERSIONS)},
            "inputs": by_name(
                object_of(
                    {"dtype": DTYPE, "shape": {"type": "array", "items": {"type": ["integer", "string"]}}}, ["shape"]
                )
            ),
            "sizes": by_name({"type": "integer", "minimum": 0}),
            "requires": {"type": "array", "items": {"type": "string"}},
            "steps": {
                "description": "Each has its op's own arguments too. A string names an input or an earlier out.",
                "type": "array",
                "items": object_of(
                    {"op": {"enum": [*OPS, *INNER_OPS, *CONTROL]}, "out": {"anyOf": [STORED_NAME, _NAMES]}}, ["op"]
                ),
            },
            "outputs": {"anyOf": [STORED_NAME, _NAMES]},
        },
        ["version", "steps", "outputs"],
    ),
    "Resident": record(
        {
            "name": STORED_NAME,
            "shape": INTEGERS,
            "dtype": DTYPE,
            "bytes": INTEGER,
            "version": INTEGER,
            "location": list_of(STRING),
        },
        shards=list_of(OBJECT),
        row=INTEGER | {"description": "The first row that a PATCH wrote."},
        notes=list_of(STRING),
    ),
    "StoredPipeline": record(
        {
            "name": STORED_NAME,
            "inputs": by_name(OBJECT),
            "outputs": _NAMES,
            "steps": INTEGER,
            "refs": _NAMES,
            "bytes": INTEGER,
        }
    ),
    "Error": object_of({"error": STRING, "code": STRING}, ["error", "code"]),
}
