"""The table of routes, from which both the app and its docs are made."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic import BaseModel

from shunter_service.http import pipeline_routes, report_routes, snapshot_routes, tensor_routes
from shunter_service.http.answers import Answer
from shunter_service.http.exchange import Exchange
from shunter_service.http.op_routes import post_op
from shunter_service.http.options import CallOptions, PatchOptions, ProfileOptions, ReadingOptions, RowOptions
from shunter_service.http.run_routes import run_pipeline
from shunter_service.http.v2 import routes as v2

OP_PATH = "/tensor/{op}"
PIPELINE_PATH = "/pipelines/{name}"
RUN_PATH = "/pipelines/{name}/run"

_EXAMPLE_PIPELINE = {
    "version": 2,
    "inputs": {"x": {"dtype": "float32", "shape": [-1, 2]}},
    "steps": [
        {"op": "matmul", "a": "x", "b": [[1, 0, -1], [0, 1, 1]], "out": "scores"},
        {"op": "softmax", "x": "scores", "out": "probabilities"},
    ],
    "outputs": ["probabilities"],
}
_EXAMPLE_INFERENCE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}


@dataclass(frozen=True, slots=True)
class Route:
    """`options` are its query parameters, and `example` a JSON body."""

    handler: Callable[[Exchange], Awaitable[Answer]]
    options: type[BaseModel] | None = None
    example: object = None


ROUTES: dict[str, dict[str, Route]] = {
    OP_PATH: {"POST": Route(post_op, CallOptions)},
    "/health": {"GET": Route(report_routes.health)},
    "/ready": {"GET": Route(report_routes.ready)},
    "/tensors/{name}": {
        "PUT": Route(tensor_routes.put_tensor, ReadingOptions, [[1, 2], [3, 4]]),
        "GET": Route(tensor_routes.get_tensor, RowOptions),
        "PATCH": Route(tensor_routes.patch_tensor, PatchOptions, [[5, 6]]),
        "DELETE": Route(tensor_routes.delete_tensor),
    },
    "/tensors": {
        "GET": Route(tensor_routes.list_tensors),
        "PATCH": Route(tensor_routes.patch_tensors, PatchOptions, {"docs": [[7, 8]]}),
    },
    PIPELINE_PATH: {
        "PUT": Route(pipeline_routes.put_pipeline, None, _EXAMPLE_PIPELINE),
        "GET": Route(pipeline_routes.get_pipeline),
        "DELETE": Route(pipeline_routes.delete_pipeline),
    },
    RUN_PATH: {"POST": Route(run_pipeline, CallOptions, {"inputs": {"x": [[1, 2], [3, 4]]}})},
    "/pipelines": {"GET": Route(pipeline_routes.list_pipelines)},
    "/snapshot": {"GET": Route(snapshot_routes.get_snapshot)},
    "/profile": {"GET": Route(report_routes.get_profile, ProfileOptions), "DELETE": Route(report_routes.reset_profile)},
    "/devices": {"GET": Route(report_routes.devices)},
    "/metrics": {"GET": Route(report_routes.metrics)},
    "/tuning": {"GET": Route(report_routes.tuning)},
    "/v2": {"GET": Route(v2.server_metadata)},
    "/v2/health/live": {"GET": Route(v2.server_live)},
    "/v2/health/ready": {"GET": Route(v2.server_ready)},
    "/v2/repository/index": {"POST": Route(v2.repository_index, None, {"ready": True})},
    **{
        f"/v2/models/{{name}}{version}{ending}": methods
        for version in ("", "/versions/{version}")
        for ending, methods in (
            ("/infer", {"POST": Route(v2.infer, None, _EXAMPLE_INFERENCE)}),
            ("", {"GET": Route(v2.model_metadata)}),
            ("/config", {"GET": Route(v2.model_config)}),
            ("/ready", {"GET": Route(v2.model_ready)}),
        )
    },
}
