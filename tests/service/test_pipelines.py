"""Stored pipelines."""

import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import shunter
from shunter import Client

MIB = 1 << 20
NPY = {"accept": "application/x-npy"}
SAVED = {"accept": "application/x-safetensors"}
X = np.array([[1.5, -2.0], [0.25, 4.0]], np.float32)


def graph(inputs, *steps, outputs=("y",)):
    declared = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in inputs.items()}
    return {"version": 1, "inputs": declared, "steps": list(steps), "outputs": list(outputs)}


def search(table):
    return graph(
        {"q": ("float32", [-1, 2])},
        {"op": "matmul", "a": "q", "b": {"ref": table}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 2, "out": ["best", "index"]},
        outputs=["best", "index"],
    )


DIFFERENCE = graph(
    {"a": ("float32", ["rows", 2]), "b": ("float32", ["rows", 2])},
    {"op": "subtract", "a": "a", "b": "b", "out": "d"},
    {"op": "relu", "x": "d", "out": "y"},
)


def put(service, name, pipeline):
    answer = service.put(f"/pipelines/{name}", **{"content" if isinstance(pipeline, bytes) else "json": pipeline})
    assert answer.status_code == 200, answer.text
    return f"/pipelines/{name}/run"


def outputs(answer):
    assert answer.status_code == 200, answer.text
    return answer.json()["outputs"]


@pytest.fixture(scope="module")
def difference(service):
    service.put("/tensors/one_row", json=[[1, 1], [1, 1]])
    return put(service, "difference", DIFFERENCE)


@pytest.fixture
def saved(tmp_path):
    """The file that a compiled layer with these weights saves."""

    def save(weights):
        with shunter.Runtime() as rt:
            inputs = {"x": {"shape": [-1, len(weights)]}}
            rt.compile(lambda x: shunter.relu(x @ weights), inputs, ["y"]).save(tmp_path / "layer.safetensors")
        return (tmp_path / "layer.safetensors").read_bytes()

    return save


def test_a_pipeline_is_stored_listed_given_back_and_deleted(service, refused):
    service.put("/tensors/shelf", json=[[1, 0], [0, 1]])
    described = service.put("/pipelines/find", json=search("shelf")).json()
    inputs = {"q": {"dtype": "float32", "shape": [-1, 2]}}
    fields = {"inputs": inputs, "outputs": ["best", "index"], "steps": 2, "refs": ["shelf"], "bytes": 0}
    types = {"best": {"dtype": "float32", "shape": [-1, 2]}, "index": {"dtype": "int64", "shape": [-1, 2]}}
    assert described == {
        "name": "find",
        **fields,
        "output_types": types,
        "pipelines": [],
        "state": "ready",
        "reason": "",
    }
    assert described in service.get("/pipelines").json()["pipelines"]
    assert service.get("/pipelines/find").json() == search("shelf")
    refused(service.get("/pipelines/find", headers=NPY), 406, "not_acceptable", "safetensors")
    refused(service.delete("/tensors/shelf"), 409, "in_use", "find")
    assert service.delete("/pipelines/find").json() == {"deleted": "find"}
    for method, path in (("GET", ""), ("DELETE", ""), ("POST", "/run")):
        refused(service.request(method, f"/pipelines/find{path}"), 404, "not_found", "no pipeline 'find'")
    assert service.delete("/tensors/shelf").status_code == 200


def test_each_run_sees_the_resident_tensor_as_it_is(service, refused):
    service.put("/tensors/corpus", json=[[1, 0], [0, 1], [1, 1]])
    path = put(service, "search", search("corpus"))

    def best():
        found = [outputs(service.post(path, json={"inputs": {"q": [[1, 2]]}})) for _ in range(3)]  # packed by the last
        assert found[0] == found[-1]
        return found[0]

    assert best() == {"best": [[3, 2]], "index": [[2, 1]]}
    service.patch("/tensors/corpus?row=0", json=[[9, 0]])
    assert best() == {"best": [[9, 3]], "index": [[0, 2]]}
    service.patch("/tensors/corpus", json=[[0, 10]])
    assert best() == {"best": [[20, 9]], "index": [[3, 0]]}
    service.put("/tensors/corpus", json=[[1, 2, 3]])
    refused(service.post(path, json=[[1, 2]]), 409, "misfit", "step 0", "corpus")
    service.put("/tensors/corpus", json=[[0, 1], [0, 2]])
    assert best() == {"best": [[4, 2]], "index": [[1, 0]]}


