"""A schedule: a graph for one set of layouts, as kernels' calls on numbered buffers. It names no machine."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shunter._dtypes import Array
from shunter._layout import Layout
from shunter._ops.base import Call


class Value(NamedTuple):
    """A view of a buffer. For a buffer that the caller gives, the offset counts from that tensor's first element."""

    buffer: int
    layout: Layout
    offset: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One call. Each output fills a buffer of its own, unless it writes to a `target` in one that is there."""

    call: Call
    options: tuple[Any, ...]  # settled
    inputs: tuple[Value, ...]
    outputs: tuple[int, ...]
    backend: str | None
    steps: tuple[int, ...]  # of the graph, that it does the work of
    target: Value | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        """As its op takes them: all that has to exist before it runs."""
        return (self.target, *self.inputs) if self.target else self.inputs

    @property
    def places(self) -> list[Value]:
        """As its kernel takes them: the inputs, and then the outputs."""
        return [*self.inputs, *([self.target] if self.target else self.results)]

    @property
    def signature(self) -> Hashable:
        """Equal for nodes that make the same call, as a model's layers do."""
        return self.call.op, self.call.operands, self.options

    @property
    def results(self) -> list[Value]:
        return [Value(buffer, layout) for buffer, layout in zip(self.outputs, self.call.outputs, strict=False)]


@dataclass(frozen=True, slots=True)
class Schedule:
    """The first buffers are the graph's inputs and refs. Each output has a buffer to itself, which a node fills."""

    buffer_count: int
    constants: dict[int, Array]
    nodes: Sequence[Node]
    outputs: tuple[Value, ...]
    derived: tuple[int, ...] = ()  # buffers that are computed from the refs alone, and kept; see derived.py

    @property
    def held(self) -> list[int]:
        """The buffers that neither the caller gives nor a node fills."""
        return [*self.constants, *self.derived]
