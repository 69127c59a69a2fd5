"""Which axes of a graph are independent, so that their parts can be computed apart, or many calls' parts together.

Each op says so for itself, in `Op.cuts`. A composite has no rule of its own, and is asked step by step.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from shunter._errors import ShunterError
from shunter._graph import Graph, Literal, Ref, Step
from shunter._graph.builder import GraphBuilder
from shunter._graph.inlining import inline
from shunter._graph.types import TensorType
from shunter._layout import Layout, dense
from shunter._ops.base import Call, Cut, Op, with_size
from shunter._ops.composite import Composite
from shunter._ops.numbers import NUMBERS, operand_layouts
from shunter._ops.views import View
from shunter._sizes import Values

# A tensor of a graph.
Key: TypeAlias = str | Ref | Literal


@dataclass(frozen=True, slots=True)
class SizedStep:
    """A step with one run's numbers in place of named sizes, and the call that it makes on dense operands."""

    step: Step
    call: Call

    @property
    def cuts(self) -> Iterable[Cut]:
        return self.step.op.cuts(self.call)


def source_keys(graph: Graph) -> list[Key]:
    """The tensors that a run is given."""
    return [*graph.inputs, *map(Ref, graph.refs)]


def cut_along(op: Op, inputs: Sequence[Layout], options: tuple[Any, ...], axes: Sequence[int | None]) -> Cut | None:
    """The cut in which each input goes by its axis in `axes`, and those with None are the same for every part."""
    if not isinstance(op, View):
        # An op takes an axis of size 1 for one that is broadcast.
        inputs = [
            x if axis is None else dense(x.dtype, with_size(x.shape, axis, 2))
            for x, axis in zip(inputs, axes, strict=True)
        ]
    try:
        call = op.describe(tuple(inputs), options)
    except ShunterError:
        return None
    return next((cut for cut in op.cuts(call) if cut.input_axes == tuple(axes)), None)


def keywords_for_part(step: Step, cut: Cut, size: int) -> dict[str, Any]:
    """The step's keywords, for a part that is `size` long. Only some views have that size among their options."""
    op = step.op
    whole = op.settle(step.options)
    part = op.options_for_part(whole, cut, size)
    changed = {option.name: new for option, old, new in zip(op.options, whole, part, strict=False) if new is not old}
    return {**step.keywords, **changed}


class SizedGraph:
    """A graph without cuts or writes, in one run. `sources` are the layouts of its inputs and then of its refs."""

    def __init__(self, graph: Graph, sources: Sequence[Layout], sizes: Sequence[int]) -> None:
        self._values = Values(graph.sizes_in_call([x.shape for x in sources], sizes))
        given = dict(zip(source_keys(graph), sources, strict=True))
        self._builder = _Expander(graph, {name: given[Ref(name)] for name in graph.refs})
        for name in graph.inputs:
            self._builder.add_input(name, {"dtype": given[name].dtype, "shape": given[name].shape})

    def layout(self, x: Key) -> Layout:
        """Of a source, or of a result of the steps that have been added."""
        kind = self._builder.type_of(x)
        return dense(kind.dtype, kind.shape)

    def unused_name(self, stem: str) -> str:
        return self._builder.unused_name(stem)

    def add(self, number: int, step: Step, expands: bool) -> Iterator[SizedStep]:
        """Checks the graph's next step, and gives it; or, if it `expands`, a composite's own steps in its place."""
        builder, first = self._builder, len(self._builder.steps)
        builder.expands = expands
        builder.add_step(step.op, step.with_sizes(self._values).keywords, step.out, step.backend)
        for each in builder.steps[first:]:
            operands = [x if isinstance(x, NUMBERS) else self.layout(x) for x in each.arguments]
            call = each.op.describe(operand_layouts(each.op, operands), each.op.settle(each.options))
            yield SizedStep(replace(each, number=number), call)


class _Expander(GraphBuilder):
    expands = False

    def __init__(self, graph: Graph, refs: Mapping[str, Layout]) -> None:
        super().__init__(lambda name: TensorType(refs[name].dtype, refs[name].shape))
        self._taken = {*graph.inputs, *(name for step in graph.steps for name in step.out)}

    def unused_name(self, stem: str) -> str:
        """Nor does a later step have it."""
        name = f"{stem}.{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def add_step(self, op: Op, keywords: Mapping[str, Any], out: Sequence[str], backend: str | None = None) -> None:
        arguments, options = op.bind((), keywords)
        narrowed, options = op.narrowed(options)
        if self.expands and isinstance(narrowed, Composite):
            inline(self, narrowed, arguments, narrowed.settle(options), out, op.name, backend)
        else:
            super().add_step(op, keywords, out, backend)
