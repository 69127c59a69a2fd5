"""Concurrent queries against one resident matrix."""

import io
import json

import numpy as np
import pytest

import shunter
from shunter_service.admission.lanes import Lanes, Waiting
from tests.conformance.quantized import bound_of, matrix_in
from tests.service.connections import all_at_once

COUNT, WIDTH, K = 16_000, 256, 5
DOCS = np.random.default_rng(0).standard_normal((COUNT, WIDTH), np.float32)
SLOWLY = "?backend=cpu/scalar"  # A screened search may be too quick to be worth batching.
NPZ = {"accept": "application/x-npz"}
SCORES = {"op": "matmul", "a": "q", "b": {"ref": "library"}, "transpose_b": True, "out": "scores"}


def queries(*shape, seed):
    return np.random.default_rng(seed).standard_normal((*shape, WIDTH), np.float32)


def batch_sizes(answers):
    return [int(answer.headers.get("shunter-batch", 1)) for answer in answers]


def check_product(result, q):
    assert result.shape == (*q.shape[:-1], COUNT)
    assert (abs(result - q.astype(float) @ DOCS.T) <= 2e-5 * (abs(q) @ abs(DOCS).T)).all()


def put_pipeline(service, inputs, steps, outputs):
    inputs = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in inputs.items()}
    pipeline = {"version": 1, "inputs": inputs, "steps": steps, "outputs": outputs}
    assert service.put("/pipelines/lookup", json=pipeline).status_code == 200
    return "/pipelines/lookup/run"


@pytest.fixture(scope="module")
def library(service, npy):
    assert service.put("/tensors/library", content=npy(DOCS)).status_code == 200
    yield service
    service.delete("/pipelines/lookup")
    service.delete("/tensors/library")


def test_matmuls_share_a_batch_and_few_sizes_are_planned(library, npy):
    library.delete("/profile")
    asked = [queries(*shape, seed=seed) for seed, shape in enumerate([(1,), (3,), (), (2,), (1,)] * 3)]
    path = "/tensor/matmul?b=library&transpose_b=true"
    answers = all_at_once(library, [(path, npy(q), NPZ) for q in asked])
    assert max(batch_sizes(answers)) > 1
    for answer, q in zip(answers, asked, strict=True):
        check_product(np.load(io.BytesIO(answer.content))["result"], q)
    rows = library.get("/profile").json()["ops"]
    assert sum(row["calls"] for row in rows) < len(asked)
    assert {row["shapes"][0][0] for row in rows} <= {WIDTH, 1, 2, 3, 4, 8, 12, 16, 24}
    assert batch_sizes([library.post(path, content=npy(asked[0]), headers=NPZ)]) == [1]


def test_a_saved_pipeline_with_a_quantized_matrix_is_batched(library, npy, tmp_path):
    table = shunter.quantize(DOCS, 4)
    inputs = {"ids": {"dtype": "int64", "shape": [-1, 64]}}  # enough work to be worth batching
    shunter.default_runtime().compile(lambda ids: shunter.take(table, ids) @ table.T, inputs).save(tmp_path / "saved")
    assert library.put("/pipelines/lookup", content=(tmp_path / "saved").read_bytes()).status_code == 200
    asked = [seed + np.arange(64 + seed % 2 * 64).reshape(-1, 64) for seed in range(8)]
    answers = all_at_once(library, [("/pipelines/lookup/run", npy(ids=ids), NPZ) for ids in asked])
    assert max(batch_sizes(answers)) > 1
    w = matrix_in(table)
    for answer, ids in zip(answers, asked, strict=True):
        assert (abs(np.load(io.BytesIO(answer.content))["output"] - w[ids] @ w.T) <= bound_of(w[ids], table)).all()


def test_the_resident_matrix_may_come_first(library, npy):
    asked = [queries(1 + seed % 3, seed=seed) for seed in range(8)]
    answers = all_at_once(library, [("/tensor/matmul?a=library", npy(b=q.T), NPZ) for q in asked])
    assert max(batch_sizes(answers)) > 1
    for answer, q in zip(answers, asked, strict=True):
        check_product(np.load(io.BytesIO(answer.content))["result"].T, q)


