"""A graph as JSON. Version 2 is written, and version 1 is migrated as it is read."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shunter._dtypes import FLOAT64, INT64, Array, DType
from shunter._errors import ArgumentError, ContentError, LimitError, suggest
from shunter._formats import JsonValue, TextTensor, write
from shunter._graph import MOST_STEPS, Graph, Literal, Ref, Step, with_nested
from shunter._graph.builder import NON_FINITE, GraphBuilder, naming
from shunter._graph.control import BLOCK_NAMES, COND, CONTROL, FRESH_SEED, ITEM, REQUIRE, WHILE_LOOP
from shunter._graph.migration import from_version_1
from shunter._graph.nesting import add_graph
from shunter._graph.types import TensorType, parse_declared_size
from shunter._ops import INNER_OPS, find_op
from shunter._ops.base import Op
from shunter._ops.text_operands import parse_text_operands
from shunter._sizes import Size, names_in

VERSION = 2
READABLE_VERSIONS = (1, VERSION)
_FIELDS = ("version", "inputs", "sizes", "steps", "requires", "outputs")
_PIPELINE_FIELDS = ("pipeline", "inputs", "sizes", "out", "backend")
_CONTROL_FIELDS = {ITEM: ("x",), REQUIRE: ("holds",), COND: ("condition",), WHILE_LOOP: ("state",), FRESH_SEED: ()}
# Only its form, since a graph may be stored or exported where its device is missing.
_SELECTOR = re.compile(r"auto|gpu|(cpu|cuda|vulkan|opencl)(:\d+)?(/\w+)?")


class InnerGraph(NamedTuple):
    """Of a pipeline that is a step. `ref_name` gives the name by which the outer graph knows one of its refs."""

    graph: Graph
    ref_name: Callable[[str], str]


def _no_pipeline(name: str) -> NoReturn:
    raise ArgumentError(
        f"there is no pipeline {name!r:.80} here; store both in a service, whose saved file of this one has the two"
    )


def read_graph(
    document: JsonValue,
    ref_type: Callable[[str], TensorType],
    max_bytes: int,
    find_pipeline: Callable[[str], InnerGraph] = _no_pipeline,
) -> Graph:
    return GraphReader(GraphBuilder(ref_type), max_bytes, find_pipeline).read(document)


def read_signature(document: JsonValue) -> Graph:
    """Of a document that has been read before: its inputs and sizes, with stand-ins for its steps and outputs."""
    builder, fields = GraphBuilder(_no_pipeline), document.fields()
    _read_inputs(builder, fields)
    outputs = dict.fromkeys(_names("outputs", fields["outputs"]), TensorType(FLOAT64, ()))
    steps = tuple(Step(REQUIRE, {}, (), (), (), None) for _ in fields["steps"].items())
    return Graph(builder.inputs, (), steps, outputs, builder.defaults)


def _read_inputs(builder: GraphBuilder, fields: Mapping[str, JsonValue]) -> None:
    for name, declared in fields["inputs"].fields().items() if "inputs" in fields else ():
        builder.add_input(name, declared.to_python())
    for name, default in fields["sizes"].fields().items() if "sizes" in fields else ():
        builder.add_size(name, default.to_python())


class GraphReader:
    """Reads one document, whose constants may take `max_bytes`."""

    def __init__(self, builder: GraphBuilder, max_bytes: int, find_pipeline: Callable[[str], InnerGraph]) -> None:
        self._builder, self._bytes_left, self._find_pipeline = builder, max_bytes, find_pipeline
        self._version: object = VERSION

    def read(self, document: JsonValue) -> Graph:
        if document.kind != "object":
            raise ContentError(f"a pipeline is a JSON object with {', '.join(_FIELDS)}, not a JSON {document.kind}")
        builder, fields = self._builder, document.fields()
        self._version = version = fields["version"].to_python() if "version" in fields else None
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

        _read_inputs(builder, fields)
        for step in steps:
            self._read_step(step)
        with naming("requires"):
            for item in fields["requires"].items() if "requires" in fields else ():
                _read_condition(builder, item)
        graph = builder.finish(_names("outputs", fields["outputs"]))
        if version == 1 and any(step.is_a_cut or step.op.writes for step in graph.steps):
            raise ContentError(f'writes, branches and loops need "version": {VERSION}')
        return from_version_1(graph) if version == 1 else graph

    def _read_step(self, step: JsonValue) -> None:
        builder = self._builder
        with naming(f"step {builder.next_number}"):
            fields = step.fields()
            if "pipeline" in fields and "op" not in fields:
                return self._read_pipeline_step(fields)
            _require_fields(fields, "op")
            name = fields.pop("op").to_python()
            op = (isinstance(name, str) and (INNER_OPS.get(name) or CONTROL.get(name))) or find_op(name)
            if op.results and op is not REQUIRE:
                _require_fields(fields, "out")
            out = _names("out", fields.pop("out")) if "out" in fields else []
        with builder.naming_the_next(op.name, out):
            if op.name in CONTROL:
                return self._read_control(op, fields, out)
            backend = _read_backend(fields)
            return builder.add_step(op, self._read_keywords(op, fields), out, backend)

    def _read_pipeline_step(self, fields: dict[str, JsonValue]) -> None:
        if self._version == 1:
            raise ContentError(f'a step that runs a pipeline needs "version": {VERSION}')
        _refuse_unknown(fields, _PIPELINE_FIELDS, "one of its fields")
        _require_fields(fields, "out")
        if not isinstance(name := fields["pipeline"].to_python(), str):
            raise ContentError(f"pipeline must be a name, not {name!r:.80}")
        graph, ref_name = self._find_pipeline(name)
        with naming(f"pipeline {name!r:.140}"):
            given, sizes = (fields[key].fields() if key in fields else {} for key in ("inputs", "sizes"))
            _refuse_unknown(given, graph.inputs, "one of its inputs")
            _refuse_unknown(sizes, graph.sizes, "one of its sizes")
            if missing := [key for key in graph.inputs if key not in given]:
                raise ArgumentError(f'"inputs" lacks {" and ".join(missing):.300}')
            inputs = {key: self._read_input(key, given[key], x.dtype) for key, x in graph.inputs.items()}
            values = {key: self._read_size(key, value.to_python()) for key, value in sizes.items()}
            out = _read_outputs(fields["out"], graph)
            add_graph(self._builder, graph, inputs, values, out, ref_name, _read_backend(fields), name)

    def _read_input(self, name: str, value: JsonValue, dtype: DType) -> Any:
        """Numbers are read as the input's dtype, as in a request."""
        with naming(f"input {name!r}"):
            x = _read_argument(self._builder, value)
            if isinstance(x, str | Ref | Size):
                return x
            return self._constant(x if isinstance(x, TextTensor) else value.to_tensor(), dtype)

    def _read_size(self, name: str, value: object) -> int:
        return self._builder.size_from(value) if isinstance(value, str) else parse_declared_size(name, value)

    def _constant(self, text: TextTensor, dtype: DType | None = None) -> Literal:
        array = text.to_array(dtype, max_bytes=self._bytes_left)
        self._bytes_left -= array.nbytes
        return Literal(array)

    def _read_control(self, op: Op, fields: Mapping[str, JsonValue], out: list[str]) -> None:
        builder, wanted = self._builder, _CONTROL_FIELDS[op] + BLOCK_NAMES.get(op, ())
        _require_fields(fields, *wanted)
        _refuse_unknown(fields, (*wanted, "changing") if op is WHILE_LOOP else wanted, "one of its fields")

        def tensor(value: JsonValue) -> Any:
            x = _read_argument(builder, value)
            return self._constant(x) if isinstance(x, TextTensor) else x

        def fill(name: str) -> list[str]:
            with naming(name):
                block = fields[name].fields()
                if block.keys() != {"steps", "outputs"}:
                    raise ContentError('a block has "steps" and "outputs", and nothing else')
                for step in block["steps"].items():
                    self._read_step(step)
                return _names("outputs", block["outputs"])

        blocks = [partial(fill, name) for name in BLOCK_NAMES.get(op, ())]
        if op is REQUIRE:
            _read_condition(builder, fields["holds"])
        elif op is FRESH_SEED:
            builder.add_fresh_seed(out)
        elif op is ITEM:
            if len(out) != 1:
                raise ContentError("out must be the name of one size")
            builder.add_item(tensor(fields["x"]), out[0])
        elif op is COND:
            builder.add_cond(tensor(fields["condition"]), builder.block(blocks[0]), builder.block(blocks[1]), out)
        else:
            changing = _names("changing", fields["changing"]) if "changing" in fields else []
            if unlisted := builder.add_while_loop(list(map(tensor, fields["state"].items())), out, changing, *blocks):
                raise ContentError(f'the body changes the size {unlisted[0]}; list it in "changing"')

    def _read_keywords(self, op: Op, fields: Mapping[str, JsonValue]) -> dict[str, Any]:
        builder, names = self._builder, op.operands + op.optional_operands
        keywords = {name: x.to_python() for name, x in fields.items() if name not in names or x.kind == "null"}
        given = [name for name in fields if name not in keywords]
        for name in given:
            value = fields[name]
            keywords[name] = (
                [_read_argument(builder, x) for x in value.items()] if op.variadic else _read_argument(builder, value)
            )

        def dtype_of(x: Any) -> DType | None:
            return builder.type_of(x).dtype if isinstance(x, str | Ref) else None

        # In version 1, a list of integers made a float64 result of an integer tensor.
        integer_lists = FLOAT64 if self._version == 1 else INT64
        keywords = parse_text_operands(op, keywords, dtype_of, None, self._bytes_left, integer_lists)
        for name in given:
            items = keywords[name] if op.variadic else [keywords[name]]
            self._bytes_left -= sum(x.nbytes for x in items if isinstance(x, np.ndarray))
            items = [Literal(x) if isinstance(x, np.ndarray) else x for x in items]
            keywords[name] = items if op.variadic else items[0]
        return keywords


