"""Rewrites a graph for the rows of many requests, if its ops show that no row affects another.

A value is shared if no input reaches it, and its steps stay as they are. Any other value has an axis along which the
request's rows lie, and in a batch that axis is longer. Or it is the same for all of the request's rows, as a filter of
shape (n,) is, and in a batch it gains a first axis for them.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shunter._dtypes import Shape
from shunter._errors import ShunterError
from shunter._graph import MOST_STEPS, Argument, Graph, Step
from shunter._graph.axes import SizedGraph, SizedStep, cut_along, keywords_for_part
from shunter._graph.builder import GraphBuilder
from shunter._graph.types import TensorType
from shunter._layout import Layout, dense
from shunter._ops import OPS
from shunter._ops.along_axis import AxesCall
from shunter._ops.base import Call, Cut, Op, with_size
from shunter._ops.elementwise import ElementwiseCall
from shunter._ops.gathering import GatherCall, TakeCall
from shunter._ops.layers import ATTENTION, NormCall
from shunter._ops.matmul import MatmulCall
from shunter._ops.quantized import QuantizedCall
from shunter._ops.views import AS_FLOAT_BITS, INDEX, Slice, Span, View, ViewCall
from shunter._ops.windows import CONVOLVE
from shunter._sizes import named

_ROWS = named("rows")
# These broadcast their operands against each other, from the last axis.
_BROADCASTING = ElementwiseCall | AxesCall | GatherCall


class _NotStackableError(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _NotStackableError


class Placed(NamedTuple):
    """A value of one request, and its axis of rows."""

    layout: Layout
    axis: int | None

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.layout.shape[self.axis]

    def shape_in_batch(self, rows: int) -> Shape:
        shape = self.layout.shape
        return (rows, *shape) if self.axis is None else with_size(shape, self.axis, rows)


class _Rewritten(NamedTuple):
    """A step of the graph for many requests. Two that are equal compute the same."""

    op: Op
    keywords: tuple[tuple[str, Any], ...]
    out: tuple[str, ...]
    backend: str | None


@dataclass(frozen=True, slots=True)
class Stacking:
    """How one request's tensors go into a batch and come out of it."""

    rows: int
    inputs: Mapping[str, Placed]
    outputs: Mapping[str, Placed]
    steps: tuple[_Rewritten, ...]

    @property
    def signature(self) -> Hashable:
        """Requests to one graph can share a batch if this is equal."""
        return self.steps, tuple((x.layout.dtype, x.shape_in_batch(-1)) for x in self.inputs.values())

    def graph(self, refs: Mapping[str, Layout]) -> Graph:
        builder = GraphBuilder(lambda name: TensorType(refs[name].dtype, refs[name].shape))
        for name, x in self.inputs.items():
            builder.add_input(name, {"dtype": x.layout.dtype, "shape": x.shape_in_batch(_ROWS)})
        for step in self.steps:
            builder.add_step(step.op, dict(step.keywords), step.out, step.backend)
        return builder.finish(list(self.outputs))


def stacking_of(graph: Graph, sources: Sequence[Layout], sizes: Sequence[int]) -> Stacking | None:
    """None unless rows are independent, and meet shared weights in a product. `sources` are inputs and then refs."""
    if any(step.is_a_cut or step.op.writes for step in graph.steps):
        return None
    for placed in _ways_to_find_rows(sources[: len(graph.inputs)]):
        with suppress(_NotStackableError, ShunterError):
            return _Rewriter(graph, SizedGraph(graph, sources, sizes), placed).stacking()
    return None


def _ways_to_find_rows(inputs: Sequence[Layout]) -> list[tuple[Placed, ...]]:
    """Queries may be rows, or else columns. A vector may have an entry for each of them, or else be for all."""
    ways = []
    for matrix_axis in (0, 1):
        placed = tuple(Placed(x, None if x.rank < 2 else matrix_axis if x.rank == 2 else 0) for x in inputs)
        rows = max((x.rows for x in placed if x.axis is not None), default=None)
        ways += [tuple(Placed(x.layout, 0) if x.layout.shape == (rows,) else x for x in placed), placed]
    return list(dict.fromkeys(ways))


