"""The protocol's part of the OpenAPI document. Answers and bodies are by the name of their handler."""

from shunter_service.http.schemas import BOOLEAN, FILE, INTEGER, INTEGERS, STRING, Schema, list_of, record, ref
from shunter_service.http.v2.datatypes import NAMES, SENT
from shunter_service.http.v2.models import VERSION
from shunter_service.http.v2.response import BINARY_MEDIA_TYPE

_SIZE: Schema = {"type": "integer", "minimum": 0}
_TENSOR = {"name": STRING, "datatype": {"enum": list(NAMES.values())}, "shape": INTEGERS}
_CONTENTS = {"data": ref("Values"), "parameters": record({}, binary_data_size=_SIZE)}
_CONFIGURED = list_of(record({"name": STRING, "data_type": STRING, "dims": INTEGERS}))

SCHEMAS = {
    "InferenceRequest": record(
        {"inputs": list_of(record(_TENSOR | {"datatype": {"enum": list(SENT)}, "shape": list_of(_SIZE)}, **_CONTENTS))},
        id=STRING,
        outputs=list_of(record({"name": STRING}, parameters=record({}, binary_data=BOOLEAN))),
        parameters=record({}, binary_data_output=BOOLEAN, backend=STRING),
    ),
    "InferenceResponse": record(
        {
            "model_name": STRING,
            "model_version": STRING,
            "parameters": record({"backend": STRING}),
            "outputs": list_of(record(_TENSOR, **_CONTENTS)),
        },
        id=STRING,
    ),
}
ANSWERS = {
    "server_metadata": record({"name": STRING, "version": STRING, "extensions": list_of(STRING)}),
    "server_live": record({"live": BOOLEAN}),
    "server_ready": record({"live": BOOLEAN, "ready": BOOLEAN}),
    "model_ready": record({"name": STRING, "ready": BOOLEAN}),
    "model_metadata": record(
        {"name": STRING, "versions": list_of(STRING), "platform": STRING}
        | dict.fromkeys(("inputs", "outputs"), list_of(record(_TENSOR)))
    ),
    "model_config": record(
        dict.fromkeys(("name", "platform", "backend"), STRING)
        | {"max_batch_size": INTEGER, "input": _CONFIGURED, "output": _CONFIGURED}
    ),
    "repository_index": list_of(record(dict.fromkeys(("name", "version", "state", "reason"), STRING))),
    "infer": ref("InferenceResponse"),
}
BINARY = {BINARY_MEDIA_TYPE: {"schema": FILE}}
BODIES: dict[str, tuple[Schema, Schema]] = {
    "infer": (ref("InferenceRequest"), BINARY),
    "repository_index": (record({}, ready=BOOLEAN), {}),
}
VERSION_PARAMETER = {"name": "version", "in": "path", "required": True, "schema": {"type": "string", "enum": [VERSION]}}
LENGTH_PARAMETER = {
    "name": "Inference-Header-Content-Length",
    "in": "header",
    "description": "The bytes of JSON, if binary tensors follow it.",
    "schema": _SIZE,
}
