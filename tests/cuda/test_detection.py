"""What is found on each kind of host, and that whatever is missing has a reason and a fix."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends import drivers
from tests.cuda import shim
from tests.cuda.shim.machine import Machine, card

ALL = ["tiled", "wmma", "cublas"]


def cuda_part(report):
    devices = [device for device in report["devices"] if device["id"].startswith("cuda")]
    return devices, [entry for entry in report["unavailable"] if entry["api"] == "cuda"]


def test_a_card_is_described():
    with shim.runtime_on(shim.open_shim(Machine())) as rt:
        (device,), unavailable = cuda_part(rt.devices())
    expected = {
        "id": "cuda:0",
        "kind": "discrete",
        "state": "ready",
        "name": "Shim",
        "vendor": "NVIDIA",
        "driver": "CUDA 13.0, NVRTC 13.0, sm_90",
        "uuid": bytes(range(1, 17)).hex(),
        "memory_bytes": 1 << 30,
        "warp_size": 32,
        "features": ["fp16", "fp64", "int8", "tensor_cores"],
        "preferred_tiles": [[128, 128], [64, 64]],
        "backends": shim.BACKENDS,
    }
    assert ({fact: device[fact] for fact in expected}, unavailable) == (expected, [])


@pytest.mark.parametrize(
    ("host", "families", "reason", "fix"),
    [
        ({"driver_version": 0}, None, "no NVIDIA driver was found", "--gpus all"),
        ({"driver_version": 12040}, None, "too old: it has CUDA 12.4, and CuPy needs 13", "shunter[cuda12]"),
        ({"driver_version": 11080}, None, "too old: it has CUDA 11.8", "update the driver"),
        ({"cards": []}, None, "no CUDA device", "CUDA_VISIBLE_DEVICES"),
        ({"cards": [card(major=6, minor=1)]}, None, "Shim (sm_61) is too old for CUDA 13", "shunter[cuda12]"),
        ({"has_nvrtc": False}, None, "NVRTC could not be loaded", "shunter[cuda13]"),
        ({"has_cublas": False}, ["tiled", "wmma"], "no cublas backend", "shunter[cuda13]"),
        ({"headers": None}, ["tiled", "cublas"], "no wmma backend", "shunter[cuda13]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_missing_has_a_reason_and_a_fix_and_work_goes_on(host, families, reason, fix):
    with shim.runtime_on(shim.open_shim(Machine(**host))) as rt:
        devices, (entry,) = cuda_part(rt.devices())
        assert (reason in entry["reason"], fix in entry["fix"]) == (True, True), entry
        assert [device["backends"] for device in devices] == ([[f"cuda:0/{x}" for x in families]] if families else [])
        assert (rt.ones((2, 2)) @ rt.ones((2, 2))).tolist() == [[2, 2], [2, 2]]
        lacking = next(family for family in ALL if family not in (families or ()))
        with pytest.raises(shunter.BackendUnavailableError) as refusal, rt.use(f"cuda:0/{lacking}"):
            rt.ones(2) @ rt.ones(2)
        assert reason in str(refusal.value)


def test_several_cards_all_count_and_each_runs_in_its_own_context():
    cards = [card(), card(major=5, minor=0), card(name=b"Other", uuid=b"\xff" * 16 + b"past its end", integrated=1)]
    with shim.runtime_on(shim.open_shim(Machine(cards=cards))) as rt:
        devices, (too_old,) = cuda_part(rt.devices())
        assert [(x["id"], x["name"], x["kind"]) for x in devices] == [
            ("cuda:0", "Shim", "discrete"),
            ("cuda:1", "Other", "integrated"),
        ]
        assert (devices[1]["uuid"], "sm_50" in too_old["reason"]) == ("ff" * 16, True)

        def hop(start):
            x = rt.full((9, 9), float(start))
            for backend in ("cuda:0/cublas", "cuda:1/tiled", "cuda:1/cublas", "cuda:0/tiled"):
                with rt.use(backend):
                    x = x @ rt.ones((9, 9))
            return x.numpy()

        with ThreadPoolExecutor(3) as pool:
            for start, result in enumerate(pool.map(hop, range(6))):
                np.testing.assert_array_equal(result, start * 9**4)


def eight_cards(**host):
    return Machine(cards=[card(uuid=bytes([number + 1]) * 16) for number in range(8)], **host)


def test_only_the_card_in_use_is_opened():
    machine = eight_cards()
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:5") as rt:
        assert (len(cuda_part(rt.devices())[0]), machine.contexts) == (8, set())
        assert (rt.ones(3) + 1).tolist() == [2, 2, 2]
        assert not any(hasattr(x, "mode") for x in machine.objects.values())  # cuBLAS's handles
        with rt.use("cuda:5/cublas"):
            assert (rt.ones((9, 9)) @ rt.ones((9, 9))).numpy()[0, 0] == 9
        assert (machine.contexts, [x.card for x in machine.objects.values() if hasattr(x, "mode")]) == ({5}, [5])


def test_the_probe_takes_no_card_and_loads_no_cublas(capsys):
    machine = eight_cards(is_held_by_another=True, calls={})
    with shim.imports_of(machine), patch.object(sys, "argv", ["", "", "cuda"]), patch.object(os, "_exit"):
        drivers.answer_probe()
    assert capsys.readouterr().out.endswith(": []\n")
    assert (machine.contexts, [name for name in machine.calls if "cublas" in name]) == (set(), [])


def test_a_card_that_another_process_holds_is_set_aside_when_it_is_first_used(caplog):
    with shim.runtime_on(shim.open_shim(Machine(is_held_by_another=True)), tuning="off", gpu_threshold=1) as rt:
        assert (rt.ones(3) + 1).backend.startswith("cpu/")
        with pytest.raises(shunter.BackendUnavailableError, match="could not be opened"), rt.use("cuda:0"):
            rt.ones(3) + 1
    assert [record.message[:48] for record in caplog.records] == ["cuda:0 is set aside: it could not be opened: sta"]


def test_work_goes_on_while_another_library_captures_a_graph():
    machine = Machine()
    machine.is_capturing = True
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:0") as rt:
        assert [(rt.ones(3) + number).tolist() for number in range(4)] == [[n + 1] * 3 for n in range(4)]
        rt.synchronize()
    assert (machine.thread.capture_mode, machine.misuse) == (0, None)


def test_the_real_cupy_without_a_card_gives_a_reason_and_a_fix(real_cupy):
    script = """if True:
        import json
        from shunter._backends.drivers import probe
        print(json.dumps([[entry.reason, entry.fix] for entry in probe("cuda")]))
    """
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    ((reason, fix),) = json.loads(output)
    assert reason.startswith(("no NVIDIA driver was found", "no CUDA device was found", "the NVIDIA driver is too old"))
    assert "driver" in fix
