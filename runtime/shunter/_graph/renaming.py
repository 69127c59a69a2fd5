"""A graph whose tensors have other names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shunter._graph import Graph


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """The inputs keep theirs."""

    def new(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(new, value))
        return names.get(value, value) if isinstance(value, str) else value

    steps = []
    for step in graph.steps:
        operand_names = step.op.operands + step.op.optional_operands
        operands = {name: new(x) for name, x in step.keywords.items() if name in operand_names}
        keywords = {**step.keywords, **operands}
        steps.append(replace(step, keywords=keywords, arguments=new(step.arguments), out=new(step.out)))
    return replace(
        graph,
        steps=tuple(steps),
        outputs={new(name): kind for name, kind in graph.outputs.items()},
    )
