"""The connection to the loader."""

from collections.abc import Sequence
from typing import Any

import vulkan as vk

from shunter._backends.vulkan.api import NULL, check, extension_names, ffi, lib, listed, strings, structure, version

_PORTABILITY = "VK_KHR_portability_enumeration"


class Instance:
    def __init__(self, layers: Sequence[str] = (), extensions: Sequence[str] = ()) -> None:
        self.version = min(_loader_version(), version(1, 3))
        # The loader hides MoltenVK from those who do not ask for it.
        portable = _PORTABILITY in extension_names(lib.vkEnumerateInstanceExtensionProperties)
        enabled = [*extensions, *[_PORTABILITY] * portable]
        info = structure(
            "VkInstanceCreateInfo",
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portable,
            pApplicationInfo=structure(
                "VkApplicationInfo", pEngineName=ffi.new("char[]", b"Shunter"), apiVersion=self.version
            ),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=strings(list(layers)),
            enabledExtensionCount=len(enabled),
            ppEnabledExtensionNames=strings(enabled),
        )
        handle = ffi.new("VkInstance *")
        check(lib.vkCreateInstance(info, NULL, handle))
        self.handle = handle[0]

    def physical_devices(self) -> list[Any]:
        return listed("VkPhysicalDevice", lib.vkEnumeratePhysicalDevices, self.handle)


def _loader_version() -> int:
    if not hasattr(lib, "vkEnumerateInstanceVersion"):
        return version(1, 0)
    found = ffi.new("uint32_t *")
    check(lib.vkEnumerateInstanceVersion(found))
    return int(found[0])
