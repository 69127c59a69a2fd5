"""A graph whose tensors have other names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shunter._graph import Block, Graph, Step
from shunter._graph.types import TensorType


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """The inputs keep theirs, and so do the results of a branch or a loop, whose sizes are named after them."""

    def new(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(new, value))
        return names.get(value, value) if isinstance(value, str) else value

    def new_step(step: Step) -> Step:
        operand_names = ("x", "condition", "state") if step.is_a_cut else step.op.operands + step.op.optional_operands
        operands = {name: new(x) for name, x in step.keywords.items() if name in operand_names}
        keywords, out = {**step.keywords, **operands}, step.out if step.is_a_cut else new(step.out)
        blocks = tuple(Block(tuple(map(new_step, x.steps)), new_outputs(x.outputs)) for x in step.blocks)
        return replace(step, keywords=keywords, arguments=new(step.arguments), out=out, blocks=blocks)

    def new_outputs(outputs: Mapping[str, TensorType]) -> dict[str, TensorType]:
        return {new(name): kind for name, kind in outputs.items()}

    return replace(graph, steps=tuple(map(new_step, graph.steps)), outputs=new_outputs(graph.outputs))
