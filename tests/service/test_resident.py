"""Resident tensors."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

TABLE = np.random.default_rng(0).standard_normal((300, 128), np.float32)


def fetch(service, name, **params):
    answer = service.get(f"/tensors/{name}", params=params, headers={"accept": "application/x-npy"})
    return np.load(io.BytesIO(answer.content))


def test_put_get_list_and_delete(service, refused):
    assert service.put("/tensors/life", json=[[1, 2], [3, 4]]).json()["version"] == 1
    answer = service.get("/tensors/life")
    assert answer.json() == {"shape": [2, 2], "dtype": "float32", "data": [1, 2, 3, 4]}
    assert answer.headers["etag"] == '"1"'
    service.put("/tensors/life", content=answer.content)
    listed = {"name": "life", "shape": [2, 2], "dtype": "float32", "bytes": 16, "version": 2, "location": ["cpu"]}
    assert listed in service.get("/tensors").json()["tensors"]
    assert service.delete("/tensors/life").status_code == 200
    for method in ("GET", "DELETE", "PATCH"):
        refused(service.request(method, "/tensors/life"), 404, "not_found", "'life'")


def test_each_binary_form_is_kept_and_can_be_multiplied_again_and_again(service, npy):
    query = TABLE[:3]
    for request in (
        {"content": npy(TABLE)},
        {"content": npy(np.asfortranarray(TABLE))},
        {"content": npy(TABLE.astype(">f4"))},
        {"content": iter([npy(TABLE)[:5], npy(TABLE)[5:]])},
        {"content": npy(only=TABLE)},
        {"content": safetensors.numpy.save({"only": TABLE})},
        {"files": {"file": npy(TABLE)}},
    ):
        assert service.put("/tensors/table", **request).status_code == 200
        for _ in range(3):
            answer = service.post("/tensor/matmul?b=table&transpose_b=true", content=npy(query)).json()
            np.testing.assert_allclose(answer["result"], query.astype(np.float64) @ TABLE.T, atol=1e-3)
        np.testing.assert_array_equal(fetch(service, "table"), TABLE)


def test_get_takes_rows(service, npy, refused):
    service.put("/tensors/rows", content=npy(TABLE))
    np.testing.assert_array_equal(fetch(service, "rows", row=7, count=2), TABLE[7:9])
    np.testing.assert_array_equal(fetch(service, "rows", row=298, count=10**30), TABLE[298:])
    assert fetch(service, "rows", count=0).shape == (0, 128)
    refused(service.get("/tensors/rows?row=301"), 422, "shape", "300 rows")
    refused(service.get("/tensors/rows?row=-1"), 422, "argument", "row")
    refused(service.get("/tensors/rows?cont=1"), 422, "argument", "'count'?")


def test_what_cannot_be_put(service, npy, refused):
    refused(service.put("/tensors/.hidden", json=[1]), 422, "argument", "names match")
    refused(service.put("/tensors/bad"), 400, "format", "no tensor")
    refused(service.put("/tensors/bad", content=npy(a=TABLE, b=TABLE)), 422, "argument", "holds 2")
    refused(service.put("/tensors/bad", content=npy(TABLE)[:-4]), 400, "format", "announces")
    refused(service.put("/tensors/bad", json=[1], headers={"if-match": "*"}), 412, "version")
    assert service.get("/tensors/bad").status_code == 404


@pytest.mark.parametrize(
    ("query", "rows", "row", "expected"),
    [
        ("", [[7, 8]], 2, [[1, 2], [3, 4], [7, 8]]),
        ("", [7, 8], 2, [[1, 2], [3, 4], [7, 8]]),
        ("?row=0", [[7, 8]], 0, [[7, 8], [3, 4]]),
        ("?row=1", [[7, 8], [9, 16777217]], 1, [[1, 2], [7, 8], [9, 16777217]]),
        ("?rows=1,0", [[7, 8], [9, 0]], 1, [[9, 0], [7, 8]]),
    ],
)
def test_patch(service, query, rows, row, expected):
    version = service.put("/tensors/patched?input_dtype=int32", json=[[1, 2], [3, 4]]).json()["version"]
    answer = service.patch(f"/tensors/patched{query}", json=rows, headers={"if-match": f'"{version}"'}).json()
    assert (answer["row"], answer["shape"], answer["version"]) == (row, [len(expected), 2], version + 1)
    assert fetch(service, "patched").tolist() == expected
    assert answer["dtype"] == "int32"


def test_a_refused_patch_changes_nothing(service, npy, refused):
    service.put("/tensors/kept", json=[[1, 2], [3, 4]])
    for query, code, words in (
        ("row=3", "shape", "gap"),
        ("rows=2", "shape", "no row 2"),
        ("rows=-1", "shape", "no row -1"),
        ("rows=0,1", "shape", "1 were sent"),
        ("rows=1.5", "argument", "whole number"),
        ("rows=0&row=0", "argument", "not both"),
    ):
        refused(service.patch(f"/tensors/kept?{query}", json=[[7, 8]]), 422, code, words)
    refused(service.patch("/tensors/kept?rows=0,0", json=[[7, 8], [9, 0]]), 422, "argument", "twice")
    refused(service.patch("/tensors/kept", json=[[7, 8, 9]]), 422, "shape", "1x3")
    refused(service.patch("/tensors/kept", content=npy(np.array([[0.1, 0.2]]))), 422, "dtype", "float32")
    refused(service.patch("/tensors/kept", json=[[7, 8]], headers={"if-match": "9"}), 412, "version", "version 1")
    refused(service.patch("/tensors", json={"kept": [[7, 8]], "absent": [1]}), 404, "not_found", "'absent'")
    assert service.get("/tensors/kept").headers["etag"] == '"1"'
    assert fetch(service, "kept").tolist() == [[1, 2], [3, 4]]


def test_a_delete_that_names_rows_is_refused(service, refused):
    service.put("/tensors/whole", json=[1, 2])
    refused(service.delete("/tensors/whole?row=1"), 422, "argument", "'row'", "whole tensor")
    assert fetch(service, "whole").tolist() == [1, 2]


def test_a_stored_result_honours_if_match(service, refused):
    tag = service.put("/tensors/counter", json=[1]).headers["etag"]
    path, step = "/tensor/add?a=counter&store=counter", {"json": {"b": 1}, "headers": {"if-match": tag}}
    assert service.post(path, **step).status_code == 200
    refused(service.post(path, **step), 412, "version", "counter")
    assert fetch(service, "counter").tolist() == [2]


def test_a_request_sees_its_tensors_as_of_one_moment(service, npy):
    for name in ("left", "right"):
        service.put(f"/tensors/{name}", content=npy(np.zeros((1, 20_000), np.float32)))

    def write():
        for step in range(40):
            rows = np.full((1, 20_000), step, np.float32)
            left, right = service.patch("/tensors?row=0", content=npy(left=rows, right=rows)).json()["tensors"]
            assert left["version"] == right["version"] == step + 2

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        while not writer.done():
            answer = service.post("/tensor/subtract?a=left&b=right", headers={"accept": "application/x-npy"})
            assert not np.load(io.BytesIO(answer.content)).any()
        writer.result()


def test_appends_at_once_lose_no_row(service):
    service.put("/tensors/log", json={"shape": [0], "data": []})
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda value: service.patch("/tensors/log", json=[value]).json()["row"], range(40)))
    assert fetch(service, "log")[rows].tolist() == list(range(40))
