"""One answer gives one figure for each thing, and says where that comes from."""

import random
import re
from dataclasses import asdict

import numpy as np
import pytest

import shunter
from shunter._dispatch.measurements import TuningKey
from shunter._dispatch.report import named_sizes, tuning_text
from shunter._table import duration_text
from tests import simulated
from tests.dispatch.fakes import GUESS, FakeBackend, fake_runtime
from tests.pipelines.plans import plan_of

TIME = r"(\d[\d.]* (?:ns|us|ms|s))\b"
EVIDENCE = r"(measured|estimated|scaled from [a-z ]+)"
OPS = {
    "matmul": lambda x, w: (x, w),
    "add": lambda x, w: (x, x),
    "softmax": lambda x, w: (x,),
    "sum": lambda x, w: (x,),
    "topk": lambda x, w: (x, 3),
    "logsumexp": lambda x, w: (x,),
}
MODES = [{"tuning": "online"}, {"tuning": "frozen"}, {"tuning": "off"}, {"deterministic": True}]


def figures_in(reason):
    """Each time with its evidence. No time may lack one."""
    after = re.findall(rf"{TIME} \({EVIDENCE}\)", reason)
    before = [(time, evidence) for evidence, time in re.findall(rf"{EVIDENCE}: {TIME}", reason)]
    assert len(before + after) == len(re.findall(TIME, reason)), reason
    return set(before + after)


def figures_of(candidates):
    for each in candidates:
        assert each["evidence"].startswith(each["basis"])
        assert each.get("measured", each["basis"] == "measured") == (each["basis"] == "measured")
        yield duration_text(each.get("kernel_seconds") or each["predicted_seconds"]), each["evidence"]
        if each.get("transfer_seconds"):
            yield duration_text(each["transfer_seconds"]), "estimated"


def check_decision(decision):
    candidates = [asdict(each) for each in decision.candidates]
    said = figures_in(decision.reason)
    assert said <= set(figures_of(candidates)), decision
    chosen = next(each for each in decision.candidates if each.backend == decision.backend)
    if said:
        assert (duration_text(chosen.kernel_seconds), chosen.evidence) in said, decision
        quickest = min(each.kernel_seconds + each.transfer_seconds for each in decision.candidates)
        if quickest < chosen.kernel_seconds + chosen.transfer_seconds:
            assert re.search(r", (but|which|whose) |; a plan ", decision.reason), decision
    return chosen


def check_plan(plan):
    assert figures_in(plan["reason"]) <= set(figures_of(plan["candidates"])), plan
    kernels = [action for action in plan["actions"] if "group" in action]
    for kernel in kernels:
        assert figures_in(kernel["reason"]) <= set(figures_of([kernel, *kernel["alternatives"]])), kernel
        assert kernel["measured_seconds"] in (None, kernel["predicted_seconds"])
    own = plan["candidates"][0]
    assert own["kernel_seconds"] == pytest.approx(sum(kernel["predicted_seconds"] for kernel in kernels))
    if len({kernel["backend"].partition("/")[0] for kernel in kernels}) == 1:
        assert plan["predicted_seconds"] == own["kernel_seconds"] + own["transfer_seconds"]


def explanations(rt, seed, selectors, rows, steps):
    """Runs, tunes and explains at random. Sizes recur, and some share a bucket."""
    chance, w = random.Random(seed), rt.ones((64, 64))
    pipeline = rt.compile(lambda x: shunter.softmax(shunter.relu(x @ w)), {"x": {"shape": [-1, 64]}})
    tensors = [rt.ones((count, 64)) for count in rows]
    for name in chance.sample(sorted(OPS), 3):
        for _ in range(steps):
            x = chance.choice(tensors)
            with rt.use(chance.choice(selectors)):
                for _ in range(chance.choice([0, 0, 1, 4])):
                    getattr(shunter, name)(*OPS[name](x, w))
                for _ in range(chance.choice([0, 0, 2])):
                    pipeline(x)
                if chance.random() < 0.3:
                    rt._engine.tuner.finish()
                rt.synchronize()
                check_plan(plan_of(pipeline, x))
                yield name, OPS[name](x, w), rt.explain(name, *OPS[name](x, w))
    assert not [row for row in rt.profile()["ops"] if re.search(TIME, row["reason"])]


