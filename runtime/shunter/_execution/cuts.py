"""A graph whose sizes or branches depend on values, run as plain graphs with a look at those values between them.

Each plain graph, a *segment*, has a name for every size of the tensors that it is given, so one plan serves whatever
the values turn out to be. A view does not pass from one segment to another: the later one takes it again.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from shunter._dtypes import UINT64, shape_text
from shunter._errors import LimitError, ShapeError, StoppedError
from shunter._execution.copying import dense_copy
from shunter._execution.operands import to_operands
from shunter._execution.tensors import copy_in, view_of
from shunter._graph import Argument, Graph, Literal, Ref, Step, step_text, with_nested
from shunter._graph.aliasing import written_names
from shunter._graph.builder import naming
from shunter._graph.control import BLOCK_NAMES, COND, FRESH_SEED, ITEM, REQUIRE, size_name
from shunter._graph.types import TensorType
from shunter._native import STOP_TOKEN, Handle
from shunter._ops.views import Reshape, View
from shunter._sizes import Values, named, names_in

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


_LARGEST_SIZE = 2**62


class Runnable(Protocol):
    def run(self, tensors: list[Handle], sizes: tuple[int, ...]) -> list[Handle]: ...


@dataclass(slots=True)
class _Known:
    """What a run has so far."""

    tensors: dict[Argument, Handle]
    sizes: dict[str, int]


class Segment:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[str], plan: Callable[[Graph], Any]) -> None:
        made = {name for step in steps for name in step.out}
        read = dict.fromkeys(x for step in steps for x in step.reads if x not in made)
        self.steps, self.outputs, self._plan = tuple(steps), outputs, plan
        self._inputs, self._refs = [x for x in read if isinstance(x, str)], [x for x in read if isinstance(x, Ref)]
        self._sizes = sorted(names_in([(step.arguments, step.options) for step in steps]))
        self._plans: dict[Hashable, Any] = {}

    def call(self, tensors: Mapping[Argument, Handle], sizes: Mapping[str, int]) -> tuple[Any, list[Handle], Any]:
        """Its plans, and what to run them with."""
        inputs = [tensors[name] for name in self._inputs]
        kinds = tuple([(x._layout.dtype, x._layout.rank) for x in inputs])
        if kinds not in self._plans:
            types = {
                name: TensorType(dtype, tuple(named(f"{name}[{axis}]") for axis in range(rank)))
                for name, (dtype, rank) in zip(self._inputs, kinds, strict=True)
            }
            outputs: dict[str, Any] = dict.fromkeys(self.outputs)  # nothing reads their types
            refs = tuple(ref.name for ref in self._refs)
            self._plans[kinds] = self._plan(Graph(types, refs, self.steps, outputs, dict.fromkeys(self._sizes, 0)))
        return self._plans[kinds], inputs + [tensors[x] for x in self._refs], tuple([sizes[x] for x in self._sizes])


@dataclass(frozen=True, slots=True)
class Stage:
    work: Segment | Step
    blocks: Sequence[Stages]
    frees: Sequence[str]  # the tensors that nothing reads after it


@dataclass(frozen=True, slots=True)
class Stages:
    stages: Sequence[Stage]
    outputs: Sequence[str]
    own: Collection[str]  # the tensors that it makes, which need no copy to be outputs


class CutGraph:
    """`plan` gives the plans of a graph without cuts."""

    def __init__(self, engine: Engine, graph: Graph, plan: Callable[[Graph], Runnable]) -> None:
        self._engine, self._graph, self._plan = engine, graph, plan
        self._constants: dict[Literal, Handle] = {}
        # Whether a reshape copies shows only when it runs, and a write depends on it. So such a one is taken once.
        written = written_names(graph)
        views = (step for step in with_nested(graph.steps) if isinstance(step.op, View))
        self._views = {x.out[0]: x for x in views if not (isinstance(x.op, Reshape) and x.out[0] in written)}
        self.top = self._cut(graph.numbered_steps(), list(graph.outputs))

    def run(self, tensors: list[Handle], sizes: Sequence[int]) -> list[Handle]:
        return self._run(self.top, _Known(*self.at_first(tensors, sizes)))

    def at_first(self, tensors: list[Handle], sizes: Sequence[int]) -> tuple[dict[Argument, Handle], dict[str, int]]:
        sources: list[Argument] = [*self._graph.inputs, *map(Ref, self._graph.refs)]
        known = self._graph.sizes_in_call([x._layout.shape for x in tensors], sizes)
        return dict(zip(sources, tensors, strict=True)), known

    def _cut(self, numbered: Iterable[tuple[int, Step]], outputs: Sequence[str]) -> Stages:
        """From the last step to the first, so that what later ones read is known."""
        steps = [replace(step, number=number) for number, step in numbered]
        made = {name for step in steps if step.op is not ITEM for name in step.out}
        later, stages, run = self._behind(outputs), list[Stage](), list[Step]()

        def add(work: Segment | Step, reads: Iterable[Argument], blocks: Sequence[Stages] = ()) -> None:
            last_read = self._behind(reads) - later
            stages.append(Stage(work, blocks, [x for x in last_read if isinstance(x, str) and x in made]))
            later.update(last_read)

        def end_segment() -> None:
            own = run[::-1]
            results = [name for step in own for name in step.out if name in later and name not in self._views]
            if results or any(step.targets for step in own):
                reads = [x for step in own for x in step.reads]
                add(Segment([*self._views_before(own), *own], results, self._plan), reads)
            run.clear()

        for step in reversed(steps):
            if step.is_a_cut or (isinstance(step.op, View) and step.out[0] not in self._views):
                end_segment()
                add(step, step.reads, [self._cut(enumerate(x.steps), list(x.outputs)) for x in step.blocks])
            else:
                run.append(step)
        end_segment()
        return Stages(stages[::-1], outputs, made - {step.out[0] for step in steps if isinstance(step.op, View)})

    def _behind(self, names: Iterable[Argument]) -> set[Argument]:
        """With all that those of them that are views were taken from."""
        found = set[Argument]()
        for name in names:
            while name not in found:
                found.add(name)
                name = self._views[name].arguments[0] if isinstance(name, str) and name in self._views else name
        return found

    def _views_before(self, steps: Sequence[Step]) -> list[Step]:
        needed = self._behind(x for step in steps for x in step.reads) - {name for step in steps for name in step.out}
        return [step for name, step in self._views.items() if name in needed]

    def _run(self, stages: Stages, known: _Known, as_they_are: Sequence[str] = ()) -> list[Handle]:
        """Its outputs, as tensors of their own, unless they have their place in `as_they_are`."""
        tensors = known.tensors
        for stage in stages.stages:
            if isinstance(work := stage.work, Segment):
                plans, inputs, sizes = work.call(tensors, known.sizes)
                tensors.update(zip(work.outputs, plans.run(inputs, sizes), strict=True))
                del inputs
            else:
                with naming(step_text(work.number or 0, work.op.name, work.out)):
                    self._run_step(work, stage.blocks, known)
            for name in stage.frees:
                tensors.pop(name, None)
        return [
            tensors[name] if name in stages.own or name in as_they_are[at : at + 1] else self._copy(name, known)
            for at, name in enumerate(stages.outputs)
        ]

    def _run_step(self, step: Step, blocks: Sequence[Stages], known: _Known) -> None:
        if step.op is ITEM:
            known.sizes[step.out[0]] = size = self._number(self._tensor(step.arguments[0], known))
            if abs(size) > _LARGEST_SIZE:
                raise LimitError(f"{size} is too large to be a size")
        elif step.op is REQUIRE:
            if not Values(known.sizes).fill(condition := step.options[0]):
                here = " and ".join(f"{name} = {known.sizes[name]}" for name in sorted(names_in(condition)))
                raise ShapeError(f"the pipeline needs {condition}, but this call has {here}")
        elif step.op is FRESH_SEED:
            known.tensors[step.out[0]] = copy_in(self._engine, np.frombuffer(os.urandom(8), UINT64).reshape(()))
        elif step.op is COND:
            side = 0 if self._number(self._tensor(step.arguments[0], known)) else 1
            with naming(BLOCK_NAMES[COND][side]):
                _set(step.out, self._run(blocks[side], known), known)
        elif blocks:
            _set(step.out, [self._copy(x, known) for x in step.arguments], known)
            while self._number(self._run(blocks[0], known)[0]):
                if (token := STOP_TOKEN.get(None)) and token.is_set:
                    raise StoppedError
                _set(step.out, self._run(blocks[1], known, step.out), known)
        else:
            known.tensors[step.out[0]] = self._viewed(step, self._tensor(step.arguments[0], known), known)

    def _number(self, x: Handle) -> Any:
        if x._layout.size != 1:
            raise ShapeError(f"it needs a single element, not {shape_text(x._layout.shape)}")
        return self._engine.memory.read(x).item()

    def _copy(self, name: Argument, known: _Known) -> Any:
        return dense_copy(self._engine, self._tensor(name, known))

    def _tensor(self, name: Argument, known: _Known) -> Handle:
        chain = []
        while isinstance(name, str) and name in self._views:
            chain.append(self._views[name])
            name = chain[-1].arguments[0]
        if isinstance(name, Literal) and name not in self._constants:
            self._constants[name] = copy_in(self._engine, name.array, name.array.dtype)
        if isinstance(name, str | Ref | Literal):
            x = self._constants[name] if isinstance(name, Literal) else known.tensors[name]
        else:
            (x,) = to_operands(self._engine, chain[-1].op, (Values(known.sizes).fill(name),))
        for step in reversed(chain):
            x = self._viewed(step, x, known)
        return x

    def _viewed(self, step: Step, x: Handle, known: _Known) -> Handle:
        assert isinstance(step.op, View)
        options = step.op.settle(Values(known.sizes).fill(step.options))
        while (seen := step.op.view(x._layout, options)) is None:
            x = dense_copy(self._engine, x)
        return view_of(x, *seen)


def _set(names: Sequence[str], tensors: Sequence[Handle], known: _Known) -> None:
    for name, x in zip(names, tensors, strict=True):
        known.tensors[name] = x
        known.sizes.update((size_name(name, axis), size) for axis, size in enumerate(x._layout.shape))
