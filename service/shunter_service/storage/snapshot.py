"""What the store holds at one moment, and the names that it goes by."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, cast

import xxhash

from shunter.serving import (
    ArgumentError,
    DType,
    Fitted,
    LimitError,
    Linked,
    Shape,
    ShapeError,
    ShunterError,
    StoredPipeline,
    Tensor,
    suggest,
)
from shunter_service.errors import BusyError, MisfitError, NotFoundError, NotLoadedError
from shunter_service.preconditions import entity_tag
from shunter_service.storage.keeper import RemoteTensor

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
MOST_SUGGESTED = 20
_DEEPEST = 16

_log = logging.getLogger("shunter")


def checked_name(name: object, what: str = "a resident tensor") -> str:
    if isinstance(name, str) and NAME.fullmatch(name):
        return name
    raise ArgumentError(f"{name!r:.140} cannot name {what}; names match {NAME.pattern}")


def describe_not_loaded(reasons: Mapping[str, str]) -> dict[str, Any]:
    """The member that a listing has only if there is something to say."""
    return {"not_loaded": [{"name": name, "error": reasons[name]} for name in sorted(reasons)]} if reasons else {}


@dataclass(frozen=True, slots=True, eq=False)
class Resident:
    name: str
    values: Tensor | RemoteTensor
    version: int

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def is_here(self) -> bool:
        """Or else the keeper has it."""
        return isinstance(self.values, Tensor)

    @property
    def tensor(self) -> Tensor:
        """One that is kept elsewhere passes for a tensor on its way to the keeper's own preparer."""
        return cast(Tensor, self.values)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": self.shape,
            "dtype": self.dtype.name,
            "bytes": prod(self.shape) * self.dtype.itemsize,
            "version": self.version,
            "location": sorted(self.values.location),
            **({} if isinstance(self.values, Tensor) else self.values.describe()),
        }

    def row_count(self) -> int:
        if not self.shape:
            raise ShapeError(f"{self.name} is a scalar, which has no rows")
        return self.shape[0]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Its tensors' values may be used only inside `Store.reading`. What is on disk but not loaded has its reason."""

    residents: Mapping[str, Resident] = field(default_factory=dict)
    pipelines: Mapping[str, StoredPipeline] = field(default_factory=dict)
    not_loaded: Mapping[str, str] = field(default_factory=dict)
    pipelines_not_loaded: Mapping[str, str] = field(default_factory=dict)
    is_loading: bool = False
    # What follows from those, by the pipeline's name, once it has been asked for.
    _fitted: dict[str, Fitted] = field(default_factory=dict, init=False)
    _linked: dict[str, Linked] = field(default_factory=dict, init=False)
    _refs: dict[str, list[str]] = field(default_factory=dict, init=False)

    def find(self, name: object) -> Resident:
        if resident := self.residents.get(checked_name(name)):
            return resident
        raise self._absent("resident tensor", str(name), self.residents, self.not_loaded, "/tensors")

    def tensor(self, name: object) -> Tensor:
        return self.find(name).tensor

    def gathered(self, name: str) -> Tensor:
        values = self.find(name).values
        return values if isinstance(values, Tensor) else values.gather()

    def find_pipeline(self, name: str) -> StoredPipeline:
        if pipeline := self.pipelines.get(checked_name(name, "a pipeline")):
            return pipeline
        raise self._absent("pipeline", name, self.pipelines, self.pipelines_not_loaded, "/pipelines")

    def fitted(self, name: str) -> Fitted:
        if name not in self._fitted:
            pipeline = self.find_pipeline(name)
            try:
                self._fitted[name] = pipeline.fitted(self.find, self.fitted)
            except ShapeError as error:
                raise MisfitError(f"the pipeline {name!r} no longer fits what it uses: {error}") from None
        return self._fitted[name]

    def linked(self, name: str) -> Linked:
        """The pipeline, with its resident tensors and inner pipelines as they are now."""
        if name not in self._linked:
            self._linked[name] = self.fitted(name).link(self.tensor)
        return self._linked[name]

    def why_not_ready(self, name: str) -> str:
        """Of a pipeline that is stored. Empty if it can run."""
        try:
            self.fitted(name)
        except (NotLoadedError, NotFoundError) as error:
            return self.pipelines_not_loaded.get(name, str(error))
        return ""

    def inner_of(self, names: Iterable[str]) -> set[str]:
        """The pipelines that these have as steps."""
        return {inner for name in names if name in self.pipelines for inner in self.pipelines[name].inner}

    def users_of(self, names: Collection[str]) -> set[str]:
        """The pipelines that have one of these as a step."""
        return {user for user, pipeline in self.pipelines.items() if any(x in names for x in pipeline.inner)}

    def depending_on(self, name: str) -> list[str]:
        """The pipelines that run this one, through others too."""
        return sorted(_reached(name, self.users_of).keys() - {name})

    def refs_of(self, name: str) -> list[str]:
        """The resident tensors that the pipeline uses, through its inner ones too."""
        if name not in self._refs:
            pipelines = filter(None, map(self.pipelines.get, _reached(name, self.inner_of)))
            refs = list(dict.fromkeys(ref for pipeline in pipelines for ref in pipeline.checked_types))
            if name not in self.pipelines:
                return refs
            self._refs[name] = refs
        return self._refs[name]

    def check_step(self, outer: str, inner: str) -> None:
        """Refuses `inner` as a step of `outer` if it is not there, would make a cycle, or would nest too deep."""
        below = _reached(inner, self.inner_of)
        if outer in below:
            way = "itself" if inner == outer else f"{inner!r}, which runs it"
            raise ArgumentError(f"that would be a cycle: the pipeline {outer!r} cannot run {way}")
        self.find_pipeline(inner)
        if max(below.values()) + max(_reached(outer, self.users_of).values()) + 2 > _DEEPEST:
            raise LimitError(f"pipelines that run each other nest at most {_DEEPEST} deep")

    def with_pipeline(self, name: str, pipeline: StoredPipeline) -> "Snapshot":
        return replace(self, pipelines={**self.pipelines, name: pipeline})

    def as_step(self, outer: str, inner: str) -> Fitted:
        self.check_step(outer, inner)
        return self.fitted(inner)

    def pipeline_tags(self, name: str) -> tuple[str, str]:
        """The entity tags of its JSON, and of its saved file, which has all that it uses in it too."""
        pipeline = self.find_pipeline(name)
        # They cannot be deleted and their versions only rise, so every write changes the sum.
        writes = sum(self.residents[ref].version for ref in self.refs_of(name) if ref in self.residents)
        saved = f"{pipeline.version}-{writes}"
        if pipeline.inner:
            versions = [self.pipelines[x].version for x in _reached(name, self.inner_of) if x in self.pipelines]
            saved += "-" + xxhash.xxh64_hexdigest(" ".join(versions).encode())
        return entity_tag(pipeline.version), entity_tag(saved)

    def check_loaded(self) -> None:
        if self.is_loading:
            raise BusyError("the resident tensors and pipelines are still being loaded")

    def _absent(self, kind: str, name: str, known: Collection[str], why: Mapping[str, str], route: str) -> Exception:
        self.check_loaded()
        if name in why:
            return NotLoadedError(f"the {kind} {name!r} is stored but not loaded: {why[name]}")
        hint = suggest(name, known) if 0 < len(known) <= MOST_SUGGESTED else f"GET {route} lists them"
        return NotFoundError(f"there is no {kind} {name!r}; {hint}")


def _reached(name: str, neighbours: Callable[[Collection[str]], set[str]]) -> dict[str, int]:
    """The name, and all that it leads to, each with the length of the longest way there."""
    depths, level = dict[str, int](), {name}
    for depth in range(_DEEPEST):
        depths |= dict.fromkeys(sorted(level), depth)
        level = neighbours(level) if level else level
    return depths


def why_not_loaded(kind: str, name: str, error: Exception) -> str:
    """Logs it too."""
    reason = str(error) if isinstance(error, ShunterError) else "the service failed; its log says why"
    if isinstance(error, LimitError):
        reason += "; restart with a larger --memory-limit"
    _log.error("the %s %s is not loaded: %s", kind, name, reason, exc_info=not isinstance(error, ShunterError))
    return reason
