"""Native code plans small calls of new sizes alone, and shows Python a sample of them."""

from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._dispatch import tuner
from shunter._execution import composites, engine, plan
from shunter._ops import OPS


@pytest.mark.parametrize("function", [shunter.tanh, shunter.softmax, lambda x: x * x, lambda x: x.sum(0)])
def test_python_sees_a_call_when_enough_kernel_time_has_passed(monkeypatch, function):
    seen = []
    monkeypatch.setattr(
        engine.Engine, "run", lambda *args, run=engine.Engine.run, **more: seen.append(args) or run(*args, **more)
    )
    for seconds, count in ((1e6, 1), (0, 5)):
        seen.clear()
        monkeypatch.setattr(engine, "_BUSY_SECONDS_BETWEEN_REVIEWS", seconds + 1e-9)
        with shunter.Runtime(backend="cpu", tuning="frozen") as rt:
            for size in range(2, 7):
                function(rt.tensor(np.ones((size, 3), "float32")))
        assert len(seen) == count


def test_a_pipeline_is_tuned_although_the_process_is_never_idle(monkeypatch, tmp_path):
    monkeypatch.setattr(tuner.AutoTuner, "_use_idle_time", lambda _: None)
    monkeypatch.setattr(tuner, "BUSY_SHARE", 1000)
    with shunter.Runtime(backend="cpu", cache_dir=tmp_path) as rt:
        pipeline, x = rt.compile(shunter.softmax, {"x": {"shape": [-1]}}), rt.ones(200_000)
        for size in range(100_000, 200_000):
            pipeline(x[:size])
            if rt._engine.sites.tuning_report()["entries"]:
                return
        pytest.fail("no trial ran")


def test_only_a_pipelines_own_time_or_a_wrong_answer_brings_another_review(monkeypatch):
    """The clock is left out of it, as if there were a long pause before each call."""
    monkeypatch.setattr(plan, "_MOST_REVIEW_SHARE", 1e-9)
    with (
        shunter.Runtime(backend="cpu", tuning="frozen") as rt,
        patch.object(plan.NativePlan, "_review", autospec=True, side_effect=plan.NativePlan._review) as review,
        patch.object(plan.NativePlan, "review_at", property(lambda _: 1, lambda *_: None), create=True),
    ):
        pipeline, x = rt.compile(shunter.softmax, {"x": {"shape": [-1]}}), rt.ones(100)

        def reviews_after_more_calls():
            for size in range(50, 60):
                pipeline(x[:size])
            return review.call_count

        assert reviews_after_more_calls() == 1
        rt._engine.tuner.rejections += 1
        assert reviews_after_more_calls() == 2
        review.call_args.args[0]._ticks_to_repay = 1
        assert reviews_after_more_calls() == 3


def test_an_eager_composite_runs_without_python_again_after_each_review(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_REVIEW_SHARE", 1e-9)
    with shunter.Runtime(backend="cpu", tuning="frozen") as rt:
        x = rt.ones(100)
        plans = composites.as_run(rt._engine, OPS["tan"], [x], ()).plans
        shunter.tan(x)
        for _ in range(3):
            plans.find([x], ()).review_at = 1  # long ago
            composites.run_composite(rt._engine, OPS["tan"], (x,), (x,), ())
            assert rt._engine.replay(OPS["tan"], (x,), (), 0) is not None
