"""A pipeline from its JSON, or from the file that it saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shunter._errors import ArgumentError, suggest
from shunter._execution.plans import Plans
from shunter._execution.tensors import own_weights
from shunter._formats import read, read_path
from shunter._graph.json_form import read_graph
from shunter._graph.types import TensorType
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter._pipeline.captures import Captures
from shunter._pipeline.saved import split_saved
from shunter._pipeline.tracing import type_of

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


def read_pipeline(engine: Engine, path: Any, text: bytes | None, tensors: Mapping[str, Any]) -> Linked:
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
