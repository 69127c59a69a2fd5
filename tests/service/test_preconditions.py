"""If-Match and If-None-Match, against what section 13 of RFC 9110 asks."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from tests.service.conftest import running_service
from tests.service.connections import Pending, paused

SAVED = {"accept": "application/x-safetensors"}


def adding(b):
    steps = [{"op": "add", "a": "x", "b": b, "out": "y"}]
    return {"version": 1, "inputs": {"x": {"shape": [1]}}, "steps": steps, "outputs": ["y"]}


# Header lines, where TAG is what stands between the present tag's quotes; and the status of a read and of a write.
CASES = [
    ([("if-match", '"TAG"')], 200, 200),
    ([("if-match", "TAG")], 200, 200),
    ([("if-match", "*")], 200, 200),
    ([("if-match", '"old" ,, W/"x",\t"TAG"')], 200, 200),
    ([("if-match", '"old"'), ("if-match", '"TAG"'), ("if-match", '"older"')], 200, 200),
    ([("if-match", '"old"')], 412, 412),
    ([("if-match", 'W/"TAG"')], 412, 412),
    ([("if-match", '"a,TAG,b"')], 412, 412),
    ([("if-match", '"*"')], 412, 412),
    ([("if-match", "")], 412, 412),
    ([("if-none-match", "*")], 304, 412),
    ([("if-none-match", '"TAG"')], 304, 412),
    ([("if-none-match", '"old", W/"TAG"')], 304, 412),
    ([("if-none-match", '"old"'), ("if-none-match", '"TAG"'), ("if-none-match", '"older"')], 304, 412),
    ([("if-none-match", '"old", "a,TAG,b", "*"')], 200, 200),
    ([("if-none-match", '"TAG"'), ("if-match", '"old"')], 412, 412),
    ([("if-none-match", '"TAG"'), ("if-match", '"TAG"')], 304, 412),
    ([("if-none-match", '"old"'), ("if-match", '"TAG"')], 200, 200),
]
TENSOR, PIPELINE = "/tensors/guarded", "/pipelines/guarded"
FIRST = {TENSOR: [1], PIPELINE: adding(1)}
RUN = {"inputs": {"x": [5]}}


@pytest.mark.parametrize(
    ("resource", "method", "path", "body"),
    [
        (TENSOR, "GET", TENSOR, None),
        (TENSOR, "GET", f"{TENSOR}?count=1", None),
        (TENSOR, "HEAD", TENSOR, None),
        (TENSOR, "PUT", TENSOR, [2]),
        (TENSOR, "PATCH", TENSOR, [2]),
        (TENSOR, "DELETE", TENSOR, None),
        (TENSOR, "PATCH", "/tensors", {"guarded": [2]}),
        (TENSOR, "POST", "/tensor/abs?store=guarded", {"x": [2]}),
        (TENSOR, "POST", f"{PIPELINE}/run", RUN | {"store": "guarded"}),
        (PIPELINE, "GET", PIPELINE, None),
        (PIPELINE, "HEAD", PIPELINE, None),
        (PIPELINE, "PUT", PIPELINE, adding(2)),
        (PIPELINE, "DELETE", PIPELINE, None),
        (PIPELINE, "POST", f"{PIPELINE}/run", RUN),
    ],
)
def test_each_route_honours_each_form(module_service, refused, resource, method, path, body):
    service = module_service
    service.put(PIPELINE, json=FIRST[PIPELINE]).raise_for_status()
    for lines, of_read, of_write in CASES:
        tag = service.put(resource, json=FIRST[resource]).headers["etag"]
        before = service.get(resource)
        headers = [(name, value.replace("TAG", tag.strip('"'))) for name, value in lines]
        answer = service.request(method, path, json=body, headers=headers)
        assert answer.status_code == (of_read if method in ("GET", "HEAD") else of_write), lines
        if answer.status_code == 304:
            assert (answer.headers["etag"], answer.headers["vary"], answer.content) == (tag, "Accept", b"")
            assert "content-length" not in answer.headers
        elif answer.status_code == 412 and method != "HEAD":
            refused(answer, 412, "version", "guarded")
        after = service.get(resource)
        is_written = answer.status_code == 200 and method not in ("GET", "HEAD") and body != RUN
        assert (after.content != before.content, after.headers.get("etag") != tag) == (is_written, is_written), lines


@pytest.mark.parametrize(("path", "body"), [("/tensors/absent", [1]), ("/pipelines/absent", adding(1))])
def test_a_name_that_does_not_exist(module_service, refused, path, body):
    service = module_service
    old = service.put(path, json=body).headers["etag"]
    service.delete(path).raise_for_status()
    for value in ("*", old):
        refused(service.put(path, json=body, headers={"if-match": value}), 412, "version", "does not exist")
        for method in ("GET", "DELETE"):
            for header in ("if-match", "if-none-match"):
                refused(service.request(method, path, headers={header: value}), 404, "not_found")
    assert service.put(path, json=body, headers={"if-none-match": "*"}).headers["etag"] != old
    refused(service.delete(path, headers={"if-match": old}), 412, "version")


def test_faults_of_the_request_come_first_and_those_of_its_body_last(module_service, refused):
    service, stale = module_service, {"if-match": '"0"'}
    service.put("/tensors/used", json=[1])
    service.put("/pipelines/user", json=adding({"ref": "used"}))
    refused(service.delete("/tensors/used", headers=stale), 409, "in_use")
    refused(service.get("/tensors/used", headers=stale | {"accept": "image/png"}), 406, "not_acceptable")
    refused(service.get("/tensors/used?row=9", headers={"if-none-match": "*"}), 422, "shape")
    refused(service.put("/tensors/used?heder=1", json=[1], headers=stale), 422, "argument")
    refused(service.patch("/tensors", json={"used": [1], "unknown": [1]}, headers=stale), 404, "not_found")
    refused(service.post("/pipelines/unknown/run", json=RUN, headers=stale), 404, "not_found")
    refused(Pending(service, "/tensors/used", b"[", stale, "PUT", length=1 << 40).answer(), 413, "limit")
    for method, path in (("PUT", "/tensors/used"), ("PATCH", "/tensors/used"), ("PUT", "/pipelines/user")):
        refused(service.request(method, path, content=b"[1, ", headers=stale), 412, "version")


def test_a_refused_upload_is_not_asked_for(module_service):
    module_service.put("/tensors/there", json=[1])
    head = "PUT /tensors/there HTTP/1.1\r\nhost: localhost\r\ncontent-length: 50000000\r\nexpect: 100-continue\r\n"
    with socket.create_connection(("127.0.0.1", module_service.port), timeout=30) as connection:
        connection.sendall(f"{head}if-none-match: *\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 412")


def test_every_tensor_of_a_write_must_pass(module_service, refused):
    service = module_service
    for name in ("pair.values", "pair.indices", "pair.indices"):
        service.put(f"/tensors/{name}", json=[1])
    rows = {"pair.values": [2], "pair.indices": [2]}
    for headers in ({"if-match": '"1"'}, {"if-none-match": '"2"'}):
        refused(service.patch("/tensors", json=rows, headers=headers), 412, "version", "pair.indices")
        answer = service.post("/tensor/topk?store=pair", json={"x": [3, 4], "k": 1}, headers=headers)
        refused(answer, 412, "version", "pair.indices")
    answer = service.patch("/tensors", json=rows, headers={"if-match": '"1", "2"'})
    assert [x["version"] for x in answer.json()["tensors"]] == [2, 3]


@pytest.mark.parametrize("path", ["/tensors", "/pipelines"])
def test_a_listing_exists_and_has_no_tag(module_service, path):
    asked = [("if-match", "*"), ("if-match", '"1"'), ("if-none-match", "*"), ("if-none-match", '"1"')]
    assert [module_service.get(path, headers=[line]).status_code for line in asked] == [200, 412, 304, 200]


def test_a_saved_files_tag_follows_the_tensors_in_it(module_service):
    service, path = module_service, "/pipelines/saved"
    service.put("/tensors/weight", json=[1])
    own = service.put(path, json=adding({"ref": "weight"})).headers["etag"]
    saved = service.get(path, headers=SAVED).headers["etag"]
    assert service.get(path, headers=SAVED | {"if-none-match": own}).status_code == 200
    assert service.get(path, headers=SAVED | {"if-none-match": saved}).status_code == 304
    service.patch("/tensors/weight?row=0", json=[2])
    assert service.get(path, headers={"if-none-match": own}).status_code == 304
    newer = service.get(path, headers=SAVED | {"if-none-match": saved})
    assert newer.status_code == 200
    assert service.delete(path, headers={"if-match": saved}).status_code == 412
    assert service.delete(path, headers={"if-match": newer.headers["etag"]}).status_code == 200


@pytest.mark.parametrize(
    ("resource", "method", "path", "body_of"),
    [
        ("/tensors/raced", "PUT", "/tensors/raced", lambda n: [n]),
        ("/tensors/result", "POST", "/tensor/abs?store=result", lambda n: {"x": [n]}),
        ("/pipelines/raced", "PUT", "/pipelines/raced", adding),
    ],
)
def test_of_racing_writers_exactly_one_wins(module_service, resource, method, path, body_of):
    service, headers = module_service, {"if-none-match": "*"}
    for _ in range(2):
        with paused(service):
            pending = [Pending(service, path, json.dumps(body_of(n)).encode(), headers, method) for n in range(12)]
        statuses = [each.answer().status_code for each in pending]
        assert sorted(statuses) == [200] + [412] * 11
        stored, winner = service.get(resource), statuses.index(200)
        assert stored.json() == adding(winner) or stored.json()["data"] == [winner]
        headers = {"if-match": stored.headers["etag"]}


def test_a_write_during_an_upload_is_noticed(module_service, refused):
    service, body = module_service, json.dumps(adding(1)).encode()
    with closing(Pending(service, "/pipelines/late", body[:20], {"if-none-match": "*"}, "PUT", len(body))) as slow:
        service.put("/pipelines/late", json=adding(2)).raise_for_status()
        slow.connection.send(body[20:])
        refused(slow.answer(), 412, "version")
    assert service.get("/pipelines/late").json() == adding(2)


def test_a_run_is_of_the_pipeline_that_it_names(module_service):
    service = module_service
    with ThreadPoolExecutor(1) as pool, httpx.Client(base_url=service.base_url, trust_env=False) as other:
        for number in range(10):
            tag = service.put("/pipelines/moving", json=adding(number)).headers["etag"]
            replacing = pool.submit(other.put, "/pipelines/moving", json=adding(-1))
            while (answer := service.post("/pipelines/moving/run", json=RUN, headers={"if-match": tag})).is_success:
                assert answer.json()["outputs"]["y"] == [5 + number]
            assert (answer.status_code, replacing.result().status_code) == (412, 200)


def test_tags_outlive_a_restart_and_guard_what_is_not_loaded(tmp_path, refused):
    with running_service(tmp_path / "log") as service:
        broken = service.put("/pipelines/broken", json=adding(1)).headers["etag"]
        (file,) = tmp_path.rglob("*.safetensors")
        sound = service.put("/pipelines/sound", json=adding(1)).headers["etag"]
    file.unlink()
    with running_service(tmp_path / "log") as service:
        assert service.get("/pipelines/sound", headers={"if-none-match": sound}).status_code == 304
        refused(service.get("/pipelines/broken", headers={"if-match": sound}), 409, "not_loaded")
        refused(service.put("/pipelines/broken", json=adding(2), headers={"if-none-match": "*"}), 412, "version")
        assert service.put("/pipelines/broken", json=adding(2), headers={"if-match": broken}).status_code == 200
