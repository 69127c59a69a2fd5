"""A stored pipeline, described as a model."""

from collections.abc import Mapping
from typing import Any

from shunter import ShunterError
from shunter._graph.builder import GraphBuilder
from shunter._graph.types import TensorType
from shunter._pipeline.tracing import type_of
from shunter._sizes import Size
from shunter.serving.pipelines import StoredPipeline
from shunter_service.http.v2.datatypes import NAMES
from shunter_service.store import Snapshot

PLATFORM = "shunter"
VERSION = "1"  # A pipeline is replaced, so there is only ever one.


def model_metadata(snapshot: Snapshot, name: str) -> dict[str, Any]:
    pipeline = snapshot.find_pipeline(name)
    inputs, outputs = _described(pipeline.graph.inputs), _described(_present_outputs(pipeline, snapshot))
    return {"name": name, "versions": [VERSION], "platform": PLATFORM, "inputs": inputs, "outputs": outputs}


def model_config(snapshot: Snapshot, name: str) -> dict[str, Any]:
    """As Triton has it. A max_batch_size of 0 says that `dims` is the whole shape."""
    metadata = model_metadata(snapshot, name)
    tensors = {
        role: [
            {"name": x["name"], "data_type": f"TYPE_{x['datatype']}", "dims": x["shape"]} for x in metadata[f"{role}s"]
        ]
        for role in ("input", "output")
    }
    return {"name": name, "platform": PLATFORM, "backend": PLATFORM, "max_batch_size": 0, **tensors}


def why_not_ready(snapshot: Snapshot, name: str) -> str:
    """Of a pipeline that is stored. Empty if it is ready."""
    if name not in snapshot.pipelines:
        return snapshot.pipelines_not_loaded[name]
    absent = [ref for ref in snapshot.pipelines[name].resident_refs if ref not in snapshot.residents]
    return f"the resident tensor {absent[0]!r} is not loaded" if absent else ""


def index(snapshot: Snapshot, only_ready: bool) -> list[dict[str, str]]:
    snapshot.check_loaded()
    reasons = {name: why_not_ready(snapshot, name) for name in {*snapshot.pipelines, *snapshot.pipelines_not_loaded}}
    return [
        {"name": name, "version": VERSION, "state": "UNAVAILABLE" if reason else "READY", "reason": reason}
        for name, reason in sorted(reasons.items())
        if not (reason and only_ready)
    ]


def _described(types: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": NAMES[x.dtype], "shape": [-1 if isinstance(n, Size) else n for n in x.shape]}
        for name, x in types.items()
    ]


def _present_outputs(pipeline: StoredPipeline, snapshot: Snapshot) -> Mapping[str, TensorType]:
    """Its resident tensors may have grown, or been replaced, since it was stored."""
    graph = pipeline.graph
    if not pipeline.resident_refs or graph.first_cut:
        return graph.outputs

    def ref_type(name: str) -> TensorType:
        if name in pipeline.weights:
            return type_of(pipeline.weights[name])
        return TensorType(snapshot.find(name).dtype, snapshot.find(name).shape)

    builder = GraphBuilder(ref_type)
    try:
        for name, declared in graph.inputs.items():
            builder.add_input(name, {"dtype": declared.dtype, "shape": declared.shape})
        for name, default in graph.sizes.items():
            builder.add_size(name, default)
        for step in graph.steps:
            builder.add_step(step.op, step.keywords, step.out, step.backend)
        return builder.finish(list(graph.outputs)).outputs
    except ShunterError:  # They no longer fit, which a run will say.
        return graph.outputs
