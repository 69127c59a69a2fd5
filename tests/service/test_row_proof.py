"""A batch gives each request what it would get alone, or its graph is not batched."""

import json
import random

import numpy as np
import pytest

import shunter
from shunter._ops import OPS
from shunter._pipeline.inputs import as_tensor
from shunter.serving.batches import Batch, Batcher
from shunter.serving.runs import PreparedRun

WIDTH, COUNT = 4, 6
SCORES = {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "x"}
_RANDOM = np.random.default_rng(0)
TENSORS = {
    "docs": _RANDOM.standard_normal((COUNT, WIDTH)),
    "ids": np.arange(COUNT) * 10,
    "square": _RANDOM.standard_normal((COUNT, COUNT)),
    "column": _RANDOM.standard_normal((COUNT, 1)),
    "tenants": np.arange(COUNT) % 3,
    "words": _RANDOM.standard_normal((9, WIDTH)),
}


@pytest.fixture(scope="module")
def runtime():
    with shunter.Runtime(tuning="off") as runtime:
        yield runtime


def step(op, out, **arguments):
    return {"op": op, "out": out, **arguments}


def ref(name):
    return {"ref": name}


def load(runtime, inputs, steps, outputs=None):
    declared = {name: {"dtype": x.dtype.name, "shape": [-1] * x.ndim} for name, x in inputs.items() if name != "k"}
    outputs = outputs or np.ravel(steps[-1]["out"]).tolist()
    text = json.dumps({"version": 2, "inputs": declared, "sizes": {"k": 2}, "steps": steps, "outputs": outputs})
    return runtime.load_pipeline(text, TENSORS)


def batches_of(runtime, pipeline, requests, tables=()):
    """Checks each request's results. None if one of them cannot be batched."""
    batcher, batches = Batcher(runtime), {}
    for request in requests:
        linked, inputs = pipeline._latest().taking_sizes(request)
        query, made = batcher.query(linked, [as_tensor(runtime._engine, x) for x in inputs.values()], tables), {}
        if query is None:
            return None
        if query.front:
            made = PreparedRun(runtime, query.front, query.inputs).run().results
            query = batcher.after_front(query, made)
        batches.setdefault(query.key, []).append((query, made, pipeline(**request)))
    stacked, message = [], pipeline.to_json()
    for members in batches.values():
        stacked.append(batch := Batch([query for query, _, _ in members]))
        results = PreparedRun(runtime, batch.linked, batch.inputs).run().results
        parts = batch.parts({name: x.numpy() for name, x in results.items()})
        for part, (_, made, expected) in zip(parts, members, strict=True):
            for name, x in expected.items():
                found = part[name] if name in part else made[name].numpy()
                np.testing.assert_allclose(found, x.numpy(), rtol=1e-9, atol=1e-9, strict=True, err_msg=message)
    return stacked


def check_batch(runtime, steps, requests, tables=(), outputs=None):
    """Gives the number of batches that the requests need, or None if one of them cannot be batched."""
    batches = batches_of(runtime, load(runtime, requests[0], steps, outputs), requests, tables)
    return batches and len(batches)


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
        {"op": "flip", "x": "x", "axis": 0},
        {"op": "slice", "x": "x", "stop": COUNT},
        {"op": "diagonal", "x": "x"},
        {"op": "sliding_window", "x": "x", "window": 2, "axis": 0},
        {"op": "var", "x": "x", "axis": 0},
        {"op": "roll", "x": "x", "shift": 1, "axis": 0},
        {"op": "tril", "x": "x"},
    ],
    ids=lambda step: step["op"],
)
def test_a_step_that_mixes_rows_is_not_batched(runtime, step):
    assert check_batch(runtime, [SCORES, {"out": "y"} | step], [{"q": np.ones((COUNT, WIDTH))}] * 2) is None