def _read_outputs(value: JsonValue, graph: Graph) -> dict[str, str]:
    """A name for each output in order, or an object that names some of them."""
    if value.kind == "object":
        _refuse_unknown(fields := value.fields(), graph.outputs, "one of its outputs")
        out = {name: x.to_python() for name, x in fields.items()}
        if not (out and all(isinstance(name, str) for name in out.values())):
            raise ContentError(f"out must give names to its outputs, not {out!r:.80}")
        return out
    if len(names := _names("out", value)) != len(graph.outputs):
        raise ArgumentError(
            f"it gives {' and '.join(graph.outputs):.300}, so out must have {len(graph.outputs)} names, "
            'or be like {"its output": "your name"}'
        )
    return dict(zip(graph.outputs, names, strict=True))


def _read_backend(fields: dict[str, JsonValue]) -> str | None:
    backend = fields.pop("backend").to_python() if "backend" in fields else None
    if backend is not None and not (isinstance(backend, str) and _SELECTOR.fullmatch(backend)):
        raise ArgumentError(f"backend must be a selector such as cpu or gpu, not {backend!r:.80}")
    return backend


def _refuse_unknown(fields: Mapping[str, JsonValue], known: Collection[str], what: str) -> None:
    for name in fields:
        if name not in known:
            raise ContentError(f"{name!r:.80} is not {what}; {suggest(name, known) if known else 'it has none':.300}")


