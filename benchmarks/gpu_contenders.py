"""The contenders on a GPU host, each at its best ordinary use. A call queues its work, and `wait` waits for all."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

import shunter
from benchmarks import gpu_minilm
from benchmarks.cases import TOP, Array
from benchmarks.gpu_cases import FROM_THE_HOST, ON_THE_CARD, GpuCase

Call = Callable[[], Any]
_SETTLING_SECONDS = 0.1


class GpuContender(ABC):
    name: str

    @abstractmethod
    def prepare(self, case: GpuCase) -> Call: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def fetch(self, result: Any) -> Array: ...

    def scope(self) -> AbstractContextManager[Any]:
        """In which its calls are prepared and made."""
        return nullcontext()

    def settle(self, call: Call) -> None:
        """Whatever a long-running program would have done by now."""
        for _ in range(3):
            call()
        self.wait()

    def release(self) -> None:  # noqa: B027 - Shunter's pool gives way by itself
        """Gives back the memory that it keeps for later calls."""


class CuPy(GpuContender):
    """Its float32 matmul is one call of cuBLAS, without TF32."""

    name = "CuPy"

    def __init__(self) -> None:
        import cupy
        from cupyx.scipy.special import softmax

        self._cupy, self._softmax, self.version = cupy, softmax, cupy.__version__

    def prepare(self, case: GpuCase) -> Call:
        cupy, softmax = self._cupy, self._softmax
        operands = [cupy.asarray(array) for array in case.inputs()]
        a, b = operands[0], operands[-1]

        def topk(scores: Any) -> Any:
            best = cupy.argpartition(scores, -TOP, axis=-1)[:, -TOP:]
            return cupy.take_along_axis(best, cupy.argsort(-cupy.take_along_axis(scores, best, -1), axis=-1), -1)

        length = a.shape[-2]
        mask = cupy.asarray(np.triu(np.full((length, length), -np.inf, np.float32), 1)) if case.causal else None

        def attention() -> Any:
            scores = (a / math.sqrt(a.shape[-1])) @ cupy.swapaxes(operands[1], -1, -2)
            if mask is not None:
                scores += mask
            return softmax(scores, axis=-1) @ b

        return {
            "copy": a.copy,
            "matmul": lambda: a @ b,
            "matvec": lambda: a @ b.T,
            "add": lambda: a + b,
            "softmax": lambda: softmax(a, axis=-1),
            "topk": lambda: topk(a),
            "search": lambda: topk(a @ b.T),
            "attention": attention,
        }[case.op]

    def wait(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def fetch(self, result: Any) -> Array:
        return self._cupy.asnumpy(result)

    def release(self) -> None:
        self._cupy.get_default_memory_pool().free_all_blocks()


class Torch(GpuContender):
    """Eager, and without TF32, which is its default and is what Shunter's accuracy needs."""

    name = "PyTorch"

    def __init__(self, device: str = "cuda") -> None:
        import torch

        torch.zeros(1, device=device)  # which fails in a build without CUDA
        self._torch, self._device, self.version = torch, device, torch.__version__

    def scope(self) -> AbstractContextManager[Any]:
        return self._torch.inference_mode()

    def prepare(self, case: GpuCase) -> Call:
        torch, device, inputs = self._torch, self._device, case.inputs()
        if case.op == "model":
            encode = gpu_minilm.in_torch(device)
            return lambda: encode(*(torch.from_numpy(array).to(device) for array in inputs)).cpu()
        operands = [torch.tensor(array, device=device) for array in inputs]
        a, b = operands[0], operands[-1]
        return {
            "copy": a.clone,
            "matmul": lambda: a @ b,
            "matvec": lambda: torch.nn.functional.linear(a, b),
            "add": lambda: a + b,
            "softmax": lambda: torch.softmax(a, -1),
            "topk": lambda: torch.topk(a, TOP).indices,
            "search": lambda: torch.topk(a @ b.T, TOP).indices,
            "attention": partial(torch.nn.functional.scaled_dot_product_attention, *operands, is_causal=case.causal),
        }[case.op]

    def wait(self) -> None:
        self._torch.get_device_module(self._device).synchronize()

    def fetch(self, result: Any) -> Array:
        return result.cpu().numpy()

    def release(self) -> None:
        self._torch.cuda.empty_cache()


class Shunter(GpuContender):
    """Named by its selector. Contenders share a runtime, so that the tuner measures each bucket once."""

    def __init__(self, runtime: shunter.Runtime, selector: str) -> None:
        self._runtime, self.name = runtime, selector

    def scope(self) -> AbstractContextManager[Any]:
        return self._runtime.use(self.name)

    def prepare(self, case: GpuCase) -> Call:
        call = self._queued(case)
        if case.group == ON_THE_CARD:
            return call

        def read() -> Any:
            result = call()
            result.numpy()
            return result

        return read

    def _queued(self, case: GpuCase) -> Call:
        runtime, inputs = self._runtime, case.inputs()
        if case.op == "model":
            return partial(gpu_minilm.in_shunter(runtime), *inputs)
        if case.bits:
            return self._quantized_matvec(inputs, case.bits)
        operands = [self._operand(case, array, is_first=array is inputs[0]) for array in inputs]
        a, b = operands[0], operands[-1]
        return {
            "copy": a.copy,
            "matmul": lambda: a @ b,
            "matvec": lambda: a @ b.T,
            "add": lambda: a + b,
            "softmax": lambda: shunter.softmax(a),
            "topk": lambda: shunter.topk(a, TOP)[1],
            "search": partial(runtime.compile(lambda a: shunter.topk(a @ b.T, TOP)[1]), a),
            "attention": lambda: shunter.attention(*operands, causal=case.causal),
        }[case.op]

    def _operand(self, case: GpuCase, array: Array, is_first: bool) -> shunter.Tensor:
        if case.group == ON_THE_CARD:
            return self._on_the_card(array)
        # Shared memory is read afresh for every call.
        return self._runtime.tensor(array, copy=not (is_first or case.group == FROM_THE_HOST))

    def _on_the_card(self, array: Array) -> shunter.Tensor:
        return self._runtime.tensor(array).to("gpu" if self.name == "auto" else self.name)

    def _quantized_matvec(self, inputs: list[Array], bits: int) -> Call:
        x, weights = self._on_the_card(inputs[0]), shunter.quantize(self._runtime.tensor(inputs[1]), bits).T
        with self._runtime.use("gpu" if self.name == "auto" else self.name):
            x @ weights  # A quantized matrix has no `to`.
        return lambda: x @ weights

    def settle(self, call: Call) -> None:
        """Weights move once that has paid, and no trial is left to run beside another contender's calls."""
        for _ in range(2):
            super().settle(call)
            self._runtime._engine.tuner.finish()
            end = time.perf_counter() + _SETTLING_SECONDS
            while time.perf_counter() < end:
                call()
                self.wait()
        self._runtime._engine.tuner.finish()

    def wait(self) -> None:
        self._runtime.synchronize()

    def fetch(self, result: Any) -> Array:
        return result.numpy()
