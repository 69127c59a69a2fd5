"""Fusion: which ops run as one group. A value stays inside a group only if nothing outside it needs that value."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from shunter._dtypes import INT64, DType, Shape
from shunter._layout import Layout, broadcast_strides, strided
from shunter._ops.along_axis import Reduction, TopKCall
from shunter._ops.base import CONSTANT, CONVERT, COUNT, Call, Instruction, Op, Program
from shunter._ops.elementwise import ElementwiseCall
from shunter._ops.fused import MAP, MAP_FOLD, MATMUL_TOPK, PRODUCT_MAPS, last_two_swapped
from shunter._ops.matmul import MATMUL
from shunter._scheduling import Node, Value
from shunter._sizes import is_certain, same

_MOST_REGISTERS = 240  # the block interpreter has 256
_MOST_KEPT_WAITING = 4  # results of other kernels, which stay in memory until the group runs
LARGEST_K = 1024  # beyond, the shortlists would be as large as a block of scores
_MOST_IN_A_LABEL = 8
_SHORT_SUM = 512


class Generated(NamedTuple):
    """Values that are never stored: a constant's bits, or with None the places of a dense vector's elements."""

    layout: Layout
    offset: int
    bits: int | None


Term: TypeAlias = Value | Generated


@dataclass(frozen=True, slots=True, eq=False)
class Unfused:
    """One op. Only an elementwise one has generated operands."""

    call: Call
    options: tuple[Any, ...]
    inputs: tuple[Term, ...]
    outputs: tuple[Value, ...]
    step: int
    backend: str | None
    target: Value | None = None


@dataclass(slots=True, eq=False)
class _Group:
    """Up to a product, such as a matmul or a convolution, elementwise ops, and a last op of another kind."""

    shape: Shape
    backend: str | None
    position: int  # of its last op, which is where all of it runs
    last: Unfused | None = None
    elementwise: list[Unfused] = field(default_factory=list)  # from the last to the first
    matmul: Unfused | None = None
    registers: int = 0
    waiting: set[int] = field(default_factory=set)
    products: list[Unfused] = field(default_factory=list)  # that only its elementwise ops read


def fuse(
    nodes: Sequence[Unfused], outputs: Sequence[Value], memory_of: Callable[[int], int], resident: range
) -> list[Node]:
    """`memory_of` is equal for buffers that may share memory. What comes of `resident` ones may be kept."""
    readers: defaultdict[int, list[tuple[Unfused | None, Term]]] = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            if isinstance(x, Value):
                readers[x.buffer].append((node, x))
    for x in (*outputs, *(node.target for node in nodes if node.target)):
        readers[x.buffer].append((None, x))
    group_of: dict[Unfused, _Group] = {}
    deadlines, derived = _next_writes(nodes, memory_of), _derived_from(resident, nodes)

    def sole_reader(node: Unfused) -> _Group | None:
        """The group that reads the node's result, if no other does, and it reads it just as it is."""
        result = node.outputs[0]
        found = {group_of[reader] if reader and x == result else None for reader, x in readers[result.buffer]}
        group = found.pop() if len(found) == 1 else None
        if not group or group.position > deadlines[node]:
            return None
        if (len(group.shape), group.backend) != (result.layout.rank, node.backend):
            return None
        return group if all(map(same, group.shape, result.layout.shape)) else None

    lone = {
        node.outputs[0]: node
        for node in nodes
        if _is_plain_product(node) and len(readers[node.outputs[0].buffer]) == 1 and node not in derived
    }
    groups, stored = [], {x.buffer for node in nodes if not _registers_for(node) for x in node.outputs}
    for position, node in reversed(list(enumerate(nodes))):
        registers = _registers_for(node)
        is_elementwise = registers > 0
        group = sole_reader(node) if is_elementwise else None
        waiting = stored.intersection(x.buffer for x in node.inputs if isinstance(x, Value))
        read = [lone[x] for x in node.inputs if isinstance(x, Value) and x in lone] if is_elementwise else []
        if group and read and _takes_a_short_product(group):
            group = None  # This op goes with its own product, as a bias does in a residual block's shortcut.
        if not (group and _has_room(group, registers, waiting) and _takes_elementwise(group)):
            shape = (node.call.outputs if is_elementwise else node.call.inputs)[0].shape
            groups.append(group := _Group(shape, node.backend, position, None if is_elementwise else node))
        if is_elementwise:
            group.elementwise.append(node)
            group.registers += registers
            group.waiting |= waiting
            group.products += read
        group_of[node] = group

    products = defaultdict(list)
    for node in nodes:
        group = sole_reader(node) if _is_plain_product(node) else None
        # A product that can be kept stays apart from ops that cannot.
        if group and not group.last and (node not in derived or group.elementwise[0] in derived):
            products[group].append(node)
    for group, (node, *others) in products.items():
        # Of two products, neither is made to wait for the other: they may run on two devices at once.
        if not others and group.elementwise[0].call.outputs[0].dtype == node.call.computed_in:
            group.matmul, group_of[node].last = node, None

    for source in groups:
        matmul = source.matmul or (source.last if source.last and _is_plain_product(source.last) else None)
        scores = source.elementwise[0] if source.matmul else matmul
        group = sole_reader(scores) if scores else None
        if matmul and scores and group and group.last and _can_search(matmul, scores, group.last):
            if any(group.position > deadlines[node] for node in (matmul, *source.elementwise)):
                continue
            group.matmul, group.elementwise = matmul, source.elementwise
            source.matmul, source.elementwise, source.last = None, [], None
    return [_node(group) for group in reversed(groups) if group.last or group.elementwise]


