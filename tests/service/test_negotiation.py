"""Accept, Accept-Encoding and Vary; and what the API's docs offer."""

import pytest

from shunter._ops import OPS
from shunter._ops.base import REQUIRED
from shunter_service.errors import NotAcceptableError
from shunter_service.http.negotiation import accepted_encoding, accepted_format

PIPELINE = {
    "version": 2,
    "inputs": {"x": {"dtype": "float32", "shape": [-1]}},
    "steps": [{"op": "abs", "x": "x", "out": "y"}],
    "outputs": ["y"],
}


@pytest.mark.parametrize(
    ("accept", "format"),
    [
        ("", "json"),
        ("text/*", "csv"),
        ("*/*, text/csv", "csv"),
        ("application/x-npz, application/x-npy", "npz"),
        ("text/csv;q=0.5, application/x-npy;q=0.501", "npy"),
        ("application/json;q=0, */*", "npy"),
        ("*/*, APPLICATION/JSON ; Q=0.000", "npy"),
        ("application/json;q=0.1, */*;q=0.2", "npy"),
        ("application/*;q=0, */*", "csv"),
        ("text/*, text/csv;q=0", "tsv"),
        ("*/*;q=0, text/csv;q=0.001", "csv"),
        ("application/json;charset=utf-8", "json"),
        ("application/json;v=2;q=0, application/json", "json"),
        ("text/csv;charset=utf-8;q=0, text/csv, text/*;q=0.5", "tsv"),
        ('text/html;a="x, text/csv;", application/x-npy;b="1;q=0";q=0.5', "npy"),
        ("text/html, image/gif, *; q=.2, */*; q=.2", "json"),
        ("text/csv;q=nan, application/json;q=0.9", "csv"),
    ],
)
def test_the_most_specific_range_gives_a_format_its_weight(accept, format):
    assert accepted_format(accept) == format


@pytest.mark.parametrize("accept", ["*/*;q=0", "application/json;q=0", "*/*, application/*;q=0, text/*;q=0.0"])
def test_no_format_is_left(accept):
    with pytest.raises(NotAcceptableError):
        accepted_format(accept)


@pytest.mark.parametrize(
    ("header", "coding"),
    [
        ("*", None),
        ("gzip, identity", "gzip"),
        ("x-gzip", "gzip"),
        ("gzip;q=0.5, identity", None),
        ("gzip;q=0.5, *", None),
        ("identity;q=0, *", "gzip"),
        ("identity;q=0, gzip;Q=0, *;q=0.1", "deflate"),
        ("*;q=0, identity", None),
        ("gzip;q=0.0, deflate;q=0", None),
    ],
)
def test_codings_have_weights_too(header, coding):
    assert accepted_encoding(header) == coding


def test_negotiated_answers_say_what_they_vary_by(module_service):
    service, npy = module_service, {"accept": "application/x-npy"}
    tensor, pipeline = service.put("/tensors/t", json=[1]), service.put("/pipelines/p", json=PIPELINE)
    by_accept = [
        *((200, service.post("/tensor/abs", json={"x": [1]}, headers=headers)) for headers in ({}, {}, npy)),
        (200, service.post("/pipelines/p/run", json=[1])),
        *((200, service.request(method, "/tensors/t")) for method in ("GET", "HEAD")),
        (200, service.get("/pipelines/p")),
        (304, service.get("/tensors/t", headers={"if-none-match": tensor.headers["etag"]})),
        (304, service.get("/pipelines/p", headers={"if-none-match": pipeline.headers["etag"]})),
        (
            406,
            service.get(
                "/tensors/t", headers=[("accept", "text/*"), ("accept", "text/csv;q=0, text/tab-separated-values;q=0")]
            ),
        ),
        (422, service.post("/tensor/topk?k=1", json=[1], headers=npy)),
    ]
    inference = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    by_coding = [
        (status, service.post("/v2/models/p/infer", json=inference, headers={"accept-encoding": coding}))
        for status, coding in ((200, "gzip"), (200, ""), (406, "*;q=0"), (406, "br, identity;q=0"))
    ]
    for header, answers in (("Accept", by_accept), ("Accept-Encoding", by_coding)):
        for status, answer in answers:
            assert answer.status_code == status
            assert header in answer.headers.get_list("vary", split_commas=True), answer.url


def test_the_docs_declare_files_and_offer_no_value_for_what_is_optional(module_service, npy):
    paths = module_service.get("/openapi.json").json()["paths"]
    for name, op in OPS.items():
        operation = paths[f"/tensor/{name}"]["post"]
        fields = operation["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
        for option in op.options:
            assert (fields[option.name]["examples"] == [""]) == (option.default is not REQUIRED)
            assert "default" not in fields[option.name]
        assert not any({"default", "example"} & {*each, *each["schema"]} for each in operation["parameters"])
        assert operation["responses"]["200"]["content"]["application/x-npy"]["schema"]["format"] == "binary"


def test_routes_refuse_options_in_the_usual_form(module_service, refused):
    refused(module_service.get("/tensors/t?rwo=1"), 422, "argument", "'rwo'", "'row'")
    refused(module_service.get("/tensors/t?row=-1"), 422, "argument", "row: ", "'-1'")
    refused(module_service.get("/tensors/t?row=0&row=1"), 422, "argument", "twice")
    assert module_service.post("/tensors/t").headers["allow"] == "DELETE, GET, HEAD, PATCH, PUT"
