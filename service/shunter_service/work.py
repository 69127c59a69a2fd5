"""What a request asks to have computed. Resident tensors are only named, and are found when its turn comes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shunter.serving import (
    Array,
    Handle,
    Linked,
    Op,
    Prepared,
    Preparer,
    ResidentRef,
    Runtime,
    Tensor,
    matmul_as_run,
    parse_arguments,
    parse_inputs,
)
from shunter_service.preconditions import Preconditions
from shunter_service.store import Resident, Snapshot


@dataclass(slots=True)
class Computed:
    """`results` are tensors if they were stored, and else the same as `arrays`."""

    results: Mapping[str, Tensor | Array]
    arrays: dict[str, Array]
    backend: str
    cycles: int
    seconds: float
    decision: dict[str, Any] | None = None
    stored: Sequence[Resident] = ()


class OpWork:
    """`weights` names the resident matrix that a matmul queries. Only such a call can be batched."""

    pipeline_name = None
    weights: str | None = None

    def __init__(self, runtime: Runtime, op: Op, given: Mapping[str, Any], input_dtype: object) -> None:
        self._runtime, self._op, self._given, self._input_dtype = runtime, op, given, input_dtype
        self.parsed = parse_arguments(runtime, op, given, input_dtype)
        self._refs = _refs_among(given)
        self.residents = [ref.name for ref in self._refs]
        self.results = op.results
        for side in ("a", "b") if op.name == "matmul" else ():
            if isinstance(given.get(side), ResidentRef):
                self._weights_side, self.weights = side, given[side].name

    def prepare(self, preparer: Preparer, snapshot: Snapshot) -> Prepared:
        return preparer.call(self._op, self._arguments(snapshot) if self._refs else self.parsed)

    def as_run(self, snapshot: Snapshot) -> tuple[Linked, list[Handle]] | None:
        """The query against its `weights`, as a pipeline of one step."""
        return matmul_as_run(self._runtime, self._arguments(snapshot), self._weights_side)

    def _arguments(self, snapshot: Snapshot) -> dict[str, Any]:
        if all(snapshot.find(ref.name).dtype == ref.dtype for ref in self._refs):
            return _resolved(self.parsed, snapshot)
        # Text takes the dtype of the operand that it meets, which has been replaced.
        return parse_arguments(self._runtime, self._op, _resolved(self._given, snapshot), self._input_dtype)


class PipelineWork:
    def __init__(
        self,
        runtime: Runtime,
        name: str,
        given: Mapping[str, Any],
        input_dtype: object,
        preconditions: Preconditions | None = None,
        sizes: Mapping[str, Any] | None = None,
    ) -> None:
        self._runtime, self._given, self._input_dtype = runtime, given, input_dtype
        self._preconditions, self._sizes = preconditions, sizes or {}
        self.pipeline_name = self.weights = name
        self.residents = [ref.name for ref in _refs_among(given)]
        self.results: tuple[str, ...] = ()
        self._parsed_for: object = None
        self._inputs: list[Handle] = []

    def prepare(self, preparer: Preparer, snapshot: Snapshot) -> Prepared:
        linked, inputs = self.as_run(snapshot)
        prepared = preparer.run(linked, inputs)
        snapshot.pipelines[self.pipeline_name].note_run(inputs, linked.sizes)
        return prepared

    def as_run(self, snapshot: Snapshot) -> tuple[Linked, list[Handle]]:
        """The pipeline may have been replaced while the request waited, and its inputs are then read again."""
        pipeline = snapshot.find_pipeline(self.pipeline_name)
        if self._preconditions:
            self._preconditions.check(
                f"the pipeline {self.pipeline_name!r}", snapshot.pipeline_tags(self.pipeline_name)
            )
        if self._parsed_for is not (basis := snapshot if self.residents else pipeline.graph):
            given = _resolved(self._given, snapshot)
            self._inputs = parse_inputs(self._runtime, pipeline.graph, given, self._input_dtype)
            self._parsed_for, self.results = basis, tuple(pipeline.graph.outputs)
        return snapshot.linked(self.pipeline_name).with_sizes(self._sizes), self._inputs


def _refs_among(given: Mapping[str, Any]) -> list[ResidentRef]:
    refs = []
    for value in given.values():
        if type(value) is ResidentRef:
            refs.append(value)
        elif type(value) is list:
            refs += [item for item in value if type(item) is ResidentRef]
    return refs


def _resolved(given: Mapping[str, Any], snapshot: Snapshot) -> dict[str, Any]:
    return {name: _resolved_value(value, snapshot) for name, value in given.items()}


def _resolved_value(value: Any, snapshot: Snapshot) -> Any:
    if isinstance(value, list):
        return [_resolved_value(item, snapshot) for item in value]
    return snapshot.tensor(value.name) if isinstance(value, ResidentRef) else value