@pytest.mark.parametrize("options", MODES, ids=str)
def test_the_reason_has_the_candidates_figures_on_this_cpu(options):
    with shunter.Runtime(prefer_gpu=False, threads=1, **options) as rt:
        walk = explanations(rt, len(str(options)), ["auto", "auto", "cpu", "cpu/scalar"], (3, 4, 100, 120), 8)
        bases = {check_decision(decision).basis for _, _, decision in walk}
    assert bases >= {"measured", "estimated"}
    assert options.get("tuning") == "online" or "scaled" not in bases


@pytest.mark.parametrize(("options", "seed"), [*((mode, 0) for mode in MODES), (MODES[0], 1), (MODES[0], 2)], ids=str)
def test_a_measured_figure_is_the_true_time_on_simulated_gpus(options, seed, monkeypatch):
    def poor_estimate(self, call, variant):
        """Off by a factor that changes with the size, so that no scaled figure is right by chance."""
        return self.speed.seconds(call) * (0.5 + call.bytes % 997 / 997)

    monkeypatch.setattr(simulated._Backend, "estimate", poor_estimate)
    monkeypatch.setattr("shunter._execution.trials.Trials._is_right", lambda *_: True)
    monkeypatch.setattr("shunter._execution.trials._SHORTEST_SAMPLING_SECONDS", 0)
    machine = simulated.Machine(computes=False)
    machine.add(), machine.add(memory=32 << 20)
    rt, measured = machine.runtime(**options), 0
    speeds = {"cpu": simulated.HOST_SPEED, "cuda": simulated.GPU_SPEED}
    walk = explanations(rt, f"{options}{seed}", ["auto", "auto", "cpu", "cuda:0"], (5, 900, 1000, 50_000, 60_000), 8)
    for name, arguments, decision in walk:
        check_decision(decision)
        if name in ("matmul", "add"):
            op = shunter._ops.find_op(name)
            call = op.describe(tuple(x._layout for x in arguments), op.settle(op.bind(arguments, {})[1]))
            for each in (each for each in decision.candidates if each.measured):
                true = speeds[re.match("[a-z]+", each.backend)[0]].seconds(call)
                assert each.kernel_seconds == pytest.approx(true, rel=2e-3), decision
        measured += any(each.measured for each in decision.candidates)
    assert measured


def test_each_figure_says_where_it_comes_from():
    def evidence(size):
        decision = rt.explain("relu", rt.ones(size))
        check_decision(decision)
        return {each.backend: each.evidence for each in decision.candidates}

    with fake_runtime(FakeBackend("a", 1, 1), FakeBackend("b", 2, 2), FakeBackend("hopeless", 9, 9)) as rt:
        assert set(evidence(100).values()) == {"estimated"}
        for size in (100, 400, 10**7):
            shunter.relu(rt.ones(size))
        rt._engine.tuner.finish()
        assert evidence(100) == {"cpu/a": "measured", "cpu/b": "measured", "cpu/hopeless": "estimated"}
        assert evidence(120)["cpu/a"] == "scaled from a smaller trial"
        assert evidence(90)["cpu/a"] == "scaled from a trial"
        assert evidence(200)["cpu/a"] == "scaled from trials of nearby sizes"
        assert [evidence(10**7)[name] for name in ("cpu/a", "cpu/b")] == ["measured", "scaled from a smaller trial"]


def test_a_call_that_is_slower_than_its_trial_shows_its_own_time_in_the_reason():
    a = FakeBackend("a", 1, 1)
    with fake_runtime(a, FakeBackend("b", 2, 2)) as rt:
        shunter.relu(rt.ones(10**7))
        rt._engine.tuner.finish()
        a.real, x = 3, rt.ones(10**7 + 1)
        shunter.relu(x)
        decision = rt.explain("relu", x)
    assert decision.reason == "measured: 300 us with plain, against 600 us (scaled from a smaller trial) on cpu/b"
    assert [each.kernel_seconds for each in decision.candidates] == pytest.approx([3 * GUESS, 6 * GUESS], rel=1e-3)


def test_a_quicker_candidate_that_lost_is_accounted_for():
    with fake_runtime(FakeBackend("incumbent", 1, 1), FakeBackend("challenger", 2, 0.98)) as rt:
        shunter.relu(x := rt.ones(8))
        rt._engine.tuner.finish()
        assert rt.explain("relu", x).reason.endswith("on cpu/challenger, which must lead by 3% to take over")
        (entry,) = rt._tuning_report()["entries"]
        assert (entry["winner"], entry["in_use"]) == (
            "cpu/challenger",
            [{"backend": "cpu/incumbent", "variant": "plain"}],
        )
        assert re.search(r"elements=8 +cpu/challenger +98 us +cpu/incumbent\* 1.02x", tuning_text(rt._tuning_report()))


