"""Errors that are injected into the drivers cost a kernel or some room, and never the device or a tensor."""

import ctypes
import math
import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends.gpu.device import GpuDevice
from shunter._backends.interface import Card
from tests.backends.faulty import real_device, relinked, runtime_over, set_aside, vulkan_replaced
from tests.cuda import shim
from tests.cuda.shim.machine import Machine

OUT_OF_HOST_MEMORY, OUT_OF_DEVICE_MEMORY, UNKNOWN, TIMEOUT = -1, -2, -13, 2  # Vulkan's
CL_OUT_OF_RESOURCES, CL_OUT_OF_HOST_MEMORY, CL_BUILD_PROGRAM_FAILURE, CL_INVALID_WORK_GROUP_SIZE = -5, -6, -11, -54
OPENCL_ARGUMENTS = {"clEnqueueNDRangeKernel": 9, "clWaitForEvents": 2}


class Failing:
    """Calls `fail` in place of `function`, so many times."""

    def __init__(self, function, fail, times):
        self._function, self._fail, self._times, self.failures = function, fail, times, 0

    def __call__(self, *arguments, **keywords):
        if self.failures >= self._times:
            return self._function(*arguments, **keywords)
        self.failures += 1
        return self._fail()


@contextmanager
def vulkan_failing(rt, name, result, times):
    from shunter._backends.vulkan import api, layouts, memory, pipelines, queue

    real, failing = api.lib, Failing(getattr(api.lib, name), lambda: result, times)

    class Library:
        def __getattr__(self, asked):
            return failing if asked == name else getattr(real, asked)

    with ExitStack() as stack:
        stack.enter_context(vulkan_replaced(rt._engine.hardware.others[0].driver, name, failing))
        for module in (api, layouts, memory, pipelines, queue):
            stack.enter_context(patch.object(module, "lib", Library()))
        yield
    assert failing.failures


@contextmanager
def opencl_failing(name, code, times):
    import pyopencl as cl

    def fail():
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=code, routine=name))

    if name in OPENCL_ARGUMENTS:  # which native code calls
        from shunter._backends.opencl import address_of

        kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * OPENCL_ARGUMENTS[name])
        failing = Failing(kind(address_of(name)), lambda: code, times)
        callback = kind(failing)
        with relinked(real_device("opencl").driver, name, ctypes.cast(callback, ctypes.c_void_p).value, address_of):
            yield
    else:
        with patch.object(cl, name, Failing(getattr(cl, name), fail, times)) as failing:
            yield
    assert failing.failures


def fresh_vulkan():
    """With no pipeline, descriptor pool or second command buffer yet."""
    from shunter._backends.vulkan.driver import VulkanDriver

    real = real_device("vulkan")
    fresh = GpuDevice(real.id, VulkanDriver(real.driver.physical), Card(1 << 30))
    fresh.backends = real.backends
    return fresh


def with_a_tensor_only_there(real):
    rt, _ = runtime_over(real)
    precious = rt.ones(100) + 1
    assert precious.location == {real.id}
    return rt, precious


def check_nothing_is_lost(rt, precious):
    assert rt.devices()["devices"][1]["state"] == "ready"
    again = precious + 1
    assert (precious.tolist(), again.tolist(), again.backend[:3] != "cpu") == ([2] * 100, [3] * 100, True)


def new_kernel(rt):
    return rt.compile(lambda x: x * 2 + 1)(np.ones(5, np.float32))


def test_a_kernel_that_cuda_cannot_compile_is_set_aside(tmp_path):
    def runtime():
        machine = Machine()
        return shim.runtime_on(shim.open_shim(machine), tuning="off", gpu_threshold=1, cache_dir=tmp_path), machine

    rt, machine = runtime()
    precious = rt.ones(100) + 1
    with patch.object(machine.modules["compiler"], "render", lambda *_: "#error planted"):
        result = new_kernel(rt)
        with rt.use("cuda"), pytest.raises(shunter.BackendUnavailableError, match=r"could not be built.*planted"):
            new_kernel(rt)
    assert (result.tolist(), result.backend[:3], len(set_aside(rt))) == ([3] * 5, "cpu", 1)
    check_nothing_is_lost(rt, precious)
    assert new_kernel(runtime()[0]).backend == "cuda:0/tiled"


@pytest.mark.parametrize("times", [1, 3, math.inf])
@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("vkCreateComputePipelines", UNKNOWN),
        ("vkCreateComputePipelines", OUT_OF_DEVICE_MEMORY),
        ("vkCreateShaderModule", OUT_OF_HOST_MEMORY),
        ("vkCreateDescriptorPool", OUT_OF_DEVICE_MEMORY),
        ("vkAllocateDescriptorSets", OUT_OF_HOST_MEMORY),
        ("vkBeginCommandBuffer", OUT_OF_HOST_MEMORY),
        ("vkEndCommandBuffer", OUT_OF_DEVICE_MEMORY),
        ("vkQueueSubmit", OUT_OF_DEVICE_MEMORY),
    ],
)
def test_vulkan_failing_for_a_new_kernel(name, result, times):
    rt, precious = with_a_tensor_only_there(fresh_vulkan())
    with vulkan_failing(rt, name, result, times):
        answer = new_kernel(rt)
    recovers = result != UNKNOWN and times < math.inf
    assert (answer.tolist(), answer.backend[:3]) == ([3] * 5, "vul" if recovers else "cpu")
    assert not recovers or not set_aside(rt)
    check_nothing_is_lost(rt, precious)