class _Operand(NamedTuple):
    """As a rewritten step takes it: one request's part, with rows along `axis` unless it is shared."""

    argument: Argument
    layout: Layout
    axis: int | None


class _Rewriter:
    def __init__(self, graph: Graph, sized: SizedGraph, inputs: Sequence[Placed]) -> None:
        self._graph, self._sized = graph, sized
        self._own: dict[Argument, Placed] = dict(zip(graph.inputs, inputs, strict=True))
        self._steps: list[_Rewritten] = []
        self._meets_weights = False

    def stacking(self) -> Stacking:
        graph, own = self._graph, self._own
        rows = max((x.rows for x in own.values()), default=1)
        _require(all(x.layout.size and x.rows in (1, rows) for x in own.values()))
        for number, step in graph.live_steps():
            for each in self._sized.add(number, step, expands=any(x in own for x in step.reads)):
                self._add(each)
        _require(self._meets_weights and own.keys() >= graph.outputs.keys() and len(self._steps) <= MOST_STEPS)
        inputs, outputs = ({name: own[name] for name in names} for names in (graph.inputs, graph.outputs))
        return Stacking(rows, inputs, outputs, tuple(self._steps))

    def _add(self, sized: SizedStep) -> None:
        step, call = sized.step, sized.call
        placed = [self._own[x] for x in step.reads if x in self._own]
        if not placed:
            self._emit(step.op, step.keywords, step.out, step.backend)
            return
        _require(call.outputs[0].size and _gains_from_a_batch(step, call, self._own))
        self._meets_weights |= isinstance(call, MatmulCall | QuantizedCall)

        axis = None
        if all(x.axis is None for x in placed):
            self._add_with_a_first_axis(step, call)
        elif cut := self._add_along(step, self._aligned(step, call), call.outputs[0].shape):
            axis = cut.output_axis
        else:  # A view may drop the axis of a single row.
            _require(placed[0].axis == 0 and placed[0].rows == 1 and _only_reshapes(call))
            self._add_with_a_first_axis(step, call)
        self._own.update((name, Placed(x, axis)) for name, x in zip(step.out, call.outputs, strict=True))

    def _add_along(self, step: Step, operands: Sequence[_Operand], shape: Shape) -> Cut | None:
        """Adds the step if its op has a cut along the operands' rows. `shape` is that of one request's results."""
        op, (arguments, layouts, axes) = step.op, zip(*operands, strict=True)
        options = op.settle(step.options)
        if cut := cut_along(op, layouts, options, axes):
            _require(op.result_layouts(layouts, options)[0].shape == shape)
            names = op.operand_names(len(operands), step.options)
            keywords = keywords_for_part(step, cut, _ROWS) | dict(zip(names, arguments, strict=True))
            self._emit(op, keywords, step.out, step.backend)
        return cut

    def _aligned(self, step: Step, call: Call) -> list[_Operand]:
        """Where some operands have an axis of rows. One that lacks it gets it where they have theirs."""
        placed = [self._own.get(x) if isinstance(x, str) else None for x in step.arguments]
        from_end = next(x.axis - x.layout.rank for x in placed if x and x.axis is not None)
        operands = []
        for argument, layout, x in zip(step.arguments, call.inputs, placed, strict=True):
            if x and x.axis is None:
                shape = (1,) * (-from_end - layout.rank) + layout.shape
                _require(isinstance(call, _BROADCASTING) and shape[from_end] == 1)
                operands.append(self._seen_as(step, argument, shape, len(shape) + from_end))
            else:
                operands.append(_Operand(argument, layout, x.axis if x else None))
        return operands

    def _add_with_a_first_axis(self, step: Step, call: Call) -> None:
        """Where no operand has an axis of rows. The step is written for operands that have gained a first one."""
        shape = 1, *call.outputs[0].shape
        if _only_reshapes(call):
            keywords = {"x": step.arguments[0], "shape": (_ROWS, *shape[1:])}
            self._emit(OPS["reshape"], keywords, step.out, step.backend)
            return
        rank = max(x.rank for x in call.inputs) if isinstance(call, _BROADCASTING) else 0
        operands = [
            self._seen_as(step, x, (1,) * (1 + max(0, rank - layout.rank)) + layout.shape, 0)
            if isinstance(x, str) and x in self._own
            else _Operand(x, layout, None)
            for x, layout in zip(step.arguments, call.inputs, strict=True)
        ]
        if isinstance(call, MatmulCall) and operands[0].axis is None:
            # `weights @ vector` is `vector @ weights.T`.
            _require(call.inputs[1].rank == 1)
            operands.reverse()
            changed: dict[str, Any] = {"transpose_a": False, "transpose_b": not call.transpose_a}
        else:
            changed = _options_after_a_first_axis(step, call, is_shared=operands[0].axis is None)
        keywords = {**step.keywords, **changed}
        cut = self._add_along(replace(step, keywords=keywords, options=step.op.bind((), keywords)[1]), operands, shape)
        _require(cut and cut.output_axis == 0)

    def _seen_as(self, step: Step, x: Argument, shape: Shape, axis: int) -> _Operand:
        """A value that has gained a first axis, with that axis moved to where `shape` has a 1 for it."""
        own, others = self._own[x].layout, (*shape[:axis], *shape[axis + 1 :])
        if others != own.shape:
            x = self._emit_view(step, "reshape", x=x, shape=(_ROWS, *others))
        if axis:
            x = self._emit_view(step, "moveaxis", x=x, source=0, destination=axis)
        return _Operand(x, dense(own.dtype, shape), axis)

    def _emit_view(self, step: Step, op: str, **keywords: Any) -> str:
        name = self._sized.unused_name("aligned")
        self._emit(OPS[op], keywords, (name,), step.backend)
        return name

    def _emit(self, op: Op, keywords: Mapping[str, Any], out: tuple[str, ...], backend: str | None) -> None:
        pairs = tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in keywords.items())
        self._steps.append(_Rewritten(op, pairs, out, backend))


