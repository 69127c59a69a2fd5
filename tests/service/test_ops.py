"""POST /tensor/{op}: its bodies, options and answers."""

import gzip
import io
import json
import pickle
import re
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter._ops import OPS

A = np.array([[1.5, 2.25], [3.0, -4.5], [0.5, 8.0]])
B = np.array([[5.0, 6.5, 1.0], [7.25, 8.0, -2.0]])
BODY = {"a": A.tolist(), "b": B.tolist()}
NPY = {"accept": "application/x-npy"}


def result(answer):
    assert answer.status_code == 200, answer.text
    body = answer.json()
    return np.array(body["result"], body["dtype"]).reshape(body["shape"])


def test_curl_gets_an_answer_for_json_and_for_files(service, tmp_path):
    def curl(*words):
        command = ["curl", "-sS", "--noproxy", "*", "--fail-with-body", f"{service.base_url}/tensor/matmul", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout

    answer = json.loads(curl("-d", '{"a": [[1, 2], [3, 4]], "b": [[5, 6], [7, 8]]}'))
    assert list(answer) == ["result", "shape", "dtype", "backend", "cycles", "seconds"]
    assert (answer["result"], answer["shape"], answer["dtype"]) == ([[19, 22], [43, 50]], [2, 2], "float32")
    assert min(answer["cycles"], answer["seconds"]) > 0

    np.save(tmp_path / "a.npy", A)
    np.savetxt(tmp_path / "b.csv", B.T)
    np.savez(tmp_path / "ab.npz", a=A, b=B)
    saved = curl("-F", "a=@a.npy", "-F", "b=@b.csv", "-F", "transpose_b=true", "-H", "Accept: application/x-npy")
    np.testing.assert_array_equal(np.load(io.BytesIO(saved)), A @ B)
    assert json.loads(curl("--data-binary", "@ab.npz"))["result"] == (A @ B).tolist()

    service.put("/tensors/square", json=[[1, 2], [3, 4]])
    assert json.loads(curl("-d", "a=square&b=square"))["result"] == [[7, 10], [15, 22]]


def test_every_body_form_gives_the_same_product(service, npy):
    service.put("/tensors/b", content=npy(B))
    flat = {"shape": [2, 3], "dtype": "float64", "data": B.ravel().tolist()}
    text = json.dumps(BODY).encode()
    requests = [
        {"json": {"a": A.tolist(), "b": flat}},
        {"json": {"a": A.tolist(), "b": {"ref": "b"}, "dtype": None}},
        {"json": A.tolist(), "params": {"b": "b"}},
        {"content": npy(np.asfortranarray(A)), "params": {"b": "b"}},
        {"content": npy(a=A, b=B.T, transpose_b=True)},
        {"content": npy(arr_0=A, arr_1=B)},
        {"content": safetensors.numpy.save({"a": A, "b": B})},
        {"content": gzip.compress(text)},
        {"content": gzip.compress(text), "headers": {"content-encoding": "gzip"}},
        {"content": iter([text[:3], text[3:]])},
        {"files": {"a": ("a.npy.gz", gzip.compress(npy(A)))}, "data": {"b": "b"}},
        {"files": {"a": ("a.json", json.dumps(A.tolist()))}, "data": {"b": json.dumps(B.tolist())}},
    ]
    for request in requests:
        np.testing.assert_array_equal(result(service.post("/tensor/matmul", **request)), A @ B)


def test_large_operands_in_each_binary_form(service, npy):
    a, b = np.random.default_rng(0).standard_normal((2, 700, 700), np.float32)
    for request in ({"files": {"a": npy(a), "b": npy(b)}}, {"content": safetensors.numpy.save({"a": a, "b": b})}):
        answer = service.post("/tensor/add", headers=NPY, **request)
        np.testing.assert_array_equal(np.load(io.BytesIO(answer.content)), a + b)
    np.testing.assert_array_equal(result(service.post("/tensor/abs", content=npy(a))), abs(a))


def test_a_list_of_tensors_comes_in_every_form(service, npy):
    service.put("/tensors/top", content=npy(A))
    for request in (
        {"json": {"tensors": [A.tolist(), {"ref": "top"}]}},
        {"params": {"tensors": "top,top"}},
        {"files": [("tensors", npy(A)), ("tensors", json.dumps(A.tolist()).encode())]},
        {"content": npy(first=A, second=A)},
    ):
        np.testing.assert_array_equal(result(service.post("/tensor/concat", **request)), np.vstack([A, A]))


@pytest.mark.parametrize(
    ("accept", "load"),
    [
        ("application/x-npy", lambda data: np.load(io.BytesIO(data))),
        ("application/x-npz", lambda data: np.load(io.BytesIO(data))["result"]),
        ("application/x-safetensors", lambda data: safetensors.numpy.load(data)["result"]),
        ("text/csv", lambda data: np.loadtxt(io.BytesIO(data), delimiter=",")),
        ("*/*, text/csv", lambda data: np.loadtxt(io.BytesIO(data), delimiter=",")),
        ("text/html, text/csv;q=0.1, */*;q=0.8", lambda data: json.loads(data)["result"]),
    ],
)
def test_accept_picks_the_format(service, accept, load):
    answer = service.post("/tensor/matmul", json=BODY, headers={"accept": accept})
    np.testing.assert_array_equal(load(answer.content), A @ B)
    assert "/" in answer.headers["shunter-backend"]
    assert re.findall(r"(\w+);dur=[\d.]+", answer.headers["server-timing"]) == ["queue", "decode", "compute", "encode"]


def test_a_format_that_cannot_hold_the_answer_is_refused(service, refused):
    refused(service.post("/tensor/topk?k=1", json=[1, 2], headers=NPY), 422, "format", "values and indices", "npz")
    refused(service.post("/tensor/abs", json=[[[1]]], headers={"accept": "text/csv"}), 422, "format", "matrix")
    refused(service.post("/tensor/abs", json=[1], headers={"accept": "image/png"}), 406, "not_acceptable")


@pytest.mark.parametrize(
    ("op", "body", "dtype", "values"),
    [
        ("add", {"a": [0.1], "b": {"dtype": "float64", "data": [0]}}, "float64", [0.1]),
        ("add", {"a": [1], "b": {"dtype": "float16", "data": [2]}}, "float16", [3]),
        ("add", {"a": [16777217], "b": [1], "input_dtype": "int64"}, "int64", [16777218]),
        ("take", {"x": [0.1, 0.2], "indices": [1], "input_dtype": "float64"}, "float64", [0.2]),
        ("where", {"condition": [True, False], "a": 1, "b": 2, "input_dtype": "int8"}, "int8", [1, 2]),
        ("equal", {"a": [True], "b": [False]}, "bool", [False]),
    ],
)
def test_the_dtype_of_text(service, op, body, dtype, values):
    answer = service.post(f"/tensor/{op}", json=body).json()
    assert (answer["dtype"], answer["result"]) == (dtype, values)


def test_non_finite_values_are_strictly_valid_json(service):
    answer = service.post("/tensor/negative", content='{"x": [NaN, "Infinity", -Infinity]}')
    assert json.loads(answer.text, parse_constant=pytest.fail)["result"] == ["NaN", "-Infinity", "Infinity"]


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf1.5,2\r\n\r\n3,4\r\n",
        b"Results\nx,y\n1.5,2\n3,4\n",
        b",x,y\n0,1.5,2\n1,3,4\n",
        b"1,5;2\n3;4\n",
        b"1.5e+00   2.0e+00\n3.0e+00   4.0e+00\n",
        "x\ty\r\n1.5\t2\r\n3\t4\r\n".encode("utf-16"),
        "# größe\r1.5,2,\r,,\r3,4,\r".encode("cp1252"),
    ],
)
def test_csv_as_people_save_it(service, text):
    curl_default = {"content-type": "application/x-www-form-urlencoded"}
    for request in ({"content": text, "headers": curl_default}, {"files": {"x": ("x.csv", text)}}):
        answer = service.post("/tensor/abs", **request).json()
        assert (answer["result"], answer["dtype"]) == ([[1.5, 2], [3, 4]], "float64")


