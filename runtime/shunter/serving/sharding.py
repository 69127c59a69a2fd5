"""A graph that uses sharded matrices, as stages that run in turn on the front or on the workers.

A result that follows a matrix's rows along one axis is *spread*: each shard can compute its own part. It stays so for
as long as each op has a cut along that axis, and is computed only once something needs it whole or merged.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeGuard

import numpy as np

from shunter._errors import ArgumentError
from shunter._graph import Argument, Graph, Ref, Step, step_text
from shunter._graph.axes import Key, SizedGraph, SizedStep, source_keys
from shunter._graph.builder import naming
from shunter._graph.types import TensorType
from shunter._layout import Layout
from shunter._ops.along_axis import TopKCall
from shunter._ops.base import Cut, broadcast_axis
from shunter._ops.gathering import TakeCall
from shunter._ops.matmul import MatmulCall
from shunter._ops.numbers import NUMBERS
from shunter._ops.views import AS_FLOAT_BITS, View

_FLOPS_FOR_A_BYTE = 10


@dataclass(frozen=True, slots=True)
class PartOperand:
    """A shard gets all of it, or with an axis only its own part. If it is spread, the shard has that part already."""

    key: Key
    axis: int | None
    is_spread: bool


@dataclass(frozen=True, slots=True, eq=False)
class ShardStep:
    step: Step
    operands: tuple[PartOperand | bool | int | float, ...]
    cut: Cut


@dataclass(frozen=True, slots=True)
class Spread:
    """`steps` make it from the matrix."""

    matrix: Key
    axis: int
    steps: tuple[ShardStep, ...] = ()


@dataclass(frozen=True, slots=True)
class OnFront:
    graph: Graph


@dataclass(frozen=True, slots=True)
class Gather:
    """The whole of a matrix, under one of its keys."""

    matrix: Key
    out: Key


@dataclass(frozen=True, slots=True)
class TakeRows:
    matrix: Key
    indices: Argument
    out: str
    fill: np.generic | None
    place: str | None  # how errors name the step


@dataclass(frozen=True, slots=True)
class OnShards:
    """`merge` is "concat" or "topk" along the spread's axis, or "sum"."""

    spread: Spread
    out: tuple[str, ...]
    merge: str


Stage: TypeAlias = OnFront | Gather | TakeRows | OnShards


@dataclass(frozen=True, slots=True)
class SplitGraph:
    stages: tuple[Stage, ...]
    layouts: Mapping[Key, Layout]
    work_bytes: float  # with the arithmetic as the bytes that would take as long


def split(
    graph: Graph, layouts: Sequence[Layout], matrices: Mapping[Key, Key], names_steps: bool, sizes: Sequence[int]
) -> SplitGraph:
    """`layouts` are the inputs' and then the refs'. `matrices` gives, for each sharded one, the first key it has."""
    for number, step in graph.numbered_steps():
        if step.is_a_cut or step.op.writes:
            raise ArgumentError(
                f"{step_text(number, step.op.name, step.out)}: a pipeline that reads a sharded tensor can have no "
                "write, and no size or branch that depends on values; do that in a second pipeline"
            )
    sized = SizedGraph(graph, layouts, sizes)
    splitter = _Splitter(sized, source_keys(graph), matrices, names_steps)
    for number, step in graph.live_steps():
        with naming(step_text(number, step.op.name, step.out)) if names_steps else nullcontext():
            for each in sized.add(number, step, expands=any(map(splitter.is_only_on_shards, step.arguments))):
                splitter.add(each)
    return splitter.finish(list(graph.outputs))


