"""From the disk into memory, at start. What cannot be loaded is named, stays on disk, and does not stop the rest."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from shunter import LimitError, Runtime, ShunterError, Tensor
from shunter._execution.rows import new_with_room, with_spare
from shunter._layout import dense
from shunter.serving.pipelines import StoredPipeline
from shunter_service.errors import BusyError
from shunter_service.storage.disk import Disk
from shunter_service.storage.keeper import Keeper
from shunter_service.storage.snapshot import Resident, Snapshot

Loaded = TypeVar("Loaded")

_log = logging.getLogger("shunter")


def load_all(runtime: Runtime, disk: Disk, keeper: Keeper | None) -> Snapshot:
    pool = runtime._engine.hardware.host.pool
    # Room to grow must not cost another tensor its place.
    has_spare = with_spare(sum(stored.nbytes for stored in disk.tensors.values())) < pool.limit * 3 // 4

    def load_pipeline(name: str) -> StoredPipeline:
        pipeline = StoredPipeline.from_file(runtime, disk.read_pipeline(name, pool.limit))
        return replace(pipeline, version=disk.pipelines[name].id)

    def load_tensor(name: str) -> Resident:
        stored = disk.tensors[name]
        if keeper and keeper.wants(stored.dtype, stored.shape):
            return Resident(name, keeper.load(disk, name), stored.version)
        layout = dense(stored.dtype, stored.shape)
        tensor, values = new_with_room(runtime._engine, layout, None if has_spare else layout.nbytes)
        with disk.open(name) as reader:
            reader.read_rows(0, stored.length, np.atleast_1d(values))
        return Resident(name, cast(Tensor, tensor), stored.version)

    pipelines, pipelines_not_loaded = _load_each("pipeline", sorted(disk.pipelines), load_pipeline)
    smallest_first = sorted(disk.tensors, key=lambda name: disk.tensors[name].nbytes)
    residents, not_loaded = _load_each("resident tensor", smallest_first, load_tensor)
    return Snapshot(residents, pipelines, not_loaded, pipelines_not_loaded)


def _load_each(
    kind: str, names: Iterable[str], load: Callable[[str], Loaded]
) -> tuple[dict[str, Loaded], dict[str, str]]:
    loaded, reasons = {}, {}
    for name in names:
        try:
            loaded[name] = load(name)
        except BusyError as error:  # The service is stopping.
            reasons[name] = str(error)
        except Exception as error:
            reasons[name] = why_not_loaded(kind, name, error)
    return loaded, reasons


def why_not_loaded(kind: str, name: str, error: Exception) -> str:
    """Logs it too."""
    reason = str(error) if isinstance(error, ShunterError) else "the service failed; its log says why"
    if isinstance(error, LimitError):
        reason += "; restart with a larger --memory-limit"
    _log.error("the %s %s is not loaded: %s", kind, name, reason, exc_info=not isinstance(error, ShunterError))
    return reason
