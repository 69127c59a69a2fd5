"""One pipeline on tensors that came from files or a request, for the service and the command line alike."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np

from shunter import DTypeError, Runtime, Tensor
from shunter._dtypes import INT8, Array, DType
from shunter._execution.plans import Plans
from shunter._execution.tensors import own_weights
from shunter._formats import MEDIA_TYPES, Document, JsonValue, TextTensor, read, read_path
from shunter._formats.arrays import Bytes
from shunter._formats.safetensors import read_safetensors, write_safetensors
from shunter._graph import Graph, with_nested
from shunter._graph.aliasing import refuse_written_sources
from shunter._graph.builder import naming
from shunter._graph.json_form import read_graph, write_graph
from shunter._graph.types import TensorType, parse_type
from shunter._native import Handle
from shunter._onnx import is_onnx_file
from shunter._pipeline import Linked
from shunter._pipeline.inputs import as_tensor, in_order
from shunter._pipeline.loaded import linked_model
from shunter._pipeline.saved import split_saved
from shunter._pipeline.tracing import type_of
from shunter.serving.calls import Operand, memory_limit

FindTensor = Callable[[str], Handle]
_WEIGHT = "weights."


class Typed(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True, slots=True)
class StoredPipeline:
    """`source` is its JSON as it was sent, in bytes that count toward the memory limit. Refs that are not among its
    `weights` name resident tensors, and `checked_types` are those that they had when it was stored. `version` is
    the id of its file, once it has one.
    """

    source: Tensor
    weights: Mapping[str, Handle]
    checked_types: Mapping[str, TensorType]
    plans: Plans
    version: str = ""

    @classmethod
    def read(cls, runtime: Runtime, document: Document, find_resident: Callable[[str], Typed]) -> "StoredPipeline":
        pipeline = cls._build(runtime, *split_saved(document), find_resident)
        refuse_written_sources(pipeline.graph, "the service")
        for selector in {step.backend for step in with_nested(pipeline.graph.steps) if step.backend}:
            runtime._engine.dispatcher.select(selector)
        return pipeline

    @classmethod
    def from_onnx(
        cls, runtime: Runtime, source: Path | Bytes, beside: Mapping[str, Bytes] | None = None
    ) -> "StoredPipeline":
        """It is built from its JSON, as it will be after a restart, which then needs no onnx package."""
        linked = linked_model(runtime._engine, source, beside)
        text = JsonValue.parse(write_graph(linked.plans.graph, {}).encode())
        return cls._build(runtime, text, linked.tensors, _no_resident)

    @classmethod
    def from_path(cls, runtime: Runtime, path: Path, find_resident: Callable[[str], Typed]) -> "StoredPipeline":
        limit = memory_limit(runtime)
        data = None if is_onnx_file(path) else read_path(path, max_bytes=limit)
        with naming(str(path)):
            if data is None:
                return cls.from_onnx(runtime, path)
            return cls.read(runtime, read(data, max_bytes=limit, hint=MEDIA_TYPES["json"]), find_resident)

    @classmethod
    def from_file(cls, runtime: Runtime, data: memoryview) -> "StoredPipeline":
        """It loads whatever has become of its resident tensors and backends, which each run checks."""
        arrays, _ = read_safetensors(data, max_bytes=len(data))
        types = json.loads(arrays.pop("refs").tobytes())
        text = JsonValue.parse(arrays.pop("source").tobytes())
        weights = {name.removeprefix(_WEIGHT): array for name, array in arrays.items()}
        return cls._build(runtime, text, weights, lambda name: parse_type(name, types[name]))

    def to_file(self) -> Iterator[Bytes]:
        memory = self.plans.engine.memory
        types = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in self.checked_types.items()}
        arrays = {"source": self.source.numpy(), "refs": np.frombuffer(json.dumps(types).encode(), INT8)}
        return write_safetensors(arrays | {_WEIGHT + name: memory.read(x) for name, x in self.weights.items()}, None)

    @classmethod
    def _build(
        cls,
        runtime: Runtime,
        text: JsonValue,
        arrays: Mapping[str, Array | Handle],
        find_resident: Callable[[str], Typed],
    ) -> "StoredPipeline":
        engine, weights, types = runtime._engine, dict[str, Handle](), dict[str, TensorType]()

        def ref_type(name: str) -> TensorType:
            if name not in arrays:
                resident = find_resident(name)
                return types.setdefault(name, TensorType(resident.dtype, resident.shape))
            # Not a view of the file, since a storage moves to a device as a whole.
            weights[name] = x if isinstance(x := arrays[name], Handle) else own_weights(engine, x)
            return type_of(weights[name])

        graph = read_graph(text, ref_type, memory_limit(runtime))
        return cls(runtime.tensor(np.frombuffer(text._source, INT8)), weights, types, Plans(engine, graph))

    @property
    def graph(self) -> Graph:
        return self.plans.graph

    @property
    def resident_refs(self) -> list[str]:
        return [name for name in self.graph.refs if name not in self.weights]

    def link(self, find_resident: FindTensor) -> Linked:
        refs = [self.weights[name] if name in self.weights else find_resident(name) for name in self.graph.refs]
        return Linked(self.plans, refs)

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": {
                name: {"dtype": x.dtype.name, "shape": x.shape_in_json()} for name, x in self.graph.inputs.items()
            },
            **({"sizes": self.graph.sizes} if self.graph.sizes else {}),
            "outputs": list(self.graph.outputs),
            "steps": self.graph.step_count,
            "refs": self.resident_refs,
            "bytes": sum(weight._layout.nbytes for weight in self.weights.values()),
        }


def _no_resident(name: str) -> NoReturn:
    raise AssertionError("a model has all of its weights")


def named_inputs(graph: Graph, arrays: Mapping[str, Array]) -> Iterable[tuple[str, Array]]:
    """The arrays of an npz or safetensors file."""
    by_position = {f"arr_{position}": name for position, name in enumerate(graph.inputs)}  # as savez names them
    return ((name if name in graph.inputs else by_position.get(name, name), array) for name, array in arrays.items())


def parse_inputs(runtime: Runtime, graph: Graph, given: Mapping[str, Operand], input_dtype: object) -> list[Handle]:
    """The inputs in the graph's order, and in their declared dtypes."""
    tensors = []
    for (name, declared), x in zip(graph.inputs.items(), in_order(graph.inputs, (), given), strict=True):
        with naming(f"input {name!r}"):
            if not isinstance(x, Handle | np.ndarray | TextTensor):  # It is sharded, and stays where it is.
                if x.dtype != declared.dtype:
                    raise DTypeError(f"it is {x.dtype} and sharded, and the pipeline takes {declared.dtype}")
                tensors.append(x)
                continue
            value = _parse_text(x, declared, input_dtype, memory_limit(runtime)) if isinstance(x, TextTensor) else x
            tensors.append(as_tensor(runtime._engine, value, declared.dtype))
    return tensors


def _parse_text(text: TextTensor, declared: TensorType, input_dtype: object, max_bytes: int) -> Array:
    try:
        array = text.to_array(declared.dtype, max_bytes=max_bytes, input_dtype=input_dtype)
    except DTypeError as error:
        raise DTypeError(f"{error}; but the pipeline takes none wider than {declared.dtype}") from None
    if input_dtype is not None and text.declared_dtype is None and not np.can_cast(array.dtype, declared.dtype):
        raise DTypeError(f"input_dtype is {array.dtype}, but the pipeline takes {declared.dtype}; leave it out")
    if text.is_csv and len(declared.shape) == 1 and 1 in array.shape:
        return array.reshape(-1)
    return array.reshape(()) if text.is_csv and not declared.shape and array.size == 1 else array
