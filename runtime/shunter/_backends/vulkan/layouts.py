"""How kernels are given their arguments: storage buffers, and words as push constants."""

from typing import Any

import vulkan as vk

from shunter._backends.gpu.device import BUFFERS, MORE_BUFFERS, MORE_WORDS, WORDS
from shunter._backends.vulkan.api import NULL, VulkanError, check, create, ffi, lib, number_of, structure
from shunter._backends.vulkan.memory import Memory

STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_STORAGE, _UNIFORM = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER
_WORD_BYTES = 4


class Layouts:
    """A fused kernel has more buffers, and its further words in a uniform one."""

    def __init__(self, device: Any, memory: Memory) -> None:
        self.plain = Layout(device, [_STORAGE] * BUFFERS)
        self.fused = Layout(device, [*[_STORAGE] * (BUFFERS + MORE_BUFFERS), _UNIFORM])
        self.more_words = memory.allocate_uniform(_WORD_BYTES * MORE_WORDS)


class Layout:
    def __init__(self, device: Any, types: list[int]) -> None:
        self._device, self._types, count = device, types, len(types)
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
            pPushConstantRanges=ffi.new("VkPushConstantRange *", (STAGE, 0, _WORD_BYTES * WORDS)),
        )
        size = ffi.sizeof("VkDescriptorBufferInfo")
        entries = [(n, 0, 1, kind, n * size, size) for n, kind in enumerate(self._types)]
        self.template = create(
            "DescriptorUpdateTemplate",
            device,
            descriptorUpdateEntryCount=count,
            pDescriptorUpdateEntries=ffi.new("VkDescriptorUpdateTemplateEntry[]", entries),
            templateType=vk.VK_DESCRIPTOR_UPDATE_TEMPLATE_TYPE_DESCRIPTOR_SET,
            descriptorSetLayout=self._set_layout,
        )

    def new_sets(self, count: int) -> list[int]:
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
        return list(map(number_of, sets))
