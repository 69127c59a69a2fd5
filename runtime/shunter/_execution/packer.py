"""Packs and sketches large weights on a thread of its own. Meanwhile calls read them as they are, so none stalls.

A pipeline's own weights are packed by the first call that reads them, one by one, and each original is then freed.
"""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache

from shunter._backends.cpu.panels import PanelForm
from shunter._backends.cpu.simd import SimdBackend
from shunter._backends.interface import Packing
from shunter._memory import Memory, changes
from shunter._native import Handle

_log = logging.getLogger("shunter")

# Weights count as reused once their `uses` are above 0, so these put that off.
_USES_BEFORE_PACKING_AGAIN = 64  # after there was no room
_USES_WHILE_PACKING = 2**40
_packers: weakref.WeakSet[Packer] = weakref.WeakSet()


class Packer:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._start_afresh()
        _packers.add(self)

    def _start_afresh(self) -> None:
        self._jobs: deque[Sequence[tuple[Handle, Packing]]] = deque()
        self._changed = threading.Condition()

    def request(self, job: Sequence[tuple[Handle, Packing]]) -> None:
        """Each tensor begins at the matrix to pack. Until all are done, they do not count as reused."""
        for tensor, _ in job:
            tensor._storage.uses = -_USES_WHILE_PACKING
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) > 1:
                return
        thread = self.memory.host.packing_thread = threading.Thread(
            target=self._work, name="shunter-packer", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # at shutdown, or past the limit on threads
            self._work()

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)

    def _work(self) -> None:
        while True:
            self._pack(self._jobs[0])
            with self._changed:
                self._jobs.popleft()
                if not self._jobs:
                    self._changed.notify_all()
                    return

    def _pack(self, job: Sequence[tuple[Handle, Packing]]) -> None:
        versions = [tensor._storage.version for tensor, _ in job]
        try:
            for tensor, packing in job:
                self.memory.packed(tensor, packing)
        except Exception:  # The calls go on without, and meet whatever is wrong with the tensor themselves.
            _log.debug("packing weights failed", exc_info=True)
        for (tensor, _), version in zip(job, versions, strict=True):
            if tensor._storage.version == version:
                tensor._storage.uses = 1
        for (tensor, packing), version in zip(job, versions, strict=True):
            if tensor._storage.version == version and not tensor._storage.find_packed(packing.key, tensor._offset):
                put_off_packing(tensor)


def have_packed(
    packer: Packer, tensors: Sequence[Handle], forms: Iterable[tuple[int, int, str, tuple[int, ...], bool]]
) -> None:
    """Each form has its tensor's position, an offset, a backend, its key, and whether the tensor is read only so."""
    memory = packer.memory
    backends = {each.name: each for each in memory.host.backends if isinstance(each, SimdBackend)}
    packing = cache(lambda backend, key, is_awaited: backends[backend].packing(PanelForm(*key), is_awaited))
    job = []
    for position, offset, backend, key, is_read_packed in forms:
        x = tensors[position]
        weights = x._engine.wrap(x._storage, x._layout, x._offset + offset)
        storage, form = weights._storage, PanelForm(*key)
        if storage.never_packs or storage.find_packed(key, weights._offset):
            continue
        if not (storage.only_form or (weights._offset == 0 and form.holds_all_of(storage.size))):
            storage.is_owned = False  # The original has to stay.
        if not storage.is_owned:
            job.append((weights, packing(backend, key, False)))
        elif not is_read_packed:
            storage.never_packs = True
        elif not (packed := memory.packed(weights, packing(backend, key, True))):
            put_off_packing(weights)
        else:
            with changes:
                if storage.is_owned and not storage.only_form:
                    storage.keep_only(key, packed)
    if job:
        packer.request(job)


def put_off_packing(weights: Handle) -> None:
    weights._storage.uses = -_USES_BEFORE_PACKING_AGAIN


def _after_fork_in_child() -> None:
    for packer in _packers:
        for tensor, _ in (each for job in packer._jobs for each in job):
            tensor._storage.uses = 0
        packer._start_afresh()


os.register_at_fork(after_in_child=_after_fork_in_child)
