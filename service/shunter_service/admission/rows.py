"""Proves that a graph treats each row of a request apart, and rewrites it for the rows of many requests.

A value is shared if no input reaches it. Any other has an axis along which the request's rows lie, or none if it is the
same for all of them, as a filter of shape (n,) is. In the rewritten graph each such value has the rows on a first axis.
A step that could let one row see another, or that has no rule here, means that the graph is not batched.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shunter import ShunterError
from shunter._dtypes import Shape
from shunter._graph import MOST_STEPS, Argument, Graph, Literal, Ref, Step
from shunter._graph.builder import GraphBuilder
from shunter._graph.types import TensorType
from shunter._layout import Layout, dense
from shunter._ops import OPS
from shunter._ops.along_axis import ArgReduction, AxesCall, Reduction
from shunter._ops.base import Call, Op
from shunter._ops.elementwise import Elementwise
from shunter._ops.gathering import TakeCall
from shunter._ops.matmul import MatmulCall
from shunter._ops.numbers import NUMBERS, number_dtypes
from shunter._ops.quantized import QUANTIZED_MATMUL, quantized_take
from shunter._ops.views import INDEX, Span, View
from shunter._sizes import Values

_ROWS = "rows"


class _MixesRowsError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Placed:
    """A value of one request, and its axis of rows."""

    layout: Layout
    axis: int | None

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.layout.shape[self.axis]

    @property
    def row_shape(self) -> Shape:
        return _without(self.layout.shape, self.axis)


@dataclass(frozen=True, slots=True)
class Rewritten:
    """A step of the graph for many requests. Two that are equal compute the same."""

    op: Op
    keywords: tuple[tuple[str, Any], ...]
    out: tuple[str, ...]
    backend: str | None


@dataclass(frozen=True, slots=True)
class RowForm:
    """How one request's tensors go into a batch and come out of it."""

    rows: int
    inputs: tuple[Placed, ...]
    outputs: tuple[Placed, ...]
    steps: tuple[Rewritten, ...]

    @property
    def signature(self) -> Hashable:
        """Requests to one graph can share a batch if this is equal."""
        return self.steps, tuple((x.layout.dtype, x.row_shape) for x in self.inputs)

    def graph(self, source: Graph, ref_type: Callable[[str], TensorType]) -> Graph:
        builder = GraphBuilder(ref_type)
        for name, x in zip(source.inputs, self.inputs, strict=True):
            builder.add_input(name, {"dtype": x.layout.dtype, "shape": [_ROWS, *x.row_shape]})
        for step in self.steps:
            builder.add_step(step.op, dict(step.keywords), step.out, step.backend)
        return builder.finish(list(source.outputs))


def row_form(
    graph: Graph, inputs: Sequence[Layout], refs: Sequence[Layout], sizes: Sequence[int] = ()
) -> RowForm | None:
    """None unless rows are independent and meet shared weights in a matmul. Queries may be rows, or else columns."""
    for matrix_axis in (0, 1):
        placed = tuple(Placed(x, None if x.rank < 2 else matrix_axis if x.rank == 2 else 0) for x in inputs)
        with suppress(_MixesRowsError, ShunterError):
            return _Rewriter(graph, placed, refs, sizes).form()
    return None


def _require(holds: object) -> None:
    if not holds:
        raise _MixesRowsError


