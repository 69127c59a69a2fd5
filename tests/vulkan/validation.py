"""A pytest plugin: Vulkan runs under the validation layer, and any message from it fails the test and the run."""

import os
from unittest.mock import patch

import pytest

LAYER = "VK_LAYER_KHRONOS_validation"
_CHECKS = (
    "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
    "VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT",  # between submissions too
)
_MESSAGES = []
_KEPT_ALIVE = []


def take_messages():
    return [_MESSAGES.pop(0) for _ in range(len(_MESSAGES))]


def is_on():
    return bool(_KEPT_ALIVE)


def _validated_instance():
    import vulkan as vk

    from shunter._backends.vulkan.api import NULL, check, ffi, lib, listed, structure, text
    from shunter._backends.vulkan.instance import Instance

    layers = listed("VkLayerProperties", lib.vkEnumerateInstanceLayerProperties)
    if LAYER not in {text(layer.layerName) for layer in layers}:
        return Instance()
    with patch.dict(os.environ, VK_LAYER_ENABLES=os.pathsep.join(_CHECKS)):
        instance = Instance([LAYER], ["VK_EXT_debug_utils"])

    @ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT")
    def keep(severity, kind, data, _):
        if text(data.pMessageIdName or ffi.new("char[]", b"")) != "Loader Message":  # those are about this machine
            _MESSAGES.append(text(data.pMessage))
        return False

    info = structure(
        "VkDebugUtilsMessengerCreateInfoEXT",
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=keep,
    )
    address = lib.vkGetInstanceProcAddr(instance.handle, b"vkCreateDebugUtilsMessengerEXT")
    create = ffi.cast("PFN_vkCreateDebugUtilsMessengerEXT", address)
    check(create(instance.handle, info, NULL, ffi.new("VkDebugUtilsMessengerEXT *")))
    _KEPT_ALIVE.append(keep)
    return instance


def pytest_configure(config):
    try:
        from shunter._backends.vulkan import driver
    except (ImportError, OSError):  # no package, or no loader
        return
    driver.Instance = _validated_instance


@pytest.fixture(autouse=True)
def _no_validation_messages():
    yield
    messages = take_messages()
    assert not messages, "\n".join(["Vulkan's validation layer said:", *messages[:5]])


def pytest_sessionfinish(session):
    if messages := take_messages():
        print("\nVulkan's validation layer said:", *messages[:5], sep="\n")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