BEST = ["best", "index"]
OF_A_TENANT = step("equal", "own", a=ref("tenants"), b="tenant")
FOUND = step("take", "found", x=ref("ids"), indices="index", fill=-1)
SEARCHES = {
    "cosine": [
        step("norm", "length", x="q", axis=-1, keepdims=True),
        step("divide", "unit", a="q", b="length"),
        SCORES | {"a": "unit"},
        step("norm", "lengths", x=ref("docs"), axis=1),
        step("divide", "cosine", a="x", b="lengths"),
        OF_A_TENANT,
        step("topk", BEST, x="cosine", k="k", mask="own"),
        FOUND,
    ],
    "L2": [
        SCORES,
        step("square", "each squared", x="q"),
        step("sum", "own squares", x="each squared", axis=-1),
        step("expand_dims", "squares", x="own squares", axis=-1),
        step("vecdot", "their squares", a=ref("docs"), b=ref("docs")),
        step("multiply", "twice", a="x", b=2),
        step("subtract", "less", a="their squares", b="twice"),
        step("add", "distances", a="less", b="squares"),
        OF_A_TENANT,
        step("where", "kept", condition="own", a="distances", b="Infinity"),
        step("topk", BEST, x="kept", k="k", largest=False),
        FOUND,
    ],
}
POOLED = [
    step("take", "embedded", x=ref("words"), indices="tokens"),
    step("attention", "mixed", q="embedded", k="embedded", v="embedded"),
    step("mean", "q", x="mixed", axis=-2),
]
WITH_A_CUT = [
    step("unique_values", "distinct", x="tokens"),
    step("take", "embedded", x=ref("words"), indices="distinct"),
    step("mean", "q", x="embedded", axis=0, keepdims=True),
]


@pytest.mark.parametrize("form", SEARCHES)
@pytest.mark.parametrize("shapes", [[(1,), (3,), (1,), (2,)], [()] * 4], ids=["rows", "vectors"])
def test_searches_of_several_tenants_share_a_batch_for_each_k(runtime, form, shapes):
    rng = np.random.default_rng(2)
    requests = [{"q": rng.normal(size=(*x, WIDTH)), "tenant": np.array(at)} for at, x in enumerate(shapes)]
    requests += [each | {"k": 3} for each in requests]
    assert check_batch(runtime, SEARCHES[form], requests, outputs=["best", "found"]) == 2


def test_a_search_keeps_its_steps(runtime):
    """So a batch fuses as a lone query does."""
    requests = [{"q": np.ones((1, WIDTH)), "tenant": np.array([[tenant]])} for tenant in (0, 1)]
    pipeline = load(runtime, requests[0], SEARCHES["cosine"])
    (batch,) = batches_of(runtime, pipeline, requests)
    steps = batch.linked.plans.graph.steps
    assert [(x.op, x.arguments) for x in steps] == [(x.op, x.arguments) for x in pipeline._latest().plans.graph.steps]


@pytest.mark.parametrize("form", SEARCHES)
@pytest.mark.parametrize("encoder", [POOLED, WITH_A_CUT], ids=["attention", "a cut"])
def test_queries_of_any_length_share_a_search_after_their_encoder(runtime, form, encoder):
    rng = np.random.default_rng(3)
    requests = [{"tokens": rng.integers(9, size=(1, 2 + at)), "tenant": np.array([at])} for at in range(4)]
    steps, outputs = encoder + SEARCHES[form], ["embedded", "best", "found", "tenant"]
    assert check_batch(runtime, steps, requests, {"docs"}, outputs) == 1
    assert check_batch(runtime, steps, requests, (), outputs) is None


def test_a_filter_with_no_rule_runs_in_the_front(runtime):
    steps = [SCORES, step("isin", "own", a=ref("tenants"), b="allowed"), step("topk", BEST, x="x", k=3, mask="own")]
    requests = [{"q": np.full((1, WIDTH), at - 1.0), "allowed": np.arange(at + 1)} for at in range(3)]
    assert check_batch(runtime, steps, requests, {"docs"}) == 1


def test_what_mixes_rows_after_a_front_runs_alone(runtime):
    requests = [{"tokens": np.arange(2 * length).reshape(2, -1)} for length in (2, 3, 3)]
    assert check_batch(runtime, [*POOLED, SCORES, step("softmax", "y", x="x", axis=0)], requests, {"docs"}) == 3


def pipelines_of_each_op(runtime, request):
    """After the scores, each op that takes them for all of its operands, along each axis if it has that option."""
    for op in OPS.values():
        operands = {name: ["x", "x"] if op.variadic else "x" for name in op.operands}
        for axis in ({"axis": 0}, {"axis": 1}) if "axis" in op.parameters() else ({},):
            try:
                pipeline = load(runtime, request, [SCORES, step(op.name, list(op.results), **operands, **axis)])
                pipeline(**request)
            except shunter.ShunterError:
                continue
            if operands and not pipeline._latest().plans.cut:
                yield pipeline


def test_each_op(runtime):
    """The scores are square, so that only values show a wrong axis."""
    requests = [{"q": q} for q in np.random.default_rng(4).normal(size=(2, COUNT, WIDTH))]
    batched = [bool(batches_of(runtime, each, requests)) for each in pipelines_of_each_op(runtime, requests[0])]
    assert min(batched.count(True), 3 * batched.count(False)) > 80


