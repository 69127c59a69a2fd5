"""Which of a graph's tensors show the same memory, and which of those a step writes."""

from shunter._errors import ArgumentError
from shunter._graph import Argument, Graph, Ref


def written_names(graph: Graph) -> set[Argument]:
    """The tensors that may change, and their views. A write to one source may show in any other."""
    roots, sources = graph.roots(), set[Argument]([*graph.inputs, *map(Ref, graph.refs)])
    written = {roots.get(x, x) for step in graph.steps for x in step.targets}
    if not written.isdisjoint(sources):
        written |= sources
    return written | {name for name, root in roots.items() if root in written}


def written_sources(graph: Graph) -> list[int]:
    """Positions among the inputs and then the refs."""
    roots = graph.roots()
    written = {roots.get(x, x) for step in graph.steps for x in step.targets}
    return [at for at, x in enumerate([*graph.inputs, *map(Ref, graph.refs)]) if x in written]


def refuse_written_sources(graph: Graph, who: str) -> None:
    for at in written_sources(graph)[:1]:
        name, kind = [*graph.inputs, *graph.refs][at], "input" if at < len(graph.inputs) else "ref or weight"
        raise ArgumentError(
            f"the pipeline writes to the {kind} {name!r}, which {who} does not allow; write to a copy, and return that"
        )
