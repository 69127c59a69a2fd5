"""Walks a model's graph, and has each node add its steps."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NoReturn

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto, defs, helper

from shunter._dtypes import FLOAT16, FLOAT32, DType
from shunter._errors import ContentError, LimitError, ShunterError
from shunter._graph import Graph
from shunter._graph.builder import GraphBuilder, naming
from shunter._graph.control import size_name
from shunter._onnx.dtypes import FOUR_BITS, NUMBERS, dtype_of
from shunter._onnx.files import MOST_NODES, ModelFile, too_many_nodes
from shunter._onnx.forks import in_both_cases, is_in_scope
from shunter._onnx.operators import OPERATORS
from shunter._onnx.progress import Progress
from shunter._onnx.steps import NarrowMatrix, Steps, UndecidedError, value_of
from shunter._ops.composite import Placeholder
from shunter._sizes import Case, Size

_DEFAULT_DOMAINS = ("", "ai.onnx")
_WITH_SUBGRAPHS = {"If", "Loop", "Scan", "SequenceMap"}
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
_DEEPEST_FUNCTION = 32
_FOLDABLE_BYTES = 64 << 20  # beyond a few times the model's own
# Their function bodies are made of operators that we lack.
_WITHOUT_A_USABLE_BODY = {"SequenceMap"}
# These and the function bodies are computed in float32 if given float16, in which a step on the way could overflow.
_OF_SEVERAL_STEPS = {
    *("Sum", "Mean", "Elu", "HardSigmoid", "HardSwish", "Softplus", "ReduceLogSum", "ReduceSumSquare"),
    *("LpPool", "LpNormalization", "InstanceNormalization", "STFT", "RNN", "GRU", "LSTM"),
    *("DynamicQuantizeLinear", "NonMaxSuppression"),
}


@dataclass(frozen=True, slots=True)
class _Scope:
    values: MutableMapping[str, Placeholder]
    opset: int
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the function that it is the body of
    depth: int = 0


def import_graph(file: ModelFile, progress: Progress) -> Graph:
    # What the operators assume of the sizes is not kept: planning meets it again.
    with Case().entered():
        try:
            return _Importer(file, progress).read()
        except ShunterError:
            raise
        except _MALFORMED as error:  # such as a name that is not UTF-8, for which protobuf gives bytes
            raise ContentError(f"the model is damaged ({error!s:.200})") from error


class _Importer:
    def __init__(self, file: ModelFile, progress: Progress) -> None:
        self._file, self._progress, self._graph = file, progress, file.model.graph
        self._functions = {(each.domain, each.name, each.overload): each for each in file.model.functions}
        self._opset, self._nodes_read = _opset_of(file.model.opset_import, 0), 0
        self._check_operators()
        self._initializers = [file.initializer(at) for at in range(len(self._graph.initializer))]
        reserved = {x.name for x in (*self._graph.input, *self._graph.output)}
        self._ops = Steps(GraphBuilder(_no_refs), reserved, 4 * file.claimed_bytes + _FOLDABLE_BYTES)

    def read(self) -> Graph:
        graph, ops = self._graph, self._ops
        values = {x.name: ops.constant(array) for x, array in zip(graph.initializer, self._initializers, strict=True)}
        for x, array in zip(graph.initializer, self._initializers, strict=True):
            if x.data_type == TensorProto.BFLOAT16 and array.ndim == 2 and array.size:
                value_of(values[x.name]).narrow = NarrowMatrix(array)
        for x in graph.input:
            if x.name not in values:
                with naming(f"input {x.name!r:.80}"):
                    declared = _declared(x)
                ops.builder.add_input(x.name, declared)
                values[x.name] = ops.named(x.name)
        ranks = {
            x.name: len(x.type.tensor_type.shape.dim) for x in graph.output if x.type.tensor_type.HasField("shape")
        }
        names = list(dict.fromkeys(x.name for x in graph.output))
        results = self._run(graph.node, _Scope(values, self._opset), names, ranks)
        for name, result in zip(names, results, strict=True):
            if name not in ops.builder.inputs:
                ops.copy_as(result, name)
        return ops.builder.finish(names)

    def _check_operators(self) -> None:
        if self._opset > defs.onnx_opset_version():
            raise ContentError(
                f"the model has opset {self._opset}, and the onnx package knows up to {defs.onnx_opset_version()}; "
                "upgrade that, or export the model with an earlier one"
            )
        bodies = (self._graph, *self._functions.values())
        kinds = {(node.domain, node.op_type, node.overload) for body in bodies for node in _with_nested(body.node)}
        lacking = sorted(
            _full_name(domain, name)
            for domain, name, _ in kinds - self._functions.keys()
            if _full_name(domain, name) not in OPERATORS
            and not (domain in _DEFAULT_DOMAINS and _has_a_body(name, self._opset))
        )
        if lacking:
            names = ", ".join(name if name.isprintable() and len(name) < 100 else f"{name!r:.100}" for name in lacking)
            raise ContentError(f"the model has operators that Shunter lacks: {names:.4000}")
        # They are held as bytes, which only this operator cannot tell from 4 bits.
        narrow = {x.name: x.data_type for x in self._graph.initializer if x.data_type in FOUR_BITS}
        others = (node for node in _with_nested(self._graph.node) if node.op_type != "DequantizeLinear")
        for name in chain(*(node.input for node in others), (x.name for x in self._graph.output)) if narrow else ():
            if name in narrow:
                raise ContentError(f"{name!r:.100} has 4 bits, and such a tensor can only go to DequantizeLinear")
        if self._graph.sparse_initializer:
            raise ContentError("the model has sparse initializers, which are not supported; save them as dense ones")

    def _run(
        self, nodes: Sequence[NodeProto], scope: _Scope, outputs: Sequence[str], ranks: Mapping[str, int] | None = None
    ) -> list[Placeholder]:
        """`ranks` are those that the model declares for its own outputs."""
        for at, node in enumerate(nodes := _in_order(nodes)):
            self._nodes_read += 1
            if self._nodes_read > MOST_NODES:
                raise too_many_nodes()
            if self._nodes_read % 64 == 0:
                self._progress.report("nodes", self._nodes_read, len(self._graph.node))
            try:
                results = self._results_of(node, scope)
            except UndecidedError as undecided:
                if not is_in_scope(self._ops, undecided.condition):
                    raise ContentError(f"{_node_text(node)}: a number of axes depends on what it computes") from None
                rest = partial(self._run_in_a_fork, nodes[at:], scope, outputs, ranks)
                return list(in_both_cases(self._ops, undecided.condition, rest, ranks is not None))
            except ShunterError as error:
                raise type(error)(f"{_node_text(node)}: {error}") from None
            except _MALFORMED as error:
                raise ContentError(
                    f"{_node_text(node)}: its inputs or attributes are not what it takes ({error!s:.200})"
                ) from error
            if any(node.output[len(results) :]):
                raise ContentError(f"{_node_text(node)}: it has {len(node.output)} outputs, and gives {len(results)}")
            scope.values.update((name, x) for name, x in zip(node.output, results, strict=False) if name)
        return [_find(scope, name) for name in outputs]

    def _run_in_a_fork(
        self, nodes: Sequence[NodeProto], scope: _Scope, outputs: Sequence[str], ranks: Mapping[str, int] | None
    ) -> list[Placeholder]:
        results = self._run(nodes, replace(scope, values=ChainMap({}, scope.values)), outputs, ranks)
        for name, x in zip(outputs, results, strict=True):
            if ranks and x.ndim > ranks.get(name, x.ndim):
                raise ContentError(f"the output {name!r:.80} has {x.ndim} axes, and the model declares {ranks[name]}")
        return results

    def _results_of(self, node: NodeProto, scope: _Scope) -> Sequence[Any]:
        inputs = [_find(scope, name) if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {}
        for each in node.attribute:
            if not each.ref_attr_name:
                attributes[each.name] = each
            elif each.ref_attr_name in scope.attributes:
                attributes[each.name] = scope.attributes[each.ref_attr_name]
        function = self._functions.get((node.domain, node.op_type, node.overload)) if self._functions else None
        if function:
            return self._call(function, inputs, attributes, scope, node)
        takes_steps = node.op_type in _OF_SEVERAL_STEPS or _full_name(node.domain, node.op_type) not in OPERATORS
        if not takes_steps or {x.dtype for x in inputs if x and x.dtype.kind == "f"} != {FLOAT16}:
            return self._standard_results(node, inputs, attributes, scope)
        results = self._standard_results(node, _with_dtype(inputs, FLOAT16, FLOAT32), attributes, scope)
        return _with_dtype(results, FLOAT32, FLOAT16)

    def _standard_results(
        self,
        node: NodeProto,
        inputs: Sequence[Placeholder | None],
        attributes: Mapping[str, AttributeProto],
        scope: _Scope,
    ) -> Sequence[Any]:
        if (kind := _full_name(node.domain, node.op_type)) not in OPERATORS:
            return self._call(_body_of(node, inputs, attributes, scope.opset), inputs, attributes, scope, node)
        ops = self._ops
        ops.opset, ops.output_count, ops.stem = scope.opset, len(node.output), node.name or node.op_type
        results = OPERATORS[kind](ops, *inputs, **{name: self._value(x, scope) for name, x in attributes.items()})
        return results if isinstance(results, tuple | list) else [results]

    def _call(
        self,
        function: FunctionProto,
        inputs: Sequence[Placeholder | None],
        attributes: Mapping[str, AttributeProto],
        scope: _Scope,
        node: NodeProto,
    ) -> list[Any]:
        if scope.depth == _DEEPEST_FUNCTION:
            raise LimitError(f"functions nest at most {_DEEPEST_FUNCTION} deep, and cannot call themselves")
        values: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        defaults = {x.name: x for x in function.attribute_proto}
        inner = _Scope(
            values, _opset_of(function.opset_import, scope.opset), {**defaults, **attributes}, scope.depth + 1
        )
        wanted = [name for name, used in zip(function.output, node.output, strict=False) if used]
        results = dict(zip(wanted, self._run(function.node, inner, wanted), strict=True))
        return [results.get(name) for name in function.output]

    def _value(self, attribute: AttributeProto, scope: _Scope) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return self._file.array(attribute.t)
        if attribute.type == AttributeProto.GRAPH:
            return self._subgraph(attribute.g, scope)
        value = helper.get_attribute_value(attribute)
        if isinstance(value, list):
            return tuple(x.decode() if isinstance(x, bytes) else x for x in value)
        return value.decode() if isinstance(value, bytes) else value

    def _subgraph(self, graph: GraphProto, scope: _Scope) -> Callable[..., list[Placeholder]]:
        constants = {x.name: self._ops.constant(self._file.array(x)) for x in graph.initializer}

        def run(*inputs: Placeholder) -> list[Placeholder]:
            own = constants | dict(zip((x.name for x in graph.input), inputs, strict=True))
            inner = replace(scope, values=ChainMap(own, scope.values))
            return self._run(graph.node, inner, [x.name for x in graph.output])

        return run


def _full_name(domain: str, op_type: str) -> str:
    return op_type if domain in _DEFAULT_DOMAINS else f"{domain}.{op_type}"


def _with_dtype(values: Iterable[Placeholder | None], old: DType, new: DType) -> list[Placeholder | None]:
    return [x.astype(new) if x and x.dtype == old else x for x in values]


def _no_refs(name: str) -> NoReturn:
    raise AssertionError("a model's weights are constants until it has been read")


def _node_text(node: NodeProto) -> str:
    return f"the node {node.name or ''.join(node.output[:1])!r:.100} ({node.op_type!r:.60})".replace("('", "(").replace(
        "')", ")"
    )


def _find(scope: _Scope, name: str) -> Placeholder:
    try:
        return scope.values[name]
    except KeyError:
        raise ContentError(f"{name!r:.100} is neither an input, nor an initializer, nor a node's output") from None


def _opset_of(imports: Iterable[Any], otherwise: int) -> int:
    return next((each.version for each in imports if each.domain in _DEFAULT_DOMAINS), otherwise)


def _declared(x: ValueInfoProto) -> dict[str, Any]:
    if not x.type.HasField("tensor_type"):
        raise ContentError(f"it is of a {x.type.WhichOneof('value') or 'missing type'}, and only tensors are supported")
    dtype, kind = dtype_of(x.type.tensor_type.elem_type), x.type.tensor_type
    if not kind.HasField("shape"):
        raise ContentError("it has no shape; give it one, in which sizes may be names")
    shape: list[int | str] = []
    for dim in kind.shape.dim:
        if dim.dim_param.strip("? ") and dim.dim_param not in ("None", "-1"):
            is_plain = dim.dim_param.isascii() and dim.dim_param.isidentifier()
            shape.append(dim.dim_param if is_plain else size_name(dim.dim_param, 0)[:150])
        else:
            shape.append(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else -1)
    return {"dtype": dtype, "shape": shape}


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    may_have = node.op_type in _WITH_SUBGRAPHS or node.domain
    return [x.g for x in node.attribute if x.type == AttributeProto.GRAPH] if may_have else []


def _names_read(node: NodeProto) -> Iterable[str]:
    if not (graphs := _subgraphs(node)):
        return list(node.input)
    return [
        *node.input,
        *(x for graph in graphs for each in graph.node for x in _names_read(each)),
        *(x.name for graph in graphs for x in graph.output),
    ]


def _with_nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _with_nested(graph.node)


def _in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """ONNX wants each node after those that it reads, but some tools do not keep to that."""
    nodes = list(nodes)
    makers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, at) != at:
                raise ContentError(f"{name!r:.100} is the output of two nodes")
    before = [{makers[x] for x in _names_read(node) if x in makers} for node in nodes]
    if all(max(earlier, default=-1) < at for at, earlier in enumerate(before)):
        return nodes
    try:
        return [nodes[at] for at in graphlib.TopologicalSorter(dict(enumerate(before))).static_order()]
    except graphlib.CycleError as error:
        raise ContentError(f"the model has a cycle, through {_node_text(nodes[error.args[1][0]])}") from None


def _has_a_body(name: str, opset: int) -> bool:
    if name in _WITHOUT_A_USABLE_BODY or not name.isascii() or not defs.has(name, opset):
        return False
    schema: Any = defs.get_schema(name, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)


def _body_of(
    node: NodeProto, inputs: Sequence[Placeholder | None], attributes: Mapping[str, AttributeProto], opset: int
) -> FunctionProto:
    """The function by which the standard defines the node's operator, with its attributes' defaults."""
    if not _has_a_body(node.op_type, opset):
        raise ContentError("Shunter lacks this operator")
    schema: Any = defs.get_schema(node.op_type, opset)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        given = helper.make_node(
            node.op_type, [name if x else "" for name, x in zip(node.input, inputs, strict=False)], node.output
        )
        for name, attribute in attributes.items():
            given.attribute.append(attribute)
            given.attribute[-1].name = name
        types = [_type_text(x) if x else b"" for x in inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(version, given.SerializeToString(), types)
        except Exception as error:  # The library's own kinds are not public.
            raise ContentError(f"its inputs or attributes are not what it takes ({error!s:.200})") from None
    else:
        text = schema.get_function_with_opset_version(version)
    if not text:
        raise ContentError("its inputs or attributes are not what it takes")
    function: FunctionProto = FunctionProto.FromString(text)
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.type)
    return function


def _type_text(x: Placeholder) -> bytes:
    shape = [str(size) if isinstance(size, Size) else size for size in x.shape]
    text: bytes = helper.make_tensor_type_proto(NUMBERS[x.dtype], shape).SerializeToString()
    return text
