"""The device's queue. native/gpu/vulkan.h records and submits the work, and asks here for its parts."""

from contextlib import ExitStack
from typing import Any, NoReturn

import vulkan as vk

from shunter._backends.interface import DeviceError, DeviceFullError
from shunter._backends.vulkan.api import (
    NULL,
    VulkanError,
    check,
    create,
    ffi,
    lib,
    number_of,
    structure,
    telling_full_from_failed,
)
from shunter._backends.vulkan.layouts import Layouts
from shunter._backends.vulkan.physical import PhysicalDevice
from shunter._native import MOST_LAPS, VulkanQueue
from shunter._profiling.clock import system_clock


def open_queue(physical: PhysicalDevice, device: Any, layouts: Layouts) -> VulkanQueue:
    handle = ffi.new("VkQueue *")
    lib.vkGetDeviceQueue(device, physical.queue_family, 0, handle)
    flags = vk.VK_COMMAND_POOL_CREATE_TRANSIENT_BIT | vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
    pool = create("CommandPool", device, flags=flags, queueFamilyIndex=physical.queue_family)
    bits, both = physical.timestamp_bits, (layouts.plain, layouts.fused)

    def new_batch(is_optional: bool) -> list[int] | None:
        try:
            with telling_full_from_failed():
                return _new_batch(device, pool, bool(bits))
        except DeviceFullError:
            if is_optional:
                return None
            raise

    def new_sets(is_fused: bool, count: int) -> list[int]:
        with telling_full_from_failed():
            return both[is_fused].new_sets(count)

    queue = VulkanQueue(
        _raise_error,
        system_clock().hz,
        [number_of(device), number_of(handle[0]), layouts.more_words.bindable.handle],
        [(number_of(layout.handle), number_of(layout.template)) for layout in both],
        (bits, physical.limits.timestampPeriod / 1e9),
        new_batch,
        new_sets,
    )
    queue.link(address_of)
    return queue


def address_of(name: str) -> int:
    return number_of(getattr(lib, name))


def _new_batch(device: Any, pool: Any, has_timer: bool) -> list[int]:
    commands, timestamps = ffi.new("VkCommandBuffer *"), NULL
    info = structure("VkCommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
    with ExitStack() as on_error:
        check(lib.vkAllocateCommandBuffers(device, info, commands))
        on_error.callback(lib.vkFreeCommandBuffers, device, pool, 1, commands)
        if has_timer:
            timestamps = create("QueryPool", device, queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=MOST_LAPS + 1)
            on_error.callback(lib.vkDestroyQueryPool, device, timestamps, NULL)
        fence = create("Fence", device)
        on_error.pop_all()
    return [number_of(handle) for handle in (commands[0], fence, timestamps)]


def _raise_error(function: str | None, result: int) -> NoReturn:
    with telling_full_from_failed():
        raise VulkanError(result) if function else DeviceError("the process is exiting")
