"""An ONNX encoder as a step before a search of a live table, under concurrent requests."""

import json

import numpy as np
import pytest

from tests.service.connections import all_at_once
from tests.service.test_batching import COUNT, DOCS, WIDTH, batch_sizes
from tests.service.test_row_proof import ref, step

onnx = pytest.importorskip("onnx")

WORDS = np.random.default_rng(1).standard_normal((50, WIDTH), np.float32) / 8
TENANTS, IDS = np.arange(COUNT) % 4, 1000 + np.arange(COUNT)
SEARCH = {
    "version": 2,
    "inputs": {"tokens": {"dtype": "int64", "shape": [1, "length"]}, "tenant": {"dtype": "int64", "shape": []}},
    "sizes": {"k": 10},
    "steps": [
        {"pipeline": "encoder", "inputs": {"input_ids": "tokens"}, "out": ["hidden"]},
        step("mean", "pooled", x="hidden", axis=1),
        step("norm", "length of it", x="pooled"),
        step("divide", "q", a="pooled", b="length of it"),
        step("matmul", "products", a="q", b=ref("docs"), transpose_b=True),
        step("divide", "cosines", a="products", b=ref("norms")),
        step("equal", "own", a=ref("tenants"), b="tenant"),
        step("topk", ["best", "index"], x="cosines", k="k", mask="own"),
        step("take", "id", x=ref("ids"), indices="index", fill=-1),
    ],
    "outputs": ["id", "best", "q"],
}


def encoder():
    """One layer of attention over the words."""
    node, tensor = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    nodes = [
        node("Gather", ["words", "input_ids"], ["x"]),
        node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["x", "keys"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "x"], ["hidden"]),
    ]
    inputs = [tensor("input_ids", onnx.TensorProto.INT64, ["batch", "length"])]
    outputs = [tensor("hidden", onnx.TensorProto.FLOAT, ["batch", "length", WIDTH])]
    graph = onnx.helper.make_graph(nodes, "encoder", inputs, outputs, [onnx.numpy_helper.from_array(WORDS, "words")])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]).SerializeToString()


def expected_hits(tokens, tenant, k):
    x = WORDS[tokens].astype(np.float64)
    weights = np.exp(x @ x.T)
    q = (weights / weights.sum(1, keepdims=True) @ x).mean(0)
    cosines = DOCS @ q / np.linalg.norm(q) / np.linalg.norm(DOCS, axis=1)
    best = [row for row in np.argsort(-cosines) if TENANTS[row] == tenant][:k]
    return IDS[best].tolist() or [-1] * k, cosines[best]


@pytest.fixture(scope="module")
def search(module_service, npy):
    tensors = {"docs": DOCS, "norms": np.linalg.norm(DOCS, axis=1), "tenants": TENANTS, "ids": IDS}
    for name, array in tensors.items():
        module_service.put(f"/tensors/{name}", content=npy(array)).raise_for_status()
    module_service.put("/pipelines/encoder", content=encoder()).raise_for_status()
    module_service.put("/pipelines/search", json=SEARCH).raise_for_status()
    return module_service


def request(tokens, tenant, k):
    path = "/pipelines/search/run?backend=cpu/scalar"  # a quicker search might not be worth batching
    return path, json.dumps({"inputs": {"tokens": [tokens], "tenant": tenant}, "sizes": {"k": k}})


def test_requests_of_any_length_and_tenant_share_the_search(search):
    """No two have the same length, and tenant 4 has no rows."""
    asked = [(list(range(at, 2 * at + 2)), at % 5, 3 if at % 3 else 7) for at in range(15)]
    answers = all_at_once(search, [request(*each) for each in asked])
    assert max(batch_sizes(answers)) > 1
    for answer, each in zip(answers, asked, strict=True):
        path, body = request(*each)
        found, alone = answer.json()["outputs"], search.post(path, content=body).json()["outputs"]
        ids, cosines = expected_hits(*each)
        assert list(found) == SEARCH["outputs"]
        assert found["id"] == alone["id"] == [ids]
        assert found["q"] == alone["q"]
        np.testing.assert_allclose(found["best"][0][: len(cosines)], cosines, atol=1e-5)


def test_a_request_whose_encoder_fails_fails_alone(search):
    asked = [([*range(48), len(WORDS) if at == 3 else at], 1, 2) for at in range(8)]
    answers = all_at_once(search, [request(*each) for each in asked])
    assert answers.pop(3).status_code == 422
    assert [answer.json()["outputs"]["id"][0] for answer in answers] == [
        expected_hits(*each)[0] for each in asked if len(WORDS) not in each[0]
    ]
    assert max(batch_sizes(answers)) > 1
