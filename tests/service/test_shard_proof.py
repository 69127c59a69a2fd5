"""A graph that is split over shards gives what it gives on one machine. Here the shards are in this process."""

import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

import shunter
from shunter._pipeline import Linked
from shunter._pipeline.inputs import as_tensor
from shunter.serving.held_shard import HeldShard
from shunter.serving.sharded_matrix import Sharded
from shunter.serving.sharded_preparer import ClusterPreparer
from tests.service.test_row_proof import (
    COUNT,
    POOLED,
    SCORES,
    SEARCHES,
    TENSORS,
    WIDTH,
    load,
    pipelines_of_each_op,
    random_step,
    ref,
    step,
)

DOCS = TENSORS["docs"]


class Rows(NamedTuple):
    start: int
    stop: int


class ThreeShards:
    """One has a single row, which an op could take for a broadcast."""

    def __init__(self, runtime):
        self.held = {}
        for start, stop in itertools.pairwise((0, 3, 4, COUNT)):
            self.held[Rows(start, stop)] = shard = HeldShard(runtime, DOCS.dtype, (stop - start, WIDTH))
            shard.fill(0, DOCS[start:stop])

    def shards(self):
        return list(self.held)

    def read_into(self, values):
        values[:] = DOCS

    def on_shards(self, method, job_of):
        jobs = [(rows, job) for rows in self.held if (job := job_of(rows)) is not None]
        return [(rows, getattr(self.held[rows], method)(job)) for rows, job in jobs]


@pytest.fixture(scope="module")
def preparer():
    with shunter.Runtime(tuning="off") as runtime:
        yield ClusterPreparer(runtime)


def stages_of(preparer, pipeline, request):
    """Checks the results too."""
    runtime = preparer.runtime
    linked, inputs = pipeline._latest().taking_sizes(request)
    tensors = linked.tensors | {"docs": Sharded.of("docs", DOCS.dtype, DOCS.shape, ThreeShards(runtime), runtime)}
    prepared = preparer.run(
        Linked(linked.plans, list(tensors.values()), sizes=linked.sizes),
        [as_tensor(runtime._engine, x) for x in inputs.values()],
    )
    found, expected = prepared.run().results, pipeline(**request)
    assert list(found) == list(expected)
    assert [x.shape for x in prepared.outputs] == [x.shape for x in expected.values()]
    for name, x in expected.items():
        np.testing.assert_allclose(found[name].numpy(), x.numpy(), 1e-9, 1e-9, strict=True, err_msg=pipeline.to_json())
    return prepared.explain()["stages"]


@pytest.mark.parametrize("form", SEARCHES)
def test_a_search_after_an_encoder_sends_only_the_best_of_each_shard(preparer, form):
    requests = [{"tokens": np.arange(2 + at)[None], "tenant": np.array(at), "k": 1 + at} for at in range(4)]
    pipeline = load(preparer.runtime, requests[0], POOLED + SEARCHES[form], ["best", "q", "found"])
    for request in requests:
        stages = stages_of(preparer, pipeline, request)
        assert stages[0]["ops"][:3] == ["take", "attention", "mean"]
        assert [stage.get("merge") for stage in stages if "ops" not in stage or stage["on"] == "workers"] == ["topk"]


def test_each_op(preparer):
    request = {"q": np.random.default_rng(4).normal(size=(COUNT, WIDTH))}
    last = [stages_of(preparer, each, request)[-1]["on"] for each in pipelines_of_each_op(preparer.runtime, request)]
    assert min(last.count("workers"), 3 * last.count("front")) > 80


def test_random_graphs(preparer):
    rng, numbers, on_workers = random.Random(1), np.random.default_rng(1), []
    others = ["q", 2.0, ref("docs"), ref("column"), ref("ids"), ref("square")]
    while len(on_workers) < 150:
        steps = [rng.choice([SCORES, SCORES, step("negative", "x", x=ref("docs"))])]
        for number in range(rng.randint(1, 3)):
            steps.append(random_step(rng, [each["out"] for each in steps], others) | {"out": f"x{number}"})
        request = {"q": numbers.normal(size=rng.choice([(WIDTH,), (1, WIDTH), (2, WIDTH), (COUNT, WIDTH)]))}
        try:
            pipeline = load(preparer.runtime, request, steps)
            pipeline(**request)
        except shunter.ShunterError:
            continue
        stages = stages_of(preparer, pipeline, request)
        on_workers.append(stages[-1]["on"] == "workers")
    assert 45 < sum(on_workers) < 120
