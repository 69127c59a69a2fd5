"""What a request asks to have computed. Resident tensors are only named, and are found when its turn comes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from shunter import Runtime, Tensor
from shunter._dtypes import Array, DType
from shunter._execution.engine import Engine
from shunter._execution.operands import to_operands
from shunter._execution.plans import Plans
from shunter._graph import Ref
from shunter._graph.builder import GraphBuilder
from shunter._graph.types import TensorType
from shunter._layout import Layout
from shunter._native import Handle
from shunter._ops import OPS
from shunter._ops.base import Op
from shunter._ops.matmul import MATMUL
from shunter._pipeline import Linked
from shunter.serving.calls import Outcome, ResidentRef, parse_arguments, prepare
from shunter.serving.pipelines import parse_inputs
from shunter.serving.runs import PreparedRun
from shunter_service.preconditions import Preconditions
from shunter_service.store import Resident, Snapshot


class Prepared(Protocol):
    """A checked call or run. Making one reads no values."""

    @property
    def outputs(self) -> tuple[Layout, ...]: ...
    @property
    def seconds(self) -> float: ...
    @property
    def peak_bytes(self) -> int: ...
    def explain(self) -> dict[str, Any]: ...
    def run(self) -> Outcome: ...


class Preparer:
    """All work passes here on its way to the runtime, so a subclass can send it elsewhere."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def call(self, op: Op, arguments: Mapping[str, Any]) -> Prepared:
        return prepare(self.runtime, op, arguments)

    def run(self, linked: Linked, inputs: list[Handle]) -> Prepared:
        return PreparedRun(self.runtime, linked, inputs)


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
    pipeline_name = None

    def __init__(self, runtime: Runtime, op: Op, given: Mapping[str, Any], input_dtype: object) -> None:
        self._runtime, self._op, self._given, self._input_dtype = runtime, op, given, input_dtype
        self.parsed = parse_arguments(runtime, op, given, input_dtype)
        self._refs = _refs_among(given)
        self.residents = [ref.name for ref in self._refs]
        self.results = op.results

    def prepare(self, preparer: Preparer, snapshot: Snapshot) -> Prepared:
        return preparer.call(self._op, self._arguments(snapshot) if self._refs else self.parsed)

    def _arguments(self, snapshot: Snapshot) -> dict[str, Any]:
        if all(snapshot.find(ref.name).dtype == ref.dtype for ref in self._refs):
            return _resolved(self.parsed, snapshot)
        # Text takes the dtype of the operand that it meets, which has been replaced.
        return parse_arguments(self._runtime, self._op, _resolved(self._given, snapshot), self._input_dtype)

    @property
    def weights(self) -> str | None:
        """The name of the resident matrix that a matmul queries."""
        side = self._weights_side()
        return None if side is None else str(self._given[side].name)

    def _weights_side(self) -> str | None:
        sides = ("b", "a") if self._op is MATMUL else ()
        return next((side for side in sides if isinstance(self._given.get(side), ResidentRef)), None)

    def as_run(self, snapshot: Snapshot) -> tuple[Linked, list[Handle]] | None:
        """A query against a resident matrix as a pipeline of one step."""
        engine, side = self._runtime._engine, self._weights_side()
        (a, b), options = MATMUL.bind((), self._arguments(snapshot))
        query, weights = (a, b) if side == "b" else (b, a)
        if side is None or not isinstance(query, Handle | np.ndarray):
            return None
        (query,) = to_operands(engine, OPS["astype"], (query,))
        types = query._layout.dtype, query._layout.rank, weights.dtype, len(weights.shape)
        return Linked(_matmul_plans(engine, side, *types, MATMUL.settle(options)), [weights]), [query]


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
        return preparer.run(*self.as_run(snapshot))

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


@lru_cache(maxsize=64)
def _matmul_plans(
    engine: Engine,
    side: str,
    dtype: DType,
    rank: int,
    weights_dtype: DType,
    weights_rank: int,
    options: tuple[Any, ...],
) -> Plans:
    builder = GraphBuilder(lambda _: TensorType(weights_dtype, (1,) * weights_rank))
    builder.add_input("query", {"dtype": dtype, "shape": [-1] * rank})
    keywords: dict[str, Any] = {"a": "query", "b": "query", side: Ref("weights")}
    keywords |= {option.name: value for option, value in zip(MATMUL.options, options, strict=True)}
    builder.add_step(MATMUL, keywords, MATMUL.results)
    return Plans(engine, builder.finish(MATMUL.results))
