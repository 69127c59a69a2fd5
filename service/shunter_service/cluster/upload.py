"""A PUT of a matrix that will be sharded. Its rows go to the disk as they come, and are never here together."""

import asyncio
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Protocol

from shunter.serving import DType, LimitError, StreamedMatrix
from shunter_service.admission.ticket import Ticket
from shunter_service.preconditions import Preconditions
from shunter_service.store import Resident, Store

if TYPE_CHECKING:
    from shunter_service.cluster.keeper import Cluster

_BLOCKS_AT_ONCE = 4  # as received, joined and converted; or on their way to the workers
# These wait for clients, and must not take the loop's own threads from the metrics and the pages.
_READERS = ThreadPoolExecutor(8, "shunter-upload")


class ArrivingFile(Protocol):
    async def peek(self, size: int) -> bytes: ...
    async def read(self, size: int) -> bytearray: ...


@dataclass(frozen=True, slots=True)
class ShardedUpload:
    cluster: "Cluster"
    store: Store
    ticket: Ticket
    name: str
    preconditions: Preconditions | None

    async def put(self, file: ArrivingFile, input_dtype: DType | None) -> Resident | None:
        """None for any other file than such a matrix, of which nothing is then taken."""
        matrix = StreamedMatrix.announced_by(await file.peek(StreamedMatrix.START_BYTES), input_dtype)
        if not (matrix and self.cluster.wants(matrix.dtype, matrix.shape)):
            return None
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_READERS, self._write, matrix, file, loop)

    def _write(self, matrix: StreamedMatrix, file: ArrivingFile, loop: asyncio.AbstractEventLoop) -> Resident:
        def read(size: int) -> bytearray:
            return asyncio.run_coroutine_threadsafe(file.read(size), loop).result()

        store, name, memory = self.store, self.name, self.ticket.memory
        store.check_tensors([name], self.preconditions)
        resident = store.snapshot.residents.get(name)
        replaced = resident and resident.values
        self.cluster.check_room(name, matrix.dtype, matrix.shape, replaced)
        room = max(memory.shared.host.limit, self.cluster.room_for(replaced))
        row_bytes = matrix.shape[1] * matrix.dtype.itemsize
        rows = max(1, self.cluster.block_bytes // row_bytes)
        try:
            memory.claim(_BLOCKS_AT_ONCE * rows * row_bytes)
        except LimitError as error:
            raise memory.blame(error) from None
        with store.disk.change() as change:
            draft = change.new_tensor(name, matrix.dtype, matrix.shape)
            for block in matrix.blocks(read, rows, self._scratch_file, room):
                draft.append(block)
            self.ticket.stopwatch.lap("decode")
            return store.put_written(change, name, self.preconditions)

    @contextmanager
    def _scratch_file(self) -> Iterator[IO[bytes]]:
        folder = self.store.disk.folder
        with folder.explaining_failure(), tempfile.TemporaryFile(dir=folder.path) as file:
            yield file
