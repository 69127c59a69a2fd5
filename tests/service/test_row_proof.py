"""A batch gives each request what it would get alone, or its graph is not batched."""

import json
import random

import numpy as np
import pytest

import shunter
from shunter._pipeline.inputs import as_tensor
from shunter_service.admission.batching import Batcher, unstack

WIDTH, COUNT = 4, 6
SCORES = {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "x"}


@pytest.fixture(scope="module")
def runtime():
    with shunter.Runtime(tuning="off") as runtime:
        yield runtime


def load(runtime, inputs, steps):
    rng = np.random.default_rng(0)
    tensors = {"docs": rng.standard_normal((COUNT, WIDTH)), "ids": np.arange(COUNT) * 10}
    tensors |= {"square": rng.standard_normal((COUNT, COUNT)), "column": rng.standard_normal((COUNT, 1))}
    declared = {name: {"dtype": x.dtype.name, "shape": [-1] * x.ndim} for name, x in inputs.items()}
    outputs = np.ravel(steps[-1]["out"]).tolist()
    text = json.dumps({"version": 1, "inputs": declared, "steps": steps, "outputs": outputs})
    return runtime.load_pipeline(text, tensors)


def check_batch(runtime, steps, requests):
    """Gives the number of batches that the requests need, or None if one of them cannot be batched."""
    pipeline, batcher, batches = load(runtime, requests[0], steps), Batcher(runtime._engine), {}
    alone = [pipeline(**request) for request in requests]
    for request, expected in zip(requests, alone, strict=True):
        query = batcher.query(pipeline._latest(), [as_tensor(runtime._engine, x) for x in request.values()], None)
        if query is None:
            return None
        batches.setdefault(query.key, []).append((query, expected))
    for batch in batches.values():
        queries = [query for query, _ in batch]
        linked, inputs = batcher.stack(queries)
        results = dict(zip(linked.plans.graph.outputs, linked.plans.run(inputs + linked.refs), strict=True))
        parts = unstack(queries, {name: x.numpy() for name, x in results.items()})
        for part, (_, expected) in zip(parts, batch, strict=True):
            for name, x in expected.items():
                np.testing.assert_allclose(part[name], x.numpy(), rtol=1e-9, atol=1e-9, strict=True, err_msg=str(steps))
    return len(batches)


@pytest.mark.parametrize("mask_rows", [lambda rows: (), lambda rows: (1,), lambda rows: (rows,)])
def test_searches_of_any_number_of_queries_share_a_batch_with_their_own_filters(runtime, mask_rows):
    rng = np.random.default_rng(1)
    requests = [
        {"q": rng.standard_normal((rows, WIDTH)), "mask": rng.random((*mask_rows(rows), COUNT)) < 0.7}
        for rows in (1, 3, 2, COUNT)
    ]
    steps = [SCORES, {"op": "topk", "x": "x", "k": 2, "mask": "mask", "out": ["best", "index"]}]
    assert check_batch(runtime, steps, requests) == 1


@pytest.mark.parametrize(
    "step",
    [
        {"op": "softmax", "x": "x", "axis": 0},
        {"op": "sum", "x": "x"},
        {"op": "topk", "x": "x", "k": 1, "axis": 0, "out": ["y", "z"]},
        {"op": "add", "a": "x", "b": {"ref": "square"}},
        {"op": "matmul", "a": "x", "b": "x"},
        {"op": "matmul", "a": {"ref": "square"}, "b": "x"},
        {"op": "slice", "x": "x", "stop": 2},
        {"op": "reshape", "x": "x", "shape": [-1]},
        {"op": "take", "x": "x", "indices": [0]},
        {"op": "attention", "q": "x", "k": "x", "v": "x"},
        {"op": "concat", "tensors": ["x", "x"]},
    ],
    ids=lambda step: step["op"],
)
def test_a_step_that_mixes_rows_is_not_batched(runtime, step):
    assert check_batch(runtime, [SCORES, {"out": "y"} | step], [{"q": np.ones((COUNT, WIDTH))}] * 2) is None


def random_step(rng, names):
    x, axis = names[-1], rng.choice([0, 1, -1, -1])
    other = rng.choice([*names, "extra", 2.0, {"ref": "column"}, {"ref": "ids"}, {"ref": "square"}])
    flags = {"transpose_a": rng.random() < 0.2, "transpose_b": rng.random() < 0.5}
    return rng.choice(
        [
            {"op": "add", "a": x, "b": other},
            {"op": "multiply", "a": other, "b": x},
            {"op": "softmax", "x": x, "axis": axis},
            {"op": "sum", "x": x, "axis": rng.choice([axis, None]), "keepdims": rng.random() < 0.5},
            {"op": "argmax", "x": x, "axis": rng.choice([axis, None])},
            {"op": "layer_norm", "x": x},
            {"op": "transpose", "x": x},
            {"op": "reshape", "x": x, "shape": rng.choice([[-1], [1, -1], [-1, 1], [-1, 2, 3], [-1, COUNT]])},
            {"op": "slice", "x": x, "axis": axis, "stop": 2},
            {"op": "index", "x": x, "index": rng.choices([[], [], [], 0, [1], None, "..."], k=rng.randint(1, 3))},
            {"op": rng.choice(["cumulative_sum", "sort"]), "x": x, "axis": axis},
            {"op": "matmul", "a": x, "b": other} | flags,
            {"op": "matmul", "a": other, "b": x} | flags,
        ]
    )


def test_random_graphs(runtime):
    rng, numbers, outcomes = random.Random(0), np.random.default_rng(0), []
    while len(outcomes) < 250:
        by_columns = {"op": "matmul", "a": {"ref": "docs"}, "b": "q", "out": "x"}
        first, shape = rng.choice(
            [
                *[(SCORES, lambda rows: (rows, WIDTH))] * 3,
                (SCORES, lambda rows: (rows, 2, WIDTH)),
                (rng.choice([SCORES, by_columns]), lambda rows: (WIDTH,)),
                (by_columns, lambda rows: (WIDTH, rows)),
            ]
        )
        extra = rng.choice([lambda rows: (), lambda rows: (COUNT,), lambda rows: (1, COUNT), lambda rows: (rows, 1)])
        steps = [first]
        for number in range(rng.randint(1, 3)):
            steps.append(random_step(rng, [step["out"] for step in steps]) | {"out": f"x{number}"})
        sizes = rng.choice([(1, 1, 1), (2, 2, 1, 3), (COUNT, COUNT)])
        requests = [{"q": numbers.normal(size=shape(n)), "extra": numbers.normal(size=extra(n))} for n in sizes]
        try:
            pipeline = load(runtime, requests[0], steps)
            [pipeline(**request) for request in requests]
        except shunter.ShunterError:
            continue
        outcomes.append(check_batch(runtime, steps, requests))
    assert 60 < outcomes.count(None) < 190
