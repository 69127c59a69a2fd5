"""A search as two graphs: a *front* that makes the query, such as an encoder, and the rest, which meets the table.

The front may have any steps and sizes. So requests can share the rest even where they cannot share the whole.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from shunter._dtypes import BOOL
from shunter._execution.cuts import Segment
from shunter._execution.plans import Plans
from shunter._graph import Argument, Graph, Ref, Step
from shunter._graph.types import TensorType
from shunter._native import Handle
from shunter._ops import FAMILIES
from shunter._ops.views import View
from shunter._pipeline import Linked
from shunter._sizes import Size, names_in

MODEL_STEPS = 64  # From here on, planning a graph takes milliseconds.
_PRODUCTS = {"matmul", "quantized_matmul", "einsum", "tensordot"}
_ELEMENTWISE = {op.name for op in FAMILIES["Elementwise"]}
_KNOWN_ONCE_RUN = TensorType(BOOL, ())


class Divided:
    """The front takes the whole graph's inputs and sizes. It gives what the rest reads, and the other outputs."""

    def __init__(self, plans: Plans, front: Graph, rest: Sequence[Step]) -> None:
        graph, made = plans.graph, {name for step in rest for name in step.out}
        self._front = Plans(plans.engine, front)
        self._rest = Segment(rest, [name for name in graph.outputs if name in made], partial(Plans, plans.engine))
        self.is_a_model = len(front.steps) >= MODEL_STEPS
        read = {x for step in front.steps for x in step.reads}
        shapes = [x.shape for name, x in graph.inputs.items() if name in read]
        # Such as token ids. The first axis of a matrix is taken to count its queries.
        self.takes_any_length = any(Size in map(type, shape[1:] or shape) for shape in shapes)

    def front(self, whole: Linked) -> Linked:
        refs = whole.tensors
        return Linked(self._front, [refs[name] for name in self._front.graph.refs], sizes=whole.sizes)

    def rest(self, whole: Linked, inputs: Sequence[Handle], made: Mapping[str, Handle]) -> tuple[Linked, list[Handle]]:
        """What is left to run, and its inputs, once the front has `made` its results."""
        graph = whole.plans.graph
        known: dict[Argument, Handle] = {Ref(name): x for name, x in whole.tensors.items()}
        known.update([*zip(graph.inputs, inputs, strict=True), *made.items()])
        plans, tensors, sizes = self._rest.call(
            known, graph.sizes_in_call([x._layout.shape for x in inputs], whole.sizes)
        )
        count = len(plans.graph.inputs)
        return Linked(plans, tensors[count:], sizes=sizes), tensors[:count]


class Divisions:
    """The ways to divide one graph: before each product of a request's values with values that all requests share."""

    def __init__(self, graph: Graph) -> None:
        self._steps = [replace(step, number=number) for number, step in graph.live_steps()]
        self._own: set[Argument] = set(graph.inputs)
        self._products: dict[int, set[str]] = {}  # by position: the refs behind the shared operand
        self._divided: dict[int, Divided | None] = {}
        behind: dict[Argument, set[str]] = {Ref(name): {name} for name in graph.refs}
        for position, step in enumerate(() if any(step.targets for step in graph.steps) else self._steps):
            refs = {name for x in step.reads for name in behind.get(x, ())}
            if step.is_a_cut or not self._own.isdisjoint(step.reads):
                self._own.update(step.out)
                if step.op.name in _PRODUCTS:
                    self._products[position] = refs
            else:
                behind.update(dict.fromkeys(step.out, refs))

    def at_the_largest(self, whole: Linked, tables: Container[str]) -> Divided | None:
        """Before the first product with the largest of the refs that are among `tables`."""
        sizes = {name: x._layout.nbytes for name, x in whole.tensors.items() if name in tables}
        met = [(-sizes[name], at) for at, refs in self._products.items() for name in refs if name in sizes]
        if not met:
            return None
        _, position = min(met)
        if position not in self._divided:
            self._divided[position] = self._divide(whole.plans, position)
        return self._divided[position]

    def _divide(self, plans: Plans, position: int) -> Divided | None:
        graph, rest = plans.graph, self._rest_from(position, plans.graph)
        known_sizes = names_in([x.shape for x in graph.inputs.values()]) | graph.sizes.keys()
        if any(step.is_a_cut or names_in([step.arguments, step.options]) - known_sizes for step in rest):
            return None
        made = {name for step in rest for name in step.out}
        read = [x for step in rest for x in step.reads if isinstance(x, str) and x not in graph.inputs]
        outputs = {
            name: graph.outputs.get(name, _KNOWN_ONCE_RUN) for name in (*read, *graph.outputs) if name not in made
        }
        # Steps that no input reaches may be in both.
        others = tuple(step for step in self._steps if self._own.isdisjoint(made.intersection(step.out)))
        steps = tuple(step for _, step in replace(graph, steps=others, outputs=outputs).live_steps())
        if not (steps and outputs):
            return None
        refs = tuple(dict.fromkeys(x.name for step in steps for x in step.reads if isinstance(x, Ref)))
        return Divided(plans, replace(graph, refs=refs, steps=steps, outputs=outputs), rest)

    def _rest_from(self, position: int, graph: Graph) -> list[Step]:
        """The product, what follows from it, and what can be fused with those, such as a filter's comparison."""
        product = self._steps[position]
        following = set[Argument](product.out)
        for step in self._steps[position:]:
            if not following.isdisjoint(step.reads):
                following.update(step.out)

        rest, read_by_rest, read_by_front = [], set[Argument](), set[Argument](product.reads)
        for step in reversed(self._steps):
            is_read = not read_by_rest.isdisjoint(step.out)
            if self._own.isdisjoint(step.out):
                is_in_rest = is_read and not step.is_a_cut
            else:
                can_fuse = step.op.name in _ELEMENTWISE or isinstance(step.op, View)
                is_in_rest = step.out[0] in following or (can_fuse and is_read and step.out[0] not in read_by_front)
            (read_by_rest if is_in_rest else read_by_front).update(step.reads)
            if is_in_rest:
                rest.append(step)
        return rest[::-1]


_divisions = WeakKeyDictionary[Plans, Divisions]()


def divided_at_the_largest(whole: Linked, tables: Container[str]) -> Divided | None:
    """Lone runs and batches get the same front, and so share its plans."""
    divisions = _divisions.get(whole.plans) or _divisions.setdefault(whole.plans, Divisions(whole.plans.graph))
    return divisions.at_the_largest(whole, tables)