def test_a_first_runs_time_is_not_given_to_the_packed_variant():
    with shunter.Runtime(backend="cpu", tuning="frozen") as rt:
        x, w = rt.ones((64, 256)), rt.ones((256, 256))
        pipeline = rt.compile(lambda x: x @ w)
        first = plan_of(pipeline, x)["actions"][0]["variant"]
        pipeline(x)
        (kernel,) = plan_of(pipeline, x)["actions"]
        assert (kernel["variant"] != first, kernel["basis"], kernel["measured_seconds"]) == (True, "estimated", None)


def test_a_plan_names_each_kernels_alternatives_and_what_was_ruled_out():
    with fake_runtime(FakeBackend("a", 1, 1), FakeBackend("b", 2, 2), FakeBackend("wrong", 2, 0.1, wrong=True)) as rt:
        pipeline, x = rt.compile(lambda x: x @ x), rt.ones((50, 50))
        pipeline(x)
        rt._engine.tuner.finish()
        lines = [line.strip() for line in pipeline.explain(x).splitlines()]
    assert lines[3:5] == ["or cpu/b 200 us (measured)", "note: cpu/wrong (plain) gave a wrong answer in a trial"]


def test_a_plan_names_the_other_devices():
    machine = simulated.Machine(computes=False)
    machine.add()
    plan = plan_of(machine.runtime().compile(lambda x: x @ x), np.ones((1024, 1024), np.float32))
    assert [each["backend"] for each in plan["candidates"]] == ["cuda:0/simulated", "cpu/simulated"]
    assert plan["candidates"][0]["transfer_seconds"] == pytest.approx(2 * simulated.LINK.seconds_for(4 << 20))
    assert [each["backend"] for each in plan["actions"][-1]["alternatives"]] == ["cpu/simulated"]


def test_every_tuned_size_has_its_name():
    with shunter.Runtime(backend="cpu", tuning="frozen") as rt:
        x, w, images = rt.ones((2, 4, 8)), rt.ones((8, 32)), rt.ones((1, 4, 8, 8))
        x @ w, shunter.topk(x, 2), x.sum(1), shunter.layer_norm(x), shunter.attention(x, x, x), x + x
        shunter.take(w, [1, 2]), shunter.take_along_axis(w, rt.zeros((2, 32), "int64"), 0), shunter.concat([x, x])
        shunter.conv(images, rt.ones((16, 4, 1, 1))), shunter.conv(images, rt.ones((16, 4, 3, 3)))
        shunter.max_pool(images, 2), x @ shunter.quantize(rt.ones((64, 8)), 16).T, shunter.sort(x), shunter.cumsum(x, 1)
        keys = {binding.field.key for site in rt._engine.sites._sites.values() for binding in site.bindings.values()}
    assert len({key.op for key in keys}) > 12
    assert [key for key in keys if tuple(named_sizes(key).values()) != key.buckets] == []
    named = [(key.op, named_sizes(key)) for key in keys]
    assert ("matmul", {"batch": 1, "m": 8, "n": 32, "k": 8}) in named
    assert ("topk", {"rows": 8, "length": 8, "inner": 1, "k": 2}) in named
    assert ("add", {"elements": 64}) in named


def test_the_tuning_text_fits_a_screen_and_says_what_it_leaves_out():
    with fake_runtime(FakeBackend("a", 1, 1), FakeBackend("b", 2, 2)) as rt:
        shunter.relu(rt.ones(8))
        rt._engine.tuner.finish()
        report = rt._tuning_report()
    (entry,) = report["entries"]
    keys = [TuningKey("attention", "", "", (512, 4096, 2**n, 128, 128)) for n in range(20)] * 4
    report["entries"] = [entry | {"sizes": named_sizes(key), "sizes_up_to": key.buckets} for key in keys]
    lines = tuning_text(report).splitlines()
    assert (len(lines) <= 60, max(map(len, lines)) <= 140) == (True, True)
    assert lines[-1].startswith("Left out: 30 buckets")
    assert tuning_text(report, all_rows=True).count("cpu/b plain") == 80
