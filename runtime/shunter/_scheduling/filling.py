"""A schedule over named sizes, for the values that one call gives them."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from shunter._layout import Layout, strided
from shunter._ops.base import Call
from shunter._scheduling import Node, Schedule, Value
from shunter._sizes import Values


class Filler:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._values = Values(sizes)
        self._layouts: dict[Layout, Layout] = {}
        self._calls: dict[Hashable, tuple[Call, tuple[object, ...]]] = {}

    def schedule(self, schedule: Schedule) -> Schedule:
        if not self._values.names:
            return schedule
        nodes, outputs = list(map(self.node, schedule.nodes)), tuple(map(self._value, schedule.outputs))
        return replace(schedule, nodes=nodes, outputs=outputs)

    def node(self, node: Node) -> Node:
        if not self._values.names:
            return node
        operands = tuple(map(self._value, node.operands))
        if node.signature not in self._calls:
            options = self._values.fill(node.options)
            self._calls[node.signature] = node.call.op.describe(tuple(x.layout for x in operands), options), options
        target, inputs = (operands[0], operands[1:]) if node.target else (None, operands)
        return Node(*self._calls[node.signature], inputs, node.outputs, node.backend, node.steps, target)

    def _value(self, x: Value) -> Value:
        if x.layout not in self._layouts:
            self._layouts[x.layout] = strided(x.layout.dtype, *self._values.fill((x.layout.shape, x.layout.strides)))
        return Value(x.buffer, self._layouts[x.layout], self._values.fill(x.offset))
