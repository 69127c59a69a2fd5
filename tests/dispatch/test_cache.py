import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import shunter
from shunter._dispatch.cache import FILE_NAME
from tests.dispatch.fakes import FakeBackend, fake_runtime
from tests.dispatch.test_tuning import square, tuned


def two_backends(driver="1", **options):
    return fake_runtime(FakeBackend("likely", 1, 3, driver=driver), FakeBackend("fast", 2, 1, driver=driver), **options)


def first_choice(**options):
    with two_backends(**options) as rt:
        return square(rt).backend, rt._engine.tuner.pending


def test_a_later_runtime_starts_from_the_measurements():
    with two_backends() as rt:
        tuned(rt)
    assert first_choice() == first_choice(tuning="frozen") == ("cpu/fast", 0)
    assert first_choice(tuning="off") == ("cpu/likely", 0)
    assert first_choice(driver="2") == ("cpu/likely", 1)


def test_format_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "tuning-v1.sqlite")) as database:
        database.executescript(Path(__file__).with_name("tuning-v1.sql").read_text())
    assert first_choice() == ("cpu/fast", 0)


def test_other_threads_or_kernels_do_not_use_old_timings(monkeypatch):
    def entries(threads):
        with shunter.Runtime(threads=threads) as rt:
            return len(rt._tuning_report()["entries"])

    with shunter.Runtime(threads=1) as rt:
        tuned(rt)
    assert (entries(1), entries(2)) == (1, 0)
    monkeypatch.setattr(shunter._native, "KERNEL_VERSION", "another")
    assert entries(1) == 0


@pytest.mark.parametrize(
    "damage", [lambda data: data[:1000], lambda data: data[:5000], lambda data: b"junk" * 999, lambda data: b""]
)
def test_a_damaged_file_is_a_miss_and_heals(tmp_path, damage):
    with two_backends() as rt:
        tuned(rt)
    path = tmp_path / FILE_NAME
    path.write_bytes(damage(path.read_bytes()))
    with two_backends() as rt:
        assert (square(rt).backend, tuned(rt)) == ("cpu/likely", "cpu/fast")
    assert first_choice() == ("cpu/fast", 0)


@pytest.mark.parametrize("change", ["seconds = 'soon'", "estimate = 0", "buckets = 'big'", "rounds = NULL"])
def test_nonsense_rows_are_a_miss(tmp_path, change):
    with two_backends() as rt:
        tuned(rt)
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as database, database:
        database.execute(f"UPDATE measurements SET {change}")
    assert first_choice() == ("cpu/likely", 1)


def test_work_goes_on_where_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with two_backends(cache_dir=tmp_path / "file" / "below") as rt:
        assert tuned(rt) == "cpu/fast"


def test_eight_processes_write_at_once():
    script = """if True:
        import sys, shunter
        from shunter._execution import trials
        trials._LEAST_CPU_SHARE = 0
        with shunter.Runtime(threads=1) as rt:
            x = rt.ones(9)
            print(flush=True)
            sys.stdin.read()
            getattr(shunter, sys.argv[1])(x)
            rt._engine.tuner.finish()
    """
    ops = ["exp", "log", "abs", "relu", "sqrt", "tanh", "erf", "silu"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    writers = [subprocess.Popen([sys.executable, "-c", script, op], **pipes) for op in ops]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
        writer.stdin = None
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 8
    with shunter.Runtime(threads=1) as rt:
        assert {entry["op"] for entry in rt._tuning_report()["entries"]} == set(ops)