class _Splitter:
    def __init__(
        self, sized: SizedGraph, sources: Sequence[Key], matrices: Mapping[Key, Key], names_steps: bool
    ) -> None:
        self._names_steps = names_steps
        self._layouts = {key: sized.layout(key) for key in sources}
        self._spread = {key: Spread(first, 0) for key, first in matrices.items()}
        self._gathered: set[Key] = set()
        self._stages: list[list[Step] | Gather | TakeRows | OnShards] = []
        self._work = 0.0

    def is_only_on_shards(self, x: Argument) -> TypeGuard[Key]:
        return x in self._spread and x not in self._gathered

    def add(self, sized: SizedStep) -> None:
        step, call = sized.step, sized.call
        tensors = zip((*step.arguments, *step.out), (*call.inputs, *call.outputs), strict=True)
        self._layouts.update((x, layout) for x, layout in tensors if not isinstance(x, NUMBERS))
        if not isinstance(step.op, View):
            self._work += call.bytes + call.flops / _FLOPS_FOR_A_BYTE
        spread = {at: self._spread[x] for at, x in enumerate(step.arguments) if self.is_only_on_shards(x)}
        for position in sorted(spread, key=lambda position: -call.inputs[position].nbytes):
            if self._follow(sized, position, spread[position]):
                return
        for argument in step.arguments:
            self._gather(argument)
        if not self._stages or not isinstance(self._stages[-1], list):
            self._stages.append([])
        assert isinstance(self._stages[-1], list)
        self._stages[-1].append(step)

    def _follow(self, sized: SizedStep, position: int, x: Spread) -> bool:
        """Takes the step to where this operand's rows are, if it can."""
        step, call, op = sized.step, sized.call, sized.step.op
        if op is AS_FLOAT_BITS:  # A pipeline's JSON cannot name it.
            return False
        if cut := next((cut for cut in sized.cuts if cut.input_axes[position] == x.axis), None):
            self._spread.update(dict.fromkeys(step.out, self._continued(step, x, cut)))
        elif isinstance(call, MatmulCall):  # The rows are what it sums over.
            (a, b), (transpose_a, transpose_b) = call.inputs, (call.transpose_a, call.transpose_b)
            inner = max(0, a.rank - 1 - transpose_a), b.rank - 2 + transpose_b if b.rank > 1 else 0
            unrounded = replace(step, keywords={**step.keywords, "dtype": call.computed_in.name})
            self._stages.append(OnShards(self._continued(unrounded, x, Cut(0, inner)), step.out, "sum"))
        elif isinstance(call, TopKCall) and position == 0 and call.axes == (x.axis,):
            from_end = x.axis - call.inputs[0].rank
            axes = x.axis, *(broadcast_axis(mask.shape, from_end) for mask in call.inputs[1:])
            self._stages.append(OnShards(self._continued(step, x, Cut(x.axis, axes)), step.out, "topk"))
        elif isinstance(call, TakeCall) and position == 0 and not x.steps:
            self._gather(step.arguments[1])
            place = step_text(step.number or 0, op.name, step.out) if self._names_steps else None
            self._stages.append(TakeRows(x.matrix, step.arguments[1], step.out[0], call.fill, place))
        else:
            return False
        return True

    def _continued(self, step: Step, lead: Spread, cut: Cut) -> Spread:
        operands: list[PartOperand | bool | int | float] = []
        earlier: list[ShardStep] = []
        for x, axis in zip(step.arguments, cut.input_axes, strict=True):
            if isinstance(x, NUMBERS):
                operands.append(x)
            elif (own := self._spread.get(x)) and (own.matrix, own.axis) == (lead.matrix, axis):
                operands.append(PartOperand(x, axis, is_spread=True))
                earlier += own.steps
            else:
                self._gather(x)
                operands.append(PartOperand(x, axis, is_spread=False))
        return Spread(lead.matrix, cut.output_axis, (*dict.fromkeys(earlier), ShardStep(step, tuple(operands), cut)))

    def _gather(self, key: Argument) -> None:
        if self.is_only_on_shards(key):
            self._gathered.add(key)
            x = self._spread[key]
            self._stages.append(OnShards(x, (str(key),), "concat") if x.steps else Gather(x.matrix, key))

    def finish(self, outputs: list[str]) -> SplitGraph:
        for name in outputs:
            self._gather(name)
        needed: set[Argument] = set(outputs)
        stages: list[Stage] = []
        for stage in reversed(self._stages):
            if isinstance(stage, list):
                stages.append(OnFront(self._front_graph(stage, needed)))
                needed.update(x for step in stage for x in step.arguments)
                continue
            stages.append(stage)
            if isinstance(stage, OnShards):
                needed.update(x for each in stage.spread.steps for x in each.step.arguments)
            elif isinstance(stage, TakeRows):
                needed.add(stage.indices)
        return SplitGraph(tuple(stages[::-1]), self._layouts, self._work)

    def _front_graph(self, steps: list[Step], needed: set[Argument]) -> Graph:
        made = {name: None for step in steps for name in step.out}
        used = dict.fromkeys(x for step in steps for x in step.arguments)
        inputs = {x: self._type_of(x) for x in used if isinstance(x, str) and x not in made}
        outputs = {name: self._type_of(name) for name in made if name in needed}
        return Graph(inputs, tuple(x.name for x in used if isinstance(x, Ref)), tuple(steps), outputs)

    def _type_of(self, key: Key) -> TensorType:
        return TensorType(self._layouts[key].dtype, self._layouts[key].shape)
