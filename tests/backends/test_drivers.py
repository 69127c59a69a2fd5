"""A missing or broken driver is a reason and a fix, and the CPU goes on serving."""

import json
import os
import subprocess
import sys

import pytest

REPORT = """
import json, sys, shunter
from shunter._backends import drivers
drivers.APIS.pop("cuda"), drivers.APIS.pop("vulkan")
{before}
rt = shunter.Runtime()
try:
    rt.ones(1).to("opencl")
except shunter.BackendUnavailableError as error:
    refusal = str(error)
print(json.dumps([rt.devices(), refusal, (rt.ones(3) + 1).tolist()]))
"""


def run(script, **environment):
    return subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, timeout=120, text=True)


@pytest.mark.parametrize(
    ("package", "before", "reason"),
    [
        ("import os; os.abort()", "", "crashed when it was probed"),
        ("import time; time.sleep(100)", "drivers.PROBE_SECONDS = 2", "did not answer within 2 s"),
        ("raise OSError('libOpenCL.so.1: no such file')", "", "could not be loaded: libOpenCL.so.1"),
        ("", "drivers.APIS['opencl'] = ('absent', 'opencl')", "is not installed"),
    ],
)
def test_a_broken_driver(tmp_path, package, before, reason):
    (tmp_path / "pyopencl.py").write_text(package)
    before = f"sys.path.insert(0, {str(tmp_path)!r}); {before}"
    report, refusal, result = json.loads(run(REPORT.format(before=before)))
    (entry,) = report["unavailable"]
    assert (entry["api"], [device["id"] for device in report["devices"]], result) == ("opencl", ["cpu"], [2, 2, 2])
    assert reason in entry["reason"]
    assert entry["fix"]
    assert reason in refusal
    assert entry["fix"] in refusal


@pytest.mark.parametrize(("card", "size", "opened"), [(False, 600, False), (True, 8, False), (True, 600, True)])
def test_auto_opens_drivers_only_when_a_call_could_gain(card, size, opened):
    script = f"""if True:
        import threading, shunter
        from shunter._backends.drivers import DRIVERS, Found
        DRIVERS.might_have_gpu, callers = {card}, set()
        DRIVERS._open = lambda api: callers.add(threading.current_thread()) or Found()
        a = shunter.Runtime(tuning="frozen").ones(({size}, {size}))
        a @ a
        for thread in threading.enumerate()[1:]:
            thread.join()
        print(bool(callers), threading.main_thread() in callers)
    """
    assert run(script).split() == [str(opened), "False"]


def test_the_exit_waits_for_a_driver_that_is_loading_and_loads_no_other():
    script = """if True:
        import atexit, threading, time
        atexit.register(lambda: [thread.join() for thread in threading.enumerate()[1:]])
        atexit.register(print, "exit")
        from shunter._backends import drivers
        loading = threading.Event()
        def load(api):
            loading.set()
            time.sleep(0.5)
            print("loaded")
            return []
        drivers.APIS.update(dict.fromkeys(drivers.APIS, ("json", "")))
        drivers.probe, drivers.open_here = lambda api: (), load
        drivers.DRIVERS.open_in_background()
        loading.wait()
    """
    assert run(script).split() == ["loaded", "exit"]
