"""Kernels as pipelines."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shunter._backends.gpu.kernel_cache import KernelCache
from shunter._backends.vulkan.api import NULL, VulkanError, check, create, ffi, lib, structure
from shunter._backends.vulkan.layouts import STAGE, Layout, Layouts
from shunter._backends.vulkan.physical import PhysicalDevice
from shunter._codegen import GLSL, KernelSpec, Source, constant_ids


class _Module(NamedTuple):
    handle: Any
    digest: str


class Pipelines:
    def __init__(self, physical: PhysicalDevice, device: Any, layouts: Layouts) -> None:
        self._device, self._cache_id = device, physical.pipeline_cache_id
        self._physical = physical
        self._modules: dict[Source, _Module] = {}
        self._layouts = layouts

    def recipe_of(self, spec: KernelSpec) -> Sequence[str]:
        return self._cache_id, self._module(spec.source).digest, repr(spec.constants)

    def build(self, spec: KernelSpec, cache: KernelCache) -> Any:
        """Each pipeline has a VkPipelineCache to itself, so that each is one file."""
        layout, recipe = self._layouts.fused if spec.source.fused else self._layouts.plain, self.recipe_of(spec)
        if kept := cache.load(recipe):
            with suppress(VulkanError):
                return self._pipeline(spec, layout, kept)[0]
        pipeline, code = self._pipeline(spec, layout, b"")
        cache.store(recipe, lambda: code)
        return pipeline

    def _pipeline(self, spec: KernelSpec, layout: Layout, kept: bytes) -> tuple[Any, bytes]:
        """Also what the driver would like to be given next time."""
        ids = constant_ids(GLSL, spec.source)
        entries = [(ids[name], 4 * position, 4) for position, (name, _) in enumerate(spec.constants)]
        places = ffi.new("VkSpecializationMapEntry[]", entries)
        values = ffi.new("int32_t[]", [value for _, value in spec.constants])
        stage = structure(
            "VkPipelineShaderStageCreateInfo",
            stage=STAGE,
            module=self._module(spec.source).handle,
            pName=ffi.new("char[]", b"main"),
            pSpecializationInfo=ffi.new("VkSpecializationInfo *", (len(places), places, ffi.sizeof(values), values)),
        )
        info = structure("VkComputePipelineCreateInfo", stage=stage[0], layout=layout.handle, basePipelineIndex=-1)
        pipeline = ffi.new("VkPipeline *")
        data = ffi.new("char[]", kept) if kept else NULL
        cache = create("PipelineCache", self._device, initialDataSize=len(kept), pInitialData=data)
        try:
            check(lib.vkCreateComputePipelines(self._device, cache, 1, info, NULL, pipeline))
            return pipeline[0], kept or self._data_of(cache)
        finally:
            lib.vkDestroyPipelineCache(self._device, cache, NULL)

    def _data_of(self, cache: Any) -> bytes:
        """Nothing, if the driver does not give it all."""
        size = ffi.new("size_t *")
        if lib.vkGetPipelineCacheData(self._device, cache, size, NULL):
            return b""
        data = ffi.new("char[]", size[0])
        return b"" if lib.vkGetPipelineCacheData(self._device, cache, size, data) else bytes(ffi.buffer(data, size[0]))

    def _module(self, source: Source) -> _Module:
        if source not in self._modules:
            code = ffi.new("uint32_t[]", self._physical.module_words(source))
            handle = create("ShaderModule", self._device, codeSize=ffi.sizeof(code), pCode=code)
            self._modules[source] = _Module(handle, hashlib.sha256(ffi.buffer(code)).hexdigest())
        return self._modules[source]
