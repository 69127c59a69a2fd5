"""`shunter devices --check`, on simulated cards, the CUDA shim and the software drivers."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from shunter._backends.drivers import APIS
from shunter.serving.device_check import report, running
from shunter_service import cli
from tests.cuda import shim
from tests.cuda.shim.machine import Machine as CudaMachine
from tests.drivers import missing
from tests.simulated import Machine

ELEMENTS = 1 << 16
KERNELS = 22
_AS_INSTALLED = """
import sys
absent = "tests benchmarks pytest torch scipy cupy vulkan pyopencl"
sys.modules.update(dict.fromkeys(absent.split()))
from shunter_service.cli import main
main()
"""


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    """Runs the command on runtimes of this maker, and gives its exit status and its output."""
    monkeypatch.setattr(running, "_ROUND_SECONDS", 1e-4)
    monkeypatch.setitem(report.ELEMENTS, "discrete", ELEMENTS)

    def run(make_runtime, *flags):
        monkeypatch.setattr(sys.modules["shunter_service.cli.devices"], "Runtime", make_runtime)
        monkeypatch.setattr(sys, "argv", ["shunter", "devices", "--check", f"--cache-dir={tmp_path}", *flags])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr().out
        return stop.value.code, json.loads(output) if "--json" in flags else output

    return run


def card_with(**facts):
    machine = Machine()
    machine.add(**facts)
    return machine.runtime


def with_verdict(found, verdict):
    return {row["kernel"]: row for x in found["devices"] for row in x["kernels"] if row["verdict"] == verdict}


def test_a_right_card_passes_and_each_share_follows_from_the_copy(check):
    status, found = check(card_with(), "--json")
    rows, (device,) = with_verdict(found, "right"), found["devices"]
    assert (status, found["wrong"], found["has_gpu"], len(rows)) == (0, 0, True, KERNELS)
    assert device["copy_bytes_per_second"] == pytest.approx(2 * 4 * ELEMENTS / rows["copy"]["seconds"])
    add = rows["add"]
    assert add["share"] == pytest.approx(3 * 4 * ELEMENTS / add["seconds"] / device["copy_bytes_per_second"])


def test_the_text_begins_with_versions_and_the_driver_and_is_short(check):
    status, text = check(card_with(version="driver 7"))
    lines = text.splitlines()
    assert (status, lines[0].split()[0], lines[1].split()[0]) == (0, "shunter", "python")
    assert "cuda:0: simulated (discrete, 4 GiB); driver 7" in lines[:5]
    assert (lines[-1], len(lines) < KERNELS + 12) == (f"{KERNELS} right, 0 wrong.", True)
    assert "our copy of 256 KiB" in text


@pytest.mark.parametrize("fault", ["idle", "wrong"])
def test_a_kernel_that_is_set_aside_as_wrong_fails_the_check_each_time(check, fault):
    for _ in range(2):  # The second time, the verdict comes from the cache.
        status, text = check(card_with(**{fault: lambda call: call.op.name == "softmax"}))
        assert (status, text.splitlines()[-1]) == (1, f"{KERNELS - 1} right, 1 wrong.")
        assert ["softmax", "simulated", "WRONG"] in map(str.split, text.splitlines())
        assert "is set aside" in text


def test_every_case_finds_a_fault_that_the_runtimes_own_checks_miss(check):
    machine = Machine()
    machine.add(wrong=lambda call: True).backends[0].builds = lambda *arguments: []
    status, found = check(machine.runtime, "--json")
    wrong = with_verdict(found, "wrong")
    assert (status, found["wrong"], len(wrong)) == (1, KERNELS, KERNELS)
    assert all("the CPU gives" in row["reason"] for row in wrong.values())


def test_a_kernel_that_goes_wrong_only_when_it_is_repeated_is_found(check):
    machine, launches = Machine(), []

    def after_the_first(call):
        launches.extend([call] if call.op.name == "softmax" and call.outputs[0].size == ELEMENTS else [])
        return call.op.name == "softmax" and len(launches) > 1

    machine.add(wrong=after_the_first)
    status, found = check(machine.runtime, "--json")
    assert (status, list(with_verdict(found, "wrong"))) == (1, ["softmax"])
    assert "when it was repeated" in with_verdict(found, "wrong")["softmax"]["reason"]


def test_a_wrong_kernel_counts_although_another_answered_in_its_place(check):
    machine = Machine()

    def sets_one_aside(call):
        if call.op.name == "softmax":
            device.set_aside("softmax, wide", "it gave a wrong answer when it was checked: it wrote nothing")

    device = machine.add(idle=sets_one_aside)
    status, found = check(machine.runtime, "--json")
    assert (status, list(with_verdict(found, "wrong"))) == (1, ["softmax"])


def test_a_kernel_that_is_unavailable_is_no_failure(check):
    machine = Machine()
    machine.add().backends[0].refusal = lambda call: "it has no such kernel" if call.op.name == "softmax" else None
    status, text = check(machine.runtime)
    assert (status, text.splitlines()[-1]) == (0, f"{KERNELS - 1} right, 0 wrong, 1 unavailable.")
    assert "it has no such kernel" in text


def test_the_apis_of_one_card_share_its_time_and_one_can_be_checked_alone(check, monkeypatch):
    machine, clock = Machine(), SimpleNamespace(now=0)

    def slow_softmax(call):
        clock.now += report.CARD_SECONDS * (call.op.name == "softmax")

    for device in (machine.add(idle=slow_softmax), machine.add("vulkan")):
        object.__setattr__(device.info, "uuid", "ab")
    for module in (report, running):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(monotonic=lambda: clock.now, perf_counter=module.time.perf_counter)
        )
    status, text = check(machine.runtime)
    assert (status, text.splitlines()[-1]) == (0, f"8 right, 0 wrong, {2 * KERNELS - 8} skipped.")
    assert "again with --backend vulkan:0" in text
    status, text = check(machine.runtime, "--backend=vulkan")
    assert (status, "cuda:0" in text, text.splitlines()[-1]) == (0, False, f"{KERNELS} right, 0 wrong.")


def test_on_the_cuda_shim_matmul_runs_in_each_backend_against_cublas(check, monkeypatch):
    monkeypatch.setitem(report.ELEMENTS, "discrete", 1024)
    monkeypatch.setattr(report, "CARD_SECONDS", 3600)  # The host's compiler is slow.
    opened = shim.open_shim(CudaMachine())
    status, found = check(lambda **options: shim.runtime_on(opened, **options), "--json")
    rows = found["devices"][0]["kernels"]
    others = [(row["kernel"], row["backend"], row["verdict"]) for row in rows if row["verdict"] != "right"]
    assert (status, others) == (0, [("matmul float32", "cuda:0/wmma", "unavailable")])
    halves = {row["backend"]: row for row in rows if row["kernel"] == "matmul float16"}
    assert halves.keys() == set(shim.BACKENDS)
    for row in halves.values():
        assert row["share_of"] == "cuBLAS"
        assert row["share"] == pytest.approx(halves["cuda:0/cublas"]["seconds"] / row["seconds"])


@pytest.mark.parametrize("api", ["vulkan", "opencl"])
def test_a_real_driver_is_right(shunter, api):
    found = json.loads(shunter("devices", "--check", "--json", "--backend", api).stdout)
    if not found["devices"]:
        missing(api, "a device")
    verdicts = {row["verdict"] for row in found["devices"][0]["kernels"]}
    assert verdicts - {"skipped"} == {"right"}


def test_without_a_gpu_or_other_packages_it_says_so_and_passes(tmp_path):
    command = [sys.executable, "-c", _AS_INSTALLED, "devices", "--check"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "No GPU was found."), done.stderr
    assert all(f"install shunter[{extra}]" in done.stdout for _, extra in APIS.values())


def test_the_check_needs_none_of_the_services_packages(tmp_path):
    """A GPU host may have only those that scripts/check_on_gpu.py asks for."""
    absent = "fastapi starlette pydantic xxhash zlib_ng prometheus_client platformdirs"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent!r}.split())); import shunter.serving"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
