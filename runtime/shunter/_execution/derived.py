"""Values that are computed from resident tensors alone, such as a table's norms, and kept until those change.

Each is kept with the storage of its first source, so it goes when that does, and all pipelines that compute it share
it. Its memory is evicted as a packed form's is.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

from shunter._errors import ShunterError
from shunter._execution.actions import seen_as
from shunter._execution.planner import steps_text
from shunter._graph.builder import naming
from shunter._native import Handle, HostBuffer, Reuse, Storage, WeakStorage
from shunter._scheduling.derived import Recipe

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class SourceChangedError(Exception):
    """Another thread wrote a resident tensor during a run, which may so have read two versions of it."""


class Source(NamedTuple):
    storage: WeakStorage
    offset: int
    version: int

    @classmethod
    def of(cls, x: Handle) -> Source:
        return cls(x._storage.weak(), x._offset, x._storage.version)

    def is_in(self, x: Handle) -> bool:
        storage = x._storage
        return self.storage.get() is storage and self.offset == x._offset and self.version == storage.version

    @property
    def is_current(self) -> bool:
        storage = self.storage.get()
        return storage is not None and storage.version == self.version


class KeptValue(NamedTuple):
    recipe: Recipe
    constants: Mapping[int, Handle]  # those that the recipe reads
    selector: str
    tensor: Handle
    sources: Sequence[Source] = ()

    @property
    def is_live(self) -> bool:
        return self.tensor._storage.is_on_host and all(source.is_current for source in self.sources)


class _Held(NamedTuple):
    tensor: Handle
    buffer: HostBuffer  # which is not evicted while this holds it


class _Cache:
    """What is kept with one storage."""

    def __init__(self) -> None:
        self.values: dict[Hashable, list[KeptValue]] = {}  # replaced and never changed, so readers need no lock
        self.make_locks()
        _caches.add(self)

    def make_locks(self) -> None:
        self.computing, self._changing = threading.RLock(), threading.RLock()

    def drop_stale(self) -> None:
        with self._changing:
            self.values = {key: live for key, own in self.values.items() if (live := [x for x in own if x.is_live])}

    def add(self, value: KeptValue) -> None:
        with self._changing:
            self.values = {**self.values, value.recipe.key: [*self.values.get(value.recipe.key, ()), value]}


_caches: weakref.WeakSet[_Cache] = weakref.WeakSet()


class Derived:
    """A schedule's derived values. Its methods take the graph's inputs and refs."""

    def __init__(self, engine: Engine, recipes: Sequence[Recipe], constants: Mapping[int, Handle]) -> None:
        self.recipes = recipes
        self._engine, self._constants = engine, constants
        self._sources = sorted({source for recipe in recipes for source in recipe.sources})
        self._stand_ins = [engine.wrap(Storage(x.result.layout.nbytes), x.result.layout, 0) for x in recipes]

    def peek(self, tensors: Sequence[Handle]) -> list[Handle]:
        """For planning: a tensor without values stands for one that is not kept now."""
        found = (self._find(recipe, tensors) for recipe in self.recipes)
        return [held.tensor if held else stand_in for held, stand_in in zip(found, self._stand_ins, strict=True)]

    def missing(self, tensors: Sequence[Handle]) -> list[Recipe]:
        return [recipe for recipe in self.recipes if not self._find(recipe, tensors)]

    def obstacle(self, tensors: Sequence[Handle]) -> str | None:
        """Why they cannot be kept."""
        if any(tensors[at]._storage.shared for at in self._sources):
            return "others can write a tensor's memory unseen; copy it in with rt.tensor"
        if not (missing := self.missing(tensors)):
            return None
        for recipe in missing:
            _cache_of(tensors[recipe.sources[0]]).drop_stale()
        has_room = self._engine.hardware.host.has_room(sum(recipe.result.layout.nbytes for recipe in missing))
        return None if has_room else "memory_limit leaves no room"

    def cost(self, tensors: Sequence[Handle]) -> tuple[int, float]:
        """At most the bytes, and about the seconds, that it takes to compute those that are not kept now."""
        missing = self.missing(tensors)
        size = sum(x.layout.nbytes for recipe in missing for node in recipe.nodes for x in node.results)
        return size, sum(self._seconds[recipe.key] for recipe in missing)

    @cached_property
    def _seconds(self) -> dict[Hashable, float]:
        engine, seconds = self._engine, dict.fromkeys((recipe.key for recipe in self.recipes), 0.0)
        for recipe in self.recipes:
            for node in recipe.nodes:
                selector = node.backend or engine.selector.get()
                site = engine.sites.find_planned(node.call, node.options, selector, Reuse.FRESH, None, False)
                seconds[recipe.key] += min(binding.predicted_seconds for binding in site.bindings.values())
        return seconds

    def use(self, tensors: Sequence[Handle], run: Callable[[list[Handle]], list[Handle]]) -> list[Handle]:
        """`run(values)`, or SourceChangedError."""
        versions = self._versions(tensors)
        try:
            held = [self._find(recipe, tensors) or self._compute(recipe, tensors) for recipe in self.recipes]
            results = run([each.tensor for each in held])
        except ShunterError:  # such as an index of one version that is out of range in another
            if self._versions(tensors) == versions:
                raise
        else:
            if self._versions(tensors) == versions:
                return results
        raise SourceChangedError

    def _versions(self, tensors: Sequence[Handle]) -> list[int]:
        return [tensors[at]._storage.version for at in self._sources]

    def _find(self, recipe: Recipe, tensors: Sequence[Handle]) -> _Held | None:
        cache: _Cache | None = tensors[recipe.sources[0]]._storage.derived
        for value in cache.values.get(recipe.key, ()) if cache else ():
            if value.tensor._engine is not self._engine or value.selector != self._engine.selector.get():
                continue
            are_same = all(source.is_in(tensors[at]) for source, at in zip(value.sources, recipe.sources, strict=True))
            if are_same and (buffer := value.tensor._storage.host):
                return _Held(value.tensor, buffer)
        return None

    def _compute(self, recipe: Recipe, tensors: Sequence[Handle]) -> _Held:
        engine, sources, selector = self._engine, [tensors[at] for at in recipe.sources], self._engine.selector.get()
        with _cache_of(sources[0]).computing:
            if held := self._find(recipe, tensors):
                return held
            versions = self._versions(tensors)
            constants = {buffer: self._constants[buffer] for buffer in recipe.digests}
            tensor = evaluate(engine, recipe, constants, sources, selector)
            held = _Held(tensor, engine.memory.current(tensor._storage, engine.hardware.host))
            value = KeptValue(recipe, constants, selector, tensor, list(map(Source.of, sources)))
            if self._versions(tensors) == versions:
                keep(value, sources[0])
        return held


def keep(value: KeptValue, first_source: Handle) -> None:
    value.tensor._storage.let_evict(cast("Engine", value.tensor._engine).hardware.host.pool)
    cache = _cache_of(first_source)
    cache.add(value)
    cache.drop_stale()


def kept_from(x: Handle) -> list[KeptValue]:
    """The values that are kept of this tensor alone, as it is now."""
    cache: _Cache | None = x._storage.derived
    values = (value for own in cache.values.values() for value in own) if cache else ()
    return [value for value in values if len(value.sources) == 1 and value.sources[0].is_in(x) and value.is_live]


def _cache_of(x: Handle) -> _Cache:
    cache: _Cache = x._storage.derived or _Cache()
    x._storage.derived = cache
    return cache


def evaluate(
    engine: Engine, recipe: Recipe, constants: Mapping[int, Handle], sources: Sequence[Handle], selector: str
) -> Handle:
    buffers = {**constants, **dict(zip(recipe.sources, sources, strict=True))}
    last_readers = {x.buffer: node for node in recipe.nodes for x in node.inputs}
    for node in recipe.nodes:
        with naming(steps_text(node)):
            operands = tuple(seen_as(buffers[x.buffer], x) for x in node.inputs)
            results = engine.run(node.call.op, operands, node.options, node.backend or selector)
        buffers |= zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=True)
        buffers = {buffer: x for buffer, x in buffers.items() if last_readers.get(buffer) is not node}
    return buffers[recipe.result.buffer]


def _after_fork_in_child() -> None:
    for cache in _caches:
        cache.make_locks()


os.register_at_fork(after_in_child=_after_fork_in_child)
