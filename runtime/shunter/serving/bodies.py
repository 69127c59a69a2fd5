"""A request's bytes in the runtime's pool, where an array that is read in place becomes a tensor without a copy."""

from typing import cast

import numpy as np

from shunter._dtypes import INT8, Array, DType, is_widened, supported_dtype, widened_dtype
from shunter._execution.rows import with_spare
from shunter._formats.reading import is_binary
from shunter._layout import dense, strided
from shunter._memory import as_bytes, storage_on
from shunter._onnx import is_onnx
from shunter._runtime import Runtime
from shunter._tensor import Tensor


class PooledBytes:
    """With `spare`, `data` has room for a few more rows than `size`, if the limit allows.

    Without `recycle`, its memory goes back to the system afterwards, and is not kept for a body of the same size.
    """

    def __init__(self, runtime: Runtime, size: int, *, recycle: bool, spare: bool) -> None:
        self._engine = engine = runtime._engine
        host = engine.hardware.host
        if spare and host.has_room(with_spare(size)):
            size = with_spare(size)
        buffer = host.allocate(size, recycle=recycle)
        self._holder = engine.wrap(storage_on(host, buffer, size), dense(INT8, (size,)), 0)
        self.data: memoryview = as_bytes(buffer).view(np.uint8).data[:size]

    def tensor_over(self, array: Array) -> Tensor | None:
        """None unless the array lies in these bytes."""
        offset = array.ctypes.data - np.frombuffer(self.data, INT8).ctypes.data
        if not (array.size and 0 <= offset < len(self.data)):
            return None
        layout = strided(array.dtype, array.shape, array.strides)
        return cast(Tensor, self._engine.wrap(self._holder._storage, layout, offset))


def own_tensor(runtime: Runtime, array: Array, named: DType | None, source: PooledBytes | None) -> Tensor:
    """A tensor of the runtime's own, which keeps the memory of `source` if the array was read in place there.

    It is widened, unless its dtype is the one `named`.
    """
    dtype = supported_dtype(array, named)
    in_place = source.tensor_over(array) if source and dtype == array.dtype else None
    return runtime.tensor(array, dtype) if in_place is None else in_place


def widened_bytes(array: Array) -> int:
    """Of the copy that the array may become as a tensor; 0 if its dtype is kept."""
    return array.size * widened_dtype(array.dtype).itemsize if is_widened(array.dtype) else 0


def is_binary_file(start: bytes) -> bool:
    """Whether a body that begins so is npy, npz, safetensors or ONNX."""
    return is_binary(start[:16]) or is_onnx(start)
