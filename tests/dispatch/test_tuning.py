import logging
import time

import numpy as np
import pytest

import shunter
from shunter._dispatch import tuner
from shunter._execution import binding, trials
from tests.dispatch.fakes import GUESS, FakeBackend, fake_runtime


def square(rt, size=8):
    a = rt.ones((size, size))
    return a @ a


def tuned(rt):
    square(rt)
    rt._engine.tuner.finish()
    return square(rt).backend


def test_the_first_call_goes_by_the_estimate_and_later_ones_by_measurement():
    with fake_runtime(FakeBackend("likely", 1, 3), FakeBackend("fast", 2, 1)) as rt:
        a = rt.ones((8, 8))
        before = rt.explain("matmul", a, a)
        assert (before.backend, [c.measured for c in before.candidates]) == ("cpu/likely", [False, False])
        assert (square(rt).backend, rt.profile()["tuning"]["trials"]) == ("cpu/likely", 0)
        assert tuned(rt) == "cpu/fast"
        after = rt.explain("matmul", a, b=a)
        assert [(c.backend, c.measured, c.transfer_seconds) for c in after.candidates] == [
            ("cpu/fast", True, 0),
            ("cpu/likely", True, 0),
        ]
        assert [c.kernel_seconds for c in after.candidates] == pytest.approx([GUESS, 3 * GUESS], rel=1e-3)
        assert after.reason.startswith("measured: 100 us")
        assert "cpu/likely" in str(after)
        assert [entry["winner"] for entry in rt._tuning_report()["entries"]] == ["cpu/fast"]


@pytest.mark.parametrize(("real", "winner"), [(0.98, "cpu/incumbent"), (0.95, "cpu/challenger")])
def test_a_near_tie_keeps_the_incumbent(real, winner):
    with fake_runtime(FakeBackend("incumbent", 1, 1), FakeBackend("challenger", 2, real)) as rt:
        assert tuned(rt) == winner


@pytest.mark.parametrize(
    ("size", "real", "winner"), [(1000, 0.9, "cpu/narrow"), (10**5, 0.8, "cpu/wide"), (10**7, 0.6, "cpu/narrow")]
)
def test_narrower_vectors_need_a_clear_lead_unless_the_call_is_small(size, real, winner):
    wide, narrow = FakeBackend("wide", 1, 1), FakeBackend("narrow", 2, real)
    wide.rule_rank, narrow.rule_rank = 256, 128
    with fake_runtime(wide, narrow) as rt:
        x = rt.ones(size)
        shunter.relu(x)
        rt._engine.tuner.finish()
        assert shunter.relu(x).backend == winner


@pytest.mark.parametrize(("real", "winner"), [(0.5, "cpu/wide"), (0.25, "cpu/plain")])
def test_a_quick_dense_trial_does_not_send_a_transpose_to_scalar_loops(real, winner):
    wide, plain = FakeBackend("wide", 1, 1), FakeBackend("plain", 2, real)
    wide.rule_rank, plain.rule_rank = 256, shunter.Runtime()._engine.hardware.host.reference.rule_rank
    with fake_runtime(wide, plain) as fake:
        x = fake.ones((1000, 1000)).T
        shunter.relu(x)
        fake._engine.tuner.finish()
        assert shunter.relu(x).backend == winner


@pytest.mark.parametrize(
    ("guess", "share", "winner"), [(0.1, 0.75, "cpu/two"), (0.1, 0.6, "cpu/one"), (1, 0.9, "cpu/one")]
)
def test_fewer_threads_need_a_clear_lead_in_a_brief_call(guess, share, winner):
    two = FakeBackend("two", guess, guess, settings=(("threads", 2),))
    with fake_runtime(two, FakeBackend("one", 2 * guess, share * guess, settings=(("threads", 1),))) as rt:
        assert tuned(rt) == winner


@pytest.mark.parametrize(("guess", "share", "winner"), [(1, 0.75, "own"), (1, 0.6, "spins"), (30, 0.9, "spins")])
def test_threads_that_spin_on_need_a_clear_lead_in_a_short_call(guess, share, winner):
    spins = FakeBackend("spins", 1.5 * guess, share * guess)
    spins.linger_seconds = 1e-6
    with fake_runtime(FakeBackend("own", guess, guess), spins) as rt:
        assert tuned(rt) == f"cpu/{winner}"


def test_one_disturbed_trial_does_not_unseat_the_models_choice(monkeypatch):
    likely = FakeBackend("likely", 1, 5)
    measure = trials.Trials.measure

    def measure_and_calm_down(self, contender):
        result, likely.real = measure(self, contender), 1
        return result

    monkeypatch.setattr(trials.Trials, "measure", measure_and_calm_down)
    with fake_runtime(likely, FakeBackend("other", 2, 2)) as rt:
        assert tuned(rt) == "cpu/likely"


def test_a_hopeless_candidate_is_never_tried():
    hopeless = FakeBackend("hopeless", 20, 20)
    with fake_runtime(FakeBackend("good", 1, 1), hopeless) as rt:
        assert (tuned(rt), hopeless.trials) == ("cpu/good", [])


def test_a_fast_and_wrong_candidate_is_rejected_and_logged(caplog):
    with fake_runtime(FakeBackend("right", 1, 1), FakeBackend("wrong", 2, 0.1, wrong=True)) as rt:
        a = rt.ones((50, 50))
        a @ a
        with caplog.at_level(logging.WARNING):
            rt._engine.tuner.finish()
        assert "cpu/wrong (plain) gave a wrong answer" in caplog.text
        assert (a @ a).backend == "cpu/right"
        assert (a.numpy() == 1).all()