def test_runs_at_once_see_their_refs_as_of_one_moment(service):
    for name in ("credit", "debit"):
        service.put(f"/tensors/{name}", json=[0] * 64)
    steps = [
        {"op": "subtract", "a": {"ref": "credit"}, "b": {"ref": "debit"}, "out": "d"},
        {"op": "sum", "x": "d", "out": "total"},
        {"op": "add", "a": "x", "b": "total", "out": "y"},
    ]
    path = put(service, "balance", graph({"x": ("float32", [-1])}, *steps))

    def work(n):
        service.patch("/tensors", json={"credit": [n], "debit": [n]})
        assert outputs(service.post(path, json=[n] * (1 + n % 3))) == {"y": [n] * (1 + n % 3)}

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(48)))


def test_every_kind_of_body_gives_the_inputs(service, difference, npy):
    ones = np.ones((2, 2), np.float32)
    typed = {"shape": [2, 2], "dtype": "int8", "data": [1] * 4}
    for request in (
        {"json": {"inputs": {"b": typed, "a": X.tolist()}, "backend": None}},
        {"json": {"inputs": {"a": X.tolist(), "b": {"ref": "one_row"}}}},
        {"files": {"b": ("b.csv", "1,1\n1,1\n"), "a": npy(X)}},
        {"files": {"a": ("a.csv", "0;1\n1,5;-2\n0,25;4\n")}, "data": {"b": "one_row", "header": "true"}},
        {"content": npy(b=ones, a=X)},
        {"content": npy(arr_0=X, arr_1=ones)},
        {"content": gzip.compress(safetensors.numpy.save({"a": X, "b": ones}))},
        {"content": npy(np.asfortranarray(X)), "params": {"b": "one_row"}},
        {"content": "1.5,-2\n0.25,4\n", "params": {"b": "one_row"}},
    ):
        answer = service.post(difference, **request)
        assert outputs(answer) == {"y": np.maximum(X - 1, 0).tolist()}
        assert (answer.json()["shapes"], answer.json()["dtypes"]) == ({"y": [2, 2]}, {"y": "float32"})


def test_text_is_read_as_the_declared_input(service, refused):
    inputs = {"store": ("int64", [-1]), "inputs": ("float64", []), "on": ("bool", [2])}
    path = put(service, "echo", graph(inputs, outputs=inputs))
    values = {"store": [2**53 + 1, 7], "inputs": 0.1, "on": [True, False]}
    assert outputs(service.post(path, json={"inputs": values})) == values
    files = {"store": f"{2**53 + 1}\n7\n", "inputs": "0.1\n", "on": "true,false\n"}
    assert outputs(service.post(path, files=files)) == values
    refused(service.post(path, json={"inputs": values | {"store": [0.5]}}), 422, "dtype", "'store'", "0.5")
    refused(service.post(path, json={"inputs": values | {"store": [[1]]}}), 422, "shape", "'store'")


def test_options_formats_and_headers_are_as_for_an_op(service, difference, refused):
    body = {"inputs": {"a": X.tolist(), "b": [[0, 0], [0, 0]]}}
    answer = service.post(difference, json=body | {"backend": "cpu/scalar", "explain": True})
    decision = answer.json()["decision"]
    assert answer.json()["backend"] == answer.headers["shunter-backend"] == decision["backend"] == "cpu/scalar"
    assert [(action["steps"], action["backend"]) for action in decision["actions"]] == [([0, 1], "cpu/scalar")]
    assert answer.json()["cycles"] > 0
    assert "compute;dur=" in answer.headers["server-timing"]

    answer = service.post(f"{difference}?explain=true", json=body, headers=NPY)
    np.testing.assert_array_equal(np.load(io.BytesIO(answer.content)), np.maximum(X, 0))
    assert json.loads(answer.headers["shunter-decision"])["actions"]
    assert service.post(difference, json=body, headers={"accept": "text/csv"}).text == "1.5,0.0\n0.25,4.0\n"

    answer = service.post(f"{difference}?store=rectified", json=body).json()
    assert "outputs" not in answer
    assert service.get("/tensors/rectified").json()["data"] == [1.5, 0, 0.25, 4]
    refused(service.post(f"{difference}?backend=cpu/none", json=body), 422, "backend_unavailable")


