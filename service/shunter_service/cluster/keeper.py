"""The cluster as the store sees it, and the thread that keeps each matrix whole and evenly shared."""

import logging
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any

from shunter.serving import (
    ArgumentError,
    Array,
    ClusterPreparer,
    DType,
    LimitError,
    Runtime,
    Shape,
    ShunterError,
    memory_limit,
    options_of,
    parse_integer,
)
from shunter_service.cluster.local import LocalWorkers
from shunter_service.cluster.matrix import ShardedMatrix
from shunter_service.cluster.placement import ShardMap
from shunter_service.cluster.workers import Worker, Workers
from shunter_service.errors import BusyError
from shunter_service.storage.disk import Disk
from shunter_service.storage.keeper import RemoteTensor
from shunter_service.store import Store

_log = logging.getLogger("shunter")
_SHARDED_FROM_BYTES = 64 << 20  # Below this a search takes a few milliseconds, and a round trip would undo the gain.
_MOST_BLOCK_BYTES = 32 << 20
_LOCAL_WORKERS, _MOST_LOCAL_WORKERS = 2, 256
_TENDING_SECONDS = 5.0
_DESCRIBING_SECONDS = 2.0


class Cluster:
    """`address` is a scheduler's, or `local`, or `local:N` for so many workers."""

    def __init__(self, runtime: Runtime, address: str, data_dir: Path) -> None:
        self._runtime, self._deterministic = runtime, options_of(runtime).deterministic
        self._sharded_from = min(_SHARDED_FROM_BYTES, memory_limit(runtime) // 8)
        self.block_bytes = min(_MOST_BLOCK_BYTES, memory_limit(runtime) // 16)
        self.preparer = ClusterPreparer(runtime)
        self._closing = threading.Event()
        self._address, self._front = address, f"{socket.gethostname()}:{data_dir.resolve()}"
        self._local = LocalWorkers(runtime, count) if (count := _local_count(address)) else None

    def open(self) -> None:
        local = self._local
        with ExitStack() as parts:
            if local:
                parts.callback(local.close)
            address = local.scheduler_address if local else lambda: self._address
            security = local.credentials.security() if local else None
            self._workers = Workers(address, security, self._front, self._deterministic)
            parts.callback(self._workers.close)
            self._workers.wait_for_those_listed(patiently=local is not None)
            if local and (reasons := list(self._workers.unusable.values())):
                raise ShunterError(f"a local worker cannot serve: {reasons[0]}")
            self._parts = parts.pop_all()

    def close(self) -> None:
        self._closing.set()
        self._workers.changed.set()
        self._parts.close()

    def wants(self, dtype: DType, shape: Shape) -> bool:
        return len(shape) == 2 and 0 < self._sharded_from <= prod(shape) * dtype.itemsize

    def room_for(self, replaced: object = None) -> int:
        """The bytes that a matrix may have. Those of the one that it replaces count as free."""
        own = replaced.placement.held_bytes() if isinstance(replaced, ShardedMatrix) else 0
        return own + sum(worker.capacity_bytes - worker.held_bytes for worker in self._workers.ready())

    def check_room(self, name: str, dtype: DType, shape: Shape, replaced: object) -> None:
        workers, size = self._workers.ready(), prod(shape) * dtype.itemsize
        if not workers:
            raise BusyError(f"{name} is large enough to be sharded, but no worker is ready; GET /devices lists them")
        # Each worker holds whole rows.
        if size > (room := max(0, self.room_for(replaced) - len(workers) * shape[1] * dtype.itemsize)):
            raise LimitError(f"{name} would have {size:,} bytes, and the workers have room for {room:,}; add workers")

    def load(self, disk: Disk, name: str) -> ShardedMatrix:
        # Measured speeds differ from start to start, and the last bits of a sum with them.
        placement = ShardMap(self._workers, disk, name, self.block_bytes, follows_speed=not self._deterministic)
        try:
            placement.fill()
        except BaseException:
            placement.release()
            raise
        stored = disk.tensors[name]
        return ShardedMatrix.of(name, stored.dtype, stored.shape, placement, self._runtime)

    def patch(
        self, kept: RemoteTensor, disk: Disk, name: str, rows: Array, place: int | Sequence[int]
    ) -> ShardedMatrix:
        assert isinstance(kept, ShardedMatrix)
        kept.placement.write(place, rows)
        if not kept.placement.is_whole():
            self._workers.changed.set()
        return ShardedMatrix.of(name, kept.dtype, disk.tensors[name].shape, kept.placement, self._runtime)

    def drop(self, kept: RemoteTensor) -> None:
        assert isinstance(kept, ShardedMatrix)
        kept.placement.release()
        self._workers.changed.set()

    def why_not_ready(self, store: Store) -> str | None:
        if not self._workers.ready():
            return "no worker of the cluster is ready; GET /devices says why"
        lacking = [name for name, matrix in _matrices(store).items() if matrix.placement.lacks_room()]
        return f"the workers have no room for all the rows of {lacking[0]}" if lacking else None

    def describe_workers(self) -> list[dict[str, Any]]:
        return [
            {
                "id": worker.id,
                "address": worker.address,
                "state": "ready",
                "bytes_per_second": worker.bytes_per_second,
                "capacity_bytes": worker.capacity_bytes,
                "held_bytes": worker.held_bytes,
                **(found or {"devices": [], "unavailable": []}),
            }
            for worker, found in self._ask_all("devices").items()
        ] + [{"address": at, "state": "failed", "reason": why} for at, why in dict(self._workers.unusable).items()]

    def profiles(self) -> list[dict[str, Any]]:
        return [{"id": worker.id, **profile} for worker, profile in self._ask_all("profile").items() if profile]

    def reset_profiles(self) -> None:
        self._ask_all("reset_profile")

    def _ask_all(self, method: str) -> dict[Worker, Any]:
        """None stands for an answer that did not come soon."""
        calls = {worker: worker.call(method) for worker in self._workers.ready()}
        done = wait(calls.values(), _DESCRIBING_SECONDS).done
        return {worker: x.result() if x in done and not x.exception() else None for worker, x in calls.items()}

    def start_tending(self, store: Store) -> None:
        threading.Thread(target=self._keep_tending, args=(store,), name="shunter-tending", daemon=True).start()

    def _keep_tending(self, store: Store) -> None:
        store.loaded.wait()
        told: dict[str, str] = {}
        while not self._closing.is_set():
            self._workers.changed.clear()
            for name in _matrices(store):
                try:
                    while not self._closing.is_set() and _tend(store, name):
                        pass
                except Exception as error:  # such as a damaged file, which must not keep the others from their turn
                    if told.get(name) != str(error) and not self._closing.is_set():
                        _log.error("rows of %s cannot be sent to the workers: %s", name, error)
                    told[name] = str(error)
            self._workers.changed.wait(_TENDING_SECONDS)


def _matrices(store: Store) -> dict[str, ShardedMatrix]:
    return {name: x.values for name, x in store.snapshot.residents.items() if isinstance(x.values, ShardedMatrix)}


def _tend(store: Store, name: str) -> bool:
    """One step, so that patches get in between. Gives whether there may be more to do."""
    with store.reading([name]) as snapshot:
        resident = snapshot.residents.get(name)
        if not resident or not isinstance(resident.values, ShardedMatrix):
            return False
        placement = resident.values.placement
        placement.reopen()
        placement.fill()
        return placement.rebalance()


def _local_count(address: str) -> int:
    word, _, count = address.partition(":")
    if word != "local":
        return 0
    try:
        return parse_integer(count or _LOCAL_WORKERS, 1, _MOST_LOCAL_WORKERS)
    except ValueError as error:
        raise ArgumentError(f"--cluster local:N: N {error}, not {count!r:.40}") from None