def _names(what: str, value: JsonValue) -> list[str]:
    names = [item.to_python() for item in (value.items() if value.kind == "array" else [value])]
    if not all(isinstance(name, str) for name in names):
        raise ContentError(f"{what} must be a name or a list of names, not {names!r:.80}")
    return names


def _require_fields(fields: Mapping[str, JsonValue], *names: str) -> None:
    if missing := [name for name in names if name not in fields]:
        raise ContentError(f'a step needs "{missing[0]}"')


def _read_condition(builder: GraphBuilder, item: JsonValue) -> None:
    if not (isinstance(text := item.to_python(), str) and builder.require(builder.size_from(text))):
        raise ContentError(f'each is a condition that can hold, such as "length <= 512", not {text!r:.80}')


def _read_argument(builder: GraphBuilder, value: JsonValue) -> Any:
    if value.kind in ("string", "number", "boolean"):
        scalar = value.to_python()
        if isinstance(scalar, str) and scalar not in NON_FINITE and not builder.is_tensor(scalar):
            with suppress(ArgumentError):  # If it is no size either, the step says that there is no such tensor.
                return builder.size_from(scalar) if re.search("[A-Za-z_]", scalar) else scalar
        return NON_FINITE.get(scalar, scalar) if isinstance(scalar, str) else scalar
    if value.kind == "object" and "ref" in (fields := value.fields()):
        if len(fields) > 1 or fields["ref"].kind != "string":
            raise ContentError(f'{value.path} must be {{"ref": name}} alone')
        return Ref(fields["ref"].to_python())
    if value.kind == "object" and "size" in fields:
        if len(fields) > 1 or fields["size"].kind != "string":
            raise ContentError(f'{value.path} must be like {{"size": "length + 1"}}')
        return builder.size_from(fields["size"].to_python())
    return value.to_tensor()