def test_reading_options_settle_a_file_and_what_was_skipped_is_reported(service, refused):
    doubtful = "0,1,2\n1.5,2.5,3.5\n"
    refused(service.post("/tensor/abs", content=doubtful), 422, "format", "header")
    answer = service.post("/tensor/abs", files={"x": ("x.csv", doubtful)}, data={"header": "true"}).json()
    assert answer["result"] == [[1.5, 2.5, 3.5]]
    assert "header" in answer["notes"][0]

    headers = service.post("/tensor/abs", content='"größe\x7f",温度\n1,2\n', headers=NPY).headers
    assert headers["shunter-notes"].isascii()
    assert "header" in json.loads(headers["shunter-notes"])[0]


def test_backend_explain_and_store(service):
    backends = service.get("/devices").json()["devices"][0]["backends"]
    for backend in backends:
        answer = service.post("/tensor/matmul", json=BODY, params={"backend": backend, "explain": True}).json()
        assert answer["backend"] == answer["decision"]["backend"] == backend
    headers = service.post("/tensor/matmul?explain=1", json=BODY, headers=NPY).headers
    assert {each["backend"] for each in json.loads(headers["shunter-decision"])["candidates"]} >= set(backends)

    answer = service.post("/tensor/topk", json={"x": [1, 9, 5], "k": 2, "store": "best"}).json()
    assert not answer.keys() & {"values", "indices"}
    assert [each["name"] for each in answer["stored"]] == ["best.values", "best.indices"]
    assert service.get("/tensors/best.indices").json()["data"] == [1, 2]


