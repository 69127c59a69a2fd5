"""Where a tensor's values are while it is served: in this process, or with the keeper. They follow the disk."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shunter.serving import DType, Runtime, Shape, Tables, Tensor
from shunter_service.storage.disk import Disk
from shunter_service.storage.keeper import Keeper, RemoteTensor
from shunter_service.storage.patches import Patch
from shunter_service.storage.snapshot import Resident, why_not_loaded

# A tensor's next version, or why it has none in memory.
Placed = Resident | str


class Placer:
    def __init__(self, runtime: Runtime, disk: Disk, keeper: Keeper | None) -> None:
        self.tables, self._disk, self._keeper = Tables(runtime), disk, keeper

    def _keeper_of(self, dtype: DType, shape: Shape) -> Keeper | None:
        return self._keeper if self._keeper and self._keeper.wants(dtype, shape) else None

    def check_room(self, name: str, dtype: DType, shape: Shape, replaced: Resident | None) -> None:
        if keeper := self._keeper_of(dtype, shape):
            keeper.check_room(name, dtype, shape, replaced and replaced.values)

    def load(self, name: str, with_room: bool = False) -> Resident:
        stored = self._disk.tensors[name]
        if keeper := self._keeper_of(stored.dtype, stored.shape):
            return Resident(name, keeper.load(self._disk, name), stored.version)
        tensor, values = self.tables.new(stored.dtype, stored.shape, with_room)
        with self._disk.open(name) as reader:
            reader.read_rows(0, stored.length, np.atleast_1d(values))
        return Resident(name, tensor, stored.version)

    def after_put(self, name: str, tensor: Tensor | None) -> Placed:
        """Without `tensor`, its values are only on the disk."""
        stored = self._disk.tensors[name]
        if tensor is None or self._keeper_of(stored.dtype, stored.shape):
            return self.reload(name)
        return Resident(name, tensor, stored.version)

    def reload(self, name: str) -> Placed:
        return _attempt(name, self._disk.tensors[name].version, lambda: self.load(name).values)

    def stays_here(self, patch: Patch) -> bool:
        return patch.resident.is_here and not self._keeper_of(patch.resident.dtype, patch.shape)

    def after_patch(self, patch: Patch, copy: Tensor | None) -> Placed:
        """For one that stays where it is. `copy` is patched in its place, if given."""
        old = patch.resident
        follow: Callable[[], Tensor | RemoteTensor]
        if isinstance(old.values, Tensor):
            follow = partial(self.tables.overwrite, old.values if copy is None else copy, patch.place, patch.rows)
        else:
            assert self._keeper
            follow = partial(self._keeper.patch, old.values, self._disk, old.name, patch.rows, patch.place)
        return _attempt(old.name, old.version + 1, follow)

    def drop(self, residents: Sequence[Resident]) -> None:
        """They were replaced or deleted, and their readers have left."""
        for resident in residents:
            if self._keeper and not isinstance(resident.values, Tensor):
                self._keeper.drop(resident.values)


def _attempt(name: str, version: int, follow_disk: Callable[[], Tensor | RemoteTensor]) -> Placed:
    """The disk has this version by now. If memory cannot follow, it must not go on serving another."""
    try:
        return Resident(name, follow_disk(), version)
    except Exception as error:
        return why_not_loaded("resident tensor", name, error)