def test_several_outputs_go_by_name(service, refused):
    service.put("/tensors/pair", json=[[1, 0], [0, 1]])
    path = put(service, "two", search("pair"))
    arrays = safetensors.numpy.load(service.post(path, json=[[3, 5]], headers=SAVED).content)
    assert {name: array.tolist() for name, array in arrays.items()} == {"best": [[5, 3]], "index": [[1, 0]]}
    refused(service.post(path, json=[[3, 5]], headers=NPY), 422, "format", "best and index")
    stored = service.post(f"{path}?store=hits", json=[[3, 5]]).json()["stored"]
    assert [each["name"] for each in stored] == ["hits.best", "hits.index"]


def test_a_long_plan_keeps_its_header_short(service):
    steps = [{"op": "softmax", "x": f"x{n}", "out": f"x{n + 1}"} for n in range(60)]
    path = put(service, "long", graph({"x0": ("float32", [2])}, *steps, outputs=["x60"]))
    decision = json.loads(service.post(f"{path}?explain=true", json=[1, 2], headers=NPY).headers["shunter-decision"])
    assert decision["steps"] == 60
    assert "actions" not in decision


@pytest.mark.parametrize(
    ("body", "status", "code", "words"),
    [
        ({"inputs": {"a": [[1, 2]]}}, 422, "argument", "b must be given"),
        ({"inputs": {"a": [[1, 2]], "b": [[1, 2]], "bb": 1}}, 422, "argument", "did you mean 'b'"),
        ({"input": {}}, 422, "argument", "did you mean 'inputs'"),
        ({"a": [[1, 2]]}, 422, "argument", '{"inputs": {"a"'),
        ({"inputs": [[1, 2]]}, 422, "format", "inputs must be an object"),
        ({"inputs": {"a": [[1, 2]], "b": [[1, None]]}}, 422, "format", "inputs.b[0][1]"),
        ({"inputs": {"a": [[1, 2]], "b": [[1, 2, 3]]}}, 422, "shape", "float32[rows, 2]"),
        ({"inputs": {"a": [[1, 2]], "b": [[1, 2], [3, 4]]}}, 422, "shape", "rows is 1"),
        ({"inputs": {"a": [[1, 2]], "b": [[1, 1e300]]}}, 422, "dtype", "does not fit"),
        ({"inputs": {"a": [[1, 2]], "b": {"dtype": "float64", "data": [[1, 2]]}}}, 422, "dtype", "takes float32"),
        ({"inputs": {"a": [[1, 2]], "b": [[1, 2]]}, "input_dtype": "float64"}, 422, "dtype", "input_dtype is float64"),
        ({"inputs": {"a": [[1, 2]], "b": {"ref": "absent"}}}, 404, "not_found", "'absent'"),
    ],
)
def test_wrong_inputs(service, difference, refused, body, status, code, words):
    refused(service.post(difference, json=body), status, code, words)


def test_a_wrong_pipeline_is_refused_and_leaves_the_old_one(service, difference, refused, npy):
    def with_step(**step):
        return {"json": DIFFERENCE | {"steps": [{"out": "y"} | step]}}

    for request, *error in (
        (with_step(op="matmul", a="a", b=[[1, 2, 3]]), 422, "shape", "step 0"),
        (with_step(op="rellu", x="a"), 422, "argument", "'relu'"),
        (with_step(op="relu", x={"ref": "absent"}), 404, "not_found", "step 0", "'absent'"),
        (with_step(op="relu", x="a", backend="cpu/none"), 422, "backend_unavailable"),
        (with_step(op="attention", q="a", k="a", v="a", mask=[1]), 422, "dtype", "ambiguous"),
        ({"json": DIFFERENCE | {"version": 3}}, 422, "format", "version 3"),
        ({"json": DIFFERENCE | {"steps": [0] * 10_001}}, 413, "limit", "10,000"),
        ({"json": DIFFERENCE, "params": {"backend": "cpu"}}, 422, "argument", "'backend'"),
        ({"content": json.dumps(DIFFERENCE)[:-1]}, 400, "format", "invalid JSON"),
        ({"content": b""}, 400, "format", "no pipeline"),
        ({"content": npy(X)}, 400, "format", "not a pipeline"),
        ({"content": safetensors.numpy.save({"w": X})}, 400, "format", "not a pipeline"),
        ({"files": {"a": "{}", "b": "{}"}}, 422, "argument", "2 files"),
    ):
        refused(service.put("/pipelines/difference", **request), *error)
    assert service.get("/pipelines/difference").json() == DIFFERENCE
    refused(service.put("/pipelines/-x", json=DIFFERENCE), 422, "argument", "cannot name a pipeline")


