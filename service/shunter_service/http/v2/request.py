"""An inference request: a JSON object, and then the bytes of those inputs that are sent in binary."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from shunter.serving import (
    ArgumentError,
    Array,
    ArrayHeader,
    ContentError,
    DTypeError,
    FormatError,
    Graph,
    JsonValue,
    Shape,
    ShapeError,
    TensorType,
    checked_shape,
    suggest,
    widened_dtype,
)
from shunter_service.http.v2.datatypes import HELD, NAMES, SENT

LENGTH_HEADER = "inference-header-content-length"
Value = TypeVar("Value", str, int, bool)

_KINDS = {str: "a string", int: "a whole number", bool: "true or false"}
# Ignoring these would give an answer other than the one that was asked for.
_UNSUPPORTED = {"shared_memory_region": "send the tensor in the body", "classification": "end the pipeline with topk"}


@dataclass(frozen=True, slots=True)
class InferenceRequest:
    """`outputs` has those that are wanted, in order, each with whether it is wanted in binary."""

    inputs: dict[str, Array]
    outputs: dict[str, bool]
    id: str | None = None
    backend: str | None = None


@dataclass(frozen=True, slots=True)
class _Input:
    """`source` is its JSON data, or the number of its bytes after the JSON."""

    name: str
    datatype: str
    shape: Shape
    source: JsonValue | int


def read_request(
    body: memoryview, json_length: str | None, graph: Graph, claim: Callable[[int], None]
) -> InferenceRequest:
    """The arrays may be views of `body`, whose bytes are moved. `claim` is told of other memory before it is taken."""
    split = _json_bytes(json_length, len(body))
    if json_length is not None and split == 0:
        inputs = _binary_arrays(body, 0, [_bare_input(graph, len(body))], claim)
        return InferenceRequest(inputs, dict.fromkeys(graph.outputs, True))

    fields = _fields(JsonValue.parse(body[:split]), "inputs")
    parameters = _parameters(fields)
    outputs = _wanted_outputs(fields, graph, _optional(parameters, "binary_data_output", bool) or False)
    request = InferenceRequest({}, outputs, _optional(fields, "id", str), _optional(parameters, "backend", str))
    given = [_read_input(item, graph) for item in fields["inputs"].items()]
    _refuse_repeats("input", [each.name for each in given])
    for each in given:
        if isinstance(each.source, JsonValue):
            request.inputs[each.name] = _json_array(each, each.source, claim)
    # Last, because it overwrites the JSON.
    request.inputs.update(_binary_arrays(body, split, given, claim))
    return request


def wants_only_ready(body: memoryview) -> bool:
    """Reads a request for the repository's index."""
    return bool(body and _optional(_fields(JsonValue.parse(body)), "ready", bool))


def _json_bytes(header: str | None, body_bytes: int) -> int:
    if header is None:
        return body_bytes
    if not (header.isascii() and header.isdecimal() and len(header) < 20 and int(header) <= body_bytes):
        raise FormatError(f"Inference-Header-Content-Length is {header!r:.40}, and the body has {body_bytes:,} bytes")
    return int(header)


def _fields(value: JsonValue, *required: str) -> dict[str, JsonValue]:
    fields = {name: member for name, member in value.fields().items() if member.kind != "null"}
    for name in required:
        if name not in fields:
            raise ContentError(f'{value.path or "the request"} has no "{name}"')
    return fields


