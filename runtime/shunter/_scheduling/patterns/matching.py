"""What patterns ask about the nodes before one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shunter._dtypes import value_of
from shunter._layout import Layout
from shunter._scheduling import Value
from shunter._scheduling.fusion import Generated, Term, Unfused
from shunter._scheduling.terms import is_all_of, permuted, same_shape


class Nodes:
    """`producers` has those so far, as they are after rewriting. `last` is the one at which patterns are tried."""

    last: Unfused

    def __init__(self, nodes: Sequence[Unfused], outputs: Sequence[Value]) -> None:
        self.producers: dict[int, Unfused] = {}
        self.readers = defaultdict[int, int](int, {x.buffer: 1 for x in outputs})
        for node in nodes:
            for buffer in {x.buffer for x in node.inputs if isinstance(x, Value)}:
                self.readers[buffer] += 1

    def behind(self, x: Term, *ops: str) -> Unfused | None:
        """The node of one of these ops whose result x is a view of."""
        node = self.producers.get(x.buffer) if isinstance(x, Value) else None
        return node if node and node.call.op.name in ops and node.backend == self.last.backend else None

    def of(self, x: Term, *ops: str) -> Unfused | None:
        """The same, if x is all of that result, and the node works on floats of x's dtype."""
        node = self.behind(x, *ops)
        if not (node and isinstance(x, Value) and is_all_of(x, node.outputs[0]) and x.layout.dtype.kind == "f"):
            return None
        return node if all(each.layout.dtype == x.layout.dtype for each in node.inputs[-2:]) else None

    def exactly(self, x: Term, *ops: str) -> Unfused | None:
        """The same, if x has that result's shape too."""
        node = self.of(x, *ops)
        return node if node and same_shape(x.layout.shape, node.outputs[0].layout.shape) else None

    def is_read_once(self, node: Unfused) -> bool:
        return self.readers[node.outputs[0].buffer] == 1


def number_in(x: Term) -> float | None:
    return float(value_of(x.bits, x.layout.dtype).item()) if isinstance(x, Generated) and x.bits is not None else None


def both_orders(node: Unfused) -> Iterator[tuple[Term, Term]]:
    """Its two operands, and for an op that commutes the other way round too."""
    a, b = node.inputs
    yield a, b
    if node.call.op.name in ("add", "multiply"):
        yield b, a


def fills(x: Term, node: Unfused) -> bool:
    """Whether the operand has the result's shape and dtype."""
    result = node.outputs[0].layout
    return x.layout.dtype == result.dtype and same_shape(x.layout.shape, result.shape)


def scaled(node: Unfused) -> tuple[Value, float] | None:
    """For a product or a quotient with a number, the other operand and its factor."""
    for x, other in both_orders(node):
        if isinstance(x, Value) and (number := number_in(other)) and 1e-12 < abs(number) < 1e12 and fills(x, node):
            return x, number if node.call.op.name == "multiply" else 1 / number
    return None


def seen_alike(view: Value, result: Layout, operand: Value) -> Value | None:
    """An elementwise node's operand, seen as `view` sees its result."""
    if operand.layout == result:
        return Value(operand.buffer, view.layout, operand.offset + view.offset)
    own = list(zip(result.shape, result.strides, strict=True))
    axes: list[int] = []
    for size, stride in zip(view.layout.shape, view.layout.strides, strict=True):
        fitting = (at for at, axis in enumerate(own) if axis == (size, stride) or axis[0] == size == 1)
        axes.append(next((at for at in fitting if at not in axes), -1))
    return permuted(operand, axes) if view.offset == 0 and sorted(axes) == list(range(result.rank)) else None
