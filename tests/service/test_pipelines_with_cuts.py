"""Stored pipelines that write, branch, loop, or have sizes that depend on values."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.http as triton

import shunter

X = {"x": {"shape": [-1]}}


def put(service, name, function, inputs=X):
    text = shunter.default_runtime().compile(function, inputs, "y").to_json()
    return service.put(f"/pipelines/{name}", content=text)


def test_a_result_whose_size_depends_on_values(module_service):
    def large_ones(x):
        kept = x[x > 1]
        kept[:1] = 0
        return shunter.cond(x[0] > 0, lambda: kept, lambda: -kept)

    assert put(module_service, "large", large_ones).is_success
    for x, y in (([1, 5, 0, 7], [0, 7]), ([-1, 2, 3], [0, -3]), ([1], [])):
        answer = module_service.post("/pipelines/large/run?explain=true", json={"inputs": {"x": x}}).json()
        assert (answer["outputs"]["y"], answer["shapes"]["y"]) == (y, [len(y)])
        assert "cut at step 2" in answer["decision"]["reason"]
    given = triton.InferInput("x", [3], "FP32").set_data_from_numpy(np.array([2, 0, 3], "float32"))
    with triton.InferenceServerClient(module_service.base_url.netloc.decode()) as client:
        assert client.get_model_metadata("large")["outputs"][0]["shape"] == [-1]
        assert client.infer("large", [given]).as_numpy("y").tolist() == [0, 3]


def test_an_answer_that_turns_out_too_large_as_text(module_service, refused):
    put(module_service, "count", lambda x: shunter.arange(x.astype("int64").sum()))
    assert module_service.post("/pipelines/count/run", json={"inputs": {"x": [3]}}).json()["outputs"]["y"] == [0, 1, 2]
    for count in (2e7, 1e12):
        assert module_service.post("/pipelines/count/run", json={"inputs": {"x": [count]}}).status_code == 413


def test_a_write_to_an_input_or_a_ref_is_refused(module_service, refused):
    refused(put(module_service, "bump", lambda x: x.__iadd__(1)), 422, "argument", "writes to the input 'x'")
    module_service.put("/tensors/table", json=[1, 2])
    steps = [{"op": "index", "x": {"ref": "table"}, "index": [[1]], "out": "y"}, {"op": "assign", "x": "y", "value": 0}]
    document = json.dumps({"version": 2, "steps": steps, "outputs": "y"})
    refused(module_service.put("/pipelines/clear", content=document), 422, "argument", "ref or weight 'table'")


def test_an_endless_loop_ends_at_the_timeout_and_others_are_answered(start_service, refused):
    service = start_service("--timeout", "2")
    put(service, "spin", lambda x: shunter.while_loop(lambda y: y.sum() > 0, lambda y: y * 1, x))
    with ThreadPoolExecutor(1) as pool:
        spinning = pool.submit(service.post, "/pipelines/spin/run", json={"inputs": {"x": [1]}})
        time.sleep(0.3)
        assert service.post("/tensor/sum", json={"x": [1, 2]}).json()["result"] == 3
        refused(spinning.result(), 504, "timeout")
    assert service.post("/pipelines/spin/run", json={"inputs": {"x": [0]}}).json()["outputs"]["y"] == [0]