def _gains_from_a_batch(step: Step, call: Call, own: Mapping[Argument, Placed]) -> bool:
    """A batch saves reading weights again. These steps are bound by arithmetic, and would only add sizes to plan."""
    if isinstance(call, MatmulCall):
        return any(x not in own and layout.rank <= 2 for x, layout in zip(step.arguments, call.inputs, strict=True))
    return step.op not in (ATTENTION, CONVOLVE)


def _only_reshapes(call: Call) -> bool:
    if not (isinstance(call, ViewCall) and isinstance(call.op, View)):
        return False
    (x,) = call.inputs
    seen = call.op.view(x, call.options)
    return bool(seen and seen[0].is_dense and (seen[0].size, seen[0].dtype) == (x.size, x.dtype))


def _options_after_a_first_axis(step: Step, call: Call, is_shared: bool) -> dict[str, Any]:
    """Those that have to change for the step to do what it did. `is_shared` is about its first operand."""
    if isinstance(call, AxesCall):
        _require(not is_shared)
        axes = tuple(axis + 1 for axis in call.axes)
        return {"axis": axes[0] if len(axes) == 1 else axes}
    if isinstance(call, TakeCall | GatherCall):
        return {} if is_shared else {"axis": call.axis + 1}
    if isinstance(call, MatmulCall):
        return {"transpose_a": call.transpose_a and call.inputs[0].rank > 1}
    if isinstance(call, ViewCall) and step.op is INDEX:
        return {"index": (Span(), *call.options[0])}
    if isinstance(call, ViewCall) and isinstance(step.op, Slice):
        return {"axis": step.op.axis_of(call.inputs[0], call.options[0]) + 1}
    _require(isinstance(call, ElementwiseCall | NormCall | QuantizedCall) or step.op is AS_FLOAT_BITS)
    return {}