def _registers_for(node: Unfused) -> int:
    """At most: two for each operand, and one for each instruction. 0 if it cannot be part of a program."""
    if not isinstance(node.call, ElementwiseCall) or node.target:
        return 0
    return 2 * len(node.inputs) + max(len(node.call.instructions), 2 + len(node.inputs))


def _next_writes(nodes: Sequence[Unfused], memory_of: Callable[[int], int]) -> dict[Unfused, int]:
    """For each node, the position of the next write to what it reads. It cannot be put off past that."""
    deadlines, writes = {}, dict[int, int]()
    for position, node in reversed(list(enumerate(nodes))):
        read = (memory_of(x.buffer) for x in node.inputs if isinstance(x, Value)) if writes else ()
        deadlines[node] = min((writes[memory] for memory in read if memory in writes), default=len(nodes))
        if node.target:
            writes[memory_of(node.target.buffer)] = position
    return deadlines


def _derived_from(resident: range, nodes: Sequence[Unfused]) -> set[Unfused]:
    known, derived = set(resident), set()
    for node in nodes:
        if (read := {x.buffer for x in node.inputs if isinstance(x, Value)}) and read <= known:
            known.update(x.buffer for x in node.outputs)
            derived.add(node)
    return derived


def _has_room(group: _Group, registers: int, waiting: set[int]) -> bool:
    return group.registers + registers <= _MOST_REGISTERS and len(group.waiting | waiting) <= _MOST_KEPT_WAITING


def _takes_elementwise(group: _Group) -> bool:
    return not group.last or (type(group.last.call.op) is Reduction and all(size > 0 for size in group.shape))


def _takes_a_short_product(group: _Group) -> bool:
    """Whether it can fuse with one whose sums are so short that another pass over the result would add much."""
    if group.last or len(group.products) != 1:
        return False
    call, result = group.products[0].call, group.elementwise[0].call.outputs[0]
    fits = result.dtype == call.computed_in and result.shape == call.outputs[0].shape
    return fits and is_certain(call.inputs[0].shape[-1] <= _SHORT_SUM)


def _is_plain_product(node: Unfused) -> bool:
    call = node.call
    return call.op in PRODUCT_MAPS and call.outputs[0].dtype == call.computed_in and bool(call.flops)


def _can_search(matmul: Unfused, scores: Unfused, topk: Unfused) -> bool:
    if matmul.call.op is not MATMUL or not isinstance(topk.call, TopKCall) or topk.inputs[0] != scores.outputs[0]:
        return False
    rank, (axis,) = scores.call.outputs[0].rank, topk.call.axes
    along_a_matrix = axis == rank - 1 or all(x.rank == 2 for x in matmul.call.inputs)
    return along_a_matrix and bool(0 < topk.call.k <= LARGEST_K)


