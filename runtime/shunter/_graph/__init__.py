"""Graphs of ops as data. A GraphBuilder makes them, and checks each step as it comes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from shunter._dtypes import Array, Shape
from shunter._errors import ArgumentError, ShapeError, suggest
from shunter._graph.control import CONTROL
from shunter._graph.types import TensorType, find_sizes, parse_declared_size
from shunter._ops.base import Op
from shunter._ops.views import View
from shunter._sizes import Size, Values, filled_in, names_in

MOST_STEPS = 10_000
LARGEST_INLINE_BYTES = 256  # of a constant that is stored with the steps, and not with the weights


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor that is held elsewhere, and read afresh at every run."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    """A constant, which nobody writes."""

    array: Array


# A string names an input or an earlier result. A number, which may be a Size, has no dtype of its own.
Argument: TypeAlias = str | Ref | Literal | bool | int | float


@dataclass(frozen=True, slots=True)
class Block:
    """A branch, or a part of a loop. Its steps see the names before it, and only its outputs leave it."""

    steps: tuple["Step", ...]
    outputs: Mapping[str, TensorType]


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
    blocks: tuple[Block, ...] = ()

    @property
    def is_a_cut(self) -> bool:
        return self.op.name in CONTROL

    @property
    def reads(self) -> list[str | Ref]:
        """The tensors that it or its blocks name."""
        inner = (x for block in self.blocks for step in block.steps for x in step.reads)
        outputs = (name for block in self.blocks for name in block.outputs)
        return [*(x for x in self.arguments if isinstance(x, str | Ref)), *inner, *outputs]

    @property
    def targets(self) -> tuple[Argument, ...]:
        """What it or its blocks write."""
        if self.blocks:
            return tuple(x for block in self.blocks for step in block.steps for x in step.targets)
        return self.arguments[:1] if self.op.writes else ()

    def with_sizes(self, values: Values) -> "Step":
        keywords = {name: values.fill(value) for name, value in self.keywords.items()}
        return replace(
            self, keywords=keywords, arguments=values.fill(self.arguments), options=values.fill(self.options)
        )

    def operands(self, values: Mapping[Argument, Any]) -> tuple[Any, ...]:
        """Its arguments as an eager op takes them, given the values of names and refs."""
        return tuple(
            x.array if isinstance(x, Literal) else values[x] if isinstance(x, str | Ref) else x for x in self.arguments
        )


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: Mapping[str, TensorType]
    refs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: Mapping[str, TensorType]
    sizes: Mapping[str, int] = field(default_factory=dict)  # those that no input gives, with their defaults
    requires: tuple[Size, ...] = ()  # conditions that a traced function relied on, beyond those of its steps

    def sizes_in_call(self, shapes: Sequence[Shape], given: Sequence[int] = ()) -> dict[str, int]:
        """Each name's value. `shapes` begin with the inputs', and `given` has each of `sizes` or else is empty."""
        values = find_sizes(self.inputs, shapes[: len(self.inputs)]) | dict(
            zip(self.sizes, given or self.sizes.values(), strict=True)
        )
        for condition in self.requires:
            if not filled_in(condition, values):
                here = " and ".join(f"{name} = {values[name]}" for name in sorted(names_in(condition)))
                raise ShapeError(
                    f"the pipeline is for calls in which {condition}, but this one has {here}; "
                    "if it is a function, compile it without inputs, and it is traced for each shape"
                )
        return values

    def with_defaults(self, given: Mapping[str, object]) -> tuple[int, ...]:
        """A value for each of `sizes`."""
        for name in given.keys() - self.sizes.keys():
            hint = suggest(name, self.sizes) if self.sizes else "it declares none"
            raise ArgumentError(f"{name!r:.80} is not among the pipeline's sizes; {hint:.300}")
        return tuple(parse_declared_size(name, given.get(name, default)) for name, default in self.sizes.items())

    @property
    def first_cut(self) -> str | None:
        """The first step that depends on values, as errors name it."""
        return next(
            (step_text(at, step.op.name, step.out) for at, step in self.numbered_steps() if step.is_a_cut), None
        )

    @property
    def step_count(self) -> int:
        """As the user wrote them."""
        return len({number for number, _ in self.numbered_steps()})

    def numbered_steps(self) -> list[tuple[int, Step]]:
        """Each with the number that errors and reports name it by."""
        return [(place if step.number is None else step.number, step) for place, step in enumerate(self.steps)]

    def roots(self) -> dict[Argument, Argument]:
        """For each view, the tensor whose memory it shows."""
        roots: dict[Argument, Argument] = {}
        for step in with_nested(self.steps):
            if isinstance(step.op, View):
                roots[step.out[0]] = roots.get(step.arguments[0], step.arguments[0])
        return roots

    def live_steps(self) -> list[tuple[int, Step]]:
        """The numbered steps that lead to an output, or to a write that the caller sees."""
        roots, live = self.roots(), []
        needed = {*self.inputs, *map(Ref, self.refs), *self.outputs, *map(roots.get, self.outputs)}
        for number, step in reversed(self.numbered_steps()):
            if step.is_a_cut or not needed.isdisjoint((*step.out, *(roots.get(x, x) for x in step.targets))):
                needed.update(reads := step.reads, map(roots.get, reads))
                live.append((number, step))
        return live[::-1]


def with_nested(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from with_nested(block.steps)


def step_text(number: int, op: str, out: object = ()) -> str:
    """How errors name a step: by its place in the list, from 0. Its names may not have been checked yet."""
    text = f"{op:.40}" + (f" to {out[0]!s:.80}" if isinstance(out, tuple | list) and out else "")
    return f"step {number} ({text if text.isprintable() else repr(text)})"
