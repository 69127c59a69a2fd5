"""NO_INDEX and take's fill over HTTP and /v2, in batches, on shards, after a restart and on the command line."""

import json

import numpy as np
import pytest

from shunter import Client
from tests.service.conftest import running_service
from tests.service.connections import all_at_once

NO_INDEX = -(2**31)
COUNT, WIDTH = 256_000, 16  # With fewer rows, so narrow a filter makes a search too quick to be batched.
DOCS = np.random.default_rng(0).standard_normal((COUNT, WIDTH), np.float32)
IDS = np.arange(COUNT) + 2**53


def search(version, *, guarded):
    """Version 1 guards itself with a row to take in its place, and version 2 with fill."""
    take = {"op": "take", "x": {"ref": "ids"}, "indices": "places", "out": "found"}
    places = {"op": "astype", "x": "index", "dtype": "int32", "out": "places"}
    if guarded and version == 1:
        places = {"op": "maximum", "a": "index", "b": 0, "out": "places"}
    elif guarded:
        take["fill"] = int(IDS[0])
    steps = [
        {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"},
        {"op": "less", "a": {"ref": "ranks"}, "b": "visible", "out": "mask"},
        {"op": "topk", "x": "scores", "k": 3, "mask": "mask", "out": ["best", "index"]},
        places,
        take,
        {"op": "take", "x": {"ref": "docs"}, "indices": "places", "out": "rows"}
        | ({"fill": 0} if "fill" in take else {}),
        {"op": "max", "x": "rows", "axis": 2, "out": "peaks"},
    ]
    inputs = {"q": {"shape": [1, WIDTH]}, "visible": {"dtype": "int64", "shape": [1, 1]}}
    return {"version": version, "inputs": inputs, "steps": steps, "outputs": ["index", "found", "peaks"]}


def stocked(service):
    with Client(str(service.base_url)) as client:
        # The rows become visible from the last down, so that the last row is always a match.
        for name, array in (("docs", DOCS), ("ids", IDS), ("ranks", np.arange(COUNT)[::-1].copy())):
            client.put(name, array)
        for version in (1, 2):
            client.put_pipeline(f"guarded{version}", search(version, guarded=True))
            client.put_pipeline(f"unguarded{version}", search(version, guarded=False))
    return service


@pytest.fixture(scope="module")
def single(module_service):
    return stocked(module_service)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    pytest.importorskip("distributed")
    flags = ("--cluster", "local", "--memory-limit", "64MiB")
    with running_service(tmp_path_factory.mktemp("sharded") / "log", *flags) as service:
        assert stocked(service).put("/tensors/probe", json={"ref": "docs"}).json()["shards"]
        yield service


def body(visible):
    return {"inputs": {"q": DOCS[-1:].tolist(), "visible": [[visible]]}}


def check_one_match(answer, version):
    assert answer.json()["outputs"]["index"] == [[COUNT - 1, *[-1 if version == 1 else NO_INDEX] * 2]]
    assert answer.json()["outputs"]["found"] == [IDS[[-1, 0, 0]].tolist()]
    padding = DOCS[0].max() if version == 1 else 0
    np.testing.assert_array_equal(np.float32(answer.json()["outputs"]["peaks"]), [[DOCS[-1].max(), padding, padding]])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_a_search_with_too_few_matches(request, refused, kind, version):
    service = request.getfixturevalue(kind)
    check_one_match(service.post(f"/pipelines/guarded{version}/run", json=body(1)), version)
    path = f"/pipelines/unguarded{version}/run"
    assert service.post(path, json=body(3)).json()["outputs"]["index"][0][0] == COUNT - 1
    refused(service.post(path, json=body(2)), 422, "shape", "step 4", "fill")


@pytest.mark.parametrize("version", [1, 2])
def test_in_a_batch_only_the_request_with_too_few_matches_fails(single, refused, version):
    run = "run?backend=cpu/scalar"  # a quicker search might not be worth batching
    path = f"/pipelines/unguarded{version}/{run}"
    answers = all_at_once(single, [(path, json.dumps(body(visible))) for visible in (5, 6, 2, 7, 8, 9)])
    refused(answers.pop(2), 422, "shape", "step 4", "fill")
    assert [answer.json()["outputs"]["index"][0][0] for answer in answers] == [COUNT - 1] * 5
    for name, visible in ((f"unguarded{version}", 5), (f"guarded{version}", 1)):
        answers = all_at_once(single, [(f"/pipelines/{name}/{run}", json.dumps(body(visible)))] * 12)
        assert max(int(answer.headers.get("shunter-batch", 1)) for answer in answers) > 1
    for answer in answers:
        check_one_match(answer, version)


@pytest.mark.parametrize("kind", ["single", "sharded"])
def test_take_as_an_op(request, refused, kind):
    service = request.getfixturevalue(kind)
    indices = {"indices": [NO_INDEX, -1]}
    refused(service.post("/tensor/take?x=docs", json=indices), 422, "shape", "fill")
    refused(service.post("/tensor/take?x=docs&fill=0", json={"indices": [NO_INDEX + 1]}), 422, "shape", "out of range")
    refused(service.post("/tensor/take?x=ids&fill=0.5", json=indices), 422, "dtype", "fill")
    answer = service.post("/tensor/take?x=ids", json=indices | {"fill": 2**63 - 1})
    assert answer.json()["result"] == [2**63 - 1, IDS[-1]]
    answer = service.post("/tensor/take?x=docs", json=indices | {"fill": "-Infinity"})
    assert answer.json()["result"][0] == ["-Infinity"] * WIDTH
    with Client(str(service.base_url)) as client:
        np.testing.assert_array_equal(client.call("take", "docs", [NO_INDEX], fill=np.nan), [[np.nan] * WIDTH])
        np.testing.assert_array_equal(client.call("take", "docs", [NO_INDEX, -1], fill=1), [[1] * WIDTH, DOCS[-1]])
    refused(service.patch(f"/tensors/docs?rows={NO_INDEX}", json=DOCS[:1].tolist()), 422, "shape", "no row")


@pytest.mark.parametrize(("version", "unfilled"), [(1, -1), (2, NO_INDEX)])
def test_the_inference_protocol(single, version, unfilled):
    inputs = [
        {"name": "q", "datatype": "FP32", "shape": [1, WIDTH], "data": DOCS[-1].tolist()},
        {"name": "visible", "datatype": "INT64", "shape": [1, 1], "data": [1]},
    ]
    outputs = single.post(f"/v2/models/guarded{version}/infer", json={"inputs": inputs}).json()["outputs"]
    assert outputs[0]["data"] == [COUNT - 1, unfilled, unfilled]
    assert "fill" in single.post(f"/v2/models/unguarded{version}/infer", json={"inputs": inputs}).json()["error"]


def test_version_1_in_a_data_folder(tmp_path, refused):
    with running_service(tmp_path / "log") as service:
        stocked(service)
    with running_service(tmp_path / "log") as service:
        while service.get("/ready").status_code != 200:
            pass
        check_one_match(service.post("/pipelines/guarded1/run", json=body(1)), 1)
        refused(service.post("/pipelines/unguarded1/run", json=body(1)), 422, "shape", "step 4", "fill")
        assert {each["steps"] for each in service.get("/pipelines").json()["pipelines"]} == {7}


def test_the_command_line(shunter, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 2]))
    np.save(tmp_path / "indices.npy", np.array([NO_INDEX, -1]))
    assert "fill" in shunter("run", "take", "x.npy", "indices.npy", status=1).stderr
    assert shunter("run", "take", "x.npy", "indices.npy", "--fill", "-9007199254740993").stdout.split() == [
        "-9007199254740993",
        "2",
    ]