def random_step(rng, names, others):
    """One that reads the last of the names."""
    x, axis, other = names[-1], rng.choice([0, 1, -1, -1, -2]), rng.choice([*names, *others])
    flags = {"transpose_a": rng.random() < 0.2, "transpose_b": rng.random() < 0.5}
    folded = {"axis": rng.choice([axis, axis, None]), "keepdims": rng.random() < 0.5}
    shapes = [[-1], [1, -1], [-1, 1], [-1, 2, 3], [-1, COUNT], [COUNT, -1], [2, -1], [1, 1, -1], [COUNT, 2, 2]]
    parts = [[], [], [], 0, -1, [1], [0, COUNT], [None, None, -1], None, "..."]
    return rng.choice(
        [
            {"op": rng.choice(["add", "logaddexp"]), "a": x, "b": other},
            {"op": rng.choice(["multiply", "vecdot", "copysign"]), "a": other, "b": x},
            {"op": "softmax", "x": x, "axis": axis},
            {"op": rng.choice(["sum", "norm", "argmax"]), "x": x} | folded,
            {"op": rng.choice(["var", "logsumexp", "any"]), "x": x} | folded,
            {"op": rng.choice(["layer_norm", "square", "signbit", "tril"]), "x": x},
            {"op": rng.choice(["transpose", "squeeze", "diagonal", "matrix_transpose"]), "x": x},
            {"op": rng.choice(["expand_dims", "squeeze", "flip", "diff"]), "x": x, "axis": axis},
            {"op": "swapaxes", "x": x, "axis1": axis, "axis2": rng.choice([0, -1])},
            {"op": "reshape", "x": x, "shape": rng.choice(shapes)},
            {"op": "broadcast_to", "x": x, "shape": rng.choice([[1, COUNT], [2, COUNT], [2, COUNT, COUNT]])},
            {"op": "sliding_window", "x": x, "window": rng.choice([1, 2]), "axis": axis},
            {"op": "slice", "x": x, "axis": axis, "stop": 2},
            {"op": "index", "x": x, "index": rng.choices(parts, k=rng.randint(1, 3))},
            {"op": "take", "x": x, "indices": rng.choice([[0], [[0, 1]], 0]), "axis": axis},
            {"op": rng.choice(["cumulative_sum", "sort"]), "x": x, "axis": axis},
            {"op": "einsum", "tensors": [x, other], "subscripts": rng.choice(["ij,kj->ik", "ij,j->i", "ij,ij->j"])},
            {"op": "matmul", "a": x, "b": other} | flags,
            {"op": "matmul", "a": other, "b": x} | flags,
        ]
    )


def test_random_graphs(runtime):
    rng, numbers, outcomes = random.Random(0), np.random.default_rng(0), []
    others = ["extra", "extra", 2.0, ref("column"), ref("ids"), ref("square")]
    while len(outcomes) < 300:
        by_columns = {"op": "matmul", "a": {"ref": "docs"}, "b": "q", "out": "x"}
        first, shape = rng.choice(
            [
                *[(SCORES, lambda rows: (rows, WIDTH))] * 3,
                (SCORES, lambda rows: (rows, 2, WIDTH)),
                (rng.choice([SCORES, by_columns]), lambda rows: (WIDTH,)),
                (by_columns, lambda rows: (WIDTH, rows)),
            ]
        )
        extra = rng.choice([(), (COUNT,), (1, COUNT), (COUNT, 1), ("rows", 1), ("rows",), (1, "rows")])
        steps = [first]
        if rng.random() < 0.3:
            before = random_step(rng, ["q"], others) | {"out": "before"}
            steps = [before, {name: "before" if x == "q" else x for name, x in first.items()}]
        for number in range(rng.randint(1, 3)):
            steps.append(random_step(rng, [step["out"] for step in steps], others) | {"out": f"x{number}"})
        requests = [
            {"q": numbers.normal(size=shape(n)), "extra": numbers.normal(size=[n if x == "rows" else x for x in extra])}
            for n in rng.choice([(1, 1, 1), (2, 2, 1, 3), (COUNT, COUNT), (WIDTH, WIDTH)])
        ]
        try:
            pipeline = load(runtime, requests[0], steps)
            [pipeline(**request) for request in requests]
        except shunter.ShunterError:
            continue
        batches = batches_of(runtime, pipeline, requests, rng.choice([(), {"docs"}]))
        outcomes.append(bool(batches) and len(batches) < len(requests))
    assert 90 < sum(outcomes) < 220
