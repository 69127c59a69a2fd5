"""Schemathesis against a live service: no answer is a 500, or other than the OpenAPI document says."""

import numpy as np
import pytest
import schemathesis
from hypothesis import Phase, given, settings
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from shunter._formats import MEDIA_TYPES
from shunter._ops import OPS
from shunter_service.http.app import ROUTERS

# 500 is in no operation's list of statuses.
CHECKS = [status_code_conformance, content_type_conformance, response_headers_conformance, response_schema_conformance]
ROUTES = [route for router in ROUTERS for route in router.routes if route.path != "/tensor/{op}"]
ROUTE_LABELS = [f"{method} {route.path}" for route in ROUTES for method in route.methods]
OP_LABELS = [f"POST /tensor/{name}" for name in OPS]


@pytest.fixture(scope="module")
def document(module_service):
    return module_service.get("/openapi.json").json()


@pytest.fixture(scope="module")
def schema(document):
    return schemathesis.openapi.from_dict(document)


@pytest.fixture
def check(module_service, document, schema):
    """Sends a case, to a service that has the tensor and the pipeline of the examples."""
    example = document["paths"]["/pipelines/{name}"]["put"]["requestBody"]["content"]["application/json"]["example"]
    module_service.put("/tensors/docs", json=np.eye(2).tolist()).raise_for_status()
    module_service.put("/pipelines/classify", json=example).raise_for_status()
    return lambda case: case.call_and_validate(str(module_service.base_url), checks=CHECKS, allow_redirects=False)


def operation_of(schema, label):
    method, path = label.split()
    return schema[path][method]


def test_the_document_is_valid_openapi(schema, document):
    schema.validate()
    names = [operation["operationId"] for methods in document["paths"].values() for operation in methods.values()]
    assert len(set(names)) == len(ROUTE_LABELS + OP_LABELS)


@pytest.mark.parametrize("label", ROUTE_LABELS + OP_LABELS[:1])
def test_each_example_succeeds_as_described(schema, check, label):
    operation = operation_of(schema, label)
    described = operation.definition.raw
    fields = {
        "path_parameters": {x["name"]: x.get("example", "1") for x in described["parameters"] if x["in"] == "path"}
    }
    if "requestBody" in described:
        example = described["requestBody"]["content"]["application/json"]["example"]
        fields |= {"body": example, "media_type": "application/json"}
    for accept in [*set(described["responses"]["200"]["content"]) & set(MEDIA_TYPES.values())] or ["*/*"]:
        assert check(operation.Case(**fields, headers={"accept": accept})).status_code == 200


def explore(schema, check, label, examples):
    operation = operation_of(schema, label)
    known = {x["name"]: x["example"] for x in operation.definition.raw["parameters"] if "example" in x}
    modes = list(schemathesis.GenerationMode) if known or "requestBody" in operation.definition.raw else []
    for mode in modes or [schemathesis.GenerationMode.POSITIVE]:

        @settings(max_examples=examples, phases=[Phase.generate])
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            check(case)
            if known or case.query:  # A made-up name or option is refused before the body is looked at.
                case.path_parameters, case.query = (case.path_parameters or {}) | known, {}
                check(case)

        send()


@pytest.mark.parametrize("label", [x for x in ROUTE_LABELS if "{version}" not in x] + ["POST /tensor/topk"])
def test_a_sample_of_generated_requests(schema, check, label):
    explore(schema, check, label, examples=3)


@pytest.mark.slow
@pytest.mark.parametrize("label", ROUTE_LABELS + OP_LABELS)
def test_many_generated_requests(schema, check, label):
    explore(schema, check, label, examples=30)
