"""Buffers. A device may allow as few as 4096 allocations, so small buffers share one."""

from bisect import bisect
from dataclasses import dataclass
from typing import Any

import vulkan as vk

from shunter._backends.interface import DeviceError, DeviceFullError
from shunter._backends.planning import round_up
from shunter._backends.vulkan.api import NULL, VulkanError, chain, check, create, ffi, lib, number_of, structure
from shunter._backends.vulkan.physical import PhysicalDevice
from shunter._native import DeviceBuffer

_SHARED_BYTES = 64 << 20
_LARGEST_SHARING = _SHARED_BYTES // 4
_COPIES = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_LOCAL, _CACHED = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


class _Allocation:
    def __init__(self, handle: Any, size: int) -> None:
        self.handle, self.size = handle, size
        self.gaps = [(0, size)]  # each one's start and end, in order

    def take(self, size: int, alignment: int) -> int | None:
        for index, (start, end) in enumerate(self.gaps):
            offset = round_up(start, alignment)
            if offset + size <= end:
                self.gaps[index : index + 1] = [(a, b) for a, b in ((start, offset), (offset + size, end)) if a < b]
                return offset
        return None

    def give_back(self, start: int, end: int) -> None:
        index = bisect(self.gaps, (start, end))
        if index < len(self.gaps) and self.gaps[index][0] == end:
            end = self.gaps.pop(index)[1]
        if index and self.gaps[index - 1][1] == start:
            index -= 1
            start = self.gaps.pop(index)[0]
        self.gaps.insert(index, (start, end))


@dataclass(frozen=True, slots=True)
class Buffer:
    handle: Any
    bindable: DeviceBuffer
    allocation: _Allocation
    start: int
    end: int


class Memory:
    def __init__(self, physical: PhysicalDevice, device: Any) -> None:
        self._physical, self._device = physical, device
        self._shared: list[_Allocation] = []
        self.allocations = 0
        self.most_allocations: int = physical.limits.maxMemoryAllocationCount

    def free_bytes(self) -> int | None:
        """What the driver says that this process may still take, and what is unused of our shared allocations."""
        if "VK_EXT_memory_budget" not in self._physical._extensions:
            return None
        budget, head = (
            structure("VkPhysicalDeviceMemoryBudgetPropertiesEXT"),
            structure("VkPhysicalDeviceMemoryProperties2"),
        )
        lib.vkGetPhysicalDeviceMemoryProperties2(self._physical._handle, chain(head, budget))
        heap = self._physical.memory.memoryTypes[self._memory_type(-1, _LOCAL)].heapIndex
        gaps = sum(end - start for allocation in self._shared for start, end in allocation.gaps)
        return max(0, int(budget.heapBudget[heap] - budget.heapUsage[heap])) + gaps

    def allocate(self, size: int) -> Buffer:
        """In the device's own memory."""
        return self._buffer(size, _COPIES | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT, _LOCAL, may_share=True)

    def allocate_uniform(self, size: int) -> Buffer:
        return self._buffer(size, _COPIES | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT, _LOCAL)

    def allocate_mapped(self, size: int) -> tuple[Buffer, memoryview]:
        """In memory that the host reads and writes without flushing."""
        buffer, address = self._buffer(size, _COPIES, _MAPPABLE), ffi.new("void **")
        check(lib.vkMapMemory(self._device, buffer.allocation.handle, 0, size, 0, address))
        return buffer, memoryview(ffi.buffer(address[0], size))

    def free(self, buffer: Buffer) -> None:
        lib.vkDestroyBuffer(self._device, buffer.handle, NULL)
        allocation = buffer.allocation
        allocation.give_back(buffer.start, buffer.end)
        if allocation.gaps == [(0, allocation.size)]:
            if allocation in self._shared:
                self._shared.remove(allocation)
            lib.vkFreeMemory(self._device, allocation.handle, NULL)
            self.allocations -= 1

    def _buffer(self, size: int, usage: int, flags: int, may_share: bool = False) -> Buffer:
        handle, needs = NULL, ffi.new("VkMemoryRequirements *")
        try:
            handle = create("Buffer", self._device, size=size, usage=usage)
            lib.vkGetBufferMemoryRequirements(self._device, handle, needs)
            allocation, start = self._place(needs, flags, may_share)
        except (VulkanError, DeviceFullError) as error:
            lib.vkDestroyBuffer(self._device, handle, NULL)
            if isinstance(error, VulkanError) and error.is_full:
                raise DeviceFullError(f"needs {size} bytes more than {self._physical.name} has left") from None
            raise
        buffer = Buffer(handle, DeviceBuffer(number_of(handle)), allocation, start, start + needs.size)
        try:
            check(lib.vkBindBufferMemory(self._device, handle, allocation.handle, start))
        except VulkanError:
            self.free(buffer)
            raise
        return buffer

    def _place(self, needs: Any, flags: int, may_share: bool) -> tuple[_Allocation, int]:
        # Buffers of one usage all get the same memory type, so any of them may share.
        shares = may_share and needs.size <= _LARGEST_SHARING
        for allocation in self._shared if shares else ():
            if (start := allocation.take(needs.size, needs.alignment)) is not None:
                return allocation, start
        memory_type = self._memory_type(needs.memoryTypeBits, flags)
        try:
            allocation = self._allocation(_SHARED_BYTES if shares else needs.size, memory_type)
        except VulkanError as error:
            if not shares or not error.is_full:
                raise
            allocation = self._allocation(needs.size, memory_type)
        if shares:
            self._shared.append(allocation)
        allocation.take(needs.size, needs.alignment)
        return allocation, 0

    def _allocation(self, size: int, memory_type: int) -> _Allocation:
        if self.allocations >= self.most_allocations:
            raise DeviceFullError(f"needs more than the {self.most_allocations} allocations that the device allows")
        info = structure("VkMemoryAllocateInfo", allocationSize=size, memoryTypeIndex=memory_type)
        handle = ffi.new("VkDeviceMemory *")
        check(lib.vkAllocateMemory(self._device, info, NULL, handle))
        self.allocations += 1
        return _Allocation(handle[0], size)

    def _memory_type(self, allowed: int, flags: int) -> int:
        memory = self._physical.memory
        ranked = []
        for index in range(memory.memoryTypeCount):
            has, heap = memory.memoryTypes[index].propertyFlags, memory.memoryTypes[index].heapIndex
            # Types with any other flag need features that are not enabled.
            if allowed >> index & 1 and has & flags == flags and not has & ~(_LOCAL | _MAPPABLE | _CACHED):
                # The host reads uncached memory, and the device's own, many times slower.
                slowness = (not has & _CACHED, has & _LOCAL) if flags == _MAPPABLE else (False, 0)
                ranked.append((slowness, -memory.memoryHeaps[heap].size, index))
        if not ranked:
            raise DeviceError(f"{self._physical.name} has no memory type for a buffer")
        return min(ranked)[-1]