@pytest.mark.parametrize(("rows", "mask_rows"), [(1, []), (1, [1]), (-1, []), (-1, [1]), ("queries", ["queries"])])
def test_each_search_has_its_own_filter(library, npy, rows, mask_rows):
    top = {"op": "topk", "x": "scores", "k": K, "mask": "mask", "out": ["best", "index"]}
    inputs = {"q": ("float32", [rows, WIDTH]), "mask": ("bool", [*mask_rows, -1])}
    path, asked = put_pipeline(library, inputs, [SCORES, top], ["best", "index"]), []
    for seed in range(8):
        count = 1 if rows == 1 else 1 + seed % 3
        shape = [count if size == "queries" else size for size in mask_rows]
        asked.append((queries(count, seed=seed), np.random.default_rng(seed).random((*shape, COUNT)) < 0.01))
    answers = all_at_once(library, [(path + SLOWLY, npy(q=q, mask=mask)) for q, mask in asked])
    assert max(batch_sizes(answers)) > 1
    for answer, (q, mask) in zip(answers, asked, strict=True):
        scores = np.where(mask, q.astype(float) @ DOCS.T, -np.inf)
        assert answer.json()["outputs"]["index"] == np.argsort(-scores)[:, :K].tolist()
        assert answer.json()["shapes"]["best"] == [len(q), K]


def test_a_bad_request_fails_alone(library):
    steps = [{"op": "take", "x": {"ref": "library"}, "indices": "row", "out": "q"}, SCORES]
    steps.append({"op": "argmax", "x": "scores", "axis": -1, "out": "nearest"})
    path = put_pipeline(library, {"row": ("int64", [1, 1])}, steps, ["nearest"])
    rows = [5, 6, 7, COUNT, 8, 9]
    answers = all_at_once(library, [(path, json.dumps([[row]])) for row in rows])
    assert answers.pop(3).status_code == 422
    assert [answer.json()["outputs"]["nearest"] for answer in answers] == [[[row]] for row in (5, 6, 7, 8, 9)]
    assert max(batch_sizes(all_at_once(library, [(path + SLOWLY, "[[1]]")] * 6))) > 1


def test_pins_explain_and_store_keep_their_meaning(library, npy):
    q, path = queries(1, seed=0), "/tensor/matmul?b=library&transpose_b=true&"
    options = ["backend=cpu/scalar", "backend=cpu/blas", "explain=true", "store=scored"] * 4
    answers = all_at_once(library, [(path + option, npy(q)) for option in options])
    assert {answer.json()["backend"] for answer in answers[0::4]} == {"cpu/scalar"}
    assert {answer.json()["backend"] for answer in answers[1::4]} == {"cpu/blas"}
    assert all(answer.json()["decision"]["candidates"] for answer in answers[2::4])
    assert sorted(answer.json()["stored"][0]["version"] for answer in answers[3::4]) == [1, 2, 3, 4]
    assert max(batch_sizes(answers[0::4])) > 1
    assert max(batch_sizes(answers[2::4] + answers[3::4])) == 1
    check_product(np.load(io.BytesIO(library.get("/tensors/scored", headers=NPZ).content))["scored"], q)
    library.delete("/tensors/scored")


def test_deterministic_batches_nothing(start_service, npy):
    service = start_service("--deterministic")
    service.put("/tensors/library", content=npy(DOCS))
    answers = all_at_once(service, [("/tensor/matmul?b=library&transpose_b=true", npy(queries(seed=0)), NPZ)] * 8)
    assert batch_sizes(answers) == [1] * 8
    assert len({answer.content for answer in answers}) == 1


def test_a_turn_takes_those_with_the_first_ones_key_until_the_batch_is_full():
    lanes = Lanes()
    lane = lanes.lane_for(0.01)
    for job, (key, share) in enumerate(
        [("a", 0.5), (None, 0), ("b", 2), ("a", 0.75), ("a", 0.5), (None, 0), ("b", 0.1)]
    ):
        lanes.join(lane, Waiting(job, object(), key, share), lambda: None)
    assert [lanes.next_turn(lane) for _ in range(8)] == [[0, 4], [1], [2], [3], [5], [6], [], []]
