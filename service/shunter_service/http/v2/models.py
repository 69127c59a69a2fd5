"""A stored pipeline, described as a model."""

from collections.abc import Mapping
from typing import Any

from shunter.serving import TensorType
from shunter_service.http.v2.datatypes import NAMES
from shunter_service.store import Snapshot

PLATFORM = "shunter"
VERSION = "1"  # A pipeline is replaced, so there is only ever one.


def model_metadata(snapshot: Snapshot, name: str) -> dict[str, Any]:
    pipeline = snapshot.find_pipeline(name)
    inputs, outputs = _described(pipeline.graph.inputs), _described(_present_outputs(snapshot, name))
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


def index(snapshot: Snapshot, only_ready: bool) -> list[dict[str, str]]:
    snapshot.check_loaded()
    reasons = {name: snapshot.why_not_ready(name) for name in {*snapshot.pipelines, *snapshot.pipelines_not_loaded}}
    return [
        {"name": name, "version": VERSION, "state": "UNAVAILABLE" if reason else "READY", "reason": reason}
        for name, reason in sorted(reasons.items())
        if not (reason and only_ready)
    ]


def _described(types: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    return [{"name": name, "datatype": NAMES[x.dtype], "shape": x.fixed_shape} for name, x in types.items()]


def _present_outputs(snapshot: Snapshot, name: str) -> Mapping[str, TensorType]:
    """Its resident tensors may have grown, or been replaced, since it was stored."""
    pipeline = snapshot.find_pipeline(name)
    if snapshot.why_not_ready(name) and not pipeline.inner:
        return pipeline.graph.outputs
    return snapshot.fitted(name).outputs
