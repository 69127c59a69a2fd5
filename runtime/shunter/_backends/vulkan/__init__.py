"""Vulkan, through the vulkan package."""

from collections.abc import Iterable, Iterator, Sequence

from shunter._backends.gpu.device import Driver, GpuDevice
from shunter._backends.gpu.matmul import Tiling
from shunter._backends.gpu.tiled import TiledBackend
from shunter._backends.interface import Backend, Unavailable
from shunter._dtypes import FLOAT32, DType

_INSTALL_THE_LOADER = "install the Vulkan loader (Debian: apt install libvulkan1; macOS: the Vulkan SDK, with MoltenVK)"


def open_drivers() -> list[Driver | Unavailable]:
    try:
        from shunter._backends.vulkan.driver import open_devices
    except OSError:  # the package opens the loader as it is imported
        return [Unavailable("vulkan", "the Vulkan loader was not found", _INSTALL_THE_LOADER)]
    return open_devices()


def backends_for(device: GpuDevice) -> Sequence[Backend]:
    return [_VulkanBackend(device)]


class _VulkanBackend(TiledBackend):
    def tilings(self, dtypes: tuple[DType, DType], computed_in: DType) -> Iterable[Tiling]:
        if dtypes == (FLOAT32, FLOAT32) and computed_in == FLOAT32:
            yield from _sgemm_tilings()
        yield from super().tilings(dtypes, computed_in)


def _sgemm_tilings() -> Iterator[Tiling]:
    """shaders/glsl/sgemm.comp says how these sizes have to fit each other."""
    depth, thread_m = 16, 8
    for tile, thread_n, efficiency in ((128, 8, 0.65), (64, 4, 0.45)):
        constants = {"GROUP": tile * tile // (thread_m * thread_n), "TILE_M": tile, "TILE_N": tile, "TILE_K": depth}
        constants |= {"THREAD_M": thread_m, "THREAD_N": thread_n}
        yield Tiling("sgemm", tuple(constants.items()), 4 * depth * tile * FLOAT32.itemsize, efficiency)
