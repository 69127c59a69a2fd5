"""shunter run, given a pipeline."""

import os
from collections.abc import Mapping
from pathlib import Path

from shunter import ArgumentError, Runtime, Tensor
from shunter._dtypes import Array
from shunter._errors import ContentError, suggest
from shunter._execution.plan_report import PlanText
from shunter._execution.plans import Plans
from shunter._execution.tensors import copy_in, from_array, own_weights
from shunter._formats import MEDIA_TYPES, CsvOptions, JsonValue, TextTensor, read
from shunter._formats.operand_text import float_met, parse_operand
from shunter._formats.text_tensor import parse_input_dtype
from shunter._graph import Graph
from shunter._graph.aliasing import refuse_written_sources
from shunter._graph.builder import is_name, naming
from shunter._graph.json_form import read_graph
from shunter._graph.types import TensorType, parse_type
from shunter._native import Handle
from shunter._onnx import is_onnx, is_onnx_file
from shunter._pipeline import Linked
from shunter._pipeline.loaded import linked_model
from shunter._pipeline.saved import split_saved
from shunter._pipeline.tracing import type_of
from shunter._table import duration_text
from shunter.serving.calls import Operand, memory_limit
from shunter.serving.pipelines import named_inputs, parse_inputs
from shunter.serving.runs import PreparedRun
from shunter_service.cli.files import check_output, read_bytes, read_file
from shunter_service.cli.output import note, showing_progress


class _MissingRefError(ArgumentError):
    """Wrong usage, unlike the other errors that reading a graph finds, which are the file's."""


def run_pipeline(
    runtime: Runtime,
    path: str,
    words: list[str],
    output: Path | None,
    explain: bool,
    csv: CsvOptions,
    input_dtype: object,
    sizes: Mapping[str, str],
) -> dict[str, Tensor]:
    linked, files = read_pipeline(runtime, path, words, csv, input_dtype)
    graph = linked.plans.graph
    refuse_written_sources(graph, "the command line")
    check_output(path, list(graph.outputs), output)
    run = PreparedRun(
        runtime, linked.with_sizes(sizes), parse_inputs(runtime, graph, files.inputs_of(graph), input_dtype)
    )
    if explain:
        note(PlanText.of(run.explain()))
    outcome = run.run()
    if explain:
        note(f"this run took {duration_text(outcome.seconds)}")
    return outcome.results


def read_pipeline(
    runtime: Runtime, path: str, words: list[str], csv: CsvOptions, input_dtype: object
) -> tuple[Linked, "_Files"]:
    limit, files = memory_limit(runtime), _Files(words, csv, memory_limit(runtime))
    data = None if path != "-" and is_onnx_file(path) else read_bytes(path, limit)
    with naming(path):
        if data is None or is_onnx(data):
            with showing_progress():
                return linked_model(runtime._engine, path if data is None else data), files
        document, weights = split_saved(read(data, max_bytes=limit, hint=MEDIA_TYPES["json"]))
    own = {name: own_weights(runtime._engine, x) for name, x in weights.items()}
    with naming(path):
        return _link(runtime, document, {**own, **files.archived, **files.named}, input_dtype), files


class _Files:
    """The tensors of the words NAME=FILE, of npz and safetensors files, and of other files, which have no name."""

    def __init__(self, words: list[str], csv: CsvOptions, max_bytes: int) -> None:
        self.named: dict[str, Operand] = {}
        self.archived: dict[str, Array] = {}
        self._unnamed: list[tuple[str, Operand]] = []
        for word in words:
            name, equals, path = word.partition("=")
            if not equals or not is_name(name) or os.path.lexists(word):
                name, path = "", word
            elif not path:
                raise ArgumentError(f"{word} names no file; write {name}=FILE")
            value = read_file(path, csv, max_bytes)
            if name:
                self._check_new(name, self.named)
                self.named[name] = _only_tensor(name, path, value)
            elif isinstance(value, dict):
                for name in value:
                    self._check_new(name, self.archived)
                self.archived |= value
            else:
                self._unnamed.append((path, value))

    @staticmethod
    def _check_new(name: str, given: Mapping[str, object]) -> None:
        if name in given:
            raise ArgumentError(f"{name!r:.80} is given twice")

    def inputs_of(self, graph: Graph) -> dict[str, Operand]:
        known = {*graph.inputs, *graph.refs}
        for name in self.named.keys() - known:
            hint = suggest(name, known) if known else "it has none"
            raise ArgumentError(f"the pipeline has no input or ref {name!r}; {hint:.300}")
        given = {**dict(named_inputs(graph, self.archived)), **self.named}
        if unused := sorted(given.keys() - known):
            note(f"skipped what the pipeline does not use: {unused!r:.300}")
        free = [name for name in graph.inputs if name not in given]
        if len(self._unnamed) > len(free):
            takes = ", ".join(graph.inputs) or "no inputs"
            raise ArgumentError(f"the pipeline takes {takes}, so {self._unnamed[len(free)][0]} is one file too many")
        given |= zip(free, (value for _, value in self._unnamed), strict=False)
        return {name: given[name] for name in graph.inputs if name in given}


def _only_tensor(name: str, path: str, value: Operand | dict[str, Array]) -> Operand:
    if not isinstance(value, dict):
        return value
    if name not in value and len(value) != 1:
        raise ArgumentError(f"{path} holds {len(value)} tensors, and none is named {name!r}")
    return value[name] if name in value else next(iter(value.values()))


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
