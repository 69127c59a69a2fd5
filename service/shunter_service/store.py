"""Resident tensors and stored pipelines. A write goes to the disk first, and then becomes a new snapshot."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from shunter import LimitError, Runtime, ShapeError, Tensor
from shunter._dtypes import Array, DType, Shape
from shunter._execution.rows import copy_with_room, has_room, overwrite_rows
from shunter._execution.tensors import copy_in
from shunter._formats import TextTensor
from shunter.serving.pipelines import StoredPipeline
from shunter_service.errors import BusyError, InUseError, NotLoadedError
from shunter_service.preconditions import Preconditions, entity_tag
from shunter_service.storage.disk import Change, Disk
from shunter_service.storage.keeper import Keeper, Kept
from shunter_service.storage.loading import load_all, why_not_loaded
from shunter_service.storage.locks import Gate, NameLocks
from shunter_service.storage.patches import Patch, checked_patch
from shunter_service.storage.snapshot import MOST_SUGGESTED, NAME, Resident, Snapshot, checked_name

__all__ = ["NAME", "Resident", "Snapshot", "Store", "checked_name"]

Value = TypeVar("Value")
# A tensor's next version, or why it has none in memory.
Outcomes = dict[str, Resident | str]

_COPIED_BYTES_A_SECOND = 1e9
_WAIT_WITHOUT_MEMORY_SECONDS = 0.25
_COPIED_FOR_A_READER_BYTES = 4 << 20


class Store:
    """A write's `preconditions` must hold for each name that it writes, and are checked under those names' locks."""

    def __init__(self, runtime: Runtime, folder: Path, keeper: Keeper | None = None) -> None:
        self._runtime, self._engine, self._keeper = runtime, runtime._engine, keeper
        self.disk = Disk(folder)
        try:
            if keeper:
                keeper.open()
        except BaseException:
            self.disk.close()
            raise
        self.loaded = threading.Event()
        self._gate = Gate(Snapshot(is_loading=True))
        self._writers = NameLocks()
        self._loader = threading.Thread(target=self._load, name="shunter-loader", daemon=True)
        self._loader.start()

    def _load(self) -> None:
        snapshot = load_all(self._runtime, self.disk, self._keeper)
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
            if isinstance(resident.values, Tensor):
                array = resident.values.numpy()
                if row is not None or count is not None:
                    array = array[slice(*_row_range(name, resident.row_count(), row, count))]
                # A view that is held makes the next patch copy the whole tensor.
                return array.copy() if array.nbytes <= _COPIED_FOR_A_READER_BYTES else array, resident.version
        with self.disk.open(name) as reader:
            start, stop = _row_range(name, reader.stored.length, row, count)
            if (size := (stop - start) * reader.stored.row_bytes) > self._engine.hardware.host.pool.limit:
                raise LimitError(f"these rows have {size:,} bytes, more than --memory-limit; use row and count")
            return reader.read_rows(start, stop), reader.stored.version

    def put(self, tensors: Mapping[str, Tensor], preconditions: Preconditions | None = None) -> list[Resident]:
        """The tensors become the store's own, to be patched in place. Not to be called inside `reading`."""
        self.check_tensors(tensors, preconditions)
        taken = {x.values._storage for x in self.snapshot.residents.values() if isinstance(x.values, Tensor)}
        own = {}
        for name, tensor in tensors.items():
            self._check_room(name, tensor.dtype, tensor.shape)
            is_taken = tensor._storage in taken
            own[name] = cast(Tensor, copy_in(self._engine, tensor.numpy())) if is_taken else tensor
            taken.add(tensor._storage)
        with self.disk.change() as change:
            for name, tensor in own.items():
                change.put(name, tensor.numpy())
            return self._commit_put(change, own, preconditions)

    def put_written(self, change: Change, name: str, preconditions: Preconditions | None = None) -> Resident:
        """Commits a tensor that was written to the disk piece by piece, and which the keeper wants."""
        return self._commit_put(change, {name: None}, preconditions)[0]

    def _commit_put(
        self, change: Change, tensors: Mapping[str, Tensor | None], preconditions: Preconditions | None
    ) -> list[Resident]:
        with self._writers.holding(tensors):
            self.check_tensors(tensors, preconditions)
            old, outcomes = self.snapshot, Outcomes()
            for name, stored in change.commit().items():
                tensor, keeper = tensors[name], self._keeper
                if keeper and keeper.wants(stored.dtype, stored.shape):
                    outcomes[name] = _attempt(name, stored.version, partial(keeper.load, self.disk, name))
                else:
                    outcomes[name] = Resident(name, cast(Tensor, tensor), stored.version)
            self._publish(outcomes)
            self._drop_kept(old, tensors)
        return _residents(outcomes)

    def delete(self, name: str, preconditions: Preconditions | None) -> None:
        with self.disk.change() as change, self._writers.holding([name]):
            old = self.snapshot
            with suppress(NotLoadedError):
                old.find(name)
            if users := [key for key, pipeline in old.pipelines.items() if name in pipeline.resident_refs]:
                listed = ", ".join(sorted(users)[:MOST_SUGGESTED])
                raise InUseError(f"{name} is in use; first delete or replace each pipeline that refers to it: {listed}")
            self.check_tensors([name], preconditions)
            change.delete(name)
            change.commit()
            self._publish({name: None})
            self._drop_kept(old, [name])

    def put_pipeline(self, name: str, pipeline: StoredPipeline, preconditions: Preconditions | None = None) -> str:
        """Gives its entity tag."""
        self.snapshot.check_loaded()
        with self.disk.change() as change:
            change.put_pipeline(name, pipeline.to_file())
            with self._writers.holding([_pipeline_key(name), *pipeline.resident_refs]):
                self.check_pipeline(name, preconditions)
                for ref in pipeline.resident_refs:
                    self.snapshot.find(ref)  # It may have been deleted since the pipeline was checked.
                change.commit()
                version = self.disk.pipelines[name].id
                self._publish_pipeline(name, replace(pipeline, version=version))
        return entity_tag(version)

    def delete_pipeline(self, name: str, preconditions: Preconditions | None = None) -> None:
        with self.disk.change() as change, self._writers.holding([_pipeline_key(name)]):
            with suppress(NotLoadedError):
                self.snapshot.find_pipeline(name)
            self.check_pipeline(name, preconditions)
            change.delete_pipeline(name)
            change.commit()
            self._publish_pipeline(name, None)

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
        limit = self._engine.hardware.host.pool.limit
        with self._writers.holding(changes), self.disk.change() as change:
            residents = [self.snapshot.find(name) for name in changes]
            self.check_tensors(changes, preconditions)
            patches = {x.name: checked_patch(x, changes[x.name], place, input_dtype, limit) for x in residents}
            # What can be refused comes before the commit.
            for name, patch in patches.items():
                if patch.shape != patch.resident.shape:
                    self._check_room(name, patch.resident.dtype, patch.shape)
            local = filter(self._stays_here, patches.values())
            copies = {x.resident.name: self._copy(x) for x in local if not has_room(x.resident.tensor, x.length)}
            for name, patch in patches.items():
                change.patch(name, patch.rows, patch.place)
            outcomes = self._commit_patches(change, patches, copies)
        return [(resident, patches[resident.name].first_row) for resident in _residents(outcomes)]

    def _commit_patches(self, change: Change, patches: Mapping[str, Patch], copies: dict[str, Tensor]) -> Outcomes:
        """Patches each tensor in place, unless its readers take longer than a copy would."""
        residents = [patch.resident for patch in patches.values()]
        kept = [x for x in residents if not isinstance(x.values, Tensor)]
        in_place = [x for x in residents if self._stays_here(patches[x.name]) and x.name not in copies]
        size, pool = sum(patches[x.name].tensor_bytes for x in in_place), self._engine.hardware.host.pool
        seconds = size / _COPIED_BYTES_A_SECOND
        if size + size // 16 > pool.limit - pool.used_bytes + pool.evictable_bytes:
            seconds = max(seconds, _WAIT_WITHOUT_MEMORY_SECONDS)
            with self._gate.closed(kept, math.inf), self._gate.closed(in_place, seconds) as busy:
                if busy:
                    raise BusyError(f"{busy[0].name} is being read, and there is no memory to patch a copy of it")
                change.commit()
                return self._apply(patches, copies, self._hand_over(patches))
        change.commit()
        handed = self._hand_over(patches)
        while True:
            in_place = [x for x in in_place if x.name not in copies]
            with self._gate.closed(kept, math.inf), self._gate.closed(in_place, seconds) as busy:
                if not busy:
                    return self._apply(patches, copies, handed)
            try:
                for resident in busy:
                    copies[resident.name] = self._copy(patches[resident.name])
            except LimitError:  # Others took the memory meanwhile. Either they or the readers will finish.
                time.sleep(_WAIT_WITHOUT_MEMORY_SECONDS)

    def _copy(self, patch: Patch) -> Tensor:
        return cast(Tensor, copy_with_room(self._engine, patch.resident.tensor, patch.length))

    def _stays_here(self, patch: Patch) -> bool:
        keeper, old = self._keeper, patch.resident
        return isinstance(old.values, Tensor) and not (keeper and keeper.wants(old.dtype, patch.shape))

    def _check_room(self, name: str, dtype: DType, shape: Shape) -> None:
        if self._keeper and self._keeper.wants(dtype, shape):
            old = self.snapshot.residents.get(name)
            self._keeper.check_room(name, dtype, shape, old and old.values)

    def _hand_over(self, patches: Mapping[str, Patch]) -> Outcomes:
        """The tensors that have grown large enough for the keeper."""
        return {
            name: _attempt(name, patch.resident.version + 1, partial(self._keeper.load, self.disk, name))
            for name, patch in patches.items()
            if self._keeper and isinstance(patch.resident.values, Tensor) and not self._stays_here(patch)
        }

    def _apply(self, patches: Mapping[str, Patch], copies: Mapping[str, Tensor], handed: Outcomes) -> Outcomes:
        outcomes = Outcomes()
        for name, patch in patches.items():
            if name in handed:
                outcomes[name] = handed[name]
                continue
            old = patch.resident
            if self._keeper and not isinstance(old.values, Tensor):
                follow = partial(self._keeper.patch, old.values, self.disk, name, patch.rows, patch.place)
                outcomes[name] = _attempt(name, old.version + 1, follow)
                continue
            overwrite = partial(overwrite_rows, self._engine, copies.get(name, old.tensor), patch.place, patch.rows)
            outcomes[name] = _attempt(name, old.version + 1, cast(Callable[[], Tensor], overwrite))
        self._publish(outcomes)
        return outcomes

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

    def _publish(self, outcomes: Mapping[str, Resident | str | None]) -> None:
        residents = {name: x if isinstance(x, Resident) else None for name, x in outcomes.items()}
        reasons = {name: x if isinstance(x, str) else None for name, x in outcomes.items()}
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

    def _drop_kept(self, old: Snapshot, names: Collection[str]) -> None:
        for resident in filter(None, map(old.residents.get, names)):
            if self._keeper and not isinstance(resident.values, Tensor):
                with self._gate.closed([resident], math.inf):
                    self._keeper.drop(resident.values)


def _pipeline_key(name: str) -> str:
    return f"pipelines/{name}"


def _row_range(name: str, length: int, row: int | None, count: int | None) -> tuple[int, int]:
    if (start := row or 0) > length:
        raise ShapeError(f"{name} has {length} rows, so it has no row {row}")
    return start, length if count is None else min(length, start + count)


def _attempt(name: str, version: int, follow_disk: Callable[[], Tensor | Kept]) -> Resident | str:
    """The disk has this version by now. If memory cannot follow, it must not go on serving another."""
    try:
        return Resident(name, follow_disk(), version)
    except Exception as error:
        return why_not_loaded("resident tensor", name, error)


def _residents(outcomes: Outcomes) -> list[Resident]:
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            raise NotLoadedError(f"the write is on disk, but {name} is not loaded: {outcome}")
    return cast(list[Resident], list(outcomes.values()))


def _updated(old: Mapping[str, Value], changes: Mapping[str, Value | None]) -> dict[str, Value]:
    """None removes a name."""
    new = dict(old)
    for name, value in changes.items():
        if value is None:
            new.pop(name, None)
        else:
            new[name] = value
    return new
