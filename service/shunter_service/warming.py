"""Runs the stored pipelines on made-up inputs at start, so that no request waits for their plans and packed weights."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shunter.serving import (
    STOP_TOKEN,
    HostMemory,
    LimitError,
    Prepared,
    Preparer,
    Runtime,
    Shape,
    ShapeError,
    ShunterError,
    StopToken,
    sample_inputs,
    sample_shapes,
)
from shunter_service.store import Snapshot, Store

_log = logging.getLogger("shunter")

_MOST_SECONDS = 10.0  # for one pipeline. A loop may never end on such inputs.
_LENGTHS = (16, 256, 1)  # The first that a pipeline takes is used.
# Weights are packed once they have been read twice, and a batch of 1 has a plan of its own.
_BATCHES = (1, 1, 2, 1)


class Warmer:
    def __init__(self, runtime: Runtime, store: Store, preparer: Preparer) -> None:
        self._runtime, self._store, self._preparer = runtime, store, preparer
        self.done = threading.Event()
        self._token, self._is_closing = StopToken(), False
        self._thread = threading.Thread(target=self._warm_all, name="shunter-warmer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        self._token.set()
        if self._store.loaded.is_set() and self._thread.is_alive():
            self._thread.join()

    def plan(self, name: str) -> dict[str, Any]:
        """For the sizes of its latest run, or else for made-up ones."""
        with self._store.reading(pipeline=name) as snapshot:
            if latest := snapshot.find_pipeline(name).latest.run:
                with suppress(LimitError, ShapeError):
                    return self._prepare(snapshot, name, *latest).explain()
            return self._prepare_sample(snapshot, name, 1).explain()

    def _warm_all(self) -> None:
        self._store.loaded.wait()
        for name in sorted(self._store.snapshot.pipelines):
            self._token = StopToken()
            if self._is_closing:
                break
            STOP_TOKEN.set(self._token)
            timer = threading.Timer(_MOST_SECONDS, self._token.set)
            timer.start()
            try:
                self._warm(name)
            except Exception as error:
                is_ours = isinstance(error, ShunterError)
                _log.info("the pipeline %s was not warmed: %s", name, error, exc_info=not is_ours)
            finally:
                timer.cancel()
        self.done.set()

    def _warm(self, name: str) -> None:
        for batch in _BATCHES:
            with self._store.reading(pipeline=name) as snapshot:
                prepared = self._prepare_sample(snapshot, name, batch)
                if prepared.seconds * len(_BATCHES) > _MOST_SECONDS:
                    return
                prepared.run()
            HostMemory(self._runtime).finish_packing()

    def _prepare_sample(self, snapshot: Snapshot, name: str, batch: int) -> Prepared:
        graph = snapshot.find_pipeline(name).graph
        *others, last = [sample_shapes(graph, batch, length) for length in _LENGTHS] + [sample_shapes(graph, 16, 16)]
        for shapes in others:
            with suppress(LimitError, ShapeError):
                return self._prepare(snapshot, name, shapes)
        return self._prepare(snapshot, name, last)

    def _prepare(self, snapshot: Snapshot, name: str, shapes: Sequence[Shape], sizes: tuple[int, ...] = ()) -> Prepared:
        inputs = sample_inputs(self._runtime, snapshot.find_pipeline(name).graph, shapes)
        return self._preparer.run(replace(snapshot.linked(name), sizes=sizes), inputs)