def test_vulkan_without_memory_for_a_command_buffer_waits_for_an_old_one():
    from shunter._backends.vulkan.api import lib

    def is_never_done_when_asked(device, count, fences, waits_for_all, nanoseconds):
        return lib.vkWaitForFences(device, count, fences, waits_for_all, nanoseconds) if nanoseconds else TIMEOUT

    real = fresh_vulkan()
    rt, precious = with_a_tensor_only_there(real)
    with (
        vulkan_failing(rt, "vkAllocateCommandBuffers", OUT_OF_DEVICE_MEMORY, math.inf),
        vulkan_replaced(real.driver, "vkWaitForFences", is_never_done_when_asked),
    ):
        check_nothing_is_lost(rt, precious)


def test_a_pinned_kernel_that_lacked_memory_is_tried_again():
    rt, precious = with_a_tensor_only_there(fresh_vulkan())
    with rt.use("vulkan"):
        with (
            vulkan_failing(rt, "vkCreateComputePipelines", OUT_OF_DEVICE_MEMORY, math.inf),
            pytest.raises(shunter.BackendUnavailableError, match="VK_ERROR_OUT_OF_DEVICE_MEMORY"),
        ):
            precious.sum()
        assert len(set_aside(rt)) == 1
        assert (precious.sum().item(), set_aside(rt)) == (200, {})


@pytest.mark.parametrize("times", [1, math.inf])
@pytest.mark.parametrize("code", [CL_OUT_OF_RESOURCES, CL_OUT_OF_HOST_MEMORY])
@pytest.mark.parametrize("name", ["Buffer", "enqueue_copy", "clEnqueueNDRangeKernel"])
@pytest.mark.parametrize("is_checked", [False, True])
def test_opencl_running_out(name, code, times, is_checked):
    rt, precious = with_a_tensor_only_there(real_device("opencl"))
    x = rt.ones(5000)
    with opencl_failing(name, code, times):
        answer = x + 2 if is_checked else x * 3
    assert (np.unique(answer.numpy()).tolist(), answer.backend[:3]) == ([3], "ope" if times == 1 else "cpu")
    check_nothing_is_lost(rt, precious)


@pytest.mark.parametrize("code", [CL_OUT_OF_RESOURCES, CL_OUT_OF_HOST_MEMORY, CL_BUILD_PROGRAM_FAILURE])
def test_opencl_failing_to_build(code):
    real = real_device("opencl")
    rt, precious = with_a_tensor_only_there(real)
    with patch.object(real, "_kernels", {}), opencl_failing("Program", code, math.inf):
        answer = new_kernel(rt)
    assert (answer.tolist(), answer.backend[:3], len(set_aside(rt))) == ([3] * 5, "cpu", 1)
    check_nothing_is_lost(rt, precious)


def test_a_checked_kernel_that_opencl_refuses_to_launch():
    rt, precious = with_a_tensor_only_there(real_device("opencl"))
    with opencl_failing("clEnqueueNDRangeKernel", CL_INVALID_WORK_GROUP_SIZE, math.inf):
        answer = rt.ones(7) + 2
    assert (answer.tolist(), answer.backend[:3]) == ([3] * 7, "cpu")
    assert ["could not be launched" in reason for reason in set_aside(rt).values()] == [True]
    check_nothing_is_lost(rt, precious)


def test_opencl_without_memory_to_wait_is_polled():
    real = real_device("opencl")
    import pyopencl as cl

    error = cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=CL_OUT_OF_HOST_MEMORY, routine="wait"))
    rt, precious = with_a_tensor_only_there(real)
    with (
        patch.object(cl.Event, "wait", side_effect=error) as wait,
        opencl_failing("clWaitForEvents", CL_OUT_OF_HOST_MEMORY, math.inf),
    ):
        assert rt.compile(lambda x: x.sum())(precious).item() == 200  # whose check waits for its kernels
        check_nothing_is_lost(rt, precious)
    assert wait.called


def test_a_launch_that_lacks_memory_evicts_until_it_has_some():
    real = real_device("opencl")
    rt, precious = with_a_tensor_only_there(real)
    with opencl_failing("clEnqueueNDRangeKernel", CL_OUT_OF_RESOURCES, 4):
        answer = rt.ones(7) + 2
    assert (answer.tolist(), answer.backend[:3], precious.location) == ([3] * 7, "ope", {"cpu"})
    check_nothing_is_lost(rt, precious)


def test_a_download_that_lacks_memory_evicts_what_exists_elsewhere():
    rt, precious = with_a_tensor_only_there(real_device("opencl"))
    spare = rt.ones(9).to("gpu")
    with opencl_failing("enqueue_copy", CL_OUT_OF_RESOURCES, 2):
        assert np.unique(precious.numpy()).tolist() == [2]
    assert spare.location == {"cpu"}


def test_a_device_that_is_lost_during_a_check_has_failed():
    machine = Machine()
    with shim.runtime_on(shim.open_shim(machine), tuning="off", gpu_threshold=1, cache_dir=os.devnull) as rt:
        machine.fault = "an illegal address"
        assert new_kernel(rt).tolist() == [3] * 5
        report = rt.devices()["devices"][1]
        assert (report["state"], report["set_aside"]) == ("failed", [])
