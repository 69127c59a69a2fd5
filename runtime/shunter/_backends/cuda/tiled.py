"""The backends of our own kernels: the common ones, and the matmuls of shaders/cuda."""

from collections.abc import Iterable, Sequence

from shunter._backends.gpu.matmul import Tiling
from shunter._backends.gpu.tiled import TiledBackend
from shunter._backends.interface import Variant
from shunter._dtypes import FLOAT16, FLOAT32, DType
from shunter._native import Reuse
from shunter._ops.base import Call
from shunter._ops.matmul import MATMUL


def _square(kernel: str, tile: int, shared_bytes: int, efficiency: float) -> Tiling:
    return Tiling(kernel, (("GROUP", 256), ("TILE_M", tile), ("TILE_N", tile)), shared_bytes, efficiency)


SGEMM_TILINGS = (_square("sgemm", 128, 16_896, 0.7), _square("sgemm", 64, 17_408, 0.45))
WMMA_TILINGS = (_square("wmma", 128, 49_152, 2.5),)


class CudaTiledBackend(TiledBackend):
    def tilings(self, dtypes: tuple[DType, DType], computed_in: DType) -> Iterable[Tiling]:
        return SGEMM_TILINGS if {*dtypes, computed_in} == {FLOAT32} else super().tilings(dtypes, computed_in)


class WmmaBackend(TiledBackend):
    def tilings(self, dtypes: tuple[DType, DType], computed_in: DType) -> Iterable[Tiling]:
        return WMMA_TILINGS if dtypes == (FLOAT16, FLOAT16) else ()

    def refusal(self, call: Call) -> str | None:
        call = call.core
        if call.op is not MATMUL or any(x.dtype != FLOAT16 for x in call.inputs) or call.computed_in != FLOAT32:
            return "it has only matmul of float16 operands, into float16 or float32"
        return None

    def variants(self, call: Call, reuse: Reuse) -> Sequence[Variant]:
        return [variant for variant in super().variants(call, reuse) if variant.method == "wmma"]
