"""From a graph to a schedule. On the way, dead steps are dropped, views become strides, constants are folded, and a
repeated computation is done once. Writes stay in program order.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, FLOAT64, Array, DType, Shape, bits_of, value_of
from shunter._errors import LimitError, ShunterError
from shunter._graph import Argument, Graph, Literal, Ref, Step, step_text
from shunter._graph.aliasing import written_names
from shunter._layout import Layout, dense, strided
from shunter._ops import OPS
from shunter._ops.along_axis import TOPK
from shunter._ops.base import Call, Op
from shunter._ops.composite import Composite, Ops, Placeholder
from shunter._ops.definitions import DEFINITIONS
from shunter._ops.elementwise import ASTYPE, Elementwise
from shunter._ops.fused import MAP, PRODUCT_MAPS, GroupCall
from shunter._ops.gathering import IndexedCall
from shunter._ops.matmul import MATMUL
from shunter._ops.movement import Arange, Full, FullCall
from shunter._ops.numbers import is_number, number_array, number_dtype, number_dtypes, number_type
from shunter._ops.views import View
from shunter._scheduling import Node, Schedule, Value
from shunter._scheduling.axis_orders import (
    Moved,
    along_a_products_axis,
    in_a_products_order,
    in_a_products_shape,
    with_channels_last,
)
from shunter._scheduling.fusion import Generated, Term, Unfused, fuse
from shunter._sizes import Size, Values, fixed, sizes_in

# Runs an op on constants, given settled options.
Evaluate = Callable[[Op, Sequence[Array | np.generic], tuple[Any, ...]], Sequence[Array]]
Origin = tuple[int, str | None]  # a step's number and its selector
_LARGEST_FOLDED_BYTES = 1 << 16  # unless the operands are larger still
_MOST_FOLDED_BYTES = 4 << 20  # in all, beside twice the graph's own constants
_LARGEST_COMPARED_BYTES = 1 << 10
_OVER_IMAGES = {"conv", "conv_transpose", "max_pool", "avg_pool"}
_IN_EVERY_LAYER = {"erf", "tanh", "sigmoid", "mean", "sum", "softmax", "layer_norm", "rms_norm"}  # one, that is


def schedule(
    graph: Graph,
    layouts: Sequence[Layout],
    sizes: Mapping[str, int] | None,
    evaluate: Evaluate,
    resident: range = range(0),
) -> Schedule:
    """`layouts` are the inputs' and then the refs'. Without `sizes`, the names stay names, and a Case must be open.

    What is computed from the `resident` buffers alone may be kept.
    """
    lowering, values = _Lowering(len(layouts), evaluate), None if sizes is None else Values(sizes)
    sources: list[str | Ref] = [*graph.inputs, *map(Ref, graph.refs)]
    lowering.terms |= {name: Value(buffer, layouts[buffer]) for buffer, name in enumerate(sources)}
    lowering.written = written_names(graph)
    lowering.has_images = any(step.op.name in _OVER_IMAGES for step in graph.steps)
    lowering.has_topk = any(step.op.name == TOPK.name for step in graph.steps)
    for number, step in graph.live_steps():
        try:
            lowering.add(number, step.with_sizes(values) if values else step)
        except ShunterError as error:
            raise type(error)(f"{step_text(number, step.op.name, step.out)}: {error}") from None
    outputs = tuple(map(lowering.output, graph.outputs))
    if not lowering.written:
        lowering.recognize_layers(outputs)
    return lowering.finish(outputs, resident)


def expansion(call: Call) -> Schedule:
    """The steps of a call's definition, for a backend that has no kernel for it.

    The first buffers are the call's inputs. It has no constants. Its one output has the shape and dtype of the call's,
    but may be any view of a buffer that a node fills.
    """
    lowering, origin = _Lowering(len(call.inputs), None), (-1, None)
    ops = Ops(partial(lowering.apply, origin))
    core, inputs = call.core, [Value(buffer, layout) for buffer, layout in enumerate(call.inputs)]
    operands = (Placeholder(ops, x) for x in inputs[: len(core.inputs)])
    result = DEFINITIONS[type(core.op)](ops, core, *operands).astype(core.outputs[0].dtype)
    steps = lowering.finish((lowering.result(cast(Term, result.value), origin),))
    if not isinstance(call, GroupCall):
        return steps
    read, options = (*steps.outputs, *inputs[len(core.inputs) :]), (call.label, call.shape, call.program)
    last = Node(MAP.describe(tuple(x.layout for x in read), options), options, read, (steps.buffer_count,), None, ())
    return Schedule(steps.buffer_count + 1, {}, [*steps.nodes, last], tuple(last.results))


class _Lowering:
    """Without `evaluate`, nothing is folded."""

    def __init__(self, sources: int, evaluate: Evaluate | None) -> None:
        self.buffers = itertools.count(sources)
        self.terms: dict[str | Ref, Term] = {}
        self.constants: dict[int, Array] = {}
        self.nodes: list[Unfused] = []
        self.written: Container[Argument] = ()  # the names of the tensors that a step changes, and of their views
        self.has_images = self.has_topk = False
        self._products: dict[int, Value] = {}  # by buffer: their results, and those of elementwise ops on them
        self._sources, self._evaluate = sources, evaluate
        self._writes = Counter[int]()  # so far, by memory
        self._private: set[int] = set()  # buffers that will be written, and so stand for one tensor only
        self._known: dict[Hashable, list[Term]] = {}
        self._unclaimed: set[int] = set()  # buffers that nodes fill, and that are no output yet
        self._repeated: set[int] = set()  # buffers with a view that may show an element twice
        self._masks: dict[int, Value] = {}  # for a buffer of floats, the dense bools that it was converted from
        self._origins: dict[str, Origin] = {}
        self._described: dict[Hashable, Call] = {}  # a model repeats its layers
        self._foldable_bytes = _MOST_FOLDED_BYTES

    def add(self, number: int, step: Step) -> None:
        origin, op, first_new = (number, step.backend), step.op, len(self.nodes)
        arguments: list[Any] = [x if is_number(x) else self._term(x) for x in step.arguments]
        options, is_written = op.settle(step.options), any(name in self.written for name in step.out)
        if isinstance(op, View) and is_written:
            arguments, options = _exact_for(op, arguments[0], options)
        if (
            op is ASTYPE
            and not is_written
            and step.arguments[0] not in self.written
            and _is_a_copy(arguments[0], options)
        ):
            results: Sequence[Any] = arguments
        else:
            results = self.apply(origin, op, arguments, options)
        if isinstance(op, Composite):  # Its function may return an operand, or a view of one, which may change later.
            pairs = zip(step.arguments, arguments, strict=True)
            if _buffer_of(results[0]) in {
                x.buffer for name, x in pairs if name in self.written and isinstance(x, Value)
            }:
                results = [self._copy(results[0], origin)]
        if is_written and not (isinstance(op, View) and _buffer_of(results[0]) == _buffer_of(arguments[0]) != -1):
            results = [self._own(x, self.nodes[first_new:], origin) for x in results]
        self.terms |= zip(step.out, results, strict=True)
        self._origins |= dict.fromkeys(step.out, origin)

    def apply(self, origin: Origin, op: Op, arguments: Sequence[Any], options: tuple[Any, ...]) -> Sequence[Term]:
        """The arguments are terms and numbers."""
        if op.name == "pow" and self._is_a_squared_score(*arguments):
            op, arguments = OPS["multiply"], [arguments[0]] * 2
        operands = self._operands(op, arguments)
        if isinstance(op, Composite):
            return cast(list[Term], op.expand(Ops(partial(self.apply, origin)), operands, options))
        if isinstance(op, View):
            return [self._view(op, operands[0], options, origin)]
        if isinstance(op, Full | Arange):
            return [_generated(op.describe((), options))]
        if op.writes:
            self._write(op, operands, options, origin)
            return []
        if not isinstance(op, Elementwise) and not self._are_constant(operands):
            operands = [self._stored(x, origin) for x in operands]
        if op is MATMUL:
            operands[0] = self._as_a_mask(operands[0], operands[1].layout.dtype)
        if not (moved := self._moved(op, operands, options)):
            return self._compute(op, operands, options, origin)
        return [moved.restored(cast(Value, x)) for x in self._compute(op, moved.operands, moved.options, origin)]

    def _is_a_squared_score(self, base: Any, exponent: Any) -> bool:
        """A product gives the same bits as this power, and a search can bound it for negative scores too."""
        is_a_score = self.has_topk and isinstance(base, Value) and base.buffer in self._products
        return is_a_score and base.layout.dtype == FLOAT32 and type(exponent) in (int, float) and exponent == 2

    def _moved(self, op: Op, operands: Sequence[Term], options: tuple[Any, ...]) -> Moved | None:
        if self.written or not (self.has_images or self._products) or self._are_constant(operands):
            return None
        if self.has_images and (moved := with_channels_last(op, operands, options, self._products)):
            return moved
        if op is TOPK:
            moved = along_a_products_axis(operands, options, self._products)
        elif isinstance(op, Elementwise):
            moved = in_a_products_shape(operands, options, self._products)
        else:
            return None
        return moved or (in_a_products_order(op, operands, options, self._products) if self.has_topk else None)

    def recognize_layers(self, outputs: Sequence[Value]) -> None:
        """Replaces the last node of each pattern by nodes that fill its buffer, and drops what is no longer read."""
        if _IN_EVERY_LAYER.isdisjoint(node.call.op.name for node in self.nodes):
            return
        from shunter._scheduling.patterns import PATTERNS
        from shunter._scheduling.patterns.matching import Nodes

        old, nodes = self.nodes, Nodes(self.nodes, outputs)
        self.nodes, self._known, self._products, self.has_images = [], {}, {}, False
        for node in old:
            nodes.last, first_new, ops = node, len(self.nodes), Ops(partial(self.apply, (node.step, node.backend)))
            found = (pattern(nodes, ops, node) for pattern in PATTERNS.get(node.call.op.name, ()))
            if (result := next((x for x in found if x is not None), None)) is None:
                self.nodes.append(node)
            else:
                if self.nodes[first_new:][-1:] and self.nodes[-1].outputs == (result.value,):
                    self._known.popitem()  # Its buffer changes.
                else:
                    self._copy(result.value, (node.step, node.backend))
                self.nodes[-1] = replace(self.nodes[-1], outputs=(Value(node.outputs[0].buffer, result.value.layout),))
            nodes.producers |= {x.buffer: each for each in self.nodes[first_new:] for x in each.outputs}
        needed, kept = {x.buffer for x in outputs}, []
        for node in reversed(self.nodes):
            if isinstance(node.call, IndexedCall) or any(x.buffer in needed for x in node.outputs):
                needed.update(map(_buffer_of, node.inputs))
                kept.append(node)
        self.nodes = kept[::-1]

    def _as_a_mask(self, x: Term, dtype: DType) -> Term:
        """The bools that a factor was converted from, if any. They are fewer bytes, and a sparse mask is quick."""
        if self.written or x.layout.dtype != dtype or not (isinstance(x, Value) and x.buffer in self._masks):
            return x
        strides = tuple(stride // dtype.itemsize for stride in x.layout.strides)
        mask = self._masks[x.buffer]
        return Value(mask.buffer, strided(BOOL, x.layout.shape, strides), mask.offset + x.offset // dtype.itemsize)

    def output(self, name: str) -> Value:
        return self.result(self.terms[name], self._origins.get(name, (-1, None)))

    def result(self, x: Term, origin: Origin) -> Value:
        """A copy, unless a node fills its buffer for it alone: no write may reach one result through another tensor."""
        if not isinstance(x, Value) or x.buffer not in self._unclaimed or x.buffer in self._repeated:
            x = self._copy(x, origin)
        self._unclaimed.discard(x.buffer)
        return x

    def finish(self, outputs: tuple[Value, ...], resident: range = range(0)) -> Schedule:
        used = {_buffer_of(x) for node in self.nodes for x in (*node.inputs, node.target) if x} | {
            *map(_buffer_of, outputs)
        }
        unused = self._masks.keys() - used
        nodes = fuse(
            [x for x in self.nodes if not (x.outputs and x.outputs[0].buffer in unused)],
            outputs,
            self._memory_of,
            resident,
        )
        read = {x.buffer for node in nodes for x in node.inputs}
        constants = {buffer: array for buffer, array in self.constants.items() if buffer in read}
        return Schedule(next(self.buffers), constants, nodes, outputs)

    def _memory_of(self, buffer: int) -> int:
        """A caller may give views of one tensor for any of the sources."""
        return 0 if buffer < self._sources else buffer

    def _own(self, x: Term, new_nodes: Sequence[Unfused], origin: Origin) -> Value:
        """In a dense buffer that no other tensor has, as an eager op's result is."""
        own = next((each for node in new_nodes for each in node.outputs if each == x), None) or self._copy(x, origin)
        self._private.add(own.buffer)
        return own

    def _write(self, op: Op, operands: Sequence[Term], options: tuple[Any, ...], origin: Origin) -> None:
        target, *given = operands
        assert isinstance(target, Value)
        if given == [target]:  # as `x[i] += y` ends
            return
        memory, inputs = self._memory_of(target.buffer), [self._stored(x, origin) for x in given]
        # What is read must not change on the way.
        inputs = [self._copy(x, origin) if self._memory_of(x.buffer) == memory else x for x in inputs]
        call = op.describe(tuple(x.layout for x in (target, *inputs)), options)
        self.nodes.append(Unfused(call, options, tuple(inputs), (), *origin, target))
        self._writes[memory] += 1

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

    def _view(self, op: View, x: Term, options: tuple[Any, ...], origin: Origin) -> Term:
        while (seen := op.view(x.layout, options)) is None:
            is_folded = self._are_constant([x]) and x.layout.nbytes <= self._foldable_bytes
            self._foldable_bytes -= x.layout.nbytes if is_folded else 0
            x = self._constant(self._array(x).copy()) if is_folded else self._copy(x, origin)
        if op.repeats and isinstance(x, Value):
            self._repeated.add(x.buffer)
        return x._replace(layout=seen[0], offset=x.offset + seen[1])

    def _stored(self, x: Term, origin: Origin) -> Value:
        """For an op that cannot generate its operand."""
        if isinstance(x, Value):
            return x
        if x.bits is None:
            return cast(Value, self._compute(ASTYPE, [x], (x.layout.dtype,), origin)[0])
        if not self._evaluate:
            return self._copy(x._replace(layout=dense(x.layout.dtype, ())), origin)._replace(layout=x.layout)
        self.constants[buffer := next(self.buffers)] = np.array(value_of(x.bits, x.layout.dtype))
        return Value(buffer, x.layout)

    def _copy(self, x: Term, origin: Origin) -> Value:
        options = (x.layout.dtype,)
        return self._emit(ASTYPE.describe((x.layout,), options), [x], options, origin)[0]

    def _compute(self, op: Op, operands: list[Term], options: tuple[Any, ...], origin: Origin) -> list[Term]:
        versions = tuple(self._writes[self._memory_of(x.buffer)] for x in operands if isinstance(x, Value))
        key = op, tuple(operands), options, origin[1], versions
        if key not in self._known or not self._private.isdisjoint(map(_buffer_of, self._known[key])):
            alike = op, tuple(x.layout for x in operands), options
            call = self._described.get(alike) or self._described.setdefault(alike, op.describe(*alike[1:]))
            if folded := self._folded(call, operands, options):
                self._known[key] = folded
            else:
                stored = operands if isinstance(op, Elementwise) else [self._stored(x, origin) for x in operands]
                self._known[key] = [*self._emit(call, stored, options, origin)]
        return self._known[key]

    def _emit(self, call: Call, operands: Sequence[Term], options: tuple[Any, ...], origin: Origin) -> list[Value]:
        outputs = [Value(next(self.buffers), layout) for layout in call.outputs]
        self.nodes.append(Unfused(call, options, tuple(operands), tuple(outputs), *origin))
        self._unclaimed.update(x.buffer for x in outputs)
        follows_one = isinstance(call.op, Elementwise) and any(self._products.get(_buffer_of(x)) == x for x in operands)
        if follows_one or call.op in PRODUCT_MAPS:
            self._products[outputs[0].buffer] = outputs[0]
        gives_floats = call.op is ASTYPE and call.outputs[0].dtype in (FLOAT32, FLOAT64)
        if gives_floats and isinstance(x := operands[0], Value) and x.layout == dense(BOOL, x.layout.shape):
            self._masks[outputs[0].buffer] = x
        return outputs

    def _are_constant(self, operands: Sequence[Term]) -> bool:
        are_known = (x.buffer in self.constants if isinstance(x, Value) else x.bits is not None for x in operands)
        return (
            bool(self._evaluate)
            and all(are_known)
            and not _has_sizes([(x.layout.shape, x.layout.strides, x.offset) for x in operands])
        )

    def _folded(self, call: Call, operands: list[Term], options: tuple[Any, ...]) -> list[Term] | None:
        if not self._evaluate:
            return None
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


def _buffer_of(x: Term) -> int:
    return x.buffer if isinstance(x, Value) else -1


def _is_a_copy(x: object, options: tuple[Any, ...]) -> bool:
    """Whether astype would give what is there already."""
    return isinstance(x, Value) and x.layout == dense(options[0], x.layout.shape)


def _exact_for(op: View, x: Term, options: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
    """For a write it matters whether a reshape copies. If names cannot show that it does not, this call's sizes do."""
    if op.view(x.layout, options):
        return [x], options
    shape, strides, wanted = (tuple(map(fixed, sizes)) for sizes in (x.layout.shape, x.layout.strides, *options))
    return [x._replace(layout=strided(x.layout.dtype, shape, strides))], (wanted,)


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