@pytest.mark.parametrize("options", [{"tuning": "frozen"}, {"tuning": "off"}, {"deterministic": True}])
def test_only_online_measures(options, tmp_path):
    with fake_runtime(FakeBackend("likely", 1, 3), FakeBackend("fast", 2, 1), **options) as rt:
        assert (tuned(rt), rt.profile()["tuning"]["trials"]) == ("cpu/likely", 0)
    assert list(tmp_path.iterdir()) == []


def test_many_sizes_take_about_a_dozen_tunings():
    with shunter.Runtime() as rt:
        a, b = rt.ones((1000, 1024)), np.ones((1024, 512), np.float32)
        for m in range(1, 1001, 7):
            a[:m] @ b
        rt._engine.tuner.finish()
        assert 4 <= len(rt._tuning_report()["entries"]) <= 12


def test_a_size_between_two_that_agree_needs_no_trial():
    with fake_runtime(FakeBackend("likely", 1, 3), FakeBackend("fast", 2, 1)) as rt:
        for size in (100, 400):
            shunter.relu(rt.ones(size))
        rt._engine.tuner.finish()
        assert shunter.relu(rt.ones(200)).backend == "cpu/fast"
        assert rt._engine.tuner.pending == 0


def test_a_trial_runs_on_a_bounded_specimen():
    backend = FakeBackend("only", 1, 1)
    with fake_runtime(backend) as rt:
        shunter.relu(rt.ones(10**7))
        rt._engine.tuner.finish()
        assert 0 < max(call.bytes for call in backend.trials) <= 10 << 20
        assert rt.devices()["devices"][0]["memory_used_bytes"] == 0


def test_a_sample_that_other_work_disturbed_does_not_count(monkeypatch):
    monkeypatch.setattr(trials, "_LEAST_CPU_SHARE", 2)
    with fake_runtime(FakeBackend("likely", 1, 3), FakeBackend("fast", 2, 1)) as rt:
        assert (tuned(rt), rt._tuning_report()["entries"]) == ("cpu/likely", [])


def test_idle_time_is_used(monkeypatch):
    monkeypatch.setattr(tuner, "_WINDOW_SECONDS", 60)
    with fake_runtime(FakeBackend("likely", 1, 3), FakeBackend("fast", 2, 1)) as rt:
        square(rt)
        rt._engine.tuner._thread.join()
        assert square(rt).backend == "cpu/fast"


def test_a_busy_caller_pays_for_trials_only_out_of_its_share(monkeypatch):
    monkeypatch.setattr(tuner, "BUSY_SHARE", 0.02)
    monkeypatch.setattr(binding, "REVIEW_SECONDS_WHILE_TUNING", 0)
    with fake_runtime(FakeBackend("likely", 1, 30), FakeBackend("fast", 2, 10)) as rt:
        backends = [square(rt).backend for _ in range(20)]  # 60 ms of work earns 1.2 ms: not enough
        assert rt.profile()["tuning"]["trials"] == 0
        deadline = time.monotonic() + 60
        while backends[-1] != "cpu/fast" and time.monotonic() < deadline:
            backends.append(square(rt).backend)
        assert backends[-1] == "cpu/fast"


def test_drift_has_the_candidates_measured_again(monkeypatch):
    monkeypatch.setattr(binding, "REVIEW_SECONDS", 0)
    first = FakeBackend("first", 1, 1)
    with fake_runtime(first, FakeBackend("second", 2, 2)) as rt:
        assert tuned(rt) == "cpu/first"
        for first.real, pending in [(1, 0), (5, 1)]:
            for _ in range(100):
                square(rt)
            assert rt._engine.tuner.pending == pending
        assert tuned(rt) == "cpu/second"


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float32", "float64"])
def test_every_kind_of_op_can_be_tried_and_none_of_ours_is_rejected(dtype):
    with shunter.Runtime() as rt:
        x = rt.ones((3, 40, 70), dtype)
        calls = [
            lambda: x @ x[0].T,
            lambda: x[0, :1] @ x[0].T,
            lambda: x.transpose(0, 2, 1) @ x,
            lambda: x * x[0, 0],
            lambda: shunter.where(x > 0, x, 1),
            lambda: shunter.gelu(x, "tanh"),
            lambda: x.astype("int32"),
            lambda: (x.sum(1), x.norm(), x.argmax(2), shunter.log_softmax(x, 0)),
            lambda: shunter.topk(x, 5, mask=x > 0),
            lambda: (shunter.take(x, [1, 0], axis=1), shunter.concat([x, x, x])),
        ]
        for call in calls * 2:
            call()
        rt._engine.tuner.finish()
        entries = rt._tuning_report()["entries"]
        assert {entry["op"] for entry in entries} == {row["op"] for row in rt.profile()["ops"]}
        assert not [entry for entry in entries if any(row["rejected"] for row in entry["candidates"])]


def test_a_screened_search_has_trials():
    with shunter.Runtime() as rt:
        rows, query = rt.randn((30_000, 64), seed=0), rt.randn((3, 64), seed=1)
        search = rt.compile(lambda q: shunter.topk(q @ rows.T, 5))
        for _ in range(3):
            search(query)
            search.explain(query)  # which asks for the trials that a later review would
            rt._engine.tuner.finish()
        entries = rt._tuning_report()["entries"]
        assert entries
        assert not [row for entry in entries for row in entry["candidates"] if row["rejected"]]
        assert any(row["variant"].startswith("screened") for entry in entries for row in entry["candidates"])
