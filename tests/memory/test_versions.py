"""A run reads one version of each tensor, whenever another thread's write comes."""

import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import shunter
from shunter._execution import actions, splitting
from shunter._memory import Memory
from tests.pipelines.plans import variants_of
from tests.simulated import Machine

ROWS, WIDTH, WRITTEN = 100_000, 64, [5, 99_993]


@pytest.fixture
def rt():
    with shunter.Runtime(backend="cpu", tuning="frozen") as runtime:
        yield runtime


def write_at_call(monkeypatch, owner, name, number, write):
    """Does what another thread might, just before this call of a function. Gives a list that then has an entry."""
    function, calls, done = getattr(owner, name), [], []

    def interrupted(*args, **keywords):
        calls.append(args)
        if len(calls) == number:
            done.append(write())
        return function(*args, **keywords)

    monkeypatch.setattr(owner, name, interrupted)
    return done


class Search:
    """A table whose two versions each have one of the written rows as the best match, and the other as the worst."""

    def __init__(self, rt):
        random = np.random.default_rng(0)
        table, self.q = random.standard_normal((ROWS, WIDTH), np.float32), random.standard_normal((1, WIDTH), "f4")
        self.rows = [np.vstack([3 * self.q, -3 * self.q]), np.vstack([-3 * self.q, 3 * self.q])]
        self.answers = []
        for rows in self.rows:
            table[WRITTEN] = rows
            self.answers.append(np.argsort(-(table.astype(float) @ self.q[0]))[:3].tolist())
        self.table = rt.tensor(table)
        self.pipeline = rt.compile(lambda q: shunter.topk(q @ self.table.T, 3)[1])

    def __call__(self):
        return self.pipeline(self.q).tolist()[0]

    def write(self, version):
        self.table[WRITTEN] = self.rows[version]


def test_a_write_between_the_table_and_its_sketch(rt, monkeypatch):
    search = Search(rt)
    assert search() == search.answers[1]
    assert "screened" in variants_of(search.pipeline, search.q)
    written = write_at_call(monkeypatch, Memory, "packed", 1, lambda: search.write(0))
    assert search() in search.answers
    rt.synchronize()
    assert written
    assert [search() for _ in range(3)] == [search.answers[0]] * 3


def test_a_sketch_that_a_write_overtook_is_not_kept(rt, monkeypatch):
    search = Search(rt)
    search()
    host = rt._engine.hardware.host
    written = write_at_call(monkeypatch, host, "allocate", 1, lambda: search.write(0))  # of the sketch
    assert search() in search.answers
    rt.synchronize()
    assert written
    assert [search() for _ in range(3)] == [search.answers[0]] * 3


def test_a_warm_search_is_one_native_call(rt, monkeypatch):
    search = Search(rt)
    search(), search()
    with monkeypatch.context() as patch:
        for name in ("current", "packed"):
            patch.setattr(Memory, name, lambda *_: pytest.fail("it came through Python"))
        found = search.pipeline(search.q)
    assert found.tolist() == [search.answers[1]]


def test_searches_beside_a_writer(rt, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    search, found, end = Search(rt), [], time.monotonic() + 1.5

    def keep_searching():
        while time.monotonic() < end:
            found.append(search())

    threads = [threading.Thread(target=keep_searching) for _ in range(3)]
    for thread in threads:
        thread.start()
    writes = 0
    while time.monotonic() < end:
        search.write(writes % 2)
        writes += 1
        time.sleep(0.002 * (writes % 4))
    for thread in threads:
        thread.join()
    assert found
    assert [answer for answer in found if answer not in search.answers] == []


def test_a_write_between_two_operands_of_an_op(rt, monkeypatch):
    t = rt.ones(8)
    written = write_at_call(monkeypatch, Memory, "current", 2, lambda: t.__setitem__(..., 5))
    assert (t - t[::-1]).tolist() == [0] * 8
    assert written


def test_a_write_between_an_operand_and_its_packed_form(rt, monkeypatch):
    t = rt.ones((256, 256))
    with rt.use(rt.explain("add", t, t).backend):
        t @ t
        written = write_at_call(monkeypatch, Memory, "packed", 1, lambda: t.__setitem__(..., 2))
        assert np.unique((t @ t).numpy()).tolist() in ([256], [1024])
        assert written


@pytest.mark.parametrize(("owner", "name", "number"), [(actions.Launch, "run", 2), (actions.Transfer, "run", 2)])
def test_a_write_between_the_actions_of_a_plan(monkeypatch, owner, name, number):
    machine = Machine()
    machine.add()
    with machine.runtime() as rt:
        t = rt.ones(8)

        def on_two_devices():
            with rt.use("cuda:0"):
                doubled = t + t
            with rt.use("cpu"):
                return doubled - t - t

        written = write_at_call(monkeypatch, owner, name, number, lambda: t.__setitem__(..., 5))
        assert rt.compile(on_two_devices)().tolist() == [0] * 8
        assert written


def test_an_error_of_no_version_is_not_raised(monkeypatch):
    machine = Machine()
    machine.add()
    with machine.runtime() as rt:
        t = rt.zeros(2, "int64")

        def first_row():
            with rt.use("cuda:0"):
                negated = -t
            with rt.use("cpu"):
                return shunter.take([7], negated + t)

        written = write_at_call(monkeypatch, actions.Launch, "run", 2, lambda: t.__setitem__(..., 5))
        assert rt.compile(first_row)().tolist() == [7, 7]
        assert written


def test_a_write_between_the_halves_of_a_call_too_large_for_its_device(monkeypatch):
    machine = Machine()
    machine.add(memory=3 << 20)
    with machine.runtime(backend="cuda:0") as rt:
        t = rt.ones(1 << 19)
        written = write_at_call(monkeypatch, splitting, "dense", 2, lambda: t.__setitem__(..., 5))
        assert np.unique((-t).numpy()).tolist() in ([-1], [-5])
        written_again = write_at_call(monkeypatch, splitting, "dense", 1, lambda: t.__setitem__(..., 6))
        assert np.unique((-t).numpy()).tolist() in ([-5], [-6])
        assert written
        assert written_again
