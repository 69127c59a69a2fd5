"""Who waits for whom: writers for writers of the same name, and readers for a patch that is being applied."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakValueDictionary

from shunter.serving import Tables
from shunter_service.storage.snapshot import Resident, Snapshot

_POLL_SECONDS = 0.001  # Nothing signals that a download has let go of a buffer.


class NameLocks:
    def __init__(self) -> None:
        self._locks = WeakValueDictionary[str, threading.Lock]()
        self._finding = threading.Lock()

    @contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[None]:
        with self._finding:
            locks = [self._locks.setdefault(name, threading.Lock()) for name in sorted(set(names))]
        with ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            yield


class Gate:
    """Holds the latest snapshot, and counts the readers of each version of a tensor."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._changed = threading.Condition()
        self._readers = Counter[Resident]()
        self._closed: set[Resident] = set()

    def publish(self, change: Callable[[Snapshot], Snapshot]) -> None:
        with self._changed:
            self.snapshot = change(self.snapshot)

    @contextmanager
    def reading(self, names: Collection[str], pipeline: str | None) -> Iterator[Snapshot]:
        with self._changed:
            while not self._closed.isdisjoint(used := self._used(names, pipeline)):
                self._changed.wait()
            snapshot = self.snapshot
            for resident in used:
                self._readers[resident] += 1
        try:
            yield snapshot
        finally:
            with self._changed:
                for resident in used:
                    self._readers[resident] -= 1
                    if not self._readers[resident]:
                        del self._readers[resident]
                if self._closed:
                    self._changed.notify_all()

    def _used(self, names: Collection[str], pipeline: str | None) -> list[Resident]:
        residents = self.snapshot.residents
        used = [*names, *self.snapshot.refs_of(pipeline)] if pipeline else names
        return [residents[name] for name in used if name in residents]

    @contextmanager
    def closed(self, residents: Collection[Resident], seconds: float) -> Iterator[list[Resident]]:
        """Keeps new readers out, and waits that long for the others. Gives those that are still being read."""
        deadline = time.monotonic() + seconds
        try:
            with self._changed:
                self._closed.update(residents)
                while busy := [x for x in residents if x in self._readers or _is_viewed(x)]:
                    if (left := deadline - time.monotonic()) <= 0:
                        break
                    self._changed.wait(min(left, _POLL_SECONDS))
            yield busy
        finally:
            with self._changed:
                self._closed.difference_update(residents)
                self._changed.notify_all()


def _is_viewed(resident: Resident) -> bool:
    return resident.is_here and Tables.is_held(resident.tensor)
