"""From a graph to a schedule. On the way, dead steps are dropped, views become strides, constants are folded, and a
repeated computation is done once.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from shunter._dtypes import Array, DType, Shape, bits_of, value_of
from shunter._errors import LimitError, ShunterError
from shunter._graph import Graph, Literal, Ref, Step, step_text
from shunter._layout import Layout, dense, strided
from shunter._ops import OPS
from shunter._ops.base import Call, Op
from shunter._ops.composite import Composite
from shunter._ops.elementwise import Elementwise
from shunter._ops.movement import Arange, Full, FullCall
from shunter._ops.numbers import is_number, number_array, number_dtype, number_dtypes, number_type
from shunter._ops.views import View
from shunter._scheduling import Schedule, Value
from shunter._scheduling.fusion import Generated, Term, Unfused, fuse
from shunter._sizes import Size, Values, sizes_in

# Runs an op on constants, given settled options.
Evaluate = Callable[[Op, Sequence[Array | np.generic], tuple[Any, ...]], Sequence[Array]]
_LARGEST_FOLDED_BYTES = 1 << 16  # unless the operands are larger still
_MOST_FOLDED_BYTES = 4 << 20  # in all, beside twice the graph's own constants
_LARGEST_COMPARED_BYTES = 1 << 10


def schedule(graph: Graph, layouts: Sequence[Layout], sizes: Mapping[str, int] | None, evaluate: Evaluate) -> Schedule:
    """`layouts` are the inputs' and then the refs'. Without `sizes`, the names stay names, and a Case must be open."""
    lowering, values = _Lowering(len(layouts), evaluate), None if sizes is None else Values(sizes)
    sources: list[str | Ref] = [*graph.inputs, *map(Ref, graph.refs)]
    lowering.terms |= {name: Value(buffer, layouts[buffer]) for buffer, name in enumerate(sources)}
    for number, step in graph.live_steps():
        try:
            lowering.add(number, step.with_sizes(values) if values else step)
        except ShunterError as error:
            raise type(error)(f"{step_text(number, step.op.name, step.out)}: {error}") from None
    outputs = tuple(map(lowering.output, graph.outputs))
    nodes = fuse(lowering.nodes, outputs)
    read = {x.buffer for node in nodes for x in node.inputs}
    constants = {buffer: array for buffer, array in lowering.constants.items() if buffer in read}
    return Schedule(next(lowering.buffers), constants, nodes, outputs)


class _Lowering:
    def __init__(self, sources: int, evaluate: Evaluate) -> None:
        self.buffers = itertools.count(sources)
        self.terms: dict[str | Ref, Term] = {}
        self.constants: dict[int, Array] = {}
        self.nodes: list[Unfused] = []
        self._evaluate = evaluate
        self._known: dict[Hashable, list[Term]] = {}
        self._unclaimed: set[int] = set()  # buffers that nodes fill, and that are no output yet
        self._repeated: set[int] = set()  # buffers with a view that may show an element twice
        self._origins: dict[str, tuple[int, str | None]] = {}
        self._described: dict[Hashable, Call] = {}  # a model repeats its layers
        self._foldable_bytes = _MOST_FOLDED_BYTES

    def add(self, number: int, step: Step) -> None:
        origin = number, step.backend
        arguments = [x if is_number(x) else self._term(x) for x in step.arguments]
        self.terms |= zip(step.out, self._apply(origin, step.op, arguments, step.op.settle(step.options)), strict=True)
        self._origins |= dict.fromkeys(step.out, origin)

    def _apply(
        self, origin: tuple[int, str | None], op: Op, arguments: Sequence[Any], options: tuple[Any, ...]
    ) -> Sequence[Term]:
        """The arguments are terms and numbers."""
        operands = self._operands(op, arguments)
        if isinstance(op, Composite):
            return [cast(Term, op.expand(partial(self._apply, origin), operands, options))]
        if isinstance(op, View):
            return [self._view(op, operands[0], options, origin)]
        if isinstance(op, Full | Arange):
            return [_generated(op.describe((), options))]
        if not isinstance(op, Elementwise) and not self._are_constant(operands):
            operands = [self._stored(x, origin) for x in operands]
        return self._compute(op, operands, options, origin)

    def output(self, name: str) -> Value:
        """A copy, unless a node fills its buffer for it alone: no write may reach one result through another tensor."""
        x = self.terms[name]
        if not isinstance(x, Value) or x.buffer not in self._unclaimed or x.buffer in self._repeated:
            x = self._copy(x, self._origins.get(name, (-1, None)))
        self._unclaimed.discard(x.buffer)
        return x

    def _operands(self, op: Op, terms: Sequence[Any]) -> list[Term]:
        types: list[Any] = [number_type(x) if is_number(x) else x.layout.dtype for x in terms]
        return [self._number(op, x, number_dtypes(op, *types)[at]) if is_number(x) else x for at, x in enumerate(terms)]

    def _term(self, x: Any) -> Term:
        if not isinstance(x, Literal):
            return self.terms[x]
        if id(x.array) not in self._known:
            self._foldable_bytes += 2 * x.array.nbytes
        return self._constant(x.array)

    def _number(self, op: Op, number: float, dtype: DType) -> Term:
        if isinstance(number, Size):
            return _filled(number_dtype(op, number, dtype), (), number)
        return self._constant(number_array(op, number, dtype))

    def _constant(self, array: Array) -> Term:
        if array.size == 1:
            return Generated(strided(array.dtype, array.shape, (0,) * array.ndim), 0, bits_of(array.flat[0]))
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _LARGEST_COMPARED_BYTES else id(array)
        if key not in self._known:
            self.constants[buffer := next(self.buffers)] = array
            self._known[key] = [Value(buffer, dense(array.dtype, array.shape))]
        return self._known[key][0]

    def _view(self, op: View, x: Term, options: tuple[Any, ...], origin: tuple[int, str | None]) -> Term:
        while (seen := op.view(x.layout, options)) is None:
            is_folded = self._are_constant([x]) and x.layout.nbytes <= self._foldable_bytes
            self._foldable_bytes -= x.layout.nbytes if is_folded else 0
            x = self._constant(self._array(x).copy()) if is_folded else self._copy(x, origin)
        if op.repeats and isinstance(x, Value):
            self._repeated.add(x.buffer)
        return x._replace(layout=seen[0], offset=x.offset + seen[1])

    def _stored(self, x: Term, origin: tuple[int, str | None]) -> Term:
        """For an op that cannot generate its operand."""
        if isinstance(x, Value):
            return x
        if x.bits is None:
            return self._compute(OPS["astype"], [x], (x.layout.dtype,), origin)[0]
        self.constants[buffer := next(self.buffers)] = np.array(value_of(x.bits, x.layout.dtype))
        return Value(buffer, x.layout)

    def _copy(self, x: Term, origin: tuple[int, str | None]) -> Value:
        options = (x.layout.dtype,)
        return self._emit(OPS["astype"].describe((x.layout,), options), [x], options, origin)[0]

    def _compute(
        self, op: Op, operands: list[Term], options: tuple[Any, ...], origin: tuple[int, str | None]
    ) -> list[Term]:
        key = op, tuple(operands), options, origin[1]
        if key not in self._known:
            alike = op, tuple(x.layout for x in operands), options
            call = self._described.get(alike) or self._described.setdefault(alike, op.describe(*alike[1:]))
            if folded := self._folded(call, operands, options):
                self._known[key] = folded
            else:
                stored = operands if isinstance(op, Elementwise) else [self._stored(x, origin) for x in operands]
                self._known[key] = [*self._emit(call, stored, options, origin)]
        return self._known[key]

    def _emit(
        self, call: Call, operands: list[Term], options: tuple[Any, ...], origin: tuple[int, str | None]
    ) -> list[Value]:
        outputs = [Value(next(self.buffers), layout) for layout in call.outputs]
        self.nodes.append(Unfused(call, options, tuple(operands), tuple(outputs), *origin))
        self._unclaimed.update(x.buffer for x in outputs)
        return outputs

    def _are_constant(self, operands: Sequence[Term]) -> bool:
        are_known = (x.buffer in self.constants if isinstance(x, Value) else x.bits is not None for x in operands)
        return all(are_known) and not _has_sizes([(x.layout.shape, x.layout.strides, x.offset) for x in operands])

    def _folded(self, call: Call, operands: list[Term], options: tuple[Any, ...]) -> list[Term] | None:
        out = call.outputs[0]
        scalars = [
            value_of(x.bits, x.layout.dtype) for x in operands if isinstance(x, Generated) and x.bits is not None
        ]
        if isinstance(call.op, Elementwise) and out.size != 0 and len(scalars) == len(operands):
            return [_filled(out.dtype, out.shape, self._evaluate(call.op, scalars, options)[0].flat[0])]
        if not self._are_constant(operands) or _has_sizes(options):
            return None
        held = sum(self.constants[x.buffer].nbytes for x in operands if isinstance(x, Value))
        made = sum(x.nbytes for x in call.outputs)
        if call.bytes > 2 * held + _LARGEST_FOLDED_BYTES or made > self._foldable_bytes:
            return None
        try:
            results = self._evaluate(call.op, list(map(self._array, operands)), options)
        except LimitError:  # A plan frees values as it goes, so it may fit where folding does not.
            self._foldable_bytes = 0
            return None
        self._foldable_bytes -= made
        return [self._constant(array) for array in results]

    def _array(self, x: Term) -> Array:
        if isinstance(x, Generated):
            assert x.bits is not None
            return np.broadcast_to(value_of(x.bits, x.layout.dtype), x.layout.shape)
        if not x.layout.size:
            return np.empty(x.layout.shape, x.layout.dtype)
        return np.ndarray(x.layout.shape, x.layout.dtype, self.constants[x.buffer], x.offset, x.layout.strides)


def _has_sizes(value: Any) -> bool:
    return next(sizes_in(value), None) is not None


def _generated(call: Call) -> Generated:
    (out,) = call.outputs
    return _filled(out.dtype, out.shape, call.value) if isinstance(call, FullCall) else Generated(out, 0, None)


def _filled(dtype: DType, shape: Shape, value: np.generic | Size) -> Generated:
    """A size is a count that starts there, and never moves."""
    layout = strided(dtype, shape, (0,) * len(shape))
    return (
        Generated(layout, value * dtype.itemsize, None)
        if isinstance(value, Size)
        else Generated(layout, 0, bits_of(value))
    )
