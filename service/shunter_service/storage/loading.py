"""From the disk into memory, at start. What cannot be loaded is named, stays on disk, and does not stop the rest."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from shunter.serving import HostMemory, Runtime, StoredPipeline
from shunter_service.errors import BusyError
from shunter_service.storage.disk import Disk
from shunter_service.storage.placement import Placer
from shunter_service.storage.snapshot import Snapshot, why_not_loaded

Loaded = TypeVar("Loaded")

_SHARE_WITH_ROOM = 0.7  # Room to grow must not cost another tensor its place.


def load_all(runtime: Runtime, disk: Disk, placer: Placer) -> Snapshot:
    limit = HostMemory(runtime).limit
    with_room = sum(stored.nbytes for stored in disk.tensors.values()) < limit * _SHARE_WITH_ROOM

    def load_pipeline(name: str) -> StoredPipeline:
        pipeline = StoredPipeline.from_file(runtime, disk.read_pipeline(name, limit))
        return replace(pipeline, version=disk.pipelines[name].id)

    pipelines, pipelines_not_loaded = _load_each("pipeline", sorted(disk.pipelines), load_pipeline)
    smallest_first = sorted(disk.tensors, key=lambda name: disk.tensors[name].nbytes)
    residents, not_loaded = _load_each("resident tensor", smallest_first, partial(placer.load, with_room=with_room))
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
