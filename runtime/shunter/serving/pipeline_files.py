"""A pipeline whose refs are files, as on the command line."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shunter import ArgumentError, Runtime
from shunter._dtypes import Array
from shunter._errors import ContentError
from shunter._execution.plans import Plans
from shunter._execution.tensors import copy_in, from_array, own_weights
from shunter._formats import MEDIA_TYPES, JsonValue, TextTensor, read
from shunter._formats.operand_text import float_met, parse_operand
from shunter._formats.text_tensor import parse_input_dtype
from shunter._graph.aliasing import refuse_written_sources
from shunter._graph.builder import naming
from shunter._graph.json_form import read_graph
from shunter._graph.types import TensorType, parse_type
from shunter._native import Handle
from shunter._onnx import is_onnx, is_onnx_file
from shunter._pipeline import Linked
from shunter._pipeline.loaded import linked_model
from shunter._pipeline.saved import split_saved
from shunter._pipeline.tracing import type_of
from shunter.serving.calls import Operand, memory_limit
from shunter.serving.pipelines import parse_inputs


class _MissingRefError(ArgumentError):
    """Wrong usage, unlike the other errors that reading a graph finds, which are the file's."""


def link_file(
    runtime: Runtime,
    path: str,
    read_bytes: Callable[[], memoryview],
    tensors: Mapping[str, Operand],
    input_dtype: object,
) -> Linked:
    """An ONNX model, JSON or a saved file. `tensors` has its refs, and wins over its own weights."""
    data = None if path != "-" and is_onnx_file(path) else read_bytes()
    with naming(path):
        if data is None or is_onnx(data):
            return linked_model(runtime._engine, path if data is None else data)
        document, weights = split_saved(read(data, max_bytes=memory_limit(runtime), hint=MEDIA_TYPES["json"]))
        own = {name: own_weights(runtime._engine, x) for name, x in weights.items()}
        linked = _link(runtime, document, {**own, **tensors}, input_dtype)
    refuse_written_sources(linked.plans.graph, "the command line")
    return linked


def export_linked(
    runtime: Runtime,
    linked: Linked,
    samples: Mapping[str, Operand],
    input_dtype: object,
    shapes: Mapping[str, Any],
    output: str,
    target: str,
    *options: Any,
) -> None:
    """An input has its shape in `shapes`, or else that of its sample. `options` are the arch, isa and mode."""
    from shunter._export.files import export

    graph = linked.plans.graph
    sampled = replace(graph, inputs={name: graph.inputs[name] for name in samples})
    tensors = parse_inputs(runtime, sampled, samples, input_dtype)
    shapes = {name: x._layout.shape for name, x in zip(samples, tensors, strict=True)} | dict(shapes)
    export(linked.plans, [runtime._engine.memory.read(x) for x in linked.refs], output, target, shapes, *options)


def _link(
    runtime: Runtime, document: JsonValue, tensors: Mapping[str, Operand | Handle], input_dtype: object
) -> Linked:
    engine, limit, refs = runtime._engine, memory_limit(runtime), dict[str, Handle]()

    def ref_type(name: str) -> TensorType:
        if name not in tensors:
            raise _MissingRefError(f"there is no tensor for the ref {name!r:.80}; give it as NAME=FILE")
        value = tensors[name]
        if isinstance(value, TextTensor):
            with naming(f"ref {name!r}"):
                refs[name] = copy_in(engine, _parse_ref(name, value, document, input_dtype, limit))
        else:
            refs[name] = (
                value if isinstance(value, Handle) else from_array(engine, value, parse_input_dtype(input_dtype))
            )
        return type_of(refs[name])

    try:
        graph = read_graph(document, ref_type, limit)
    except ArgumentError as error:
        raise error if isinstance(error, _MissingRefError) else ContentError(str(error)) from None
    return Linked(Plans(engine, graph), [refs[name] for name in graph.refs])


def _parse_ref(name: str, text: TextTensor, document: JsonValue, input_dtype: object, max_bytes: int) -> Array:
    """As the argument that it first is, such as indices or a mask, beside the pipeline's float inputs."""
    fields = document.fields()
    inputs = fields["inputs"].fields() if "inputs" in fields else {}
    met = float_met(parse_type(key, declared.to_python()).dtype for key, declared in inputs.items())
    uses = (
        argument
        for step in fields["steps"].items()
        for argument, value in step.fields().items()
        if value.kind == "object" and "ref" in (members := value.fields()) and members["ref"].to_python() == name
    )
    return parse_operand(next(uses, ""), text, met, input_dtype, max_bytes)
