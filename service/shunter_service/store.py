"""Resident tensors and stored pipelines. A write goes to the disk first, and then becomes a new snapshot."""

import math
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from shunter.serving import Array, HostMemory, LimitError, Runtime, ShapeError, StoredPipeline, Tensor, TextTensor
from shunter_service.errors import BusyError, InUseError, NotLoadedError
from shunter_service.preconditions import Preconditions, entity_tag
from shunter_service.storage.disk import Change, Disk
from shunter_service.storage.keeper import Keeper
from shunter_service.storage.loading import load_all
from shunter_service.storage.locks import Gate, NameLocks
from shunter_service.storage.patches import Patch, checked_patch
from shunter_service.storage.placement import Placed, Placer
from shunter_service.storage.snapshot import MOST_SUGGESTED, NAME, Resident, Snapshot, checked_name

__all__ = ["NAME", "Resident", "Snapshot", "Store", "checked_name"]

Value = TypeVar("Value")

_COPIED_BYTES_A_SECOND = 1e9
_WAIT_WITHOUT_MEMORY_SECONDS = 0.25
_COPIED_FOR_A_READER_BYTES = 4 << 20
_PIPELINES = "pipelines/"  # They run each other, so all share one lock, whose name no tensor can have.


class Store:
    """A write's `preconditions` must hold for each name that it writes, and are checked under those names' locks."""

    def __init__(self, runtime: Runtime, folder: Path, keeper: Keeper | None = None) -> None:
        self.disk = Disk(folder)
        try:
            if keeper:
                keeper.open()
        except BaseException:
            self.disk.close()
            raise
        self._memory, self._placer = HostMemory(runtime), Placer(runtime, self.disk, keeper)
        self.loaded = threading.Event()
        self._gate = Gate(Snapshot(is_loading=True))
        self._writers = NameLocks()
        self._loader = threading.Thread(target=self._load, args=(runtime,), name="shunter-loader", daemon=True)
        self._loader.start()

    def _load(self, runtime: Runtime) -> None:
        snapshot = load_all(runtime, self.disk, self._placer)
        self._gate.publish(lambda _: snapshot)
        self.loaded.set()

    def close(self) -> None:
        self.disk.folder.stop()
        self._loader.join()
        self.disk.close()

    @property
    def snapshot(self) -> Snapshot:
        return self._gate.snapshot

    def reading(self, names: Collection[str] = (), pipeline: str | None = None) -> AbstractContextManager[Snapshot]:
        """One moment of the store. These tensors, and those that the pipeline uses, do not change meanwhile."""
        return self._gate.reading(names, pipeline)

    def read_rows(self, name: str, row: int | None = None, count: int | None = None) -> tuple[Array, int]:
        """Values that no later write changes, and their version."""
        with self.reading([name]) as snapshot:
            resident = snapshot.find(name)
            if resident.is_here:
                array = resident.tensor.numpy()
                if row is not None or count is not None:
                    array = array[slice(*_row_range(name, resident.row_count(), row, count))]
                # A view that is held makes the next patch copy the whole tensor.
                return array.copy() if array.nbytes <= _COPIED_FOR_A_READER_BYTES else array, resident.version
        with self.disk.open(name) as reader:
            start, stop = _row_range(name, reader.stored.length, row, count)
            if (size := (stop - start) * reader.stored.row_bytes) > self._memory.limit:
                raise LimitError(f"these rows have {size:,} bytes, more than --memory-limit; use row and count")
            return reader.read_rows(start, stop), reader.stored.version

    def put(self, tensors: Mapping[str, Tensor], preconditions: Preconditions | None = None) -> list[Resident]:
        """The tensors become the store's own, to be patched in place. Not to be called inside `reading`."""
        self.check_tensors(tensors, preconditions)
        residents = self.snapshot.residents
        for name, tensor in tensors.items():
            self._placer.check_room(name, tensor.dtype, tensor.shape, residents.get(name))
        own = self._placer.tables.unshared(tensors, (x.tensor for x in residents.values() if x.is_here))
        del residents  # or it would keep those that are replaced in memory
        with self.disk.change() as change:
            for name, tensor in own.items():
                change.put(name, tensor.numpy())
            return self._commit_put(change, own, preconditions)

    def put_written(self, change: Change, name: str, preconditions: Preconditions | None = None) -> Resident:
        """Commits a tensor that was written to the disk piece by piece."""
        return self._commit_put(change, {name: None}, preconditions)[0]

    def _commit_put(
        self, change: Change, tensors: Mapping[str, Tensor | None], preconditions: Preconditions | None
    ) -> list[Resident]:
        with self._writers.holding(tensors):
            self.check_tensors(tensors, preconditions)
            placed = {name: self._placer.after_put(name, tensors[name]) for name in change.commit()}
            self._replace(placed)
        return _residents(placed)

    def delete(self, name: str, preconditions: Preconditions | None) -> None:
        with self.disk.change() as change, self._writers.holding([name]):
            with suppress(NotLoadedError):
                self.snapshot.find(name)
            _refuse_if_used(name, [key for key, x in self.snapshot.pipelines.items() if name in x.checked_types])
            self.check_tensors([name], preconditions)
            change.delete(name)
            change.commit()
            self._replace({name: None})

    def patch(
        self,
        changes: Mapping[str, Array | TextTensor],
        place: int | Sequence[int] | None,
        input_dtype: object,
        preconditions: Preconditions | None,
    ) -> list[tuple[Resident, int]]:
        """Writes rows to all of the tensors or to none. Gives each with the first row that was written.

        `place` is the first row, or each of the rows, or None for the end.
        """
        placer, limit = self._placer, self._memory.limit
        with self._writers.holding(changes), self.disk.change() as change:
            residents = [self.snapshot.find(name) for name in changes]
            self.check_tensors(changes, preconditions)
            patches = {x.name: checked_patch(x, changes[x.name], place, input_dtype, limit) for x in residents}
            # What can be refused comes before the commit.
            for name, patch in patches.items():
                if patch.shape != patch.resident.shape:
                    placer.check_room(name, patch.resident.dtype, patch.shape, patch.resident)
            copies = {
                name: self._copy(patch)
                for name, patch in patches.items()
                if placer.stays_here(patch) and not placer.tables.has_room(patch.resident.tensor, patch.length)
            }
            for name, patch in patches.items():
                change.patch(name, patch.rows, patch.place)
            placed = self._commit_patches(change, patches, copies)
        return [(resident, patches[resident.name].first_row) for resident in _residents(placed)]

    def _commit_patches(
        self, change: Change, patches: Mapping[str, Patch], copies: dict[str, Tensor]
    ) -> dict[str, Placed]:
        """Patches each tensor in place, unless its readers take longer than a copy would."""
        elsewhere = [x.resident for x in patches.values() if not x.resident.is_here]
        in_place = [x.resident for name, x in patches.items() if self._placer.stays_here(x) and name not in copies]
        size = sum(patches[x.name].tensor_bytes for x in in_place)
        seconds = size / _COPIED_BYTES_A_SECOND
        if size + size // 16 > self._memory.free_bytes:
            seconds = max(seconds, _WAIT_WITHOUT_MEMORY_SECONDS)
            with self._gate.closed(elsewhere, math.inf), self._gate.closed(in_place, seconds) as busy:
                if busy:
                    raise BusyError(f"{busy[0].name} is being read, and there is no memory to patch a copy of it")
                change.commit()
                return self._apply(patches, copies, self._move_grown(patches))
        change.commit()
        moved = self._move_grown(patches)
        while True:
            in_place = [x for x in in_place if x.name not in copies]
            with self._gate.closed(elsewhere, math.inf), self._gate.closed(in_place, seconds) as busy:
                if not busy:
                    return self._apply(patches, copies, moved)
            try:
                for resident in busy:
                    copies[resident.name] = self._copy(patches[resident.name])
            except LimitError:  # Others took the memory meanwhile. Either they or the readers will finish.
                time.sleep(_WAIT_WITHOUT_MEMORY_SECONDS)

    def _copy(self, patch: Patch) -> Tensor:
        return self._placer.tables.copy_with_room(patch.resident.tensor, patch.length)

    def _move_grown(self, patches: Mapping[str, Patch]) -> dict[str, Placed]:
        """Those that have grown too large to stay in this process."""
        grown = [name for name, x in patches.items() if x.resident.is_here and not self._placer.stays_here(x)]
        return {name: self._placer.reload(name) for name in grown}

    def _apply(
        self, patches: Mapping[str, Patch], copies: Mapping[str, Tensor], moved: Mapping[str, Placed]
    ) -> dict[str, Placed]:
        placed = {name: moved.get(name) or self._placer.after_patch(x, copies.get(name)) for name, x in patches.items()}
        self._publish(placed)
        return placed

    def put_pipeline(self, name: str, pipeline: StoredPipeline, preconditions: Preconditions | None = None) -> str:
        """Gives its entity tag."""
        self.snapshot.check_loaded()
        with self.disk.change() as change:
            change.put_pipeline(name, pipeline.to_file())
            with self._writers.holding([_PIPELINES, *pipeline.checked_types]):
                self.check_pipeline(name, preconditions)
                # These may have changed since the pipeline was checked.
                for ref in pipeline.checked_types:
                    self.snapshot.find(ref)
                for inner in pipeline.inner:
                    self.snapshot.check_step(name, inner)
                change.commit()
                version = self.disk.pipelines[name].id
                self._publish_pipeline(name, replace(pipeline, version=version))
        return entity_tag(version)

    def delete_pipeline(self, name: str, preconditions: Preconditions | None = None) -> None:
        with self.disk.change() as change, self._writers.holding([_PIPELINES]):
            with suppress(NotLoadedError):
                self.snapshot.find_pipeline(name)
            _refuse_if_used(name, self.snapshot.users_of([name]))
            self.check_pipeline(name, preconditions)
            change.delete_pipeline(name)
            change.commit()
            self._publish_pipeline(name, None)

    def check_tensors(self, names: Collection[str], preconditions: Preconditions | None) -> None:
        self.snapshot.check_loaded()
        for name in map(checked_name, names):
            if preconditions:
                stored = self.disk.tensors.get(name)  # which has those that are not loaded too
                preconditions.check(f"the resident tensor {name!r}", [entity_tag(stored.version)] if stored else None)

    def check_pipeline(self, name: str, preconditions: Preconditions | None) -> None:
        snapshot = self.snapshot
        snapshot.check_loaded()
        if not preconditions:
            return
        tags: Sequence[str] | None = None
        if name in snapshot.pipelines:
            tags = snapshot.pipeline_tags(name)
        elif file := self.disk.pipelines.get(name):
            tags = [entity_tag(file.id)]
        preconditions.check(f"the pipeline {name!r}", tags)

    def _replace(self, placed: Mapping[str, Placed | None]) -> None:
        """None deletes a name."""
        elsewhere = [x for name in placed if (x := self.snapshot.residents.get(name)) and not x.is_here]
        self._publish(placed)
        with self._gate.closed(elsewhere, math.inf):
            self._placer.drop(elsewhere)

    def _publish(self, placed: Mapping[str, Placed | None]) -> None:
        residents = {name: x if isinstance(x, Resident) else None for name, x in placed.items()}
        reasons = {name: x if isinstance(x, str) else None for name, x in placed.items()}
        self._gate.publish(
            lambda old: replace(
                old, residents=_updated(old.residents, residents), not_loaded=_updated(old.not_loaded, reasons)
            )
        )

    def _publish_pipeline(self, name: str, pipeline: StoredPipeline | None) -> None:
        self._gate.publish(
            lambda old: replace(
                old,
                pipelines=_updated(old.pipelines, {name: pipeline}),
                pipelines_not_loaded=_updated(old.pipelines_not_loaded, {name: None}),
            )
        )


def _refuse_if_used(name: str, users: Collection[str]) -> None:
    if users:
        listed = ", ".join(sorted(users)[:MOST_SUGGESTED])
        raise InUseError(f"{name} is in use; first delete or replace each pipeline that refers to it: {listed}")


def _row_range(name: str, length: int, row: int | None, count: int | None) -> tuple[int, int]:
    if (start := row or 0) > length:
        raise ShapeError(f"{name} has {length} rows, so it has no row {row}")
    return start, length if count is None else min(length, start + count)


def _residents(placed: Mapping[str, Placed]) -> list[Resident]:
    for name, outcome in placed.items():
        if isinstance(outcome, str):
            raise NotLoadedError(f"the write is on disk, but {name} is not loaded: {outcome}")
    return cast(list[Resident], list(placed.values()))


def _updated(old: Mapping[str, Value], changes: Mapping[str, Value | None]) -> dict[str, Value]:
    """None removes a name."""
    return {name: value for name, value in {**old, **changes}.items() if value is not None}
