"""What a device is and can do, and opening it with what the kernels need."""

from typing import Any

import vulkan as vk

from shunter._backends.gpu.device import BUFFERS, MORE_BUFFERS, GpuInfo
from shunter._backends.vulkan import float_controls, spirv
from shunter._backends.vulkan.abilities import Abilities, with_abilities
from shunter._backends.vulkan.api import (
    NULL,
    chain,
    check,
    extension_names,
    ffi,
    lib,
    listed,
    strings,
    structure,
    text,
    version,
)
from shunter._backends.vulkan.instance import Instance
from shunter._codegen import Source

_VENDORS = {
    0x1002: "AMD",
    0x1010: "Imagination",
    0x106B: "Apple",
    0x10DE: "NVIDIA",
    0x13B5: "Arm",
    0x14E4: "Broadcom",
    0x1AE0: "Google",
    0x5143: "Qualcomm",
    0x8086: "Intel",
    0x10005: "Mesa",
}
_KINDS = {vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete", vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software"}
# A structure may be asked for only where its extension is listed, or from the version that took it in.
_SOURCES = {
    "IDProperties": ("", version(1, 1)),
    "SubgroupProperties": ("", version(1, 1)),
    "SubgroupSizeControlProperties": ("VK_EXT_subgroup_size_control", version(1, 3)),
    "Maintenance3Properties": ("", version(1, 1)),
    "Maintenance4Properties": ("VK_KHR_maintenance4", version(1, 3)),
    "DriverProperties": ("VK_KHR_driver_properties", version(1, 2)),
    "FloatControlsProperties": ("VK_KHR_shader_float_controls", version(1, 2)),
    "ShaderSMBuiltinsPropertiesNV": ("VK_NV_shader_sm_builtins", None),
    "ShaderCorePropertiesAMD": ("VK_AMD_shader_core_properties", None),
    "ShaderCoreBuiltinsPropertiesARM": ("VK_ARM_shader_core_builtins", None),
    "16BitStorageFeatures": ("", version(1, 1)),
    "8BitStorageFeatures": ("VK_KHR_8bit_storage", version(1, 2)),
    "ShaderFloat16Int8Features": ("VK_KHR_shader_float16_int8", version(1, 2)),
    "CooperativeMatrixFeaturesKHR": ("VK_KHR_cooperative_matrix", None),
    "CooperativeMatrixFeaturesNV": ("VK_NV_cooperative_matrix", None),
}
# A device that lists the portability subset may not be opened without it.
_ENABLED_IF_LISTED = {"VK_KHR_8bit_storage", "VK_KHR_shader_float_controls", "VK_KHR_portability_subset"}
_BINDINGS = BUFFERS + MORE_BUFFERS
_WIDEST_SHUFFLE = 32  # as in shaders/common/subgroups.h
_LAVAPIPE_LONGEST_LOOP = 65535  # it ends loops there, and says nothing