def test_a_view_has_a_backend_and_cycles(service):
    answer = service.post("/tensor/transpose", json=A.tolist())
    np.testing.assert_array_equal(result(answer), A.T)
    assert answer.json()["backend"] == answer.headers["shunter-backend"]
    assert answer.json()["cycles"] > 0


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "words"),
    [
        ("matmul", '{"a": [[1, 2, 3]], "b": [[1, 2, 3]]}', 422, "shape", "inner sizes 3 and 1"),
        ("matmul", '{"a": [1], "b": [1], "transposeb": true}', 422, "argument", "'transpose_b'?"),
        ("abs?bakend=auto", "[1]", 422, "argument", "'backend'?"),
        ("abs?backend=cpu/nothing", "[1]", 422, "backend_unavailable", "cpu/nothing"),
        ("abs?backend=cpu/blas", "[1]", 422, "backend_unavailable", "abs"),
        ("abs?store=a/b", "[1]", 422, "argument", "store"),
        ("abs?explain=perhaps", "[1]", 422, "argument", "explain"),
        ("abs?input_dtype=complex64", "[1]", 422, "argument", "input_dtype"),
        ("sum?axis=0", '{"x": [1], "axis": 0}', 422, "argument", "twice"),
        ("matmul", "", 422, "argument", "a and b must be given"),
        ("matmull", "{}", 404, "not_found", "'matmul'?"),
        ("abs", '{"x": {"ref": "absent"}}', 404, "not_found", "'absent'"),
        ("abs", '{"x": [1, 2', 400, "format", "line 1"),
        ("abs", "no tensor at all", 400, "format", "no rows of numbers"),
        ("abs", '{"x": "docs"}', 422, "format", '{"ref": NAME}'),
        ("abs", pickle.dumps([1]), 400, "format", "pickle"),
        ("abs", '{"x": [[1, 2], [3]]}', 422, "format", "x[1]"),
        ("abs", '{"x": [1, null]}', 422, "format", "x[1]"),
        ("abs", '{"x": [[1, "two"]]}', 422, "format", "x[0][1]"),
        ("abs", '{"x": [16777217]}', 422, "dtype", "input_dtype"),
        ("abs", '{"x": [1e300]}', 422, "dtype", "input_dtype"),
        ("abs", "1,2\n3,4x\n", 422, "format", "row 2, column 2: '4x'"),
        ("abs", "1,2,3\n4,,6\n", 422, "format", "row 2, column 2"),
        ("abs", "1,2,3\n4,5\n", 422, "format", "row 2"),
        ("take", '{"x": [1], "indices": [7]}', 422, "shape", "take"),
    ],
)
def test_errors(service, refused, path, body, status, code, words):
    refused(service.post(f"/tensor/{path}", content=body), status, code, words)


def test_damaged_forms_and_encodings(service, refused):
    form = {"content-type": "multipart/form-data; boundary=b"}
    cut_short = b'--b\r\nContent-Disposition: form-data; name="x"; filename="x"\r\n\r\n1,2'
    refused(service.post("/tensor/abs", content=cut_short, headers=form), 400, "format", "last boundary")
    for headers in (form, {"content-type": "multipart/form-data"}, *({"content-encoding": e} for e in ("gzip", "br"))):
        refused(service.post("/tensor/abs", content="[1]", headers=headers), 400, "format")


def test_attention_tells_its_masks_apart(service, refused):
    def attend(mask):
        return service.post("/tensor/attention", json={"q": [[0]], "k": [[0], [0]], "v": [[2], [4]], "mask": mask})

    assert result(attend([True, False])).item() == 2
    assert result(attend(["-Infinity", 0])).item() == 4
    assert result(attend([1.0, 0.0])).item() == pytest.approx(2 + 2 / (1 + np.e))
    refused(attend([1, 0]), 422, "dtype", "ambiguous")


def test_layer_norm_takes_a_bias_without_a_weight(service):
    answer = service.post("/tensor/layer_norm?eps=3", json={"x": [1, 3], "weight": None, "bias": [10, 20]})
    assert result(answer).tolist() == [9.5, 20.5]


