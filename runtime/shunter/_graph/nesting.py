"""One graph as a step of another. Its steps are written into the outer graph, and planned with that one's own."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._graph import Argument, Block, Graph, Ref, Step
from shunter._graph.aliasing import written_sources
from shunter._graph.builder import GraphBuilder, naming
from shunter._graph.control import COND, FRESH_SEED, ITEM, REQUIRE, WHILE_LOOP, size_name
from shunter._graph.types import TensorType
from shunter._ops.elementwise import ASTYPE
from shunter._ops.movement import FULL
from shunter._sizes import Size, equal
from shunter._sizes.text import renamer

_LABELLED = re.compile(r"([\w.-]{1,128})/\d+\.\d+_*")


def add_graph(
    builder: GraphBuilder,
    inner: Graph,
    inputs: Mapping[str, Argument],
    sizes: Mapping[str, int],
    out: Mapping[str, str],
    ref_name: Callable[[str], str],
    backend: str | None,
    label: str,
) -> None:
    """`inputs` has each of its inputs, and `out` the outer names of the outputs that are wanted.

    `ref_name` gives the name by which the outer graph knows one of its refs. Its own tensors are named
    after `label`, so that an error in a run says which pipeline it is from.
    """
    if written_sources(inner):
        raise ArgumentError("it writes to an input, a ref or a weight, so it cannot be a step")
    builder.check_all_new(list(out.values()))
    # Its results are new tensors, so one that shows an input or another result is copied.
    made = {name for step in inner.steps if step.op is not ITEM for name in step.out} - inner.roots().keys()
    names = {name: outer for name, outer in out.items() if name in made}
    with builder.as_one_step():
        writer = _StepWriter(builder, names, ref_name, backend, label)
        writer.sizes |= {**inner.sizes, **sizes}
        for name in sizes:
            if not builder.require(sizes[name] >= 0):
                raise ArgumentError(f"the size {name} must be at least 0, not {sizes[name]}")
        for name, declared in inner.inputs.items():
            with naming(f"input {name!r}"):
                writer.bind_input(name, declared, inputs[name])
        for condition in inner.requires:
            writer.require(condition)
        writer.add_steps(inner.steps)
        for name in out:
            if name not in names:
                writer.copy(name, out[name])


class _StepWriter:
    def __init__(
        self,
        builder: GraphBuilder,
        names: Mapping[str, str],
        ref_name: Callable[[str], str],
        backend: str | None,
        label: str,
    ) -> None:
        self._builder, self._chosen, self._ref_name, self._backend = builder, names, ref_name, backend
        self._tensors: dict[str, Any] = {}  # the outer graph's, by their inner names
        self.sizes: dict[str, int] = {}  # likewise
        self._outer = renamer(self.sizes)
        self._label, self._count = label, 0

    def bind_input(self, name: str, declared: TensorType, x: Any) -> None:
        if isinstance(x, Size):
            x = self._add(FULL, {"shape": (), "value": x, "dtype": declared.dtype})
        given = self._builder.type_of(x)
        if not np.can_cast(given.dtype, declared.dtype):
            raise DTypeError(f"it is {given.dtype}, and the pipeline takes {declared.dtype}; convert it with astype")
        pairs = list(zip(declared.shape, given.shape, strict=False))
        if len(given.shape) != len(declared.shape) or not all(self._meets(*pair) for pair in pairs):
            raise ShapeError(f"it is {given}, but the pipeline takes {declared}")
        is_wider = given.dtype != declared.dtype
        self._tensors[name] = self._add(ASTYPE, {"x": x, "dtype": declared.dtype}) if is_wider else x

    def _meets(self, declared: int, given: int) -> bool:
        """A name that is new takes the size that is given."""
        wanted = self.sizes.setdefault(str(declared), given) if isinstance(declared, Size) else declared
        return self._builder.require(equal(given, wanted))

    def require(self, condition: Size) -> None:
        if not self._builder.require(self._outer.fill(condition)):
            raise ShapeError(f"it is for calls in which {condition}, which this one is not")

    def copy(self, name: str, out: str | None = None) -> str:
        x = self._tensors[name]
        return self._add(ASTYPE, {"x": x, "dtype": self._builder.type_of(x).dtype}, out)

    def add_steps(self, steps: Sequence[Step]) -> None:
        builder = self._builder
        for step in steps:
            operands = list(map(self._operand, step.arguments))
            if step.op is ITEM:
                self.sizes[step.out[0]] = builder.add_item(
                    operands[0], builder.unused_size(f"inner.{builder.step_count}")
                )
                continue
            out = [self._chosen.get(name) or self._new_name(name) for name in step.out]
            if step.op is REQUIRE:
                self.require(step.options[0])
            elif step.op is FRESH_SEED:
                builder.add_fresh_seed(out)
            elif step.op is COND:
                if_true, if_false = (builder.block(partial(self._fill_block, x)) for x in step.blocks)
                builder.add_cond(operands[0], if_true, if_false, out)
            elif step.op is WHILE_LOOP:
                self._add_loop(step, operands, out)
            else:
                names = step.op.operands + step.op.optional_operands
                keywords = {
                    name: self._operand(value) if name in names else self._outer.fill(value)
                    for name, value in step.keywords.items()
                }
                builder.add_step(step.op, keywords, out, step.backend or self._backend)
            self._bind(step, out)

    def _add_loop(self, step: Step, state: list[Argument], out: list[str]) -> None:
        changing = [
            size_name(outer, axis)
            for name, outer, x in zip(step.out, out, step.blocks[1].outputs.values(), strict=True)
            for axis in range(len(x.shape))
            if size_name(name, axis) in step.keywords.get("changing", ())
        ]

        def fill(block: Block) -> list[str]:
            self._bind(step, out)
            return self._fill_block(block)

        if self._builder.add_while_loop(state, out, changing, *(partial(fill, x) for x in step.blocks)):
            raise ShapeError("with these inputs, the body of its loop changes a size that is not listed in changing")

    def _fill_block(self, block: Block) -> list[str]:
        self.add_steps(block.steps)
        outputs: list[str] = []
        for name in block.outputs:
            x = self._tensors[name]
            outputs.append(x if isinstance(x, str) and x not in outputs else self.copy(name))
        return outputs

    def _bind(self, step: Step, out: Sequence[str]) -> None:
        self._tensors |= zip(step.out, out, strict=True)
        for name, outer in zip(step.out, out, strict=True) if step.blocks else ():
            self.sizes |= {size_name(name, axis): n for axis, n in enumerate(self._builder.type_of(outer).shape)}

    def _operand(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(self._operand, x))
        if isinstance(x, Ref):
            return Ref(self._ref_name(x.name))
        return self._tensors[x] if isinstance(x, str) else self._outer.fill(x)

    def _add(self, op: Any, keywords: dict[str, Any], out: str | None = None) -> str:
        out = out or self._new_name()
        self._builder.add_step(op, keywords, [out], self._backend)
        return out

    def _new_name(self, inner_name: str = "") -> str:
        """It keeps the label of the innermost pipeline that it is from."""
        self._count += 1
        label = found[1] if (found := _LABELLED.fullmatch(inner_name)) else self._label
        return self._builder.unused_name(f"{label}/{self._builder.step_count}.{self._count}")