class PhysicalDevice:
    def __init__(self, instance: Instance, handle: Any) -> None:
        self._handle = handle
        self._properties = ffi.new("VkPhysicalDeviceProperties *")
        lib.vkGetPhysicalDeviceProperties(handle, self._properties)
        self._features = ffi.new("VkPhysicalDeviceFeatures *")
        lib.vkGetPhysicalDeviceFeatures(handle, self._features)
        self.memory = ffi.new("VkPhysicalDeviceMemoryProperties *")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)
        self.name, self.limits = text(self._properties.deviceName), self._properties.limits
        self.pipeline_cache_id = f"{self._properties.deviceID} {bytes(self._properties.pipelineCacheUUID).hex()}"
        self._version = min(instance.version, self._properties.apiVersion)
        self._extensions = extension_names(lib.vkEnumerateDeviceExtensionProperties, handle)
        # One that the device does not have stays all zeros.
        self._more = {name: structure(f"VkPhysicalDevice{name}") for name in _SOURCES}
        if self._version >= version(1, 1):
            for kind in ("Properties", "Features"):
                asked = [self._more[name] for name in _SOURCES if kind in name and self._has(name)]
                head = structure(f"VkPhysicalDevice{kind}2")
                getattr(lib, f"vkGetPhysicalDevice{kind}2")(handle, chain(head, *asked))
        self.float_controls = self._more["FloatControlsProperties"]
        self.queue_family, self.timestamp_bits = self._compute_family()

    def _has(self, name: str) -> bool:
        extension, since = _SOURCES[name]
        return extension in self._extensions or (since is not None and self._version >= since)

    def _compute_family(self) -> tuple[int | None, int]:
        """One with a timer, and if possible not the one that draws the desktop."""
        families = listed("VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, self._handle)
        best = min(
            (index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT),
            key=lambda i: (not families[i].timestampValidBits, families[i].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT),
            default=None,
        )
        return best, 0 if best is None else families[best].timestampValidBits

    def lacks(self) -> list[str]:
        """Of what every kernel needs."""
        if self._version < version(1, 1):
            return ["Vulkan 1.1"]
        needs = {
            "a compute queue": self.queue_family is not None,
            "shaderInt64": self._features.shaderInt64,
            f"{_BINDINGS} storage buffers for a kernel": self.limits.maxPerStageDescriptorStorageBuffers >= _BINDINGS,
            "storageBuffer16BitAccess": self._more["16BitStorageFeatures"].storageBuffer16BitAccess,
            "storageBuffer8BitAccess": self._more["8BitStorageFeatures"].storageBuffer8BitAccess,
        }
        return [name for name, present in needs.items() if not present]

    def describe(self) -> GpuInfo:
        more, limits, vendor = self._more, self.limits, self._properties.vendorID
        features = {
            "fp16": more["ShaderFloat16Int8Features"].shaderFloat16,
            "fp64": self._features.shaderFloat64,
            "int8": more["ShaderFloat16Int8Features"].shaderInt8,
            "tensor_cores": any(more[f"CooperativeMatrixFeatures{by}"].cooperativeMatrix for by in ("KHR", "NV")),
        }
        heaps = [self.memory.memoryHeaps[index] for index in range(self.memory.memoryHeapCount)]
        allocation = more["Maintenance3Properties"].maxMemoryAllocationSize
        driver = more["DriverProperties"]
        return GpuInfo(
            name=self.name,
            vendor=_VENDORS.get(vendor, f"{vendor:#x}"),
            kind=_KINDS.get(self._properties.deviceType, "integrated"),
            driver=f"{text(driver.driverName)} {text(driver.driverInfo)}".strip()
            or f"{self._properties.driverVersion:#x}",
            uuid=bytes(more["IDProperties"].deviceUUID).hex(),
            memory_bytes=max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
            compute_units=self._compute_units(),
            max_workgroup=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            max_workgroup_count=limits.maxComputeWorkGroupCount[0],
            local_memory_bytes=limits.maxComputeSharedMemorySize,
            warp_size=more["SubgroupProperties"].subgroupSize,
            max_buffer_bytes=min(allocation, more["Maintenance4Properties"].maxBufferSize or allocation),
            max_binding_bytes=limits.maxStorageBufferRange,
            features=tuple(name for name, present in features.items() if present),
            longest_loop=_LAVAPIPE_LONGEST_LOOP if driver.driverID == vk.VK_DRIVER_ID_MESA_LLVMPIPE else 2**31,
        )

    def _compute_units(self) -> int:
        amd = self._more["ShaderCorePropertiesAMD"]
        return int(
            self._more["ShaderSMBuiltinsPropertiesNV"].shaderSMCount
            or amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
            or self._more["ShaderCoreBuiltinsPropertiesARM"].shaderCoreCount
        )

    def abilities(self) -> Abilities:
        subgroups = self._more["SubgroupProperties"]
        can_shuffle = (
            subgroups.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
            and subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        )
        # Some drivers run a kernel in narrower subgroups than they state, so only the least size is relied on.
        least = self._more["SubgroupSizeControlProperties"].minSubgroupSize or subgroups.subgroupSize
        modes = float_controls.supported_modes(self.float_controls)
        return Abilities(min(least, _WIDEST_SHUFFLE) if can_shuffle else 1, float_controls.are_exact_for_halves(modes))

    def module_words(self, source: Source) -> list[int]:
        """The kernel's SPIR-V, as it suits this device."""
        words = with_abilities(spirv.load(source), source, self.abilities())
        return float_controls.with_modes(words, float_controls.supported_modes(self.float_controls))

    def open(self) -> Any:
        """A VkDevice with one queue."""
        extensions = sorted(_ENABLED_IF_LISTED & self._extensions)
        narrow = structure("VkPhysicalDevice8BitStorageFeatures", storageBuffer8BitAccess=True)
        features = {"shaderInt64": True, "shaderFloat64": self._features.shaderFloat64}
        info = structure(
            "VkDeviceCreateInfo",
            pNext=structure("VkPhysicalDevice16BitStorageFeatures", pNext=narrow, storageBuffer16BitAccess=True),
            queueCreateInfoCount=1,
            pQueueCreateInfos=structure(
                "VkDeviceQueueCreateInfo",
                queueFamilyIndex=self.queue_family,
                queueCount=1,
                pQueuePriorities=ffi.new("float *", 1.0),
            ),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
            pEnabledFeatures=ffi.new("VkPhysicalDeviceFeatures *", features),
        )
        device = ffi.new("VkDevice *")
        check(lib.vkCreateDevice(self._handle, info, NULL, device))
        return device[0]