def test_a_saved_file_has_weights_of_its_own(service, saved, tmp_path):
    path = put(service, "layer", saved(X))
    (ref,) = (step["b"]["ref"] for step in service.get("/pipelines/layer").json()["steps"] if "b" in step)
    assert service.get(f"/tensors/{ref}").status_code == 404
    service.put(f"/tensors/{ref}", json=[[9, 9], [9, 9]])
    for batch in (1, 3):
        assert outputs(service.post(path, json=[[1, 1]] * batch)) == {"y": [[1.75, 2]] * batch}
    assert service.delete(f"/tensors/{ref}").status_code == 200

    described = service.put("/pipelines/layer", files={"file": ("layer.safetensors", saved(2 * X))}).json()
    assert (described["refs"], described["bytes"]) == ([], X.nbytes)
    assert outputs(service.post(path, json=[[1, 1]])) == {"y": [[3.5, 4]]}
    with shunter.Runtime() as rt:
        fetched = rt.load_pipeline(service.get("/pipelines/layer", headers=SAVED).content)
        assert fetched(x=[[1.0, 1.0]])["y"].numpy().tolist() == [[3.5, 4]]


def test_weights_are_bounded_by_memory_held_once_and_given_back(start_service, saved, refused, npy):
    service = start_service(
        "--max-body", "1MiB", "--memory-limit", "16MiB", "--tuning", "frozen"
    )  # Trials take memory.
    file = saved(np.ones((1024, 1280), np.float32))
    for _ in range(4):
        path = put(service, "big", file)
        for _ in range(3):
            assert np.load(io.BytesIO(service.post(path, json=[[1] * 1024], headers=NPY).content)).min() == 1024
    assert service.put("/tensors/rest", content=npy(np.ones(10 * MIB, np.int8))).status_code == 200
    refused(service.put("/pipelines/other", content=file), 413, "limit", "--memory-limit")
    service.delete("/pipelines/big")
    assert service.put("/tensors/more", content=npy(np.ones(5 * MIB, np.int8))).status_code == 200


def test_runs_past_the_limit(small_service, refused):
    inputs = {"a": ("float32", [-1, 1]), "b": ("float32", [-1])}
    path = put(small_service, "outer", graph(inputs, {"op": "add", "a": "a", "b": "b", "out": "y"}))

    def outer(size, **request):
        return small_service.post(path, json={"inputs": {"a": [[0]] * size, "b": [0] * size}}, **request)

    refused(outer(3000), 413, "limit", "as text")
    refused(outer(20_000, headers=NPY), 413, "limit")
    refused(small_service.post(path, content=b"0\n" * MIB), 413, "limit", "--max-body")
    assert outputs(outer(1)) == {"y": [[0]]}