def write_graph(graph: Graph, inlined: Mapping[str, Array], stored: Mapping[Literal, str] | None = None) -> str:
    """The refs in `inlined` are written as constants, and the constants in `stored` as refs."""
    used = names_in([graph.requires, *(list(step.keywords.values()) for step in with_nested(graph.steps))])
    inputs = {name: {"dtype": x.dtype.name, "shape": x.shape_in_json(used)} for name, x in graph.inputs.items()}
    steps = ",".join(f"\n  {_step_text(step, inlined, stored or {})}" for step in graph.steps)
    parts = [f'"version": {VERSION}', f'"inputs": {json.dumps(inputs)}', f'"steps": [{steps}]']
    if graph.sizes:
        parts.insert(2, f'"sizes": {json.dumps(graph.sizes)}')
    if graph.requires:
        parts.append(f'"requires": {json.dumps(list(map(str, graph.requires)))}')
    parts.append(f'"outputs": {json.dumps(list(graph.outputs))}')
    return "{" + ",\n ".join(parts) + "}\n"


def _step_text(step: Step, inlined: Mapping[str, Array], stored: Mapping[Literal, str]) -> str:
    def text(value: Any, is_operand: bool) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(text(item, is_operand) for item in value)}]"
        if isinstance(value, Size):  # A tensor may have the same name.
            return json.dumps({"size": str(value)} if is_operand else str(value))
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

    fields = {
        "op": step.op.name,
        **step.keywords,
    }
    if step.out or step.blocks:
        fields["out"] = step.out[0] if len(step.out) == 1 else step.out
    if step.backend:
        fields["backend"] = step.backend
    operands = step.op.operands + step.op.optional_operands
    parts = [f'"{name}": {text(value, name in operands)}' for name, value in fields.items()]
    for name, block in zip(BLOCK_NAMES.get(step.op, ()), step.blocks, strict=True):
        steps = ",".join(f"\n  {_step_text(each, inlined, stored)}" for each in block.steps).replace("\n", "\n  ")
        parts.append(f'\n   "{name}": {{"steps": [{steps}], "outputs": {json.dumps(list(block.outputs))}}}')
    return "{" + ", ".join(parts) + "}"
