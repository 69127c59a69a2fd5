"""The contenders on a GPU host. A call waits for its result, since a queued one has not been paid for."""

from dataclasses import dataclass
from typing import Any

from benchmarks.cases import Array, Case
from benchmarks.contenders import Call, Contender, Shunter

RESIDENT, FROM_HOST = "resident", "from the host"


@dataclass(frozen=True)
class _OnCard:
    """A peer's result, which is fetched only to be checked."""

    fetch: Call

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self.fetch()


class CuPy(Contender):
    """Its float32 matmul is one call of cuBLAS, without TF32."""

    def __init__(self) -> None:
        import cupy

        self.version = cupy.__version__

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        import cupy

        (a, b), stream = map(cupy.asarray, inputs), cupy.cuda.get_current_stream()

        def call() -> _OnCard:
            result = a @ b
            stream.synchronize()
            return _OnCard(lambda: cupy.asnumpy(result))

        return call


class CudaTorch(Contender):
    def __init__(self) -> None:
        import torch

        torch.set_float32_matmul_precision("highest")
        self.version = torch.__version__

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        import torch

        a, b = (torch.tensor(array, device="cuda") for array in inputs)

        def call() -> _OnCard:
            result = a @ b
            torch.cuda.synchronize()
            return _OnCard(lambda: result.cpu().numpy())

        return call


class ShunterWithGpus(Shunter):
    def __init__(self, threads: int, selector: str) -> None:
        super().__init__(threads, selector)
        self._runtime.backends()  # waits for the drivers, which `auto` would not
        self._device = "gpu" if selector == "auto" else selector

    def prepare(self, case: Case, inputs: list[Array]) -> Call:
        runtime, resident = self._runtime, case.group == RESIDENT
        a, b = (runtime.tensor(x).to(self._device) if resident else runtime.tensor(x, copy=False) for x in inputs)

        def call() -> Any:
            result = a @ b
            if resident:
                runtime.synchronize()
            else:
                result.numpy()
            return result

        return call


def make_gpu_contender(name: str, threads: int) -> Contender:
    """A peer, or a selector."""
    peers = {"cupy": CuPy, "torch": CudaTorch}
    return peers[name]() if name in peers else ShunterWithGpus(threads, name)
