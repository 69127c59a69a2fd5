"""Takes out of a schedule what it computes from resident tensors alone, so that it can be kept between runs."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shunter._layout import Layout, extent, strided
from shunter._scheduling import Node, Schedule, Value
from shunter._sizes import sizes_in

_LEAST_WORK_BYTES = 128 << 10  # less is computed about as quickly as it is looked up
_MOST_NODES = 64
_MOST_GROWTH = 4  # times the size of its sources
_ALWAYS_SMALL_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Recipe:
    """How one derived value is computed."""

    result: Value
    nodes: Sequence[Node]
    sources: tuple[int, ...]  # the buffers of the resident tensors that they read
    digests: Mapping[int, bytes]  # of the constants that they read

    @cached_property
    def key(self) -> Hashable:
        """Equal for the same computation in any schedule."""
        buffers = dict.fromkeys(x.buffer for node in self.nodes for x in node.places)
        names = {buffer: self.digests.get(buffer, number) for number, buffer in enumerate(buffers)}
        calls = tuple(
            (node.call.op, node.options, node.backend, *((names[x.buffer], x.layout, x.offset) for x in node.places))
            for node in self.nodes
        )
        return frozenset([(calls, names[self.result.buffer])])  # which remembers its hash


def split_derived(schedule: Schedule, resident: range) -> tuple[Schedule, list[Recipe]]:
    """For a schedule that writes none of the `resident` buffers. No output is kept, since the caller may write it."""
    written = {node.target.buffer for node in schedule.nodes if node.target}
    # For each buffer that depends on nothing else, the positions of the nodes that lead to it.
    ancestors: dict[int, frozenset[int]] = dict.fromkeys([*resident, *schedule.constants], frozenset())
    for position, node in enumerate(schedule.nodes):
        if all(x.buffer in ancestors for x in node.inputs) and not node.target and not _has_named_sizes(node):
            own = frozenset([position]).union(*(ancestors[x.buffer] for x in node.inputs))
            if len(own) <= _MOST_NODES and written.isdisjoint(node.outputs):
                ancestors |= dict.fromkeys(node.outputs, own)

    outputs = {x.buffer for x in schedule.outputs}
    needed, nodes, recipes = set(outputs), list[Node](), list[Recipe]()
    for node in reversed(schedule.nodes):
        if node.outputs and node.outputs[0] in ancestors and outputs.isdisjoint(node.outputs):
            steps = [schedule.nodes[position] for position in sorted(ancestors[node.outputs[0]])]
            wanted = [x for x in node.results if x.buffer in needed]
            if all(_is_worth_keeping(x, steps, resident) for x in wanted):
                recipes += (_recipe(x, steps, resident, schedule) for x in wanted)
                continue
        nodes.append(node)
        needed.update(x.buffer for x in node.operands)
    if not recipes:
        return schedule, []
    recipes.reverse()
    return replace(schedule, nodes=nodes[::-1], derived=tuple(x.result.buffer for x in recipes)), recipes


def _has_named_sizes(node: Node) -> bool:
    places = [(x.layout.shape, x.layout.strides, x.offset) for x in node.places]
    return next(sizes_in([places, node.options]), None) is not None


def _is_worth_keeping(result: Value, nodes: Sequence[Node], resident: range) -> bool:
    read = {x.buffer: x.layout.nbytes for node in nodes for x in node.inputs if x.buffer in resident}
    is_small = 0 < result.layout.nbytes <= max(_MOST_GROWTH * sum(read.values()), _ALWAYS_SMALL_BYTES)
    return bool(read) and is_small and sum(node.call.bytes for node in nodes) >= _LEAST_WORK_BYTES


def _recipe(result: Value, nodes: Sequence[Node], resident: range, schedule: Schedule) -> Recipe:
    read = dict.fromkeys(x.buffer for node in nodes for x in node.inputs)
    digests = {x: hashlib.sha256(schedule.constants[x].tobytes()).digest() for x in read if x in schedule.constants}
    return Recipe(result, nodes, tuple(buffer for buffer in read if buffer in resident), digests)


def for_rows(recipe: Recipe, source: Layout, count: int) -> Recipe | None:
    """For `count` rows of its one dense source. None unless each row of the result comes of that row alone."""
    length, nodes = source.shape[0], []
    row_bytes = {recipe.sources[0]: source.strides[0]}  # of each buffer that has the source's rows

    def has_the_rows(x: Value) -> bool:
        layout, size = x.layout, row_bytes[x.buffer]
        low, high = extent(strided(layout.dtype, layout.shape[1:], layout.strides[1:]))
        return (layout.shape[0], layout.strides[0]) == (length, size) and 0 <= x.offset + low < x.offset + high <= size

    def resized(x: Value) -> Value:
        return x._replace(layout=strided(x.layout.dtype, (count, *x.layout.shape[1:]), x.layout.strides))

    for node in recipe.nodes:
        if row_bytes.keys().isdisjoint(x.buffer for x in node.inputs):
            nodes.append(node)
            continue
        op = node.call.op
        if not (cut := next((cut for cut in op.cuts(node.call) if cut.output_axis == 0), None)):
            return None
        for x, axis in zip(node.inputs, cut.input_axes, strict=True):
            if not (axis == 0 and has_the_rows(x) if x.buffer in row_bytes else axis is None):
                return None
        inputs = tuple(resized(x) if x.buffer in row_bytes else x for x in node.inputs)
        options = op.options_for_part(node.options, cut, count)
        call = op.describe(tuple(x.layout for x in inputs), options)
        nodes.append(replace(node, call=call, options=options, inputs=inputs))
        row_bytes |= {x.buffer: x.layout.nbytes // length for x in node.results}
    result = next(x for x in nodes[-1].results if x.buffer == recipe.result.buffer)
    return replace(recipe, result=result, nodes=nodes)
