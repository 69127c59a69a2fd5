"""The index option through each way in, and files that curl has joined into one line."""

import json

import pytest

TABLE = "id,group,a\n7,1,-1.5\n8,2,-2.5\n"
CURL_TYPE = {"content-type": "application/x-www-form-urlencoded"}
LOOKUP = {
    "version": 1,
    "inputs": {"x": {"dtype": "float64", "shape": [-1, 3]}, "index": {"dtype": "int64", "shape": [-1]}},
    "steps": [{"op": "take", "x": "x", "indices": "index", "out": "y"}],
    "outputs": ["y"],
}


@pytest.mark.parametrize(("index", "first_row"), [("false", [7, 1, 1.5]), ("true", [1, 1.5]), ("2", [1.5])])
def test_index_in_a_query_and_a_form(service, index, first_row):
    in_query = service.post("/tensor/abs", params={"index": index}, content=TABLE)
    in_form = service.post("/tensor/abs", data={"index": index}, files={"x": ("x.csv", TABLE)})
    stored = service.put("/tensors/labelled", params={"index": index}, content=TABLE)
    assert in_query.json()["result"][0] == in_form.json()["result"][0] == first_row
    assert stored.json()["shape"] == [2, len(first_row)]


def test_index_in_json_and_in_the_openapi_document(service, refused):
    assert service.post("/tensor/abs", json={"x": [-1], "index": 2}).json()["result"] == [1]
    refused(service.post("/tensor/abs?index=-1", content=TABLE), 422, "argument", "index")
    parameters = service.get("/openapi.json").json()["paths"]["/tensor/abs"]["post"]["parameters"]
    (schema,) = (each["schema"] for each in parameters if each["name"] == "index")
    assert [choice["type"] for choice in schema["anyOf"]] == ["boolean", "integer"]


@pytest.mark.parametrize(
    ("flags", "first_row"), [("--index", "1.0,1.5"), ("--index 2", "1.5"), ("--no-index", "7.0,1.0,1.5")]
)
def test_index_on_the_command_line(shunter, flags, first_row):
    assert shunter("run", "abs", *flags.split(), "-", input=TABLE).stdout.splitlines()[0] == first_row


def test_an_input_named_index_on_the_command_line(shunter, tmp_path):
    (tmp_path / "lookup.json").write_text(json.dumps(LOOKUP))
    (tmp_path / "rows.json").write_text("[1]")
    assert shunter("run", "lookup.json", "x=-", "index=rows.json", input=TABLE).stdout == "8.0,2.0,-2.5\n"


def test_an_input_named_index_wins_over_the_option(service):
    service.put("/pipelines/lookup", json=LOOKUP).raise_for_status()
    service.put("/tensors/second", json={"dtype": "int64", "shape": [1], "data": [1]}).raise_for_status()
    for request in (
        {"params": {"index": "second"}, "content": TABLE},
        {"data": {"index": "[1]"}, "files": {"x": ("x.csv", TABLE)}},
        {"json": {"inputs": {"x": [[7, 1, -1.5], [8, 2, -2.5]], "index": [1]}}},
    ):
        assert service.post("/pipelines/lookup/run", **request).json()["outputs"] == {"y": [[8, 2, -2.5]]}


@pytest.mark.parametrize(("method", "path"), [("POST", "/tensor/abs"), ("PUT", "/tensors/joined")])
@pytest.mark.parametrize("text", ["1,2\n3,4\n", "1.5,2.5\n3.5,4.5\n", "a,b\n1,2\n"])
@pytest.mark.parametrize("headers", [CURL_TYPE, {"Content-Type": "text/csv", "User-Agent": "curl/8.5.0"}])
def test_lines_that_curl_joined_name_the_flag_that_keeps_them(service, method, path, text, headers):
    assert "--data-binary" in service.request(method, path, content=text.replace("\n", ""), headers=headers).text
    whole = service.request(method, path, content=text, headers=headers)
    assert whole.is_success
    assert "--data-binary" not in whole.text


@pytest.mark.parametrize("text", ['{"x": [1, 2]}', " [1, 2]", '{"x": [1, 2'])
def test_json_needs_no_line_ends(service, text):
    assert "--data-binary" not in service.post("/tensor/abs", content=text, headers=CURL_TYPE).text
