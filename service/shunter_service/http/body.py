"""Takes a request's bytes off the connection, within the limits. This much runs on the event loop."""

from collections.abc import Callable
from dataclasses import dataclass

from shunter.serving import Array, DType, LimitError, PooledBytes, Runtime, Tensor, is_binary_file, own_tensor
from shunter_service.admission.memory import COUNTED_FROM_BYTES
from shunter_service.admission.queues import BULKY_BYTES
from shunter_service.errors import BusyError
from shunter_service.http.exchange import Exchange, Service
from shunter_service.http.sender import Sender

_SNIFFED_BYTES = 16
_MOST_DISCARDED_BYTES = 64 << 20


class BodyStream:
    """A body as it arrives. Every body comes this way, whether it is held whole or passed on in blocks."""

    _ahead = b""  # received, and not taken yet
    _more = True

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def peek(self, size: int) -> bytes:
        """At least so many of the bytes that come next, unless the body ends first. They stay to be taken."""
        while self._more and len(self._ahead) < size:
            chunk, self._more = await self._sender.next_chunk()
            self._ahead += chunk
        return self._ahead

    async def next_chunk(self) -> bytes:
        """Empty at the end."""
        chunk, self._ahead = self._ahead or await self.peek(1), b""
        return chunk

    @property
    def has_arrived(self) -> bool:
        """Whether `peek` has given all that is left."""
        return not self._more

    async def read(self, size: int) -> bytearray:
        """So many bytes, or fewer at the end."""
        data = bytearray()
        while len(data) < size and (chunk := await self.next_chunk()):
            self._ahead = chunk[size - len(data) :]
            data += chunk[: size - len(data)]
        return data


@dataclass(slots=True)
class Body:
    """`limit` bounds what it may unpack to. A large body lies in the runtime's pool."""

    data: memoryview
    limit: int
    _pooled: PooledBytes | None = None

    def to_tensor(self, runtime: Runtime, array: Array, named: DType | None) -> Tensor:
        """An array that was read in place keeps the body's memory. It is widened, unless its dtype is `named`."""
        return own_tensor(runtime, array, named, self._pooled)


async def receive_body(
    exchange: Exchange,
    stream: BodyStream | None = None,
    *,
    streams_binary: bool = False,
    recycle: bool = True,
    spare: bool = False,
    check: Callable[[], None] | None = None,
) -> Body:
    """The whole body. A route that has peeked at it passes its `stream`.

    With `streams_binary`, only the memory limit bounds an npy, npz, safetensors or ONNX file.
    `recycle` and `spare` are as for `PooledBytes`.
    `check` may refuse a request whose declared size is allowed, before any of its body is asked for.
    """
    service, stream = exchange.service, stream or BodyStream(exchange.sender)
    declared = int(exchange.header(b"content-length") or 0)
    limit = service.memory_limit if streams_binary else service.max_body
    _check_size(service, declared, limit)
    if check:
        check()
    if declared > BULKY_BYTES and exchange.scope["method"] == "POST":
        await _refuse_if_the_queue_is_full(exchange, stream, declared)
    if declared >= COUNTED_FROM_BYTES:
        await exchange.ticket.wait_for_memory(declared)

    start = await stream.peek(_SNIFFED_BYTES)
    if streams_binary and not is_binary_file(start):
        limit = service.max_body
        _check_size(service, declared, limit)
    try:
        if stream.has_arrived and len(start) == declared < COUNTED_FROM_BYTES:
            body = Body(memoryview(bytearray(start)), limit)
        elif declared < COUNTED_FROM_BYTES:
            body = Body(await _gather(exchange, stream, limit), limit)
        else:
            await exchange.ticket.wait_for_memory(declared)  # Others may have come in meanwhile.
            pooled = _allocate(exchange, declared, recycle, spare)
            body = Body(await _fill(pooled.data, stream), limit, pooled)
    except LimitError as error:
        raise exchange.memory.blame(error) from None
    exchange.body_bytes = len(body.data)
    return body


async def _refuse_if_the_queue_is_full(exchange: Exchange, stream: BodyStream, declared: int) -> None:
    """So large a call would have to queue, and decoding it first would only add to the load."""
    try:
        if exchange.service.admission.queues.queued:
            exchange.service.admission.queues.check_room()
    except BusyError:
        # After the answer, uvicorn would read the rest without giving other connections a turn.
        if declared <= _MOST_DISCARDED_BYTES and not exchange.header(b"expect"):
            while await stream.next_chunk():
                pass
        raise


def _check_size(service: Service, size: int, limit: int) -> None:
    if size > limit:
        flag = "--memory-limit" if limit == service.memory_limit else "--max-body"
        raise LimitError(f"the body has at least {size:,} bytes, and {flag} is {limit:,}")


async def _gather(exchange: Exchange, stream: BodyStream, limit: int) -> memoryview:
    """A body that is small, or whose length is not declared."""
    received, claimed = bytearray(), 0
    while chunk := await stream.next_chunk():
        size = len(received) + len(chunk)
        _check_size(exchange.service, size, limit)
        if size > claimed and size > COUNTED_FROM_BYTES:
            step = size - claimed + max(COUNTED_FROM_BYTES, size // 16)
            exchange.memory.claim(step)
            claimed += step
        received += chunk
    return memoryview(received)


def _allocate(exchange: Exchange, size: int, recycle: bool, spare: bool) -> PooledBytes:
    try:
        pooled = PooledBytes(exchange.service.runtime, size, recycle=recycle, spare=spare)
    except LimitError:
        raise LimitError(f"the body has {size:,} bytes, more than is left of --memory-limit") from None
    exchange.memory.hold(len(pooled.data))
    return pooled


async def _fill(data: memoryview, stream: BodyStream) -> memoryview:
    filled = 0
    while chunk := await stream.next_chunk():
        data[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return data[:filled]
