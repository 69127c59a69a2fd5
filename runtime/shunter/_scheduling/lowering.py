"""From a graph to a schedule. On the way, dead steps are dropped, views become strides, constants are folded, and a
repeated computation is done once.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from shunter._dtypes import Array, bits_of, value_of
from shunter._errors import ShunterError
from shunter._graph import Argument, Graph, Literal, Ref, Step, step_text
from shunter._graph.assumptions import check_assumptions
from shunter._graph.sizes import filled_in, find_sizes
from shunter._layout import Layout, dense, strided
from shunter._ops import OPS
from shunter._ops.base import Call, Op
from shunter._ops.elementwise import Elementwise
from shunter._ops.movement import Arange, Full
from shunter._ops.numbers import NUMBERS, number_array, number_dtypes
from shunter._ops.views import View
from shunter._scheduling import Schedule, Value
from shunter._scheduling.fusion import Generated, Term, Unfused, fuse

# Runs an op on constants, given settled options.
Evaluate = Callable[[Op, Sequence[Array], tuple[Any, ...]], Sequence[Array]]
_LARGEST_FOLDED_BYTES = 1 << 16  # unless the operands are larger still
_LARGEST_COMPARED_BYTES = 1 << 10


def schedule(graph: Graph, layouts: Sequence[Layout], evaluate: Evaluate) -> Schedule:
    """`layouts` are the inputs' and then the refs'."""
    sizes = find_sizes(graph.inputs, [layout.shape for layout in layouts[: len(graph.inputs)]])
    check_assumptions(graph, layouts, sizes)
    lowering = _Lowering(len(layouts), evaluate)
    sources: list[str | Ref] = [*graph.inputs, *map(Ref, graph.refs)]
    lowering.terms |= {name: Value(buffer, layouts[buffer]) for buffer, name in enumerate(sources)}
    for number, step in graph.live_steps():
        try:
            lowering.add(number, step, step.op.settle(filled_in(step.options, sizes)))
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
        self._origins: dict[str, tuple[int, str | None]] = {}

    def add(self, number: int, step: Step, options: tuple[Any, ...]) -> None:
        op, operands, origin = step.op, self._operands(step.op, step.arguments), (number, step.backend)
        if isinstance(op, View):
            results = [self._view(op, operands[0], options, origin)]
        elif isinstance(op, Full | Arange):
            results = [_generated(op.describe((), options))]
        else:
            if not isinstance(op, Elementwise) and not self._are_constant(operands):
                operands = [self._stored(x, origin) for x in operands]
            results = self._compute(op, operands, options, origin)
        self.terms |= zip(step.out, results, strict=True)
        self._origins |= dict.fromkeys(step.out, origin)

    def output(self, name: str) -> Value:
        """A copy, unless a node fills its buffer for it alone: no write may reach one result through another tensor."""
        x = self.terms[name]
        if not isinstance(x, Value) or x.buffer not in self._unclaimed:
            x = self._copy(x, self._origins.get(name, (-1, None)))
        self._unclaimed.discard(x.buffer)
        return x

    def _operands(self, op: Op, arguments: Sequence[Argument]) -> list[Term]:
        terms = [
            x if isinstance(x, NUMBERS) else self._constant(x.array) if isinstance(x, Literal) else self.terms[x]
            for x in arguments
        ]
        types: list[Any] = [type(x) if isinstance(x, NUMBERS) else x.layout.dtype for x in terms]
        return [
            self._constant(number_array(op, x, number_dtypes(op, *types)[position])) if isinstance(x, NUMBERS) else x
            for position, x in enumerate(terms)
        ]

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
            x = self._constant(self._array(x).copy()) if self._are_constant([x]) else self._copy(x, origin)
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
            call = op.describe(tuple(x.layout for x in operands), options)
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
        return all(x.buffer in self.constants if isinstance(x, Value) else x.bits is not None for x in operands)

    def _folded(self, call: Call, operands: list[Term], options: tuple[Any, ...]) -> list[Term] | None:
        if not self._are_constant(operands):
            return None
        out = call.outputs[0]
        if isinstance(call.op, Elementwise) and out.size and all(isinstance(x, Generated) for x in operands):
            (scalar,) = self._evaluate(call.op, [self._array(x).flat[0] for x in operands], options)
            return [Generated(strided(out.dtype, out.shape, (0,) * out.rank), 0, bits_of(scalar.flat[0]))]
        held = sum(self.constants[x.buffer].nbytes for x in operands if isinstance(x, Value))
        if call.bytes > 2 * held + _LARGEST_FOLDED_BYTES:
            return None
        return [self._constant(array) for array in self._evaluate(call.op, list(map(self._array, operands)), options)]

    def _array(self, x: Term) -> Array:
        if isinstance(x, Generated):
            assert x.bits is not None
            return np.broadcast_to(value_of(x.bits, x.layout.dtype), x.layout.shape)
        if not x.layout.size:
            return np.empty(x.layout.shape, x.layout.dtype)
        return np.ndarray(x.layout.shape, x.layout.dtype, self.constants[x.buffer], x.offset, x.layout.strides)


def _generated(call: Call) -> Generated:
    (out,) = call.outputs
    if isinstance(call.op, Arange):
        return Generated(out, 0, None)
    return Generated(strided(out.dtype, out.shape, (0,) * out.rank), 0, bits_of(call.details["value"]))
