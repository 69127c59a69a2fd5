"""What the store holds at one moment, and the names that it goes by."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, cast

from shunter import ArgumentError, ShapeError, Tensor
from shunter._dtypes import DType, Shape
from shunter._errors import suggest
from shunter._pipeline import Linked
from shunter.serving.pipelines import StoredPipeline
from shunter_service.errors import BusyError, NotFoundError, NotLoadedError
from shunter_service.preconditions import entity_tag
from shunter_service.storage.keeper import Kept

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
MOST_SUGGESTED = 20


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
    values: Tensor | Kept
    version: int

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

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

    def linked(self, name: str) -> Linked:
        """The pipeline, with its resident tensors as they are now."""
        return self.find_pipeline(name).link(self.tensor)

    def pipeline_tags(self, name: str) -> tuple[str, str]:
        """The entity tags of its JSON, and of its saved file, which has its resident tensors in it too."""
        pipeline = self.find_pipeline(name)
        # They cannot be deleted and their versions only rise, so every write changes the sum.
        writes = sum(self.residents[ref].version for ref in pipeline.resident_refs if ref in self.residents)
        return entity_tag(pipeline.version), entity_tag(f"{pipeline.version}-{writes}")

    def check_loaded(self) -> None:
        if self.is_loading:
            raise BusyError("the resident tensors and pipelines are still being loaded")

    def _absent(self, kind: str, name: str, known: Collection[str], why: Mapping[str, str], route: str) -> Exception:
        self.check_loaded()
        if name in why:
            return NotLoadedError(f"the {kind} {name!r} is stored but not loaded: {why[name]}")
        hint = suggest(name, known) if 0 < len(known) <= MOST_SUGGESTED else f"GET {route} lists them"
        return NotFoundError(f"there is no {kind} {name!r}; {hint}")
