"""A pipeline that was read from JSON, from a saved file or from an ONNX model."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from shunter._errors import ArgumentError, suggest
from shunter._execution.plans import Plans
from shunter._execution.recording import recorder
from shunter._execution.tensors import new_weights, own_weights
from shunter._formats import read, read_path
from shunter._graph.builder import naming
from shunter._graph.json_form import read_graph
from shunter._graph.types import TensorType
from shunter._native import Handle
from shunter._onnx import is_onnx, is_onnx_file, read_model
from shunter._pipeline import Linked, Pipeline
from shunter._pipeline.captures import Captures
from shunter._pipeline.inlining import inline
from shunter._pipeline.inputs import declared_inputs
from shunter._pipeline.saved import split_saved
from shunter._pipeline.tracing import Trace, type_of

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class LoadedPipeline(Pipeline):
    """Takes its inputs by name, and gives a dict of its outputs."""

    _keeps_refs = True

    def __init__(self, engine: Engine, source: Any, tensors: Mapping[str, Any]) -> None:
        super().__init__(engine)
        text = json_text(source)
        with naming(os.fspath(source)) if text is None and isinstance(source, str | os.PathLike) else nullcontext():
            if is_onnx(text) if text is not None else isinstance(source, str | os.PathLike) and is_onnx_file(source):
                self._linked, self._keeps_refs = _from_onnx(engine, text or source, tensors), False
            else:
                self._linked = _from_our_own(engine, source, text, tensors)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, Any]:
        linked = self._linked
        if trace := recorder.get():
            results = inline(cast(Trace, trace), linked, inputs, named_inputs)
        else:
            linked, tensors = self._prepare(inputs, named_inputs)
            results = linked.run(tensors)
        return dict(zip(linked.plans.graph.outputs, results, strict=True))

    def _prepare(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Linked, list[Handle]]:
        linked, keywords = self._latest().taking_sizes(keywords)
        return linked, declared_inputs(self._engine, linked, args, keywords)

    def _latest(self) -> Linked:
        return self._linked.refreshed()


def _from_onnx(engine: Engine, source: Any, tensors: Mapping[str, Any]) -> Linked:
    if tensors:
        raise ArgumentError("an ONNX model has its own weights, and takes no tensors")
    graph, weights = read_model(source, partial(new_weights, engine), max_bytes=engine.hardware.host.pool.limit)
    return Linked(Plans(engine, graph), [weights[name] for name in graph.refs])


def _from_our_own(engine: Engine, path: Any, text: bytes | None, tensors: Mapping[str, Any]) -> Linked:
    limit, held = engine.hardware.host.pool.limit, dict[str, Handle]()
    captures = Captures(engine, guarded=False)

    def ref_type(name: str) -> TensorType:
        if name not in tensors and name not in weights:
            hint = suggest(name, map(str, tensors)) if tensors else "give it in tensors"
            raise ArgumentError(f"there is no tensor for the ref {name!r:.80}; {hint:.300}")
        held[name] = captures.tensor_for(tensors[name]) if name in tensors else own_weights(engine, weights[name])
        return type_of(held[name])

    data = read_path(path, max_bytes=limit) if text is None else memoryview(text)
    document, weights = split_saved(read(data, max_bytes=limit, hint="application/json"))
    plans = Plans(engine, read_graph(document, ref_type, limit))
    refs = [held[name] for name in plans.graph.refs]
    for at in plans.written:
        if at >= len(plans.graph.inputs):
            refs[at - len(plans.graph.inputs)]._storage.is_owned = False
    return Linked(plans, refs, captures.copies_among(refs))


def json_text(source: Any) -> bytes | None:
    """None if it is a path."""
    if isinstance(source, Mapping):
        try:
            return json.dumps(source, default=_plain).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentError(f"load_pipeline: the dict is not JSON: {error}") from None
    if isinstance(source, str) and source.lstrip("\ufeff \t\r\n").startswith("{"):
        return source.encode(errors="surrogatepass")
    return bytes(source) if isinstance(source, bytes | bytearray) else None


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return (
        {"shape": value.shape, "dtype": value.dtype.name, "data": value.reshape(-1).tolist()}
        if value.shape
        else value.item()
    )