def test_the_profile_has_a_row_for_each_pipeline_and_a_trace(service, difference):
    service.delete("/profile")
    service.post(difference, params={"a": "one_row", "b": "one_row"})
    service.post(difference)
    service.post("/pipelines/absent/run")
    rows = {row["route"]: (row["calls"], row["errors"]) for row in service.get("/profile").json()["requests"]}
    assert rows == {f"POST {difference}": (2, 1), "POST /pipelines/{name}/run": (1, 1)}
    events = service.get("/profile?format=trace").json()["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    (kernel,) = (event for event in events if event["ph"] == "X")
    assert (tracks[kernel["tid"]], kernel["name"]) == ("cpu", "subtract+relu")


def test_the_examples_in_the_docs_run(service):
    document = service.get("/openapi.json").json()
    for method, path in (("put", "/pipelines/{name}"), ("post", "/pipelines/{name}/run")):
        operation = document["paths"][path][method]
        example = operation["requestBody"]["content"]["application/json"]["example"]
        (name,) = (each["example"] for each in operation["parameters"] if each["in"] == "path")
        answer = service.request(method, path.format(name=name), json=example)
    np.testing.assert_allclose(np.sum(outputs(answer)["probabilities"], 1), [1, 1], rtol=1e-6)
    model = operation["responses"]["200"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert answer.json().keys() <= document["components"]["schemas"][model]["properties"].keys()


FUZZED = graph(
    {"x": ("float32", ["n", 2]), "i": ("int64", [-1])},
    {"op": "take", "x": "x", "indices": "i", "axis": 0, "out": "t"},
    {"op": "full", "shape": ["n", 2], "value": 1.5, "dtype": "float32", "out": "f"},
    {"op": "concat", "tensors": ["t", "f", [[1, 2]]], "out": "c", "backend": "cpu"},
    {"op": "attention", "q": "c", "k": "x", "v": "x", "mask": [True], "scale": 1, "out": "a"},
    {"op": "reshape", "x": "a", "shape": [-1], "out": "r"},
    {"op": "topk", "x": "r", "k": "n", "out": ["y", "z"]},
)
ODD = st.recursive(
    st.sampled_from([None, True, -2, -1, 0, 1, 3, 0.5, 10**9, 2**63, 10**30, 1e308])
    | st.sampled_from(["", "x", "i", "n", "t", "NaN", "int8", "bool", "sum", "\ud800", "é\r\n"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["ref", "shape", "data"]), inner),
    max_leaves=3,
)


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@settings(max_examples=200)
@given(data=st.data())
def test_no_value_in_a_pipeline_or_its_inputs_gives_a_500(small_service, data):
    bodies = json.loads(json.dumps([FUZZED, {"inputs": {"x": X.tolist(), "i": [1]}, "explain": True}]))
    spots = list(places(bodies))
    parent, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    parent[key] = data.draw(ODD)
    answer = small_service.put("/pipelines/fuzzed", content=json.dumps(bodies[0]))
    if answer.is_success:
        answer = small_service.post("/pipelines/fuzzed/run", content=json.dumps(bodies[1]))
    assert answer.status_code < 500
    assert ("error" in answer.json()) == answer.is_error


def test_a_request_sets_declared_sizes(service, refused, shunter, tmp_path):
    steps = {"op": "topk", "x": "x", "k": "k + 1", "out": ["best", "y"]}
    pipeline = graph({"x": ("float32", [-1])}, steps) | {"version": 2, "sizes": {"k": 1}}
    run, inputs = put(service, "best", pipeline), {"inputs": {"x": [5, 7, 6, 9]}}
    assert [x["sizes"] for x in service.get("/pipelines").json()["pipelines"] if x["name"] == "best"] == [{"k": 1}]
    assert outputs(service.post(run, json=inputs))["y"] == [3, 1]
    assert outputs(service.post(run, json=inputs | {"sizes": {"k": 2}}))["y"] == [3, 1, 2]
    assert outputs(service.post(f"{run}?size.k=0", json=inputs))["y"] == [3]
    with Client(str(service.base_url)) as client:
        assert client.run("best", {"x": np.float32([1, 2])}, sizes={"k": 0})["y"].tolist() == [1]
    refused(service.post(f"{run}?size.k=4", json=inputs), 422, "shape", "from 0 to 4")
    refused(service.post(f"{run}?size.n=1", json=inputs), 422, "argument", "'n' is not among the pipeline's sizes")
    refused(service.post(f"{run}?size.k=1", json=inputs | {"sizes": {"k": 2}}), 422, "argument", "twice")
    refused(service.post(run, json=inputs | {"sizes": {"k": -1}}), 422, "argument", "at least 0")

    (tmp_path / "best.json").write_text(json.dumps(pipeline))
    (tmp_path / "x.json").write_text("[5, 7, 6, 9]")
    assert shunter("run", "best.json", "x.json", "--size", "k=2").stdout.split() == ["3", "1", "2"]
