"""A pipeline that was read from JSON, from a saved file or from an ONNX model."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from shunter._errors import ArgumentError
from shunter._execution.plans import Plans
from shunter._execution.recording import recorder
from shunter._execution.tensors import new_weights
from shunter._graph.builder import naming
from shunter._native import Handle
from shunter._onnx import is_onnx, is_onnx_file, read_model
from shunter._pipeline import Linked, Pipeline
from shunter._pipeline.inputs import declared_inputs

if TYPE_CHECKING:
    from shunter._execution.engine import Engine
    from shunter._pipeline.tracing import Trace


class LoadedPipeline(Pipeline):
    """Takes its inputs by name, and gives a dict of its outputs."""

    _keeps_refs = True

    def __init__(self, engine: Engine, source: Any, tensors: Mapping[str, Any]) -> None:
        super().__init__(engine)
        text = json_text(source)
        with naming(os.fspath(source)) if text is None and isinstance(source, str | os.PathLike) else nullcontext():
            if is_onnx(text) if text is not None else isinstance(source, str | os.PathLike) and is_onnx_file(source):
                if tensors:
                    raise ArgumentError("an ONNX model has its own weights, and takes no tensors")
                self._linked, self._keeps_refs = linked_model(engine, text or source), False
            else:
                from shunter._pipeline.reading import read_pipeline

                self._linked = read_pipeline(engine, source, text, tensors)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, Any]:
        linked = self._linked
        if trace := recorder.get():
            from shunter._pipeline.inlining import inline

            results = inline(cast("Trace", trace), linked, inputs, named_inputs)
        else:
            linked, tensors = self._prepare(inputs, named_inputs)
            results = linked.run(tensors)
        return dict(zip(linked.plans.graph.outputs, results, strict=True))

    def _prepare(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Linked, list[Handle]]:
        linked, keywords = self._latest().taking_sizes(keywords)
        return linked, declared_inputs(self._engine, linked, args, keywords)

    def _latest(self) -> Linked:
        return self._linked.refreshed()


def linked_model(engine: Engine, source: Any, beside: Mapping[str, Any] | None = None) -> Linked:
    """From an ONNX file's path or bytes."""
    limit = engine.hardware.host.pool.limit
    graph, weights = read_model(source, partial(new_weights, engine), max_bytes=limit, beside=beside)
    return Linked(Plans(engine, graph), [weights[name] for name in graph.refs])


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
