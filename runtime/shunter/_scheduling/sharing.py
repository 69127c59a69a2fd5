"""One node as several parts, for as many devices, and a concat of their results."""

from collections.abc import Iterator, Sequence

from shunter._layout import strided
from shunter._ops.base import Cut
from shunter._ops.movement import CONCAT
from shunter._scheduling import Node, Value


def in_parts(node: Node, cut: Cut, sizes: Sequence[int], buffers: Iterator[int]) -> list[Node]:
    """`sizes` are along the cut, and `buffers` gives unused numbers."""
    op, parts, start = node.call.op, [], 0
    for size in sizes:
        inputs = tuple(_part(x, axis, start, size) for x, axis in zip(node.inputs, cut.input_axes, strict=True))
        options = op.options_for_part(node.options, cut, size)
        call = op.describe(tuple(x.layout for x in inputs), options)
        parts.append(Node(call, options, inputs, (next(buffers),), node.backend, node.steps))
        start += size
    results, options = tuple(part.results[0] for part in parts), (cut.output_axis,)
    concat = CONCAT.describe(tuple(x.layout for x in results), options)
    return [*parts, Node(concat, options, results, node.outputs, node.backend, node.steps)]


def _part(x: Value, axis: int | None, start: int, size: int) -> Value:
    if axis is None:
        return x
    shape, strides = x.layout.shape, x.layout.strides
    layout = strided(x.layout.dtype, (*shape[:axis], size, *shape[axis + 1 :]), strides)
    return Value(x.buffer, layout, x.offset + start * strides[axis])
