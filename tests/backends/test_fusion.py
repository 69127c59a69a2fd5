"""On each GPU API: how many launches a group takes, and what it makes of programs that are too large for one."""

from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends.gpu import launch, search, tiled
from shunter._backends.gpu.plan import Plan
from tests.conformance.test_groups import best, whole


@pytest.fixture
def run(gpu_runtime):
    """Gives a pipeline's results, and the names of the kernels that were launched."""

    def run(function, *args):
        def write(writer, steps, write=launch.StepWriter.write):
            written.setdefault(writer, []).extend(steps := list(steps))
            return write(writer, steps)

        gpu_runtime.compile(function)(*args)  # which also launches the checks of its kernels
        written = {}
        with patch.object(launch.StepWriter, "write", write):
            results = gpu_runtime.compile(function)(*args)
        (steps,) = written.values()
        arrays = [x.numpy() for x in (results if isinstance(results, tuple) else (results,))]
        return *arrays, [step.spec.source.kernel for step in steps]

    return run


def test_elementwise_ops_of_several_dtypes_with_counts_and_constants_are_one_launch(run):
    def function(x, lengths, scale):
        shown = shunter.arange(2**33 + 70)[2**33 :] < lengths
        return shunter.where(shown, x * scale + 0.5, -7.0)

    x, lengths, scale = whole((5, 70)), np.int64([[9], [0], [70], [1], [69]]), whole((5, 1), "float16", 1)
    result, kernels = run(function, x, lengths + 2**33, scale)
    np.testing.assert_array_equal(result, np.where(np.arange(70) < lengths, x * scale + 0.5, -7), strict=True)
    assert kernels == ["chain"]


def test_a_program_runs_inside_a_fold(run):
    a, b = whole((9, 300)), whole(300, seed=1)
    result, kernels = run(lambda a, b: shunter.sum(a * b > 0.5, axis=1), a, b)
    np.testing.assert_array_equal(result, (a * b > 0.5).sum(axis=1), strict=True)
    assert kernels == ["fold"]


def test_a_program_runs_inside_a_matmul(run):
    a, b, bias = whole((2, 7)), whole((7, 50), seed=1), whole(50, seed=2)
    result, kernels = run(lambda a, b, bias: shunter.relu(a @ b + bias), a, b, bias)
    np.testing.assert_array_equal(result, np.maximum(a @ b + bias, 0))
    assert kernels in (["matvec"], ["matmul"], ["sgemm"])


def test_a_program_with_too_many_operands_is_cut(run):
    def function(*xs):
        shared = total = xs[0] * 2
        for x in xs[1:]:
            total = total - x
        return total * shared

    xs = [whole((4, 30), seed=seed) for seed in range(11)]
    result, kernels = run(function, *xs)
    np.testing.assert_array_equal(result, function(*xs))
    assert kernels == ["chain"] * 2


def test_a_search_in_many_blocks_never_holds_its_scores(run):
    queries, rows, bias = whole((2, 3, 4)), whole((3000, 4), seed=1), whole((2, 1, 3000), seed=2)
    mask = np.random.default_rng(0).random((3, 3000)) < 0.5

    def function(queries, rows, bias, mask):
        return shunter.topk(queries @ rows.T + bias, 20, mask=mask)

    def plan_and_keep(*arguments):
        plans.append(Plan(*arguments))
        return plans[-1]

    plans = []
    with (
        patch.object(search, "_BLOCK_BYTES", 16 << 10),
        patch.object(tiled, "Plan", side_effect=plan_and_keep),
    ):
        values, indices, kernels = run(function, queries, rows, bias, mask)
    scores = queries @ rows.T + bias
    np.testing.assert_array_equal((values, indices), best(scores, 20, mask=mask))
    assert kernels.count("select") > 4
    assert 0 < max(plan.scratch_bytes for plan in plans) < scores.nbytes / 2