def test_unknown_routes_and_methods(service, refused):
    refused(service.get("/profiles"), 404, "not_found", "'/profile'?")
    refused(service.get("/tensor/matmul"), 405, "method", "POST")
    assert "PATCH" in service.post("/tensors/docs").headers["allow"]


def test_the_example_of_every_op_in_the_docs_runs(service):
    assert "/openapi.json" in service.get("/docs").text
    paths = service.get("/openapi.json").json()["paths"]
    for name, op in OPS.items():
        operation = paths[f"/tensor/{name}"]["post"]
        example = operation["requestBody"]["content"]["application/json"]["example"]
        answer = service.post(f"/tensor/{name}", json=example)
        assert answer.status_code == 200, answer.text
        documented = operation["responses"]["200"]["content"]["application/json"]["schema"]["properties"]
        assert set(op.results) <= answer.json().keys() <= documented.keys()


SIZES = st.sampled_from([-2, -1, 0, 1, 2, 3, 10**9, 2**31, 2**63, -(2**63), 10**30])
WORDS = st.sampled_from(["", "int8", "bool", "float16", "NaN", "\ud800", "\0", "é\r\n", "auto", "f4,(", ","])
ODD_VALUES = st.recursive(
    st.none() | st.booleans() | SIZES | st.floats() | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["ref", "shape", "dtype", "data", "names", "formats"]), inner, max_size=3)
        | st.builds(lambda shape: {"shape": shape, "data": []}, st.lists(SIZES, max_size=3))
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def operations(service):
    paths = service.get("/openapi.json").json()["paths"]
    return {name: paths[f"/tensor/{name}"]["post"] for name in OPS}


@settings(max_examples=500)
@given(data=st.data(), name=st.sampled_from(list(OPS)))
def test_no_value_in_any_field_gives_a_500(small_service, operations, data, name):
    content = operations[name]["requestBody"]["content"]["application/json"]
    fields = st.sampled_from(list(content["schema"]["properties"]))
    body = content["example"] | data.draw(st.dictionaries(fields, ODD_VALUES, min_size=1, max_size=2))
    answer = small_service.post(f"/tensor/{name}", content=json.dumps(body))
    assert answer.status_code < 500
    assert ("error" in answer.json()) == answer.is_error


@pytest.mark.parametrize(
    ("op", "body", "expected"),
    [
        ("arange", {"stop": 3}, {"result": [0, 1, 2]}),
        ("arange", {"start": 1, "stop": 2, "step": 0.5}, {"result": [1, 1.5], "dtype": "float32"}),
        ("concat", {"tensors": [[[1]], [[2, 3]]], "axis": None}, {"result": [1, 2, 3]}),
        ("take", {"x": [[1, 2], [3, 4]], "indices": [1], "axis": None}, {"result": [2]}),
        ("full", {"shape": [1], "fill_value": 2}, {"result": [2], "dtype": "int64"}),
        ("sum", {"x": [1, 2], "dtype": "int8"}, {"result": 3, "dtype": "int8"}),
        ("cumulative_sum", {"x": [1, 2], "include_initial": True}, {"result": [0, 1, 3]}),
        ("nonzero", {"x": [[0, 2], [3, 0]]}, {"result": [[0, 1], [1, 0]]}),
        ("unique_counts", {"x": [3, 1, 3]}, {"values": [1, 3], "counts": [1, 2]}),
        ("bincount", {"x": [2, 0, 2], "weights": [0.5, 0.1, 2]}, {"result": [0.1, 0, 2.5]}),
        ("repeat", {"x": [1, 2], "repeats": [2, 1]}, {"result": [1, 1, 2]}),
        ("tensordot", {"a": [[1, 2]], "b": [[3, 4]], "axes": [[1], [1]]}, {"result": [[11]]}),
        ("vector_norm", {"x": [1, -2], "ord": "Infinity"}, {"result": 2}),
    ],
)
def test_the_standards_ops_and_keywords(service, op, body, expected):
    for query in ("", "", "?explain=true"):
        answer = service.post(f"/tensor/{op}{query}", json=body).json()
        assert {name: answer.get(name) for name in expected} == expected, answer


def test_a_factorization_is_refused_by_name(service):
    answer = service.post("/tensor/svd", json={"x": [[1]]})
    assert answer.status_code == 404
    assert "svd needs a factorization" in answer.text


def test_the_docs_begin_with_matmul_and_softmax_and_group_the_rest(service):
    document = service.get("/openapi.json").json()
    assert list(document["paths"])[:2] == ["/tensor/matmul", "/tensor/softmax"]
    used = {operation["tags"][0] for methods in document["paths"].values() for operation in methods.values()}
    assert used == {tag["name"] for tag in document["tags"]}
