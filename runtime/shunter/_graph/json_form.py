"""A graph as JSON. Version 2 is written, and version 1 is migrated as it is read."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT64, INT64, Array, DType
from shunter._errors import ArgumentError, ContentError, LimitError, suggest
from shunter._formats import JsonValue, write
from shunter._graph import MOST_STEPS, Graph, Literal, Ref, Step
from shunter._graph.builder import NON_FINITE, GraphBuilder, naming
from shunter._graph.migration import from_version_1
from shunter._graph.sizes import TensorType, Unnamed, sizes_in
from shunter._ops import find_op
from shunter._ops.base import Op
from shunter._ops.text_operands import parse_text_operands

VERSION = 2
READABLE_VERSIONS = (1, VERSION)
_FIELDS = ("version", "inputs", "steps", "assumes", "outputs")
# Only its form, since a graph may be stored or exported where its device is missing.
_SELECTOR = re.compile(r"auto|gpu|(cpu|cuda|vulkan|opencl)(:\d+)?(/\w+)?")


def read_graph(document: JsonValue, ref_type: Callable[[str], TensorType], max_bytes: int) -> Graph:
    if document.kind != "object":
        raise ContentError(f"a pipeline is a JSON object with {', '.join(_FIELDS)}, not a JSON {document.kind}")
    fields = document.fields()
    version = fields["version"].to_python() if "version" in fields else None
    if isinstance(version, bool) or version not in READABLE_VERSIONS:
        found = "no version" if version is None else f"version {version!r:.20}"
        raise ContentError(f'the pipeline has {found}, and this release reads "version": {VERSION}, and 1')
    for name in fields:
        if name not in _FIELDS:
            raise ContentError(f"the pipeline has the unknown field {name!r:.80}; {suggest(name, _FIELDS)}")
    if missing := [name for name in ("steps", "outputs") if name not in fields]:
        raise ContentError(f"the pipeline has no {' and no '.join(missing)}")
    try:
        steps = fields["steps"].items()
    except LimitError:
        steps = None
    if steps is None or len(steps) > MOST_STEPS:
        raise LimitError(f"a pipeline has at most {MOST_STEPS:,} steps")

    builder = GraphBuilder(ref_type)
    for name, declared in fields["inputs"].fields().items() if "inputs" in fields else ():
        builder.add_input(name, declared.to_python())
    # In version 1, a list of integers made a float64 result of an integer tensor.
    integer_lists = FLOAT64 if version == 1 else INT64
    for step in steps:
        max_bytes -= _read_step(builder, step, max_bytes, integer_lists)
    with naming("assumes"):
        for assumption in fields["assumes"].items() if "assumes" in fields else ():
            _read_assumption(builder, assumption.to_python())
    graph = builder.finish(_names("outputs", fields["outputs"]))
    return from_version_1(graph) if version == 1 else graph


def _names(what: str, value: JsonValue) -> list[str]:
    names = [item.to_python() for item in (value.items() if value.kind == "array" else [value])]
    if not all(isinstance(name, str) for name in names):
        raise ContentError(f"{what} must be a name or a list of names, not {names!r:.80}")
    return names


def _read_assumption(builder: GraphBuilder, fields: object) -> None:
    match fields:
        case {"tensor": str(tensor), "axis": int(axis), "size": int(size) | str(size), **others} if not others:
            builder.assume(tensor, axis, builder.size_named(size) if isinstance(size, str) else size)
        case _:
            raise ContentError(f'each is like {{"tensor": "y", "axis": 0, "size": "length"}}, not {fields!r:.80}')


def _read_step(builder: GraphBuilder, step: JsonValue, max_bytes: int, integer_lists: DType) -> int:
    """Gives the bytes that its constants take."""
    with naming(f"step {len(builder.steps)}"):
        fields = step.fields()
        if missing := [name for name in ("op", "out") if name not in fields]:
            raise ContentError(f'a step needs "{missing[0]}"')
        op, out = find_op(fields.pop("op").to_python()), _names("out", fields.pop("out"))
    with builder.naming_the_next(op.name, out):
        backend = fields.pop("backend").to_python() if "backend" in fields else None
        if backend is not None and not (isinstance(backend, str) and _SELECTOR.fullmatch(backend)):
            raise ArgumentError(f"backend must be a selector such as cpu or gpu, not {backend!r:.80}")
        keywords, size = _read_keywords(builder, op, fields, max_bytes, integer_lists)
        builder.add_step(op, keywords, out, backend)
    return size


def _read_keywords(
    builder: GraphBuilder, op: Op, fields: Mapping[str, JsonValue], max_bytes: int, integer_lists: DType
) -> tuple[dict[str, Any], int]:
    names = op.operands + op.optional_operands
    keywords = {name: value.to_python() for name, value in fields.items() if name not in names or value.kind == "null"}
    given = [name for name in fields if name not in keywords]
    for name in given:
        value = fields[name]
        keywords[name] = [_read_argument(item) for item in value.items()] if op.variadic else _read_argument(value)

    def dtype_of(x: Any) -> DType | None:
        return builder.type_of(x).dtype if isinstance(x, str | Ref) else None

    keywords, size = parse_text_operands(op, keywords, dtype_of, None, max_bytes, integer_lists), 0
    for name in given:
        items = keywords[name] if op.variadic else [keywords[name]]
        size += sum(x.nbytes for x in items if isinstance(x, np.ndarray))
        items = [Literal(x) if isinstance(x, np.ndarray) else x for x in items]
        keywords[name] = items if op.variadic else items[0]
    return keywords, size


def _read_argument(value: JsonValue) -> Any:
    if value.kind in ("string", "number", "boolean"):
        scalar = value.to_python()
        return NON_FINITE.get(scalar, scalar) if isinstance(scalar, str) else scalar
    if value.kind == "object" and "ref" in (fields := value.fields()):
        if len(fields) > 1 or fields["ref"].kind != "string":
            raise ContentError(f'{value.path} must be {{"ref": name}} alone')
        return Ref(fields["ref"].to_python())
    return value.to_tensor()


def write_graph(graph: Graph, inlined: Mapping[str, Array], stored: Mapping[Literal, str] | None = None) -> str:
    """The refs in `inlined` are written as constants, and the constants in `stored` as refs."""
    used = {size for step in graph.steps for size in sizes_in(step.options)}
    used.update(sizes_in(graph.assumptions))
    inputs = {
        name: {
            "dtype": declared.dtype.name,
            "shape": [-1 if isinstance(size, Unnamed) and size not in used else size for size in declared.shape],
        }
        for name, declared in graph.inputs.items()
    }
    steps = ",".join(f"\n  {_step_text(step, inlined, stored or {})}" for step in graph.steps)
    parts = [f'"version": {VERSION}', f'"inputs": {json.dumps(inputs)}', f'"steps": [{steps}]']
    if graph.assumptions:
        parts.append(f'"assumes": {json.dumps([each._asdict() for each in graph.assumptions])}')
    parts.append(f'"outputs": {json.dumps(list(graph.outputs))}')
    return "{" + ",\n ".join(parts) + "}\n"


def _step_text(step: Step, inlined: Mapping[str, Array], stored: Mapping[Literal, str]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, Literal) and value in stored:
            return json.dumps({"ref": stored[value]})
        if isinstance(value, Ref) and value.name not in inlined:
            return json.dumps({"ref": value.name})
        if isinstance(value, Ref | Literal):
            array = inlined[value.name] if isinstance(value, Ref) else value.array
            data = b"".join(write(array.reshape(-1), "json")).decode().strip()
            return f'{{"shape": {list(array.shape)}, "dtype": "{array.dtype}", "data": {data}}}'
        if isinstance(value, float) and not math.isfinite(value):
            return f'"{json.dumps(value)}"'
        return json.dumps(value)

    fields = {"op": step.op.name, **step.keywords, "out": step.out if len(step.out) > 1 else step.out[0]}
    if step.backend:
        fields["backend"] = step.backend
    return "{" + ", ".join(f'"{name}": {text(value)}' for name, value in fields.items()) + "}"