def _parameters(fields: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    parameters = _fields(fields["parameters"]) if "parameters" in fields else {}
    for name, way_out in _UNSUPPORTED.items():
        if name in parameters:
            raise ArgumentError(f"{parameters[name].path} is not supported; {way_out}")
    return parameters


def _plain(field: JsonValue, kind: type[Value]) -> Value:
    value: Any = field.to_python()
    if type(value) is not kind:
        raise ContentError(f"{field.path} must be {_KINDS[kind]}, not {value!r:.80}")
    return value


def _optional(fields: Mapping[str, JsonValue], name: str, kind: type[Value]) -> Value | None:
    return _plain(fields[name], kind) if name in fields else None


def _known_name(role: str, field: JsonValue, known: Mapping[str, TensorType]) -> str:
    if (name := _plain(field, str)) not in known:
        hint = suggest(name, known) if known else "it has none"
        raise ArgumentError(f"the model has no {role} {name!r:.80}; {hint:.300}")
    return name


def _refuse_repeats(role: str, names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ArgumentError(f"the {role} {name!r} is named twice")
        seen.add(name)


def _wanted_outputs(fields: Mapping[str, JsonValue], graph: Graph, binary: bool) -> dict[str, bool]:
    wanted = []
    for item in fields["outputs"].items() if "outputs" in fields else ():
        output = _fields(item, "name")
        own = _optional(_parameters(output), "binary_data", bool)
        wanted.append((_known_name("output", output["name"], graph.outputs), binary if own is None else own))
    _refuse_repeats("output", [name for name, _ in wanted])
    return dict(wanted) or dict.fromkeys(graph.outputs, binary)


def _read_input(item: JsonValue, graph: Graph) -> _Input:
    fields = _fields(item, "name", "shape", "datatype")
    name, datatype = _known_name("input", fields["name"], graph.inputs), _plain(fields["datatype"], str)
    declared = graph.inputs[name].dtype
    if datatype not in HELD or not (np.can_cast(HELD[datatype], declared) or widened_dtype(HELD[datatype]) == declared):
        raise DTypeError(f"input {name!r} is {datatype!r:.40}, and the model takes {NAMES[declared]}")
    try:
        shape = checked_shape(f"input {name!r}", fields["shape"].to_python())
    except FormatError as error:
        raise ShapeError(str(error)) from None
    size = _optional(_parameters(fields), "binary_data_size", int)
    if (size is None) != ("data" in fields):
        raise ContentError(f'input {name!r} must have either "data" or the parameter "binary_data_size"')
    if size is not None and size != (needed := math.prod(shape) * SENT[datatype].itemsize):
        raise ShapeError(f"input {name!r} has {size:,} bytes, but {datatype} of shape {list(shape)} has {needed:,}")
    return _Input(name, datatype, shape, fields["data"] if size is None else size)


def _bare_input(graph: Graph, size: int) -> _Input:
    """A body without JSON is the model's one input, whose one unknown size follows from the length."""
    if len(graph.inputs) != 1:
        raise ArgumentError(f"a body without JSON is one input, and the model takes {len(graph.inputs)}")
    ((name, declared),) = graph.inputs.items()
    fixed = [each for each in declared.fixed_shape if each >= 0]
    if len(declared.shape) - len(fixed) > 1:
        raise ShapeError(f"a body without JSON cannot tell the sizes of input {name!r}, which is {declared}")
    row_bytes = math.prod(fixed) * declared.dtype.itemsize
    sizes = [size // max(row_bytes, 1) if each < 0 else each for each in declared.fixed_shape]
    if math.prod(sizes) * declared.dtype.itemsize != size:
        raise ShapeError(f"{size:,} bytes cannot be input {name!r}, which is {declared}")
    return _Input(name, NAMES[declared.dtype], checked_shape(f"input {name!r}", sizes), size)


def _json_array(given: _Input, data: JsonValue, claim: Callable[[int], None]) -> Array:
    held = HELD[given.datatype]
    text = data.lists_to_tensor(given.shape, held)
    claim(size := math.prod(given.shape) * held.itemsize)
    try:
        return text.to_array(max_bytes=size)
    except DTypeError as error:
        raise DTypeError(str(error).rpartition("; ")[0]) from None  # Its advice is about the other routes' JSON.


def _binary_arrays(body: memoryview, start: int, given: list[_Input], claim: Callable[[int], None]) -> dict[str, Array]:
    sized = [(each, each.source) for each in given if isinstance(each.source, int)]
    if (total := sum(size for _, size in sized)) != len(body) - start:
        raise FormatError(
            f"the inputs' binary_data_size adds up to {total:,} bytes, but {len(body) - start:,} follow the JSON, "
            "whose length Inference-Header-Content-Length gives"
        )
    arrays, free = {}, 0
    for each, size in sized:
        header = ArrayHeader(each.shape, SENT[each.datatype], start, is_bfloat16=each.datatype == "BF16")
        if header.is_bfloat16:
            claim(header.loaded_bytes)
        # The JSON has been read, so the elements may move back over it.
        arrays[each.name], free = header.read_in_place(body, free, header.stored_dtype.itemsize)
        start += size
    return arrays
