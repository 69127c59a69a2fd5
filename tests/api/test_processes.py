"""What only a process of its own can show."""

import subprocess
import sys
import textwrap

import pytest


def output_of(script):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_importing_needs_numpy_alone():
    script = """
        import sys, numpy
        before = set(sys.modules)
        import shunter
        print({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"numpy"})
    """
    assert output_of(script) == "{'shunter'}"


def test_a_forked_child_and_a_daemonic_worker_compute():
    script = """
        import multiprocessing, warnings, shunter
        warnings.simplefilter("ignore", DeprecationWarning)
        rt = shunter.Runtime(threads=2)
        a = rt.ones((300, 300))
        def work(size):
            product = a[:size] @ a
            rt._engine.tuner.finish()
            return product.mean().item()
        for size in (300, 100, 30):
            a[:size] @ a  # the pool and the tuner are at work when the fork comes
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(*pool.map(work, [size]), end=" ")
    """
    assert output_of(script) == "300.0 300.0 300.0"


@pytest.mark.parametrize("call", ["a @ a", "a[0, :2] + [1, 2]", "shunter.add(numpy.ones(3), 1)"])
def test_exit_is_clean_with_a_daemon_thread_in_a_call(call):
    script = f"""
        import threading, time, numpy, shunter
        a = shunter.default_runtime().ones((200, 200))
        def forever():
            while True:
                {call}
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.1)
        print("done")
    """
    assert output_of(script) == "done"


def test_background_work_ends_and_an_idle_process_uses_no_cpu():
    script = """
        import tempfile, threading, time, shunter
        with tempfile.TemporaryDirectory() as empty, shunter.Runtime(cache_dir=empty) as rt:
            for size in range(3, 11):
                rt.ones((2**size, 700)) @ rt.ones((700, 700))
            time.sleep(2)
            before = time.process_time()
            time.sleep(0.3)
            print(threading.active_count(), time.process_time() - before < 0.01, rt.profile()["tuning"]["trials"] > 0)
    """
    assert output_of(script) == "1 True True"
