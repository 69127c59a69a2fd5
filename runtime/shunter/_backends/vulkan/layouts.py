"""How kernels are given their arguments: storage buffers, and words as push constants."""

import struct
from collections.abc import Sequence
from typing import Any

import vulkan as vk

from shunter._backends.gpu.device import BUFFERS, MORE_BUFFERS, MORE_WORDS, WORDS, Window
from shunter._backends.vulkan.api import NULL, VulkanError, check, create, ffi, lib, structure
from shunter._backends.vulkan.memory import Buffer
from shunter._backends.vulkan.queue import Batch, barrier

STAGE, BIND_POINT = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_PIPELINE_BIND_POINT_COMPUTE
MORE = struct.Struct(f"={MORE_WORDS}i")
_WORDS = struct.Struct(f"={WORDS}i")
_STORAGE, _UNIFORM = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
_SETS_IN_A_POOL = 8


class Layout:
    """Given a uniform buffer for their further words, it is the fused kernels'."""

    def __init__(self, device: Any, more: Buffer | None = None) -> None:
        self._device, self._more = device, more
        self._types = [_STORAGE] * BUFFERS + ([_STORAGE] * MORE_BUFFERS + [_UNIFORM] if more else [])
        count = len(self._types)
        self._windows = struct.Struct(f"={3 * count}Q")  # a VkDescriptorBufferInfo for each binding
        bindings = [(n, kind, 1, STAGE) for n, kind in enumerate(self._types)]
        self._set_layout = create(
            "DescriptorSetLayout",
            device,
            bindingCount=count,
            pBindings=ffi.new("VkDescriptorSetLayoutBinding[]", bindings),
        )
        self.handle = create(
            "PipelineLayout",
            device,
            setLayoutCount=1,
            pSetLayouts=ffi.new("VkDescriptorSetLayout *", self._set_layout),
            pushConstantRangeCount=1,
            pPushConstantRanges=ffi.new("VkPushConstantRange *", (STAGE, 0, _WORDS.size)),
        )
        size = self._windows.size // count
        entries = [(n, 0, 1, kind, n * size, size) for n, kind in enumerate(self._types)]
        self._template = create(
            "DescriptorUpdateTemplate",
            device,
            descriptorUpdateEntryCount=count,
            pDescriptorUpdateEntries=ffi.new("VkDescriptorUpdateTemplateEntry[]", entries),
            templateType=vk.VK_DESCRIPTOR_UPDATE_TEMPLATE_TYPE_DESCRIPTOR_SET,
            descriptorSetLayout=self._set_layout,
        )

    def bind(self, batch: Batch, number: int, windows: Sequence[Window], words: Sequence[int]) -> None:
        """Records the arguments of the batch's launch of that number, among those with this layout."""
        commands, sets = batch.commands, batch.descriptor_sets.setdefault(self, [])
        if number == len(sets):
            sets += self._new_sets(max(_SETS_IN_A_POOL, len(sets)))
        fields = [field for buffer, offset, size in windows for field in (buffer.number, offset, size)]
        if self._more:
            fields += self._more.number, 0, MORE.size
            lib.vkCmdUpdateBuffer(commands, self._more.handle, 0, MORE.size, MORE.pack(*words[WORDS:]))
            barrier(commands)
        lib.vkUpdateDescriptorSetWithTemplate(
            self._device, sets[number][0], self._template, self._windows.pack(*fields)
        )
        lib.vkCmdBindDescriptorSets(commands, BIND_POINT, self.handle, 0, 1, sets[number], 0, NULL)
        lib.vkCmdPushConstants(commands, self.handle, STAGE, 0, _WORDS.size, _WORDS.pack(*words[:WORDS]))

    def _new_sets(self, count: int) -> list[Any]:
        sizes = ffi.new(
            "VkDescriptorPoolSize[]", [(kind, self._types.count(kind) * count) for kind in set(self._types)]
        )
        pool = create("DescriptorPool", self._device, maxSets=count, poolSizeCount=len(sizes), pPoolSizes=sizes)
        info = structure(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=pool,
            descriptorSetCount=count,
            pSetLayouts=ffi.new("VkDescriptorSetLayout[]", [self._set_layout] * count),
        )
        sets = ffi.new("VkDescriptorSet[]", count)
        try:
            check(lib.vkAllocateDescriptorSets(self._device, info, sets))
        except VulkanError:
            lib.vkDestroyDescriptorPool(self._device, pool, NULL)
            raise
        return [ffi.new("VkDescriptorSet *", each) for each in sets]
