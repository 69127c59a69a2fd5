"""Takes a request's bytes off the connection, within the limits. This much runs on the event loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from shunter import LimitError, Runtime, Tensor
from shunter._dtypes import INT8, Array, DType, supported_dtype
from shunter._execution.rows import with_spare
from shunter._formats import is_binary
from shunter._layout import dense, strided
from shunter._memory import as_bytes, storage_on
from shunter._native import HostBuffer
from shunter._onnx import is_onnx
from shunter_service.admission.memory import COUNTED_FROM_BYTES
from shunter_service.admission.queues import BULKY_BYTES
from shunter_service.errors import BusyError
from shunter_service.http.exchange import Exchange, Service

_SNIFFED_BYTES = 16
_MOST_DISCARDED_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class Body:
    """`limit` bounds what it may unpack to. A large body lies in the runtime's pool, as the bytes of `holder`."""

    data: memoryview
    limit: int
    holder: Tensor | None = None

    def to_tensor(self, runtime: Runtime, array: Array, named: DType | None) -> Tensor:
        """A tensor of the runtime's own. An array that was read in place keeps the body's memory.

        It is widened, unless its dtype is the one `named`.
        """
        dtype = supported_dtype(array, named)
        if self.holder is not None and dtype == array.dtype:
            offset = array.ctypes.data - np.frombuffer(self.data, INT8).ctypes.data
            if array.size and 0 <= offset < len(self.data):
                layout = strided(array.dtype, array.shape, array.strides)
                return cast(Tensor, runtime._engine.wrap(self.holder._storage, layout, offset))
        return runtime.tensor(array, dtype)


async def receive_body(
    exchange: Exchange,
    *,
    streams_binary: bool = False,
    recycle: bool = True,
    spare: bool = False,
    check: Callable[[], None] | None = None,
) -> Body:
    """With `streams_binary`, only the memory limit bounds an npy, npz, safetensors or ONNX file.

    Without `recycle`, its memory goes back to the system afterwards, and is not kept for a body of the same size.
    With `spare`, that memory has room for a few more rows, if the limit allows.
    `check` may refuse a request whose declared size is allowed, before any of its body is asked for.
    """
    service = exchange.service
    declared = int(exchange.header(b"content-length") or 0)
    limit = service.memory_limit if streams_binary else service.max_body
    _check_size(service, declared, limit)
    if check:
        check()
    if declared > BULKY_BYTES and exchange.scope["method"] == "POST":
        await _refuse_if_the_queue_is_full(exchange, declared)
    if declared >= COUNTED_FROM_BYTES:
        await exchange.ticket.wait_for_memory(declared)

    start, more = await exchange.sender.next_chunk()
    while more and len(start) < _SNIFFED_BYTES:
        chunk, more = await exchange.sender.next_chunk()
        start += chunk
    if streams_binary and not (is_binary(start[:_SNIFFED_BYTES]) or is_onnx(start)):
        limit = service.max_body
    _check_size(service, max(declared, len(start)), limit)
    try:
        if declared < COUNTED_FROM_BYTES:
            body = Body(memoryview(await _gather(exchange, start, limit) if more else bytearray(start)), limit)
        else:
            await exchange.ticket.wait_for_memory(declared)  # Others may have come in meanwhile.
            buffer, size = _allocate(service, declared, recycle, spare)
            exchange.memory.hold(size)
            body = await _fill(exchange, buffer, size, start, more, limit)
    except LimitError as error:
        raise exchange.memory.blame(error) from None
    exchange.body_bytes = len(body.data)
    return body


async def _refuse_if_the_queue_is_full(exchange: Exchange, declared: int) -> None:
    """So large a call would have to queue, and decoding it first would only add to the load."""
    try:
        if exchange.service.admission.queues.queued:
            exchange.service.admission.queues.check_room()
    except BusyError:
        # After the answer, uvicorn would read the rest without giving other connections a turn.
        more = declared <= _MOST_DISCARDED_BYTES and not exchange.header(b"expect")
        while more:
            _, more = await exchange.sender.next_chunk()
        raise


def _check_size(service: Service, size: int, limit: int) -> None:
    if size > limit:
        flag = "--memory-limit" if limit == service.memory_limit else "--max-body"
        raise LimitError(f"the body has at least {size:,} bytes, and {flag} is {limit:,}")


async def _gather(exchange: Exchange, start: bytes, limit: int) -> bytearray:
    """A body that is small, or whose length is not declared."""
    received, claimed, more = bytearray(start), 0, True
    while more:
        chunk, more = await exchange.sender.next_chunk()
        size = len(received) + len(chunk)
        _check_size(exchange.service, size, limit)
        if size > max(claimed, COUNTED_FROM_BYTES):
            step = size - claimed + max(COUNTED_FROM_BYTES, size // 16)
            exchange.memory.claim(step)
            claimed += step
        received += chunk
    return received


def _allocate(service: Service, size: int, recycle: bool, spare: bool) -> tuple[HostBuffer, int]:
    host = service.runtime._engine.hardware.host
    if spare and host.has_room(with_spare(size)):
        size = with_spare(size)
    try:
        return host.allocate(size, recycle=recycle), size
    except LimitError:
        raise LimitError(f"the body has {size:,} bytes, more than is left of --memory-limit") from None


async def _fill(exchange: Exchange, buffer: HostBuffer, size: int, start: bytes, more: bool, limit: int) -> Body:
    engine = exchange.service.runtime._engine
    holder = engine.wrap(storage_on(engine.hardware.host, buffer, size), dense(INT8, (size,)), 0)
    data, filled = as_bytes(buffer).view(np.uint8).data, len(start)
    data[:filled] = start
    while more:
        chunk, more = await exchange.sender.next_chunk()
        data[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return Body(data[:filled], limit, cast(Tensor, holder))
