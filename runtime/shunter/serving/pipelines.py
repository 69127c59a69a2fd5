"""A pipeline that a service stores, and a request's tensors as its inputs."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from shunter import ArgumentError, DTypeError, Runtime, ShapeError, ShunterError, Tensor
from shunter._dtypes import INT8, Array, Shape
from shunter._execution.tensors import own_weights
from shunter._formats import MEDIA_TYPES, Document, JsonValue, TextTensor, read, read_path
from shunter._formats.arrays import Bytes
from shunter._formats.safetensors import read_safetensors, write_safetensors
from shunter._graph import Graph, with_nested
from shunter._graph.aliasing import refuse_written_sources
from shunter._graph.builder import naming
from shunter._graph.json_form import read_signature, write_graph
from shunter._graph.types import TensorType, parse_type
from shunter._native import Handle
from shunter._onnx import is_onnx_file
from shunter._pipeline.inputs import as_tensor, in_order
from shunter._pipeline.loaded import linked_model
from shunter._pipeline.saved import split_saved
from shunter.serving.calls import Operand, memory_limit
from shunter.serving.fitting import Fitted, Typed, check_single_rows, fit, no_pipeline

_WEIGHT = "weights."


@dataclass(slots=True)
class _Latest:
    """What a pipeline was last fitted to, and the outcome."""

    types: Mapping[str, TensorType] = field(default_factory=dict)
    inner: Mapping[str, Fitted] = field(default_factory=dict)
    fitted: Fitted | None = None
    error: str = ""
    lock: threading.Lock = field(default_factory=threading.Lock)
    run: tuple[Sequence[Shape], tuple[int, ...]] | None = None  # the shapes of its inputs, and its sizes


@dataclass(frozen=True, slots=True)
class StoredPipeline:
    """`source` is its JSON as it was sent, in bytes that count toward the memory limit. Refs that are not among its
    `weights` name resident tensors, and `checked_types` are those that they had when it was stored. It runs the
    pipelines in `inner` as steps. `version` is the id of its file, once it has one.

    Of `graph`, only the inputs, sizes and outputs' names hold for good. `fitted` gives the rest.
    """

    runtime: Runtime
    source: Tensor
    weights: Mapping[str, Handle]
    checked_types: Mapping[str, TensorType]
    inner: Sequence[str]
    graph: Graph
    latest: _Latest
    version: str = ""

    @classmethod
    def read(
        cls,
        runtime: Runtime,
        document: Document,
        find_resident: Callable[[str], Typed],
        find_pipeline: Callable[[str], Fitted] = no_pipeline,
    ) -> "StoredPipeline":
        pipeline = cls._build(runtime, *split_saved(document), find_resident, find_pipeline)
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
    def from_path(
        cls,
        runtime: Runtime,
        path: Path,
        find_resident: Callable[[str], Typed],
        find_pipeline: Callable[[str], Fitted] = no_pipeline,
    ) -> "StoredPipeline":
        limit = memory_limit(runtime)
        data = None if is_onnx_file(path) else read_path(path, max_bytes=limit)
        with naming(str(path)):
            if data is None:
                return cls.from_onnx(runtime, path)
            return cls.read(
                runtime, read(data, max_bytes=limit, hint=MEDIA_TYPES["json"]), find_resident, find_pipeline
            )

    @classmethod
    def from_file(cls, runtime: Runtime, data: memoryview) -> "StoredPipeline":
        """It loads whatever has become of its resident tensors, inner pipelines and backends."""
        arrays, _ = read_safetensors(data, max_bytes=len(data))
        types = {name: parse_type(name, x) for name, x in json.loads(arrays.pop("refs").tobytes()).items()}
        inner = json.loads(arrays.pop("pipelines").tobytes()) if "pipelines" in arrays else []
        source = arrays.pop("source")
        text, given = JsonValue.parse(source.tobytes()), {name.removeprefix(_WEIGHT): x for name, x in arrays.items()}
        if not inner:
            return cls._build(runtime, text, given, types.__getitem__)
        return cls(runtime, runtime.tensor(source), {}, types, inner, read_signature(text), _Latest())

    def to_file(self) -> Iterator[Bytes]:
        memory = self.runtime._engine.memory
        types = {name: {"dtype": x.dtype.name, "shape": x.shape} for name, x in self.checked_types.items()}
        lists = {"refs": types} | ({"pipelines": self.inner} if self.inner else {})
        arrays = {name: np.frombuffer(json.dumps(x).encode(), INT8) for name, x in lists.items()}
        weights = {_WEIGHT + name: memory.read(x) for name, x in self.weights.items()}
        return write_safetensors({"source": self.source.numpy(), **arrays, **weights}, None)

    @classmethod
    def _build(
        cls,
        runtime: Runtime,
        text: JsonValue,
        arrays: Mapping[str, Array | Handle],
        find_resident: Callable[[str], Typed],
        find_pipeline: Callable[[str], Fitted] = no_pipeline,
    ) -> "StoredPipeline":
        weights, types, inner = dict[str, Handle](), dict[str, TensorType](), dict[str, Fitted]()

        def find_ref(name: str) -> Handle | TensorType:
            if name not in arrays:
                resident = find_resident(name)
                return types.setdefault(name, TensorType(resident.dtype, resident.shape))
            # Not a view of the file, since a storage moves to a device as a whole.
            weights[name] = x if isinstance(x := arrays[name], Handle) else own_weights(runtime._engine, x)
            return weights[name]

        def find_inner(name: str) -> Fitted:
            if arrays:  # Their names could be those of the inner one's refs.
                raise ArgumentError("a file with weights cannot run another pipeline; send JSON")
            return inner.setdefault(name, find_pipeline(name))

        fitted = fit(runtime, text, find_ref, find_inner, types)
        source, latest = runtime.tensor(np.frombuffer(text.text, INT8)), _Latest(fitted.resident_types, inner, fitted)
        return cls(runtime, source, weights, types, list(inner), fitted.plans.graph, latest)

    def fitted(self, find_resident: Callable[[str], Typed], find_pipeline: Callable[[str], Fitted]) -> Fitted:
        """For the resident tensors and inner pipelines as they are now, or ShapeError."""
        residents = {name: find_resident(name) for name in self.checked_types}
        types = {name: TensorType(x.dtype, x.shape) for name, x in residents.items()}
        inner, latest = {name: find_pipeline(name) for name in self.inner}, self.latest
        types |= {name: x for each in inner.values() for name, x in each.resident_types.items()}
        with latest.lock:
            if (latest.types, latest.inner) != (types, inner):
                try:
                    latest.fitted = self._fit_again(types, inner)
                except ShunterError as error:
                    latest.fitted, latest.error = None, self._why_misfit(error, types, inner)
                latest.types, latest.inner = types, inner
            if not latest.fitted:
                raise ShapeError(latest.error)
            return latest.fitted

    def _fit_again(self, types: Mapping[str, TensorType], inner: Mapping[str, Fitted]) -> Fitted:
        latest, text = self.latest, JsonValue.parse(self.source.numpy().tobytes())

        def fit_to(types: Mapping[str, TensorType], inner: Mapping[str, Fitted] = inner) -> Fitted:
            refs: dict[str, Handle | TensorType] = {**types, **self.weights}
            return fit(self.runtime, text, refs.__getitem__, inner.__getitem__, self.checked_types)

        fitted = None
        # A table grows often, and to check an encoder's steps again would take many times as long as to run them.
        if latest.fitted and inner and inner == latest.inner:
            with suppress(ShunterError):
                stand_ins = {name: x.stand_in() for name, x in inner.items()}
                if (now := fit_to(types, stand_ins)).has_the_steps_of(fit_to(latest.types, stand_ins)):
                    fitted = replace(latest.fitted, outputs=now.outputs, resident_types=now.resident_types)
        fitted = fitted or fit_to(types).with_plans_of(latest.fitted)
        check_single_rows(fitted, fit_to)
        return fitted

    def _why_misfit(self, error: ShunterError, types: Mapping[str, TensorType], inner: Mapping[str, Fitted]) -> str:
        parts = [f"the resident tensors are {', '.join(f'{name} {x}' for name, x in types.items()):.1000}"]
        steps = [f"it runs {' and '.join(inner):.300}"] if inner else []
        return "; ".join([str(error), *(parts if types else []), *steps])

    def note_run(self, inputs: Sequence[Handle], sizes: tuple[int, ...]) -> None:
        self.latest.run = [x._layout.shape for x in inputs], sizes

    @property
    def weight_bytes(self) -> int:
        return sum(weight._layout.nbytes for weight in self.weights.values())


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
