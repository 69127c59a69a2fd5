"""Calling Vulkan. The package's own wrappers take microseconds a call, so its C declarations are used directly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import vulkan as vk

from shunter._backends.interface import DeviceError, DeviceFullError

ffi, lib, NULL = vk.ffi, vk.lib, vk.ffi.NULL

_FULL = (
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY,
    vk.VK_ERROR_OUT_OF_HOST_MEMORY,
    vk.VK_ERROR_TOO_MANY_OBJECTS,
    vk.VK_ERROR_OUT_OF_POOL_MEMORY,
    vk.VK_ERROR_FRAGMENTED_POOL,
)


class VulkanError(DeviceError):
    def __init__(self, result: int) -> None:
        super().__init__(f"Vulkan failed with {ffi.string(ffi.cast('VkResult', result))}")
        self.is_full = result in _FULL  # such a call has changed nothing, and the device is sound


def check(result: int) -> int:
    """Passes on a status, such as VK_NOT_READY."""
    if result < 0:
        raise VulkanError(result)
    return result


@contextmanager
def telling_full_from_failed() -> Iterator[None]:
    try:
        yield
    except VulkanError as error:
        if error.is_full:
            raise DeviceFullError(f"needs more memory than the driver has left: {error}") from None
        raise


def number_of(handle: Any) -> int:
    """As native code takes a handle or a function."""
    return int(ffi.cast("uintptr_t", handle))


def new(declaration: str, contents: Any) -> Any:
    """C memory that keeps alive whatever it points to."""
    return ffi.gc(ffi.new(declaration, contents), lambda _: contents)


def structure(name: str, /, **fields: Any) -> Any:
    """A pointer to a structure, with its sType set."""
    return new(f"{name} *", {"sType": _structure_type(name), **fields})


@cache
def _structure_type(name: str) -> int:
    return int(getattr(vk, name)().sType)


def chain(head: Any, *others: Any) -> Any:
    """Links the structures by pNext. The caller keeps them alive."""
    for earlier, later in zip((head, *others), others, strict=False):
        earlier.pNext = later
    return head


def strings(texts: list[str]) -> Any:
    return new("char *[]", [ffi.new("char[]", each.encode()) for each in texts])


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def create(kind: str, device: Any, /, **fields: Any) -> Any:
    """For each kind of object that vkCreateKind makes from a VkKindCreateInfo."""
    handle = ffi.new(f"Vk{kind} *")
    check(getattr(lib, f"vkCreate{kind}")(device, structure(f"Vk{kind}CreateInfo", **fields), NULL, handle))
    return handle[0]


def listed(item: str, function: Any, *arguments: Any) -> list[Any]:
    """What a function gives that is asked first for a count and then for the items."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL) or 0)
    items = ffi.new(f"{item}[]", count[0])
    check(function(*arguments, count, items) or 0)
    # Fewer can come than were counted. Each is copied, since an item does not keep its array alive.
    return [ffi.new(f"{item} *", items[index])[0] for index in range(count[0])]


def extension_names(function: Any, *arguments: Any) -> set[str]:
    extensions = listed("VkExtensionProperties", function, *arguments, NULL)
    return {text(extension.extensionName) for extension in extensions}


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12
