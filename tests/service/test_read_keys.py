"""A read key may compute, and read all but the snapshot."""

import os
import socket

import numpy as np
import pytest

from shunter_service.http.app import ROUTERS
from tests.service.conftest import running_service

FULL = {"authorization": "Bearer full-key"}
PIPELINE = {
    "version": 2,
    "inputs": {"x": {"dtype": "float32", "shape": [-1]}},
    "steps": [{"op": "add", "a": "x", "b": {"ref": "t"}, "out": "y"}],
    "outputs": ["y"],
}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    flags = ("--api-key", "full-key", "--read-key", "first-reader", "--read-key", "second-reader")
    with running_service(tmp_path_factory.mktemp("read") / "log", *flags) as client:
        client.put("/tensors/t", json=[1, 2], headers=FULL).raise_for_status()
        client.put("/pipelines/p", json=PIPELINE, headers=FULL).raise_for_status()
        client.headers["authorization"] = "Bearer second-reader"
        yield client
        client.get("/first-reader")
        assert [(x["name"], x["version"]) for x in client.get("/tensors").json()["tensors"]] == [("t", 1)]
    assert "-reader" not in client.log.read_text()


def test_it_computes(reader):
    inference = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 1]}]}
    assert reader.post("/tensor/negative?x=t").json()["result"] == [-1, -2]
    assert reader.post("/pipelines/p/run", json=[1, 1]).json()["outputs"] == {"y": [2, 3]}
    assert reader.post("/v2/models/p/infer", json=inference).json()["outputs"][0]["data"] == [2, 3]
    assert reader.post("/v2/repository/index", headers={"authorization": "Bearer first-reader"}).status_code == 200


def test_every_route_but_those_that_compute_is_read_or_refused(reader, refused):
    for route in (route for router in ROUTERS for route in router.routes if route.methods != {"POST"}):
        (method,) = route.methods
        path = route.path.format(name="t" if route.path.startswith("/tensors") else "p", version=1)
        answer = reader.request(method, path, json=None if method in ("GET", "DELETE") else [3, 4])
        if method == "GET" and path != "/snapshot":
            assert answer.status_code == 200, path
        else:
            refused(answer, 403, "forbidden", "read key")
    assert [reader.head("/snapshot", headers=key).status_code for key in ({}, FULL)] == [403, 200]


@pytest.mark.parametrize("path", ["/tensor/abs", "/pipelines/p/run"])
def test_store_is_refused_however_it_is_given(reader, refused, npy, path):
    x = np.ones(2, np.float32)
    body = {"x": [1, 1]} if "abs" in path else {"inputs": {"x": [1, 1]}}
    for _ in range(2):  # The second is answered as a repeat.
        assert reader.post(path, json=body).status_code == 200
    for answer in (
        reader.post(f"{path}?store=t", json=body),
        reader.post(f"{path}?%73tore=new", json=body),
        reader.post(path, json=body | {"store": "t"}),
        reader.post(path, data={"store": "new"}, files={"x": npy(x)}),
        reader.post(path, content="x=t&store=new", headers={"content-type": "application/x-www-form-urlencoded"}),
    ):
        refused(answer, 403, "forbidden", "store")
    assert reader.post(path, content=npy(x=x, store=np.array("new"))).is_client_error  # It holds only numbers.
    assert reader.get("/tensors/new").status_code == 404


@pytest.mark.parametrize("start", ["PUT /tensors/t", "PATCH /tensors", "PUT /pipelines/p", "POST /tensor/abs?store=t"])
def test_a_write_is_refused_before_its_body_is_asked_for(reader, start):
    head = "Host: localhost\r\nAuthorization: Bearer first-reader\r\nContent-Length: 1000000\r\nExpect: 100-continue"
    with socket.create_connection(("127.0.0.1", reader.port), 30) as connection:
        connection.sendall(f"{start} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 403 ")


def test_with_read_keys_alone_writes_need_the_generated_key(start_service, tmp_path):
    service = start_service("--data-dir", tmp_path / "data", env=os.environ | {"SHUNTER_READ_KEY": "one\nand two\n"})
    generated = (tmp_path / "data" / "shunter-api-key").read_text().strip()
    statuses = [
        service.put("/tensors/t", json=[1], headers={"authorization": f"Bearer {key}"}).status_code
        for key in ("one", "and two", "two", generated)
    ]
    assert statuses == [403, 403, 401, 200]
    assert service.get("/tensors").status_code == 401
