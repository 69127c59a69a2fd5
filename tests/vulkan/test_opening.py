"""What is said where Vulkan cannot be used, and how a process that used it ends."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

REPORT = """
import json, shunter
from shunter._backends.drivers import DRIVERS
rt = shunter.Runtime()
try:
    rt.ones(1).to("vulkan")
except shunter.BackendUnavailableError as error:
    (entry,) = DRIVERS.found["vulkan"].unavailable
    print(json.dumps([entry.reason, entry.fix, str(error), (rt.ones(2) + 1).tolist()]))
"""
# It takes effect in the probe's process too.
WITHOUT_LOADER = """
import _cffi_backend

class FFI(_cffi_backend.FFI):
    def dlopen(self, name, *flags):
        return super().dlopen(f"absent-{name}", *flags)

_cffi_backend.FFI = FFI
"""


def run(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | environment, timeout=120, text=True)


def check_refusal(reason_part, fix_part, **environment):
    reason, fix, error, result = json.loads(run(REPORT, **environment))
    assert reason_part in reason
    assert fix_part in fix
    assert f"{reason} ({fix})" in error
    assert result == [2, 2]


def test_no_loader(device, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LOADER)
    check_refusal("loader was not found", "libvulkan1", PYTHONPATH=str(tmp_path))


def test_no_driver(device, tmp_path):
    absent = str(tmp_path / "absent.json")
    check_refusal("no Vulkan driver", "mesa-vulkan-drivers", VK_ICD_FILENAMES=absent, VK_DRIVER_FILES=absent)


@pytest.mark.parametrize("asks", [True, False])
def test_a_portability_driver_is_found_by_asking_for_it(device, tmp_path, asks):
    """lavapipe, with the manifest that MoltenVK has."""
    manifest = tmp_path / "portability.json"
    driver = {"library_path": "libvulkan_lvp.so", "api_version": "1.1.0", "is_portability_driver": True}
    manifest.write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    script = f"""if True:
        from shunter._backends.vulkan import driver, instance
        instance._PORTABILITY *= {asks}
        print(*(type(found).__name__ for found in driver.open_devices()))
    """
    found = run(script, VK_ICD_FILENAMES=str(manifest), VK_DRIVER_FILES=str(manifest))
    assert found.split() == ["VulkanDriver" if asks else "Unavailable"]


@pytest.mark.parametrize("lacking", ["Vulkan 1.1", "shaderInt64"])
def test_a_device_below_the_baseline(device, lacking):
    from shunter._backends.vulkan import api, driver, physical

    def older(instance, handle):
        if lacking == "Vulkan 1.1":
            instance.version = api.version(1, 0)
        found = physical.PhysicalDevice(instance, handle)
        found._features.shaderInt64 = False
        return found

    with patch.object(driver, "PhysicalDevice", older):
        reasons = {entry.reason: entry.fix for entry in driver.open_devices()}
    assert "update its driver" in reasons[f"{device.info.name} lacks {lacking}"]


def test_lavapipe_is_described(device):
    info = device.info
    assert (info.kind, info.vendor, info.longest_loop) == ("software", "Mesa", 65535)
    assert {"fp64", "int8"} <= set(info.features)
    assert (len(info.uuid), info.driver.split()[0]) == (32, "llvmpipe")
    assert info.max_binding_bytes <= info.max_buffer_bytes


def test_a_process_ends_cleanly_with_work_queued_and_a_thread_adding_more(device):
    script = f"""if True:
        import contextlib, threading, shunter
        rt = shunter.Runtime(backend="{device.id}", tuning="frozen")
        x, started = rt.ones(100_000), threading.Event()

        def work():
            with contextlib.suppress(shunter.ShunterError):
                while True:
                    shunter.exp(x)
                    started.set()

        threading.Thread(target=work, daemon=True).start()
        started.wait()
        print(shunter.tanh(x).backend)
    """
    assert run(script).split() == [f"{device.id}/tiled"]
