"""Memory, transfers, timing and errors; and that the validation layer is listening."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends.interface import DeviceError, DeviceFullError
from tests.backends.faulty import vulkan_replaced
from tests.vulkan.validation import take_messages

TIMEOUT = 2


@pytest.fixture
def driver(device):
    with device.turn() as driver:
        yield driver


def random_bytes(size):
    return memoryview(np.random.default_rng(size).bytes(size))


def read(driver, buffer, size):
    target = memoryview(bytearray(size))
    driver.read(buffer, target).wait()
    return target


def test_the_layer_reports_a_wrong_call(driver):
    from shunter._backends.vulkan.api import lib

    def with_a_bad_size(commands, buffer, offset, size, data):
        lib.vkCmdFillBuffer(commands, buffer, 0, 6, 0)  # not a multiple of 4

    buffer = driver.allocate(256)
    with vulkan_replaced(driver, "vkCmdUpdateBuffer", with_a_bad_size):
        driver.write(buffer, random_bytes(256)).wait()
    driver.free(buffer)
    assert any("VUID-vkCmdFillBuffer-size" in message for message in take_messages())


def test_the_layer_reports_a_missing_barrier_between_dispatches(rt, driver):
    with vulkan_replaced(driver, "vkCmdPipelineBarrier", lambda *_: None):
        shunter.sort(rt.ones(2000)).numpy()
    assert any("SYNC-HAZARD" in message for message in take_messages())


def test_the_layer_reports_a_missing_barrier_between_submissions(driver):
    buffer = driver.allocate(256)
    with (
        vulkan_replaced(driver, "vkCmdPipelineBarrier", lambda *_: None),
        vulkan_replaced(driver, "vkWaitForFences", lambda *_: TIMEOUT),  # The layer is not told that the first ended.
    ):
        driver.write(buffer, random_bytes(256))
        driver.write(buffer, random_bytes(256))
    driver.synchronize()
    driver.free(buffer)
    assert any("SYNC-HAZARD" in message for message in take_messages())


@pytest.mark.parametrize("size", [1, 4, 7, 65536, 65540, 4 << 20, (21 << 20) + 3])
def test_bytes_come_back_as_they_went(driver, size):
    buffer, data = driver.allocate(size), random_bytes(size)
    assert driver.write(buffer, data).wait() > 0
    assert read(driver, buffer, size).tobytes() == data.tobytes()
    driver.free(buffer)


def test_more_buffers_than_a_device_allows_allocations(driver):
    before, sizes = driver.memory.allocations, [256 * (1 + n % 7) for n in range(5000)]
    buffers = [driver.allocate(size) for size in sizes]
    for n in range(0, 5000, 3):
        driver.free(buffers[n])
    for n in range(0, 5000, 3):
        buffers[n] = driver.allocate(sizes[n])
    assert driver.memory.allocations <= before + 1
    places = sorted((id(buffer.allocation), buffer.start, size) for buffer, size in zip(buffers, sizes, strict=True))
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairwise(places))
    for buffer in buffers:
        driver.free(buffer)
    assert driver.memory.allocations == before


def test_running_out_of_allocations_is_a_full_device(driver):
    with (
        patch.object(driver.memory, "most_allocations", driver.memory.allocations),
        pytest.raises(DeviceFullError, match="allocations"),
    ):
        driver.allocate(100 << 20)


LOCAL, MAPPABLE, CACHED, DEVICE_COHERENT = 1, 6, 8, 0xC0


@pytest.mark.parametrize(
    ("heap_gib", "types", "for_tensors", "for_staging"),
    [
        pytest.param(
            [24, 64, 0.25],
            [(0, 1), (LOCAL, 0), (MAPPABLE, 1), (MAPPABLE | CACHED, 1), (LOCAL | MAPPABLE, 2)],
            1,
            3,
            id="a card with a small window",
        ),
        pytest.param(
            [32, 16],
            [(LOCAL | DEVICE_COHERENT, 1), (LOCAL, 1), (LOCAL | MAPPABLE, 1), (MAPPABLE, 0)],
            1,
            3,
            id="a card that is all mappable",
        ),
        pytest.param([8], [(LOCAL, 0), (LOCAL | MAPPABLE, 0), (LOCAL | MAPPABLE | CACHED, 0)], 0, 2, id="integrated"),
    ],
)
def test_tensors_get_the_cards_memory_and_staging_the_hosts(device, heap_gib, types, for_tensors, for_staging):
    from shunter._backends.vulkan.memory import Memory

    properties = SimpleNamespace(
        memoryHeaps=[SimpleNamespace(size=gib * 2**30) for gib in heap_gib],
        memoryTypes=[SimpleNamespace(propertyFlags=flags, heapIndex=heap) for flags, heap in types],
        memoryTypeCount=len(types),
    )
    memory = Memory(SimpleNamespace(memory=properties, limits=device.driver.physical.limits), None)
    assert [memory._memory_type(-1, flags) for flags in (LOCAL, MAPPABLE)] == [for_tensors, for_staging]


@pytest.mark.parametrize(
    ("result", "error", "words"), [(-2, DeviceFullError, "has left"), (-4, DeviceError, "VK_ERROR_DEVICE_LOST")]
)
def test_errors_are_translated(driver, result, error, words):
    from shunter._backends.vulkan.api import check

    with patch.object(driver.memory, "_allocation", lambda *_: check(result)), pytest.raises(error, match=words):
        driver.allocate(100 << 20)


def test_batches_are_reused_while_other_threads_wait_for_them(driver):
    from shunter._backends.vulkan.api import lib, number_of

    buffer, data, fences = driver.allocate(256), random_bytes(256), set()

    def submit(queue, count, info, fence):
        fences.add(number_of(fence))
        return lib.vkQueueSubmit(queue, count, info, fence)

    with ThreadPoolExecutor(4) as pool, vulkan_replaced(driver, "vkQueueSubmit", submit):
        completions, waits = [], []
        for _ in range(1000):
            completions.append(driver.write(buffer, data))
            waits += [pool.submit(completions[-1].wait) for _ in range(2)]
    assert [wait.result() for wait in waits[::2]] == [completion.wait() for completion in completions]
    assert all(completion.done() for completion in completions)
    assert 1 <= len(fences) <= 256
    driver.free(buffer)


def test_the_profile_has_the_seconds_of_the_timestamps(rt, device):
    from shunter._backends.vulkan.api import ffi

    def five_thousand_ticks_apart(device, pool, first, count, size, data, stride, flags):
        ffi.cast("uint64_t *", data)[0:count] = [5000 * n for n in range(count)]
        return 0

    x = rt.ones(50_000).to(device.id)
    with vulkan_replaced(device.driver, "vkGetQueryPoolResults", five_thousand_ticks_apart):
        for _ in range(4):
            shunter.exp(x)
        rt.synchronize()
    (row,) = (row for row in rt.profile()["ops"] if row["op"] == "exp")
    period = device.driver.physical.limits.timestampPeriod / 1e9
    assert (row["calls"], row["seconds"]) == (4, pytest.approx(4 * 5000 * period, rel=1e-3))


def test_a_queue_without_a_timer_uses_the_wall_clock(device):
    from shunter._backends.vulkan.driver import VulkanDriver

    driver = VulkanDriver(device.driver.physical)
    with patch.object(driver.physical, "timestamp_bits", 0):
        driver.start()
    with vulkan_replaced(driver, "vkCmdWriteTimestamp", lambda *_: timestamps.append(1)):
        timestamps = []
        completion = driver.write(driver.allocate(256), random_bytes(256))
    assert (timestamps, completion.done(), completion.wait() > 100) == ([], True, True)


def test_the_drivers_budget_is_heeded(device, driver):
    from shunter._backends.vulkan import memory
    from shunter._backends.vulkan.api import ffi, lib

    class Library:
        def __getattr__(self, name):
            return getattr(lib, name)

        def vkGetPhysicalDeviceMemoryProperties2(self, physical, properties):
            budget = ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT *", properties.pNext)
            budget.heapBudget[0], budget.heapUsage[0] = 1 << 30, 900 << 20

    with patch.object(memory, "lib", Library()), patch.object(driver.physical, "_extensions", {"VK_EXT_memory_budget"}):
        device.allocate(20 << 20)
        with pytest.raises(DeviceFullError, match="has only"):
            device.allocate(300 << 20)