def _without(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else shape[:axis] + shape[axis + 1 :]


def _moved(axis: int, row_axis: int | None) -> int:
    """Where an axis is once the rows are in front."""
    _require(axis != row_axis)
    return axis + (row_axis is None or axis < row_axis)


class _Rewriter:
    def __init__(self, graph: Graph, inputs: tuple[Placed, ...], refs: Sequence[Layout], sizes: Sequence[int]) -> None:
        self._graph, self._inputs = graph, inputs
        self._sizes = Values(graph.sizes_in_call([x.layout.shape for x in inputs], sizes))
        self._own = dict(zip(graph.inputs, inputs, strict=True))
        self._layouts: dict[Argument, Layout] = {name: x.layout for name, x in self._own.items()}
        self._layouts |= zip(map(Ref, graph.refs), refs, strict=True)
        self._names = {*graph.inputs, *(name for step in graph.steps for name in step.out)}
        self._steps: list[Rewritten] = []
        self._meets_weights = False

    def form(self) -> RowForm:
        rows = max((x.rows for x in self._inputs), default=1)
        _require(all(x.layout.size and x.rows in (1, rows) for x in self._inputs))
        _require(not any(step.is_a_cut or step.op.writes for step in self._graph.steps))
        for step in self._graph.steps:
            self._add(step.with_sizes(self._sizes))
        _require(len(self._steps) <= MOST_STEPS)
        _require(self._meets_weights and self._own.keys() >= self._graph.outputs.keys())
        return RowForm(rows, self._inputs, tuple(self._own[name] for name in self._graph.outputs), tuple(self._steps))

    def _add(self, step: Step) -> None:
        op, operands, options = step.op, self._operands(step), step.op.settle(step.options)
        keywords = dict(step.keywords)
        call = None if isinstance(op, View) else op.describe(operands, options)
        results = call.outputs if call else op.result_layouts(operands, options)
        self._layouts |= zip(step.out, results, strict=True)
        if any(x in self._own for x in step.arguments):
            _require(results[0].size)
            if call:
                axis = self._rewrite_call(step, call, keywords)
            else:
                op, axis = self._rewrite_view(step, options, results[0], keywords)
            self._own |= {name: Placed(x, axis) for name, x in zip(step.out, results, strict=True)}
        self._emit(op, keywords, step.out, step.backend)

    def _operands(self, step: Step) -> tuple[Layout, ...]:
        known = [x if isinstance(x, NUMBERS) else self._layout(x) for x in step.arguments]
        types: list[Any] = [x.dtype if isinstance(x, Layout) else type(x) for x in known]
        return tuple(
            x if isinstance(x, Layout) else dense(number_dtypes(step.op, *types)[position], ())
            for position, x in enumerate(known)
        )

    def _layout(self, x: Argument) -> Layout:
        return dense(x.array.dtype, x.array.shape) if isinstance(x, Literal) else self._layouts[x]

    def _emit(self, op: Op, keywords: dict[str, Any], out: tuple[str, ...], backend: str | None) -> None:
        pairs = tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in keywords.items())
        self._steps.append(Rewritten(op, pairs, out, backend))

    def _placed(self, x: Argument) -> Placed | None:
        return self._own.get(x) if isinstance(x, str) else None

    def _rewrite_call(self, step: Step, call: Call, keywords: dict[str, Any]) -> int | None:
        """Changes the keywords, and gives the results' axis of rows."""
        op, placed = step.op, [self._placed(x) for x in step.arguments]
        if isinstance(op, Elementwise):
            return self._align(step, call, call.outputs[0].rank, keywords)
        if isinstance(call, MatmulCall):
            return self._rewrite_matmul(step, call, keywords)
        if isinstance(call, TakeCall) and placed[0] is None and placed[1]:
            _require(call.axis == 0)
            return placed[1].axis
        if placed[0] is None:
            raise _MixesRowsError
        rank = call.inputs[0].rank
        if op is quantized_take:
            _require(not any(placed[1:]))
            return placed[0].axis
        if op.name in ("layer_norm", "rms_norm") or op is QUANTIZED_MATMUL:
            _require(not any(placed[1:]) and placed[0].axis != rank - 1)
            self._meets_weights |= op is QUANTIZED_MATMUL
            return placed[0].axis
        if not isinstance(call, AxesCall):
            raise _MixesRowsError
        row_axis, axes = self._align(step, call, rank, keywords), call.axes
        moved = tuple(_moved(axis, row_axis) for axis in axes)
        takes_several = isinstance(op, Reduction) and not isinstance(op, ArgReduction)
        _require(moved if takes_several else len(moved) == 1)
        keywords["axis"] = moved if takes_several else moved[0]
        if row_axis is None or call.outputs[0].rank == rank:
            return row_axis
        return row_axis - sum(axis < row_axis for axis in axes)

    def _align(self, step: Step, call: Call, rank: int, keywords: dict[str, Any]) -> int | None:
        """For operands that are broadcast to `rank` axes: all rows must meet on one, where the others have size 1."""
        placed = [self._placed(x) for x in step.arguments]
        row_axes = {x.axis + rank - x.layout.rank for x in placed if x and x.axis is not None}
        _require(len(row_axes) <= 1)
        axis = row_axes.pop() if row_axes else None
        names = step.op.operand_names(len(placed), step.options)
        for name, x, layout in zip(names, placed, call.inputs, strict=True):
            padded = (1,) * (rank - layout.rank) + layout.shape
            _require(axis is None or padded[axis] == 1 or (x and x.axis is not None))
            row_shape = _without(padded, axis)
            if x and x.row_shape != row_shape:
                keywords[name] = self._reshaped(keywords[name], (-1, *row_shape), step.backend)
            elif not x and axis is not None and axis > rank - layout.rank:
                keywords[name] = self._reshaped(keywords[name], row_shape, step.backend)
        return axis

    def _reshaped(self, x: Argument, shape: Shape, backend: str | None) -> str:
        name = f"aligned{len(self._steps)}"
        while name in self._names:
            name += "_"
        self._emit(OPS["reshape"], {"x": x, "shape": shape}, (name,), backend)
        return name

    def _rewrite_matmul(self, step: Step, call: MatmulCall, keywords: dict[str, Any]) -> int | None:
        (a, b), (transpose_a, transpose_b) = map(self._placed, step.arguments), (call.transpose_a, call.transpose_b)
        x, weights = a or b, call.inputs[1 if a else 0]
        assert x
        _require(not (a and b) and weights.rank <= 2)
        rank, is_transposed = x.layout.rank, transpose_a if a else not transpose_b
        summed_axis = rank - 2 if is_transposed and rank > 1 else rank - 1
        _require(x.axis != summed_axis)
        self._meets_weights = True
        keywords.pop("transpose_a", None)
        keywords["transpose_b"] = transpose_b if a else not transpose_a
        if b:
            keywords["a"], keywords["b"] = keywords["b"], keywords["a"]
        if len(x.row_shape) == 1:
            return None if x.axis is None else 0 if a else call.outputs[0].rank - 1
        _require(a and not transpose_a)
        return x.axis

    def _rewrite_view(
        self, step: Step, options: tuple[Any, ...], result: Layout, keywords: dict[str, Any]
    ) -> tuple[Op, int | None]:
        x, op = self._placed(step.arguments[0]), step.op
        assert x
        if op.name == "slice":
            keywords["axis"] = _moved(op.axis_of(x.layout, options[0]), x.axis)
            return op, x.axis
        if op is INDEX:
            parts = list(INDEX.spelled_out(x.layout, options[0]))
            axis: int | None = None
            if x.axis is not None:
                place = [at for at, part in enumerate(parts) if part is not None][x.axis]
                _require(parts.pop(place) == Span())
                axis = sum(part is None or isinstance(part, Span) for part in parts[:place])
            keywords["index"] = (Span(), *parts)
            return op, axis
        if op.name == "transpose":
            _require(result.rank == 2 and x.axis is not None and options[0] in (None, (1, 0)))
            axis = int(not x.axis)
        else:
            _require(op.name == "reshape" and not x.axis)
            axis = 0 if x.axis == 0 and result.shape[:1] == (x.rows,) else None
            _require(axis == 0 or x.rows == 1)
        keywords.pop("axes", None)
        keywords["shape"] = (-1, *_without(result.shape, axis))
        return OPS["reshape"], axis
