"""A PUT of a matrix that will be sharded. Its rows go to the disk as they come, and are never here together."""

import asyncio
import io
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any, cast

from shunter import LimitError
from shunter._dtypes import DType
from shunter._formats.arrays import PIECE_BYTES
from shunter._formats.npz import ZIP_MAGICS
from shunter_service.cluster.incoming import MOST_HEADER_BYTES, Announced, announced, only_member
from shunter_service.http.exchange import Exchange
from shunter_service.preconditions import Preconditions
from shunter_service.store import Resident

if TYPE_CHECKING:
    from shunter_service.cluster.keeper import Cluster

_BLOCKS_AT_ONCE = 4  # as received, joined and converted; or on their way to the workers
# These wait for clients, and must not take the loop's own threads from the metrics and the pages.
_READERS = ThreadPoolExecutor(8, "shunter-upload")


class _BodyFile(io.RawIOBase):
    """The body, for a thread to read while the event loop receives it."""

    def __init__(self, exchange: Exchange, start: bytes, more: bool) -> None:
        self._exchange, self._loop = exchange, asyncio.get_running_loop()
        self._received, self._more = bytearray(start), more

    def read(self, size: int = -1, /) -> Any:
        if self._more and len(self._received) < size:
            asyncio.run_coroutine_threadsafe(self._receive(size), self._loop).result()
        data, self._received = self._received, self._received[size:]
        del data[size:]
        return data

    async def _receive(self, size: int) -> None:
        while self._more and len(self._received) < size:
            chunk, self._more = await self._exchange.sender.next_chunk()
            self._received += chunk


class Upload:
    def __init__(
        self,
        exchange: Exchange,
        cluster: "Cluster",
        name: str,
        input_dtype: DType | None,
        preconditions: Preconditions | None,
    ) -> None:
        self._exchange, self._cluster, self._name, self._preconditions = exchange, cluster, name, preconditions
        self._store, self._input_dtype = exchange.service.store, input_dtype

    async def put_if_sharded(self) -> Resident | None:
        """With None, the body is still to be read."""
        exchange, start, more = self._exchange, b"", True
        if exchange.header(b"content-type").lower().startswith("multipart/"):
            return None
        while more and len(start) < MOST_HEADER_BYTES:
            chunk, more = await exchange.sender.next_chunk()
            start += chunk
        body = cast(IO[bytes], _BodyFile(exchange, start, more))
        if start.startswith(ZIP_MAGICS):
            return await asyncio.wrap_future(_READERS.submit(self._put_archive, body))
        if matrix := self._if_sharded(start):
            return await asyncio.wrap_future(_READERS.submit(self._put, matrix, body))
        exchange.sender.put_back(iter([start]), more)
        return None

    def _if_sharded(self, start: bytes) -> Announced | None:
        matrix = announced(start, self._input_dtype)
        return matrix if matrix and self._cluster.wants(matrix.dtype, matrix.shape) else None

    def _put_archive(self, body: IO[bytes]) -> Resident | None:
        """A zip file says what it holds at its end, so it is set aside on the disk first."""
        service, folder = self._exchange.service, self._store.disk.folder
        limit = max(service.memory_limit, self._cluster.room_for(self._replaced()))
        with ExitStack() as files:
            with folder.explaining_failure():
                archive = files.enter_context(tempfile.TemporaryFile(dir=folder.path))
                while piece := body.read(PIECE_BYTES):
                    if max(archive.tell(), int(self._exchange.header(b"content-length") or 0)) > limit:
                        raise LimitError(f"the body has more than {limit:,} bytes, which is all the room that there is")
                    archive.write(piece)
                archive.flush()
            with only_member(archive) as member:
                if member and (matrix := self._if_sharded(member.read(MOST_HEADER_BYTES))):
                    member.seek(0)
                    return self._put(matrix, member)
            self._exchange.sender.put_back(_pieces(archive, files.pop_all()), more=False)
        return None

    def _put(self, matrix: Announced, file: IO[bytes]) -> Resident:
        exchange, store, name = self._exchange, self._store, self._name
        store.check_tensors([name], self._preconditions)
        self._cluster.check_room(name, matrix.dtype, matrix.shape, self._replaced())
        row_bytes = matrix.shape[1] * max(matrix.dtype.itemsize, matrix.stored_dtype.itemsize)
        rows = max(1, self._cluster.block_bytes // row_bytes)
        try:
            exchange.memory.claim(_BLOCKS_AT_ONCE * rows * row_bytes)
        except LimitError as error:
            raise exchange.memory.blame(error) from None
        with store.disk.change() as change:
            draft = change.new_tensor(name, matrix.dtype, matrix.shape)
            for block in matrix.blocks(file, rows, store.disk.folder):
                draft.append(block)
            exchange.stopwatch.lap("decode")
            return store.put_written(change, name, self._preconditions)

    def _replaced(self) -> object:
        resident = self._store.snapshot.residents.get(self._name)
        return resident and resident.values


def _pieces(file: IO[bytes], closing: ExitStack) -> Iterator[bytes]:
    with closing:
        file.seek(0)
        while piece := file.read(PIECE_BYTES):
            yield piece
