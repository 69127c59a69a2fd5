"""Graphs of ops as data. A GraphBuilder makes them, and checks each step as it comes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from shunter._dtypes import Array
from shunter._graph.sizes import Size, TensorType
from shunter._ops.base import Op

MOST_STEPS = 10_000


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor that is held elsewhere, and read afresh at every run."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    """A constant, which nobody writes."""

    array: Array


# A string names an input or an earlier result. A number has no dtype of its own.
Argument: TypeAlias = str | Ref | Literal | bool | int | float


@dataclass(frozen=True, slots=True)
class Step:
    """`keywords` are as the op's function takes them; `arguments` and `options` are the same, bound."""

    op: Op
    keywords: Mapping[str, Any]
    arguments: tuple[Argument, ...]
    options: tuple[Any, ...]
    out: tuple[str, ...]
    backend: str | None  # a selector for this step alone
    number: int | None = None  # its place in the list that the user wrote, if this graph's may differ

    def operands(self, values: Mapping[Argument, Any]) -> tuple[Any, ...]:
        """Its arguments as an eager op takes them, given the values of names and refs."""
        return tuple(
            x.array if isinstance(x, Literal) else values[x] if isinstance(x, str | Ref) else x for x in self.arguments
        )


class Assumption(NamedTuple):
    """A size that a traced function relied on, and that a call might not bear out. Such a call is refused."""

    tensor: str
    axis: int
    size: int | Size


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: Mapping[str, TensorType]
    refs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: Mapping[str, TensorType]
    assumptions: tuple[Assumption, ...] = ()

    @property
    def step_count(self) -> int:
        """As the user wrote them."""
        return len({number for number, _ in self.numbered_steps()})

    def numbered_steps(self) -> list[tuple[int, Step]]:
        """Each with the number that errors and reports name it by."""
        return [(place if step.number is None else step.number, step) for place, step in enumerate(self.steps)]

    def live_steps(self, results: Iterable[str] | None = None) -> list[tuple[int, Step]]:
        """The numbered steps that lead to these results, or else to an output."""
        needed, live = set[Argument](self.outputs if results is None else results), []
        for number, step in reversed(self.numbered_steps()):
            if not needed.isdisjoint(step.out):
                needed.update(step.arguments)
                live.append((number, step))
        return live[::-1]


def step_text(number: int, op: str, out: object = ()) -> str:
    """How errors name a step: by its place in the list, from 0."""
    return f"step {number} ({op:.40}" + (f" to {out[0]!s:.80})" if isinstance(out, tuple | list) and out else ")")