def _node(group: _Group) -> Node:
    members = [node for node in (group.matmul, *group.elementwise[::-1], group.last) if node]
    final, names = members[-1], [node.call.op.name for node in members]
    label = "+".join(names if len(names) <= _MOST_IN_A_LABEL else [*names[:3], f"{len(names) - 4} more", names[-1]])

    def node(op: Op, inputs: Sequence[Term], options: tuple[Any, ...]) -> Node:
        values = tuple(x for x in inputs if isinstance(x, Value))
        call = final.call if op is final.call.op else op.describe(tuple(x.layout for x in values), options)
        steps = tuple(dict.fromkeys(member.step for member in members if member.step >= 0))
        return Node(call, options, values, tuple(x.buffer for x in final.outputs), group.backend, steps, final.target)

    if len(members) == 1 and all(isinstance(x, Value) for x in final.inputs):
        return node(final.call.op, final.inputs, final.options)
    if not group.matmul:
        operands, program = _program(group, swapped=False)
        if group.last:
            return node(MAP_FOLD, operands, (label, group.shape, program, final.call.op.name, final.options))
        return node(MAP, operands, (label, group.shape, program))

    factors = group.matmul.inputs
    transposed = isinstance(final.call, TopKCall) and final.call.axes != (len(group.shape) - 1,)
    (_, *operands), program = _program(group, transposed)
    if not isinstance(final.call, TopKCall):
        fused = PRODUCT_MAPS[group.matmul.call.op]
        return node(fused, [*factors, *operands], (label, program, len(factors), group.matmul.options))
    transpose_a, transpose_b, dtype = group.matmul.options
    if transposed or factors[1].layout.rank == 1:
        # The best are sought among the rows of a, which are the columns of the transposed product.
        factors, transpose_a, transpose_b = factors[::-1], not transpose_b, not transpose_a
    masks = [_as_seen(mask, group.shape, transposed) for mask in final.inputs[1:]]
    topk = final.call.k, final.call.largest, bool(masks), transposed
    return node(MATMUL_TOPK, [*factors, *operands, *masks], (label, program, (transpose_a, transpose_b, dtype), *topk))


def _as_seen(x: Term, shape: Shape, swapped: bool) -> Term:
    if not swapped:
        return x
    strides = broadcast_strides(x.layout.shape, x.layout.strides, shape)
    return x._replace(layout=strided(x.layout.dtype, last_two_swapped(shape), last_two_swapped(strides)))


def _program(group: _Group, swapped: bool) -> tuple[list[Term], Program]:
    """The group's operands, a matmul's product first, and its elementwise part. `swapped` transposes them all."""
    nodes = group.elementwise[::-1]
    inside = {node.outputs[0] for node in nodes}
    outside = [x for node in nodes for x in node.inputs if isinstance(x, Value) and x not in inside]
    operands = list(dict.fromkeys([*(group.matmul.outputs if group.matmul else ()), *outside]))
    registers: dict[Term, int] = {x: number for number, x in enumerate(operands)}
    dtypes = [x.layout.dtype for x in operands]
    emitted: dict[Instruction, int] = {}
    program: list[Instruction] = []

    def emit(instruction: Instruction) -> int:
        if instruction not in emitted:
            emitted[instruction] = len(dtypes)
            program.append(instruction)
            dtypes.append(instruction.dtype)
        return emitted[instruction]

    def converted(register: int, dtype: DType) -> int:
        return register if dtypes[register] == dtype else emit(Instruction(CONVERT, (register,), dtype))

    def register_of(x: Term) -> int:
        if isinstance(x, Value):
            return registers[x]
        if x.bits is not None:
            return emit(Instruction(CONSTANT, (), x.layout.dtype, (x.bits,)))
        strides = broadcast_strides(x.layout.shape, x.layout.strides, group.shape)
        places = (x.offset, *(last_two_swapped(strides) if swapped else strides))
        count = Instruction(COUNT, (), INT64, tuple(place // x.layout.dtype.itemsize for place in places))
        return converted(emit(count), x.layout.dtype)

    result = 0
    for node in nodes:
        assert isinstance(node.call, ElementwiseCall)
        own = [register_of(x) for x in node.inputs]
        for each in node.call.instructions:
            own.append(emit(each._replace(inputs=tuple(own[x] for x in each.inputs))))
        registers[node.outputs[0]] = result = own[-1]
    assert result == len(dtypes) - 1, "every op of a group leads to its last"
    return [_as_seen(x, group.shape, swapped) for x in operands], tuple(program)
