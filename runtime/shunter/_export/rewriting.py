"""Brings a schedule to the form that a program runs: calls that it can write, and outputs that lie densely."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

from shunter._ops.base import Call
from shunter._ops.elementwise import ASTYPE
from shunter._scheduling import Node, Schedule, Value
from shunter._scheduling.lowering import expansion


def rewritten(schedule: Schedule, claims: Callable[[Call], bool]) -> Schedule:
    """A call that is not claimed becomes the steps of its definition. Each output is the whole of its buffer."""
    schedule = _with_dense_outputs(schedule)
    buffers = count(schedule.buffer_count)

    def written(node: Node) -> Iterator[Node]:
        if claims(node.call):
            yield node
        else:
            for step in _steps(node, buffers):
                yield from written(step)

    nodes = [step for node in schedule.nodes for step in written(node)]
    return replace(schedule, buffer_count=next(buffers), nodes=nodes)


def _with_dense_outputs(schedule: Schedule) -> Schedule:
    """An output that is a view of a node's result is copied."""
    nodes, outputs, buffers = list(schedule.nodes), [], count(schedule.buffer_count)
    sizes = {x.buffer: x.layout.size for node in nodes for x in node.results}
    for x in schedule.outputs:
        if x.offset or not x.layout.is_dense or x.layout.size != sizes[x.buffer]:
            options = (x.layout.dtype,)
            nodes.append(Node(ASTYPE.describe((x.layout,), options), options, (x,), (next(buffers),), None, ()))
            outputs += nodes[-1].results
        else:
            outputs.append(x)
    return replace(schedule, buffer_count=next(buffers), nodes=nodes, outputs=tuple(outputs))


def _steps(node: Node, buffers: Iterator[int]) -> Iterator[Node]:
    """Of the node's definition, on the node's own inputs and result. `buffers` gives unused numbers."""
    steps = _with_dense_outputs(expansion(node.call))
    own = {x.buffer: Value(next(buffers), x.layout) for step in steps.nodes for x in step.results}
    own |= dict(enumerate(node.inputs)) | {steps.outputs[0].buffer: node.results[0]}

    def moved(x: Value) -> Value:
        return Value(own[x.buffer].buffer, x.layout, own[x.buffer].offset + x.offset)

    for step in steps.nodes:
        inputs, outputs = tuple(map(moved, step.inputs)), tuple(moved(x).buffer for x in step.results)
        yield replace(step, inputs=inputs, outputs=outputs, target=step.target and moved(step.target))
