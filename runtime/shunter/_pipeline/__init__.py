"""Pipelines: graphs of ops that are planned once and run many times."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._errors import ArgumentError
from shunter._execution.apply import is_scalar
from shunter._execution.python_data import PYTHON_DATA
from shunter._native import Handle

if TYPE_CHECKING:
    from shunter._execution.engine import Engine
    from shunter._execution.plans import Plans
    from shunter._formats.arrays import Bytes
    from shunter._pipeline.captures import Copy

CONVERTED = (
    "the pipeline writes to {!r}, but what it is given is a scalar or has to be converted, so the write would be lost; "
    "give a tensor or an array of the dtype that it takes"
)


@dataclass(frozen=True, slots=True)
class Linked:
    """A graph's plans, and a tensor for each of its refs."""

    plans: Plans
    refs: list[Handle]
    copies: Mapping[int, Copy] = field(default_factory=dict)  # the refs that had to be converted, by position
    sizes: tuple[int, ...] = ()  # the values of the graph's declared sizes, unless all are the defaults
    tables: Container[str] = ()  # the refs whose rows may grow between runs

    def refreshed(self) -> Linked:
        for position, copy in self.copies.items():
            self.refs[position] = copy.current()
        return self

    def with_sizes(self, given: Mapping[str, object]) -> Linked:
        if not given:
            return self
        # A decoder comes here for each token, and `replace` is slow.
        return Linked(self.plans, self.refs, self.copies, self.plans.graph.with_defaults(given), self.tables)

    def taking_sizes(self, keywords: Mapping[str, Any]) -> tuple[Linked, Mapping[str, Any]]:
        """With the declared sizes that a call sets by keyword; and its other keywords."""
        if not (keywords and (declared := self.plans.graph.sizes)):
            return self, keywords
        given = {name: value for name, value in keywords.items() if name in declared}
        return self.with_sizes(given), {name: value for name, value in keywords.items() if name not in declared}

    def check_written(self, given: Sequence[Any], inputs: Sequence[Handle]) -> None:
        """A write has to reach what the caller gave."""
        graph = self.plans.graph
        for at in self.plans.written:
            if at >= len(inputs):
                is_lost = at - len(inputs) in self.copies
            elif isinstance(x := given[at], Handle):
                is_lost = x._storage is not inputs[at]._storage or is_scalar(x)
            else:
                is_lost = not inputs[at]._storage.shared or isinstance(x, (*PYTHON_DATA, np.generic))
            if is_lost:
                raise ArgumentError(CONVERTED.format([*graph.inputs, *graph.refs][at]))

    def run(self, inputs: list[Handle]) -> list[Handle]:
        return self.plans.run(inputs + self.refs, self.sizes)

    def saved_pieces(self) -> Iterator[Bytes]:
        from shunter._pipeline.saved import saved_pieces

        return saved_pieces(
            self.plans.graph, {name: self.plans.engine.memory.read(x) for name, x in self.tensors.items()}
        )

    @property
    def tensors(self) -> dict[str, Handle]:
        return dict(zip(self.plans.graph.refs, self.refs, strict=True))


class Pipeline(ABC):
    """Made by a runtime's `compile`, `pipeline` and `load_pipeline`. Call it with its inputs."""

    _keeps_refs = False  # or else they are only how it holds the tensors that it captured

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @abstractmethod
    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any: ...

    @abstractmethod
    def _prepare(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Linked, list[Handle]]:
        """What these inputs would run, and the inputs as tensors."""

    @abstractmethod
    def _latest(self) -> Linked: ...

    def explain(self, /, *inputs: Any, **named_inputs: Any) -> str:
        """The plan for these inputs, to print: groups, backends, times, transfers and memory. Nothing is run."""
        from shunter._execution.plan_report import PlanText, describe_plan

        linked, tensors = self._prepare(inputs, named_inputs)
        return PlanText.of(describe_plan(linked.plans, tensors + linked.refs, linked.sizes))

    def to_json(self) -> str:
        """The graph, which `load_pipeline` reads. Captured tensors are written out; refs stay refs."""
        from shunter._graph.json_form import write_graph

        linked = self._latest()
        inlined = {} if self._keeps_refs else linked.tensors
        if inlined and any(at >= len(linked.plans.graph.inputs) for at in linked.plans.written):
            raise ArgumentError(
                "to_json: the function writes to a captured tensor, which would become a constant; use save"
            )
        return write_graph(linked.plans.graph, {name: self._engine.memory.read(x) for name, x in inlined.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file: the weights, with the graph in its metadata."""
        from shunter._formats.files import save_pieces
        from shunter._onnx import refuse_replacing_model

        refuse_replacing_model(path)
        save_pieces(path, self._latest().saved_pieces())

    def export(
        self,
        path: str | os.PathLike[str],
        target: str,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
        arch: str | None = None,
        isa: str | None = None,
        mode: str = "pure",
    ) -> None:
        """Writes it, with the present values of its weights, as source or as a program that runs without Python.

        `target` is c, openmp, rust, shared, elf, pe, macho or raw. `shapes` fixes the inputs whose sizes may change.
        """
        from shunter._export.files import export

        linked = self._latest()
        export(linked.plans, [self._engine.memory.read(x) for x in linked.refs], path, target, shapes, arch, isa, mode)
