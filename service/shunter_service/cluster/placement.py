"""Which worker has which rows of one matrix, and how they get there from the disk.

Its users hold the store's lock on the matrix, so there is one version at a time. A shard either has that version or is
forgotten, and the gap that it leaves is filled before the next call.
"""

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shunter.serving import Array, LimitError
from shunter_service.cluster.shards import ShardGoneError
from shunter_service.cluster.shares import shares
from shunter_service.cluster.workers import Worker, WorkerLostError, Workers
from shunter_service.errors import BusyError, NotFoundError
from shunter_service.storage.disk import Disk
from shunter_service.storage.pieces import Reader

_MOST_SHARD_BYTES = 2 << 30
_FEWEST_SHARDS = 8  # in a worker's memory, so that there is room to copy one
_BLOCKS_IN_FLIGHT = 2
_PATIENCE_SECONDS = 5.0  # for a replacement, when the survivors have no room
_TOLERATED_EXCESS = 0.1
_keys = itertools.count()
_reserving = threading.Lock()


@dataclass(frozen=True, slots=True)
class Shard:
    worker: Worker
    key: int
    start: int
    stop: int

    @property
    def count(self) -> int:
        return self.stop - self.start


class ShardMap:
    """Rows travel in blocks of `block_bytes`. Shares follow speed, or else memory alone."""

    def __init__(self, workers: Workers, disk: Disk, name: str, block_bytes: int, follows_speed: bool) -> None:
        self._workers, self._disk, self._name, self._follows_speed = workers, disk, name, follows_speed
        # A write reaches the disk first, so the files of the workers' version are kept open.
        self._open_files = ExitStack()
        self._stored = self._open_files.enter_context(disk.open(name)).stored
        self._dtype, (self._length, self._width) = self._stored.dtype, self._stored.shape
        self._row_bytes = self._width * self._dtype.itemsize
        self._block_rows = max(1, block_bytes // self._row_bytes)
        self._shards: tuple[Shard, ...] = ()
        self._changing = threading.RLock()

    def shards(self) -> list[Shard]:
        return [shard for shard in self._shards if not shard.worker.is_lost]

    def held_bytes(self) -> int:
        return sum(shard.count for shard in self.shards()) * self._row_bytes

    def is_whole(self) -> bool:
        return not self._gaps(self.shards())

    def lacks_room(self) -> bool:
        missing = self._length - sum(shard.count for shard in self.shards())
        return missing > 0 and not any(map(self._room_on, self._workers.ready()))

    def on_shards(self, method: str, job_of: Callable[[Shard], Any]) -> list[tuple[Shard, Any]]:
        """The results in row order, from one call to each worker. A shard whose job is None is left out."""
        while True:
            shards = self._whole()
            jobs = defaultdict[Worker, dict[int, Any]](dict)
            for shard in shards:
                if (job := job_of(shard)) is not None:
                    jobs[shard.worker][shard.key] = job
            calls = [worker.call(method, own) for worker, own in jobs.items()]
            wait(calls)  # Even after one has failed, since a write may follow at once.
            try:
                results = {key: result for call in calls for key, result in call.result().items()}
            except (WorkerLostError, ShardGoneError):
                continue
            return [(shard, results[shard.key]) for shard in shards if shard.key in results]

    def read_into(self, array: Array) -> None:
        with self._changing:
            Reader(self._disk.folder, self._stored).read_rows(0, self._length, array)

    def write(self, place: int | Sequence[int], rows: Array) -> None:
        """Follows a patch that is on the disk. Rows that the last shard has no room for stay a gap."""
        with self._changing:
            self.reopen(self._stored.version + 1)
            shards, length, self._length = self.shards(), self._length, self._stored.length
            if shards and shards[-1].stop == length:
                shards[-1] = self._grown(shards[-1])
            calls = [(shard, self._write_to(shard, place, rows)) for shard in shards]
            self._shards = tuple(shard for shard, call in calls if not (call and call.exception()))
            self._drop(shard for shard in shards if shard not in self._shards)

    def reopen(self, version: int | None = None) -> None:
        """Lets go of the files that have been replaced, if the disk has this version or else the workers'."""
        with self._changing, ExitStack() as files, suppress(NotFoundError):
            stored = files.enter_context(self._disk.open(self._name)).stored
            if stored.version == (version or self._stored.version):
                self._open_files.close()
                self._open_files, self._stored = files.pop_all(), stored

    def fill(self) -> None:
        """Gives the rows that no worker has to those that have least of their share, as far as there is room."""
        with self._changing:
            with _reserving:
                owed, planned = self._owed(), list[Shard]()
                for start, stop in self._gaps(self.shards()):
                    while start < stop and owed and owed[worker := max(owed, key=owed.__getitem__)] > 0:
                        planned.append(self._reserve(worker, start, min(stop, start + owed[worker])))
                        owed[worker] -= planned[-1].count
                        start = planned[-1].stop
            self._publish([*self.shards(), *self._load(planned)])

    def rebalance(self) -> bool:
        """Moves some rows from a worker that has well over its share. Gives whether it did."""
        with self._changing:
            with _reserving:
                owed, shards = self._owed(), self.shards()
                excess = [w for w in owed if -owed[w] > max(1, _TOLERATED_EXCESS * _rows_on(w, shards))]
                if not excess or self._gaps(shards):
                    return False
                giver, taker = min(excess, key=owed.__getitem__), max(owed, key=owed.__getitem__)
                old = next(shard for shard in reversed(shards) if shard.worker is giver)
                cut = old.stop - min(-owed[giver], owed[taker], old.count, self._most_rows(taker))
                if cut >= old.stop:
                    return False
                parts = ((giver, old.start, cut), (taker, cut, old.stop))
                planned = [self._reserve(worker, start, stop) for worker, start, stop in parts if start < stop]
            if (loaded := self._load(planned)) != planned:
                self._drop(loaded)
                return False
            self._publish([*(shard for shard in shards if shard is not old), *planned])
            self._drop([old])
            return True

    def release(self) -> None:
        with self._changing:
            shards, self._shards = self._shards, ()
            self._drop(shards)
            self._open_files.close()

    def _whole(self) -> list[Shard]:
        deadline = None
        while self._gaps(shards := self.shards()):
            if deadline and time.monotonic() > deadline:
                missing = self._length - sum(shard.count for shard in shards)
                raise BusyError(
                    f"{missing:,} rows of {self._name} are on no worker, and none has room for them; they are safe on "
                    "disk, and come back when a worker joins"
                )
            time.sleep(0.05 if deadline else 0)
            self.fill()
            deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
        return shards

    def _gaps(self, shards: Sequence[Shard]) -> list[tuple[int, int]]:
        starts, stops = [0, *(shard.stop for shard in shards)], [*(shard.start for shard in shards), self._length]
        return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def _owed(self) -> dict[Worker, int]:
        """How many rows each worker is short of its share."""
        workers, shards = self._workers.ready(), self.shards()
        held = [_rows_on(worker, shards) for worker in workers]
        rooms = [own + self._room_on(worker) for worker, own in zip(workers, held, strict=True)]
        speeds = [worker.bytes_per_second if self._follows_speed else worker.memory_limit for worker in workers]
        due = shares(self._length, speeds, rooms)
        return {worker: share - own for worker, share, own in zip(workers, due, held, strict=True)}

    def _room_on(self, worker: Worker) -> int:
        return max(0, worker.capacity_bytes - worker.held_bytes) // self._row_bytes

    def _most_rows(self, worker: Worker) -> int:
        return max(1, min(_MOST_SHARD_BYTES, worker.memory_limit // _FEWEST_SHARDS) // self._row_bytes)

    def _reserve(self, worker: Worker, start: int, stop: int) -> Shard:
        """A shard with as many of these rows as one may have."""
        shard = Shard(worker, next(_keys), start, min(stop, start + self._most_rows(worker)))
        worker.held[shard.key] = shard.count * self._row_bytes
        return shard

    def _grown(self, last: Shard) -> Shard:
        with _reserving:
            stop = min(self._length, last.start + self._most_rows(last.worker), last.stop + self._room_on(last.worker))
            last.worker.held[last.key] = (stop - last.start) * self._row_bytes
        return replace(last, stop=stop)

    def _write_to(self, shard: Shard, place: int | Sequence[int], rows: Array) -> Future[None] | None:
        where: int | Array
        if isinstance(place, int):
            where, own = max(0, place - shard.start), rows[max(0, shard.start - place) : max(0, shard.stop - place)]
        else:
            places = np.asarray(place)
            inside = (shard.start <= places) & (places < shard.stop)
            where, own = places[inside] - shard.start, rows[inside]
        return shard.worker.call("write", shard.key, where, own) if len(own) else None

    def _load(self, planned: Sequence[Shard]) -> list[Shard]:
        """Gives those that arrived."""
        loaded = []
        try:
            for shard in planned:
                with suppress(WorkerLostError, LimitError):
                    self._send(shard)
                    loaded.append(shard)
        except BaseException:
            self._drop(planned)
            raise
        self._drop(shard for shard in planned if shard not in loaded)
        return loaded

    def _send(self, shard: Shard) -> None:
        shard.worker.call("create", shard.key, self._dtype, (shard.count, self._width)).result()
        pieces = tuple(x for x in self._stored.pieces if x.start < shard.stop and shard.start < x.stop)
        reader, in_flight = Reader(self._disk.folder, replace(self._stored, pieces=pieces)), deque[Future[None]]()
        try:
            for start in range(shard.start, shard.stop, self._block_rows):
                rows = reader.read_rows(start, min(shard.stop, start + self._block_rows))
                in_flight.append(shard.worker.call("fill", shard.key, start - shard.start, rows))
                if len(in_flight) > _BLOCKS_IN_FLIGHT:
                    in_flight.popleft().result()
        finally:
            wait(in_flight)
        for call in in_flight:
            call.result()

    def _publish(self, shards: Iterable[Shard]) -> None:
        self._shards = tuple(sorted(shards, key=lambda shard: shard.start))

    def _drop(self, shards: Iterable[Shard]) -> None:
        calls = {shard: shard.worker.call("drop", shard.key) for shard in shards}
        wait(calls.values())
        for shard in calls:
            shard.worker.held.pop(shard.key, None)


def _rows_on(worker: Worker, shards: Sequence[Shard]) -> int:
    return sum(shard.count for shard in shards if shard.worker is worker)
