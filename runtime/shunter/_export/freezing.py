"""A pipeline's schedule for the one set of shapes that it is exported with."""

from collections.abc import Mapping, Sequence

import numpy as np

from shunter._backends.interface import HOST
from shunter._dtypes import Array, Shape
from shunter._errors import ArgumentError, BackendUnavailableError
from shunter._execution.planner import steps_text
from shunter._execution.plans import Plans
from shunter._export.program import Frozen
from shunter._graph.aliasing import refuse_written_sources
from shunter._graph.builder import naming
from shunter._graph.types import TensorType, sizes_from_shapes
from shunter._layout import dense
from shunter._scheduling.lowering import schedule
from shunter._sizes import Size, filled_in


def freeze(plans: Plans, refs: Sequence[Array], shapes: object) -> Frozen:
    graph = plans.graph
    refuse_written_sources(graph, "export")
    if graph.first_cut:
        raise ArgumentError(
            f"export: {graph.first_cut} makes a size or a branch depend on values, and exported code has fixed ones; "
            "use where, or first_nonzero with a fixed count"
        )
    inputs = {name: dense(graph.inputs[name].dtype, shape) for name, shape in _fixed(graph.inputs, shapes).items()}
    sizes = graph.sizes_in_call([x.shape for x in inputs.values()])
    made = schedule(graph, [*inputs.values(), *(dense(x.dtype, x.shape) for x in refs)], sizes, plans.evaluate)
    for node in made.nodes:
        if node.backend and node.backend.partition("/")[0] not in ("auto", HOST):
            raise BackendUnavailableError(
                f"export: {steps_text(node)} is pinned to {node.backend}, and exported code runs on the CPU; unpin it"
            )
    constants = dict(enumerate(refs, len(inputs))) | made.constants
    outputs = {name: x.layout for name, x in zip(graph.outputs, made.outputs, strict=True)}
    return Frozen(made, inputs, outputs, {buffer: np.ascontiguousarray(x) for buffer, x in constants.items()})


def _fixed(inputs: Mapping[str, TensorType], shapes: object) -> dict[str, Shape]:
    """One input's shape fixes a named size for all."""
    if not isinstance(shapes, Mapping | None):
        raise ArgumentError(f'export: shapes must be like {{"x": (1, 384)}}, not {shapes!r:.80}')
    with naming("export"):
        sizes = sizes_from_shapes(inputs, shapes or {})
    for name, declared in inputs.items():
        if any(isinstance(size, Size) and str(size) not in sizes for size in declared.shape):
            example = [sizes.get(str(size), 1) if isinstance(size, Size) else size for size in declared.shape]
            raise ArgumentError(
                f"export: input {name!r} is {declared}, and every size must be fixed; give its shape, as in "
                f"--shape {name}={','.join(map(str, example))} or shapes={{{name!r}: {example}}}"
            )
    return {name: filled_in(declared.shape, sizes) for name, declared in inputs.items()}
